"""Tensors with dynamic sizes as an implementation sees them, which is with `Dimension`s in place of Python ints."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ckw.fusion.graph.shapes import Shape, c_strides, count
from ckw.ir.dimension import dimension
from ckw.ir.sizes import Symbolic, example, is_local, plain, prefer
from ckw.writer.api import Tensor, Tile
from ckw.writer.trusted import window


def sized(tensor: Tensor, shape: Sequence[Any], strides: Sequence[Any] | None = None) -> Tensor:
    """`tensor` has this shape, and these strides or else C order. Sizes that are tiles already stay tiles."""
    numbers = [*shape, *(strides or ())]
    if any(isinstance(each, Tile) for each in numbers) or not any(isinstance(each, Symbolic) for each in numbers):
        return tensor
    sizes = tuple(map(plain, shape))
    return _Sized(tensor, sizes, c_strides(sizes) if strides is None else tuple(map(plain, strides)))


class _Sized(Tensor):
    """The strides are None for a merged view that has none."""

    def __init__(self, tensor: Tensor, shape: Shape, strides: Shape | None) -> None:
        vars(self).update(vars(tensor))
        self._shape, self._strides = shape, strides
        if strides == c_strides(shape):
            self.layout = replace(self.layout, strides=None)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(dimension, self._shape))

    def dim(self, *axes: int) -> Any:
        return dimension(count([self._shape[self._axis(axis)] for axis in axes]))

    def stride(self, axis: int) -> Any:
        return super().stride(axis) if self._strides is None else dimension(self._strides[self._axis(axis)])

    def merge(self, *axes: int) -> Tensor:
        merged, first, last = super().merge(*axes), self._axis(axes[0]), self._axis(axes[-1])
        shape, steps = (*self._shape[:first], plain(self.dim(*axes)), *self._shape[last + 1 :]), self._strides
        if steps is not None:
            run = itertools.pairwise(range(first, last + 1))
            gaps = [steps[outer] - steps[inner] * self._shape[inner] for outer, inner in run]
            if not any(map(example, gaps)) and all(prefer(gap) and prefer(-gap) for gap in gaps):
                return self.as_strided(shape, (*steps[:first], *steps[last:]))
        return _Sized(merged, shape, None)

    def as_strided(self, shape: Sequence[Any], strides: Sequence[Any], offset: Any = 0) -> Tensor:
        if any(map(is_local, (*shape, *strides, *self._shape))):  # The host could not check it.
            return sized(window(self, shape, strides, offset), shape, strides)
        return sized(super().as_strided(shape, strides, offset), shape, strides)
