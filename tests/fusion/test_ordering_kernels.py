"""The kernels behind scans and sorts, on each path."""

import dataclasses

import numpy as np
import pytest

import ckw
from tests.fusion.agree import agree, agree_at_each, floats, same, share_a_kernel
from tests.fusion.test_ordering import values


def scattered(dtype, *shape):
    """Half of them are ties or extremes."""
    return np.where(floats(*shape) > 0, values(dtype, *shape), (floats(*shape, seed=1) * 50).astype(int).astype(dtype))


@pytest.mark.memory
def test_scans(path):
    agree(lambda x, y: (x.cumsum() * 2, np.maximum.accumulate(y)), values("i1", 1031), values("f4", 300, 5))


@pytest.mark.memory
def test_short_sorts(path):
    agree(lambda x: np.sort(x) + 1, scattered("f4", 19, 37), kernels=1)


@pytest.mark.memory
def test_long_sort(path):
    agree(lambda x: np.sort(x), scattered("i8", 4099))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [("f8", (70001,), 0), ("u4", (3, 5000), 1), ("f2", (2, 45, 21), 1), ("?", (33, 3), 1), ("u1", (4500, 2), 0)],
)
def test_sorts(path, dtype, shape, axis):
    agree(lambda x: np.sort(x, axis), scattered(dtype, *shape))


@pytest.mark.thorough
def test_orders_quantiles_and_searches(path):
    def work(x, table):
        return x.argsort(stable=True), np.nanpercentile(x, [5, 50], 1), np.interp(x, table, table**2)

    agree(work, scattered("f8", 9, 70), np.sort(floats(100) * 40))


@pytest.mark.thorough
def test_scans_keep_numpys_order_where_it_matters(path):
    def scans(x, y, z):
        return x.cumprod(), y.cumsum(), z.cumprod(), z.cumsum(), np.logaddexp.accumulate(x)

    agree(scans, np.array([1e-300, 1e200, 1e200, 1e-100] * 80), np.ones(3000, "f2"), np.array([np.inf, 2, 1j]))


@pytest.mark.thorough
def test_many_cores():
    with ckw.Context(paths="cpu") as context:
        context.target = dataclasses.replace(context.target, compute_units=8)
        agree(lambda x: (np.sort(x), x.cumsum()), scattered("i4", 140001))


@pytest.mark.thorough
@pytest.mark.parametrize("length", [90, 5000])
def test_one_kernel_serves_other_sizes(path, length):
    def work(x):
        return np.sort(x), x.cumsum(1)

    def make(*shape):
        return (scattered("i4", *shape),)

    fused = ckw.fuse(work)
    fused.explain(*make(2, 3))
    share_a_kernel(fused, work, make, (2, 3), (3, length), (2, 2), (17, 33), (4, length + 20))


@pytest.mark.thorough
def test_described_sizes(path):
    kernel = ckw.fuse(lambda x: np.sort(x).cumsum(0)).emit(ckw.TensorInfo(np.int64, ("m", "n")))
    for shape in [(0, 4), (3, 0), (1, 1), (5, 9000), (300, 7)]:
        x, out = scattered("i8", *shape), np.empty(shape, np.int64)
        ckw.launch(kernel, x, out)
        same(out, np.sort(x).cumsum(0))


def awkward_lines(dtype, length):
    ramp = np.arange(length)
    lines = [ramp, -ramp, ramp * 0, ramp % 2, ramp % 16, np.minimum(ramp, length - ramp), ramp > 2]
    return np.concatenate([np.array(lines).astype(dtype), scattered(dtype, 30, length), values(dtype, 9, length)])


@pytest.mark.memory
def test_selection():
    agree(lambda x: np.nanquantile(x, np.float64([0, 0.4, 1]), 1, method="lower"), awkward_lines("f4", 1001))


@pytest.mark.thorough
@pytest.mark.parametrize(("dtype", "length"), [("i1", 131), ("u8", 1000), ("f4", 300)])
def test_partitions(dtype, length):
    fused, x = ckw.fuse(lambda x, k: (np.partition(x, k), np.argpartition(x.T, k, 0).T)), awkward_lines(dtype, length)
    for k in (0, 5, length // 2, -1):
        parted, order = fused(x, k)
        same(np.sort(order), np.broadcast_to(np.arange(length), x.shape))
        for each in (parted, np.take_along_axis(x, order, 1)):
            same(each[:, k], np.sort(x)[:, k])
            same(np.hstack([np.sort(each[:, :k]), np.sort(each[:, k:])]), np.sort(x))


@pytest.mark.thorough
def test_a_long_median_and_the_gradient_of_a_partition(path):
    agree(lambda x: np.median(x), floats(300, 200, dtype="f8"))
    value, slope = ckw.value_and_grad(lambda x: (np.partition(x, 9) * np.arange(200)).sum())(
        x := floats(200, dtype="f8")
    )
    assert np.isclose(value, slope @ x)
    same(np.sort(slope), np.arange(200.0))


def queries(dtype):
    """In order, dense and then sparse, then backwards, and then in no order."""
    ordered = np.sort(scattered(dtype, 3000))
    return np.concatenate([ordered, ordered[::40], ordered[::-3], scattered(dtype, 1001)])


@pytest.mark.memory
def test_interp():
    xp = np.sort(floats(300, dtype="f8") * 40).round()
    agree(lambda x, xp, fp: np.interp(x, xp, fp), queries("f8"), xp, values("f8", 300))


@pytest.mark.thorough
@pytest.mark.parametrize(("dtype", "length"), [("f4", 2000), ("i2", 33), ("u8", 256)])
def test_searches(dtype, length):
    calls = [
        (queries(dtype), np.sort(each))
        for each in (scattered(dtype, length), values(dtype, length, special=False) % 99)
    ]
    agree_at_each(lambda v, a: (a.searchsorted(v) + 1, np.isin(v, a)), calls)


@pytest.mark.thorough
def test_a_loop_over_lines_is_one_call():
    def rows(x):
        out = np.empty_like(x)
        for i in range(len(x)):
            out[i] = np.sort(x[i]).cumsum() + np.median(x[i])
        return out

    x = floats(70, 150, dtype="f8")
    assert "operator result 70 x" in agree(rows, x).explain(x)


@pytest.mark.thorough
def test_lengths_that_change_within_a_call(path):
    def growing(x):
        total = np.sort(x[x > 0]).cumsum().sum() + np.sort(x[x > 9]).sum()
        for i in range(len(x)):
            total += np.sort(x[:i])[::2].sum() + np.searchsorted(abs(x[:i]).cumsum(), 3.0)
        return total

    agree(growing, floats(150, dtype="f8"))
