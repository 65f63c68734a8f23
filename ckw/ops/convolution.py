"""`conv2d`, and which of its implementations is the default."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion.api import operator, reindex, vjp
from ckw.ir.sizes import example
from ckw.ir.types import computed_dtype
from ckw.ops import checks
from ckw.ops.checks import Array, described
from ckw.ops.products import cores_priority, suits_cores
from ckw.ops.tiled import channelwise, convolution, winograd
from ckw.ops.tiled.extents import always, is_static
from ckw.ops.tiled.window import Window

_THIN_GROUP = 8


def _options(x: Array, w: Array, bias: Array, *, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    checks.images(x)
    checks.floating(x=x, w=w)
    checks.optional(bias=bias)
    groups, shapes = checks.integer("groups", groups), f"'x' is {described(x)} and 'w' is {described(w)}"
    if w.ndim != 4 or 0 in checks.shape(w)[1:3]:
        raise ArgumentError(f"{shapes}; expected filters of shape (outputs, height, width, channels / groups)")
    outputs, height, width, each = checks.shape(w)
    if not checks.same((each * groups, outputs % groups), (checks.shape(x)[3], 0)):
        raise ArgumentError(
            f"{shapes}; with groups={groups}, 'x' must have {example(each) * groups} channels, "
            f"and the number of filters must be a multiple of {groups}"
        )
    if bias is not None and not checks.same(checks.shape(bias), (outputs,)):
        raise ArgumentError(f"'bias' is {described(bias)} and 'w' is {described(w)}; give one value for each filter")
    window = checks.window(x, (int(height), int(width)), stride, padding, dilation, f"'w', {described(w)},")
    return {"window": window, "groups": groups}


def _patches(x: Array, window: Window, groups: int, each: int) -> Array:
    """What lies under each place of the window, as (image, row, column, group, height, width, channel)."""
    images, height, width, _ = checks.shape(x)

    def under(n: Any, i: Any, j: Any, group: Any, p: Any, q: Any, c: Any) -> Any:
        return n, window.source(0, i, p), window.source(1, j, q), group * each + c

    return reindex(x, (images, *window.positions(height, width), groups, *window.size, each), under)


@operator(inputs=("x", "w", "bias"), options=_options)
def conv2d(
    x: Array, w: Array, bias: Array = None, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Array:
    """Correlates images (N, H, W, C) with filters (O, KH, KW, C / groups), and adds `bias` (O,).

    `stride` and `dilation` are an int or (height, width). So is `padding`, or it is ((top, bottom), (left, right)),
    or "same". The result has the common dtype of `x` and `w`.

    >>> conv2d(np.ones((1, 2, 3, 1), np.float32), np.ones((1, 3, 3, 1), np.float32), padding="same")[0, :, :, 0]
    array([[4., 6., 4.],
           [4., 6., 4.]], dtype=float32)
    """
    window = _options(x, w, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)["window"]
    dtype, (outputs, *_, each) = np.result_type(x.dtype, w.dtype), checks.shape(w)
    wide = computed_dtype(dtype)
    patches = _patches(x.astype(wide), window, groups, each)
    filters = w.astype(wide).reshape(groups, outputs // groups, *window.size, each)
    total = np.einsum("nijgpqc,gopqc->nijgo", patches, filters).reshape(*patches.shape[:3], outputs)
    return (total if bias is None else total + bias.astype(wide)).astype(dtype)


@conv2d.gradient
def _two_convolutions(g: Array, x: Array, w: Array, bias: Array, *, window: Window, groups: int) -> Any:
    rest = [[window.extent(axis) - 1 - side for side in window.padding[axis]] for axis in range(2)]
    if groups > 1 or any(side < 0 for sides in rest for side in sides):
        return None
    outputs, *_, channels = checks.shape(w)
    taps, wide = math.prod(window.size) * channels, computed_dtype(g.dtype)
    patches, pullback = vjp(partial(_patches, window=window, groups=1, each=channels), x.astype(wide))
    if window.stride == (1, 1):
        of_x = conv2d(g, w[:, ::-1, ::-1].transpose(3, 1, 2, 0), padding=rest, dilation=window.dilation)
    else:  # As a convolution, most of its terms would be the zeros between the strides.
        (of_x,) = pullback((g.astype(wide) @ w.reshape(outputs, taps)).reshape(patches.shape))
    if not all(map(is_static, checks.shape(g)[1:3])):  # A filter's own size would be fixed.
        pixels = math.prod(checks.shape(g)[:3])
        return of_x, (g.astype(wide).reshape(pixels, outputs).T @ patches.reshape(pixels, taps)).reshape(w.shape), g
    # With images and channels changing places, the result's gradient is the filter.
    reached, padding = _under_windows(x, window, g)
    swapped = (each.transpose(3, 1, 2, 0) for each in (reached, g))
    of_w = conv2d(*swapped, stride=window.dilation, padding=padding, dilation=window.stride)
    return of_x, of_w[:, : window.size[0], : window.size[1]].transpose(3, 1, 2, 0), g


def _under_windows(x: Array, window: Window, result: Array) -> tuple[Array, Any]:
    """The images and their padding, less what lies beyond the last window."""
    lengths = checks.shape(x)[1:3]
    ends = [window.source(axis, checks.shape(result)[1 + axis] - 1, window.size[axis] - 1) + 1 for axis in range(2)]
    if not all(map(is_static, lengths)) or min(ends) < 1:
        return x, window.padding
    padding = [
        (sides[0], max(end - length, 0)) for sides, end, length in zip(window.padding, ends, lengths, strict=True)
    ]
    return x[:, : ends[0], : ends[1]], padding


def _is_pointwise(x: Array, w: Array, bias: Array, *, out: Array, window: Window, groups: int) -> bool:
    return window.size == window.stride == (1, 1) and not window.padded and groups == 1


def _depthwise_priority(x: Array, w: Array, bias: Array, *, out: Array, window: Window, groups: int) -> float:
    # With a vector's worth of filters, each group is a good matrix product. Gathering a vector is slow.
    lanes, each = x.target.vector_width(out.dtype), w.shape[0] // groups
    return 9 if each < lanes and (w.shape[3] == 1 or lanes % each == 0) else 0.5


def _has_thin_groups(x: Array, w: Array, bias: Array, *, out: Array, window: Window, groups: int) -> bool:
    """A group's sizes get fixed, which is not worth it for a single group."""
    depth, each = example(w.shape[3]), example(w.shape[0] // groups)
    if groups == 1:
        return always(w.shape[3], 1) and is_static(w.shape[0])
    return depth == 1 or depth <= min(each, _THIN_GROUP)


def _suits_winograd(x: Array, w: Array, bias: Array, *, out: Array, window: Window, groups: int) -> bool:
    return window.size == (3, 3) and window.stride == window.dilation == (1, 1) and groups == 1 and out.dtype != "f8"


def _cycles(x: Array, w: Array, out: Array, side: int) -> float:
    """A rough cost on a CPU of a 3x3 convolution by squares of `side` results. 1 stands for the direct one."""
    lanes, (images, height, width, outputs), channels = x.target.vector_width(np.float32), out.shape, x.shape[3]
    squares, points = (
        images * math.ceil(height / side) * math.ceil(width / side),
        winograd.products_for(side) if side > 1 else 9,
    )
    inputs, results = math.ceil(channels / lanes), math.ceil(outputs / lanes)
    filters = points * channels * results  # In vectors, as are the rest.
    transforms = squares * points * (2 * inputs + 6 * results) if side > 1 else 0
    fetching = filters * lanes * (0.3 if w.constant else 1.5)
    return float(squares * filters * 0.55 + transforms + fetching)


def _winograd_priority(side: int, x: Array, w: Array, bias: Array, *, out: Array, **_: Any) -> float:
    """Above the direct one's 1 where it is expected to be faster. On a GPU, only tuning can tell."""
    return min(_cycles(x, w, out, 1) / _cycles(x, w, out, side), 8) if x.target.path == "cpu" else -1


_register = partial(conv2d.implementation, takes_empty=True)
_register("direct", paths=("cpu",), priority=1)(convolution.direct)
_register("implicit", serves=lambda x, *_, **__: x.target.path != "cpu", priority=1)(convolution.implicit)
_register("pointwise", serves=_is_pointwise, priority=2)(convolution.pointwise)
_register("cores", paths=("gpu",), serves=suits_cores, priority=cores_priority)(convolution.on_cores)
_register("depthwise", serves=_has_thin_groups, priority=_depthwise_priority)(channelwise.depthwise)
for _side in (2, 4):
    _register(f"winograd{_side}", serves=_suits_winograd, priority=partial(_winograd_priority, _side))(
        partial(winograd.winograd, side=_side)
    )
