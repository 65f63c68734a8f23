"""Grids, groups and the memory and barriers that they share."""

import numpy as np
import pytest

import ckw
from tests.support import counted, info, writer

pytestmark = pytest.mark.memory


@pytest.mark.parametrize(
    ("shape", "group"), [((757, 13), (8, 8)), ((1, 5), (4, 2)), ((2, 3, 2, 3, 5), None), ((), None)]
)
@pytest.mark.parametrize("fold", [True, False])
def test_each_point_of_a_grid_runs_once(shape, group, fold):
    w = writer()
    counts = np.zeros(shape, np.int32)
    x = w.tensor("x", info(counts), fold=fold)
    total = w.tensor("total", ckw.TensorInfo(np.int32, 1))
    at = w.grid(*x.shape)
    x.store(x.load(at) + 1, at)
    total.atomic("add", 1, 0)
    ran = np.zeros(1, np.int32)
    ckw.launch(w.emit(), counts, ran, work_group=group)
    assert (counts == 1).all()
    assert ran == counts.size


def test_a_grid_of_a_negative_size_is_empty_and_a_shape_may_be_given_whole():
    @ckw.kernel
    def interior(w, x):
        i, j = w.grid([size - 2 for size in x.shape])
        x.store(1, (i + 1, j + 1), where=ckw.arange(2) == 0)

    for shape, count in [((1, 1), 0), ((3, 4), 2)]:
        interior(x := np.zeros(shape))
        assert x.sum() == count


def test_ids_of_groups_and_items():
    @ckw.kernel
    def label(w, out):
        g, h = w.groups(2, 3)
        a, b, c, d = w.items(2, 1, 2, 2)
        out.store(((((g * 3 + h) * 2 + a) + b) * 2 + c) * 2 + d, (g, h, a, b, c, d))

    out = np.zeros((2, 3, 2, 1, 2, 2), np.int32)
    label(out)
    assert out.ravel().tolist() == list(range(48))


@pytest.mark.parametrize("items", [1, 3, 64, 70])
def test_a_group_sum_of_seventy_ones(items, path):
    @ckw.kernel
    def total(w, x, out):
        item, partial = w.items(items), w.var(0.0)
        with w.loop(item, x.dim(0), items) as k:
            partial += x.load(k)
        out.store(w.group_reduce("sum", partial), item)

    out = np.zeros(items, np.float32)
    total(np.ones(70, np.float32), out)
    assert (out == 70).all()


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16])
def test_every_group_reduction_of_tiles_in_a_loop(dtype, path, rng):
    kinds = ["sum", "prod", "max", "min", "any", "all"]

    @ckw.kernel
    def reduce(w, x, out):
        group = w.groups(2)
        a, b = w.items(2, 5)
        with w.loop(2) as k:
            tile = x.load((group, k, a, b, 0, 0), (2, 3))
            for number, kind in enumerate(kinds):
                out.store(w.group_reduce(kind, tile), (number, group, k, 0, 0), where=(a == 1) & (b == 2))

    x = rng.choice([0, -1, 1, 1, 1, 2, 2, 2, 2, 2], (2, 2, 2, 5, 2, 3)).astype(dtype)
    out = np.zeros((6, 2, 2, 2, 3))
    reduce(x, out)
    np.testing.assert_array_equal(out, [getattr(x, kind)(axis=(2, 3)) for kind in kinds])


def test_local_and_private_tensors_are_bounded_like_any_other(rng):
    @ckw.kernel
    def count(w, x, out):
        item = w.items(8)
        own, shared = w.private(np.int32, 4), w.local(np.int32, 4)
        own.store(ckw.zeros(4, np.int32), 0)
        shared.store(0, item)
        with w.loop(x.dim(1)) as k:
            value = x.load((item, k))
            own.store(own.load(value) + 1, value)
        w.barrier()
        shared.atomic("add", own.load(0, 4), 0)
        w.barrier()
        out.store(shared.load(item - 2, fill=-1), item)

    x, out = rng.integers(-2, 7, (8, 10)), np.zeros(8, np.int32)
    count(x, out)
    assert out.tolist() == [-1, -1, *((x == value).sum() for value in range(4)), -1, -1]


def test_barriers_in_control_flow_that_the_whole_group_shares(path):
    @ckw.kernel
    def halve(w, limits, out):
        group, item = w.groups(3), w.items(4)
        with w.if_(group == 1):
            w.return_()
        value = w.var(100.0 * (item + 1))
        largest = w.var(w.group_reduce("max", value))
        with w.while_(lambda: largest > limits.load(group)):
            value /= 2
            largest.set(w.group_reduce("max", value))
        out.store(value, (group, item))

    out = np.zeros((3, 4), np.float32)
    halve(np.array([100, 0, 30], np.float32), out)
    assert out.tolist() == [[25, 50, 75, 100], [0] * 4, [6.25, 12.5, 18.75, 25]]


def test_too_much_private_memory_across_a_barrier_is_right_or_refused():
    @ckw.kernel
    def hoard(w, out):
        item, own = w.items(1024), w.private(np.float32, 4096)
        own.store(item, item * 4)
        w.barrier()
        out.store(own.load(item * 4), item)

    out = np.zeros(1024, np.float32)
    if ckw.context().is_cpu:
        with pytest.raises(ckw.LimitError, match="16384 private bytes"):
            hoard(out)


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 3), (np.uint8, 21), (np.float64, 17)])
def test_private_tensors_of_odd_sizes_survive_a_barrier(dtype, size, path, rng):
    @ckw.kernel
    def rotate(w, x, out):
        group, item = w.groups(x.dim(0)), w.items(x.dim(1))
        own = w.private(x.dtype, size)
        own.store(x.load((group, item, 0), size), 0)
        w.barrier()
        with w.loop(size) as k:
            out.store(own.load((k + item) % size), (group, item, k))

    x = rng.integers(0, 100, (9, 6, size)).astype(dtype)
    out = np.zeros_like(x)
    rotate(x, out)
    np.testing.assert_array_equal(out, np.stack([np.roll(x[:, item], -item, axis=1) for item in range(6)], axis=1))


@pytest.mark.parametrize(("items", "waits"), [(1, False), (1, True), (2, True)])
def test_each_item_of_a_narrow_group_runs_once(items, waits):
    count, kernel = np.zeros(1, np.int32), counted(items, waits)
    ckw.launch(kernel, count, np.zeros((4, 2, 20), np.float32))
    assert count == 4 * items
    assert ("barrier" in kernel.source) == (items > 1)
