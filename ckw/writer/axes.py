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
from ckw.ir.arguments import element_type
from ckw.ir.types import INDEX
from ckw.writer import promotion
from ckw.writer.arithmetic import where
from ckw.writer.arrays import concatenate, full, lacks_dtype, stack
from ckw.writer.operands import as_index, as_tile, guess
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


def _scan_lanes(tile: Tile, combine: Combine) -> Tile:
    """Each vector is scanned by doubling steps, and then takes in the last lane of the one before."""
    pieces: list[Tile] = []
    for run in chunks(tile.width):
        piece, lane = tile[..., run.start : run.stop], np.arange(len(run))
        for power in range(len(run).bit_length() - 1):
            piece = where(lane >= 2**power, combine(piece[..., np.maximum(lane - 2**power, 0)], piece), piece)
        pieces.append(combine(pieces[-1][..., -1:], piece) if pieces else piece)
    return concatenate(pieces, -1)


def _scan(combine: Combine, values: TileLike, axis: int | None, dtype: DTypeLike | None) -> Tile:
    given = as_tile(values)
    tile, axis = one_axis(given if given.shape else full(1, given), axis)
    type = promotion.accumulator("sum", tile.type) if dtype is None else element_type(dtype)
    tile = cast(cast(tile, type) if dtype is None else tile.astype(dtype), type.computed)
    scanned = _scan_lanes(tile, combine) if axis == tile.ndim - 1 else stack(itertools.accumulate(tile, combine))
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
        places = tile.positions()
    else:
        axis = one_axis(tile, axis)[1]
        places = np.indices(tile.shape)[axis]
    is_extreme = (tile == tile.reduce(kind, axis, None, keepdims=True)) | (tile != tile)
    first = where(is_extreme, places.astype(np.int32), int(places.max())).min(axis, keepdims=keepdims)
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
    """By each bit of the shift in turn. Those of a constant leave one shuffle."""
    if shift.size > 1:
        raise TraceError(f"a shift must be one value, not a tile of shape {shift.shape}; give a tuple for several axes")
    size = tile.shape[axis]
    rest = shift.reshape(()) % size
    if not rest.row(0).flags:
        return tile.pick(np.roll(tile.positions(), int(rest), axis))
    for bit in range((size - 1).bit_length()):
        tile = where(rest & 2**bit, tile.pick(np.roll(tile.positions(), 2**bit, axis)), tile)
    return tile


FUNCTIONS.update({np.cumsum: cumsum, np.cumprod: cumprod, np.mean: mean, np.roll: roll})
FUNCTIONS.update({np.argmax: functools.partial(_position, "max"), np.argmin: functools.partial(_position, "min")})
