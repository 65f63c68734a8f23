"""Each implementation, written once with every axis dynamic, at sizes from nothing to several tiles."""

import numpy as np
import pytest

import ckw
from ckw import TensorInfo, ops
from tests.fusion.agree import share_a_kernel
from tests.ops import reference

PRODUCTS = [(0, 3, 4), (3, 0, 4), (1, 1, 1), (7, 17, 65), (67, 5, 130), (33, 1100, 15)]
# Images, height, width, channels and filters.
IMAGES = [(0, 4, 4, 3, 3), (1, 1, 1, 1, 1), (2, 7, 9, 17, 5), (1, 13, 5, 3, 67), (1, 5, 6, 131, 4)]
ONE = ((1, 1), (1, 1))


def small(shape, dtype=np.float32):
    """Whole numbers, whose sums are exact."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def check(operator, path, axes, names, sizes, expected, dtype=np.float32, **options):
    """`axes` describes each argument, and each row of `sizes` gives values to the `names`."""
    with ckw.Context(paths=path):
        kernel = operator.emit(*(TensorInfo(dtype, each) for each in axes), **options)
        for row in sizes:
            values = dict(zip(names, row, strict=False))
            arguments = [small([values.get(axis, axis) for axis in each], dtype) for each in axes]
            want = expected(*arguments)
            got = np.full(want.shape, 7, np.int32 if operator is ops.qmatmul else dtype)
            ckw.launch(kernel, *arguments, got)
            np.testing.assert_allclose(got, want, atol=1e-3, err_msg=str(row))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("path", "name"),
    [("cpu", "tiled"), ("cpu", "packed"), ("cpu", "skinny"), ("gpu", "blocked"), ("gpu", "skinny"), ("gpu", "cores")],
)
def test_matmul(path, name):
    axes, dtype = [(2, "m", "k"), (2, "k", "n")], np.float16 if name == "cores" else np.float32
    check(ops.matmul, path, axes, "mkn", PRODUCTS, np.matmul, dtype, implementation=name)


@pytest.mark.thorough
@pytest.mark.parametrize(("path", "name"), [("cpu", "pairs"), ("cpu", "packed"), ("gpu", "pairs")])
def test_qmatmul(path, name):
    def expected(a, b):
        return a.astype(int) @ b

    check(ops.qmatmul, path, [("m", "k"), ("k", "n")], "mkn", PRODUCTS, expected, np.int8, implementation=name)


def correlated(x, w, **options):
    return reference.conv2d(x, w, **options) if len(x) else np.zeros((*x.shape[:3], len(w)))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("path", "name"),
    [
        *(("cpu", name) for name in ("direct", "pointwise", "winograd2")),
        *(("gpu", name) for name in ("implicit", "pointwise")),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("gpu", "winograd2"), ("gpu", "cores")]),
    ],
)
def test_conv2d(path, name):
    side, dtype = 1 if name == "pointwise" else 3, np.float16 if name == "cores" else np.float32
    axes, padding = [("n", "h", "w", "c"), ("o", side, side, "c")], ((side // 2,) * 2,) * 2

    def expected(x, w):
        return correlated(x, w, padding=padding)

    check(ops.conv2d, path, axes, "nhwco", IMAGES, expected, dtype, padding="same", implementation=name)


def test_depthwise(path):
    def expected(x, w):
        return correlated(x, w, padding=ONE, groups=5)

    options = {"padding": 1, "groups": 5, "implementation": "depthwise"}
    check(ops.conv2d, path, [("n", "h", "w", 5), (5, 3, 3, 1)], "nhw", IMAGES, expected, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["windows", "definition"])
def test_pool2d(name, path):
    def expected(x):
        padding = [(size % 2, 1) for size in x.shape[1:3]]
        return reference.pool2d(x, "avg", (3, 3), (2, 2), padding, exclude_padding=True)

    options = {"kind": "avg", "size": 3, "stride": 2, "padding": "same", "exclude_padding": True}
    check(ops.pool2d, path, [("n", "h", "w", "c")], "nhwc", IMAGES[1:], expected, implementation=name, **options)


def test_layer_norm(path):
    def expected(x, weight):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weight

    check(ops.layer_norm, path, [("n", "m"), ("m",)], "nm", [(0, 3), (1, 1), (7, 17), (3, 131)], expected)


def close(got, want):
    reference.close(got, want, slack=10)


@pytest.mark.thorough
@pytest.mark.parametrize("example", [(2, 70000, 3), (3, 600, 700)])
def test_a_product_whose_depth_is_split(example, path):
    def make(m, k, n):
        return small((m, k)), small((k, n))

    share_a_kernel(ckw.fuse(np.matmul), np.matmul, make, (4, 5, 6), example, *PRODUCTS[3:], check=close)


@pytest.mark.thorough
def test_winograd_with_its_own_transforms():
    def make(n, h, w, c, o):
        return small((n, h, w, c)), small((o, 3, 3, c))

    with ckw.Context(paths="cpu"):
        fused = ckw.fuse(lambda x, w: ops.conv2d(x, w, padding=1, implementation="winograd4"))
        others = (2, 2, 2, 2, 2), (3, 7, 9, 128, 67)
        share_a_kernel(
            fused,
            lambda x, w: correlated(x, w, padding=ONE),
            make,
            (1, 3, 4, 5, 6),
            (2, 20, 21, 22, 23),
            *others,
            check=close,
        )


@pytest.mark.parametrize(
    ("path", "name"), [("cpu", "pixels"), ("gpu", "pixels"), ("cpu", "rows"), ("cpu", "definition")]
)
def test_resize(path, name):
    def make(n, h, w, c):
        return [small((n, h, w, 3 if name == "rows" else c))]

    def expected(x):
        return reference.resize(x, (9, 4), "bilinear", "center")

    with ckw.Context(paths=path):
        fused = ckw.fuse(lambda x: ops.resize(x, (9, 4), implementation=name))
        share_a_kernel(fused, expected, make, (1, 3, 4, 5), (2, 7, 9, 6), (3, 2, 2, 2), (2, 31, 67, 17), check=close)


@pytest.mark.thorough
@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolutions_gradients_keep_the_images_size_open(stride):
    def loss(x, w):
        return (ops.conv2d(x, w, stride=stride, padding=1) ** 2).sum()

    def expected(x, w):
        g = 2 * reference.conv2d(x, w, stride=(stride, stride), padding=ONE)
        windows = reference.windows(x, (3, 3), (stride, stride), ONE)
        return np.einsum("nijo,nijcpq->opqc", g, windows)

    def make(*shape):
        return small((*shape, 3)), small((4, 3, 3, 3))

    share_a_kernel(ckw.grad(loss, 1), expected, make, (1, 3, 4), (2, 7, 9), (3, 12, 5), check=close)
