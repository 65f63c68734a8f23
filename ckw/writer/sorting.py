"""Sorts of tiles, by networks of comparisons that do not depend on the data. Results that go unused cost nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ckw.ir.types import I32, I64, INDEX, SIGNED, Type
from ckw.writer.arithmetic import maximum, minimum, where
from ckw.writer.arrays import full, stack
from ckw.writer.axes import kept, one_axis, places_along, take_along
from ckw.writer.complexes import complex
from ckw.writer.large.tile import by_row, is_on_device
from ckw.writer.operands import as_tile, in_both_widths
from ckw.writer.tile import FUNCTIONS, Tile, TileLike
from ckw.writer.ufunc import cast

_WIDEST_IN_REGISTERS = 64

# Integer keys, of which the first decides and the others break its ties.
Keys = Sequence[Tile]


def _row_pairs(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort, which needs few comparisons."""
    for size in (2**power for power in range((count - 1).bit_length())):
        for gap in (size >> power for power in range(size.bit_length())):
            for low in range(count - gap):
                if (low - gap % size) // gap % 2 == 0 and low // (2 * size) == (low + gap) // (2 * size):
                    yield low, low + gap


def _partners(lane: Any, count: int) -> Iterator[Any]:
    """The steps of a bitonic sort, in each of which a vector meets only one other. A lane may be its own partner."""
    for level in range((count - 1).bit_length()):
        for flip in (2 ** (level + 1) - 1, *(2**power for power in reversed(range(level)))):
            yield np.where(lane ^ flip < count, lane ^ flip, lane)


def _in_order(a: Keys, b: Keys) -> tuple[Keys, Keys]:
    lesser, greater = [minimum(a[0], b[0])], [maximum(a[0], b[0])]
    if len(a) > 1:
        first = a[-1] < b[-1]
        for one, other in zip(a[-2::-1], b[-2::-1], strict=True):
            first = (one < other) | ((one == other) & first)
        lesser += [where(first, *pair) for pair in zip(a[1:], b[1:], strict=True)]
        greater += [where(first, *pair) for pair in zip(b[1:], a[1:], strict=True)]
    return lesser, greater


def _network(keys: Keys, axis: int) -> Keys:
    if axis == keys[0].ndim - 1 or is_on_device(keys[0]):
        place = places_along(keys[0], axis)
        for partner in _partners(place, keys[0].shape[axis]):
            keys = [kept(key) for key in keys]
            lesser, greater = _in_order(keys, [take_along(key, partner, axis) for key in keys])
            keys = [where(place < partner, *pair) for pair in zip(lesser, greater, strict=True)]
        return keys
    rows: list[Keys] = list(zip(*keys, strict=True))
    for low, high in _row_pairs(len(rows)):
        rows[low], rows[high] = _in_order(rows[low], rows[high])
    return [stack(each) for each in zip(*rows, strict=True)]


def _flip(bits: Tile) -> Tile:
    """Turns the bits of floats into integers in the same order, and back."""
    return where(bits < 0, bits ^ bits.type.hi, bits)


def to_key(tile: Tile) -> Tile:
    """Integers in the order of the values, from which `from_key` gives those back. NaN comes last."""
    if tile.type is INDEX:
        return cast(tile, I32 if all(I32.lo <= row.lo and row.hi <= I32.hi for row in tile.rows) else I64)
    if tile.type.kind != "f":
        return tile
    bits = tile.view(SIGNED[tile.type.size].dtype)
    return where(tile != tile, bits.type.hi, _flip(bits))


def ordinal(tile: Tile) -> Tile:
    """Keys that tie where the values do, as -0.0 does with 0.0."""
    return where(tile == 0, 0, to_key(tile)) if tile.type.kind == "f" else to_key(tile)


def _ranks(tile: Tile) -> list[Tile]:
    if tile.type.kind == "c":
        real, imag = tile.real, tile.imag
        return [where(real != real, np.int32(2), 0) + (imag != imag), *_ranks(real), *_ranks(imag)]
    return [ordinal(tile)]


def from_key(key: Tile, type: Type) -> Tile:
    return _flip(key).view(type.dtype) if type.kind == "f" else cast(key, type)


def _sort(tile: Tile, axis: int) -> Tile:
    if tile.type.kind == "c":
        keys = _network([*_ranks(tile), to_key(tile.real), to_key(tile.imag)], axis)
        return complex(*(from_key(key, tile.type.part) for key in keys[-2:]))
    return from_key(_network([to_key(tile)], axis)[0], tile.type)


def _argsort(tile: Tile, axis: int) -> Tile:
    places = full(tile.shape, places_along(tile, axis), np.int32)
    return cast(_network([*_ranks(tile), places], axis)[-1], INDEX)


def _along(function: Callable[..., Tile], values: TileLike, axis: int | None) -> Tile:
    tile, number = one_axis(as_tile(values), axis)
    along = functools.partial(function, axis=number)
    fits_registers = number == 1 and tile.width <= _WIDEST_IN_REGISTERS
    result: Tile = in_both_widths(functools.partial(by_row, along) if fits_registers else along, [tile])
    return result


def sort(tile: TileLike, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tile:
    """`numpy.sort`. Down the rows of a tile it needs no shuffles, and is quickest.

    >>> np.asarray(sort([2.0, np.nan, -1.0])).tolist()
    [-1.0, 2.0, nan]
    """
    return _along(_sort, tile, axis)


def argsort(tile: TileLike, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tile:
    """`numpy.argsort`. It is always stable.

    >>> np.asarray(argsort([5, 3, 5, 3])).tolist()
    [1, 3, 0, 2]
    """
    return _along(_argsort, tile, axis)


FUNCTIONS.update({np.sort: sort, np.argsort: argsort})
