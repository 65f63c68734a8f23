"""`store_packed`, and the atomics on bits."""

import numpy as np
import pytest

import ckw
from tests.support import awkward, instruction_sets


@ckw.kernel
def pack(w, x, masks, starts, out, counts):
    i = w.grid(x.dim(0))
    tile, mask = (each.load((i, 0), each.dim(1)) for each in (x, masks))
    counts.store(out.store_packed(tile, (i, starts.load(i)), where=mask), i)


def check(dtype, width, rng):
    rows = 60
    x, masks = awkward(dtype, (rows, width), rng), rng.random((rows, width)) < np.linspace(-0.1, 1.1, rows)[:, None]
    starts, out, counts = rng.integers(-3, 9, rows), np.ones((rows, width + 4), dtype), np.zeros(rows, np.int32)
    pack(x, masks, starts, out, counts)
    expected = np.ones((rows, width + 12), dtype)
    for row, values, mask, start in zip(expected, x, masks, starts + 3, strict=True):
        row[start : start + mask.sum()] = values[mask]
    np.testing.assert_array_equal(out, expected[:, 3:-5])
    np.testing.assert_array_equal(counts, masks.sum(1))


@pytest.mark.memory
def test_only_the_chosen_are_written(path, rng):
    check(np.float32, 21, rng)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.int32, np.float64])
def test_on_each_set_of_instructions(dtype, rng):
    for _ in instruction_sets():
        check(dtype, 31, rng)


@pytest.mark.memory
@pytest.mark.parametrize("shape", [(16,), *(pytest.param(x, marks=pytest.mark.thorough) for x in [(2, 5), (19,)])])
def test_only_lanes_that_are_on_are_packed(path, shape, rng):
    @ckw.kernel
    def kernel(w, x, odd, even, counts):
        first, second = w.var(0), w.var(0)
        with w.loop(x.dim(0)) as k:
            tile = x.load((k, *[0] * len(shape)), shape)
            with w.if_(tile % 2 == 1):
                first += odd.store_packed(tile, first, where=tile > 3)
            with w.else_():
                count = even.store_packed(tile, second)
                second += count
                counts.store(count, k)
            with w.if_(tile < 3):
                w.break_()

    x = rng.integers(0, 20, (12, *shape), np.int32)
    x[1] = 5
    odd, even, counts = np.full((3, x.size), -1, np.int32)
    kernel(x, odd, even, counts)
    on = np.cumsum(x < 3, 0) - (x < 3) == 0
    for out, chosen in (odd, on & (x % 2 == 1) & (x > 3)), (even, on & (x % 2 == 0)):
        assert out.tolist() == [*x[chosen], *[-1] * (~chosen).sum()]
    assert counts[:12].tolist() == [each.sum() or -1 for each in chosen]


@pytest.mark.memory
@pytest.mark.thorough
def test_rows_go_in_order_along_any_axis_and_masks_broadcast(rng):
    @ckw.kernel
    def kernel(w, x, out):
        tile = x.load((0, 0), (3, 4))
        count = out.store_packed(tile, (0, 0), where=tile > 0, axis=0)
        out.store_packed(ckw.arange(4), (count, 0), where=x.load((0, 0)) < 9, axis=0)
        out.store_packed(tile[0], (0, 1), where=np.array([False, True, False, True]), axis=0)
        out.store_packed(7, (2, 1), where=tile[0] < 9, axis=0)

    x, out = rng.standard_normal((3, 4)), np.zeros((16, 2))
    kernel(x, out)
    assert out[:, 0].tolist() == [*x[x > 0], 0, 1, 2, 3, *[0] * (x <= 0).sum()]
    assert out[:7, 1].tolist() == [x[0, 1], x[0, 3], 7, 7, 7, 7, 0]


@pytest.mark.memory
@pytest.mark.parametrize("dtype", [np.int32, pytest.param(np.uint64, marks=pytest.mark.thorough)])
def test_bitwise_atomics(dtype, rng):
    @ckw.kernel
    def kernel(w, x, out):
        values = x.load((w.grid(x.dim(0)), 0), 3)
        for row, kind in enumerate(("and", "or", "xor")):
            out.atomic(kind, values, (row, 0))

    x, out = awkward(dtype, (4, 3), rng), awkward(dtype, (3, 3), rng)
    ufuncs = np.bitwise_and, np.bitwise_or, np.bitwise_xor
    expected = [ufunc(start, ufunc.reduce(x)) for ufunc, start in zip(ufuncs, out, strict=True)]
    kernel(x, out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.memory
@pytest.mark.parametrize(
    "dtype", [np.int32, *(pytest.param(each, marks=pytest.mark.thorough) for each in ("f4", "f8"))]
)
def test_a_hash_set_by_compare_exchange(dtype, path, rng):
    @ckw.kernel
    def insert(w, keys, table):
        key = keys.load(w.grid(keys.dim(0) // 4) * 4, 4)
        with w.loop(table.dim(0)) as probe:
            old = table.atomic("compare_exchange", key, (key.astype(np.int32) + probe) % table.dim(0), expected=-1)
            with w.if_((old == -1) | (old == key)):
                w.break_()

    keys, table = rng.integers(-1, 90, 120).astype(dtype), np.full(101, -1, dtype)
    keys *= 3
    insert(keys, table)
    np.testing.assert_array_equal(np.sort(table[table != -1]), np.unique(keys))
