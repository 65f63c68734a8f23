"""Gradients against finite differences of the undecorated function."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import ckw
from ckw.fusion.numpy.derivatives import DERIVATIVES
from tests.fusion.agree import floats, same

A, B = floats(5, 6, dtype=np.float64), floats(6, dtype=np.float64)
PICKS = np.array([0, 3, 3, -1, 3])


def differences(function, arrays, number, step=1e-6):
    found = np.zeros_like(arrays[number])
    for at in np.ndindex(found.shape):
        for sign in (1, -1):
            moved = [each.copy() for each in arrays]
            moved[number][at] += sign * step
            found[at] += sign * function(*moved) / (2 * step)
    return found


def check(function, *arrays):
    def loss(*arrays):
        y = function(*arrays)
        return (y * floats(*y.shape, dtype=np.float64)).sum()

    for number, got in enumerate(ckw.grad(loss, range(len(arrays)))(*arrays)):
        assert (got.shape, got.dtype) == (arrays[number].shape, arrays[number].dtype)
        np.testing.assert_allclose(got, differences(loss, arrays, number), rtol=1e-5, atol=1e-6)


def overwritten(a, b):
    out = a * 2
    out[1:4:2, ::-1] = b
    out[:, 1:] *= a[:, :-1]
    return out


def cross_entropy(a, b):
    z = a * b - (a * b).max(1, keepdims=True)
    return np.log(np.exp(z).sum(1)) - z[np.arange(5), PICKS]


CASES = {
    "used twice, broadcast": lambda a, b: (a + b) * (a + b) / (2 + np.sin(a)) - b[0],
    "slices": lambda a, b: a[1::2, ::-2] * b[3:] + a[0, :3] + a.T[::2, 1:3].T,
    "reshapes and joins": lambda a, b: np.concatenate([a.T.reshape(5, 6), b[None]]) * np.pad(a, ((0, 1), (0, 0))),
    "edges": lambda a, b: np.pad(a, 2, "reflect")[:, 2:-2] * np.roll(b, 2) + b.repeat(2)[3:9],
    "windows": lambda a, b: (sliding_window_view(a, (2, 3))[:, ::2] * b.reshape(2, 3)).sum((2, 3)),
    "gathers": lambda a, b: a[PICKS] * np.take_along_axis(a, PICKS[:, None], 1) * b[PICKS, None],
    "reductions": lambda a, b: a.max(0) + a.prod(0) * b.min() + a.std(0) * b.mean() + a.diagonal().sum(),
    "selection": lambda a, b: np.where(a > 0, a * b, np.clip(b, -0.5, 0.5)) + abs(a) ** 3,
    "products": lambda a, b: a.T @ (a @ b) + (b @ np.stack([a, a * a]).mT @ a).sum(0) + np.einsum("ij,ij->j", a, a),
    "assignment": overwritten,
    "cross entropy": cross_entropy,
}


@pytest.mark.parametrize("name", CASES)
def test_structure(name):
    check(CASES[name], A, B)


@pytest.mark.memory
def test_gathers_add_up_their_repeats(path):
    found = ckw.grad(lambda x, i: (x[i] ** 2).sum())(np.float32([1, 2, 3, 4]), PICKS)
    same(found, np.float32([2, 0, 0, 32]))


@pytest.mark.slow
def test_every_derivative():
    functions = [getattr(np, name, None) or getattr(special, name, None) for name in DERIVATIVES]
    ufuncs = [each for each in functions if isinstance(each, np.ufunc) and each is not np.ldexp]

    def everything(a, b):
        return sum(each(*(a + (each is np.arccosh), b)[: each.nin]) * at for at, each in enumerate(ufuncs, 1)) / 50

    check(everything, np.array([0.23, 0.81]), np.array([0.67, 0.37]))


def test_zeros_in_a_product_and_ties_in_a_maximum():
    x = np.float32([[2, 0, 3, 1, 1], [0, 0, 3, 3, 1]])
    same(ckw.grad(lambda x: x.prod(1).sum())(x), np.float32([[0, 6, 0, 0, 0], [0] * 5]))
    same(ckw.grad(np.max)(x), (x == 3).astype(np.float32) / 3)


EXTREMES = [  # A function, its float32 operands, and their gradients.
    (np.logaddexp, (-1e9, -1e9), (0.5, 0.5)),
    (np.logaddexp, (1e7 + 1, 1e7), (special.expit(1), special.expit(-1))),
    (np.logaddexp, (-np.inf, -np.inf), (0.5, 0.5)),
    (np.logaddexp2, (3e38, -3e38), (1, 0)),
    (np.arctan2, (0, 0), (0, 0)),
    (np.arctan2, (3e-30, 4e-30), (1.6e29, -1.2e29)),
    (np.arctan2, (3e30, 4e30), (1.6e-31, -1.2e-31)),
    (np.hypot, (0, 0), (0, 0)),
    (np.hypot, (2.4e38, -3.2e38), (0.6, -0.8)),
    (np.hypot, (1e-44, 1e-44), (0.5**0.5, 0.5**0.5)),
    (np.tanh, (-12,), (np.cosh(12) ** -2,)),
    (lambda x: np.arctan(x) * 1e30, (1e20,), (1e-10,)),
    (lambda x: np.log10(x) * 1e30, (3e38,), (1e-8 / 3 / np.log(10),)),
    (lambda x: x**1e9, (-1,), (-1e9,)),
]


def test_derivatives_at_extremes(path):
    def total(operands):
        return sum(function(*each) for (function, _, _), each in zip(EXTREMES, operands, strict=True))

    found = ckw.grad(total)([np.float32(operands) for _, operands, _ in EXTREMES])
    np.testing.assert_allclose(np.concatenate(found), np.concatenate([row[2] for row in EXTREMES]), rtol=1e-5)


def test_the_steps_of_a_float16_derivative_do_not_overflow():
    same(ckw.grad(lambda x: (x**-0.01).sum())(np.float16([1e-5])), np.float16([-1121]))


def test_a_product_that_is_out_of_range_has_a_gradient(path):
    x = np.ones((8, 300), np.float32)
    x[4:, :3] = [-np.inf, 2, 3], [np.nan, -2, 3], [np.inf, 0, 3], [np.inf, -np.inf, 3]
    x[:3, :4] = [1e-30, 1e-30, 1e30, 1], [1e30, 1e30, 1e-30, 0], [1e30, 1e30, 1e-30, -1e-30]
    x[3] = [0.51] * 150 + [1.9] * 150
    with np.errstate(invalid="ignore"):
        expected = [[np.delete(row, at).prod(dtype=np.float64) for at in range(300)] for row in x]
    np.testing.assert_allclose(ckw.grad(lambda x: x.prod(1).sum())(x), np.float32(expected), rtol=1e-5)


def test_second_derivatives_at_zeros_and_ties():
    slope = ckw.grad(lambda x: x.prod() + np.logaddexp(x[0], 0) + np.tanh(x[1]))
    same(ckw.grad(lambda x: slope(x)[:2].sum())(np.float32([0, 0, 3])), np.float32([3.25, 3, 0]))


def test_a_norm_of_zero_has_a_gradient_of_zero():
    same(
        ckw.grad(lambda x: np.linalg.norm(x, axis=1).sum())(np.float32([[0, 0], [3, 4]])),
        np.float32([[0, 0], [0.6, 0.8]]),
    )


def test_gradients_nest():
    inner = ckw.grad(lambda x, i: (x[i] ** 3).sum())
    same(ckw.grad(lambda x, i: inner(x, i).sum())(B, PICKS), 6 * B * np.bincount(PICKS % 6))


def test_a_whole_training_step_fuses():
    def loss(weights, x):
        return ((x * weights["gain"] + weights["shift"]) ** 2).mean()

    @ckw.fuse
    def step(weights, x, rate):
        value, slopes = ckw.value_and_grad(loss)(weights, x)
        for name in weights:
            weights[name] -= rate * slopes[name]
        return value

    weights = {"gain": B.copy(), "shift": B.copy()}
    same(step(weights, A, 0.1), loss({"gain": B, "shift": B}, A))
    same(weights["shift"], B - 0.1 * 2 * (A * B + B).sum(0) / A.size)


def test_other_uses_of_the_same_array_do_not_count():
    same(ckw.fuse(lambda x: ckw.grad(lambda y: (x * y).sum())(x))(B), B)


def test_vjp_keeps_the_primals_as_they_were():
    x = B.copy()
    (product, total), pullback = ckw.vjp(lambda x, scale: (x * x * scale, x.sum()), x, 2.0)
    x[:] = 0
    same((product, total), (B * B * 2, B.sum()))
    same(pullback((A[0], 3.0)), (4 * B * A[0] + 3, (B * B * A[0]).sum()))
    with pytest.raises(ckw.ArgumentError, match="cotangent"):
        pullback(A)


def test_a_pullback_refuses_captured_values_that_have_changed():
    scale = B.copy()
    _, pullback = ckw.vjp(lambda x: x * scale, B)
    same(pullback(B), (B * B,))
    scale[0] = 9
    with pytest.raises(ckw.ArgumentError, match="has changed"):
        pullback(B)


@pytest.mark.parametrize(
    ("gradient", "argument", "words"),
    [
        (ckw.grad(np.exp), B, "one float"),
        (ckw.grad(np.sum), PICKS, "int64"),
        (ckw.grad(np.sum, 1), B, "argnums=1"),
        (ckw.grad(lambda x: np.spacing(x).sum()), B, "gradient of spacing"),
    ],
)
def test_mistakes(gradient, argument, words):
    with pytest.raises(ckw.Error, match=words):
        gradient(argument)
