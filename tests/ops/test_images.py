"""pool2d and resize."""

import numpy as np
import pytest

import ckw
from ckw import ops
from tests.ops import reference
from tests.ops.reference import close, normal

WAYS = pytest.mark.parametrize(("path", "by_definition"), [("cpu", False), ("gpu", False), ("cpu", True)])


@pytest.mark.memory
@WAYS
@pytest.mark.parametrize(("kind", "exclude"), [("max", False), ("avg", False), ("avg", True), ("l2", True)])
def test_pool(rng, path, by_definition, kind, exclude):
    x = -np.abs(normal(rng, (2, 5, 10, 19)))  # A padding of zeros would win every maximum.
    options = {"stride": (2, 1), "padding": ((1, 2), (0, 1)), "exclude_padding": exclude}
    with ckw.Context(paths=path):
        got = ops.pool2d(x, kind, (3, 2), implementation="definition" if by_definition else "windows", **options)
    close(got, reference.pool2d(x, kind, (3, 2), **options))


@pytest.mark.thorough
@pytest.mark.memory
@pytest.mark.parametrize("channels", [8, 5])
def test_a_work_item_takes_several_rows(rng, channels):
    x, w = normal(rng, (2, 9, 7, channels)), normal(rng, (channels, 3, 2, 1))
    options = {"stride": (2, 1), "padding": ((1, 2), (0, 1))}
    with ckw.Context(paths="gpu"):
        pooled = ops.pool2d.pin(windows_ROWS=4)(x, "avg", (3, 2), exclude_padding=True, **options)
        filtered = ops.conv2d.pin(depthwise_ROWS=2)(x, w, groups=channels, dilation=(2, 1), **options)
    close(pooled, reference.pool2d(x, "avg", (3, 2), exclude_padding=True, **options))
    close(filtered, reference.conv2d(x, w, groups=channels, dilation=(2, 1), **options))


def test_a_large_window_of_float16(rng):
    x = normal(rng, (1, 70, 61, 3), np.float16) + np.float16(60)  # The sums overflow float16.
    expected = reference.pool2d(x, "avg", (70, 30), (70, 30), ((0, 0), (0, 0)))
    for name in ops.pool2d.implementations:
        close(ops.pool2d(x, "avg", (70, 30), implementation=name), expected, np.float16)


def test_a_global_mean_stays_accurate():
    close(ops.pool2d(np.full((1, 512, 512, 3), 0.7, np.float32), "avg", 512), np.full((1, 1, 1, 3), 0.7), slack=3)


def test_resizing_to_the_same_size_keeps_infinities():
    x = np.float32([1, np.inf, 2, 3]).reshape(1, 2, 2, 1)
    np.testing.assert_array_equal(ops.resize(x, 2), x)


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_the_least_value_and_nan_survive_a_maximum(dtype):
    x = np.full((1, 3, 4, 1), -128 if dtype is np.int8 else -np.inf, dtype)
    x[0, 0, 0] = 5 if dtype is np.int8 else np.nan
    expected = reference.pool2d(x, "max", (3, 3), (1, 1), ((1, 1), (1, 1))).astype(dtype)
    np.testing.assert_array_equal(ops.pool2d(x, "max", 3, stride=1, padding="same"), expected, strict=True)


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
@pytest.mark.parametrize("sampling", ["center", "top_left", "corners"])
def test_resize(rng, method, sampling):
    x = normal(rng, (2, 12, 6, 3))
    options = {"align_corners": True, "sampling": "top_left"} if sampling == "corners" else {"sampling": sampling}
    close(ops.resize(x, (5, 15), method=method, **options), reference.resize(x, (5, 15), method, sampling))


@pytest.mark.memory
@WAYS
def test_resize_of_a_view(rng, path, by_definition):
    x = normal(rng, (1, 3, 8, 19), np.float16)[:, ::-1, ::2]
    with ckw.Context(paths=path):
        got = ops.resize(x, (7, 3), implementation="definition" if by_definition else "pixels")
    close(got, reference.resize(x, (7, 3), "bilinear", "center"), np.float16)


def test_resize_rounds_integers(rng):
    x = rng.integers(0, 256, (1, 4, 4, 3), np.uint8)
    expected = np.rint(reference.resize(x, (8, 1), "bilinear", "center")).astype(np.uint8)
    np.testing.assert_array_equal(ops.resize(x, (8, 1)), expected, strict=True)


def test_padding_has_no_share_in_the_gradient_of_a_maximum(path):
    x = np.float32([[-np.inf, -np.inf, -np.inf, 2, 2]]).reshape(1, 1, 5, 1)
    slope = ckw.grad(lambda x: (ops.pool2d(x, "max", 2, padding=1) * np.float32([[1], [2], [4]])).sum())(x)
    np.testing.assert_array_equal(slope.ravel(), [1, 1, 1, 2, 2])


@pytest.mark.slow
def test_gradients():
    x = np.float32([[1, 5], [2, 3]]).reshape(1, 2, 2, 1)
    slope = ckw.grad(lambda x: 10 * ops.pool2d(x, "max", 2).sum() + ops.resize(x, 4).sum())(x)
    np.testing.assert_allclose(slope.ravel(), [4, 14, 4, 4])
    slope = ckw.grad(lambda x: ops.pool2d(x, "l2", (1, 2)).sum())(np.float32([0, 0, 3, 3]).reshape(1, 2, 2, 1))
    np.testing.assert_allclose(slope.ravel(), [0, 0, 0.5, 0.5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.pool2d(x, "min", 2), "kind='min'"),
        (lambda x: ops.pool2d(x, "max", 5), r"size=5 spans 5x5 pixels.*float32\[1, 4, 4, 2\]"),
        (lambda x: ops.pool2d(x, "max", 2, padding=2), "could hold no pixel"),
        (lambda x: ops.pool2d(x.astype(np.uint8), "avg", 2), "'x' is uint8"),
        (lambda x: ops.pool2d(x, "avg", 2, exclude_padding="no"), "exclude_padding='no'"),
        (lambda x: ops.resize(x, (0, 3)), "size has 0"),
        (lambda x: ops.resize(x[0], 3), "expected images"),
        (lambda x: ops.resize(x[:, :0], 3), "at least one pixel"),
        (lambda x: ops.resize(x, 3, method="cubic"), "method='cubic'"),
        (lambda x: ops.resize(x, 3, sampling="edge"), "sampling='edge'"),
    ],
)
def test_refuses(call, message):
    with pytest.raises(ckw.ArgumentError, match=message):
        call(np.ones((1, 4, 4, 2), np.float32))


@pytest.mark.memory
@pytest.mark.parametrize(("channels", "dtype"), [(1, "f4"), (2, "f2"), (3, "u1"), (4, "f8")])
def test_resize_by_rows(rng, channels, dtype):
    x = (rng.random((2, 3, 23, channels + 1)) * 255).astype(dtype)[..., channels == 2 :][..., :channels]
    x = x if channels == 2 else x.copy()
    with ckw.Context(paths="cpu"):
        for size in [(2, 9), (4, 37)]:
            got = ops.resize(x, size, implementation="rows")
            expected = reference.resize(x, size, "bilinear", "center")
            np.testing.assert_allclose(got, expected, 1e-3 if dtype == "f2" else 1e-6, 0.501 * (dtype == "u1"))


def test_a_global_pool_takes_several_vectors_of_channels(rng):
    x = normal(rng, (2, 3, 3, 203))
    close(ops.pool2d(x, "avg", 3), x.mean((1, 2), keepdims=True))
