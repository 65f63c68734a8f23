"""What the matrix products of both paths are given: operands as stacks of matrices, and where the result goes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckw.ir.sizes import example
from ckw.ops.tiled.extents import always, capped, is_static
from ckw.writer import api as ckw
from ckw.writer.arithmetic import accumulate

# A Python int, or a traced index.
Index = Any
Shape = tuple[int, int]
Step = Callable[[ckw.Tile, ckw.Tile, ckw.Tile], ckw.Tile]
# Where an element of a stack of matrices is: a tensor, the coordinates in it, and whether the element exists.
Locate = Callable[[Index, Index, Index], tuple[ckw.Tensor, tuple[Index, ...], Any]]

# Every step that an inner loop takes along the depth divides this, so none crosses from one part into the next.
_PART_MULTIPLE = 64


def unravel(position: Index, sizes: Sequence[int]) -> list[Index]:
    """`np.unravel_index`, except that a position past the end gives a first coordinate past the end."""
    return [
        position // math.prod(sizes[axis + 1 :]) % size if axis else position // math.prod(sizes[1:])
        for axis, size in enumerate(sizes)
    ]


def even_piece(total: int, most: int, multiple: int = 1) -> int:
    """The size of the pieces when `total` is cut into as few as hold `most` each, all about equal."""
    pieces = max(1, -(-total // max(most // multiple * multiple, multiple)))
    return max(1, -(-total // (pieces * multiple))) * multiple


def distance(tensor: ckw.Tensor, axis: int) -> float:
    """How far apart neighbours along an axis lie, which is infinite if there are none. A dynamic one is never 1."""
    try:
        stride = tensor.stride(axis)
    except ckw.TraceError:  # A merged view of strided axes has no strides.
        return math.inf
    if always(stride, 0) or always(tensor.dim(axis), 1):
        return math.inf
    return abs(stride) if is_static(stride) else max(abs(example(stride)), 2)


def run_multiple(tensor: ckw.Tensor, axis: int, length: int) -> int:
    """`Factors.multiple`, for runs of this length along an axis."""
    if distance(tensor, axis) != 1:
        return 1
    others = [each for each in range(tensor.ndim) if each != axis % tensor.ndim and not always(tensor.dim(each), 1)]
    numbers = [length, *map(tensor.stride, others), *filter(is_static, [tensor.offset])]
    return next((size for size in (8, 4, 2) if all(always(each % size, 0) for each in numbers)), 1)


@dataclass(frozen=True)
class Factors:
    """A stack of matrices with any layout. `read(batch, row, column, shape, flipped)` is zero outside a matrix.

    With `flipped`, the tile that it returns is the transpose, so that its vectors run down the columns.
    `steps` has the distance in memory between neighbouring rows, and between neighbouring columns. Along the nearer of
    the two, memory is aligned pieces of `multiple` elements. Those run along the last axis of the tensor from `locate`.
    """

    read: Callable[[Index, Index, Index, Shape, bool], ckw.Tile]
    count: int
    rows: int
    columns: int
    dtype: np.dtype[Any]
    steps: tuple[float, float] = (math.inf, 1)
    multiple: int = 1
    locate: Locate | None = None

    @staticmethod
    def of(tensor: ckw.Tensor) -> Factors:
        """The last two axes are a matrix's, and all others the stack's."""
        *stack, rows, columns = tensor.shape

        def read(batch: Index, row: Index, column: Index, shape: Shape, flipped: bool) -> ckw.Tile:
            at = (*unravel(batch, stack), row, column)
            return tensor.load(at, shape[::-1], axes=(-1, -2)) if flipped else tensor.load(at, shape)

        def locate(batch: Index, row: Index, column: Index) -> tuple[ckw.Tensor, tuple[Index, ...], Any]:
            if near == -1:
                return tensor, (*unravel(batch, stack), row, column), None
            strides = [tensor.stride(axis) for axis in (*range(len(stack)), -1, -2)]
            return tensor.as_strided((*stack, columns, rows), strides), (*unravel(batch, stack), column, row), None

        steps = distance(tensor, -2), distance(tensor, -1)
        near = -2 if steps[0] < steps[1] else -1
        multiple = run_multiple(tensor, near, tensor.dim(near))
        return Factors(read, math.prod(stack), rows, columns, tensor.dtype, steps, multiple, locate)

    @staticmethod
    def row(tensor: ckw.Tensor) -> Factors:
        """A vector, as one matrix of one row."""

        def read(batch: Index, row: Index, column: Index, shape: Shape, flipped: bool) -> ckw.Tile:
            line = tensor.load(column, shape[1])
            tile = ckw.where(row + ckw.arange(shape[0]).reshape(-1, 1) == 0, line, 0)
            return tile.T if flipped else tile

        return Factors(read, 1, 1, tensor.dim(0), tensor.dtype, (math.inf, distance(tensor, 0)))

    @property
    def T(self) -> Factors:
        def read(batch: Index, row: Index, column: Index, shape: Shape, flipped: bool) -> ckw.Tile:
            return self.read(batch, column, row, (shape[1], shape[0]), not flipped)

        turned = self.moved(lambda batch, row, column: (batch, column, row))
        return replace(turned, read=read, rows=self.columns, columns=self.rows, steps=self.steps[::-1])

    def moved(self, origin: Callable[[Index, Index, Index], tuple[Index, Index, Index]], **sizes: int) -> Factors:
        """Matrices with these other `sizes`, which have each element from the `origin` of its place."""
        locate = self.locate

        def read(batch: Index, row: Index, column: Index, shape: Shape, flipped: bool) -> ckw.Tile:
            return self.read(*origin(batch, row, column), shape, flipped)

        changes: dict[str, Any] = {**sizes, "locate": locate and (lambda *at: locate(*origin(*at)))}
        return replace(self, read=read, **changes)

    @property
    def column_major(self) -> bool:
        return self.steps[0] < self.steps[1]

    def load(self, batch: Index, row: Index, column: Index, shape: Shape) -> ckw.Tile:
        """A tile, read along whichever axis is nearer in memory."""
        tile = self.read(batch, row, column, shape, self.column_major)
        return tile.T if self.column_major else tile

    def prefetch(self, w: ckw.KernelWriter, batch: Index, row: Index, column: Index, length: int) -> None:
        """Asks for so many elements from there on, along the axis that is contiguous, if one is."""
        if self.locate is None or min(self.steps) != 1:
            return
        for step in range(0, length, w.target.line_bytes // self.dtype.itemsize):
            tensor, at, _ = self.locate(batch, *((row + step, column) if self.column_major else (row, column + step)))
            tensor.prefetch(at)


def multiply_add(acc: ckw.Tile, left: ckw.Tile, right: ckw.Tile) -> ckw.Tile:
    return accumulate(acc, left * right)


def copy_rows(w: ckw.KernelWriter, source: Factors, dtype: np.dtype[Any], name: str, multiple: int = 1) -> ckw.Tensor:
    """A stage that copies matrices into contiguous rows, which zeros pad to a `multiple` of elements."""
    copy = w.scratch(dtype, (source.count, source.rows, ckw.round_up(source.columns, multiple)), name=name)
    width = max(w.target.vector_width(dtype), multiple)
    height = min(width, 8) if source.column_major else 1
    with w.stage(f"pack_{name}"):
        if w.target.path == "cpu":  # Two tiles' rows use up a cache line of a column.
            batch, i = w.grid(source.count, ckw.cdiv(source.rows, 2 * height))
            with w.loop(0, source.columns, width) as j, w.loop(2 * i * height, (2 * i + 2) * height, height) as row:
                copy.store(source.load(batch, row, j, (height, width)), (batch, row, j))
        else:
            batch, i, j = w.grid(source.count, ckw.cdiv(source.rows, height), ckw.cdiv(source.columns, width))
            copy.store(source.load(batch, i * height, j * width, (height, width)), (batch, i * height, j * width))
    return copy


def _same(batch: Index) -> Index:
    return batch


@dataclass(frozen=True)
class Detour:
    """Another step, for the tiles of the result that `is_needed(batch, row, column, shape)` picks."""

    is_needed: Callable[[Index, Index, Index, Shape], ckw.Tile]
    step: Step


@dataclass(frozen=True)
class Product:
    """`count` products, summed in `dtype`. `store(batch, row, column, tile)` drops what lies outside the result.

    `left_batch` and `right_batch` say which matrix of each stack a product takes, and `step` adds a term to a sum.
    It gets the operands in `dtype`, unless they are `words`. Only `registers.multiply` takes those, or a `detour`.
    """

    left: Factors
    right: Factors
    count: int
    dtype: np.dtype[Any]
    store: Callable[[Index, Index, Index, ckw.Tile], None]
    left_batch: Callable[[Index], Index] = _same
    right_batch: Callable[[Index], Index] = _same
    step: Step = multiply_add
    words: bool = False
    detour: Detour | None = None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The rows, depth and columns."""
        return self.left.rows, self.right.rows, self.right.columns

    @property
    def examples(self) -> tuple[int, int, int, int]:
        """The count, rows, depth and columns that heuristics go by."""
        return example(self.count), example(self.left.rows), example(self.right.rows), example(self.right.columns)

    @property
    def T(self) -> Product:
        """The same result, as the transpose of the product of the transposes."""

        def store(batch: Index, row: Index, column: Index, tile: ckw.Tile) -> None:
            self.store(batch, column, row, tile.T)

        batches = self.right_batch, self.left_batch
        return Product(self.right.T, self.left.T, self.count, self.dtype, store, *batches, self.step)


