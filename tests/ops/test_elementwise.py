import numpy as np
import pytest
from scipy import special

import ckw
from ckw import ops
from tests.ops.reference import close, normal

ACTIVATIONS = {
    "relu": (ops.relu, lambda x: np.maximum(x, 0)),
    "relu6": (ops.relu6, lambda x: np.clip(x, 0, 6)),
    "bounded": (lambda x: ops.bounded_relu(x, 2, -1), lambda x: np.clip(x, -1, 2)),
    "leaky": (lambda x: ops.leaky_relu(x, 0.2), lambda x: np.maximum(x, 0.2 * x)),
    "sigmoid": (ops.sigmoid, special.expit),
    "tanh": (ops.tanh, np.tanh),
    "gelu": (ops.gelu, lambda x: x * special.ndtr(x)),
    "tanh gelu": (
        lambda x: ops.gelu(x, approximate=True),
        lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    ),
}
VALUES = np.concatenate([np.linspace(-9.01, 9, 91), [-1e30, -100, 50, 1e30, np.nan]]).astype(np.float32)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    ours, theirs = ACTIVATIONS[name]
    np.testing.assert_allclose(ours(VALUES), theirs(VALUES.astype(np.float64)), rtol=2e-6, atol=5e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gradient_is_right_and_stays_finite(name):
    (ours, theirs), x = ACTIVATIONS[name], VALUES[:-1]
    wide, step = x.astype(np.float64), 1e-6 * np.maximum(np.abs(x), 1)
    expected = (theirs(wide + step) - theirs(wide - step)) / (2 * step)
    np.testing.assert_allclose(ckw.grad(lambda x: ours(x).sum())(x), expected, atol=3e-6)


def test_float16_is_rounded_once():
    x = np.linspace(-8, 8, 500, dtype=np.float16)
    np.testing.assert_array_max_ulp(ops.sigmoid(x), special.expit(x.astype(np.float64)).astype(np.float16), 1)


@pytest.mark.memory
@pytest.mark.parametrize(("axis", "dtype"), [(-1, np.float32), ((0, 1), np.float16)])
def test_softmax(rng, path, axis, dtype):
    x = normal(rng, (2, 5, 37), dtype) * 30
    close(ops.softmax(x, axis), special.softmax(x.astype(np.float64), axis), dtype)


@pytest.mark.memory
@pytest.mark.parametrize("covered", [(37,), (5, 37)])
def test_layer_norm_far_from_zero(rng, path, covered):
    x, weight, bias = normal(rng, (2, 5, 37)) + 1000, normal(rng, covered), normal(rng, covered)
    wide, axes = x.astype(np.float64), tuple(range(-len(covered), 0))
    normalised = (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + 1e-3)
    close(
        ops.layer_norm(x, weight, bias, eps=1e-3),
        normalised * weight + bias,
    )


def test_layer_norm_of_equal_values_is_zero():
    assert not ops.layer_norm(np.full((1, 777), 1000.1, np.float32)).any()


def test_a_new_slope_needs_no_new_kernel():
    ops.leaky_relu(VALUES, 0.2)
    builds = ckw.context().stats.builds
    np.testing.assert_array_equal(ops.leaky_relu(VALUES, 0.5), np.maximum(VALUES, VALUES / 2))
    assert ckw.context().stats.builds == builds


def test_cast():
    x = np.float32([-1e9, -1.9, np.nan, 127.9, np.inf])
    np.testing.assert_array_equal(ops.cast(x, np.int8, saturate=True), np.int8([-128, -1, 0, 127, 127]), strict=True)
    np.testing.assert_array_equal(ops.cast(np.int32([300, -1]), "uint8"), np.uint8([44, 255]), strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.softmax(x, 2), r"axis=2 is not an axis of 'x', float32\[2, 3\]"),
        (lambda x: ops.sigmoid(x.astype(np.int32)), "'x' is int32"),
        (lambda x: ops.layer_norm(x, x[:, 0], None), r"'weight' is float32\[2\] and 'x' is float32\[2, 3\]"),
        (lambda x: ops.layer_norm(x, eps=-1), "eps=-1"),
        (lambda x: ops.bounded_relu(x, 1, 2), "lower=2 is above upper=1"),
        (lambda x: ops.gelu(x, approximate="none"), "approximate='none'"),
        (lambda x: ops.cast(x, "text"), "dtype='text'"),
    ],
)
def test_refuses(call, message):
    with pytest.raises(ckw.ArgumentError, match=message):
        call(np.ones((2, 3), np.float32))
