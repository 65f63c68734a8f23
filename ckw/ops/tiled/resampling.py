"""Where a resized image's pixels come from, in exact integers, and the implementations that read them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.ir.powers import power_of_two_above
from ckw.ir.types import kind_of
from ckw.ops.tiled.channelwise import Patch, places
from ckw.ops.tiled.extents import capped
from ckw.ops.tiled.product import Index
from ckw.writer import api as ckw

# The elements in a row that a work-item has room to blend.
LONGEST_ROW = 2**15


@dataclass(frozen=True)
class ResizedAxis:
    """Pixel i of the result lies at `(slope * i + offset) / denominator` in a source of `size` pixels.

    Its methods work on arrays and on tiles.
    """

    size: int
    slope: int
    offset: int
    denominator: int

    @staticmethod
    def of(size: int, wanted: int, sampling: str, nearest: bool) -> ResizedAxis:
        """`sampling` is "center", "top_left" or "corners"."""
        slope, denominator = (size - 1, max(wanted - 1, 1)) if sampling == "corners" else (size, wanted)
        offset = size - wanted if sampling == "center" else 0
        half = denominator if nearest and sampling != "top_left" else 0  # So that the floor rounds.
        return ResizedAxis(size, 2 * slope, offset + half, 2 * denominator)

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
    return blended.astype(dtype) if kind_of(dtype) == "f" else blended.astype(dtype, saturate=True, rounding="rint")


def pixels(
    w: ckw.KernelWriter, x: ckw.Tensor, *, out: Any, axes: tuple[ResizedAxis, ResizedAxis], nearest: bool
) -> None:
    """Vectors run along the channels."""
    channels, (down, across), dtype = out.dim(3), axes, blending_dtype(x.dtype)
    lanes = capped(channels, w.target.vector_width(x.dtype if nearest else dtype))

    def write(image: Index, i: Index, j: Index, channel: Index) -> None:
        def at(row: Index, column: Index) -> ckw.Tile:
            return x.load((image, row, column, channel), lanes)

        def line(column: Index) -> Any:
            upper, lower = (at(side(i), column).astype(dtype) for side in (down.before, down.after))
            return blend(upper, lower, down.fraction(i, dtype), ckw.where)

        if nearest:
            value = at(down.before(i), across.before(j))
        else:
            value = rounded(
                blend(line(across.before(j)), line(across.after(j)), across.fraction(j, dtype), ckw.where), x.dtype
            )
        out.store(value, (image, i, j, channel))

    with places(w, out, Patch(1, 1, lanes)) as place:
        write(*place)


def rows(w: ckw.KernelWriter, x: ckw.Tensor, *, out: Any, axes: tuple[ResizedAxis, ResizedAxis], nearest: bool) -> None:
    """Bilinear, for a few channels. A work-item blends two whole rows, and then picks a vector of pixels at a time."""
    (images, height, width, channels), (down, across), dtype = out.shape, axes, blending_dtype(x.dtype)
    lanes, source, result = w.target.vector_width(dtype), x.merge(2, 3), out.merge(2, 3)
    slot = power_of_two_above(channels)  # The lanes that a pixel takes, so that each is one load.
    pixels = max(lanes // slot, 1)
    count = ckw.round_up(width, pixels)
    starts, fractions = w.scratch(np.int32, count, name="starts"), w.scratch(dtype, (count, slot), name="fractions")
    with w.stage("columns"):
        j = w.grid(count)
        starts.store(across.before(j) * channels, j)
        fractions.store(ckw.full(slot, across.fraction(j, dtype)), (j, 0))
    with w.stage("rows"):
        image, i = w.grid(images, height)
        length = source.dim(2)
        line = w.private(dtype, capped(length, LONGEST_ROW) + lanes + 2 * slot, name="line")
        with w.loop(0, length, lanes) as k:
            upper, lower = (source.load((image, side(i), k), lanes).astype(dtype) for side in (down.before, down.after))
            line.store(blend(upper, lower, down.fraction(i, dtype), ckw.where), k)
        # The last pixel is its own neighbour.
        line.store(line.load(length - channels, channels), length)
        line.store(ckw.zeros(2 * slot - channels, dtype), length + channels)
        with w.loop(0, width, pixels) as j:
            firsts = [ckw.clip(starts.load(j + at), 0, length - channels) for at in range(pixels)]
            pairs = [line.load(first, 2 * slot) for first in firsts]
            left, right = (ckw.concatenate([each[at : at + slot] for each in pairs]) for at in (0, channels))
            value = rounded(blend(left, right, fractions.merge(0, 1).load(j * slot, pixels * slot), ckw.where), x.dtype)
            result.store(value[np.arange(pixels * slot) % slot < channels], (image, i, j * channels))
