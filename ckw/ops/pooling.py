"""`pool2d`."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion.api import operator, reindex, vjp
from ckw.ir.types import computed_dtype
from ckw.ops import checks
from ckw.ops.checks import Array
from ckw.ops.tiled import channelwise
from ckw.ops.tiled.extents import is_static
from ckw.ops.tiled.window import Window

_MOST_TAPS = 256


def _options(x: Array, *, kind: str, size: Any, stride: Any, padding: Any, exclude_padding: bool) -> dict[str, Any]:
    checks.images(x)
    checks.one_of("kind", kind, ("max", "avg", "l2"))
    if kind != "max":
        checks.floating(x=x)
    sizes = checks.pair("size", size)
    window = checks.window(x, sizes, sizes if stride is None else stride, padding, 1, f"size={size}")
    pairs = zip(window.padding, sizes, strict=True)
    if 0 in checks.shape(x)[1:3] or any(side >= taps for sides, taps in pairs for side in sides):
        raise ArgumentError(
            f"with padding={padding!r} and size={size!r}, a window over 'x', {checks.described(x)}, "
            "could hold no pixel; pad by less than the size"
        )
    return {"kind": kind, "window": window, "exclude_padding": checks.flag("exclude_padding", exclude_padding)}


def _windows(x: Array, fill: Any, window: Window) -> Array:
    """The pixels of each window, along axes 3 and 4."""
    images, height, width, channels = checks.shape(x)
    shape = (images, *window.positions(height, width), *window.size, channels)
    return reindex(x, shape, lambda n, i, j, p, q, c: (n, window.source(0, i, p), window.source(1, j, q), c), fill)


@operator(inputs=("x",), options=_options)
def pool2d(
    x: Array, kind: str, size: Any, *, stride: Any = None, padding: Any = 0, exclude_padding: bool = False
) -> Array:
    """The "max", the mean ("avg") or the root mean square ("l2") of each window over images (N, H, W, C).

    `stride` defaults to `size`, and `padding` is as for `conv2d`. Padding never wins a maximum. In a mean it counts
    as zeros, or with `exclude_padding`, not at all.

    >>> pool2d(np.arange(8, dtype=np.float32).reshape(1, 2, 4, 1), "max", 2).ravel()
    array([5., 7.], dtype=float32)
    """
    options = _options(x, kind=kind, size=size, stride=stride, padding=padding, exclude_padding=exclude_padding)
    window = options["window"]
    _, height, width, _ = checks.shape(x)
    rows, columns = window.positions(height, width)
    windows = partial(_windows, window=window)
    if kind == "max":
        return windows(x, channelwise.lowest(x.dtype)).max(axis=(3, 4))
    wide = x.astype(computed_dtype(x.dtype))
    count: Any = window.size[0] * window.size[1]
    if exclude_padding and all(map(is_static, (height, width))):
        down = channelwise.taps_inside(window, 0, np.arange(rows), height)
        across = channelwise.taps_inside(window, 1, np.arange(columns), width)
        count = np.outer(down, across)[..., None].astype(wide.dtype)
    elif exclude_padding:
        count = windows(np.ones_like(wide), 0).sum(axis=(3, 4))
    mean = windows(wide * wide if kind == "l2" else wide, 0).sum(axis=(3, 4)) / count
    if kind == "l2":  # The root's slope at 0 is infinite. The `where` keeps that out of the gradient.
        mean = np.sqrt(np.where(mean == 0, 0, mean))
    return mean.astype(x.dtype)


@pool2d.gradient
def _without_padding(g: Array, x: Array, *, kind: str, window: Window, **_: Any) -> Any:
    """In a window that holds only -inf the padding ties for the maximum, and the definition would give it a share."""
    if kind != "max" or not window.padded:
        return None
    taps, to_pixels = vjp(partial(_windows, fill=-np.inf, window=window), x)
    top, to_taps = vjp(lambda taps: taps.max(axis=(3, 4), keepdims=True), taps)
    g = g[:, :, :, None, None]
    pixels = _windows(np.ones_like(x[:1, :, :, :1], computed_dtype(x.dtype)), 0, window).sum(axis=(3, 4), keepdims=True)
    return to_pixels(np.where(top == -np.inf, (g / pixels).astype(x.dtype), *to_taps(g)))


def _priority(x: Array, *, window: Window, **_: Any) -> float:
    """The definition splits a large window's sum, which shares it among cores and keeps it accurate."""
    return 1 if window.size[0] * window.size[1] <= _MOST_TAPS else -1


pool2d.implementation("windows", priority=_priority, takes_empty=True)(channelwise.pool)
