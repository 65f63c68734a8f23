"""`ufunc.reduceat` and `np.repeat` by an array: from stretches of an axis to one element each, and back."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ckw.fusion import graph
from ckw.fusion.algorithms.segments import segments
from ckw.fusion.graph import COMBINE, INT64, packs, shapes
from ckw.fusion.graph.indices import Index, axes, minimum
from ckw.fusion.graph.scatters import ADD, coordinate
from ckw.fusion.mistakes import ELSEWHERE, BadIndexError, BadValueError, unsupported
from ckw.fusion.numpy import reductions, shaping
from ckw.fusion.numpy.along import Algorithm, picked, positions, with_axis
from ckw.fusion.numpy.landing import landed
from ckw.fusion.numpy.lengths import is_sequence, size_operand
from ckw.fusion.tracing.array import Traced, array, node_of, result, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.trace import current
from ckw.ir.types import computed_dtype


def _integers(values: Any) -> Any:
    given = traced(values)
    if given.ndim > 1:
        raise ValueError(f"expected an array with one axis, not {given.ndim}")
    return given.astype(INT64, casting="unsafe" if 0 in given.sizes else "same_kind")


def _definition(x: Traced, starts: Traced, stops: Traced, axis: int, kind: str) -> Traced:
    """Each stretch against the whole axis."""
    shape = (*x.sizes[:axis], *starts.sizes, *x.sizes[axis:])
    at = axes(shape)
    start, stop = (coordinate(graph.reindex(each.node, shape, [at[axis]])) for each in (starts, stops))
    inside = graph.test(shape, [at[axis + 1] - start, stop - 1 - at[axis + 1]])
    terms = graph.reindex(x.node, shape, [*at[:axis], *at[axis + 1 :]])
    return array(graph.reduce(kind, graph.select(inside, terms, graph.identity(kind, x.dtype)), [axis + 1]))


def _meaning(x: Any, starts: Any, stops: Any, axis: int, kind: str) -> Any:
    return COMBINE[kind].reduceat(x, starts.clip(0, x.shape[axis] - 1), axis, x.dtype)


def _no_gradient(*args: Any, **options: Any) -> NoReturn:
    unsupported("the gradient of reduceat", "use np.add.at, with the number of each element's stretch")


_SEGMENTS = Algorithm(segments, _definition, _meaning, _no_gradient)


def _reduceat(ufunc: Any, a: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Traced:
    if ufunc not in reductions.KINDS:
        unsupported(f"np.{ufunc.__name__}.reduceat", ELSEWHERE)
    (x, axis), starts = with_axis(a, axis), _integers(indices)
    final, length = reductions.reduced_dtype(ufunc, x.dtype, dtype and np.dtype(dtype)), size_operand(x.sizes[axis])
    (count,) = starts.sizes
    current().raise_if(((starts < 0) | (starts >= length)).any().node, BadIndexError, "an index is out of bounds")
    shape = (*x.sizes[:axis], count, *x.sizes[axis + 1 :])
    if 0 in shape or 0 in x.sizes:
        return result(graph.const(0, final, shape), out)
    following = array(shaping.along(starts.node, 0, count, lambda at: minimum(at + 1, count - 1)))
    is_last = positions((count,), 0) == size_operand(count - 1)
    stops = np.where(is_last, length, np.maximum(following, starts + 1))
    values = node_of(x.astype(final)[None, ..., None], computed_dtype(final))
    node = _SEGMENTS.call([values, starts.node, node_of(stops)], axis=axis + 1, kind=reductions.KINDS[ufunc])
    return result(graph.cast(graph.reindex(node, shape, [Index(), *axes(shape), Index()]), final), out)


def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    if not isinstance(repeats, Traced) and not is_sequence(repeats):
        return shaping.repeat(a, repeats, axis)
    x: Any = traced(a)
    x, axis = (x.ravel(), 0) if axis is None else (np.atleast_1d(x), normalize_axis_index(axis, x.ndim or 1))
    counts, whole = _integers(repeats), packs.counter(x.sizes[axis])
    if not shapes.fits(counts.sizes, x.sizes[axis : axis + 1]):
        raise ValueError(f"there are {counts.size} counts for {x.shape[axis]} elements")
    counts = array(graph.broadcast(counts.node, x.sizes[axis : axis + 1]))
    if (known := counts.known_values()) is not None:
        owners = traced(np.repeat(np.arange(len(known), dtype=whole), known))
    else:
        current().raise_if((counts < 0).any().node, BadValueError, "repeats may not contain negative values")
        total = current().flow.size(packs.reduce("sum", node_of(np.maximum(counts, 0)), [0]))
        ends, one = counts.cumsum(), graph.const(1, whole, counts.sizes)
        inside = node_of((ends >= 0) & (ends < size_operand(total)))
        owners = landed(graph.const(0, whole, (total,)), one, [coordinate(ends.node)], ADD, inside).cumsum(dtype=whole)
    return picked(x, owners[(..., *[None] * (x.ndim - 1 - axis))][(None,) * axis], axis)


TABLE: Table = {(np.ufunc, "reduceat"): _reduceat, np.repeat: _repeat}