def in_parts(w: ckw.KernelWriter, product: Product, parts: int, multiply: Callable[[Product], None]) -> None:
    """Split-K: cuts the depth into parts that `multiply` sums side by side, and adds those up in a last stage."""
    m, depth, n = product.sizes
    wanted = w.choice("SPLIT", max(parts, 1), 1, 2, 8, 32)
    length = ckw.round_up(ckw.cdiv(depth, wanted), _PART_MULTIPLE)
    if ckw.cdiv(example(depth), example(length)) <= 1:
        return multiply(product)
    parts = ckw.cdiv(depth, length) if is_static(depth) else wanted
    partial = w.scratch(product.dtype, (product.count * parts, m, n), name="partial")

    def cut(matrices: Factors, which: Callable[[Index], Index]) -> Factors:
        def origin(batch: Index, row: Index, column: Index) -> tuple[Index, Index, Index]:
            return which(batch // parts), batch % parts * length + row, column

        return matrices.moved(origin, count=product.count * parts, rows=length)

    def keep(batch: Index, row: Index, column: Index, tile: ckw.Tile) -> None:
        partial.store(tile, (batch, row, column))

    left, right = cut(product.left.T, product.left_batch).T, cut(product.right, product.right_batch)
    multiply(Product(left, right, product.count * parts, product.dtype, keep, step=product.step))
    width = capped(n, w.target.vector_width(product.dtype))
    with w.stage("add_parts"):
        batch, row, j = w.grid(product.count, m, ckw.cdiv(n, width))
        total = w.var(ckw.zeros((1, width), product.dtype))
        with w.loop(parts) as part:
            total += partial.load((batch * parts + part, row, j * width), (1, width))
        product.store(batch, row, j * width, total)
