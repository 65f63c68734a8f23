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
