"""Histograms. Each value falls in the very bin that NumPy gives it, since the edges are rounded as NumPy's are."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import INT64, DType, evaluate, packs, shapes
from ckw.fusion.graph.scatters import ADD, coordinate
from ckw.fusion.mistakes import BadValueError, unsupported
from ckw.fusion.numpy.elementwise import common_dtype
from ckw.fusion.numpy.landing import landed
from ckw.fusion.numpy.lengths import size_operand
from ckw.fusion.tracing.array import Traced, array, node_of, supported, traced, weak
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import as_size, is_number, is_on_device
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size, equal, holds, is_local
from ckw.ir.types import computed_dtype, kind_of

_FLOAT64 = np.dtype(np.float64)
# Comparing a value with this many edges is quicker than searching them.
_FEW_EDGES = 16


@dataclass(frozen=True)
class _Binned:
    """Each value's bin, which counts only where it is `inside`."""

    edges: Any
    bins: Any
    inside: Any


def _condition(value: Any) -> Any:
    """As an array, if only the device has it."""
    return traced(value) if is_on_device(value) else value


def _refuse(wrong: Any, message: str) -> None:
    """At once, if that needs no values that may change between calls."""
    if isinstance(wrong := _condition(wrong), Traced):
        if evaluate.needs(node := node_of(wrong.any())) != [] or evaluate.symbols_in(node):
            return current().raise_if(node, BadValueError, message)
        wrong = evaluate.evaluate(node, {})
    if wrong:
        raise ValueError(message)
    return None


def _either(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b)[()] if isinstance(condition, Traced) else a if condition else b


def _outer_edges(x: Any, limits: Any) -> tuple[Any, Any]:
    """They are Python's numbers if they were given so, and then take the values' dtype."""
    if limits is not None:
        low, high = (each if is_number(each) else traced(each)[()] for each in limits)
        _refuse(low > high, "max must be larger than min in range parameter")
    elif not is_local(x.sizes[0]) and equal(x.sizes[0], 0):
        low, high = 0, 1
    else:
        low, high = (array(packs.reduce(kind, x.node, [0]))[()] for kind in ("min", "max"))
        low, high = _either(low > high, 0, low), _either(low > high, 1, high)
    _refuse(~(np.isfinite(low) & np.isfinite(high)), "the range of the bins is not finite")
    if isinstance(is_point := _condition(low == high), Traced):
        shared = _inexact(common_dtype(low, high))
        low, high = (array(node_of(each, shared)) if weak(each) else each for each in (low, high))
    return _either(is_point, low - 0.5, low), _either(is_point, high + 0.5, high)


def _evenly(x: Any, count: Size, limits: Any, follows_values: bool) -> _Binned:
    """The edges have the dtype of the limits, or if it `follows_values`, that of the limits and the values."""
    if not holds(count - 1):
        raise ValueError("`bins` must be positive, when an integer")
    low, high = _outer_edges(x, limits)
    spaced = _inexact(common_dtype(low, high))
    final = _inexact(common_dtype(low, high, x)) if follows_values else spaced
    first, last = (array(node_of(each, spaced)) for each in (low, high))
    steps = array(node_of(size_operand(count), spaced))
    step = (last - first) / steps

    def edge(number: Any) -> Any:
        return (number.astype(spaced) * step + first).astype(final)

    number = array(packs.numbered((count + 1,)))
    edges = np.where(number == size_operand(count), last.astype(final), edge(number))
    if follows_values:
        _refuse(edges[:-1] >= edges[1:], "too many bins for the data's range")
    inside = (x >= low) & (x <= high) if follows_values else (x >= first) & (x <= last)
    values = x.astype(final if follows_values else common_dtype(x, edges))
    wide, whole = computed_dtype(values.dtype), packs.counter(count + 1)
    start, top = edges[0].astype(wide), array(node_of(size_operand(count - 1), whole))
    scaled = (values.astype(wide) - start) / (edges[-1].astype(wide) - start) * steps.astype(wide)
    guess = np.minimum(np.where(inside, scaled, 0).astype(whole), top)
    return _Binned(edges, guess - (values < edge(guess)) + ((values >= edge(guess + 1)) & (guess < top)), inside)


