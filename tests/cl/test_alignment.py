"""On the gpu path, vectors move in one piece where that is proven safe, and arrays that are not aligned still work."""

import numpy as np
import pyopencl as cl
import pytest

import ckw
from tests.writer import nvidia

GPU = ckw.Target(("gpu", "portable"))


def row_sums(w, x, out):
    i, total = w.grid(x.dim(0)), w.var(ckw.zeros(4))
    with w.loop(0, x.dim(1), 4) as k:
        total += x.load((i, k), 4)
    out.store(total, (i, 0))


def emit(columns, target=GPU):
    w = ckw.KernelWriter("row_sums", target)
    infos = {"x": ("rows", columns), "out": ("rows", 4)}
    row_sums(w, *(w.tensor(name, ckw.TensorInfo("f4", shape, dynamic_offset=True)) for name, shape in infos.items()))
    return w.emit()


@pytest.mark.parametrize(("columns", "proven"), [(64, {"x", "out"}), (65, {"out"}), (None, {"out"})])
def test_only_what_is_not_proven_is_tested_at_run_time(columns, proven):
    kernel = emit(columns)
    assert {buffer.name for buffer in kernel.aligned} == proven
    assert ("% 16" in kernel.source) == ("x" not in proven)
    assert not kernel.wide.aligned


@pytest.mark.skipif(nvidia.MISSING, reason="needs clang and ptxas")
@pytest.mark.parametrize("columns", [64, None])
def test_the_compiler_keeps_the_whole_loads(columns, tmp_path):
    ptx = nvidia.assemble(emit(columns, nvidia.target(80)), tmp_path)
    assert "ld.global.v4" in ptx.replace(".nc", "")


@pytest.mark.memory
@pytest.mark.parametrize("kind", ["host", "device", "wrapped", "reversed"])
def test_any_start_is_right_on_cold_and_warm_calls(kind):
    memory, function = np.arange(80, dtype=np.float32), ckw.kernel(row_sums)
    with ckw.Context(paths="gpu") as context:
        resident = ckw.to_device(memory)
        for start in (0, 0, 0, 0, 1, 4, 2, 2, 2, 0):
            host = given = memory[start:][:48].reshape(6, 8)
            if kind == "device":
                given = resident[start:][:48].reshape(6, 8)
            elif kind == "wrapped":
                buffer = cl.Buffer(context.cl_context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
                given = cl.array.Array(context.queue, host.shape, host.dtype, data=buffer)
            elif kind == "reversed":
                host = given = host[::-1]
            out = np.zeros((6, 4), np.float32)
            function(given, out)
            np.testing.assert_array_equal(out, host[:, :4] + host[:, 4:])
        assert context.stats.builds <= 2


@pytest.mark.memory
@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_small_lanes_that_move_as_words_keep_their_places(dtype, rng):
    @ckw.kernel
    def reverse(w, x, shift, out):
        item, shared = w.items(4), w.local(x.dtype, 96)
        for start, width in ((16 * item, 16), (64 + 8 * item, 8)):
            shared.store(x.load(start, width)[::-1], start)
            out.store(shared.load(start, width), (0, start))
            out.store(x.load(start + shift, width)[::-1], (1, start + shift))

    x = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 112, dtype)
    for shift in (0, 1):
        out = np.zeros((2, 112), dtype)
        with ckw.Context(paths="gpu"):
            assert "_words_" in reverse.source(x, shift, out)
            reverse(x, shift, out)
        for row, start in zip(out, (0, shift), strict=True):
            parts = np.split(x[start:][:96], [16, 32, 48, 64, 72, 80, 88])
            np.testing.assert_array_equal(row[start:][:96], np.concatenate([each[::-1] for each in parts]))


@pytest.mark.parametrize(
    ("dtype", "count", "expected"), [("u1", 4, (16, 16)), ("f4", 11, (12, 16)), ("f4", 32, (32, 64))]
)
def test_a_private_array_is_aligned_only_to_what_divides_its_size(dtype, count, expected):
    w = ckw.KernelWriter("k", ckw.Target(("cpu",), vector_bytes=64))
    x, own = w.tensor("x", ckw.TensorInfo(dtype, count)), w.private(dtype, count)
    own.store(x.load(0, count), 0)
    x.store(own.load(x.load(0).astype(np.int32)), 0)
    assert "[{}] __attribute__((aligned({})))".format(*expected) in w.emit().source
