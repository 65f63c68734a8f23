import numpy as np
import pytest

import ckw
from ckw import ops
from tests.ops import reference
from tests.ops.reference import close, normal

ONE = ((1, 1), (1, 1))


def check(rng, images, filters, implementation, dtype=np.float32, slack=1, **options):
    x, w, bias = (normal(rng, shape, dtype) for shape in (images, filters, filters[0]))
    got = ops.conv2d(x, w, bias, implementation=implementation, **options)
    close(got, reference.conv2d(x, w, bias, **options), dtype, slack)


def general(path):
    return "direct" if path == "cpu" else "implicit"


@pytest.mark.memory
@pytest.mark.parametrize(
    ("images", "filters", "options"),
    [
        ((2, 6, 7, 3), (5, 3, 2, 3), {"stride": (2, 1), "padding": ((2, 0), (1, 3))}),
        ((1, 7, 6, 8), (6, 2, 3, 4), {"dilation": (3, 2), "groups": 2, "padding": ONE}),
    ],
    ids=["strided", "dilated groups"],
)
def test_general(rng, path, images, filters, options):
    check(rng, images, filters, general(path), **options)


@pytest.mark.slow
def test_a_depth_of_several_passes_or_parts(rng, path):
    check(rng, (1, 4, 5, 700), (70, 3, 3, 700), general(path), padding=ONE)


@pytest.mark.memory
def test_vast_padding_takes_no_memory(rng, path):
    x, w = normal(rng, (2, 4, 3, 6), np.float16), normal(rng, (4, 3, 3, 3), np.float16)
    got = ops.conv2d(x, w, padding=(10**5, 1), dilation=(10**5, 1), groups=2, implementation=general(path))
    close(got, reference.conv2d(x, w[:, 1:2], padding=((0, 0), (1, 1)), groups=2), np.float16)


@pytest.mark.slow
def test_definition(rng):
    options = {"stride": (2, 3), "dilation": (1, 2), "groups": 3, "padding": ((0, 1), (2, 1))}
    check(rng, (2, 7, 8, 6), (9, 3, 2, 2), "definition", **options)


@pytest.mark.memory
def test_pointwise(rng, path):
    check(rng, (2, 3, 5, 7), (19, 1, 1, 7), "pointwise")


@pytest.mark.memory
@pytest.mark.parametrize(
    ("channels", "multiplier", "size", "options"),
    [
        (19, 1, (3, 3), {"padding": ONE}),
        (5, 2, (2, 3), {"stride": (2, 2), "dilation": (2, 1)}),
        (7, 3, (4, 9), {"padding": ((0, 1), (4, 4))}),
    ],
)
def test_depthwise(rng, path, channels, multiplier, size, options):
    check(rng, (1, 5, 9, channels), (channels * multiplier, *size, 1), "depthwise", groups=channels, **options)


@pytest.mark.thorough
@pytest.mark.memory
@pytest.mark.parametrize(("inputs", "outputs"), [(4, 4), (2, 3)])
def test_thin_groups(rng, path, inputs, outputs):
    check(rng, (1, 4, 5, 7 * inputs), (7 * outputs, 2, 3, inputs), "depthwise", groups=7, padding=ONE)


@pytest.mark.memory
@pytest.mark.parametrize("name", ["winograd2", "winograd4"])
def test_winograd(rng, path, name):
    check(rng, (2, 5, 6, 5), (7, 3, 3, 5), name, slack=2, padding=((1, 0), (2, 1)))


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("fused", [True, False])
def test_winograd_is_accurate_over_many_blocks(rng, fused):
    x, w = normal(rng, (3, 17, 22, 131)), normal(rng, (150, 3, 3, 131))
    with ckw.Context(paths="cpu"):
        got = ops.conv2d.pin(winograd4_FUSED=fused, winograd4_MT=2)(x, w, padding=1, implementation="winograd4")
    close(got, reference.conv2d(x, w, padding=ONE), slack=2)


def uneven(rng, images, filters):
    """Images and filters in which what a window holds is far smaller than something near it."""
    x, w = rng.random(images, np.float32), normal(rng, filters)
    for size in (1e2, 1e4, 1e6, 1e30):
        pixel, channel, tap, gap = x.copy(), x.copy(), w.copy(), w.copy()
        pixel[0, 3, 4] = channel[0, 3, 4, 1] = size
        tap[:, 0, 0] *= size
        gap[:, 1, 2] = 0
        yield from [(pixel, w), (channel, w), (x, tap), (pixel, gap)]
    yield np.where(np.arange(images[2])[:, None] < 3, x, 0), w


