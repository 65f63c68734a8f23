"""NumPy's and SciPy's functions that are written with others."""

import warnings

import numpy as np
import pytest
import scipy.special as sp
import scipy.stats
from numpy.lib.stride_tricks import as_strided

import ckw
from tests.fusion.agree import agree, agree_at_each, floats, same
from tests.fusion.interpreted import interpreting

SHAPES = [(6, 40), (7, 45), (9, 52), (8, 48)]


def holes(x):
    return np.where(x.real > 0.7, np.nan, x)


def counts(x):
    return (abs(x) * 3).astype(int)


# Of any float or complex array. They keep its sizes dynamic, and have gradients.
SMOOTH = {
    "nan sums": lambda x: (
        np.nansum(holes(x), 0),
        np.nanprod(holes(x), axis=0),
        np.nanmean(holes(x), 1, keepdims=True),
    ),
    "nan spreads": lambda x: (np.nanvar(holes(x)), np.nanstd(holes(x), 1, ddof=1), np.nanmean(holes(x))),
    "where": lambda x: (x.mean(1, where=x.real > 0), x.std(where=x.real < 1), np.var(x, 0, mean=x.mean(0)[None])),
    "average": lambda x: (np.average(x), *np.average(x, 0, abs(x[:, 0]), True), np.average(x, weights=abs(x))),
    "cov": lambda x: (np.cov(x), np.cov(x, rowvar=False, bias=True), np.cov(x[0], x[1]), np.cov(x[0], ddof=3)),
    "weighted cov": lambda x: (np.cov(x, aweights=abs(x[0])), np.cov(x, x, fweights=counts(x[1]), aweights=abs(x[0]))),
    "corrcoef": lambda x: (np.corrcoef(x), np.corrcoef(x[0], x[1])),
    "gradient": lambda x: (*np.gradient(x), *np.gradient(x, 0.5, 2, edge_order=2), np.gradient(x, 0.1, axis=1)),
    "uneven gradient": lambda x: [np.gradient(x, np.arange(len(x)) ** 2, axis=0, edge_order=n) for n in (1, 2)],
    "trapezoid": lambda x: (np.trapezoid(x), np.trapezoid(x, x[:, 0], axis=0), np.trapezoid(x[0], dx=0.1)),
    "differences": lambda x: (np.ediff1d(x, 1, x[0]), np.diff(x, 2, prepend=0), np.diff(x, axis=0, append=x[:1])),
    "convolve": lambda x: [np.convolve(x[0], x[1, :n], mode) for n in (4, 20) for mode in ("full", "same", "valid")],
    "correlate": lambda x: [np.correlate(a, b, "same") for a, b in [(x[0], x[1]), (x[0, :4], x[1]), (x[0], x[:, 0])]],
    "long second": lambda x: (np.convolve([1, 2], x[0], "same"), np.correlate(x[:, 0], x[0], "full")),
    "polynomials": lambda x: (np.polyval([2, 0, -1.5], x), np.polyval(x[0, :4], x), np.polyder(x[0], 2)),
    "polyadd": lambda x: (np.polyadd(x[0, :3], [1, 2]), np.polysub(x[0, :2], x[1, :5]), np.vander(x[0], 4), np.sinc(x)),
    "meshgrid": lambda x: (*np.meshgrid(x[0], x[:, 0]), *np.meshgrid(x[0], [1, 2], x[1], indexing="ij", sparse=True)),
    "kron": lambda x: (np.kron(x[:2, :3], x), np.kron(x[0], np.eye(2))),
    "diag": lambda x: (np.diag(x), np.diag(x, -1), np.diag(x[0], 2), np.diag(x[0], -1), np.diagflat(x[:2])),
    "append": lambda x: (np.append(x, 1), np.append(x, x[:1], 0), np.delete(x, 1, 0), np.delete(x, -1)),
    "insert": lambda x: (np.insert(x, 0, 1, axis=1), np.insert(x, -1, x[0], 0), np.insert(x[0], 2, [1, 2])),
    "block": lambda x: (np.block([[x, x[:, :1]], [x[0], 3]]), np.block([x[0], 1])),
    "cross": lambda x: (
        np.cross(x[:, :3], x[0, 3:6]),
        np.cross(x[:3], x[3:6], axis=0),
        np.linalg.cross(x[0, :3], x[1, :3]),
    ),
    "multi_dot": lambda x: (np.linalg.multi_dot([x.T, x, x.T, x[:, :2]]), np.linalg.multi_dot([x[0], x.T, x[:, 0]])),
    "matrix_power": lambda x: [np.linalg.matrix_power(x[:3, :3], n) for n in (0, 1, 6)],
    "matvec": lambda x: (np.matvec(x, x[0]), np.vecmat(x[:, 0], x), np.linalg.outer(x[0], x[1]), np.linalg.trace(x)),
    "norms": lambda x: [np.linalg.norm(x, n, 1) for n in (0, 3, -np.inf)] + [np.linalg.vector_norm(x, ord=1)],
    "matrix norms": lambda x: [np.linalg.matrix_norm(x, ord=n) for n in (1, -1, np.inf, "fro")],
    "linspace": lambda x: (np.linspace(x[0, 0], x[0, 1], len(x)), *np.linspace(x[0], 2, 5, False, True, axis=1)),
    "logspace": lambda x: (np.logspace(x[0, 0], 2, len(x), base=2), np.geomspace(abs(x[0]), 9, 4)),
    "strided": lambda x: as_strided(x[1:, 2:], (len(x) - 3, 3, 2), (x.strides[0], *x.strides)),
    "xlogy": lambda x: (sp.xlogy(x, abs(x)), sp.expm1(x)),
}
SMOOTH_AND_REAL = {
    "nan extremes": lambda x: (np.nanmax(holes(x), 1), np.nanmin(holes(x)), np.fmax.reduce(holes(x), 1)),
    "logistic": lambda x: (sp.expit(9 * x), sp.log_expit(x), sp.logit(sp.ndtr(x / 2)), sp.exprel(x), sp.exp10(x)),
    "entropy": lambda x: (sp.entr(abs(x)), sp.rel_entr(abs(x), abs(x[::-1]) + 1), sp.xlog1py(x, abs(x))),
    "gamma": lambda x: (sp.gammaln(9 * abs(x)), sp.gammaln(x), sp.gamma(abs(x) + 1), sp.digamma(abs(x) + 0.1)),
    "softmax": lambda x: (sp.softmax(x, axis=1), sp.log_softmax(x), sp.logsumexp(x, 0), np.logaddexp.reduce(x, 1)),
    "logsumexp": lambda x: (sp.logsumexp(x, b=abs(x)), sp.logsumexp(x, 1, x[0], True, True)[0]),
    "normal": lambda x: (scipy.stats.norm.cdf(x), scipy.stats.norm.pdf(x, 1, 2), scipy.stats.norm.logpdf(x, scale=3)),
}
OTHERS = {
    "nan positions": lambda x: (np.nanargmax(holes(x), 1), np.nanargmin(holes(x)), np.logical_xor.reduce(x > 0)),
    "all nan": lambda x: [f(np.where(x[0] > 0, np.nan, x), 0) for f in (np.nanmax, np.nanmean, np.nanstd, np.nansum)],
    "of integers": lambda x: [f(counts(x)) for f in (np.nanmean, np.nanmax, np.nanvar, np.cov, np.sinc, sp.gammaln)],
    "integer logits": lambda x: (sp.log_softmax(counts(x).astype("i2"), 1), sp.logsumexp(counts(x))),
    "integer curves": lambda x: (
        *np.gradient(counts(x)),
        np.convolve(counts(x[0]), [1, -2]),
        np.vander(counts(x[:, 0])),
    ),
    "comparing": lambda x: [f(x, x + 1e-9) for f in (np.allclose, np.array_equal, np.array_equiv)],
    "other shapes": lambda x: (np.array_equal(x, x[0]), np.array_equiv(x, x.T), np.isscalar(x.sum()), np.iterable(x)),
    "unravel": lambda x: (*np.unravel_index(x.argmax(), x.shape), *np.unravel_index(x.argmin(1), (3, 5, 4), "F")),
    "geomspace from zero": lambda x: np.geomspace(x[0, 0] * 0, 9),
    "unravel too far": lambda x: np.unravel_index(x.argmax(1) + 6, (2, 3)),
    "ravel": lambda x: [np.ravel_multi_index((counts(x), 1), (4, 3), m, o) for m, o in [("wrap", "C"), ("clip", "F")]],
    "choose": lambda x: (np.choose(counts(x) % 3, [x, 0, x[0]]), counts(x).choose([1, 2], mode="clip")),
    "bits": lambda x: (np.packbits(x > 0, 1), np.unpackbits(counts(x).astype("u1"), 0, 11, "little")),
    "several places": lambda x: (np.insert(x, [1, 1, 4], 7, 0), np.delete(x, [0, 2], 1), np.delete(x, np.s_[::2], 0)),
    "a traced place": lambda x: (np.delete(x[0], x[0].argmax()), x[np.ix_(x.argmax(0)[:3], [0, 2])]),
    "bitwise": lambda x: [f.reduce(counts(x) + 8, axis) for f, axis in [(np.bitwise_and, 0), (np.bitwise_xor, None)]],
    "unwrap": lambda x: np.unwrap(5 * x),
    "indices": lambda x: (
        x[np.triu_indices_from(x, 1)],
        x[np.diag_indices_from(x[:3, :3])],
        *np.dsplit(x[..., None], 1),
    ),
    "views": lambda x: (x.view(f"i{x.itemsize}") >> 3, x.view("u1"), x[0, :8].view("u2").view("f8"), x[0, 0].view()),
    "complex views": lambda x: ((x * (1 + 2j)).view(x.dtype), x[:, :8].view(np.complex64).view(np.uint16)),
}


