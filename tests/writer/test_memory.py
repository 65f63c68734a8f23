"""Loads, stores and atomics do what the manual says, and never leave their tensor."""

import ctypes
import mmap

import numpy as np
import pytest

import ckw
from tests.support import DTYPES, PAD_MODES, awkward, info, writer

pytestmark = pytest.mark.memory
either_folding = pytest.mark.parametrize("fold", [True, False])


@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 16, 21])
def test_each_element_is_written_once_at_every_length(width, path):
    @ckw.kernel(fold=False)
    def increment(w, x):
        i = w.grid(ckw.cdiv(x.dim(0), width)) * width
        x.store(x.load(i, width) + 1, i)

    for length in range(34):
        data = np.zeros(length + 2, np.float32)
        increment(data[1:-1])
        assert data.tolist() == [0, *[1] * length, 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_ragged_tails_of_every_dtype(dtype, rng):
    @ckw.kernel(fold=False)
    def copy(w, x, out):
        i = w.grid(x.dim(0))
        with w.loop(0, x.dim(1), 31) as k:
            out.store(x.load((i, k - 1), 31, fill=1), (i, k))

    x = awkward(dtype, (2, 77), rng)
    out = np.zeros((2, 80), dtype)
    copy(x, out)
    np.testing.assert_array_equal(out, np.pad(x, ((0, 0), (1, 2)), constant_values=1))


@either_folding
def test_no_read_past_the_end_of_a_page(fold, path):
    region = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    whole = np.frombuffer(region, np.float32)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    x = whole[: mmap.PAGESIZE // 4][-15:].reshape(5, 3)
    x[...] = 1

    @ckw.kernel(fold=fold)
    def double(w, x, out):
        i = w.grid(5)
        out.store(x.load((i, 0), 3) * 2 + x.load((i, 0), 16)[:3] + x.load((i, 0), 8, step=2)[:3], (i, 0))

    out = np.zeros((5, 3), np.float32)
    double(x, out)
    assert out.tolist() == [[4, 4, 3]] * 5


@pytest.mark.thorough
@either_folding
@pytest.mark.parametrize("edge", PAD_MODES)
def test_edges_are_those_of_numpy_pad(edge, fold, path, rng):
    @ckw.kernel(fold=fold)
    def pad(w, x, out):
        i, j = w.grid(ckw.cdiv(out.dim(0), 2), ckw.cdiv(out.dim(1), 4))
        out.store(x.load((i * 2 - 7, j * 4 - 11), (2, 4), edge=edge), (i * 2, j * 4))

    for shape in [(5, 13), (1, 2)]:
        x = rng.random(shape, np.float32)
        expected = np.pad(x, ((7, 7), (11, 11)), PAD_MODES[edge])
        out = np.empty_like(expected)
        pad(x, out)
        np.testing.assert_array_equal(out, expected)
    pad(np.empty((0, 3), np.float32), out)
    assert not out.any()


@either_folding
def test_steps_axes_and_masks(fold, path, rng):
    x = rng.random((9, 40, 3), np.float32)
    padded = np.pad(x, 50, constant_values=-1)[50:, 50:, 50:]
    keep = np.arange(8) % 3 > 0
    cases = [
        ({"at": (1, 2, 0), "shape": 8, "axes": 1}, x[1, 2:10, 0]),
        ({"at": (1, 2, 1), "shape": (4, 8), "axes": (0, 1), "step": (2, 5)}, x[1:9:2, 2::5, 1]),
        ({"at": (6, 35, 1), "shape": (8, 4), "axes": (1, 0), "step": 2}, padded[6:14:2, 35:51:2, 1].T),
        ({"at": (0, 9, 2), "shape": (8, 2), "step": -1}, x[0, 9:1:-1, 2:0:-1]),
        ({"at": (0, 0, 0), "shape": 4, "step": 0}, np.full(4, x[0, 0, 0])),
        ({"at": (1, 2, 0), "shape": 8, "axes": (1,), "where": keep}, np.where(keep, x[1, 2:10, 0], -1)),
        ({"at": (-1, 0, 0), "shape": 2}, np.full(2, -1)),
    ]
    w = writer()
    source = w.tensor("x", info(x), fold=fold)
    outs = [np.zeros(expected.shape, np.float32) for _, expected in cases]
    for number, ((options, _), out) in enumerate(zip(cases, outs, strict=True)):
        w.tensor(f"out{number}", info(out)).store(source.load(**options, fill=-1), (0,) * out.ndim)
    ckw.launch(w.emit(), x, *outs)
    for out, (_, expected) in zip(outs, cases, strict=True):
        np.testing.assert_array_equal(out, expected)


@either_folding
@pytest.mark.parametrize("step", [-1, 2, 3, 5])
def test_dilated_rows(step, fold, rng):
    @ckw.kernel(fold=fold)
    def dilate(w, x, taken, spread):
        i = w.grid(ckw.cdiv(taken.dim(0), 16)) * 16
        at = i * step + (x.dim(0) - 1 if step < 0 else 0)
        tile = x.load(at, 16, step=step)
        taken.store(tile, i)
        spread.store(tile, at, step=step)

    x = rng.random(48 * abs(step) + 1 - abs(step), np.float32)
    taken, spread, expected = np.zeros(48, np.float32), np.zeros_like(x), np.zeros_like(x)
    dilate(x, taken, spread)
    expected[::step] = x[::step]
    np.testing.assert_array_equal(taken, x[::step])
    np.testing.assert_array_equal(spread, expected)


@either_folding
@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
def test_indirect_rows_gathers_and_scatters_with_wild_indices(dtype, fold, rng):
    @ckw.kernel(fold=fold)
    def shuffle(w, table, picks, rows, singles, scattered):
        at = picks.load(0, 8)
        rows.store(table.load((at[:, None], 0), (8, 5), fill=-1), (0, 0))
        singles.store(table.load((at, 1), 8, axes=0, fill=-1), 0)
        scattered.store(ckw.arange(8) + 1, at)

    limits = np.iinfo(dtype)
    picks = np.array([3, 0, 6, limits.max, 5, limits.min or 100, limits.max // 2 + 1, 3], dtype)
    table = rng.random((6, 5), np.float32)
    rows, singles, scattered = np.zeros((8, 5), np.float32), np.zeros(8, np.float32), np.zeros(6, np.int32)
    shuffle(table, picks, rows, singles, scattered)
    expected = np.array([table[at] if 0 <= at < 6 else [-1] * 5 for at in picks.tolist()])
    np.testing.assert_array_equal(rows, expected)
    np.testing.assert_array_equal(singles, expected[:, 1])
    assert scattered.tolist() == [2, 0, 0, 8, 0, 5]


def test_a_wild_start_cannot_wrap_into_the_tensor(path):
    @ckw.kernel(fold=False)
    def window(w, x, starts, out):
        i = w.grid(starts.dim(0))
        out.store(x.load(starts.load(i), 4), (i, 0))

    starts = np.array([2**63 - 1, 2**63 - 3, -(2**63), 2**32, -2, 3], np.int64)
    out = np.zeros((6, 4), np.float32)
    window(np.arange(1, 6, dtype=np.float32), starts, out)
    assert out.tolist() == [[0] * 4] * 4 + [[0, 0, 1, 2], [4, 5, 0, 0]]


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (None,) * 4])
def test_merged_axes(shape, strided, rng):
    w = writer()
    x = w.tensor("x", ckw.TensorInfo(np.float32, shape, strided))
    out = w.tensor("out", ckw.TensorInfo(np.float32, (2, 64)))
    flat = x.merge(1, 2).merge(-2, -1)
    i, j = w.grid(2, 8)
    out.store(flat.load((i, j * 8), 8), (i, j * 8))
    data = rng.random((2, 5, 8, 3), np.float32)[:, ::-1, ::2].transpose(0, 3, 2, 1)
    result = np.ones((2, 64), np.float32)
    ckw.launch(w.emit(), data, result)
    np.testing.assert_array_equal(result, np.pad(data.reshape(2, 60), ((0, 0), (0, 4))))


def test_strided_views(rng):
    @ckw.kernel
    def windows(w, x, out):
        i = w.grid(6)
        out.store(x.as_strided((5, 3), (2, -1), 3).load((i, 0), 4), (i, 0))

    x, out = np.arange(12, dtype=np.int32), np.ones((6, 4), np.int32)
    windows(x, out)
    np.testing.assert_array_equal(out, np.pad(np.arange(3, 13, 2)[:, None] - np.arange(3), (0, 1)))


def test_a_dynamic_view_is_checked_by_the_host_unless_it_is_proven_to_fit():
    def windows(rows):
        w = ckw.KernelWriter("windows", ckw.context().target)
        x, out = w.tensor("x", ckw.TensorInfo(np.int32, "n")), w.tensor("out", ckw.TensorInfo(np.int32, ("m", 3)))
        w.require(x.dim(0) >= 2)
        i = w.grid(out.dim(0))
        out.store(x.as_strided((rows(x, out), 3), (1, 1)).load((i, 0), 3), (i, 0))
        return w.emit()

    kernel, out = windows(lambda x, out: x.dim(0) - 2), np.ones((4, 3), np.int32)
    assert len(kernel.program.requirements) == 1
    for count in (2, 5):
        ckw.launch(kernel, np.arange(count, dtype=np.int32), out)
        np.testing.assert_array_equal(out, (np.arange(4)[:, None] + np.arange(3)) * (np.arange(4) < count - 2)[:, None])
    with pytest.raises(ckw.RequirementError, match="view of 'x' must stay inside"):
        ckw.launch(windows(lambda x, out: out.dim(0)), np.arange(5, dtype=np.int32), out)


def test_inside_and_tensors_with_no_axes():
    @ckw.kernel(fold=False)
    def masks(w, x, out, total):
        inside = x.inside((1, -1), (2, 4))
        out.store(inside, (0, 0))
        total.store(total.load(()) + inside.sum(), ())

    out, total = np.zeros((2, 4), bool), np.array(10)
    masks(np.zeros((2, 2)), out, total)
    assert (out.tolist(), total) == ([[False, True, True, False], [False] * 4], 12)


def test_loads_see_earlier_stores():
    @ckw.kernel
    def steps(w, x):
        before = x.load(0)
        x.store(before + 1, 0)
        with w.loop(3):
            x.store(x.load(0) * 2, 0)
        x.store(x.load(0) + before, 1)

    x = np.array([1, 0])
    steps(x)
    assert x.tolist() == [16, 17]


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_streaming_and_prefetching_change_no_result(offset, path, rng):
    @ckw.kernel
    def copy(w, x, out):
        i = w.grid(ckw.cdiv(x.dim(0), 16)) * 16
        x.prefetch(i + 4096)
        out.store(x.load(i, 16), i, stream=True)

    x = rng.random(100, np.float32)
    out = ckw.context().pool.empty_host((2**15,), np.float32)[offset : offset + 100]
    copy(x, out)
    np.testing.assert_array_equal(out, x)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64, np.float32, np.float64])
