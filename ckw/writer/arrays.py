"""Functions that make, join and multiply tiles."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ckw.errors import TraceError
from ckw.ir import build, formulas
from ckw.ir.arguments import element_type
from ckw.ir.node import Node, index
from ckw.ir.ops import Function
from ckw.ir.types import BF16, F32, F64, I32, INDEX, Type
from ckw.writer import promotion, rows
from ckw.writer.large.tile import LargeTile, from_formula, is_on_device, joined, multiplied
from ckw.writer.operands import as_tile, formula_as, guess, in_both_widths, rows_as
from ckw.writer.packed import as_quads
from ckw.writer.tile import FUNCTIONS, UFUNCS, Shape, Tile, TileLike, check_shape
from ckw.writer.ufunc import cast, settle


def own_type(tile: Tile) -> Type:
    """The type that a value takes when nothing else decides: float32 for a Python float."""
    return tile.type.with_part(F32) if tile.weak and tile.type.part is F64 else tile.type


def lacks_dtype(tile: Tile) -> bool:
    """Whether it is a float for which float32 is only a guess."""
    return tile.wide is not None or own_type(tile) is not tile.type


def full(shape: Shape | int, value: TileLike, dtype: DTypeLike | None = None) -> Tile:
    """A tile of `value`, broadcast to `shape`. A Python float gives float32."""
    tile, shape = as_tile(value), check_shape(shape)
    type = own_type(tile) if dtype is None else element_type(dtype)
    wide = full(shape, tile, type.with_part(F64).dtype) if dtype is None and lacks_dtype(tile) else None
    return _spread(tile, type, shape, wide)


def _spread(tile: Tile, type: Type, shape: Shape, wide: Tile | None = None) -> Tile:
    if isinstance(tile, LargeTile) or (formulas.is_large(shape) and tile.shape != shape):
        return from_formula(formula_as(tile, type, shape), shape, wide)
    return Tile(rows_as(tile, type, shape), shape, wide=wide)


def zeros(shape: Shape | int, dtype: DTypeLike | None = None) -> Tile:
    """A tile of zeros, by default of float32."""
    return full(shape, 0.0, dtype)


def ones(shape: Shape | int, dtype: DTypeLike | None = None) -> Tile:
    """A tile of ones, by default of float32."""
    return full(shape, 1.0, dtype)


def full_like(tile: TileLike, value: TileLike, dtype: DTypeLike | None = None) -> Tile:
    """A tile of `value` with the shape and dtype of another."""
    model = as_tile(tile)
    if dtype is None and lacks_dtype(model):
        return full(model.shape, guess(as_tile(value), model.type))
    return full(model.shape, value, model.dtype if dtype is None else dtype)


def zeros_like(tile: TileLike, dtype: DTypeLike | None = None) -> Tile:
    """Zeros with the shape and dtype of a tile."""
    return full_like(tile, 0, dtype)


def ones_like(tile: TileLike, dtype: DTypeLike | None = None) -> Tile:
    """Ones with the shape and dtype of a tile."""
    return full_like(tile, 1, dtype)


def broadcast_to(tile: TileLike, shape: Shape | int) -> Tile:
    """`numpy.broadcast_to`."""
    return full(shape, tile)


def array(values: TileLike, dtype: DTypeLike | None = None) -> Tile:
    """A tile from nested lists of numbers or tiles, or from a small NumPy array."""
    if isinstance(values, list | tuple):
        return stack([array(value, dtype) if dtype or isinstance(value, list | tuple) else value for value in values])
    return full(as_tile(values).shape, values, dtype)


def arange(start: int, stop: int | None = None, step: int = 1, dtype: DTypeLike | None = None) -> Tile:
    """The indices of a Python `range`. For a traced start, write `start + ckw.arange(n)`."""
    try:
        values = range(start) if stop is None else range(start, stop, step)
    except (TypeError, ValueError) as error:
        raise TraceError(
            f"arange takes Python ints and a step that is not 0 ({error}); scale its result for floats"
        ) from None
    shape = check_shape(len(values))
    if formulas.is_large(shape):
        scaled = build.mul(formulas.coordinates(shape)[1], index(values.step))
        tile = from_formula(build.add(scaled, index(values.start)), shape)
    else:
        tile = Tile([build.constants(INDEX, values)], shape)
    return tile if dtype is None else tile.astype(dtype)


def _common_type(ufunc: np.ufunc, tiles: list[Tile]) -> Type:
    def meet(a: promotion.Kind, b: promotion.Kind) -> promotion.Kind:
        return promotion.resolve(ufunc, (a, b))[0], a[1] and b[1]

    type, weak = functools.reduce(meet, [(tile.type, tile.weak) for tile in tiles])
    return type.with_part(F32) if weak and type.part is F64 else type


def _all_as(type: Type, tiles: list[Tile]) -> list[Tile]:
    floats = [tile for tile in tiles if tile.type.is_inexact]
    guessed = all(map(lacks_dtype, floats))
    return [settle(tile, type, guessed) for tile in tiles]


def _join(join: Callable[..., Any], values: Iterable[TileLike], axis: int) -> Tile:
    tiles = [as_tile(value) for value in values]
    starts = list(itertools.accumulate((tile.size for tile in tiles), initial=0))
    try:
        positions = join([tile.positions() + start for tile, start in zip(tiles, starts, strict=False)], axis)
    except ValueError as error:
        shapes = ", ".join(str(tile.shape) for tile in tiles)
        raise TraceError(
            f"cannot {join.__name__} tiles of shapes [{shapes}] on axis {axis} ({error}); reshape them to agree"
        ) from None
    shape, type = check_shape(positions.shape), _common_type(np.maximum, tiles)

    def gather(*parts: Tile) -> Tile:
        if any(map(is_on_device, parts)):
            pieces = [part.pick(np.expand_dims(part.positions(), axis)) if join is np.stack else part for part in parts]
            flat = [piece.reshape(-1) for piece in pieces] if axis is None else pieces
            return joined(flat, 1 if len(shape) == 1 else axis % 2, shape)
        lines = positions.reshape(-1, shape[-1]).tolist()
        lanes = [(row, lane) for part in parts for row in part.rows for lane in range(part.width)]
        return Tile([build.gather([lanes[at] for at in line]) for line in lines], shape)

    whole: Tile = in_both_widths(gather, _all_as(type, tiles))
    return whole


def stack(tiles: Iterable[TileLike], axis: int = 0) -> Tile:
    """`numpy.stack`: scalars into a row, or rows into a matrix."""
    parts = [as_tile(tile) for tile in tiles]
    if axis in (1, -1) and len({part.shape for part in parts}) == 1 and parts[0].ndim == 1:
        return _join(np.stack, parts, 0).T  # Which shuffles whole vectors.
    return _join(np.stack, parts, axis)


def concatenate(tiles: Iterable[TileLike], axis: int = 0) -> Tile:
    """`numpy.concatenate`."""
    return _join(np.concatenate, tiles, axis)


def matmul(a: TileLike, b: TileLike, acc: TileLike = None) -> Tile:
    """`a @ b`, or `acc + a @ b` computed in `acc`'s dtype if it was given one. Use `.T` for a transposed operand."""
    left, right = as_tile(a), as_tile(b)
    if not left.shape or not right.shape or left.width != right.shape[0]:
        raise TraceError(
            f"cannot multiply tiles of shapes {left.shape} and {right.shape}; "
            "make them (h, k) and (k, w), using .T if need be"
        )
    tiles, type = [left, right], _common_type(np.multiply, [left, right])
    type = F32 if type is BF16 else type  # ml_dtypes has no matmul of its own.
    if acc is not None:
        tiles.append(own := as_tile(acc))
        adapts = own.weak or own.wide is not None or own.type is INDEX  # Nobody chose its dtype.
        type = promotion.resolve(np.add, ((type, False), (own.type, own.weak)))[0] if adapts else own.type
    if acc is not None and type is I32 and (words := as_quads(left, right)) is not None:
        return _multiply(*words[:2], cast(tiles[2], I32), words[2])
    return cast(in_both_widths(_multiply, _all_as(type.computed, tiles)), type)


