"""`@ckw.fuse` against NumPy over many shapes, layouts and dtypes, untuned."""

import functools

import numpy as np

import ckw
from benchmarks.harness import race

rng = np.random.default_rng(0)


def data(*shape, dtype=np.float32):
    return np.resize(rng.uniform(1, 100, 100_003).astype(dtype), shape)


def softmax(x, axis=-1):
    e = np.exp((x - x.max(axis, keepdims=True)) / 16)  # The data would otherwise give subnormal results.
    return e / e.sum(axis, keepdims=True)


def add(a, b):
    return a + b


def update(x, y):
    x += y


def cases():
    """Each is a name, a function, and a function that makes its arguments."""
    for size in (10**3, 10**5, 10**6, 10**8):
        yield f"a + b, {size}", add, lambda size=size: (data(size), data(size))
    for dtype in ("uint8", "int64", "float16", "float64"):
        square = lambda dtype=dtype: [data(1009, 1013, dtype=dtype) for _ in "ab"]  # noqa: E731
        yield f"a + b, {dtype}", add, square
        yield f"row sum, {dtype}", lambda a, b: (a // 64 if a.dtype == "f2" else a).sum(1), square
        yield f"column max, {dtype}", lambda a, b: a.max(0), square
        yield f"max, {dtype}", lambda a, b: a.max(), square
        yield f"argmax, {dtype}", lambda a, b: a.argmax(), square
        yield f"transposed copy, {dtype}", lambda a, b: a.T.copy(), square
    for last in (1, 3, 10, 17, 100):
        rows = lambda last=last: (data(1_200_007 // last, last), data(last))  # noqa: E731
        yield f"x + bias, last axis {last}", add, rows
        yield f"row sum, last axis {last}", lambda x, _: x.sum(-1), rows
        yield f"column sum, last axis {last}", lambda x, _: x.sum(0), rows
        yield f"row argmax, last axis {last}", lambda x, _: x.argmax(-1), rows
        yield f"softmax, last axis {last}", lambda x, _: softmax(x), rows
    square = lambda: (data(1499, 1499), data(1499, 1499))  # noqa: E731
    for name, function in {
        "a + b.T": lambda a, b: a + b.T,
        "a.T + b.T": lambda a, b: a.T + b.T,
        "a[::2, ::2] + b[1::2, 1::2]": lambda a, b: a[:-1:2, :-1:2] + b[1::2, 1::2],
        "a[::-1, ::-1] + b": lambda a, b: a[::-1, ::-1] + b,
        "x += y": update,
        "copy": lambda a, b: a.copy(),
        "sum": lambda a, b: a.sum(),
        "any": lambda a, b: (a > 200).any(),
        "argmax": lambda a, b: a.argmax(),
        "row argmax": lambda a, b: a.argmax(1),
        "column argmax": lambda a, b: a.argmax(0),
        "std": lambda a, b: a.std(),
        "column softmax": lambda a, b: softmax(a, 0),
        "sin": lambda a, b: np.sin(a),
        "a ** b": lambda a, b: a ** (b / 50),
        "a % b": lambda a, b: a % b,
        "a > b": lambda a, b: a > b,
        "to uint8": lambda a, b: a.astype(np.uint8),
        "concatenate rows": lambda a, b: np.concatenate([a, b]),
        "concatenate columns": lambda a, b: np.concatenate([a, b], 1),
        "stack last": lambda a, b: np.stack([a, b, a], -1),
        "pad": lambda a, b: np.pad(a, 3),
        "pad reflect": lambda a, b: np.pad(a, 3, "reflect"),
        "roll": lambda a, b: np.roll(a, 5, 1),
        "repeat": lambda a, b: np.repeat(a, 2, 1),
        "flatten transposed": lambda a, b: a.T.reshape(-1),
        "outer": lambda a, b: np.outer(a[0], b[0]),
        "matrix-vector": lambda a, b: np.einsum("ij,j", a, b[0]),
        "moving mean": lambda a, b: np.lib.stride_tricks.sliding_window_view(a, 7, 1).mean(-1),
    }.items():
        yield name, function, square
    image = lambda dtype="f4": (data(701, 709, 3, dtype=dtype),)  # noqa: E731
    yield "channels first", lambda x: x.transpose(2, 0, 1).copy(), image
    yield "channels last", lambda x: x.reshape(3, 701, 709).transpose(1, 2, 0).copy(), image
    yield "RGB to BGR, uint8", lambda x: x[..., ::-1].copy(), lambda: image("u1")
    yield "grey, uint8", lambda x: (x @ np.float32([0.3, 0.6, 0.1])).astype(np.uint8), lambda: image("u1")
    yield "middle sum", lambda x: x.sum(1), lambda: (data(101, 103, 107),)
    yield "batch statistics", lambda x: x.var((0, 2, 3)), lambda: (data(32, 67, 23, 23),)
    yield "2x2 max pool", lambda x: x.reshape(-1, 2, 701, 2).max((1, 3)), lambda: (data(1402, 1402),)
    yield "gather rows", lambda x, i: x[i], lambda: (data(10007, 101), rng.integers(0, 10007, 20011))
    yield "gather elements", lambda x, i: x[i], lambda: (data(10007), rng.integers(0, 10007, 1_000_003))


def run():
    for name, function, make in cases():
        arguments, fused = make(), ckw.fuse(function)
        if function is not update:
            found = fused(*arguments)
            np.testing.assert_allclose(found, function(*arguments), rtol=2e-3, atol=int(found.dtype == np.uint8))
        ours, theirs = (functools.partial(each, *arguments) for each in (fused, function))
        # Below a million elements, the time is that of a launch and a wait.
        target = 0.8 if max(each.size for each in arguments) >= 10**6 else None
        yield race(name, ours, {"NumPy": theirs}, target, seconds=0.03, rounds=2)
