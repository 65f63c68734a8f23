"""The geometry of a window that slides over NHWC images."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ckw.ops.tiled.extents import always

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """Each field has the height's value and then the width's. `padding` has what comes before and after each."""

    size: Pair
    stride: Pair
    padding: tuple[Pair, Pair]
    dilation: Pair = (1, 1)

    def extent(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def positions(self, height: int, width: int) -> Pair:
        """The height and width of the result."""
        rows, columns = (
            (size + sum(self.padding[axis]) - self.extent(axis)) // self.stride[axis] + 1
            for axis, size in enumerate((height, width))
        )
        return rows, columns

    def source(self, axis: int, position: Any, tap: Any) -> Any:
        """The image's coordinate under a tap of the window. It works on ints, arrays, indices and tiles."""
        return position * self.stride[axis] + tap * self.dilation[axis] - self.padding[axis][0]

    @property
    def padded(self) -> bool:
        return not all(always(side, 0) for sides in self.padding for side in sides)
