"""`@ckw.fuse` against NumPy, PyTorch and their compilers, NumPy in and NumPy out, untuned."""

import math
import statistics

import numpy as np

import ckw
from benchmarks.harness import Row, compare, optional

rng = np.random.default_rng(0)
EAGER = ("NumPy", "PyTorch")
GREY = np.float32([0.299, 0.587, 0.114])


def add_exp(xp, a, b):
    return xp.exp(a + b)


def bias_gelu(xp, x, bias):
    y = x + bias
    return 0.5 * y * (1 + xp.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))


def softmax(xp, x):
    e = xp.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(xp, x, weight, bias):
    return (x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


def column_sum(xp, x):
    return x.sum(0)


def squared_error(xp, a, b):
    return ((a - b) ** 2).sum()


def transposed_copy(xp, x):
    return x.T.copy()


def stencil(xp, u):
    return 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def distances(xp, a, b):
    return xp.sqrt(((a[:, None] - b[None]) ** 2).sum(-1))


def grey(xp, image, weights):
    return (image * weights).sum(-1)


def in_torch(torch, function):
    """What a PyTorch user would write, which is its own kernel wherever it has one."""
    layers = torch.nn.functional
    return {
        bias_gelu: lambda x, bias: layers.gelu(x + bias, approximate="tanh"),
        softmax: lambda x: x.softmax(-1),
        layer_norm: lambda x, weight, bias: layers.layer_norm(x, x.shape[-1:], weight, bias),
        transposed_copy: lambda x: x.T.contiguous(),
        distances: lambda a, b: torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist"),
        grey: torch.matmul,
    }.get(function, lambda *tensors: function(torch, *tensors))


def suite(square, tall, points, image):
    yield add_exp, square, square
    yield bias_gelu, square, square[1:]
    yield softmax, tall
    yield layer_norm, tall, tall[1:], tall[1:]
    yield column_sum, square
    yield squared_error, square, square
    yield transposed_copy, square
    yield stencil, square
    yield distances, points, points
    yield grey, image, (3,)


def cases():
    yield from suite((4096, 4096), (4096, 1024), (1024, 64), (2048, 2048, 3))
    yield from suite((4093, 4099), (4099, 1021), (1009, 67), (2039, 2053, 3))


def race(function, *shapes, compilers=True, **options):
    arrays = [rng.standard_normal(shape, np.float32) if shape != (3,) else GREY for shape in shapes]
    fused = ckw.fuse(lambda *arrays: function(np, *arrays))
    exact = function(np, *(each.astype(np.float64) for each in arrays))
    np.testing.assert_allclose(fused(*arrays), exact, rtol=1e-4, atol=1e-3)
    contenders = {"ckw": lambda: fused(*arrays), "NumPy": lambda: function(np, *arrays)}
    contenders |= dict.fromkeys(("PyTorch", "torch.compile", "JAX"))
    if torch := optional("torch"):
        tensors, eager = [torch.from_numpy(each) for each in arrays], in_torch(torch, function)
        contenders["PyTorch"] = lambda: eager(*tensors)
        if compilers:
            torch.compiler.reset()
            compiled = torch.compile(eager, dynamic=False)
            compiled(*tensors)
            contenders["torch.compile"] = lambda: compiled(*tensors)
    if compilers and (jax := optional("jax")):
        resident, jitted = jax.device_put(arrays), jax.jit(lambda *arrays: function(jax.numpy, *arrays))
        jitted(*resident)
        contenders["JAX"] = lambda: jitted(*resident).block_until_ready()
    times = compare(contenders, **options)
    work = f"{function.__name__.replace('_', ' ')}, {'x'.join(map(str, shapes[0]))}"
    return Row(work, times.pop("ckw"), times, 0.9, EAGER)


def run():
    rows = []
    for case in cases():
        rows.append(race(*case, seconds=0.15))
        yield rows[-1]
    peers = {
        name: statistics.geometric_mean(times) if all(times := [row.peers[name] for row in rows]) else None
        for name in rows[0].peers
    }
    ours = statistics.geometric_mean(row.seconds for row in rows)
    peers["faster eager"] = ours * statistics.geometric_mean(row.ratio for row in rows)
    yield Row("geometric mean", ours, peers, 2.5, ("faster eager",))
