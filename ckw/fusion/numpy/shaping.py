"""NumPy's functions that copy elements into a new arrangement."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, Shape, layouts, shapes
from ckw.fusion.graph.indices import Index, axes, maximum, minimum
from ckw.fusion.graph.inverse import inside
from ckw.fusion.mistakes import unsupported
from ckw.fusion.numpy import changing
from ckw.fusion.numpy.lengths import as_shape, as_sizes, is_sequence
from ckw.fusion.tracing.array import array, as_copy, following, node_of, result, supported, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import as_number, as_size, static
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size, equal, holds, is_local, prefer


def _resized(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def along(node: GraphNode, axis: int, size: Size, coordinate: Callable[[Index], Index]) -> GraphNode:
    """A reindex of one axis."""
    shape = _resized(node.shape, axis, size)
    return graph.reindex(node, shape, [coordinate(at) if each == axis else at for each, at in enumerate(axes(shape))])


def _join(nodes: Sequence[GraphNode], axis: int) -> GraphNode:
    """By halves, so that finding an element's piece takes few tests."""
    if len(nodes) == 1:
        return nodes[0]
    a, b = _join(nodes[: len(nodes) // 2], axis), _join(nodes[len(nodes) // 2 :], axis)
    cut, size = a.shape[axis], a.shape[axis] + b.shape[axis]
    a, b = along(a, axis, size, lambda at: at), along(b, axis, size, lambda at: at - cut)
    return graph.select(graph.test(a.shape, [cut - 1 - axes(a.shape)[axis]]), a, b, shapes.share(cut, size))


def concatenate(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [traced(each) if axis is not None else traced(each).flatten() for each in arrays]
    axis = normalize_axis_index(operator.index(axis or 0), parts[0].ndim)
    rest = [_resized(each.sizes, axis, 1) for each in parts]
    if not all(each.ndim == parts[0].ndim for each in parts) or not all(shapes.same(rest[0], each) for each in rest):
        raise ValueError(
            f"shapes {[shapes.examples(each.sizes) for each in parts]} must match except along axis {axis}"
        )
    shape = shapes.common(*rest)
    dtype = np.concatenate([np.empty(0, each.dtype) for each in parts], dtype=dtype, casting=casting).dtype
    nodes = [graph.conform(node_of(each, supported(dtype)), _resized(shape, axis, each.sizes[axis])) for each in parts]
    node = _join([each for each in nodes if each.shape[axis] != 0] or nodes[:1], axis)
    return result(node, out, following(node.shape, *map(np.copy, parts)))


def _stack(arrays: Any, axis: int = 0, out: Any = None, **options: Any) -> Any:
    parts = [traced(each) for each in arrays]
    if not all(shapes.same(parts[0].sizes, each.sizes) for each in parts):
        found = [shapes.examples(each.sizes) for each in parts]
        raise ValueError(f"all input arrays must have the same shape, but have {found}")
    return concatenate([np.expand_dims(each, axis) for each in parts], axis, out, **options)


def _stacked(lift: Callable[[Any], Any], axis: int, arrays: Any, **options: Any) -> Any:
    parts = [lift(traced(each)) for each in arrays]
    return concatenate(parts, min(axis, parts[0].ndim - 1), **options)


def _mirror(at: Index, size: Size, repeats_edge: bool) -> Index:
    period = 2 * size if repeats_edge else 2 * size - 2
    if not period:
        return Index()
    once = prefer(at.lo + size - 1) and prefer(period - 1 - at.hi)
    at = maximum(at, -at - repeats_edge) if once else at % period
    return minimum(at, period - repeats_edge - at)


_EDGES: dict[str, Callable[[Index, Size], Index]] = {
    "edge": lambda at, size: minimum(maximum(at, 0), size - 1),
    "wrap": operator.mod,
    "reflect": functools.partial(_mirror, repeats_edge=False),
    "symmetric": functools.partial(_mirror, repeats_edge=True),
}


def _nested_sizes(value: Any) -> Any:
    return [*map(_nested_sizes, value)] if is_sequence(value) else as_size(value)


def _pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode != "constant" and mode not in _EDGES:
        unsupported(f"np.pad with mode={mode!r}", f"use 'constant', or one of {', '.join(map(repr, _EDGES))}")
    widths = np.broadcast_to(np.array(_nested_sizes(pad_width), object), (x.ndim, 2)).tolist()
    if not all(holds(width) for pair in widths for width in pair):
        raise ValueError("pad_width must be integers of 0 or more")
    uniform = not isinstance(constant_values, list | tuple | np.ndarray)
    fills = None if uniform else np.broadcast_to(static(constant_values), (x.ndim, 2))
    node, coordinates = x.node, []
    shape = tuple(shapes.extent(size + sum(pair)) for size, pair in zip(x.sizes, widths, strict=True))
    for axis, (at, size, (before, after)) in enumerate(zip(axes(shape), x.sizes, widths, strict=True)):
        extends = mode != "constant" and before + after != 0
        if extends and size < 1 and before + after:
            raise ValueError(f"cannot extend the empty axis {axis} with mode={mode!r}")
        coordinates.append(_EDGES[mode](at - before, size) if extends and size != 0 else at - before)
    node = graph.reindex(node, shape, coordinates)
    if mode == "constant" and fills is None:
        node = graph.select(inside(x.sizes, shape, coordinates), node, node_of(constant_values, x.dtype))
    for axis, side in itertools.product(range(x.ndim), range(2)) if fills is not None else ():
        within = x.sizes[axis] - 1 - coordinates[axis] if side else coordinates[axis]
        node = graph.select(graph.test(shape, [within]), node, node_of(fills[axis, side], x.dtype))  # type: ignore[index]
    return array(node, as_copy(x, "A", shape))


def _rolled(node: GraphNode, axis: int, cut: Size) -> GraphNode:
    """So that it starts at `cut`."""
    size = node.shape[axis]
    if shapes.is_static([size, cut]):
        return _join([along(node, axis, size - cut, lambda at: at + cut), along(node, axis, cut, lambda at: at)], axis)
    # Either piece may be empty, which no dynamic axis can be.
    ahead, behind = along(node, axis, size, lambda at: at + cut), along(node, axis, size, lambda at: at + cut - size)
    return graph.select(graph.test(node.shape, [size - cut - 1 - axes(node.shape)[axis]]), ahead, behind, 0.5)


def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.sizes)
    node, shifts = a.node, np.array(as_sizes(shift), object)
    for step, each in np.broadcast(shifts, normalize_axis_tuple(static(axis), a.ndim, allow_duplicate=True)):
        if is_local(size := a.sizes[each]) or is_local(step):
            length = current().flow.larger(size, 1)
            back: Any = array(node_of(as_number(-step), graph.INT64))
            node = _rolled(node, int(each), current().flow.size((back % as_number(length)).node, 0, length - 1))
        elif size > 0 and (cut := -step % size) != 0:
            node = _rolled(node, int(each), cut)
    return array(node, as_copy(a))


def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    """By one count."""
    count, message = as_size(repeats), "repeats may not be negative"
    if not holds(count := changing.positive(count, message, 0) if is_local(count) else count):
        raise ValueError(message)
    a, axis = (a.ravel(), 0) if axis is None else (np.atleast_1d(a), normalize_axis_index(axis, a.ndim or 1))
    count = shapes.extent(count)
    by = current().flow.larger(count, 1) if is_local(count) else 1 if count == 0 else count
    return array(along(a.node, axis, a.sizes[axis] * count, lambda at: at // by))


def _tile(a: Any, reps: Any) -> Any:
    counts, a = as_shape(reps), traced(a)
    sizes, counts = ((1,) * (max(a.ndim, len(counts)) - len(each)) + each for each in (a.sizes, counts))
    shape = tuple(map(operator.mul, sizes, counts))
    wrapped = [at if size == 0 else at % size for at, size in zip(axes(shape), sizes, strict=True)]
    node = graph.reindex(a.node, shape, wrapped[len(shape) - a.ndim :])

    def steps() -> Shape:
        if not all(equal(count, 1) for count in counts):
            return shapes.c_strides(shape)
        return layouts.natural(shape, (a.sizes, layouts.copied(a.sizes, a.steps())))

    return array(node, None if a.in_c_order else steps)


def _resize(a: Any, new_shape: Any) -> Any:
    flat, shape = traced(a).ravel(), as_shape(new_shape)
    if 0 in flat.sizes or 0 in shape:
        return array(graph.const(0, flat.dtype, shape))
    return array(graph.reshape(along(flat.node, 0, shapes.count(shape), lambda at: at % flat.sizes[0]), shape))


def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    a = traced(a)
    if n and (prepend is not None or append is not None):
        edge = _resized(a.sizes, normalize_axis_index(axis, a.ndim), 1)
        parts = [traced(each) for each in (prepend, a, append) if each is not None]
        a = concatenate([each if each.ndim else array(graph.broadcast(each.node, edge)) for each in parts], axis)
    for _ in range(n):
        before = (slice(None),) * normalize_axis_index(axis, a.ndim)
        a = (np.not_equal if a.dtype == bool else np.subtract)(a[*before, 1:], a[*before, :-1])
    return a


def _triangle(sign: int, m: Any, k: int = 0) -> Any:
    if not m.ndim:
        raise TypeError("the array must have at least one axis")
    shape = m.sizes if m.ndim > 1 else m.sizes * 2
    row, column = axes(shape)[-2:]
    wanted = graph.test(shape, [(column - row - as_size(k)) * sign])
    node = graph.select(wanted, graph.broadcast(m.node, shape), graph.const(0, m.dtype))
    return array(node, following(shape, m, array(graph.const(0, m.dtype, shape[-2:]))))  # NumPy's mask is in C order.


TABLE: Table = {
    np.concatenate: concatenate,
    np.stack: _stack,
    np.pad: _pad,
    np.roll: _roll,
    np.tile: _tile,
    np.resize: _resize,
    np.diff: _diff,
    np.vstack: functools.partial(_stacked, np.atleast_2d, 0),
    np.hstack: functools.partial(_stacked, np.atleast_1d, 1),
    np.dstack: functools.partial(_stacked, np.atleast_3d, 2),
    np.column_stack: functools.partial(_stacked, lambda x: x if x.ndim > 1 else x.reshape(-1, 1), 1),
    np.triu: functools.partial(_triangle, 1),
    np.tril: functools.partial(_triangle, -1),
}