def _multiply(left: Tile, right: Tile, acc: Tile | None = None, step: Function | None = None) -> Tile:
    shape = left.shape[:-1] + right.shape[1:]
    start = None if acc is None else _spread(acc, acc.type, shape)
    if right.ndim == 1:
        product = (left * right).reduce("sum", -1, left.dtype, False)
        return cast(product if start is None else start + product, left.type)
    if (large := multiplied(left, right, start, step)) is not None:
        return large
    result, factors = [], right.rows
    for number, row in enumerate(left.rows):
        total: Node | None = None if start is None else start.row(number)
        for lane, factor in enumerate(factors):
            total = rows.multiply_add(build.take(row, [lane]), factor, total, step)
        assert total is not None
        result.append(total)
    return Tile(result, shape)


def dot(a: TileLike, b: TileLike) -> Tile:
    """`numpy.dot`."""
    left, right = as_tile(a), as_tile(b)
    return left @ right if left.shape and right.shape else left * right


def transpose(tile: TileLike) -> Tile:
    """`tile.T`."""
    return as_tile(tile).T


UFUNCS[np.matmul] = matmul
for _function in (stack, concatenate, dot, transpose, broadcast_to, zeros_like, ones_like, full_like):
    FUNCTIONS[getattr(np, _function.__name__)] = _function
for _name in ("sum", "prod", "max", "min", "any", "all", "reshape", "copy"):
    FUNCTIONS[getattr(np, _name)] = getattr(Tile, _name)
