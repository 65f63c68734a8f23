"""The operators against native libraries. On a CPU everyone takes host arrays; on a GPU, resident ones."""

import statistics
from functools import partial

import numpy as np

import ckw
from benchmarks import _clblast, _resnet
from benchmarks.harness import Row, on_its_device, pytorch, race, sample
from ckw import ops

rng = np.random.default_rng(0)
torch = pytorch()
ON_CPU = ckw.context().is_cpu
TORCH_DEVICE = "cpu" if ON_CPU else "cuda"
BRIEFLY = {"seconds": 0.1, "rounds": 3}


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape, np.float32).astype(dtype, copy=False)


def ours(array):
    return array if ON_CPU else ckw.to_device(array)


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def theirs(array):
    """For PyTorch. Images and filters become channels-last views."""
    tensor = torch.from_numpy(array).to(TORCH_DEVICE)
    return tensor.permute(0, 3, 1, 2) if array.ndim == 4 else tensor


def error(got, expected):
    """Relative to the largest result."""
    return np.abs(on_host(got) - expected).max() / np.abs(expected).max()


def check(got, expected):
    relative = error(got, expected)
    assert relative < (2e-3 if got.dtype == np.float16 else 2e-5), f"the result is wrong by {relative}"
    return relative


def product(work, a, b, target):
    """Nobody allocates: all write into the same kind of `out`."""
    expected = a.astype(np.float32) @ b.astype(np.float32)
    out = np.empty(expected.shape, a.dtype)
    call = partial(ops.matmul, ours(a), ours(b), out=ours(out))
    check(call(), expected)
    peers = {"NumPy": partial(np.matmul, a, b, out=out)} if ON_CPU else {}
    if a.ndim > 1:
        peers["PyTorch"] = torch and on_its_device(partial(torch.matmul, theirs(a), theirs(b), out=theirs(out)))
    else:
        peers["PyTorch"] = torch and on_its_device(partial(torch.mv, theirs(b).T, theirs(a), out=theirs(out)))
    row = race(work, call, peers, target, **BRIEFLY)
    row.note = f"{ops.matmul.last_implementation}, {2e-9 * out.size * a.shape[-1] / row.seconds:.0f} GFLOP/s"
    return row


def against_clblast(m, k, n, target):
    a, b = normal(m, k), normal(k, n)
    arrays = [ckw.to_device(each) for each in (a, b, np.zeros((m, n), np.float32))]
    if peer := _clblast.product(*arrays):
        peer()
        check(arrays[2], a @ b)
    call = partial(ops.matmul, *arrays[:2], out=arrays[2])
    return race(f"matmul {m}x{k}x{n}, resident", call, {"CLBlast": peer}, target, seconds=0.1, rounds=2)


def quantised():
    a, b = rng.integers(0, 256, (1024, 1024), np.uint8), rng.integers(-128, 128, (1024, 1024), np.int8)
    call = partial(ops.qmatmul, ours(a), ours(b), a_zero=128)
    np.testing.assert_array_equal(on_host(call()), (a - 128.0) @ b)
    plain = partial(ops.matmul, ours(normal(1024, 1024)), ours(normal(1024, 1024)))
    return race("qmatmul 1024x1024x1024", call, {"our float32": plain}, 1.5, **BRIEFLY)


def on_images(work, x, call, peer, target):
    """`peer` takes PyTorch's functions and a tensor, which for the reference is float64."""
    call, note = partial(call, ours(x)), ""
    if torch:
        expected, rival = (peer(torch.nn.functional, each) for each in (theirs(x).double(), theirs(x)))
        expected, rival = (each.permute(0, 2, 3, 1).cpu().numpy() for each in (expected, rival))
        note = f"error {check(call(), expected):.0e}, PyTorch's {error(rival, expected):.0e}"
    peers = {"PyTorch": torch and on_its_device(partial(peer, torch.nn.functional, theirs(x)))}
    row = race(work, call, peers, target, **BRIEFLY)
    row.note = note
    return row


