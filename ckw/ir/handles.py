"""The parameters of hand-written source that are neither plain pointers nor numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ckw.errors import ArgumentError

_ADDRESSING = ("none", "clamp", "clamp_to_edge", "repeat", "mirrored_repeat")


@dataclass(frozen=True)
class Pixels:
    """How a tensor's elements form an image. `normalized` integers are read and written as floats up to 1."""

    channels: int = 4
    normalized: bool = False
    axes: int = 2

    def size(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Width first."""
        return tuple(shape[: self.axes][::-1])


@dataclass(frozen=True)
class FlatPixels(Pixels):
    """The writer's images: the last axis has the pixels of a row, and all the others make the rows."""

    def size(self, shape: Sequence[int]) -> tuple[int, ...]:
        return shape[-1] // self.channels, math.prod(shape[:-1])


@dataclass(frozen=True)
class Sampler:
    """A `sampler_t` parameter of a `SourceKernel`, which calls leave out. The words are OpenCL's.

    >>> Sampler("repeat", "linear", normalized=True).filter
    'linear'
    """

    addressing: str = "clamp_to_edge"
    filter: str = "nearest"
    normalized: bool = False

    def __post_init__(self) -> None:
        if self.addressing not in _ADDRESSING or self.filter not in ("nearest", "linear"):
            raise ArgumentError(
                f"{self} is not known; addressing is one of {_ADDRESSING}, and filter nearest or linear"
            )
        if "repeat" in self.addressing and not self.normalized:
            raise ArgumentError(f"addressing={self.addressing!r} needs normalized=True")
