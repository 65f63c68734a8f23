"""The objects of NumPy's that are indexed to make an array: `mgrid`, `ogrid`, `r_` and `c_`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ckw.fusion.mistakes import unsupported
from ckw.fusion.numpy import makers
from ckw.fusion.numpy.elementwise import common_dtype
from ckw.fusion.tracing.array import Traced, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import Number, is_number, static
from ckw.fusion.tracing.trace import current


def _bounds(part: Any) -> list[Any]:
    return [part.start, part.stop, part.step] if type(part) is slice else [*part] if type(part) is list else [part]


def _is_fixed(parts: tuple[Any, ...]) -> bool:
    """Whether NumPy can do it, at no cost in further traces."""
    trace, values = current(), [each for part in parts for each in _bounds(part)]
    if any(type(each) is Number and (each.on_device or trace.tape.varies(each.register)) for each in values):
        return False
    return all(trace.knows(each.node) for each in values if type(each) is Traced)


def _fixed(part: Any) -> Any:
    if type(part) is slice:
        return slice(*map(_fixed, _bounds(part)))
    return part.known_values() if type(part) is Traced else static(part)


def _is_whole(part: slice) -> bool:
    return all(each is None or np.dtype(getattr(each, "dtype", each.__class__)) == int for each in _bounds(part))


def _counted(part: slice) -> Any:
    return makers.TABLE[np.arange](0 if part.start is None else part.start, part.stop, part.step)


def _spaced(part: slice) -> Any:
    """One axis of a grid in floats, by NumPy's formula."""
    start, step = 0 if part.start is None else part.start, 1 if part.step is None else part.step
    if isinstance(step, complex | np.complexfloating):
        count = math.trunc(abs(part.step))
        step = (part.stop - start) / (count - 1) if count != 1 else 1
    else:
        count = math.ceil((part.stop - start) / step)
    return makers.TABLE[np.arange](count, dtype=float) * step + start


def _grid(grid: Any, key: Any) -> Any:
    parts = key if type(key) is tuple else (key,)
    is_plain = all(_is_whole(x) or (type(key) is tuple and common_dtype(0.0, *_given(x)).itemsize >= 8) for x in parts)
    if _is_fixed(parts) or not is_plain:
        return grid[tuple(map(_fixed, parts)) if type(key) is tuple else _fixed(key)]
    lines = [*map(_counted if all(map(_is_whole, parts)) else _spaced, parts)]
    if type(key) is not tuple:
        return lines[0]
    found = [line[*(slice(None) if x == axis else None for x in range(len(lines)))] for axis, line in enumerate(lines)]
    return tuple(found) if grid.sparse else np.stack(np.broadcast_arrays(*found)).copy()


def _given(part: slice) -> list[Any]:
    return [each for each in _bounds(part) if each is not None]


def _piece(part: Any) -> Any:
    if type(part) is not slice:
        return part if is_number(part) else traced(part)
    return _counted(part) if _is_whole(part) and not _is_fixed((part,)) else np.r_[_fixed(part)]


def _joined(joiner: Any, key: Any) -> Any:
    parts = key if type(key) is tuple else (key,)
    if _is_fixed(parts):
        return joiner[tuple(map(_fixed, parts)) if type(key) is tuple else _fixed(key)]
    axis, rank, place = joiner.axis, joiner.ndmin, joiner.trans1d
    if type(parts[0]) is str:
        if parts[0] in ("r", "c"):
            unsupported("making an np.matrix", "use an array with two axes")
        given = [*map(int, parts[0].split(","))]
        axis, rank, place = given + [axis, rank, place][len(given) :]
        parts = parts[1:]
    pieces = [*map(_piece, parts)]
    dtype = common_dtype(*pieces)

    def lifted(piece: Any) -> Any:
        """Its own axes start at `place`."""
        piece = makers.TABLE[np.array](piece, dtype)
        extra = max(rank - piece.ndim, 0)
        before = place if place >= 0 else place + extra + 1
        return piece[*[None] * min(before, extra), ..., *[None] * (extra - before)]

    return np.concatenate([*map(lifted, pieces)], axis)


TABLE: Table = {type(np.mgrid): _grid, type(np.ogrid): _grid, type(np.r_): _joined, type(np.c_): _joined}
