"""float32 that stands for NumPy's float64 loses nothing when it meets float64, and brings no double otherwise."""

import numpy as np
import pytest

import ckw

COUNT = 8


def guesses(xp, i, counts, x):
    yield from (i * 0.1, i / 3, xp.sqrt(i), xp.arange(COUNT) * 0.1, xp.where(i > 2, 0.1, 0.2), x + i * 0.1)
    yield from (counts / 7, (i * 0.1 + 0.7) ** 2 - 1 / (i + 1), (i / 3).astype(x.dtype), i / 3 % 0.7, abs(-i / 3))
    yield from (xp.full(COUNT, 0.1), xp.ones(COUNT) / 3, xp.zeros_like(i / 3) + 0.1, xp.array([0.1] * COUNT) * 3)
    yield from ((i / 3)[::-1], xp.stack([i / 3, i * 0.1]).T.sum(1), xp.clip(i / 3, 0.1, 1.1), (i / 3).max() + i)
    yield from (xp.where(counts > 2, i / 3, 0.1), (i[:1] / 3 + 0.1) @ (i / 7).reshape(1, -1), xp.maximum(x, i / 3))


@ckw.kernel
def store_guesses(w, counts, x, out):
    for row, value in enumerate(guesses(ckw, w.grid(1) + ckw.arange(COUNT), counts.load(0, COUNT), x.load(0, COUNT))):
        out.store(w.let("value", value), (row, 0))


def test_integers_and_python_floats_reach_float64_unrounded(path, rng):
    counts, x = rng.integers(0, 9, COUNT, np.int32), rng.random(COUNT)
    expected = np.array([*guesses(np, np.arange(COUNT), counts, x)])
    out = np.empty_like(expected)
    store_guesses(counts, x, out)
    np.testing.assert_allclose(out, expected, rtol=4e-16)
    assert "double" not in store_guesses.source(counts, x.astype(np.float32), out.astype(np.float32))


@ckw.kernel
def steps(w, x, out):
    time, pair, total, marked = w.var(0.0), w.var(ckw.zeros(2)), w.var(0.0), w.var(0.1)
    with w.loop(3) as k:
        out.store(time, k)
        time += 0.1
        pair[1] = ckw.fma(k, 0.1, pair[1])
        total += x.load(k)
    w.raw("{{ marked }} = 2;", marked=marked)
    out.store(ckw.stack([pair[1], total, marked]), 3)
    out.store((time * 3).astype(np.float32), 6)


def test_so_do_variables(path):
    x, out = np.float32([0.1, 0.2, 0.3]), np.empty(7)
    steps(x, out)
    np.testing.assert_allclose(out[:6], [0, 0.1, 0.2, 0.3, x[0] + x[1] + x[2], 2], rtol=4e-16)
    assert out[6] == np.float32(out[6])
    assert "double" not in steps.source(x, out.astype(np.float32))


STARTS = [0.0, ckw.zeros(2), ckw.ones(2), ckw.full(2, 0.5), ckw.array([0.5, 1]), ckw.zeros_like(ckw.zeros(2)) + 1]
UPDATES = [
    lambda v, x: v.__iadd__(x**2),
    lambda v, x: v.set(ckw.maximum(v, x)),
    lambda v, x: v.__setitem__(..., x),
    lambda v, x: v.set(ckw.matmul(x.reshape(1), x.reshape(1), v.sum())),
]


def loaded(dtype):
    w = ckw.KernelWriter("k")
    return w, w.tensor("x", ckw.TensorInfo(dtype, 1)).load(0)


@pytest.mark.parametrize("update", UPDATES)
def test_a_variable_whose_dtype_nobody_chose_refuses_what_it_cannot_hold(update):
    w, x = loaded(np.float64)
    for start in STARTS:
        with pytest.raises(ckw.TraceError, match="round float64 into a float32 variable"):
            update(w.var(start), x)
        update(w.var(start, np.float32), x)
    for start in (0, ckw.full(2, 0)):
        with pytest.raises(ckw.TraceError, match="put float64 into a variable of int64"):
            update(w.var(start), x)


def test_a_count_is_not_added_to_a_flag():
    w, x = loaded(np.int32)
    flag = w.var(False)
    with pytest.raises(ckw.TraceError, match="put int32 into a variable of bool"):
        flag += x


@pytest.mark.parametrize(("dtype", "summed"), [("f8", "f8"), ("f4", "f4"), ("f2", "f4"), ("i4", "f4")])
def test_an_accumulator_with_no_dtype_is_as_wide_as_the_product(dtype, summed):
    row = loaded(dtype)[1].reshape(1)
    assert ckw.matmul(row, row, ckw.zeros(())).dtype == summed


def decisions(xp, i, x):
    yield from (xp.where(i * 0.1 > 0.3, x, 0), ((i + 2**25 + 1) / 1).astype(np.int64), xp.isinf(i * 1e300))
    yield from (i + 2**25 > 2.0**25 + 0.5, xp.logical_not(i * 1e-60), xp.frexp(i * 1e60)[1], xp.round(i / 7, 3))


@ckw.kernel
def decide(w, x, out):
    w.groups(1)
    i = w.items(COUNT)
    values = [*decisions(ckw, i, x.load(i)), w.group_reduce("sum", i * 0.1), w.shuffle(i * 0.1, i + 1)]
    for row, value in enumerate([*values, w.group_reduce("max", 0.1)]):
        out.store(value, (row, i))


def test_a_float64_kernel_compares_converts_and_exchanges_in_float64(path):
    i, x = np.arange(COUNT), np.ones(COUNT)
    expected = np.array(np.broadcast_arrays(*decisions(np, i, x), (i * 0.1).sum(), np.roll(i * 0.1, -1), 0.1))
    out = np.empty_like(expected)
    decide(x, out)
    np.testing.assert_allclose(out, expected, rtol=4e-16)
    assert "double" not in decide.source(x.astype(np.float32), out.astype(np.float32))


def test_wide_integers_are_not_stored_through_float32(path):
    @ckw.kernel
    def store(w, out):
        i = w.grid(out.dim(0))
        out.store((i + 2**25 + 1) / 1, i)

    out = np.empty(3, np.int64)
    store(out)
    assert out.tolist() == [2**25 + 1, 2**25 + 2, 2**25 + 3]
    assert "double" not in store.source(out.astype(np.uint8))


def test_a_group_operation_in_float32_does_not_pass_for_float64():
    @ckw.kernel
    def total(w, out, *, dtype):
        w.groups(1)
        result = w.var(0.0)
        result += w.group_reduce("sum", w.items(4) * 0.1)
        out.store(result.astype(dtype), 0)

    assert "double" not in total.source(np.empty(1, np.float32), dtype=np.float32)
    with pytest.raises(ckw.TraceError, match="rounds to float32, but its result is needed as float64"):
        total.source(np.empty(1, np.float32), dtype=np.float64)
