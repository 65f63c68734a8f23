"""NumPy's reductions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, COMBINE, INT64, GraphNode, MapFunction, MicroOp, layouts, packs, shapes
from ckw.fusion.graph.indices import Data, Index, address, as_index, axes
from ckw.fusion.mistakes import ELSEWHERE, BadValueError, unsupported
from ckw.fusion.numpy.applied import apply
from ckw.fusion.numpy.derivatives import length
from ckw.fusion.numpy.special import logsumexp
from ckw.fusion.numpy.views import broadcast_to, rearranged
from ckw.fusion.tracing.array import Traced, array, has_shape, node_of, result, supported, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import Number, as_number, static
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size, is_local, prefer, tentatively
from ckw.ir.types import computed_dtype, kind_of

_BLOCK = 4096
KINDS: dict[Any, str] = {ufunc: kind for kind, ufunc in COMBINE.items()} | {
    np.logical_or: "max",
    np.logical_and: "min",
}


def _log_sum(x: Any, **options: Any) -> Any:
    x = x.astype(np.logaddexp.resolve_dtypes((x.dtype, x.dtype, None))[0])
    return logsumexp(x, **options)


def _last_of_scan(ufunc: np.ufunc, x: Any, axis: Any, keepdims: bool) -> Any:
    over = _axes(x, axis)
    for each in over:
        start = np.full_like(
            x, np.array(ufunc.identity).astype(x.dtype), shape=(*x.shape[:each], 1, *x.shape[each + 1 :])
        )
        x = ufunc.accumulate(np.concatenate([start, x], each), each)[*[slice(None)] * each, -1:]
    return x if keepdims else x.squeeze(over)


_COMPOSED: dict[Any, Any] = {
    **{each: functools.partial(_last_of_scan, each) for each in (np.bitwise_and, np.bitwise_or, np.bitwise_xor)},
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
    np.logaddexp: _log_sum,
    np.logical_xor: lambda x, **options: np.count_nonzero(x, **options) % 2 == 1,
}


def _axes(x: Traced, axis: Any) -> tuple[int, ...]:
    if axis is None or (not x.sizes and axis in (0, -1)):
        return tuple(range(x.ndim))
    return tuple(normalize_axis_tuple(static(axis), x.ndim))


def _is_empty(size: Size) -> bool:
    """Where that is an error. One that changes within the call is checked then."""
    if is_local(size):
        current().flow.require([size - 1], BadValueError, "zero-size array to a reduction which has no identity")
        return False
    return size < 1


def _finish(node: GraphNode, x: Traced, over: Sequence[int], keepdims: bool, out: Any) -> Traced:
    """The result is laid out as `x` is."""
    shape = tuple(1 if axis in over else size for axis, size in enumerate(x.sizes))
    node = graph.reshape(node, shape) if keepdims else node
    if out is not None and not has_shape(out[0] if isinstance(out, tuple) else out, node.shape):
        raise ValueError(f"out must be an array of shape {shapes.examples(node.shape)}")

    def steps() -> graph.Shape:
        kept = tuple(step for axis, step in enumerate(x.steps()) if keepdims or axis not in over)
        return layouts.natural(node.shape, (node.shape, kept))

    return result(node, out, None if x.in_c_order else steps)


@functools.lru_cache(maxsize=1024, typed=True)
def reduced_dtype(ufunc: np.ufunc, own: graph.DType, wanted: graph.DType | None) -> graph.DType:
    return supported(ufunc.reduce(np.ones(1, own), dtype=wanted).dtype)


def reduce(
    ufunc: Any,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Traced:
    if ufunc in _COMPOSED and dtype is None and initial is None and where is True:
        return result(_COMPOSED[ufunc](traced(a), axis=axis, keepdims=keepdims).node, out)
    if ufunc not in KINDS:
        unsupported(f"np.{ufunc.__name__}.reduce", ELSEWHERE)
    x, kind = traced(a), KINDS[ufunc]
    over = _axes(x, axis)
    if (
        ufunc.identity is None
        and initial is None
        and (where is not True or any(_is_empty(x.sizes[axis]) for axis in over))
    ):
        raise ValueError(f"zero-size array or `where` in reduction operation {ufunc.__name__} which has no identity")
    dtype = reduced_dtype(ufunc, x.dtype, None if dtype is None else np.dtype(dtype))
    node = node_of(x, dtype)
    if where is not True:
        node = graph.select(node_of(broadcast_to(traced(where), x.sizes), BOOL), node, graph.identity(kind, dtype))
    node = packs.reduce(kind, node, over)
    return _finish(
        node if initial is None else graph.combine(kind, [node, node_of(initial, dtype)]), x, over, keepdims, out
    )


def _typed(ufunc: np.ufunc, a: Any, axis: Any = None, *args: Any, **options: Any) -> Traced:
    return reduce(ufunc, a, axis, *args, **options)


def _untyped(ufunc: np.ufunc, a: Any, axis: Any = None, *args: Any, **options: Any) -> Traced:
    return reduce(ufunc, a, axis, None, *args, **options)


def _averaged(x: Traced, dtype: Any) -> tuple[GraphNode, graph.DType]:
    """The values in the dtype that they are summed in, and the dtype of their mean."""
    final = supported(dtype if dtype is not None else x.dtype if kind_of(x.dtype) in "fc" else np.float64)
    return graph.cast(node_of(x, final), computed_dtype(final)), final


def _mean(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Traced:
    values, final = _averaged(x := traced(a), dtype)
    over = _axes(x, axis)
    count = as_number(shapes.count([x.sizes[axis] for axis in over]))
    total = packs.reduce("sum", values, over)
    wide = total.dtype if kind_of(total.dtype) in "fc" else supported(np.float64)
    mean = graph.apply(MapFunction(np.divide), wide, graph.cast(total, wide), node_of(count, wide))
    return _finish(graph.cast(mean, final), x, over, keepdims, out)


def squared_size(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def _spread(
    root: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    correction: Any = None,
) -> Traced:
    if traced(a).dtype.kind == "c" and dtype is not None and np.dtype(dtype).kind != "c":
        unsupported("the spread of complex numbers in a real dtype", "leave dtype= out")
    values, final = _averaged(traced(a), dtype)
    over = _axes(x := array(values), axis)
    gap = x - _mean(x, over, keepdims=True)
    count = as_number(shapes.count([x.sizes[axis] for axis in over])) - static(
        ddof if correction is None else correction
    )
    squares = squared_size(gap)
    divisor = np.maximum(array(node_of(count, squares.dtype)), 0) if type(count) is Number else float(max(count, 0))
    variance = squares.sum(over) / divisor
    final = squares.dtype if final.kind == "c" and dtype is None else final
    return _finish(node_of(apply(length, variance) if root else variance, final), traced(a), over, keepdims, out)


def _first_extreme(ufunc: np.ufunc, x: Traced, over: Sequence[int]) -> GraphNode:
    """The least position that holds the extreme value, or a NaN."""
    found = x == reduce(ufunc, x, over, keepdims=True)
    sizes = tuple(x.sizes[axis] for axis in over)
    dtype = np.dtype(np.int32 if prefer(2**31 - 1 - shapes.count(sizes)) else np.int64)
    position = address([axes(x.sizes)[axis] for axis in over], shapes.c_strides(sizes))
    numbered = graph.make(MicroOp.INDEX, dtype, x.sizes, indices=[position])
    found = found | (x != x) if kind_of(x.dtype) in "fc" else found
    return graph.cast(
        graph.reduce("min", graph.select(found.node, numbered, graph.identity("min", dtype)), over), INT64
    )


def _by_blocks(ufunc: np.ufunc, rows: Traced) -> GraphNode:
    """Reads a long last axis once to find the right block, and then only that block again."""
    *batch, length = rows.sizes
    last, neutral = [len(batch)], graph.identity(KINDS[ufunc], rows.dtype)

    def block(shape: graph.Shape, number: Index) -> Traced:
        at = [*axes(shape)[: len(batch)], number * _BLOCK + axes(shape)[-1]]
        return array(
            graph.select(graph.test(shape, [length - 1 - at[-1]]), graph.reindex(rows.node, shape, at), neutral)
        )

    shape = (*batch, (length + _BLOCK - 1) // _BLOCK, _BLOCK)
    best = _first_extreme(ufunc, reduce(ufunc, block(shape, axes(shape)[-2]), -1), last)
    spread = graph.broadcast(graph.reshape(best, (*batch, 1)), (*batch, _BLOCK))
    inside = _first_extreme(ufunc, block(spread.shape, as_index(Data(spread))), last)
    return node_of(array(best) * _BLOCK + array(inside))


def _position(ufunc: np.ufunc, a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Traced:
    x = traced(a)
    over = _axes(x, axis if axis is None else operator.index(axis))
    long = 0 not in x.sizes and prefer(shapes.count([x.sizes[each] for each in over]) - 16 * _BLOCK)
    if long:
        rows = x.reshape(-1) if axis is None else rearranged(np.moveaxis, x, over[0], -1)
        long = rows.storage is x.storage and tentatively(rows.steps)[0][-1] in (1, -1)
    node = _by_blocks(ufunc, rows) if long else _first_extreme(ufunc, x, over)
    return _finish(node, array(x.node), over, keepdims, out)  # NumPy gives positions in C order.


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = x if np.issubdtype(x.dtype, np.inexact) else x.astype(np.float64)
    over = _axes(x, axis)
    if ord is None or ord == (2 if len(over) == 1 else "fro"):
        return apply(length, squared_size(x).sum(over, keepdims=keepdims))
    size, ord = abs(x), static(ord)
    if len(over) == 2 and ord in (1, -1, math.inf, -math.inf):
        sums = size.sum(over[abs(ord) != 1], keepdims=True)
        return (np.max if ord > 0 else np.min)(sums, over, keepdims=keepdims)
    if len(over) == 2 and ord in (2, -2, "nuc"):
        values = np.linalg.svdvals(np.moveaxis(x, over, (-2, -1)))
        found = values.sum(-1) if ord == "nuc" else values[..., 0 if ord == 2 else -1][()]
        return np.expand_dims(found, over) if keepdims else found
    if len(over) != 1 or isinstance(ord, str):
        raise ValueError(f"there is no norm of order {ord!r} over {len(over)} axes")
    if abs(ord) == math.inf:
        return (np.max if ord > 0 else np.min)(size, over, keepdims=keepdims)
    total = ((size != 0).astype(size.dtype) if ord == 0 else size if ord == 1 else size**ord).sum(
        over, keepdims=keepdims
    )
    return total if ord in (0, 1) else total ** (1 / ord)


TABLE: Table = {
    (np.ufunc, "reduce"): reduce,
    np.mean: _mean,
    np.linalg.norm: _norm,
    np.sum: functools.partial(_typed, np.add),
    np.prod: functools.partial(_typed, np.multiply),
    np.max: functools.partial(_untyped, np.maximum),
    np.amax: functools.partial(_untyped, np.maximum),
    np.min: functools.partial(_untyped, np.minimum),
    np.amin: functools.partial(_untyped, np.minimum),
    np.any: functools.partial(_untyped, np.logical_or),
    np.all: functools.partial(_untyped, np.logical_and),
    np.ptp: lambda a, axis=None, keepdims=False: a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims),
    np.count_nonzero: lambda a, axis=None, keepdims=False: a.astype(bool).sum(axis, keepdims=keepdims),
    np.trace: lambda a, offset=0, axis1=0, axis2=1, dtype=None: a.diagonal(offset, axis1, axis2).sum(-1, dtype),
    np.var: functools.partial(_spread, False),
    np.std: functools.partial(_spread, True),
    np.argmax: functools.partial(_position, np.maximum),
    np.argmin: functools.partial(_position, np.minimum),
}
