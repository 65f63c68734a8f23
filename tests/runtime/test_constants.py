import gc
import pickle

import numpy as np
import pytest

import ckw


@ckw.kernel
def packed(w, weights, x, by):
    doubled, shifted, mixed = (w.scratch(np.int32, x.shape) for _ in range(3))
    with w.stage("double"):
        i = w.grid(x.dim(0))
        doubled.store(weights.load(i) * by, i)
    with w.stage("shift"):
        i = w.grid(x.dim(0))
        shifted.store(doubled.load(i) + 1, i)
    with w.stage("mix"):
        i = w.grid(x.dim(0))
        mixed.store(shifted.load(i) + x.load(i), i)
    with w.stage("finish"):
        i = w.grid(x.dim(0))
        x.store(mixed.load(i), i)


def launches(weights, by=2):
    x, stats = np.full(4, 100, np.int32), ckw.context().stats
    before = stats.launches
    packed(weights, x, by)
    np.testing.assert_array_equal(x, np.asarray(weights) * by + 101)
    return stats.launches - before


@pytest.fixture(autouse=True)
def _empty_cache():
    ckw.constant_cache.clear()


@pytest.mark.parametrize("place", [np.array, ckw.to_device])
def test_a_constant_is_a_snapshot(place):
    original = place(np.arange(6.0).reshape(2, 3))
    fixed = ckw.constant(original.T)
    original.fill(9)
    assert (fixed.shape, fixed.dtype, fixed.ndim, fixed.from_host) == ((3, 2), np.float64, 2, place is np.array)
    assert np.asarray(pickle.loads(pickle.dumps(fixed))).tolist() == [[0, 3], [1, 4], [2, 5]]
    assert ckw.constant(fixed) is fixed
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(fixed)[0] = 1


def test_stages_that_read_only_constants_run_once():
    first, second = (ckw.constant(np.int32([1, 2, 3, 4]) * sign) for sign in (1, -1))
    assert [launches(each) for each in (first, first, first, first, second, first, second)] == [4, 2, 2, 2, 4, 2, 2]
    assert [launches(first, by) for by in (3, 3, 2)] == [4, 2, 2]
    ckw.clear_caches()
    assert launches(first) == 4


def test_ordinary_arrays_are_never_cached():
    weights = np.int32([1, 2, 3, 4])
    for _ in range(4):
        weights += 1
        assert launches(weights) == 4


def test_the_default_limit_follows_the_constants_that_exist(monkeypatch):
    monkeypatch.setattr(ckw.constant_cache, "limit", None)
    gc.collect()
    before, weights = ckw.constant_cache.limit, ckw.constant(np.zeros(1000, np.uint8))
    assert ckw.constant_cache.limit == before + 3000
    del weights
    assert ckw.constant_cache.limit == before


def test_constants_that_are_used_in_turn_do_not_displace_each_other(monkeypatch):
    monkeypatch.setattr(ckw.constant_cache, "limit", 64)
    a, b, c = (ckw.constant(np.full(4, value, np.int32)) for value in range(3))
    assert [launches(each) for each in (a, b, c) * 100] == [4, 4, 4] + [2, 2, 4] * 99
    assert "raise ckw.constant_cache.limit" in ckw.context().advisories[-1]
    assert [launches(each) for each in (a, c) * 130][-2:] == [2, 2]  # The idle one has made way.
    assert not any("constant_cache" in each for each in ckw.context().advisories)
    assert ckw.constant_cache.nbytes == 64
    del a, b, c
    gc.collect()
    assert ckw.constant_cache.nbytes == 0


@pytest.mark.parametrize("captured", [False, True])
def test_constants_with_no_room_run_as_ordinary_arrays_do(monkeypatch, rng, captured):
    x, w = rng.random((2, 64), np.float32), rng.random((64, 64), np.float32)
    fixed = ckw.constant(w)
    layer = ckw.fuse(lambda x, *weights: x @ (weights[0] if weights else fixed))

    def counted(*weights):
        before = current.stats.launches
        np.testing.assert_allclose(layer(x, *weights), x @ w, rtol=1e-5)
        return current.stats.launches - before, sum("constant_cache" in each for each in current.advisories)

    given = () if captured else (fixed,)
    with ckw.Context(paths="cpu") as current:
        monkeypatch.setattr(ckw.constant_cache, "limit", w.nbytes - 1)
        assert counted(w) == (1, 0)
        assert [counted(*given) for _ in range(4)] == [(2, 1), (1, 1), (1, 1), (1, 1)]
        ckw.constant_cache.limit = w.nbytes
        assert [counted(*given) for _ in range(3)] == [(2, 0), (1, 0), (1, 0)]
        assert ckw.constant_cache.nbytes == w.nbytes


def test_scratch_that_a_later_stage_changes_is_not_cached():
    @ckw.kernel
    def accumulate(w, start, x):
        total = w.scratch(np.int32, 1)
        with w.stage("start"):
            total.store(start.load(0), 0)
        with w.stage("add"):
            total.atomic("add", x.load(w.grid(x.dim(0))), 0)
        with w.stage("finish"):
            x.store(total.load(0), 0)

    start = ckw.constant(np.int32([10]))
    for _ in range(3):
        x = np.ones(3, np.int32)
        accumulate(start, x)
        assert x[0] == 13
