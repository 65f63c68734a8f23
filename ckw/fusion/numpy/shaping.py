"""NumPy's functions that rearrange elements."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from ckw.fusion import graph
from ckw.fusion.graph import Node, Shape, layouts
from ckw.fusion.graph.indices import Index, address, axes, maximum, minimum
from ckw.fusion.graph.inverse import inside
from ckw.fusion.mistakes import unsupported
from ckw.fusion.tracing.array import (
    Traced,
    array,
    following,
    node_of,
    result,
    supported,
    traced,
)
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import static
from ckw.fusion.tracing.storage import Lens


def stand_in(shape: Shape, axis: int | None = None) -> Any:
    """An array in which an element's address counts its coordinate along one axis. Its memory is never touched."""
    memory = np.empty(1 if axis is None else shape[axis] + 1, np.uint8)
    return as_strided(memory, shape, [int(each == axis) for each in range(len(shape))])


def view_by(function: Callable[..., Any], x: Any, *args: Any, **options: Any) -> Any:
    """Has NumPy itself take the view, once for each axis, and reads that coordinate off the strides."""
    x, args, options = traced(x), static(args), {name: static(value) for name, value in options.items()}
    probes = [stand_in(x.shape, axis) for axis in (None, *range(x.ndim))]
    taken = [function(probe, *args, **options) for probe in probes]
    if taken[0] is probes[0]:
        return x
    several = isinstance(taken[0], list | tuple)
    views = []
    for first, *others in zip(*taken, strict=True) if several else [taken]:
        coordinates = tuple(
            address(axes(first.shape), seen.strides, seen.ctypes.data - probe.ctypes.data) if first.size else Index()
            for probe, seen in zip(probes[1:], others, strict=True)
        )
        views.append(x.viewed(Lens(first.shape, coordinates), first.flags.writeable))
    return views if several else views[0]


_VIEWS = (
    np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.squeeze, np.expand_dims, np.diagonal,
    np.fliplr, np.flipud, np.rot90, np.broadcast_to, sliding_window_view,
    np.split, np.array_split, np.hsplit, np.vsplit,
)  # fmt: skip


def _at_least(function: Callable[..., Any], *arrays: Any) -> Any:
    views = tuple(view_by(function, each) for each in arrays)
    return views[0] if len(views) == 1 else views


def _flip(m: Any, axis: Any = None) -> Any:
    return view_by(np.flip, m, axis) if m.ndim else m[()]


def _broadcast_arrays(*arrays: Any) -> Any:
    parts = [traced(each) for each in arrays]
    shape = np.broadcast_shapes(*(x.shape for x in parts))
    return tuple(
        x if x.shape == shape else x.viewed(Lens(shape, tuple(graph.broadcast_coordinates(x.shape, shape))))
        for x in parts
    )


def _unstack(x: Any, axis: int = 0) -> Any:
    return tuple(np.moveaxis(x, axis, 0))


def reshape(a: Any, shape: Any, order: str | None = "C", *, copy: bool | None = None) -> Any:
    """A view where NumPy's would be one."""
    shape = stand_in(a.shape).reshape(static(shape), order=order).shape
    if layouts.resolved(a.shape, a.steps(), order) == "F":
        return reshape(a.T, shape[::-1], copy=copy).T
    view = Lens(shape, tuple(graph.reshape_coordinates(a.shape, shape)), reshapes=True)
    if not copy and layouts.viewed(a.steps(), shape, view.coordinates) is not None:
        return a.viewed(view)
    if copy is not None and not copy:
        raise ValueError("unable to avoid creating a copy while reshaping")
    return array(view.of(a.node))


def _ravel(a: Any, order: str = "C") -> Any:
    if order in ("K", "k"):
        if any(size > 1 and not step for size, step in zip(a.shape, a.steps(), strict=True)):
            unsupported("order='K' for a broadcast array", "use 'C' or 'F'")
        return _ravel(a.transpose(layouts.order(a.steps())))
    flat = reshape(a, -1, order)
    return flat if flat.size < 2 or flat.steps() == (1,) else array(flat.node)


