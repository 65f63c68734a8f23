"""NumPy's functions that run along an axis of a tile: scans, means, positions of extremes, and rolls."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ckw.cl.split import chunks
from ckw.errors import TraceError
from ckw.ir import formulas
from ckw.ir.arguments import element_type
from ckw.ir.types import INDEX
from ckw.writer import promotion
from ckw.writer.arithmetic import where
from ckw.writer.arrays import concatenate, full, lacks_dtype, stack
from ckw.writer.large.tile import LargeTile, formula_of, is_on_device
from ckw.writer.large.tile import scanned as large_scan
from ckw.writer.operands import as_index, as_tile, guess, in_both_widths
from ckw.writer.tile import FUNCTIONS, Shape, Tile, TileLike
from ckw.writer.ufunc import cast

Combine = Callable[[Tile, Tile], Tile]


def one_axis(tile: Tile, axis: int | None) -> tuple[Tile, int]:
    """The tile, flattened if the axis is None, and the axis counted from 0."""
    if axis is None:
        return tile.reshape(-1), 0
    try:
        return tile, np.lib.array_utils.normalize_axis_index(axis, tile.ndim)
    except (ValueError, TypeError):
        raise TraceError(
            f"axis={axis} does not fit a tile of shape {tile.shape}; give one of its axes, or None"
        ) from None


def places_along(tile: Tile, axis: int) -> Any:
    """Each element's position on an axis. For a large tile that is a tile too, so that what uses it is a loop."""
    if is_on_device(tile):
        return LargeTile(formulas.coordinates(tile.shape)[axis - tile.ndim], tile.shape)
    return np.arange(tile.shape[axis]).reshape(-1, *[1] * (tile.ndim - 1 - axis))


def take_along(tile: Tile, places: Any, axis: int) -> Tile:
    """The elements at these positions, which follow from `places_along`."""
    if not isinstance(places, LargeTile):
        return tile.pick(np.take(tile.positions(), places.ravel(), axis))
    at = list(formulas.coordinates(tile.shape))
    at[axis - tile.ndim] = places.formula
    wide = None if tile.wide is None else take_along(tile.wide, places, axis)
    return LargeTile(formulas.moved(formula_of(kept(tile)), *at), tile.shape, wide)


def kept(tile: Tile) -> Tile:
    """A large tile as an array, so that a step which uses it twice does not repeat the steps before."""
    if not isinstance(tile, LargeTile):
        return tile
    return LargeTile(
        formulas.held(tile.formula, tile.shape), tile.shape, None if tile.wide is None else kept(tile.wide)
    )


def _scan_by_doubling(tile: Tile, axis: int, combine: Combine) -> Tile:
    place = places_along(tile, axis)
    for distance in (2**power for power in range((tile.shape[axis] - 1).bit_length())):
        tile = where(place >= distance, combine(take_along(tile, np.maximum(place - distance, 0), axis), tile), tile)
    return tile


def scan_lanes(tile: Tile, combine: Combine) -> Tile:
    """Each vector is scanned, and then takes in the last lane of the one before."""
    pieces: list[Tile] = []
    for run in chunks(tile.width):
        piece = _scan_by_doubling(tile[..., run.start : run.stop], tile.ndim - 1, combine)
        pieces.append(combine(pieces[-1][..., -1:], piece) if pieces else piece)
    return concatenate(pieces, -1)


def _scan(combine: Combine, values: TileLike, axis: int | None, dtype: DTypeLike | None) -> Tile:
    given = as_tile(values)
    tile, axis = one_axis(given if given.shape else full(1, given), axis)
    type = promotion.accumulator("sum", tile.type) if dtype is None else element_type(dtype)
    tile = cast(cast(tile, type) if dtype is None else tile.astype(dtype), type.computed)
    if is_on_device(tile):
        kind = "sum" if combine is operator.add else "prod"
        return cast(in_both_widths(lambda each: large_scan(kind, each, axis), [tile]), type)
    scanned = scan_lanes(tile, combine) if axis == tile.ndim - 1 else stack(itertools.accumulate(tile, combine))
    return cast(scanned, type)


def cumsum(tile: TileLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Tile:
    return _scan(operator.add, tile, axis, dtype)


def cumprod(tile: TileLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Tile:
    return _scan(operator.mul, tile, axis, dtype)


def mean(
    values: TileLike, axis: int | Shape | None = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Tile:
    tile = as_tile(values)
    if dtype is not None:
        tile = tile.astype(dtype)
    elif tile.type.kind in "biu" or lacks_dtype(tile):
        tile = guess(tile)
    total = cast(tile, tile.type.computed).sum(axis, tile.dtype if tile.type.kind in "biu" else None, keepdims)
    return cast(total / (tile.size // total.size), tile.type)


def _position(kind: str, values: TileLike, axis: int | None = None, *, keepdims: bool = False) -> Tile:
    """The first place that has the extreme. A NaN counts as one."""
    tile = as_tile(values)
    if axis is None:
        places, count = (
            sum(places_along(tile, at) * tile.width ** (tile.ndim - 1 - at) for at in range(tile.ndim)),
            tile.size,
        )
    else:
        axis = one_axis(tile, axis)[1]
        places, count = places_along(tile, axis), tile.shape[axis]
    is_extreme = (tile == tile.reduce(kind, axis, None, keepdims=True)) | (tile != tile)
    first = where(is_extreme, as_tile(places).astype(np.int32), count - 1).min(axis, keepdims=keepdims)
    return cast(first, INDEX)


def roll(tile: TileLike, shift: TileLike, axis: int | Shape | None = None) -> Tile:
    """`numpy.roll`. A shift may be traced.

    >>> np.asarray(roll([1, 2, 3], 1)).tolist()
    [3, 1, 2]
    """
    result = as_tile(tile)
    if axis is None:
        return roll(result.reshape(-1), shift, 0).reshape(result.shape)
    shifts: list[Any]
    shifts, axes = (list(each) if isinstance(each, tuple | list | np.ndarray) else [each] for each in (shift, axis))
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise TraceError(f"{len(shifts)} shifts do not fit {len(axes)} axes; give one shift, or one for each axis")
    count = max(len(shifts), len(axes))
    for amount, each in zip(shifts * (count // len(shifts)), axes * (count // len(axes)), strict=True):
        result = _roll(result, as_index(amount, "a shift"), one_axis(result, each)[1])
    return result


def _roll(tile: Tile, shift: Tile, axis: int) -> Tile:
    """In registers, a traced shift goes by each of its bits in turn."""
    if shift.size > 1:
        raise TraceError(f"a shift must be one value, not a tile of shape {shift.shape}; give a tuple for several axes")
    size = tile.shape[axis]
    rest = shift.reshape(()) % size
    if not rest.row(0).flags:
        return _rolled(tile, int(rest), axis)
    if is_on_device(tile):
        return take_along(tile, (places_along(tile, axis) - rest) % size, axis)
    for bit in range((size - 1).bit_length()):
        tile = where(rest & 2**bit, _rolled(tile, 2**bit, axis), tile)
    return tile


def _rolled(tile: Tile, shift: int, axis: int) -> Tile:
    if is_on_device(tile) and shift:
        return concatenate([tile.pick(each) for each in np.split(tile.positions(), [-shift], axis)[::-1]], axis)
    return tile.pick(np.roll(tile.positions(), shift, axis))


FUNCTIONS.update({np.cumsum: cumsum, np.cumprod: cumprod, np.mean: mean, np.roll: roll})
FUNCTIONS.update({np.argmax: functools.partial(_position, "max"), np.argmin: functools.partial(_position, "min")})
