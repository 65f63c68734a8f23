"""Turns what an author passes into tiles, and tiles into the nodes that an operation needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckw.errors import TraceError
from ckw.ir import build, formulas
from ckw.ir.arguments import element_type
from ckw.ir.node import DEVICE, Node, const
from ckw.ir.ops import CHECKED
from ckw.ir.types import BOOL, C64, C128, F32, F64, I32, I64, INDEX, Type
from ckw.writer import widths
from ckw.writer.large.tile import LargeTile, by_element, needs_loops, one_element
from ckw.writer.tile import FUNCTIONS, Shape, Tile, TileLike, check_shape

PYTHON_TYPES: dict[Any, Type] = {bool: BOOL, int: INDEX, float: F64, complex: C128}


def as_tile(value: TileLike) -> Tile:
    if isinstance(value, Tile):
        return value if value.__class__ is Tile else value.copy()
    if hasattr(value, "as_node"):  # A symbolic size, or another stand-in for a Python number.
        return Tile([value.as_node()], (), weak=True)
    if isinstance(value, list | tuple) and _holds_tiles(value):
        joined: Tile = FUNCTIONS[np.stack](value)
        return joined
    if isinstance(value, int | float | complex) and not isinstance(value, np.generic):
        type = next(type for kind, type in PYTHON_TYPES.items() if isinstance(value, kind))
        return Tile([const(type, value)], (), weak=True)
    if not isinstance(value, np.ndarray | np.generic | list | tuple | range):
        remedy = "load from it first" if hasattr(value, "load") else "use a tile, a number or a small array"
        raise TraceError(f"{value!r} is not a value; {remedy}")
    try:
        array = np.asarray(value)
    except ValueError:
        raise TraceError("the rows of a constant tile differ in length; make them equal") from None
    shape, type = check_shape(array.shape), element_type(array.dtype)
    if formulas.is_large(shape) and type in (I32, I64) and (ramp := formulas.evenly_spaced(array)) is not None:
        return LargeTile(build.cast(ramp, type if isinstance(value, np.ndarray) else INDEX), shape)
    lines = array.reshape(-1, shape[-1] if shape else 1).tolist()
    # Python's numbers bring no float64, and its ints are indices.
    own = type if isinstance(value, np.ndarray | np.generic) else {F64: F32, C128: C64, I64: INDEX}.get(type, type)
    wide = Tile([build.constants(type, line) for line in lines], shape) if own.size < type.size else None
    return Tile([build.constants(own, line) for line in lines], shape, wide=wide)


def _holds_tiles(values: Sequence[Any]) -> bool:
    return any(isinstance(each, Tile) or (isinstance(each, list | tuple) and _holds_tiles(each)) for each in values)


def broadcast_shapes(*shapes: Shape) -> Shape:
    distinct = {shape for shape in shapes if shape}
    if len(distinct) < 2:
        return distinct.pop() if distinct else ()
    try:
        return check_shape(np.broadcast_shapes(*distinct))
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise TraceError(f"shapes {listed} do not broadcast; slice, reshape or transpose one of them") from None


def in_loops(function: Callable[..., Any], *tiles: Tile) -> Any:
    """An elementwise function. If its result is large, it is traced for one element."""
    if not needs_loops(tiles):
        return function(*tiles)
    return by_element(function, broadcast_shapes(*(tile.shape for tile in tiles)), *tiles)


def _check_fit(tile: Tile, shape: Shape) -> None:
    if (
        tile.shape
        and tile.shape != shape
        and broadcast_shapes(tile.shape, shape)[-2:] not in (shape, (1, *shape), (1, 1, *shape))
    ):
        raise TraceError(f"a tile of shape {tile.shape} does not fit shape {shape}; reduce, slice or reshape it")


def formula_as(tile: Tile, type: Type, shape: Shape) -> Node:
    """Like `rows_as`, for a large tile."""
    _check_fit(tile, shape)
    return rows_as(one_element(tile), type, (1,))[0]


def converted(tile: Tile, type: Type) -> Tile:
    """Cast as by assignment, to a type that is neither weak nor a guess."""
    if isinstance(tile, LargeTile):
        return LargeTile(formula_as(tile, type, tile.shape), tile.shape)
    return Tile(rows_as(tile, type, tile.shape), tile.shape)


def rows_as(tile: Tile, type: Type, shape: Shape) -> tuple[Node, ...]:
    """The rows of a tile broadcast to `shape`, cast as by assignment: a Python int has to fit."""
    _check_fit(tile, shape)
    rows = tile.rows_towards(type)
    if rows[0].type is not type:
        if tile.type.kind == "c" and type.kind not in "cb":
            raise TraceError(
                f"{type.dtype} would lose the imaginary part of this {tile.dtype}; take its .real or abs()"
            )
        checked = (
            tile.weak and tile.type is INDEX and type.is_integer and not type.lo <= rows[0].lo <= rows[0].hi <= type.hi
        )
        try:
            rows = tuple(build.cast(row, type, CHECKED if checked else None) for row in rows)
        except OverflowError as error:
            raise TraceError(f"{error}; convert the other operand to a wider dtype with .astype()") from None
    return rows * shape[0] if len(shape) == 2 and len(rows) == 1 else rows


def guess(tile: Tile, like: Type | None = None) -> Tile:
    """The tile as float32, and as float64 in case it meets that. If it is `like` a complex type, as pairs of those."""
    narrow, wide = (converted(tile, (like or tile.type).with_part(part)) for part in (F32, F64))
    return narrow.with_wide(wide)


def in_both_widths(function: Callable[..., Any], tiles: Sequence[Tile]) -> Any:
    """`function(*tiles)`, a tile or a tuple of them. Of guessed float32, that is a guess too."""
    if all(tile.wide is None for tile in tiles):
        return function(*tiles)
    result = function(*(tile.with_wide(None) for tile in tiles))
    parts = result if isinstance(result, tuple) else (result,)
    if not widths.in_float64.get() and any(part.type.part is not F32 for part in parts):
        return result
    wide = function(*(tile if tile.wide is None else tile.wide for tile in tiles))
    pairs = zip(parts, wide if isinstance(wide, tuple) else (wide,), strict=True)
    both = tuple(part.with_wide(each) if part.type.part is F32 else each for part, each in pairs)
    return both if isinstance(result, tuple) else both[0]


def elementwise(function: Callable[..., Node], *tiles: Tile) -> Tile:
    """Applies a function of nodes to each row."""
    shape = broadcast_shapes(*(tile.shape for tile in tiles))
    if needs_loops(tiles):
        large: Tile = by_element(functools.partial(elementwise, function), shape, *tiles)
        return large
    return Tile(list(map(function, *(rows_as(tile, tile.type, shape) for tile in tiles))), shape)


def as_index(value: TileLike, role: str) -> Tile:
    tile = as_tile(value)
    if not tile.type.is_integer:
        raise TraceError(f"{role} must be an integer, not {tile.dtype}; use // to divide, or convert with .astype()")
    return tile if tile.type is INDEX else elementwise(lambda row: build.cast(row, INDEX), tile)


def scalar_node(tile: Tile, role: str) -> Node:
    if tile.size != 1:
        raise TraceError(
            f"{role} must be one value, not a tile of shape {tile.shape}; reduce it, as with .any() or .max()"
        )
    return tile.row(0)


def host_index(value: TileLike, role: str) -> Node:
    """An integer that the host can compute before the launch."""
    node = scalar_node(as_index(value, role), role)
    if node.flags & DEVICE:
        raise TraceError(f"{role} must be known before the launch; build it from dimensions, scalars and constants")
    return node
