"""`resize`."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion.api import operator, reindex
from ckw.ir.sizes import prefer
from ckw.ops import checks
from ckw.ops.checks import Array
from ckw.ops.tiled import resampling
from ckw.ops.tiled.extents import is_static
from ckw.ops.tiled.resampling import ResizedAxis, blend

_FEW_CHANNELS = 4


def _options(x: Array, *, size: Any, method: str, align_corners: bool, sampling: str) -> dict[str, Any]:
    checks.images(x)
    checks.one_of("method", method, ("bilinear", "nearest"))
    checks.one_of("sampling", sampling, ("center", "top_left"))
    nearest, sampling = method == "nearest", "corners" if checks.flag("align_corners", align_corners) else sampling
    if 0 in checks.shape(x)[1:3] or (x.dtype.kind == "b" and not nearest):
        raise ArgumentError(f"'x' is {checks.described(x)}; {method} resizing needs at least one pixel of numbers")
    sizes = zip(x.shape[1:3], checks.pair("size", size), strict=True)
    return {"axes": tuple(ResizedAxis.of(old, new, sampling, nearest) for old, new in sizes), "nearest": nearest}


@operator(inputs=("x",), options=_options)
def resize(
    x: Array, size: Any, *, method: str = "bilinear", align_corners: bool = False, sampling: str = "center"
) -> Array:
    """Images (N, H, W, C) at another (height, width), by "bilinear" or "nearest" sampling, with no antialiasing.

    `sampling` lines up the images' outer edges ("center") or their first pixels ("top_left"). `align_corners`
    overrides it, and lines up both the first and the last pixels. Integers are rounded to the nearest.

    >>> resize(np.float32([0, 4]).reshape(1, 1, 2, 1), (1, 4)).ravel()
    array([0., 1., 3., 4.], dtype=float32)
    """
    down, across = _options(x, size=size, method=method, align_corners=align_corners, sampling=sampling)["axes"]
    height, width = checks.pair("size", size)

    def at(row: Any, column: Any) -> Array:
        return reindex(x, (x.shape[0], height, width, x.shape[3]), lambda n, i, j, c: (n, row(i), column(j), c))

    if method == "nearest":
        return at(down.before, across.before)
    dtype = resampling.blending_dtype(x.dtype)
    downwards = down.fraction(np.arange(height), dtype)[:, None, None]
    left, right = (
        blend(at(down.before, column).astype(dtype), at(down.after, column).astype(dtype), downwards, np.where)
        for column in (across.before, across.after)
    )
    return resampling.rounded(blend(left, right, across.fraction(np.arange(width), dtype)[:, None], np.where), x.dtype)


def _has_short_rows(x: Array, *, out: Array, axes: Any, nearest: bool) -> bool:
    *_, width, channels = x.shape
    few = is_static(channels) and channels <= _FEW_CHANNELS
    return not nearest and few and prefer(resampling.LONGEST_ROW - width * channels)


def _rows_priority(x: Array, *, out: Array, **_: Any) -> float:
    """Blending whole rows is wasted on a much narrower result."""
    return 2 if x.shape[2] <= 8 * out.shape[2] and out.shape[1] >= 8 else 0.5


resize.implementation("pixels", priority=1, takes_empty=True)(resampling.pixels)
resize.implementation("rows", paths=("cpu",), serves=_has_short_rows, priority=_rows_priority)(resampling.rows)