def test_atomics(dtype, rng):
    @ckw.kernel
    def combine(w, x, sums, lows, highs, last, olds):
        i = w.grid(x.dim(0))
        row = x.load((i, 0), 3)
        sums.atomic("add", row, 0)
        lows.atomic("min", row, -1)
        highs.atomic("max", row, 0, where=row != 99)
        olds.store(last.atomic("exchange", row[0], 0), i)

    x = rng.integers(1, 100, (70, 3)).astype(dtype)
    x[5] = 99
    sums, lows, highs = np.zeros(2, dtype), np.full(2, 200, dtype), np.zeros(3, dtype)
    last, olds = np.zeros(1, dtype), np.zeros(70, dtype)
    combine(x, sums, lows, highs, last, olds)
    np.testing.assert_array_equal(sums, x.sum(0)[:2])
    np.testing.assert_array_equal(lows, x.min(0)[1:])
    np.testing.assert_array_equal(highs, np.where(x == 99, 0, x).max(0))
    assert sorted([*olds, *last]) == sorted([0, *x[:, 0]])


def test_float_atomic_max_keeps_a_nan():
    @ckw.kernel
    def largest(w, x, out):
        out.atomic("max", x.load(w.grid(x.dim(0))), 0)

    out = np.zeros(1, np.float32)
    largest(np.array([1, np.nan, 3], np.float32), out)
    assert np.isnan(out[0])