def each_is_accurate(got, x, w):
    error = abs(got - reference.conv2d(x, w, padding=ONE))
    assert (error <= 2e-5 * reference.conv2d(abs(x), abs(w), padding=ONE)).all()


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["winograd2", "winograd4"])
def test_each_result_is_accurate_for_its_own_window(rng, path, name):
    for x, w in uneven(rng, (1, 9, 10, 21), (70, 3, 3, 21)):
        each_is_accurate(ops.conv2d(x, w, padding=1, implementation=name), x, w)


@pytest.mark.slow
def test_so_is_each_gradient(rng):
    x, shape = np.zeros((1, 16, 16, 64), np.float32), (64, 3, 3, 64)
    slope = ckw.grad(lambda x, w, g: (ops.conv2d(x, w, padding=1) * g).sum())
    with ckw.Context(paths="cpu"):
        for g, w in uneven(rng, x.shape, shape):
            each_is_accurate(slope(x, w, g), g, w[:, ::-1, ::-1].transpose(3, 1, 2, 0))
        assert "winograd" in slope.source(x, w, g)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("name", ["winograd4", "general"])
def test_infinities_and_nan_stay_in_their_windows(rng, path, name):
    x, w = normal(rng, (1, 9, 9, 5)), normal(rng, (18, 3, 3, 5))
    x[0, 2, 3, 1], x[0, 7, 7, 4] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = reference.conv2d(x, w, padding=ONE)
    close(ops.conv2d(x, w, padding=1, implementation=general(path) if name == "general" else name), expected, slack=2)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("name", ["general", "winograd2", "depthwise"])
