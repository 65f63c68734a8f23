"""What a sweep's kernels are given. Each *row* meets each *key* in a *score*, and a row's scores are folded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.fusion.algorithms.sweeps.folds import Fold
from ckw.fusion.graph import DType
from ckw.ir.sizes import example, plain
from ckw.writer import api as ckw
from ckw.writer.arithmetic import accumulate

# A Python int, or a traced index.
Position = Any
Step = Callable[[ckw.Tile, ckw.Tile, ckw.Tile], ckw.Tile]


def multiply_add(total: ckw.Tile, left: ckw.Tile, right: ckw.Tile) -> ckw.Tile:
    return accumulate(total, left * right)


def varies(tensor: ckw.Tensor, axis: int) -> bool:
    """False only if it is the same all along the axis, in every call."""
    return tensor.ndim >= -axis and plain(tensor.dim(axis)) != 1 and plain(tensor.stride(axis)) != 0


def is_column_major(tensor: ckw.Tensor) -> bool:
    down, across = (abs(example(tensor.stride(axis))) if varies(tensor, axis) else np.inf for axis in (-2, -1))
    return bool(down < across)


@dataclass(frozen=True)
class Pair:
    """`left` has a line for each row and `right` one for each key. `step` adds a term of two lines to their total."""

    left: ckw.Tensor
    right: ckw.Tensor
    dtype: DType
    step: Step = multiply_add

    @property
    def depth(self) -> int:
        return self.left.shape[-1]


@dataclass(frozen=True)
class Point:
    """All that a score may depend on, as tiles that broadcast together. `at` ends with the row and the key."""

    products: Sequence[ckw.Tile]
    extras: Sequence[ckw.Tile]
    at: Sequence[Position]


@dataclass(frozen=True)
class Hidden:
    """Where `key > row + diagonal`, the score is this one. It is monotonic in the only product, and ignores the key."""

    diagonal: int
    score: Callable[[Point], ckw.Tile]


@dataclass(frozen=True)
class Sweep:
    """With `values`, which have a line for each key, the result is their sum with the weights that the fold gives.

    `extras` are numbers, or tensors that broadcast to the scores. An axis of a tensor's stack may also be shorter than
    the result's by a whole factor, and then neighbours share a matrix.
    """

    pairs: Sequence[Pair]
    extras: Sequence[Any]
    score: Callable[[Point], ckw.Tile]
    fold: Fold
    out: Any
    values: ckw.Tensor | None = None
    hidden: Hidden | None = None

    @property
    def stack(self) -> tuple[int, ...]:
        return tuple(self.out.shape[:-2])

    @property
    def rows(self) -> int:
        return self.pairs[0].left.shape[-2]

    @property
    def keys(self) -> int:
        return self.pairs[0].right.shape[-2]

    @property
    def features(self) -> int:
        return 0 if self.values is None else self.values.shape[-1]

    def matrix(self, tensor: ckw.Tensor, stack: Sequence[Position]) -> tuple[Position, ...]:
        """The tensor's own coordinates for this place in the result's stack."""
        sizes = tensor.shape[:-2]
        lead = len(stack) - len(sizes)
        return tuple(
            0 if plain(own) == 1 else at // (whole // own)
            for at, own, whole in zip(stack[lead:], sizes, self.stack[lead:], strict=True)
        )

    def read(
        self, tensor: ckw.Tensor, stack: Sequence[Position], row: Position, column: Position, shape: tuple[int, int]
    ) -> ckw.Tile:
        """A tile of one matrix, loaded along whichever axis is nearer in memory."""
        at = (*self.matrix(tensor, stack), row, column)
        return tensor.load(at, shape[::-1], axes=(-1, -2)).T if is_column_major(tensor) else tensor.load(at, shape)

    def extra(self, each: Any, stack: Sequence[Position], row: Position, key: Position, shape: tuple[int, int]) -> Any:
        """What broadcasts to a tile of so many keys by rows."""
        if not isinstance(each, ckw.Tensor):
            return each
        by_row, by_key = varies(each, -2), varies(each, -1)
        if by_row and by_key:
            return self.read(each, stack, row, key, shape[::-1]).T
        at = (*self.matrix(each, stack), *(row if by_row else 0, key if by_key else 0)[2 - min(each.ndim, 2) :])
        if by_key:
            return each.load(at, shape[0])[:, None]
        return each.load(at, shape[1], axes=(-2,)) if by_row else each.load(at)

    def point(
        self,
        products: Sequence[ckw.Tile],
        stack: Sequence[Position],
        row: Position,
        key: Position,
        extras: Sequence[Any] | None = None,
    ) -> Point:
        """The products are tiles of keys by rows."""
        height, width = products[0].shape
        if extras is None:
            extras = [self.extra(each, stack, row, key, (height, width)) for each in self.extras]
        keys = key + ckw.arange(height)[:, None] if height > 1 else key
        return Point(products, extras, (*stack, row + ckw.arange(width), keys))

    def scores(self, point: Point) -> ckw.Tile:
        return ckw.broadcast_to(self.score(point).astype(self.fold.dtype), point.products[0].shape)
