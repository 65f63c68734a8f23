"""Code that was scheduled for one example is right at every size, and its sums stay accurate."""

import numpy as np
import pytest

import ckw
from ckw import TensorInfo
from tests.fusion.agree import floats, same, share_a_kernel

# Below, at and above vectors and tiles.
SHAPES = [(2, 2), (3, 15), (5, 16), (17, 17), (7, 63), (64, 64), (67, 131), (131, 3)]


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def stencil(x):
    padded = np.pad(x, 1, "edge")
    return padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]


def update(x):
    x -= x.max(-1, keepdims=True)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("function", "example"),
    [
        (softmax, (5, 7)),
        (softmax, (300, 200)),
        (update, (300, 200)),
        (lambda x: (x.sum(0), x.max(0)), (600, 300)),
        (lambda x: (x * x).sum(), (600, 300)),
        (lambda x: (x.T * 2).copy(), (60, 70)),
        (lambda x: np.concatenate([x, -x], 1), (60, 70)),
        (stencil, (600, 900)),
    ],
)
def test_one_kernel_serves_all_shapes(function, example, path):
    share_a_kernel(ckw.fuse(function), function, lambda *shape: [floats(*shape)], (4, 5), example, *SHAPES)


def test_dynamic_strides(path):
    def make(rows, columns):
        return [floats(rows, columns + 3)[::-1, 2:-1], floats(columns, rows).T]

    def function(x, y):
        return softmax(x + y)

    share_a_kernel(ckw.fuse(function), function, make, (4, 6), (50, 70), *SHAPES)


def test_a_staged_sum_over_axes_that_lie_apart(path):
    def function(x):
        return x.sum((0, 2))

    share_a_kernel(
        ckw.fuse(function), function, lambda *shape: [floats(*shape)], (3, 4, 5), (900, 6, 49), (2, 2, 2), (67, 3, 131)
    )


def test_a_long_sum_stays_exact_after_a_short_example(path):
    total = ckw.fuse(lambda x: x.sum())
    assert [total(np.ones(count, np.float32)) for count in (3, 5, 2**25)] == [3, 5, 2**25]


@pytest.mark.thorough
@pytest.mark.parametrize(("axis", "long"), [(0, (2**25, 1)), (1, (1, 2**25)), (None, (2**12, 2**13))])
def test_a_described_sum_is_accurate_at_any_length(axis, long, path):
    kernel = ckw.fuse(lambda x: x.sum(axis)).emit(TensorInfo(np.float32, ("n", "m")))
    for x in (np.ones(long, np.float32), np.full(long, 0.1, np.float32), floats(1, 1), floats(37, 67), floats(0, 0)):
        expected = x.sum(axis, np.float64)
        ckw.launch(kernel, x, out := np.full(np.shape(expected), np.nan, np.float32))
        np.testing.assert_allclose(out, expected, rtol=0 if x.size and x.min() == 1 else 2e-5, atol=1e-4)


def test_described_rows_are_one_stage(path):
    fused, info = ckw.fuse(softmax), TensorInfo(np.float32, ("n", "m"))
    kernel = fused.emit(info)
    assert len(kernel.entries) == 1 and "n rows of m" in fused.explain(info)
    for shape in [(0, 1), (1, 1), (2, 70001), *SHAPES]:
        ckw.launch(kernel, x := floats(*shape), out := np.empty(shape, np.float32))
        same(out, softmax(x))


def row_sums(write, **declarations):
    @ckw.operator
    def sums(x):
        return x.sum(1)

    sums.implementation("own", priority=1, **declarations)(write)
    return sums


def in_a_loop(w, x, out):
    copy, width = w.scratch(x.dtype, x.shape), min(ckw.example(x.dim(1)), 8)
    with w.stage("copy"):
        i = w.grid(x.size)
        copy.merge(0, 1).store(x.merge(0, 1).load(i), i)
    with w.stage("sum"):
        i, total = w.grid(out.dim(0)), w.var(ckw.zeros(width, x.dtype))
        with w.loop(0, copy.shape[1], width) as j:
            total += copy.load((i, j), width)
        out.store(total.sum(), i)


def in_one_tile(w, x, out):
    with w.stage("sum"):
        i = w.grid(out.dim(0))
        out.store(x.load((i, 0), int(ckw.minimum(x.dim(1), 64))).sum(), i)


def test_an_implementation_that_leaves_sizes_open_serves_them_all():
    sums = row_sums(in_a_loop)
    share_a_kernel(sums, lambda x: x.sum(1), lambda *shape: [floats(*shape)], (4, 6), (5, 7), *SHAPES)
    assert sums.last_implementation == "own"


def test_an_implementation_may_use_sizes_as_ints():
    sums = row_sums(in_one_tile, serves=lambda x, out: x.shape[0] % 2 == 0)
    for shape in [(2, 3), (4, 5), (6, 9), (7, 9), (8, 9)]:
        same(sums(x := floats(*shape)), x.sum(1))
        assert sums.last_implementation == ("definition" if shape[0] % 2 else "own")


@pytest.mark.parametrize(
    ("write", "declarations", "columns", "serves"),
    [
        (in_one_tile, {}, 5, True),
        (in_one_tile, {"takes_empty": True}, "m", False),
        (in_one_tile, {"serves": lambda x, out: x.shape[0] > 2}, 5, False),
        (in_a_loop, {}, "m", False),
        (in_a_loop, {"takes_empty": True}, "m", True),
    ],
)
def test_a_described_call_takes_only_an_implementation_that_serves_all_sizes(write, declarations, columns, serves):
    sums, info = row_sums(write, **declarations), TensorInfo(np.float32, ("n", columns))
    assert ("own" in sums.candidates(info)) == serves
    kernel = sums.emit(info)
    for shape in [(0, 5), (1, 5), (3, 5), *[(2, 0), (3, 11)] * (columns == "m")]:
        ckw.launch(kernel, x := floats(*shape), out := np.ones(shape[0], np.float32))
        same(out, x.sum(1))
