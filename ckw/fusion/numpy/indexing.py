"""Indexing and assignment."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, INT64, GraphNode, Shape, layouts, packs, shapes
from ckw.fusion.graph.indices import Data, Index, as_index, axes
from ckw.fusion.graph.scatters import REPLACE, Landing, coordinate
from ckw.fusion.mistakes import BadIndexError, unsupported
from ckw.fusion.numpy.landing import land
from ckw.fusion.numpy.lengths import size_operand
from ckw.fusion.numpy.masks import chosen
from ckw.fusion.numpy.views import position, subscripted
from ckw.fusion.tracing.array import Traced, array, following, node_of, result, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import as_size, is_number, is_on_device, static
from ckw.fusion.tracing.storage import Lens, Steps
from ckw.fusion.tracing.trace import current
from ckw.ir import sizes
from ckw.ir.sizes import Size, Symbolic, proven


def _is_array(part: Any) -> bool:
    return not (part is None or part is Ellipsis or type(part) is slice or _is_integer(part))


def _is_integer(part: Any) -> bool:
    return isinstance(part, int | Symbolic)


def _is_position(part: Any) -> bool:
    """A traced integer that NumPy would hold as a scalar. Like an int, it gives a view."""
    return isinstance(part, Traced) and part.is_scalar and part.dtype.kind in "iu"


def _gives_view(parts: Sequence[Any]) -> bool:
    return all(_is_position(part) or not _is_array(part) for part in parts)


def key_parts(key: Any) -> list[Any]:
    """Integers become sizes, and lists of them arrays."""
    parts: list[Any] = []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, bool | np.bool):
            unsupported("indexing with True or False", "use None or a slice")
        if isinstance(part, float | np.inexact):
            raise IndexError("only integers, slices, ellipsis, None and integer or boolean arrays are valid indices")
        if isinstance(part, list | range) and not any(isinstance(each, Traced) or is_on_device(each) for each in part):
            part = np.asarray(static(list(part)), None if part else np.intp)
        elif isinstance(part, list):
            part = traced(part)
        if is_on_device(part) and part.on_device.size is None:  # As a size, it might have to be read back.
            part = result(node_of(part))
        parts.append(as_size(part) if is_number(part) else static(part))
    return parts


def _basic(x: Traced, parts: Sequence[Any]) -> Traced:
    return _at_positions(x, _spread(x, parts)) if any(map(_is_position, parts)) else subscripted(x, parts)


def _at_positions(x: Traced, parts: Sequence[Any]) -> Traced:
    rest = _basic(x, [slice(None) if _is_position(part) else part for part in parts])
    positions = {axis: part for axis, part in enumerate(x for x in parts if not _is_integer(x)) if _is_position(part)}
    shape = tuple(size for axis, size in enumerate(rest.sizes) if axis not in positions)
    plain = iter(axes(shape))
    coordinates = [
        as_index(Data(_checked(positions[axis], size, axis, ()))) if axis in positions else next(plain)
        for axis, size in enumerate(rest.sizes)
    ]
    return rest.viewed(Lens(shape, tuple(coordinates)))


def _checked(index: Traced, size: Size, axis: int, picked: Shape) -> GraphNode:
    """Negative indices count from the end. They are checked unless there are none in `picked`."""
    if index.dtype.kind not in "iu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    if (
        (counted := packs.counting(index.node)) is not None
        and proven(counted.lo)
        and sizes.prefer(size - 1 - counted.hi)
    ):
        return index.node
    at, length = index.astype(INT64), size_operand(size)
    at = at if index.dtype.kind == "u" and index.itemsize < 8 else np.where(at < 0, at + length, at)
    if 0 not in picked:  # The test is the one that guards the access, so a kernel makes it once.
        message = f"an index is out of bounds for axis {axis}" + f" with size {size}" * isinstance(size, int)
        current().raise_if(((at < 0) | (at >= length)).any().node, BadIndexError, message)
    if isinstance(size, Symbolic) and size not in picked and not sizes.is_local(size):
        sizes.current().assume(size - 1)  # There must be an element to read while the indices are checked.
    return node_of(at)


def _indices(shape: Shape, coordinates: Sequence[Index | GraphNode]) -> list[Index]:
    return [coordinate(graph.broadcast(each, shape)) if isinstance(each, GraphNode) else each for each in coordinates]


def gather(x: Traced, shape: Shape, coordinates: Sequence[Index | GraphNode]) -> GraphNode:
    """A coordinate that is an array broadcasts against the result."""
    return graph.reindex(x.node, shape, _indices(shape, coordinates))


def _check_mask(mask: Traced, x: Traced, axis: int) -> None:
    if not shapes.same(mask.sizes, x.sizes[axis : axis + mask.ndim]):
        own, whole = shapes.examples(mask.sizes), shapes.examples(x.sizes)
        raise IndexError(f"a mask of shape {own} does not match axis {axis} of shape {whole}")


def _spread(x: Traced, parts: Sequence[Any]) -> list[Any]:
    """One part for each axis, and those for None."""
    masks = [part for part in parts if _is_array(part) and traced(part).dtype == BOOL]
    if not all(each.ndim for each in masks):
        unsupported("indexing with a single traced bool", "use `if`, or np.where")
    used = sum(part is not None and part is not Ellipsis for part in parts) + sum(each.ndim - 1 for each in masks)
    if used > x.ndim or sum(part is Ellipsis for part in parts) > 1:
        raise IndexError(f"too many indices for an array of shape {shapes.examples(x.sizes)}")
    spread: list[Any] = []
    for part in parts:
        if any(part is mask for mask in masks):
            axis = sum(each is not None for each in spread)
            _check_mask(traced(part), x, axis)
            spread += part.nonzero()
        else:
            spread += [slice(None)] * (x.ndim - used) if part is Ellipsis else [part]
    return spread


def _getitem(x: Traced, key: Any) -> Any:
    parts = key_parts(key)
    if _gives_view(parts):
        view = _basic(array(x.node) if x.is_scalar else x, parts)
        return view if view.sizes or any(part is Ellipsis for part in parts) else result(view.node)
    mask = parts[0] if len(parts) == 1 and type(parts[0]) is Traced and parts[0].dtype == BOOL else None
    if mask is not None and 0 < mask.ndim == x.ndim and mask.known_values() is None:
        _check_mask(mask, x, 0)
        return chosen(graph.conform(x.node, mask.sizes), mask.node)
    found = picked(x, parts)
    return result(graph.reindex(found.view.node, found.shape, found.at), steps=found.steps)


@dataclass(frozen=True)
class Picked:
    """What index arrays take from a view: an array of this shape, whose elements are `at` these coordinates there."""

    view: Traced
    shape: Shape
    at: Sequence[Index]
    steps: Steps = None


def picked(x: Traced, parts: Sequence[Any]) -> Picked:
    if _gives_view(parts):
        return Picked(view := _basic(x, parts), view.sizes, axes(view.sizes))
    picking = [at for at, part in enumerate(parts) if _is_array(part) or _is_integer(part)]
    together = picking[-1] - picking[0] < len(picking)
    parts = _spread(x, parts)
    picks = {
        axis: traced(0 if _is_integer(part) else part)
        for axis, part in enumerate(parts)
        if _is_array(part) or _is_integer(part)
    }
    x = _basic(x, [slice(None) if axis in picks else part for axis, part in enumerate(parts)])
    try:
        common = shapes.common(*(each.sizes for each in picks.values()))
    except ValueError:
        raise IndexError(
            f"indexing arrays of shapes {[shapes.examples(each.sizes) for each in picks.values()]} do not broadcast"
        ) from None
    first = min(picks) if together else 0
    rest = [size for axis, size in enumerate(x.sizes) if axis not in picks]
    shape = (*rest[:first], *common, *rest[first:])
    plain = iter(axes(shape)[:first] + axes(shape)[first + len(common) :])
    coordinates: list[Index | GraphNode] = []
    for axis, size in enumerate(x.sizes):
        if axis not in picks:
            coordinates.append(next(plain))
        elif _is_integer(parts[axis]):
            coordinates.append(as_index(position(parts[axis], size, axis)))
        else:
            index = _checked(picks[axis], size, axis, common)
            coordinates.append(graph.reshape(index, index.shape + (1,) * (len(rest) - first)))

    def steps() -> Shape:
        """NumPy lays the picked axes outermost, and keeps the others in their order."""
        inner = layouts.order([step for axis, step in enumerate(x.steps()) if axis not in picks], abs)
        order = [*range(first, first + len(common)), *(axis + len(common) * (axis >= first) for axis in inner)]
        return layouts.by_order(shape, order)

    return Picked(x, shape, _indices(shape, coordinates), steps if rest else following(shape, *picks.values()))


def assign(found: Picked, new: GraphNode, landing: Landing = REPLACE) -> None:
    while new.ndim > len(found.shape) and shapes.is_one(new.shape[0]):
        new = graph.reshape(new, new.shape[1:])
    if not shapes.fits(new.shape, found.shape):
        given, wanted = shapes.examples(new.shape), shapes.examples(found.shape)
        raise ValueError(f"values of shape {given} could not be broadcast to the indexed shape {wanted}")
    land(found.view, graph.broadcast(new, found.shape), found.at, landing)


def _only_mask(x: Traced, parts: Sequence[Any]) -> tuple[Traced, int] | None:
    """The mask that ends a key and the axis where it starts, if the key takes all of the axes before that."""
    *before, last = parts
    is_whole = all(type(each) is slice and each.start is each.stop is each.step is None for each in before)
    if not _is_array(last) or (mask := traced(last)).dtype != BOOL:
        return None
    if len(before) == 1 and before[0] is Ellipsis and 0 < mask.ndim <= x.ndim:
        return mask, x.ndim - mask.ndim
    return (mask, len(before)) if is_whole and (not before or 0 < mask.ndim <= x.ndim - len(before)) else None


def _setitem(x: Traced, key: Any, value: Any) -> None:
    if x.is_scalar:
        raise TypeError(f"a {x.dtype} scalar does not support item assignment")
    parts = key_parts(key)
    if _gives_view(parts):
        view = _basic(x, parts)
        # `x[1:] += y` ends by assigning the updated view to itself.
        if not isinstance(value, Traced) or (value.storage, value.views) != (view.storage, view.views):
            view.assign(node_of(value, x.dtype))
        return
    new = node_of(value, x.dtype)
    if not shapes.is_static(new.shape) or new.size != 1 or (found := _only_mask(x, parts)) is None:
        return assign(picked(x, parts), new)
    mask, axis = found
    _check_mask(mask, x, axis)
    wanted = graph.reshape(mask.node, mask.sizes + (1,) * (x.ndim - axis - mask.ndim))
    x.assign(graph.select(wanted, graph.reshape(new, ()), x.node))


def placed(index: Traced, size: Size, mode: str) -> Any:
    """The indices that `take` and `put` use in each mode."""
    at = index.astype(INT64, casting="unsafe" if 0 in index.sizes else "same_kind")  # An empty list is float64.
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode == "raise":
        return at
    return at % size_operand(1 if size == 0 else size) if mode == "wrap" else at.clip(0, size_operand(size - 1))


def _take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    a = traced(a)
    a, axis = (a.ravel(), 0) if axis is None else (np.atleast_1d(a), normalize_axis_index(axis, a.ndim or 1))
    index = placed(traced(indices), a.sizes[axis], mode)
    if 0 in a.sizes[:axis]:  # NumPy then looks at no index.
        return result(graph.const(0, a.dtype, (*a.sizes[:axis], *index.sizes, *a.sizes[axis + 1 :])), out)
    return result(a[(*[slice(None)] * axis, index)].node, out)


def picked_along(x: Traced, index: Traced, axis: int) -> Picked:
    if index.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    others = (*x.sizes[:axis], 1, *x.sizes[axis + 1 :])
    shape = shapes.common(index.sizes, others)
    coordinates: list[Index | GraphNode] = [*graph.broadcast_coordinates(others, shape)]
    coordinates[axis] = _checked(index, x.sizes[axis], axis, shape)
    return Picked(x, shape, _indices(shape, coordinates), following(shape, index))


def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    x = traced(arr)
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    found = picked_along(x, traced(indices), axis)
    return array(graph.reindex(x.node, found.shape, found.at), found.steps)


TABLE: Table = {
    operator.getitem: _getitem,
    operator.setitem: _setitem,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
}
