"""Indices mean int64, and take 32 bits wherever that gives the same."""

import numpy as np
import pytest

import ckw


@pytest.mark.parametrize("fold", [True, False])
def test_indices_past_32_bits(fold):
    @ckw.kernel(fold=fold)
    def scaled(w, out, factor):
        i = w.grid(out.dim(0))
        lanes = (i + ckw.arange(2)) * factor
        out.store(
            ckw.concatenate([lanes, lanes // 7, (lanes - 5) % 1000, ckw.stack([i * 2**31, (i << 40) >> 3])]), (i, 0)
        )

    out, i = np.zeros((5, 8), np.int64), np.arange(5)[:, None]
    for factor in (3, 2**28, 2**29, -(2**29), 2**31, 2**50, 4):
        scaled(out, factor)
        lanes = (i + np.arange(2)) * factor
        np.testing.assert_array_equal(out, np.hstack([lanes, lanes // 7, (lanes - 5) % 1000, i * 2**31, i << 37]))


def test_a_loop_may_end_near_the_top_of_32_bits():
    @ckw.kernel
    def count(w, out, stop):
        trips = w.var(0)
        with w.loop(0, stop, 2**30 - 1):
            trips += 1
        out.store(trips, 0)

    out = np.zeros(1, np.int64)
    count(out, 2**31 - 1)
    assert out == 3


@pytest.mark.slow
def test_a_broadcast_of_more_than_2_to_the_31_elements_is_rebuilt_wide():
    w = ckw.KernelWriter("total")
    x = w.tensor("x", ckw.TensorInfo(np.uint8, (None, None), strides=(None, 0)))
    out = w.tensor("out", ckw.TensorInfo(np.int64, 2))
    i, total = w.grid(x.dim(0)), w.var(ckw.zeros(16, np.int32))
    with w.loop(0, x.dim(1), 16) as k:
        total += x.load((i, k), 16)
    out.atomic("add", total.sum(), 0)
    out.atomic("max", (i + 1) * x.dim(1), 1)
    kernel = w.emit()
    assert "const int x_dim0" in kernel.source
    for shape in [(3, 40), (65537, 32768)]:
        result = np.zeros(2, np.int64)
        ckw.launch(kernel, np.broadcast_to(np.uint8(1), shape), result)
        assert result.tolist() == [shape[0] * shape[1]] * 2


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("fold", [True, False])
def test_addresses_past_32_bits(fold):
    @ckw.kernel(fold=fold)
    def mark(w, x):
        i = w.grid(x.dim(0))
        x.store(i + 1, (i, x.dim(1) - 1))

    x = np.zeros((3, 2**30), np.uint8)  # Its pages stay untouched.
    mark(x)
    assert x[:, -1].tolist() == [1, 2, 3]


@pytest.mark.parametrize("fold", [True, False])
def test_hashes_of_indices_wrap_and_stay_inside(fold):
    def hashes(i, loaded, size):
        h = i
        for _ in range(3):
            h = h * 1103515245 + 12345
        yield from (h % size, ((i + loaded) * 0x1E3779B97F4A7C15 >> 60) % size, i * i * i * i * i * i * i % size)

    @ckw.kernel(fold=fold)
    def lookup(w, table, salt, out):
        i = w.grid(out.dim(0))
        out.store([table.load(at) for at in hashes(i, salt.load(0), table.dim(0))], (i, 0))

    table, out = np.arange(-20, 30)[20:30], np.zeros((5000, 3), np.int64)
    lookup(table, np.uint8([200]), out)
    np.testing.assert_array_equal(out.T, list(hashes(np.arange(5000), np.uint8(200), 10)))


def test_a_launch_whose_indices_may_overflow_is_refused():
    @ckw.kernel
    def scatter(w, x, count, factor):
        i = w.grid(count)
        x.store(1, i * i * factor % 10)

    x = np.zeros(30, np.int32)
    scatter(x[10:20], 1000, 2**40 + 1)
    assert not x[:10].any() and x[10]
    with pytest.raises(ckw.ArgumentError, match="may overflow 64 bits"):
        scatter(x[10:20], 1000, 2**50)


def test_a_narrow_index_compares_with_a_wide_constant():
    @ckw.kernel(fold=False)
    def below(w, out):
        i = w.grid(out.dim(0))
        out.store(i < 2**32, i)

    below(out := np.zeros(3, bool))
    assert out.all()
