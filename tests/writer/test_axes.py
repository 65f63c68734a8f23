"""Scans, means, positions of extremes, sorts and rolls of tiles mean what NumPy's do."""

import numpy as np
import pytest

import ckw
from ckw.writer.sorting import _partners, _row_pairs
from tests.support import awkward, compute, same_as_numpy, writer

thorough = pytest.mark.thorough


def orders(xp, t):
    for axis in (*range(t.ndim), None):
        yield from (xp.sort(t, axis), np.argsort(t, axis, kind="stable"), t.argmax(axis), xp.roll(t, -3, axis))
        yield np.argmin(t, axis, keepdims=True)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("f4", (3, 6)),
        *(
            pytest.param(*each, marks=thorough)
            for each in [("f2", (9, 2)), ("f8", (19,)), ("?", (2, 5)), ("u8", (5, 1)), ("i1", (70,)), ("u2", (1,))]
        ),
    ],
)
def test_orders_with_ties_and_nan(dtype, shape, path, rng):
    values = awkward(dtype, shape, rng)
    if dtype[0] == "f":
        values.flat[[1, 2, 7, 8]] = -np.nan, 0.0, np.nan, -0.0
    same_as_numpy(orders, values)


@thorough
def test_complex_numbers_are_ordered_by_their_parts(rng):
    values = rng.choice(np.float32([np.nan, -0.0, 0, 1, 1, -2]), (2, 14)).view(np.complex64)
    same_as_numpy(lambda xp, t: (part for each in orders(xp, t) for part in (each.real, each.imag)), values)


@pytest.mark.parametrize("count", range(1, 14))
def test_the_networks_sort_all_zeros_and_ones(count):
    """And so they sort anything."""
    bits = np.indices((2,) * count).reshape(count, -1)
    by_rows, by_lanes = bits.copy(), bits
    for pair in map(list, _row_pairs(count)):
        by_rows[pair] = np.sort(by_rows[pair], 0)
    for partner in _partners(np.arange(count), count):
        is_low = (np.arange(count) < partner)[:, None]
        by_lanes = np.where(is_low, by_lanes & by_lanes[partner], by_lanes | by_lanes[partner])
    assert (by_rows == np.sort(bits, 0)).all() and (by_lanes == by_rows).all()


def scans(xp, t):
    for axis in (*range(t.ndim), None):
        yield from (t.cumsum(axis), np.cumprod(t, axis))
    yield from (t.cumsum(-1, np.int8), np.cumsum(t.reshape(-1)[0]))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("u1", (2, 21)), *(pytest.param(*each, marks=thorough) for each in [("?", (7,)), ("f4", (3, 4)), ("f2", (5,))])],
)
def test_scans(dtype, shape, rng):
    same_as_numpy(scans, rng.integers(-3, 4, shape).astype(dtype))


def test_means_and_guessed_floats(rng):
    counts, halves = rng.integers(2**61, 2**62, (3, 5)), np.full(300, 250, np.float16)

    def program(w, counts, halves):
        tenths = ckw.arange(5) * -0.1
        yield from (counts.mean(0), np.mean(counts > 0), halves.mean(), counts.mean(1, np.float64, keepdims=True))
        yield from (each.astype(np.float64) for each in (counts.mean(), tenths.cumsum(), ckw.sort(tenths)))

    columns, ones, half, rows, whole, running, ordered = compute(program, counts, halves)
    assert (columns.dtype, ones, half, half.dtype) == (np.float32, 1, 250, np.float16)
    np.testing.assert_allclose(columns, counts.mean(0), 1e-6)
    np.testing.assert_allclose(rows, counts.mean(1, keepdims=True), 1e-14)
    np.testing.assert_allclose([whole, *running], [counts.mean(), *np.cumsum(np.arange(5) * -0.1)], 1e-14)
    np.testing.assert_array_equal(ordered, np.sort(np.arange(5) * -0.1))


@thorough
def test_traced_shifts_and_sorted_indices(rng):
    def program(xp, t, shifts):
        yield from (np.roll(t, shifts[0]), xp.roll(t, (shifts[1], shifts[2]), (0, 1)), xp.roll(t, 1, (0, -1)))
        yield xp.sort(xp.arange(6) * shifts[1] % 7)

    same_as_numpy(program, rng.random((3, 5), np.float32), np.array([7, -4, 2**40 + 2]))


@thorough
@pytest.mark.memory
@pytest.mark.parametrize(("dtype", "shape"), [("f4", (19, 45)), ("i4", (801,))])
def test_large_tiles(dtype, shape, rng):
    def program(xp, t):
        for axis in range(t.ndim):
            yield from (xp.sort(t, axis), t.argmax(axis), xp.roll(t, (t.reshape(-1)[0] > 0) - 4, axis))
            yield (t > 0).cumsum(axis, np.int32)
        yield from (np.argsort(t, 0, kind="stable"), t.argmin(), xp.roll(t, 5))

    same_as_numpy(program, awkward(dtype, shape, rng))


@pytest.mark.parametrize("function", [ckw.sort, ckw.argsort, np.cumsum, lambda t, axis: ckw.roll(t, 3, axis)])
def test_the_source_for_a_large_tile_grows_with_the_steps_alone(function):
    w = writer()
    x = w.tensor("x", ckw.TensorInfo(np.float32, (64, 64)))
    x.store(function(x.load((0, 0), x.shape), 1), (0, 0))
    assert w.emit().source.count("\n") < 750


def test_a_median_keeps_only_the_comparisons_that_it_needs():
    def length(pick):
        w = writer()
        x = w.tensor("x", ckw.TensorInfo(np.int32, (9, 4)))
        x.store(ckw.sort(x.load((0, 0), (9, 4)), 0)[pick], (0, 0))
        source = w.emit().source
        return source.count("?") + source.count("min(") + source.count("max(")

    assert length(4) < 0.8 * length(slice(None))