@either_folding
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_images(dtype, fold, rng):
    @ckw.kernel(fold=fold, images=("x", "out"))
    def shift(w, x, out):
        b, i = w.grid(x.dim(0), x.dim(1))
        with w.loop(0, x.dim(2), 8) as k:
            tile = x.load((b, i, k), 8) + x.load((b, i - 1, k + 1), 8, edge="clamp") + x.load((b, i + 1, k - 2), fill=5)
            out.store(tile, (b, i, k), where=i != 1)

    x = rng.integers(0, 100, (2, 3, 12)).astype(dtype)
    out = np.full_like(x, -1)
    shift(x, out)
    padded = np.pad(x, ((0, 0), (0, 1), (2, 0)), constant_values=5)
    expected = x + np.pad(x, ((0, 0), (1, 0), (0, 1)), "edge")[:, :-1, 1:] + padded[:, 1:, ::8].repeat(8, -1)[..., :12]
    expected[:, 1] = -1
    np.testing.assert_array_equal(out, expected)


def test_an_aligned_image_row_is_one_read():
    w = ckw.KernelWriter("pixels")
    x = w.tensor("x", ckw.TensorInfo(np.float32, ("rows", "cols")), storage="image2d")
    out = w.tensor("out", ckw.TensorInfo(np.float32, ("rows", "cols")), storage="image2d")
    i, j = w.grid(x.dim(0), x.dim(1) // 4)
    out.store(x.load((i, j * 4), 4), (i, j * 4))
    source = w.emit().source
    assert (source.count("read_imagef"), source.count("write_imagef"), source.count("?")) == (1, 1, 0)
    assert "read_only image2d_t x_img2d" in source
