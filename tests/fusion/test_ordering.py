"""What scans, sorts, quantiles and searches mean. These run in the graph's interpreter, and build nothing."""

import warnings

import numpy as np
import pytest

import ckw
from ckw.fusion.graph import evaluate
from tests.fusion.agree import agree, agree_at_each, floats, same
from tests.fusion.interpreted import interpreting

DTYPES = ["?", "i1", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8", "c8"]
METHODS = [
    "inverted_cdf", "averaged_inverted_cdf", "closest_observation", "interpolated_inverted_cdf", "hazen", "weibull",
    "linear", "median_unbiased", "normal_unbiased", "lower", "higher", "midpoint", "nearest",
]  # fmt: skip


@pytest.fixture(autouse=True)
def _interpreted():
    with interpreting(), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


@pytest.fixture(params=["meaning", "definition"])
def either(request, monkeypatch):
    """The definition is what runs where no kernel can be launched."""
    if request.param == "definition":
        operands, compute, call = evaluate._operands, evaluate._compute, evaluate.MicroOp.CALL
        monkeypatch.setattr(evaluate, "_operands", lambda x: x.args[:1] if x.op is call else operands(x))
        monkeypatch.setattr(evaluate, "_compute", lambda x, seen: seen[x.args[0]] if x.op is call else compute(x, seen))


def values(dtype, *shape, special=True):
    """With ties, and with the extremes of the dtype."""
    rng, dtype = np.random.default_rng([*shape]), np.dtype(dtype)
    x = rng.integers(-5, 6, shape)
    x = (x + 1j * rng.integers(-2, 3, shape) if dtype.kind == "c" else x > 0 if dtype.kind == "b" else x).astype(dtype)
    if special and dtype.kind != "b":
        far = [np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype.kind in "iu" else [np.nan, np.inf, -np.inf, -0.0]
        x = np.where(rng.random(shape) < 0.2, rng.choice(np.array(far, dtype), shape), x)
    return x


@pytest.mark.parametrize("dtype", DTYPES)
def test_running_sums_and_products(dtype):
    def running(x):
        return (
            *(x.cumsum(), x.cumsum(1), np.cumprod(x, 0), x.T.cumsum(-1), np.nancumsum(x, 2), np.nancumprod(x, 1)),
            *(np.cumulative_sum(x, axis=1, include_initial=True), np.cumulative_prod(x[0, 0]), np.cumsum(x[0, 0, 0])),
            *(x[:, :0].cumsum(1), np.cumulative_sum(x[0, 0, :0], include_initial=True), x.cumsum(0, np.complex128)),
        )

    agree(running, values(dtype, 3, 4, 5, special=dtype != "c8"))


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f4"])
def test_accumulate(dtype, either):
    ufuncs = [np.add, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin]
    ufuncs += [np.logical_and, np.logical_or, np.logical_xor]
    ufuncs += [np.logaddexp, np.logaddexp2] if dtype == "f4" else [np.bitwise_and, np.bitwise_or, np.bitwise_xor]
    agree(lambda x: [each.accumulate(x, axis) for each in ufuncs for axis in (0, 1)], values(dtype, 6, 7))


@pytest.mark.parametrize("dtype", DTYPES)
def test_sorts(dtype, either):
    def sorts(x):
        return [(np.sort(x, axis), np.argsort(x, axis, stable=True)) for axis in (0, 1, None)], np.sort(x[:, :0])

    agree(sorts, values(dtype, 6, 9))


def test_lexsort():
    def orders(a, b, c):
        return np.lexsort((a, b, c)), np.lexsort([b, a], axis=0), np.lexsort(a), np.sort_complex(c)

    agree(orders, values("f8", 4, 30), values("?", 4, 30), values("i1", 4, 30))


def test_writes():
    def write(x, y, z):
        x[::2].sort(axis=0)
        np.cumsum(x, 1, out=y)
        np.add.accumulate(z, out=z)
        np.median(x, 0, out=z[:5])
        np.percentile(x, [10, 60], 0, out=y[:2])

    agree(write, floats(6, 5), floats(6, 5, dtype="f8"), floats(9))


@pytest.mark.parametrize("kth", [0, 7, -2, [1, 5]])
def test_partitions(kth):
    def parts(x):
        y = x.copy()
        y.partition(kth)
        return np.partition(x, kth), np.take_along_axis(x, x.argpartition(kth), -1), y

    x = values("f4", 3, 11)
    for each in ckw.fuse(parts)(x):
        same(np.sort(each), np.sort(x))
        for k in np.ravel(kth):
            same(each[:, k], np.sort(x)[:, k])
            same(np.sort(each[:, :k]), np.sort(x)[:, :k])


@pytest.mark.parametrize("dtype", ["u1", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("function", [np.median, np.nanmedian])
def test_medians(dtype, function):
    def medians(x):
        kept = function(x, (0, 2), keepdims=True)
        return [function(x, axis) for axis in (None, 0, 1, -1, (2, 1))], kept, function(x[0, 0, :0])

    agree(medians, values(dtype, 3, 4, 5))
    agree(medians, values(dtype, 3, 4, 5, special=False))


@pytest.mark.parametrize("method", METHODS)
def test_quantile_methods(method):
    def quantiles(x, q):
        return np.quantile(x, q, 1, method=method), np.nanpercentile(x, [0, 25, 62.5, 100], 0, method=method)

    x = floats(5, 8, dtype="f8")
    x[1, 2] = x[3, 2] = np.nan
    agree(quantiles, x, np.arange(33) / 32)


@pytest.mark.parametrize("dtype", ["i2", "f4"])
@pytest.mark.parametrize("q", [0, 1, 0.3, np.float32(0.75), [0.1, 0.5], (0, 1), np.float32([[0.25], [0.5]])])
def test_forms_of_q(dtype, q):
    def quantiles(x, q):
        return np.quantile(x, q), np.percentile(x, q, 0, keepdims=True), np.nanquantile(x, q, 1)

    agree(quantiles, values(dtype, 7, 6, special=False), q)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [0, 1, 15, 16, 100])
def test_searchsorted_and_isin(dtype, length):
    def search(a, v):
        return a.searchsorted(v), np.searchsorted(a, v, "right"), np.searchsorted(a, 2.5), np.isin(v, a, invert=True)

    agree(search, np.sort(values(dtype, length)), values(dtype, 4, 9))


def test_sorter():
    agree(lambda a, v: np.searchsorted(a, v, sorter=a.argsort()), floats(50), floats(9, dtype="f8"))


@pytest.mark.parametrize("right", [False, True])
def test_digitize(right):
    calls = [(values("f4", 40), np.array(bins)) for bins in ([-2, 0, 0, 3], [4.0, 1, -3, -5], [1, 3, 2, 4], [1], [])]
    agree_at_each(lambda x, bins: np.digitize(x, bins, right), calls)


@pytest.mark.parametrize("dtype", ["i8", "f8", "c16"])
@pytest.mark.parametrize("length", [1, 2, 40])
def test_interp(dtype, length):
    def interpolate(x, xp, fp):
        periodic = np.interp(x[x.size // 2 :], xp + np.arange(length) / 64, fp, period=7)
        return np.interp(x, xp, fp), np.interp(x, xp, fp, -7, right=9), np.interp(0.5, xp, fp), periodic

    x = np.concatenate([values("f8", 50), floats(50) * 3])
    agree(interpolate, x, np.sort(values("f4", length, special=False)), values(dtype, length, special=dtype == "f8"))


def test_sizes_stay_dynamic():
    def everything(x, a):
        order = x.argsort(stable=True)
        return x.cumsum(0), order, np.median(x, 1), np.percentile(x, 30), np.interp(x, np.sort(a), a), np.isin(x, a)

    with interpreting() as traces:
        agree_at_each(everything, [(floats(n, n + 3), floats(n + 7)) for n in (3, 9, 4, 12, 30)])
    assert traces.call_count == 2


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x.cumsum(2), np.exceptions.AxisError),
        (lambda x: np.cumulative_sum(x), ValueError),
        (lambda x: x.cumsum(out=x), ValueError),
        (lambda x: np.bitwise_or.accumulate(x), TypeError),
        (lambda x: np.sort(x, kind="bogus"), ValueError),
        (lambda x: np.sort(x[0, 0]), np.exceptions.AxisError),
        (lambda x: np.partition(x, 4), ValueError),
        (lambda x: np.partition(x, [0, -5]), ValueError),
        (lambda x: np.partition(x, 1.0), TypeError),
        (lambda x: np.lexsort((x[0], x[:, 0])), ValueError),
        (lambda x: np.percentile(x, 101), ValueError),
        (lambda x: np.quantile(x, x[0] + 9), ValueError),
        (lambda x: np.quantile(x, 0.5, method="bogus"), ValueError),
        (lambda x: np.quantile(x * 1j, 0.5), TypeError),
        (lambda x: np.searchsorted(x, 1), ValueError),
        (lambda x: np.searchsorted(x[0], 1, "middle"), ValueError),
        (lambda x: np.interp(x, x[0], x[:, 0]), ValueError),
        (lambda x: np.interp(x, x[0, :0], x[0, :0]), ValueError),
    ],
)
def test_mistakes_raise_as_in_numpy(function, error):
    with pytest.raises(error):
        function(floats(3, 4))
    with pytest.raises(error) as caught:
        ckw.fuse(function)(floats(3, 4))
    assert isinstance(caught.value, ckw.Error)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cumsum(0),
        lambda x: x.T.cumprod(0),
        lambda x: (x - np.where(x > 0.5, x.round(3), 0)).cumprod(1),
        lambda x: np.maximum.accumulate(x, 1),
        lambda x: np.sort(x, 0),
        lambda x: np.median(x, 1),
        lambda x: np.percentile(x, [20, 70]),
        lambda x: np.interp(x[0], np.sort(x[1]), x[2]),
    ],
)
def test_gradients(function):
    def loss(x):
        y = function(x).ravel()
        return (y * np.cos(np.arange(y.size))).sum()

    x = floats(4, 6, dtype="f8").round(3)
    steps = np.eye(x.size).reshape(-1, *x.shape) * 1e-6
    want = [(loss(x + step) - loss(x - step)) / 2e-6 for step in steps]
    np.testing.assert_allclose(ckw.grad(loss)(x).ravel(), want, rtol=1e-5, atol=1e-7)


def test_a_missing_gradient_is_an_error():
    with pytest.raises(ckw.TraceError, match=r"gradient of np\.logaddexp\.accumulate"):
        ckw.grad(lambda x: np.logaddexp.accumulate(x).sum())(floats(4))