def _inexact(dtype: DType) -> DType:
    return dtype if kind_of(dtype) == "f" else _FLOAT64


def _between(x: Any, edges: Any) -> _Binned:
    if edges.ndim != 1:
        raise ValueError("`bins` must be 1d, when an array")
    _refuse(edges[:-1] > edges[1:], "`bins` must increase monotonically, when an array")
    (count,) = edges.sizes
    if isinstance(count, int) and count <= _FEW_EDGES:
        bins = sum((x >= edges[at] for at in range(1, count - 1)), np.zeros_like(x, np.int32))
    else:
        bins = np.searchsorted(edges[1:-1], x, "right")
    return _Binned(edges, bins, (x >= edges[0]) & (x <= edges[-1]))


def _binned(x: Any, bins: Any, limits: Any, follows_values: bool = False) -> _Binned:
    if isinstance(bins, str):
        unsupported("a rule for the number of bins", "give their number or their edges")
    if x.dtype.kind == "c":
        unsupported("a histogram of complex numbers", "give it their real or imaginary parts")
    x = x.astype(np.uint8) if x.dtype == bool else x
    return _between(x, traced(bins)) if np.ndim(bins) else _evenly(x, as_size(bins), limits, follows_values)


def _totals(axes: Sequence[_Binned], weights: Any, dtype: DType) -> Any:
    shape = tuple(each.edges.sizes[0] - 1 for each in axes)
    inside = functools.reduce(operator.and_, [each.inside for each in axes]).node
    terms = graph.broadcast(node_of(1 if weights is None else weights, dtype), inside.shape)
    return landed(graph.const(0, dtype, shape), terms, [coordinate(each.bins.node) for each in axes], ADD, inside)


def _flat_weights(weights: Any, x: Traced) -> Any:
    if weights is not None and not shapes.same(traced(weights).sizes, x.sizes):
        raise ValueError("weights should have the same shape as the values")
    return weights if weights is None else traced(weights).ravel()


def _histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    weights = _flat_weights(weights, x := traced(a))
    found = _binned(x.ravel(), bins, range, True)
    final = INT64 if weights is None else weights.dtype
    summed = supported(np.result_type(final, np.float64)) if kind_of(final) in "fc" else INT64
    totals = _totals([found], weights, summed).astype(final)
    return totals / np.diff(found.edges).astype(float) / totals.sum() if density else totals, found.edges


def _bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    return _binned(traced(a).ravel(), bins, range, True).edges


def _histogramdd(sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if isinstance(sample, list | tuple):
        columns = [traced(each) for each in sample]
        columns = [each.astype(common_dtype(*columns)) for each in columns]
    else:
        columns = [*traced(sample).T] if traced(sample).ndim == 2 else [traced(sample)]
    if not all(each.ndim == 1 and shapes.same(each.sizes, columns[0].sizes) for each in columns):
        raise ValueError("the coordinates must be arrays of one length")
    bins, limits = [bins] * len(columns) if is_number(bins) else bins, [None] * len(columns) if range is None else range
    if not len(bins) == len(limits) == len(columns):
        raise ValueError("bins and range must have one entry for each dimension")
    found = [*map(_binned, columns, bins, limits)]
    weights = _flat_weights(weights, columns[0])
    totals = _totals(found, weights, INT64 if weights is None else _FLOAT64).astype(float)
    if density:
        whole = totals.sum()
        for axis, each in enumerate(found):
            totals = totals / np.diff(each.edges)[(..., *[None] * (len(found) - 1 - axis))]
        totals = totals / whole
    return totals, [each.edges for each in found]


def _histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    shared = not is_number(bins) and len(bins) != 2
    totals, edges = _histogramdd([x, y], [bins, bins] if shared else bins, range, density, weights)
    return totals, *edges


TABLE: Table = {
    np.histogram: _histogram,
    np.histogram_bin_edges: _bin_edges,
    np.histogram2d: _histogram2d,
    np.histogramdd: _histogramdd,
}
