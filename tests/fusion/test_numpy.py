"""The supported part of NumPy gives NumPy's shapes, dtypes and values."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import ckw
from ckw.fusion.numpy import HANDLERS
from tests.fusion.agree import agree, floats

X, Y, CUBE = floats(6, 19), floats(6, 19, seed=1), floats(4, 5, 6)
WHOLE = (X * 40).astype(np.int8)

CASES = {
    "operators": (lambda a, b: (a + b, a - 2, 3 * a, a / b, a // b, a % b, abs(a) ** b, -a, a < b, divmod(a, 2)), X, Y),
    "integers": (
        lambda a, b: (a + b, a // b, a / 3, a << 2, ~a & b, a**2, a * 0.5, np.sqrt(b), a < 300),
        WHOLE,
        WHOLE.view("u1"),
    ),
    "promotion": (
        lambda a, b: (a + b, a * np.float64(2), a + np.int64(1), b + True, np.add(a, b, dtype="f8")),
        X,
        WHOLE,
    ),
    "ufuncs": (lambda a: (np.modf(a), np.frexp(a), np.isnan(np.log(a)), special.erf(a), np.add.outer(a[0], a[1])), X),
    "choosing": (
        lambda a, b: (np.where(b, a, 0), np.where(a > 0, 1, 2.5), a.clip(0), np.clip(b, -9, 300), np.clip(b, a, 9)),
        X,
        WHOLE,
    ),
    "rounding": (
        lambda a, b: (a.round(1), np.round(b, -1), np.nan_to_num(a / (b % 2), posinf=7), a.astype("i2")),
        X,
        WHOLE,
    ),
    "like": (
        lambda a: (np.zeros_like(a), np.ones_like(a, "u1"), np.full_like(a, a[0, 0]), np.full_like(a, 2, shape=3)),
        X,
    ),
    "views": (
        lambda a: (a.T, a.swapaxes(0, 2)[None, ..., ::-2], np.moveaxis(a, 0, -1), np.flip(a, 1), a[1, 2, 3]),
        CUBE,
    ),
    "more views": (
        lambda a: (a[:, :1].squeeze(), a.diagonal(1, 0, 2), np.rot90(a), np.split(a, 2), [*a[:2]], a.mT),
        CUBE,
    ),
    "reshape": (lambda a: (a.reshape(-1, 4), a.T.reshape(10, 12), a.ravel("F"), a[::2].flatten(), a.copy("F")), CUBE),
    "joining": (
        lambda a, b: (np.concatenate([a, b], 1), np.stack([a, b], -1), np.vstack([a, b[0]]), np.hstack([a[0], 1])),
        X,
        WHOLE,
    ),
    "padding": (lambda a: [np.pad(a, ((1, 8), (2, 0)), mode) for mode in ("edge", "reflect", "wrap", "symmetric")], X),
    "filling": (
        lambda a: (np.pad(a, 1, constant_values=2), np.pad(a, 2, constant_values=((1, 2), (3, 4))), np.triu(a, 1)),
        X,
    ),
    "repeating": (lambda a: (np.roll(a, (1, -3), (0, 1)), a.repeat(3, 1), np.tile(a, (2, 1, 2)), np.diff(a, 2, 0)), X),
    "windows": (lambda a: (sliding_window_view(a, (2, 3)).max((2, 3)), sliding_window_view(a, 7, 1).mean(-1)), X),
    "gathers": (
        lambda a, i: (a[i], a[:, i, 1:], a[i, :, i], a[1, ..., i], a[[0, -1]], a[i[:, None], i]),
        CUBE,
        np.int8([1, -4, 3]),
    ),
    "takes": (
        lambda a, i: (np.take_along_axis(a, i % 19 - 19, 1), a.take(i, mode="wrap"), a[np.arange(6) > 2]),
        X,
        WHOLE,
    ),
    "sums": (
        lambda a, b: (a.sum((0, 1)), a.prod(0), b.sum(1), b.sum(dtype="i1"), a.sum(1, where=b > 0, initial=2)),
        X,
        WHOLE,
    ),
    "statistics": (
        lambda a, b: (a.mean(0), a.var(1, ddof=1), a.std(keepdims=True), b.mean(), np.linalg.norm(a, axis=1)),
        X,
        WHOLE,
    ),
    "extremes": (
        lambda a, b: (a.max(0), np.min(b), b.argmax(1), a.argmin(), (b > 60).any(0), b.all(1), np.ptp(a)),
        X,
        WHOLE,
    ),
    "products": (
        lambda a, b: (a[0] @ b.T, a[0].dot(b[1]), np.outer(a[0], b[1]), np.tensordot(a, b), np.inner(a, b)),
        X,
        Y,
    ),
    "einsum": (
        lambda a: (
            np.einsum("ijk,ljk", a, a),
            np.einsum("...i,...i->...", a, a[0]),
            np.einsum("iij->j", a[:, :4]),
            np.dot(a, a.mT),
        ),
        CUBE,
    ),
    "conveniences": (
        lambda a, b: (
            np.isclose(a, a + b * 1e-5),
            np.select([a > 1, b > 0], [a, 2]),
            np.fix(a),
            a.imag,
            np.vecdot(a, b, axis=0),
        ),
        X,
        Y,
    ),
    "products with numbers": (lambda a: (np.inner(a, 2.0), np.inner(3, a), np.dot(a, 2), np.inner(a[0, 0], 2)), X),
    "einsum by pairs": (lambda a, b: np.einsum("ij,kj,kl->il", a, b, a, optimize=True), X, Y),
    "empty": (
        lambda a, b: (a.sum(), a.sum(1), a @ b, a + 1, a.max(0), np.pad(a, 1), np.concatenate([b, b])),
        floats(3, 0),
        floats(0, 4),
    ),
    "no axes": (lambda a, b: (a + b, a.sum(), a[...], a[None], np.where(a, b, 1)), np.array(2.0), np.float32(3)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_matches_numpy(name):
    agree(*CASES[name])


def test_the_manual_lists_every_function():
    listed = {*re.findall(r"`(?:linalg\.|\.)?(\w+)`", (Path(__file__).parents[2] / "docs/numpy.md").read_text("utf-8"))}
    assert {each.__name__ for each in HANDLERS.table if callable(each)} - listed == {
        "getitem",
        "setitem",
        "around",
        "Number",
    }


def test_writes_go_through_views_and_reach_the_arguments(path):
    def update(x, y):
        before = x.T
        row = x[1]
        row += 10
        x[::2, 1:-1] *= y[::2, 2:]
        x.reshape(-1)[5::7] = 0
        x.T.reshape(-1)[:] = 99  # This reshape is a copy.
        x[1:] += x[:-1]
        y[y < 0] = 0
        np.multiply(y, 2, out=y, where=x > 0)
        total = kept = x.sum()
        total += 1
        return before + 0, total, kept

    agree(update, X, Y)


def test_writes_go_through_einsum_and_traced_positions(path):
    def update(x, y):
        np.einsum("ii->i", x[:, :6])[...] += 1
        np.einsum("ij->ji", y)[2] = 0
        row = x[y[:, 0].argmax()]
        row *= 2
        y[1:, x[0].argmin() - 19] += x[1:, 0]
        x += 1
        return row

    agree(update, X, Y)


def test_boundaries_that_read_each_other():
    def wrap(u):
        u[0], u[-1] = u[-1] + 1, u[0] * 2
        u[:, 0] += u[:, -1]
        u[:, -1] = u[::-1, 0]

    agree(wrap, floats(601, 601))


def test_filling_an_array_row_by_row():
    def recur(x):
        out, state = np.zeros_like(x), x[0]
        for at, row in enumerate(x):
            out[at] = state = state * 0.5 + row
        return out

    agree(recur, floats(70, 16))


def test_an_argument_that_is_returned_is_the_same_array():
    def double(x):
        x *= 2
        return x

    x = X.copy()
    assert ckw.fuse(double)(x) is x
    np.testing.assert_array_equal(x, X * 2)


def test_a_result_is_laid_out_as_numpys_is():
    follows, copied = ckw.fuse(lambda x: (x.T + 1, x.T.copy()))(X)
    assert (follows.strides, copied.strides) == ((X.T + 1).strides, X.T.copy().strides)


def test_a_convolution_is_reindex_multiply_sum(path):
    def convolve(x, taps):
        windows = ckw.reindex(x, (3, 19, 3, 3), lambda i, j, p, q: (2 * i + p - 1, j + q - 1))
        return (windows * taps).sum((2, 3))

    taps = floats(3, 3)
    expected = np.einsum("ijpq,pq", sliding_window_view(np.pad(X, 1), (3, 3))[::2], taps)
    np.testing.assert_allclose(agree(convolve, X, taps)(X, taps), expected, atol=1e-5)


def test_reindex_takes_clamps_arrays_and_a_fill():
    def warp(x, rows):
        return ckw.reindex(x, (4, 30), lambda i, j: (rows[:, None], np.clip(abs(j - 4) // 2 * 3 % 25, 1, 20)), fill=-1)

    agree(warp, X, np.array([5, -1, 0, 6]))


@pytest.mark.parametrize("index", [6, -7, 2**40])
def test_an_index_out_of_range_raises_and_changes_nothing(index):
    @ckw.fuse
    def bump(x, i):
        x += x[i]

    x = X.copy()
    with pytest.raises(IndexError, match=r"axis 0 with size 6(.|\n)*x \+= x\[i\]") as caught:
        bump(x, np.array([index]))
    assert isinstance(caught.value, ckw.Error)
    np.testing.assert_array_equal(x, X)


def test_an_integer_to_a_negative_power_in_an_array_raises_and_changes_nothing():
    @ckw.fuse
    def lift(x, powers):
        x **= powers

    x, powers = np.arange(6).reshape(2, 3), np.array([2, -1, 0])
    with pytest.raises(ValueError, match=r"negative integer powers(.|\n)*x \*\*= powers"):
        lift(x, powers)
    assert x.tolist() == [[0, 1, 2], [3, 4, 5]]
    agree(lambda x, p: (x ** abs(p), 2 ** abs(p), x[:0] ** p, np.power(x, p, out=x * 0, where=p >= 0)), x, powers)


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda x: np.i0(x), ckw.TraceError, "np.i0"),
        (lambda x: np.roots(x), ckw.TraceError, "np.roots"),
        (lambda x: x.tobytes(), ckw.TraceError, "ndarray.tobytes"),
        (lambda x: np.gcd.accumulate(x), ckw.TraceError, "np.gcd.accumulate"),
        (lambda x: special.j0(x), ckw.TraceError, "j0"),
        (lambda x: x[x.sum() > 0], ckw.TraceError, "single traced bool"),
        (lambda x: np.pad(x, 1, "mean"), ckw.TraceError, "mode='mean'"),
        (lambda x: np.ptp(x, out=x[0, 0, ...]), ckw.TraceError, "np.ptp with these arguments"),
        (lambda x: x.astype(np.longdouble), ckw.TraceError, "dtype"),
        (lambda x: ckw.reindex(x, (2, 2), lambda i, j: (i * j, j)), ckw.TraceError, "multiply of coordinates"),
        (lambda x: x + x.T, ValueError, r"\(6, 19\)"),
        (lambda x: x @ x, ValueError, r"\(6, 19\)"),
        (lambda x: np.vecdot(x[0], x[0, :1]), ValueError, "19 and 1"),
        (lambda x: np.einsum("ii", x[:1]), ValueError, "diagonal"),
        (lambda x: np.matmul(x[:1], x.T, out=x[:, :6] * 0), ValueError, r"out has shape \(6, 6\)"),
        (lambda x: np.matmul(x, x.T, dtype="i4"), TypeError, "cast"),
        (lambda x: np.einsum("ij,ij", x, x, dtype="i4"), TypeError, "cast"),
        (lambda x: np.dot(x[:1], x.T, out=x[:, :6] * 0), ValueError, "out must be"),
        (lambda x: np.diff(x, -1), ValueError, "non-negative"),
        (lambda x: x.T.reshape(-1, copy=False), ValueError, "avoid creating a copy"),
        (lambda x: x.sum(2), np.exceptions.AxisError, "axis 2"),
        (lambda x: x[:0].max(), ValueError, "zero-size"),
        (lambda x: x[6], IndexError, "out of bounds"),
        (lambda x: x & 1, TypeError, "bitwise_and"),
        (lambda x: x.astype("u1") + 300, OverflowError, "300"),
        (lambda x: np.broadcast_to(x, (2, 6, 19)).fill(0), ValueError, "read-only"),
    ],
)
def test_anything_else_names_the_function_and_the_line(function, kind, words):
    with pytest.raises(kind, match=words) as caught:
        ckw.fuse(function)(X)
    assert isinstance(caught.value, ckw.Error)
    assert f'File "{__file__}", line' in str(caught.value)
