"""NumPy's functions that give a view, and indexing with integers and slices."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from ckw.fusion import graph
from ckw.fusion.graph import Shape, layouts, shapes
from ckw.fusion.graph.indices import Index, axes, axis_vars
from ckw.fusion.mistakes import unsupported
from ckw.fusion.numpy import changing
from ckw.fusion.numpy.lengths import as_shape, as_sizes, is_sequence
from ckw.fusion.tracing.array import Traced, array, letter, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import as_size, static
from ckw.fusion.tracing.storage import Lens
from ckw.ir.sizes import (
    Size,
    UndecidedError,
    equal,
    example,
    gcd,
    holds,
    is_local,
    larger,
    matches,
    prefer,
    smaller,
    tentatively,
)

_BYTE = np.empty(1, np.uint8)


def stand_in(shape: Shape) -> Any:
    """An array with the shape that this has in this call, and no memory."""
    return np.broadcast_to(_BYTE[0], shapes.examples(shape))


def _refuse(function: Callable[..., Any], x: Traced, *args: Any) -> NoReturn:
    """Has NumPy word the error, once guards say that there is one."""
    function(stand_in(x.sizes), *args)
    raise ValueError(f"{args} does not suit an array of shape {x.sizes}")


def seen_as(x: Traced, shape: Sequence[Size], coordinates: Sequence[Index], writeable: bool = True) -> Traced:
    return x.viewed(Lens(tuple(shape), tuple([Index()] * x.ndim if 0 in shape else coordinates)), writeable)


def rearranged(function: Callable[..., Any], x: Any, *args: Any, **options: Any) -> Any:
    """For a function that moves, reverses or adds axes. NumPy does that to a probe, whose strides say what it did."""
    x = traced(x)
    long = [axis for axis, size in enumerate(x.sizes) if size != 1]
    strides = [long.index(axis) + 1 if axis in long else 0 for axis in range(x.ndim)]
    probe = as_strided(_BYTE, [1 + bool(step) for step in strides], strides)
    taken = function(probe, *static(args), **{name: static(value) for name, value in options.items()})
    if taken is probe:
        return x
    sources = [long[abs(step) - 1] if size > 1 else None for size, step in zip(taken.shape, taken.strides, strict=True)]
    shape = tuple(1 if axis is None else x.sizes[axis] for axis in sources)
    coordinates = [Index()] * x.ndim
    for axis, step, at in zip(sources, taken.strides, axes(shape), strict=True):
        if axis is not None:
            coordinates[axis] = at if step > 0 else x.sizes[axis] - 1 - at
    return seen_as(x, shape, coordinates)


def _at_least(function: Callable[..., Any], *arrays: Any) -> Any:
    views = tuple(rearranged(function, each) for each in arrays)
    return views[0] if len(views) == 1 else views


def _flip(m: Any, axis: Any = None) -> Any:
    return rearranged(np.flip, m, axis) if m.ndim else m[()]


def position(at: Size, size: Size, axis: int) -> Size:
    """An integer index, counted from the start."""
    if is_local(at) or is_local(size):
        return changing.position(at, size, axis)
    counted = at if holds(at) else at + size
    if not (holds(counted) and holds(size - 1 - counted)):
        raise IndexError(f"index {example(at)} is out of bounds for axis {axis} with size {example(size)}")
    return counted


def _sliced(part: slice, size: Size) -> tuple[Size, Size, Size]:
    """Its start, length and step."""
    if part.start is part.stop is part.step is None:
        return 0, size, 1
    step = 1 if part.step is None else as_size(part.step)
    if is_local(step) and not prefer(-1 - step):
        step = changing.positive(step, "a slice's step that changes within the call must be positive")
    if equal(step, 0):
        raise ValueError("slice step cannot be zero")
    sign = 1 if holds(step) else -1
    low, high = (0, size) if sign > 0 else (-1, size - 1)

    def clamped(bound: Any, default: Size) -> Size:
        if bound is None:
            return default
        if is_local(at := as_size(bound)) or is_local(size):
            return changing.clamped(at, size, low, high)
        if holds(at):
            return at if holds(high - at) else high
        return at + size if holds(at + size - low) else low

    start, stop = map(clamped, (part.start, part.stop), (low, high)[::sign])
    return start, (shapes.extent((stop - start) * sign) - 1) // (step * sign) + 1, step


def subscripted(x: Traced, parts: Sequence[Any]) -> Traced:
    """Each part is a size, a slice, None or an Ellipsis."""
    used = sum(part is not None and part is not Ellipsis for part in parts)
    dots = [at for at, part in enumerate(parts) if part is Ellipsis] or [len(parts)]
    if len(dots) > 1 or used > x.ndim:
        _refuse(np.ndarray.__getitem__, x, tuple(each if each in (None, ...) else slice(None) for each in parts))
    shape: list[Size] = []
    picks: list[tuple[Size, Size, int | None]] = []  # For each axis of `x`: a start, a step, and the result's axis.
    for part in (*parts[: dots[0]], *[slice(None)] * (x.ndim - used), *parts[dots[0] + 1 :]):
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            start, length, step = _sliced(part, x.sizes[len(picks)])
            picks.append((start, step, len(shape)))
            shape.append(length)
        else:
            picks.append((position(part, x.sizes[len(picks)], len(picks)), 0, None))
    at = axis_vars(tuple(shape))
    terms = [() if to is None or shape[to] == 1 else [(at[to], step)] for _, step, to in picks]
    return seen_as(x, shape, [Index(own, start) for own, (start, _, _) in zip(terms, picks, strict=True)])


def _squeeze(a: Any, axis: Any = None) -> Any:
    if axis is None:
        gone = tuple(each for each, size in enumerate(a.sizes) if equal(size, 1))
    else:
        stand_in((1,) * a.ndim).squeeze(axis := static(axis))  # NumPy judges the axes.
        gone = normalize_axis_tuple(axis, a.ndim) if a.ndim else ()
        if not all(shapes.is_one(a.sizes[each]) for each in gone):
            _refuse(np.squeeze, a, axis)
    return subscripted(a, [0 if each in gone else slice(None) for each in range(a.ndim)]) if gone else a


def _diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Traced:
    np.diagonal(stand_in((1,) * a.ndim), 0, *(pair := static((axis1, axis2))))  # NumPy judges the axes.
    offset, pair = as_size(offset), normalize_axis_tuple(pair, a.ndim)
    starts = dict(zip(pair, (larger(-offset, 0), larger(offset, 0)), strict=True))
    rows, columns = (a.sizes[axis] - start for axis, start in starts.items())
    length = shapes.extent(smaller(rows, columns))
    shape = (*(size for axis, size in enumerate(a.sizes) if axis not in pair), length)
    others, last = iter(axes(shape)), axes(shape)[-1]
    return seen_as(a, shape, [last + starts[axis] if axis in pair else next(others) for axis in range(a.ndim)], False)


def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Traced:
    if not shapes.fits(array.sizes, shape := as_shape(shape)):
        _refuse(np.broadcast_to, array, shapes.examples(shape))
    return seen_as(array, shape, graph.broadcast_coordinates(array.sizes, shape), False)


def _broadcast_arrays(*arrays: Any) -> Any:
    parts = [traced(each) for each in arrays]
    shape = shapes.common(*(x.sizes for x in parts))
    return tuple(
        x if x.sizes == shape else seen_as(x, shape, graph.broadcast_coordinates(x.sizes, shape)) for x in parts
    )


def _windows(x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False) -> Traced:
    window, axis = as_shape(window_shape), static(axis)
    sliding_window_view(stand_in((1,) * x.ndim), (1,) * len(window), axis)  # NumPy judges the axes.
    along = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    places = [*x.sizes]
    for each, width in zip(along, window, strict=True):
        if not holds(places[each] - width):
            raise ValueError("window shape cannot be larger than input array shape")
        places[each] += 1 - width
    at = axes(shape := (*places, *window))
    coordinates = [*at[: x.ndim]]
    for each, tap in zip(along, at[x.ndim :], strict=True):
        coordinates[each] += tap
    return seen_as(x, shape, coordinates, writeable)


def _split(evenly: bool, ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Traced]:
    x = traced(ary)
    size = x.sizes[axis := normalize_axis_index(static(axis), x.ndim)]
    if is_sequence(indices_or_sections):
        cuts = itertools.pairwise([None, *indices_or_sections, None])
        return [subscripted(x, [*[slice(None)] * axis, slice(*pair)]) for pair in cuts]
    count = int(indices_or_sections)
    if evenly and not matches(size % count, 0):
        raise ValueError("array split does not result in an equal division")
    if count <= 0:
        raise ValueError("number sections must be larger than 0.")
    pieces: list[Traced] = []
    start: Size = 0
    for number in range(count):
        length = shapes.extent((size if evenly else size + count - 1 - number) // count)
        shape = (*x.sizes[:axis], length, *x.sizes[axis + 1 :])
        pieces.append(seen_as(x, shape, [at + start if each == axis else at for each, at in enumerate(axes(shape))]))
        start += length
    return pieces


def _split_along(function: Callable[..., Any], axis: int, ary: Any, indices_or_sections: Any) -> list[Traced]:
    function(stand_in((1,) * (x := traced(ary)).ndim), 1)  # NumPy judges the rank.
    return _split(True, x, indices_or_sections, min(axis, x.ndim - 1))


def _unstack(x: Any, axis: int = 0) -> Any:
    return tuple(np.moveaxis(x, axis, 0))


def _new_shape(a: Traced, wanted: Any) -> Shape:
    given, total = as_sizes(wanted), shapes.count(a.sizes)
    known = {axis: shapes.extent(size) for axis, size in enumerate(given) if holds(size)}
    product = shapes.count([*known.values()])
    if len(known) == len(given):
        fits = matches(product, total)
    elif fits := len(known) == len(given) - 1 and product != 0:
        shared = gcd(total, product)
        total, product = total // shared, product // shared
        fits = total % product == 0 or (holds(product - 1) and matches(total % product, 0))
    if not fits:
        _refuse(np.reshape, a, shapes.examples(given))
    return tuple(known[axis] if axis in known else total // product for axis in range(len(given)))


def _reshaped(a: Traced, shape: Shape, is_view: Callable[[Shape | None], bool]) -> Traced:
    """`is_view` takes the strides that a view would have. Its answer needs guards only once something is written."""
    if a.in_c_order:
        return a.viewed(Lens(shape))
    try:
        shares, guards = tentatively(lambda: is_view(layouts.reshaped(a.sizes, a.steps(), shape)))
    except UndecidedError:  # NumPy's is a view in some rounds of a loop, and a copy in others.
        (made := array(graph.reshape(a.node, shape))).storage.entangle([a.storage])
        return made
    made = a.viewed(Lens(shape)) if shares else array(graph.reshape(a.node, shape))
    a.storage.doubts = tuple(dict.fromkeys([*a.storage.doubts, *guards]))
    if not shares:
        made.storage.doubts = made.storage.guards = guards
    return made


def _reshape(a: Any, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    """A view where NumPy's would be one."""
    _BYTE.reshape(1, order=order)  # NumPy judges the order.
    shape, backwards = _new_shape(a, shape), letter(a, order) == "F"
    a, shape = (a.T, shape[::-1]) if backwards else (a, shape)
    if copy is not None and not copy and layouts.reshaped(a.sizes, a.steps(), shape) is None:
        raise ValueError("unable to avoid creating a copy while reshaping")
    made = array(graph.reshape(a.node, shape)) if copy else _reshaped(a, shape, lambda steps: steps is not None)
    return made.T if backwards else made