def arrays(dtype):
    def make(shape):
        x = floats(*shape, dtype=dtype)
        return x + 1j * floats(*shape, dtype=dtype, seed=1) if np.dtype(dtype).kind == "c" else x

    return [[make(shape)] for shape in SHAPES]


@pytest.fixture(autouse=True)
def _quietly():
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


@pytest.mark.parametrize("name", [*SMOOTH, *SMOOTH_AND_REAL])
def test_one_dynamic_trace_gives_numpys_values(name):
    with interpreting() as traces:
        agree_at_each((SMOOTH | SMOOTH_AND_REAL)[name], arrays(np.float64))
    assert traces.call_count == 2


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "c16") for name in SMOOTH),
        *((name, "f4") for name in SMOOTH | SMOOTH_AND_REAL | OTHERS),
        *((name, "f8") for name in OTHERS),
    ],
)
def test_other_dtypes(name, dtype):
    with interpreting():
        agree_at_each((SMOOTH | SMOOTH_AND_REAL | OTHERS)[name], arrays(dtype)[:2], loosen=1 if dtype == "f4" else 10)


@pytest.mark.parametrize("name", [*SMOOTH, *SMOOTH_AND_REAL])
def test_gradients_match_differences(name):
    def loss(x):
        return sum(np.arctan(each).sum() for each in (SMOOTH | SMOOTH_AND_REAL)[name](x))

    x, way = floats(6, 24, dtype=float), floats(6, 24, dtype=float, seed=1)
    with interpreting():
        slope = (ckw.grad(loss)(x) * way).sum()
    assert slope == pytest.approx((loss(x + 1e-7 * way) - loss(x - 1e-7 * way)) / 2e-7, 1e-4)


