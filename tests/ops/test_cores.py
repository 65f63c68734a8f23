"""The float16 implementations on the group accumulator: plain on PoCL, and as NVIDIA's instructions."""

import dataclasses

import numpy as np
import pytest

import ckw
from ckw import ops
from ckw.ops.tiled import convolution, matmul
from ckw.ops.tiled.window import Window
from tests.ops import reference
from tests.ops.reference import close, normal
from tests.writer import nvidia

ONE = ((1, 1), (1, 1))


@pytest.fixture(autouse=True)
def _gpu_path():
    with ckw.Context(paths="gpu"):
        yield


@pytest.mark.memory
@pytest.mark.parametrize("depth", [136, 13], ids=["in place", "copied"])
def test_matmul(rng, depth):
    a, b = normal(rng, (2, 5, depth), np.float16), normal(rng, (2, depth, 19), np.float16)
    close(ops.matmul(a, b, implementation="cores"), a.astype(np.float64) @ b, np.float16)


@pytest.mark.memory
@pytest.mark.parametrize("channels", [8, 3], ids=["in place", "copied"])
def test_conv2d(rng, channels):
    x, w, bias = (normal(rng, shape, np.float16) for shape in [(1, 5, 4, 2 * channels), (10, 3, 3, channels), 10])
    options = {"stride": (2, 1), "padding": ONE, "groups": 2}
    close(
        ops.conv2d(x, w, bias, implementation="cores", **options), reference.conv2d(x, w, bias, **options), np.float16
    )


def test_they_are_not_the_default_without_tensor_cores():
    a = np.ones((64, 64), np.float16)
    names = ops.matmul.candidates(a, a)
    assert names[0] == "blocked"
    assert "cores" in names


def written(write, target, *shapes, **options):
    w = ckw.KernelWriter("product", target)
    *inputs, out = (shape and w.tensor(f"x{at}", ckw.TensorInfo(np.float16, shape)) for at, shape in enumerate(shapes))
    write(w, *inputs, out=out, **options)
    return w.emit()


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (90, "wgmma.mma_async")])
@pytest.mark.skipif(nvidia.MISSING, reason="needs clang and ptxas")
def test_large_defaults_assemble(tmp_path, capability, instruction):
    target = dataclasses.replace(nvidia.target(capability, wgmma=capability == 90), compute_units=132)
    window = Window((3, 3), (1, 1), ONE)
    images = (32, 56, 56, 64)
    for kernel in (
        written(matmul.on_cores, target, *[(4096, 4096)] * 3),
        written(convolution.on_cores, target, images, (64, 3, 3, 64), None, images, window=window, groups=1),
    ):
        ptx = nvidia.assemble(kernel, tmp_path)
        assert instruction in ptx
        assert "cp.async" in ptx


def ordered_product(w, a, b, *, out, order):
    """`a @ b`, each of them given as its transpose if `order` says so."""
    left, right = (
        x.as_strided(x.shape[::-1], (1, x.dim(1))) if turned else x for x, turned in zip((a, b), order, strict=True)
    )
    matmul.on_cores(w, left, right, out=out)


@pytest.mark.thorough
@pytest.mark.parametrize("order", [(False, False), (False, True), (True, False), (True, True)], ids=str)
@pytest.mark.parametrize("where", ["device", "mma", "wgmma"])
def test_operands_are_read_in_the_order_that_they_have(rng, order, where):
    m, k, n = (48, 328, 56) if order[0] == order[1] else (59, 331, 61)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((m, k), (k, n)))
    given = [x.T.copy() if turned else x for x, turned in zip((a, b), order, strict=True)]
    out = np.zeros((m, n), np.float16)
    with ckw.Context(paths="gpu" if where != "device" else "nvidia") as context:
        room = context.target.local_bytes - 8192  # The emulation takes the rest.
        emulated = dataclasses.replace(nvidia.target(90, where == "wgmma"), local_bytes=room)
        target = context.target if where == "device" else emulated
        kernel = written(ordered_product, target, *(x.shape for x in given), (m, n), order=order)
        ckw.launch(kernel if where == "device" else nvidia.emulated(kernel), *given, out)
    np.testing.assert_array_equal(out, a @ b)
    assert len(kernel.entries) == (1 if order[0] == order[1] else 3)
    assert where == "device" or ("wgmma" in kernel.features) == (where == "wgmma")
