"""Indexing and assignment, and `ckw.reindex`, of which they are special cases."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ckw.errors import ArgumentError
from ckw.fusion import graph
from ckw.fusion.graph import BOOL, INT64, Node, Shape, layouts
from ckw.fusion.graph.indices import Data, Index, as_index, axes, axis_vars, maximum, minimum
from ckw.fusion.graph.inverse import inside
from ckw.fusion.mistakes import BadIndexError, blame, unsupported
from ckw.fusion.numpy.shaping import view_by
from ckw.fusion.tracing.array import Traced, array, following, node_of, result, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import is_number, static
from ckw.fusion.tracing.storage import Lens
from ckw.fusion.tracing.trace import active, current


def _is_array(part: Any) -> bool:
    return not (part is None or part is Ellipsis or isinstance(part, slice) or is_number(part))


def _is_position(part: Any) -> bool:
    """A traced integer that NumPy would hold as a scalar. Like an int, it gives a view."""
    return isinstance(part, Traced) and part.is_scalar and part.dtype.kind in "iu"


def _gives_view(parts: Sequence[Any]) -> bool:
    return all(_is_position(part) or not _is_array(part) for part in parts)


def _parts(key: Any) -> list[Any]:
    """A mask that is known while tracing becomes the positions where it holds."""
    parts: list[Any] = []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, bool | np.bool):
            unsupported("indexing with True or False", "use None or a slice")
        if isinstance(part, list | range) and not any(isinstance(each, Traced) for each in part):
            part = np.asarray(static(list(part)), None if part else np.intp)
        parts.append(static(part))
    return parts


def _basic(x: Traced, parts: Sequence[Any]) -> Traced:
    if any(map(_is_position, parts)):
        return _at_positions(x, _spread(x, parts))
    whole = (*parts, ...) if not any(part is Ellipsis for part in parts) else tuple(parts)
    view: Traced = view_by(lambda probe: probe[whole], x)
    return view


def _at_positions(x: Traced, parts: Sequence[Any]) -> Traced:
    rest = _basic(x, [slice(None) if _is_position(part) else part for part in parts])
    positions = {axis: part for axis, part in enumerate(x for x in parts if not is_number(x)) if _is_position(part)}
    shape = tuple(size for axis, size in enumerate(rest.shape) if axis not in positions)
    plain = iter(axes(shape))
    coordinates = [
        as_index(Data(_checked(positions[axis], size, axis, True))) if axis in positions else next(plain)
        for axis, size in enumerate(rest.shape)
    ]
    return rest.viewed(Lens(shape, tuple(coordinates)))


def _checked(index: Traced, size: int, axis: int, used: bool) -> Node:
    """Negative indices count from the end."""
    if index.dtype.kind not in "iu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    at = index.astype(INT64)
    if used:
        message = f"an index is out of bounds for axis {axis} with size {size}"
        current().raise_if(((at < -size) | (at >= size)).any().node, BadIndexError, message)
    return node_of(at if index.dtype.kind == "u" and index.itemsize < 8 else np.where(at < 0, at + size, at))


def _gather(x: Traced, shape: Shape, coordinates: Sequence[Index | Node]) -> Node:
    """A coordinate that is an array broadcasts against the result."""
    indices = [as_index(Data(graph.broadcast(each, shape))) if isinstance(each, Node) else each for each in coordinates]
    return graph.reindex(x.node, shape, indices)


def _spread(x: Traced, parts: Sequence[Any]) -> list[Any]:
    """One part for each axis, and those for None."""
    masks = [part for part in parts if _is_array(part) and traced(part).dtype == BOOL]
    if any(isinstance(mask, Traced) for mask in masks):
        unsupported("indexing with a traced mask, whose shape depends on the data,", "use np.where")
    used = sum(part is not None and part is not Ellipsis for part in parts) + sum(each.ndim - 1 for each in masks)
    if used > x.ndim or sum(part is Ellipsis for part in parts) > 1:
        raise IndexError(f"too many indices for an array of shape {x.shape}")
    spread: list[Any] = []
    for part in parts:
        if any(part is mask for mask in masks):
            axis = sum(each is not None for each in spread)
            if part.shape != x.shape[axis : axis + part.ndim]:
                raise IndexError(f"a mask of shape {part.shape} does not match axis {axis} of shape {x.shape}")
            spread += part.nonzero()
        else:
            spread += [slice(None)] * (x.ndim - used) if part is Ellipsis else [part]
    return spread


def _getitem(x: Traced, key: Any) -> Any:
    parts = _parts(key)
    if _gives_view(parts):
        view = _basic(array(x.node) if x.is_scalar else x, parts)
        return view if view.shape or any(part is Ellipsis for part in parts) else result(view.node)
    picking = [at for at, part in enumerate(parts) if _is_array(part) or is_number(part)]
    together = picking[-1] - picking[0] < len(picking)
    parts = _spread(x, parts)
    picks = {axis: traced(part) for axis, part in enumerate(parts) if _is_array(part) or is_number(part)}
    x = _basic(x, [slice(None) if axis in picks else part for axis, part in enumerate(parts)])
    try:
        picked = np.broadcast_shapes(*(each.shape for each in picks.values()))
    except ValueError:
        raise IndexError(
            f"indexing arrays of shapes {[each.shape for each in picks.values()]} do not broadcast"
        ) from None
    first = min(picks) if together else 0
    rest = [size for axis, size in enumerate(x.shape) if axis not in picks]
    shape = (*rest[:first], *picked, *rest[first:])
    plain = iter(axes(shape)[:first] + axes(shape)[first + len(picked) :])
    coordinates: list[Index | Node] = []
    for axis, size in enumerate(x.shape):
        if axis not in picks:
            coordinates.append(next(plain))
        elif isinstance(parts[axis], int | np.integer):
            coordinates.append(as_index(range(size)[parts[axis]]))
        else:
            index = _checked(picks[axis], size, axis, 0 not in picked)
            coordinates.append(graph.reshape(index, index.shape + (1,) * (len(rest) - first)))
    # NumPy lays the picked axes outermost, and keeps the others in their order.
    inner = layouts.order([step for axis, step in enumerate(x.steps()) if axis not in picks])
    order = [*range(first, first + len(picked)), *(axis + len(picked) * (axis >= first) for axis in inner)]
    steps = layouts.by_order(shape, order) if rest else following(shape, *picks.values())
    return result(_gather(x, shape, coordinates), steps=steps)


def _setitem(x: Traced, key: Any, value: Any) -> None:
    parts = _parts(key)
    if _gives_view(parts):
        view = _basic(x, parts)
        # `x[1:] += y` ends by assigning the updated view to itself.
        if not isinstance(value, Traced) or (value.storage, value.views) != (view.storage, view.views):
            view.assign(node_of(value, x.dtype))
        return
    mask, new = traced(parts[0]) if _is_array(parts[0]) else None, node_of(value, x.dtype)
    if len(parts) > 1 or mask is None or mask.dtype != BOOL or new.size != 1:
        unsupported("assignment through an index array", "assign to slices, or one value through a mask")
    if mask.shape != x.shape[: mask.ndim]:
        raise IndexError(f"a mask of shape {mask.shape} does not match an array of shape {x.shape}")
    wanted = graph.reshape(mask.node, mask.shape + (1,) * (x.ndim - mask.ndim))
    x.assign(graph.select(wanted, graph.reshape(new, ()), x.node))


def _take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    a = traced(a)
    a, axis = (a.ravel(), 0) if axis is None else (np.atleast_1d(a), normalize_axis_index(axis, a.ndim or 1))
    size, index = a.shape[axis], traced(indices)
    index = index.astype(INT64, casting="same_kind" if index.size else "unsafe")  # An empty list is float64.
    modes = {"raise": index, "wrap": index % max(size, 1), "clip": index.clip(0, size - 1)}
    if mode not in modes:
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    return result(a[(*[slice(None)] * axis, modes[mode])].node, out)


def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    x, index = traced(arr), traced(indices)
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    if index.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    shape = np.broadcast_shapes(index.shape, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    coordinates: list[Index | Node] = [*graph.broadcast_coordinates(x.shape, shape)]
    coordinates[axis] = _checked(index, x.shape[axis], axis, 0 not in shape)
    return array(_gather(x, shape, coordinates), following(shape, index))


_ON_INDICES: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.negative: operator.neg,
    np.absolute: abs,
    np.maximum: lambda a, b: maximum(as_index(a), b),
    np.minimum: lambda a, b: minimum(as_index(a), b),
}


class Coordinate(np.lib.mixins.NDArrayOperatorsMixin):
    """What the function given to `reindex` computes with."""

    def __init__(self, index: Index) -> None:
        self.index = index

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> Any:
        indices = [each.index if isinstance(each, Coordinate) else each for each in inputs]
        operands = [int(each) if isinstance(each, int | np.integer) else each for each in indices]
        scaled = ufunc not in (np.multiply, np.floor_divide, np.remainder) or isinstance(operands[1], int)
        scaled = scaled or (ufunc is np.multiply and isinstance(operands[0], int))
        if (
            method != "__call__"
            or ufunc not in _ON_INDICES
            or not scaled
            or not all(isinstance(x, int | Index) for x in operands)
        ):
            unsupported(
                f"this np.{ufunc.__name__} of coordinates",
                "add and subtract them, use *, // and % with ints, or np.minimum, np.maximum, np.clip and abs",
            )
        return Coordinate(_ON_INDICES[ufunc](*operands))

    def clip(self, min: Any = None, max: Any = None, out: None = None) -> Any:
        raised: Any = self
        raised = raised if min is None else np.maximum(raised, min)
        return raised if max is None else np.minimum(raised, max)


def reindex(x: Any, shape: Sequence[int], function: Callable[..., Any], fill: Any = 0) -> Any:
    """The array of `shape` whose element `(i, j, ...)` is `x[function(i, j, ...)]`, or `fill` if that is outside `x`.

    Coordinates add and subtract, take `*`, `//` and `%` with ints, and `np.minimum`, `np.maximum`, `np.clip` and
    `abs`. The function may also return ints, or integer arrays that broadcast against `shape`. Negative coordinates
    are outside. In a fused function nothing is copied; elsewhere NumPy computes the same result.

    >>> reindex(np.array([1, 2, 3]), (3, 2), lambda i, tap: i + tap - 1)
    array([[0, 1],
           [1, 2],
           [2, 3]])
    """
    tracing = active.get() is not None
    x = traced(x) if tracing else np.asarray(x)
    with blame("ckw.reindex"):
        size = np.broadcast_shapes(static(shape))
        found = function(*(map(Coordinate, axes(size)) if tracing else np.indices(size, sparse=True)))
        found = found if isinstance(found, tuple | list) else (found,)
        if len(found) != x.ndim:
            raise ArgumentError(
                f"reindex needs {x.ndim} coordinates for shape {x.shape}, and the function gave {len(found)}"
            )
        return _traced_reindex(x, size, found, fill) if tracing else _numpy_reindex(x, size, found, fill)


def _numpy_reindex(x: Any, shape: Shape, coordinates: Sequence[Any], fill: Any) -> Any:
    spread = [np.broadcast_to(each, shape) for each in coordinates]
    wanted = np.ones(shape, bool)
    for at, size in zip(spread, x.shape, strict=True):
        wanted &= (at >= 0) & (at < size)
    values = np.full(shape, fill, x.dtype)
    values[wanted] = x[tuple(at[wanted] for at in spread)]
    return values


def _traced_reindex(x: Traced, shape: Shape, found: Sequence[Any], fill: Any) -> Traced:
    coordinates: list[Index | Node] = []
    tests = []
    for each, size in zip(found, x.shape, strict=True):
        if isinstance(each, Coordinate | int | np.integer):
            index = each.index if isinstance(each, Coordinate) else as_index(int(each))
            if not index.vars <= {*axis_vars(shape)}:
                raise ValueError("a coordinate belongs to another reindex")
            coordinates.append(index)
            tests.append(inside((size,), shape, [index]))
        else:
            at = np.broadcast_to(traced(each).astype(INT64, casting="same_kind"), shape)
            coordinates.append(node_of(at))
            tests.append(node_of((at >= 0) & (at < size)))
    node, filler = _gather(x, shape, coordinates), node_of(fill, x.dtype)
    if filler.shape:
        raise ValueError(f"fill must be one value, but has shape {filler.shape}")
    for test in tests:
        node = graph.select(test, node, filler)
    return array(node)


TABLE: Table = {
    operator.getitem: _getitem,
    operator.setitem: _setitem,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
}