EDGES = np.array([0, -0.0, 1, 2, 3, -1, -2, 0.5, 1.01, 1.99, 1e-30, -1e-30, 9.99, 10, 33.5, -20.5, 170, 1e30])


def special_values(x):
    alone = (sp.expit, sp.logit, sp.ndtr, sp.gammaln, sp.gamma, sp.entr, sp.exprel, sp.log_expit, sp.digamma)
    return [f(x) for f in alone] + [f(x[:, None], x) for f in (sp.xlogy, sp.xlog1py, sp.rel_entr)]


@pytest.mark.thorough
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 3e-5), ("f8", 2e-13)])
def test_special_functions_are_close_everywhere(path, dtype, tolerance):
    x = np.array([*EDGES, np.inf, -np.inf, np.nan, *np.geomspace(0.01, 30, 43)], dtype)
    for got, want in zip(ckw.fuse(special_values)(x), special_values(x), strict=True):
        np.testing.assert_allclose(got, want, tolerance, np.finfo(dtype).tiny)


def test_a_view_of_another_dtype_is_written_through(path):
    def inverse_root(x):
        y = x.copy()
        bits = y.view(np.int32)
        bits[1:] = 0x5F3759DF - (bits[1:] >> 1)
        x.view(np.uint8)[3:20:4] |= 128
        return y * (1.5 - 0.5 * x * y * y), x.view(np.uint8)

    agree(inverse_root, abs(floats(50)))


def test_a_polynomial_is_fitted_on_the_host():
    def residuals(x, y):
        fitted = np.polyfit(x, y, 2)
        return y - np.polyval(fitted, x), abs(np.roots(fitted)).max()

    with interpreting():
        agree(residuals, floats(30, dtype=float), floats(30, dtype=float, seed=1))


def test_weights_that_sum_to_zero_raise():
    with interpreting(), pytest.raises(ZeroDivisionError):
        ckw.fuse(lambda x: np.average(x, weights=x))(np.array([1.0, -1.0]))


def test_a_convolution_has_no_terms_beyond_the_ends(path):
    x, taps = floats(100), np.float32([np.inf, *floats(19)])
    same(ckw.fuse(np.convolve)(x, taps), np.convolve(x, taps))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["nan spreads", "average", "gradient", "correlate", "diag", "bits", "complex views"])
def test_kernels_agree(path, name):
    agree((SMOOTH | OTHERS)[name], floats(*SHAPES[1]))