def along(node: Node, axis: int, size: int, coordinate: Callable[[Index], Index]) -> Node:
    """A reindex of one axis."""
    shape = (*node.shape[:axis], size, *node.shape[axis + 1 :])
    return graph.reindex(node, shape, [coordinate(at) if each == axis else at for each, at in enumerate(axes(shape))])


def _join(nodes: Sequence[Node], axis: int) -> Node:
    """By halves, so that finding an element's piece takes few tests."""
    if len(nodes) == 1:
        return nodes[0]
    a, b = _join(nodes[: len(nodes) // 2], axis), _join(nodes[len(nodes) // 2 :], axis)
    cut, size = a.shape[axis], a.shape[axis] + b.shape[axis]
    a, b = along(a, axis, size, lambda at: at), along(b, axis, size, lambda at: at - cut)
    return graph.select(graph.test(a.shape, [cut - 1 - axes(a.shape)[axis]]), a, b, cut / size)


def concatenate(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [traced(each) if axis is not None else traced(each).ravel() for each in arrays]
    axis = normalize_axis_index(operator.index(axis or 0), parts[0].ndim)
    if len({(each.ndim, each.shape[:axis], each.shape[axis + 1 :]) for each in parts}) > 1:
        raise ValueError(f"shapes {[each.shape for each in parts]} must match except along axis {axis}")
    dtype = np.concatenate([np.empty(0, each.dtype) for each in parts], dtype=dtype, casting=casting).dtype
    nodes = [node_of(each, supported(dtype)) for each in parts]
    node = _join([each for each in nodes if each.shape[axis]] or nodes[:1], axis)
    return result(node, out, following(node.shape, *map(np.copy, parts)))


def _stack(arrays: Any, axis: int = 0, out: Any = None, **options: Any) -> Any:
    parts = [traced(each) for each in arrays]
    if len({each.shape for each in parts}) > 1:
        raise ValueError(f"all input arrays must have the same shape, but have {[each.shape for each in parts]}")
    return concatenate([np.expand_dims(each, axis) for each in parts], axis, out, **options)


def _stacked(lift: Callable[[Any], Any], axis: int, arrays: Any, **options: Any) -> Any:
    parts = [lift(traced(each)) for each in arrays]
    return concatenate(parts, min(axis, parts[0].ndim - 1), **options)


def _mirror(at: Index, size: int, repeats_edge: bool) -> Index:
    period = 2 * size if repeats_edge else 2 * size - 2
    if not period:
        return Index()
    at = maximum(at, -at - repeats_edge) if at.lo > -size and at.hi < period else at % period
    return minimum(at, period - repeats_edge - at)


_EDGES: dict[str, Callable[[Index, int], Index]] = {
    "constant": lambda at, size: at,
    "edge": lambda at, size: minimum(maximum(at, 0), size - 1),
    "wrap": operator.mod,
    "reflect": functools.partial(_mirror, repeats_edge=False),
    "symmetric": functools.partial(_mirror, repeats_edge=True),
}


def _pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in _EDGES:
        unsupported(f"np.pad with mode={mode!r}", f"use one of {', '.join(map(repr, _EDGES))}")
    widths = np.broadcast_to(static(pad_width), (x.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width must be integers of 0 or more, not {pad_width}")
    uniform = not isinstance(constant_values, list | tuple | np.ndarray)
    fills = None if uniform else np.broadcast_to(static(constant_values), (x.ndim, 2))
    node, coordinates = x.node, []
    shape = tuple(size + int(sum(pair)) for size, pair in zip(x.shape, widths, strict=True))
    for axis, (at, size, (before, after)) in enumerate(zip(axes(shape), x.shape, widths.tolist(), strict=True)):
        if mode != "constant" and not size and before + after:
            raise ValueError(f"cannot extend the empty axis {axis} with mode={mode!r}")
        coordinates.append(_EDGES[mode](at - before, size) if size else at - before)
    node = graph.reindex(node, shape, coordinates)
    if mode == "constant" and fills is None:
        node = graph.select(inside(x.shape, shape, coordinates), node, node_of(constant_values, x.dtype))
    for axis, side in itertools.product(range(x.ndim), range(2)) if fills is not None else ():
        within = x.shape[axis] - 1 - coordinates[axis] if side else coordinates[axis]
        node = graph.select(graph.test(shape, [within]), node, node_of(fills[axis, side], x.dtype))  # type: ignore[index]
    return array(node, layouts.copied(shape, x.steps(), layouts.resolved(x.shape, x.steps(), "A")))


def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    node = a.node
    for step, each in np.broadcast(static(shift), normalize_axis_tuple(static(axis), a.ndim, allow_duplicate=True)):
        size = a.shape[each]
        if size and (cut := -int(step) % size):
            node = _join(
                [
                    along(node, each, size - cut, functools.partial(operator.add, cut)),
                    along(node, each, cut, lambda at: at),
                ],
                each,
            )
    return array(node, layouts.copied(a.shape, a.steps()))


def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    if isinstance(repeats, Traced) or np.ndim(repeats := static(repeats)):
        unsupported("np.repeat with an array of counts", "give one count, or use np.take")
    if (count := operator.index(repeats)) < 0:
        raise ValueError("repeats may not be negative")
    a, axis = (a.ravel(), 0) if axis is None else (np.atleast_1d(a), normalize_axis_index(axis, a.ndim or 1))
    return array(along(a.node, axis, a.shape[axis] * count, lambda at: at // max(count, 1)))


def _tile(a: Any, reps: Any) -> Any:
    counts = np.broadcast_shapes(static(reps))
    a = traced(a)
    sizes, counts = ((1,) * (max(a.ndim, len(counts)) - len(each)) + each for each in (a.shape, counts))
    shape = tuple(map(operator.mul, sizes, counts))
    wrapped = [at % max(size, 1) for at, size in zip(axes(shape), sizes, strict=True)]
    node = graph.reindex(a.node, shape, wrapped[len(shape) - a.ndim :])
    return array(node, following(shape, np.copy(a)) if {*counts} == {1} else None)


def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    for _ in range(n):
        before = (slice(None),) * normalize_axis_index(axis, a.ndim)
        a = (np.not_equal if a.dtype == bool else np.subtract)(a[*before, 1:], a[*before, :-1])
    return a


def _triangle(sign: int, m: Any, k: int = 0) -> Any:
    shape = m.shape if m.ndim > 1 else m.shape * 2
    row, column = axes(shape)[-2:]
    wanted = graph.test(shape, [(column - row - operator.index(k)) * sign])
    node = graph.select(wanted, graph.broadcast(m.node, shape), graph.const(0, m.dtype))
    return array(node, following(shape, m, array(graph.const(0, m.dtype, shape[-2:]))))  # NumPy's mask is in C order.


TABLE: Table = {
    np.flip: _flip,
    np.broadcast_arrays: _broadcast_arrays,
    np.unstack: _unstack,
    np.reshape: reshape,
    np.ravel: _ravel,
    np.concatenate: concatenate,
    np.stack: _stack,
    np.pad: _pad,
    np.roll: _roll,
    np.repeat: _repeat,
    np.tile: _tile,
    np.diff: _diff,
    np.vstack: functools.partial(_stacked, np.atleast_2d, 0),
    np.hstack: functools.partial(_stacked, np.atleast_1d, 1),
    np.dstack: functools.partial(_stacked, np.atleast_3d, 2),
    np.column_stack: functools.partial(_stacked, lambda x: x if x.ndim > 1 else x.reshape(-1, 1), 1),
    np.triu: functools.partial(_triangle, 1),
    np.tril: functools.partial(_triangle, -1),
    **{each: functools.partial(view_by, each) for each in _VIEWS},
    **{each: functools.partial(_at_least, each) for each in (np.atleast_1d, np.atleast_2d, np.atleast_3d)},
}
