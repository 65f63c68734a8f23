"""NumPy's running sums and products, and `ufunc.accumulate`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.algorithms.scan import neutral, scan
from ckw.fusion.graph import COMBINE, DType, inverse, shapes
from ckw.fusion.graph.indices import axes
from ckw.fusion.mistakes import unsupported
from ckw.fusion.numpy.along import Algorithm, all_pairs, picked, positions, with_axis
from ckw.fusion.tracing.array import Traced, array, as_copy, has_shape, result, supported, traced
from ckw.fusion.tracing.handlers import Table
from ckw.ir.types import kind_of

_BITWISE = {np.logical_and: np.bitwise_and, np.logical_or: np.bitwise_or, np.logical_xor: np.bitwise_xor}
_EXTREMES = (np.maximum, np.minimum, np.fmax, np.fmin)
_EXPONENTIALS = {np.logaddexp: (np.exp, np.log), np.logaddexp2: (np.exp2, np.log2)}
_UFUNCS = (np.add, np.multiply, *_EXTREMES, *_BITWISE, *_BITWISE.values(), *_EXPONENTIALS)


def _total(ufunc: Any, terms: Any) -> Any:
    """`ufunc.reduce` over the last axis, in the reductions that the graph has."""
    if ufunc in COMBINE.values():
        initial = neutral(ufunc, terms.dtype) if ufunc.identity is None else None  # The axis may turn out empty.
        return ufunc.reduce(terms, -1, terms.dtype, initial=initial)
    if ufunc in (np.fmax, np.fmin):
        plain, nan = np.maximum if ufunc is np.fmax else np.minimum, terms != terms
        extreme = _total(plain, np.where(nan, neutral(plain, terms.dtype), terms))
        return np.where(nan.all(-1), _total(np.add, terms), extreme)
    if ufunc in _EXPONENTIALS:
        (exp, log), largest = _EXPONENTIALS[ufunc], _total(np.maximum, terms)
        return np.where(np.isfinite(largest), largest + log(exp(terms - largest[..., None]).sum(-1)), largest)
    place = positions((*terms.sizes[:-1], 8 * terms.itemsize, 1), -2).astype(np.uint64)
    bits = terms.astype(np.uint64)[..., None, :] >> place & 1
    bit = _total({np.bitwise_xor: np.add, np.bitwise_or: np.maximum, np.bitwise_and: np.minimum}[ufunc], bits) & 1
    return (bit << place[..., 0]).sum(-1).astype(terms.dtype)


def _definition(x: Traced, axis: int, ufunc: np.ufunc, dtype: DType) -> Any:
    if 0 in x.sizes:
        return x.astype(dtype)
    terms = all_pairs(x.astype(dtype), axis)[1]
    own, *_, other = axes(terms.sizes)[axis:]
    start = graph.const(neutral(ufunc, dtype), dtype)
    return _total(ufunc, array(graph.select(graph.test(terms.sizes, [own - other]), terms.node, start)))


def _from_the_end(x: Any, axis: int) -> Any:
    return np.flip(np.flip(x, axis).cumsum(axis), axis)


def _of_product(g: Traced, x: Traced, axis: int) -> Any:
    """The first zero of a line counts as 1 in its own gradient, and is a factor of those after it."""
    zeros = (x == 0).cumsum(axis)
    is_first = (x == 0) & (zeros == 1)
    rest = np.where(is_first, 1, x)
    terms = g * rest.cumprod(axis)
    zero = np.where(is_first, x, 0).sum(axis, keepdims=True)
    others = _from_the_end(np.where(zeros > 0, terms * zero, terms), axis) / np.where(x == 0, 1, x)
    return np.where(is_first, _from_the_end(terms, axis), others)


def _gradient(g: Traced, x: Traced, axis: int, ufunc: np.ufunc, dtype: DType) -> tuple[Any]:
    x = x.astype(dtype)
    if ufunc in _EXTREMES:
        holds = np.where(x == ufunc.accumulate(x, axis), positions(x.sizes, axis), 0)
        return (array(inverse.transpose(picked(x, np.maximum.accumulate(holds, axis), axis).node, g.node)),)
    if ufunc not in (np.add, np.multiply):
        unsupported(f"the gradient of np.{ufunc.__name__}.accumulate", "write it with np.cumsum")
    return (_from_the_end(g, axis) if ufunc is np.add else _of_product(g, x, axis),)


_SCAN = Algorithm(scan, _definition, lambda x, axis, ufunc, dtype: ufunc.accumulate(x, axis, dtype), _gradient)


def _accumulate(ufunc: Any, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    if ufunc not in _UFUNCS:
        unsupported(f"np.{ufunc.__name__}.accumulate", "write it as a loop")
    x, out = traced(array), out[0] if isinstance(out, tuple) else out
    if not x.ndim:
        raise TypeError("cannot accumulate on a scalar")
    if axis is None and x.ndim > 1:
        raise ValueError("accumulate does not allow multiple axes")
    x, axis = with_axis(x, axis[0] if isinstance(axis, tuple) and len(axis) == 1 else axis)
    if out is not None and not has_shape(out, x.sizes):
        raise ValueError(f"out must be an array of shape {shapes.examples(x.sizes)}")
    final = supported(
        ufunc.accumulate(np.ones(1, x.dtype), 0, dtype, out if out is None else np.ones(1, out.dtype)).dtype
    )
    narrow = x if np.can_cast(x.dtype, final) else x.astype(final)  # The kernel widens it as it loads.
    node = _SCAN(narrow, axis, ufunc=_BITWISE.get(ufunc, ufunc), dtype=final).node
    return result(node, out, as_copy(x))


def _running(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return _accumulate(ufunc, *with_axis(np.atleast_1d(traced(a)), axis), dtype, out)


def _skipping_nan(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    x = traced(a)
    return _running(ufunc, np.where(x != x, ufunc.identity, x) if kind_of(x.dtype) in "fc" else x, axis, dtype, out)


def _cumulative(
    ufunc: np.ufunc, x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Any:
    x = np.atleast_1d(traced(x))
    if axis is None and x.ndim > 1:
        raise ValueError("an array of more than one dimension needs `axis`")
    if not include_initial:
        return _running(ufunc, x, axis, dtype, out)
    x, axis = with_axis(x, axis)
    widths = [(int(each == axis), 0) for each in range(x.ndim)]
    padded = np.pad(x, widths, constant_values=ufunc.identity)
    return _running(ufunc, padded, axis, dtype, out)


TABLE: Table = {
    (np.ufunc, "accumulate"): _accumulate,
    np.cumsum: functools.partial(_running, np.add),
    np.cumprod: functools.partial(_running, np.multiply),
    np.nancumsum: functools.partial(_skipping_nan, np.add),
    np.nancumprod: functools.partial(_skipping_nan, np.multiply),
    np.cumulative_sum: functools.partial(_cumulative, np.add),
    np.cumulative_prod: functools.partial(_cumulative, np.multiply),
}