def _ravel(a: Any, order: str = "C") -> Any:
    if order in ("K", "k") and not a.in_c_order:
        if any(step == 0 and size > 1 for size, step in zip(a.sizes, a.steps(), strict=True)):
            unsupported("order='K' for a broadcast array", "use 'C' or 'F'")
        return _ravel(a.transpose(layouts.order(a.steps(), abs)))
    size, backwards = shapes.count(a.sizes), letter(a, order) == "F"
    flat = _reshaped(a.T if backwards else a, (size,), lambda steps: bool(steps and (equal(steps[0], 1) or size < 2)))
    return flat.T if backwards else flat


_REARRANGING = (np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.expand_dims)

TABLE: Table = {
    **{each: functools.partial(rearranged, each) for each in (*_REARRANGING, np.fliplr, np.flipud, np.rot90)},
    **{each: functools.partial(_at_least, each) for each in (np.atleast_1d, np.atleast_2d, np.atleast_3d)},
    np.flip: _flip,
    np.squeeze: _squeeze,
    np.diagonal: _diagonal,
    np.broadcast_to: broadcast_to,
    np.broadcast_arrays: _broadcast_arrays,
    sliding_window_view: _windows,
    np.split: functools.partial(_split, True),
    np.array_split: functools.partial(_split, False),
    np.hsplit: functools.partial(_split_along, np.hsplit, 1),
    np.vsplit: functools.partial(_split_along, np.vsplit, 0),
    np.dsplit: functools.partial(_split_along, np.dsplit, 2),
    np.unstack: _unstack,
    np.reshape: _reshape,
    np.ravel: _ravel,
}
