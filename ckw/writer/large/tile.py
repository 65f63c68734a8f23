"""The tile that is one formula. Whatever does not know of formulas asks it for rows, as of any other tile."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ckw.ir import build, formulas
from ckw.ir.arguments import element_type
from ckw.ir.formulas import ByRow, Joined, Product, ProductBy, Reduction, Scan, extent, filled, held, moved
from ckw.ir.node import DEVICE, TRACED, ZERO, Node, index, iota
from ckw.ir.ops import Function, Op
from ckw.ir.types import I64, INDEX, Type
from ckw.writer.tile import Shape, Tile, check_shape

# A product of small tiles with more steps on vectors than this is a loop all the same.
MOST_STEPS = 512


class LargeTile(Tile):
    __slots__ = ()

    def __init__(self, formula: Node, shape: Shape, wide: Tile | None = None) -> None:
        super().__init__([formula], shape, wide=wide)

    @property
    def formula(self) -> Node:
        return super().rows[0]

    @property
    def rows(self) -> tuple[Node, ...]:
        return _rows(self.formula, self.shape)

    def row(self, number: int) -> Node:
        return formulas.row_of(self.formula, number, self.width)

    def suggest_name(self, name: str) -> None:
        (formula,) = self._rows
        if formula.flags & TRACED:  # Other kernels share the rest.
            super().suggest_name(name)
        self.named = True

    def with_wide(self, wide: Tile | None) -> Tile:
        return LargeTile(self.formula, self.shape, wide)

    def pick(self, positions: NDArray[np.intp]) -> Tile:
        shape, formula = check_shape(positions.shape), self.formula
        at = None if formulas.is_tiny(shape) else places(positions, self.width)
        if at is not None:
            formula = held(formula, self.shape) if _repeats_work(positions, self.size) else formula
            return LargeTile(moved(formula, *at), shape, self._if_wide(lambda wide: wide.pick(positions)))
        if (reordered := _rows_or_columns(LargeTile(formula, self.shape), positions)) is not None:
            return reordered.with_wide(self._if_wide(lambda wide: wide.pick(positions)))
        rows = [moved(formula, *each) for each in places_by_row(positions, self.width)]
        return Tile(rows, shape, wide=self._if_wide(lambda wide: wide.pick(positions)))

    @property
    def T(self) -> Tile:
        return self.pick(self.positions().T)

    def _part(self, number: int) -> Tile:
        part: Tile = by_element(lambda one: one._part(number), self.shape, self)
        return part

    def astype(self, dtype: DTypeLike, saturate: bool = False, rounding: str | None = None) -> Tile:
        converted: Tile = by_element(lambda one: one.astype(dtype, saturate, rounding), self.shape, self)
        return converted

    def view(self, dtype: DTypeLike) -> Tile:
        if element_type(dtype).size != self.type.size:
            return by_row(lambda rows: Tile.view(rows, dtype), self)
        viewed: Tile = by_element(lambda one: one.view(dtype), self.shape, self)
        return viewed

    def _reduced(self, kind: str, axes: Shape, type: Type, shape: Shape) -> Tile:
        (term,) = one_element(self).rows_towards(type)
        if not term.flags & DEVICE:  # Python may need the result.
            return super()._reduced(kind, axes, type, shape)
        term = build.cast(build.cast(term, type), type.computed)
        own = tuple(axis + 2 - self.ndim for axis in axes)
        total = reduced(kind, term, extent(self.shape), own)
        if extent(shape)[1] == 1 and extent(shape)[0] > 1 and self.width > 1:
            total = moved(total, ZERO, formulas.coordinates(shape)[0])
        elif extent(shape)[0] == 1 and self.width == 1 and 0 not in own:
            total = moved(total, formulas.coordinates(shape)[1], ZERO)
        return from_formula(build.cast(total, type), shape)


def _rows(formula: Node, shape: Shape) -> tuple[Node, ...]:
    height, width = extent(shape)
    return tuple(formulas.row_of(formula, number, width) for number in range(height))


def _repeats_work(positions: NDArray[np.intp], size: int) -> bool:
    """Whether a view has so much of a tile that the tile is better computed once, for this and all other uses."""
    return 4 * positions.size > size


def _rows_or_columns(tile: LargeTile, positions: NDArray[np.intp]) -> Tile | None:
    """A pick of whole rows, or of whole columns, in any order."""
    if positions.ndim < 2 or formulas.is_tiny(positions.shape) or not is_on_device(tile):
        return None
    rows, columns = np.divmod(positions, tile.width)
    if (rows != rows[:, :1]).any() or (columns != columns[0]).any():
        return None
    row = formulas.from_rows([index(each) for each in rows[:, 0].tolist()], positions.shape)
    column = formulas.evenly_spaced(columns[0])
    formula = held(tile.formula, tile.shape)
    if column is not None:
        return LargeTile(moved(formula, row, column), positions.shape)
    chosen = LargeTile(moved(formula, row, formulas.coordinates(tile.shape)[1]), (len(rows), tile.width))
    return by_row(lambda each: Tile.pick(each, each.positions()[..., columns[0]]), chosen)


def by_row(function: Callable[[Tile], Tile], tile: Tile) -> Tile:
    """A function that treats each row of a tile alike and by itself. For a large tile, it is traced for one row."""
    if tile.ndim < 2 or tile.shape[0] == 1 or not is_on_device(tile):
        return function(tile)
    row = moved(held(formula_of(tile), tile.shape), formulas.coordinates(tile.shape)[0], iota(tile.width))
    with formulas.written_out():
        result = function(Tile([row], (1, tile.width)))
    shape = (tile.shape[0], result.width)
    return from_formula(filled(ByRow(extent(shape)), result.row(0)), check_shape(shape))


def scanned(kind: str, tile: Tile, axis: int) -> Tile:
    """The running "sum" or "prod" of a large tile. Indices wrap, as int64s."""
    axis += 2 - tile.ndim
    if extent(tile.shape)[axis] == 1:
        return tile
    if tile.width == 1:
        return scanned(kind, tile.reshape(-1), 0).reshape(tile.shape)
    term = build.cast(formula_of(tile), I64 if tile.type is INDEX else tile.type)
    return from_formula(build.cast(filled(Scan(extent(tile.shape), kind, axis), term), tile.type), tile.shape)


def places(positions: NDArray[np.intp], width: int) -> tuple[Node, Node] | None:
    """The coordinates of these elements of a tile of that width, as formulas, if they are regular enough."""
    row, column = map(formulas.evenly_spaced, np.divmod(positions, width))
    if row is not None and column is not None:
        return row, column
    flat = formulas.evenly_spaced(positions)
    return None if flat is None else (build.floordiv(flat, index(width)), build.mod(flat, index(width)))


def places_by_row(positions: NDArray[np.intp], width: int) -> list[tuple[Node, Node]]:
    """The same as constants: a pair of vectors for each row of `positions`."""
    rows, columns = (each.tolist() for each in np.divmod(positions.reshape(extent(positions.shape)), width))
    return [(_constants(row), _constants(column)) for row, column in zip(rows, columns, strict=True)]


def _constants(values: list[int]) -> Node:
    return build.constants(INDEX, values)


def reduced(kind: str, term: Node, source: formulas.Extent, axes: tuple[int, ...]) -> Node:
    """The formula of a reduction. It is a row, unless there was nothing to reduce."""
    height, width = source
    axes = tuple(axis for axis in axes if source[axis] > 1)
    if not axes:
        return term
    if width == 1:
        term, source, axes = moved(term, formulas.coordinates((height,))[1], ZERO), (1, height), (1,)
    kept = 1 if len(axes) == 2 else source[1 - axes[0]]
    return filled(Reduction((1, kept), kind, source, axes), term)


def formula_of(tile: Tile) -> Node:
    return tile.formula if isinstance(tile, LargeTile) else formulas.from_rows(tile.rows, tile.shape)


def from_formula(formula: Node, shape: Shape, wide: Tile | None = None) -> Tile:
    if formulas.is_tiny(shape):
        return Tile(_rows(formula, shape), shape, wide=wide)
    return LargeTile(formula, shape, wide)


def needs_loops(tiles: Sequence[Tile]) -> bool:
    """Whether an elementwise function of these has a large result. Tiles that are written out stay so."""
    if any(isinstance(tile, LargeTile) for tile in tiles):
        return True
    shapes = {tile.shape for tile in tiles if tile.shape}
    if len(shapes) < 2:
        return False
    whole = tuple(map(max, *map(extent, shapes)))
    return formulas.is_large(whole) and whole not in map(extent, shapes)


def one_element(tile: Tile) -> Tile:
    if not tile.shape:
        return tile
    return Tile([formula_of(tile)], (1,), wide=None if tile.wide is None else one_element(tile.wide))


def by_element(function: Callable[..., Any], whole: Shape, *tiles: Tile) -> Any:
    """An elementwise function of tiles, traced for one element. It gives a tile, or a tuple of them."""

    def spread(one: Tile) -> Tile:
        wide, (formula,) = None if one.wide is None else spread(one.wide), one.rows
        if not formula.flags & TRACED and any(each.op is Op.CALL for each in formulas.open_nodes(formula)):
            return Tile(_rows(formula, whole), whole, wide=wide)  # The host computes it, once.
        return from_formula(formula, whole, wide)

    result = function(*map(one_element, tiles))
    return tuple(map(spread, result)) if isinstance(result, tuple) else spread(result)


def multiplied(left: Tile, right: Tile, acc: Tile | None = None, step: Function | None = None) -> Tile | None:
    """`acc + left @ right` for a matrix on the right, all in one type. None if it is better written out."""
    shape, depth = left.shape[:-1] + right.shape[1:], left.width
    steps = depth * formulas.vectors(shape)
    is_long = steps > MOST_STEPS and all(map(formulas.has_room, (left.shape, right.shape, shape)))
    if not is_long and not any(isinstance(each, LargeTile) for each in (left, right, acc)):
        return None
    if right.width == 1:
        term = by_element(operator.mul, left.shape, left, right.reshape(-1))
        total: Tile = term.reduce("sum", -1, left.dtype, True)
        return total if acc is None else acc + total
    operands = [formula_of(each) for each in (left, right, acc) if each is not None]
    if not any(each.flags & DEVICE for each in operands):
        return None
    small = (each for each in (left, right, acc) if each is not None and not isinstance(each, LargeTile))
    formulas.sizing().copied.update(side for each in small if not formulas.is_tiny(each.shape) for side in each.shape)
    recipe = Product(extent(shape), depth) if step is None else ProductBy(extent(shape), depth, step)
    return from_formula(filled(recipe, *operands), shape)


def is_on_device(tile: Tile) -> bool:
    """Whether it is large, and Python cannot need its value."""
    return isinstance(tile, LargeTile) and bool(tile.formula.flags & DEVICE)


def joined(tiles: Sequence[Tile], axis: int, shape: Shape) -> Tile:
    """Tiles of one type and rank, one after another along an axis of their extents."""
    recipe = Joined(extent(shape), axis, tuple(extent(tile.shape) for tile in tiles))
    return from_formula(filled(recipe, *map(formula_of, tiles)), shape)