def test_float16_views(rng, path, name):
    groups = 8 if name == "depthwise" else 1
    x = normal(rng, (2, 8, 6, 7), np.float16).transpose(0, 2, 3, 1)
    w = normal(rng, (16, 8 // groups, 3, 3), np.float16).transpose(0, 2, 3, 1)
    out = np.full((2, 16, 4, 5), np.nan, np.float16).transpose(0, 2, 3, 1)
    ops.conv2d(x, w, groups=groups, out=out, implementation=general(path) if name == "general" else name)
    close(out, reference.conv2d(x, w, groups=groups), np.float16)


def test_same_padding_puts_the_odd_pixel_last(rng):
    x, w = normal(rng, (1, 8, 7, 2)), normal(rng, (3, 3, 4, 2))
    close(ops.conv2d(x, w, stride=2, padding="same"), reference.conv2d(x, w, None, (2, 2), ((0, 1), (1, 2))))


def test_out_may_be_the_images(rng):
    x, w = normal(rng, (1, 6, 6, 8)), normal(rng, (8, 3, 3, 1))
    expected = reference.conv2d(x, w, padding=ONE, groups=8)
    ops.conv2d(x, w, padding=1, groups=8, out=x)
    close(x, expected)


def test_empty_inputs():
    w, bias = np.ones((2, 3, 3, 0), np.float32), np.float32([1, 2])
    np.testing.assert_array_equal(ops.conv2d(np.ones((1, 3, 3, 0), np.float32), w, bias), [[[bias]]])
    assert ops.conv2d(np.ones((0, 4, 4, 0), np.float32), w).shape == (0, 2, 2, 2)


@pytest.mark.parametrize(
    ("images", "filters", "options", "expected"),
    [
        ((1, 56, 56, 64), (64, 3, 3, 64), {"padding": 1}, "winograd4"),
        ((1, 56, 56, 64), (64, 3, 3, 64), {"stride": 2}, "direct"),
        ((1, 3, 3, 256), (256, 3, 3, 256), {}, "direct"),
        ((1, 56, 56, 64), (64, 1, 1, 64), {}, "pointwise"),
        ((1, 56, 56, 64), (128, 3, 3, 1), {"groups": 64}, "depthwise"),
    ],
)
def test_defaults(images, filters, options, expected):
    with ckw.Context(paths="cpu"):
        x, w = np.zeros(images, np.float32), np.zeros(filters, np.float32)
        assert ops.conv2d.candidates(x, w, **options)[0] == expected


@pytest.mark.thorough
@pytest.mark.slow
def test_a_residual_block_adds_no_launches(rng):
    @ckw.fuse
    def block(x, w, bias):
        return ops.relu(ops.conv2d(x, w, bias, padding=1) + x)

    x, w, bias = normal(rng, (1, 12, 12, 32)), ckw.constant(normal(rng, (32, 3, 3, 32))), normal(rng, 32)
    close(block(x, w, bias), np.maximum(reference.conv2d(x, np.asarray(w), bias, padding=ONE) + x, 0), slack=2)
    assert len(block.kernels(x, w, bias)) == len(ops.conv2d.kernels(x, w, bias, padding=1))


@pytest.mark.slow
def test_tuning_keeps_to_the_workspace(rng):
    x, w = normal(rng, (1, 6, 6, 8)), normal(rng, (8, 3, 3, 8))
    with ckw.Context(paths="cpu"):
        # The packed filters fit, and Winograd's four times as many do not.
        report = ops.conv2d.tune(x, w, padding=1, workspace=8000, budget=2)
        close(ops.conv2d(x, w, padding=1), reference.conv2d(x, w, padding=ONE))
        assert ops.conv2d.last_implementation == report.best.config["implementation"]
        assert ops.conv2d.last_implementation in ("direct", "definition")


@pytest.mark.slow
def test_gradient(rng):
    options = {"stride": (2, 1), "padding": ONE, "groups": 2}
    x, w, weights = normal(rng, (1, 5, 4, 4)), normal(rng, (6, 3, 3, 2)), normal(rng, (1, 3, 4, 6))
    slopes = ckw.grad(lambda x, w: (ops.conv2d(x, w, **options) * weights).sum(), argnums=(0, 1))(x, w)

    def by_linearity(shape, function):
        units = np.eye(np.prod(shape)).reshape(-1, *shape)
        return np.reshape([(function(unit) * weights).sum() for unit in units], shape)

    close(slopes[0], by_linearity(x.shape, lambda unit: reference.conv2d(unit, w, **options)))
    close(slopes[1], by_linearity(w.shape, lambda unit: reference.conv2d(x, unit, **options)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": np.ones((5, 5, 4), np.float32)}, r"'x' is float32\[5, 5, 4\]; expected images"),
        ({"x": np.ones((1, 5, 5, 4), np.int32)}, "'x' is int32.*expected float"),
        ({"w": np.ones((6, 4, 3, 3), np.float32)}, r"'w' is float32\[6, 4, 3, 3\].*must have 3 channels"),
        ({"w": np.ones((6, 3, 3, 1), np.float32), "groups": 4}, "multiple of 4"),
        ({"bias": np.ones(5, np.float32)}, r"'bias' is float32\[5\]"),
        ({"stride": 0}, "stride has 0"),
        ({"dilation": (1, 2, 3)}, "dilation="),
        ({"dilation": 3}, "spans 7x7 pixels"),
        ({"padding": -1}, "padding has -1"),
        ({"padding": "full"}, "padding='full'"),
        ({"groups": 1.0}, "groups has 1.0"),
    ],
)
def test_refuses(options, message):
    with pytest.raises(ckw.ArgumentError, match=message):
        ops.conv2d(**{"x": np.ones((1, 5, 5, 4), np.float32), "w": np.ones((6, 3, 3, 4), np.float32), **options})


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"padding": ((1, 0), (2, 1)), "dilation": (1, 2)},
        {"stride": (2, 3), "padding": 1},
        {"stride": (3, 4), "padding": ((0, 0), (0, 1))},  # The last pixels lie under no window.
        {"padding": 3},
    ],
    ids=str,
)
def test_gradients_are_the_transposes(rng, options):
    x, w, bias = (normal(rng, shape, np.float64) for shape in [(2, 8, 9, 3), (4, 3, 2, 3), 4])
    result, pullback = ckw.vjp(lambda *arrays: ops.conv2d(*arrays, **options), x, w, bias)
    g = normal(rng, result.shape, np.float64)
    # It is linear in each, so a gradient's product with any change is that of `g` with the change in the result.
    changes = [normal(rng, each.shape, np.float64) for each in (x, w, bias)]
    moved = [ops.conv2d(changes[0], w, **options), ops.conv2d(x, changes[1], **options), changes[2]]
    for gradient, change, effect in zip(pullback(g), changes, moved, strict=True):
        assert np.isclose((gradient * change).sum(), (g * effect).sum(), rtol=1e-10)


def test_a_large_result_is_turned_in_a_stage_of_its_own(rng):
    x, w = normal(rng, (1, 40, 41, 5)), normal(rng, (48, 1, 1, 5))
    channels_first = ckw.fuse(lambda x, w: ops.conv2d(x, w).transpose(0, 3, 1, 2).copy())
    with ckw.Context(paths="cpu"):
        assert "in transposed tiles" in channels_first.explain(x, w)
        assert np.allclose(channels_first(x, w), np.einsum("nijc,oc->noij", x, w[:, 0, 0]), atol=1e-5)
