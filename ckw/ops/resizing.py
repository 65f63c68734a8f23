"""`resize`."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion.api import operator, reindex
from ckw.ops import checks
from ckw.ops.checks import Array
from ckw.ops.tiled import resampling
from ckw.ops.tiled.resampling import Axis, blend


def _options(x: Array, *, size: Any, method: str, align_corners: bool, sampling: str) -> dict[str, Any]:
    checks.images(x)
    checks.one_of("method", method, ("bilinear", "nearest"))
    checks.one_of("sampling", sampling, ("center", "top_left"))
    nearest, sampling = method == "nearest", "corners" if checks.flag("align_corners", align_corners) else sampling
    if 0 in x.shape[1:3] or (x.dtype.kind == "b" and not nearest):
        raise ArgumentError(f"'x' is {checks.described(x)}; {method} resizing needs at least one pixel of numbers")
    sizes = zip(x.shape[1:3], checks.pair("size", size), strict=True)
    return {"axes": tuple(Axis.of(old, new, sampling, nearest) for old, new in sizes), "nearest": nearest}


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
    sideways = across.fraction(np.arange(width), dtype)[:, None]
    upper, lower = (
        blend(at(row, across.before).astype(dtype), at(row, across.after).astype(dtype), sideways, np.where)
        for row in (down.before, down.after)
    )
    return resampling.rounded(
        blend(upper, lower, down.fraction(np.arange(height), dtype)[:, None, None], np.where), x.dtype
    )


resize.implementation("pixels", priority=1)(resampling.pixels)