def convolution(batch, side, channels, outputs, size, stride=1, groups=1, target=None):
    w, bias = normal(outputs, size, size, channels // groups), normal(outputs)
    options = {"stride": stride, "padding": size // 2, "groups": groups}
    own = torch and (theirs(w), theirs(bias))

    def peer(functional, x):
        return functional.conv2d(x, own[0].to(x.dtype), own[1].to(x.dtype), **options)

    constants = ckw.constant(w), ckw.constant(bias)
    kind = "depthwise" if groups > 1 else "conv"
    work = f"{kind} {size}x{size}{f'/{stride}' * (stride > 1)}, {batch}x{side}x{side}x{channels} to {outputs}"
    x = normal(batch, side, side, channels)
    row = on_images(work, x, lambda x: ops.conv2d(x, *constants, **options), peer, target)
    row.note = ", ".join(filter(None, (ops.conv2d.last_implementation, row.note)))
    return row


def resnet_convolutions():
    layers = [(56, 64), (28, 128), (14, 256), (7, 512)]
    rows = [convolution(1, side, channels, channels, 3) for side, channels in layers]
    rows += [convolution(1, side, channels, 2 * channels, 3, 2) for side, channels in layers[:3]]
    yield from rows
    ours, peer = ([row.peers["PyTorch"] if other else row.seconds for row in rows] for other in (False, True))
    mean = statistics.geometric_mean
    yield Row("geometric mean of those seven", mean(ours), {"PyTorch": torch and mean(peer)}, 1.3)


def windows():
    x, photo = normal(1, 112, 112, 64), normal(1, 375, 500, 3)
    yield on_images(
        "max pool 3x3/2, 112x112x64",
        x,
        lambda x: ops.pool2d(x, "max", 3, stride=2, padding=1),
        lambda functional, x: functional.max_pool2d(x, 3, 2, 1),
        0.9,
    )
    yield on_images(
        "average pool 2x2, 8x57x57x100",
        normal(8, 57, 57, 100),
        lambda x: ops.pool2d(x, "avg", 2),
        lambda functional, x: functional.avg_pool2d(x, 2),
        0.9,
    )
    for images, size in ((x, (224, 224)), (photo, (227, 301))):
        yield on_images(
            f"bilinear resize, {'x'.join(map(str, images.shape[1:]))} to {size[0]}x{size[1]}",
            images,
            partial(ops.resize, size=size),
            lambda functional, x, size=size: functional.interpolate(x, size, mode="bilinear"),
            0.9,
        )


def network():
    weights = _resnet.seeded_weights(rng)
    eager = torch and _resnet.in_pytorch(weights, TORCH_DEVICE)
    for batch in (1, 8):
        ckw.clear_caches()  # The packed weights of both batches would not fit in the constant cache together.
        model, images = sample("resnet").ResNet18(weights), normal(batch, 224, 224, 3)
        peers = {"PyTorch": eager and partial(eager, images)}
        peers |= {"ONNX Runtime": _resnet.in_onnx_runtime(weights, images)} if ON_CPU else {}
        logits = model(images)
        for peer in filter(None, peers.values()):
            np.testing.assert_allclose(logits, peer(), atol=1e-3)
        yield race(f"ResNet-18, batch {batch}", partial(model, images), peers, 1.3, ("PyTorch",), seconds=0.4)


def on_a_cpu():
    for m, k, n in [(256,) * 3, (512,) * 3, (1024,) * 3, (2048,) * 3, (509, 521, 523), (1531, 1021, 1279)]:
        yield product(f"matmul {m}x{k}x{n}", normal(m, k), normal(k, n), 1)
    yield product("matmul 1024x1024x1024, both transposed", normal(1024, 1024).T, normal(1024, 1024).T, 1)
    yield product("matmul 1024x1024x1024, float64", *normal(2, 1024, 1024, dtype=np.float64), 1)
    for shape in [(256,) * 3, (1024,) * 3, (509, 521, 523)]:
        yield against_clblast(*shape, 8)
    large = normal(4096, 4096)
    yield product("matrix-vector 4096x4096", large, normal(4096), 0.9)
    yield product("matrix-vector 1009x1013", normal(1009, 1013), normal(1013), 0.9)
    yield product("vector-matrix 4096x4096", normal(4096), large, 0.9)
    yield product("skinny 8x4096x4096", normal(8, 4096), large, 0.9)
    yield product("skinny 4096x4096x5", large, normal(4096, 5), 0.9)
    yield product("batched 64 of 128x64x128", normal(64, 128, 64), normal(64, 64, 128), 0.9)
    yield quantised()
    yield from resnet_convolutions()
    yield convolution(2, 37, 50, 70, 3)
    yield convolution(1, 56, 64, 256, 1, target=0.9)
    yield convolution(1, 224, 3, 64, 7, 2, target=0.9)
    yield convolution(1, 112, 96, 96, 3, groups=96, target=0.9)
    yield from windows()
    yield from network()


def on_a_gpu():
    yield product("matmul 4096x4096x4096", *normal(2, 4096, 4096), 0.9)
    yield against_clblast(4096, 4096, 4096, 1.6)
    yield product("matmul 4096x4096x4096, float16", *normal(2, 4096, 4096, dtype=np.float16), 0.7)
    yield product("matrix-vector 8192x8192", normal(8192, 8192), normal(8192), None)
    yield convolution(32, 56, 64, 64, 3, target=0.7)
    yield convolution(32, 112, 96, 96, 3, groups=96, target=1)
    yield from network()


def run():
    return on_a_cpu() if ON_CPU else on_a_gpu()
