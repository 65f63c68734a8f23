"""Where a resized image's pixels come from, in exact integers, and the implementation that reads them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.ops.tiled.channelwise import places
from ckw.ops.tiled.product import Index
from ckw.writer import api as ckw


@dataclass(frozen=True)
class Axis:
    """Pixel i of the result lies at `(slope * i + offset) / denominator` in a source of `size` pixels.

    Its methods work on arrays and on tiles.
    """

    size: int
    slope: int
    offset: int
    denominator: int

    @staticmethod
    def of(size: int, wanted: int, sampling: str, nearest: bool) -> Axis:
        """`sampling` is "center", "top_left" or "corners"."""
        slope, denominator = (size - 1, max(wanted - 1, 1)) if sampling == "corners" else (size, wanted)
        offset = size - wanted if sampling == "center" else 0
        half = denominator if nearest and sampling != "top_left" else 0  # So that the floor rounds.
        return Axis(size, 2 * slope, offset + half, 2 * denominator)

    def before(self, i: Any) -> Any:
        return np.minimum(self._place(i) // self.denominator, self.size - 1)

    def after(self, i: Any) -> Any:
        return np.minimum(self._place(i) // self.denominator + 1, self.size - 1)

    def fraction(self, i: Any, dtype: np.dtype[Any]) -> Any:
        return (self._place(i) % self.denominator).astype(dtype) / dtype.type(self.denominator)

    def _place(self, i: Any) -> Any:
        return np.maximum(i * self.slope + self.offset, 0)


def blending_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.promote_types(dtype, np.float32)


def blend(before: Any, after: Any, fraction: Any, where: Callable[..., Any]) -> Any:
    """A neighbour with no weight is left out, since it may be infinite."""
    return where(fraction == 0, before, before * (1 - fraction) + after * fraction)


def rounded(blended: Any, dtype: np.dtype[Any]) -> Any:
    return blended.astype(dtype) if dtype.kind == "f" else blended.astype(dtype, saturate=True, rounding="rint")


def pixels(w: ckw.KernelWriter, x: ckw.Tensor, *, out: Any, axes: tuple[Axis, Axis], nearest: bool) -> None:
    """Vectors run along the channels."""
    channels, (down, across), dtype = out.dim(3), axes, blending_dtype(x.dtype)
    lanes = min(channels, w.target.vector_width(x.dtype if nearest else dtype))

    def write(image: Index, i: Index, j: Index, channel: Index) -> None:
        def at(row: Index, column: Index) -> ckw.Tile:
            return x.load((image, row, column, channel), lanes)

        def line(row: Index) -> Any:
            left, right = (at(row, side(j)).astype(dtype) for side in (across.before, across.after))
            return blend(left, right, across.fraction(j, dtype), ckw.where)

        if nearest:
            value = at(down.before(i), across.before(j))
        else:
            value = rounded(
                blend(line(down.before(i)), line(down.after(i)), down.fraction(i, dtype), ckw.where), x.dtype
            )
        out.store(value, (image, i, j, channel))

    with places(w, out, 1, lanes) as place:
        write(*place)
