"""NumPy's functions whose results have a length that only the data can tell."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, INT64, GraphNode, MicroOp, packs, shapes
from ckw.fusion.graph.indices import axes, maximum, minimum, unflatten
from ckw.fusion.graph.scatters import ADD, coordinate
from ckw.fusion.mistakes import BadIndexError, BadValueError, unsupported
from ckw.fusion.numpy.along import picked, positions
from ckw.fusion.numpy.landing import landed
from ckw.fusion.numpy.lengths import size_operand
from ckw.fusion.numpy.shaping import along
from ckw.fusion.numpy.sorts import UNHOOKED
from ckw.fusion.tracing.array import Traced, array, node_of, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import as_size, static
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import holds
from ckw.ir.types import kind_of

_NEGATIVE = 2**63 - 1


def _leave_if_known(*arrays: Traced) -> None:
    """NumPy then gives a result whose length Python can see."""
    if all(each.known_values() is not None for each in arrays):
        unsupported("a length that is known while tracing")


def chosen(values: GraphNode, mask: GraphNode) -> Traced:
    """`values[mask]`, where both have one shape."""
    flat = graph.reshape(mask, (mask.size,))
    count = current().flow.count(packs.count(flat), mask.size)
    return array(packs.pack(graph.reshape(values, flat.shape), flat, count))


def nonzero(mask: GraphNode) -> tuple[Traced, ...]:
    flat = graph.reshape(mask, shape := (mask.size,))
    if 0 in shape:
        return tuple(array(graph.const(0, INT64, shape)) for _ in mask.shape)
    places = unflatten(axes(shape)[0], mask.shape)
    return tuple(chosen(graph.make(MicroOp.INDEX, INT64, shape, indices=[at]), flat) for at in places)


def _nonzero(a: Traced) -> tuple[Traced, ...]:
    _leave_if_known(a)
    if not a.ndim:
        raise ValueError("calling nonzero on 0d arrays is not allowed; use np.atleast_1d")
    return nonzero(node_of(a, BOOL))


def _argwhere(a: Traced) -> Any:
    return np.stack(_nonzero(a), 1) if a.ndim else _nonzero(a[None])[0][:, None][:, :0]


def _compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Any:
    """The condition may be shorter than the axis, or longer if it is false there."""
    mask, x = traced(condition).astype(bool), traced(a)
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis_index(static(axis), x.ndim))
    if mask.ndim != 1:
        raise ValueError("condition must be a 1-d array")
    if holds(mask.sizes[0] - x.sizes[axis] - 1):
        current().raise_if(mask[x.shape[axis] :].any().node, BadIndexError, "the condition is true past the axis's end")
        mask = mask[: x.shape[axis]]
    before = (slice(None),) * axis
    taken = x[*before, : mask.shape[0]][*before, mask]
    if out is None:
        return taken
    out[...] = taken
    return out


def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Traced:
    at, least = traced(x), as_size(minlength)
    _leave_if_known(at, at if weights is None else traced(weights))
    if at.ndim != 1 or not holds(least):
        raise ValueError("the array must have one axis, and minlength must not be negative")
    at = at.astype(at.dtype if at.dtype.kind == "i" else INT64, casting="same_kind")
    terms = graph.const(1, INT64, at.sizes) if weights is None else traced(weights).astype(float, casting="safe").node
    if not shapes.same(terms.shape, at.sizes):
        raise ValueError("the weights and list don't have the same length")
    largest = np.where(at < 0, _NEGATIVE, at.astype(INT64)).max(initial=-1)  # One pass finds both.
    current().raise_if(node_of(largest == _NEGATIVE), BadValueError, "the array must have no negative elements")
    needed = np.maximum(largest + 1, size_operand(least))
    length = least if 0 in at.sizes else current().flow.size(needed.node, least if isinstance(least, int) else 0)
    return landed(graph.const(0, terms.dtype, (length,)), graph.conform(terms, at.sizes), [coordinate(at.node)], ADD)


def _firsts(ordered: Any, equal_nan: bool) -> GraphNode:
    """Which of some sorted elements, or rows, differ from the one before."""
    (length, *_), own = ordered.sizes, positions(ordered.sizes[:1], 0)
    before: Any = array(along(ordered.node, 0, length, lambda at: maximum(at - 1, 0)))
    differs = ordered != before
    if equal_nan and kind_of(ordered.dtype) in "fc":
        differs &= ~(np.isnan(ordered) & np.isnan(before))
    return node_of(differs.any(tuple(range(1, ordered.ndim))) | (own == 0))


def _runs(firsts: GraphNode) -> Any:
    """The distance from each true element to the next, or to the end."""
    starts: Any = nonzero(firsts)[0]
    (count,) = starts.sizes
    following = array(along(starts.node, 0, count, lambda at: minimum(at + 1, count - 1)))
    return np.where(following > starts, following, size_operand(firsts.shape[0])) - starts


def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x: Any = traced(ar)
    _leave_if_known(x)
    axis = axis if axis is None else normalize_axis_index(static(axis), x.ndim)
    if axis is not None and x.ndim > 1:
        lines: Any = np.moveaxis(x, axis, 0)
        order = UNHOOKED[np.lexsort]([*lines.reshape(lines.shape[0], shapes.count(lines.sizes[1:])).T[::-1]])
    else:
        lines, axis = x.ravel(), None
        order = np.argsort(lines) if return_index or return_inverse else None
    ordered: Any = np.sort(lines) if order is None else picked(lines, order[(..., *[None] * (lines.ndim - 1))], 0)
    firsts = _firsts(ordered, equal_nan and axis is None)
    found = [chosen(ordered.node, firsts) if axis is None else np.moveaxis(ordered[nonzero(firsts)], 0, axis)]
    if return_index:
        found.append(chosen(node_of(order), firsts))
    if return_inverse:
        numbers = array(firsts).cumsum(dtype=packs.counter(firsts.size)) - 1
        back = landed(graph.const(0, INT64, firsts.shape), node_of(numbers, INT64), [coordinate(node_of(order))])
        found.append(back.reshape(x.shape) if axis is None else back)
    if return_counts:
        found.append(_runs(firsts))
    return tuple(found) if len(found) > 1 else found[0]


def _named(function: Any, x: Traced, /) -> Any:
    """For those that give a named tuple, whose fields say what is wanted."""
    kind = type(function(np.zeros(0)))
    wanted = [each in kind._fields for each in ("indices", "inverse_indices", "counts")]
    return kind(*_unique(x, *wanted, equal_nan=False))


TABLE: Table = {
    np.nonzero: _nonzero,
    np.flatnonzero: lambda a: _nonzero(a.ravel())[0],
    np.argwhere: _argwhere,
    np.compress: _compress,
    np.extract: lambda condition, arr: _compress(traced(condition).ravel(), arr),
    np.bincount: _bincount,
    np.unique: _unique,
    np.unique_values: functools.partial(_unique, equal_nan=False),
    **{each: functools.partial(_named, each) for each in (np.unique_all, np.unique_counts, np.unique_inverse)},
}
