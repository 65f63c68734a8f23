"""NumPy's functions that make an array: from a traced one, or from numbers of which one is dynamic.

They give NumPy's values bit for bit, and are `unsupported` where they could not promise that.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import INT64, DType, GraphNode, MicroOp, Shape, layouts, shapes
from ckw.fusion.graph.indices import Index, axes
from ckw.fusion.mistakes import BadValueError, unsupported
from ckw.fusion.numpy.lengths import as_shape, size_operand
from ckw.fusion.tracing.array import Traced, array, node_of, result, supported, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import Number, as_size
from ckw.fusion.tracing.trace import current
from ckw.ir.arguments import element_type
from ckw.ir.sizes import Size, equal, holds, is_local
from ckw.ir.types import kind_of

_FLOAT64 = np.dtype(np.float64)


def _in_order(node: GraphNode, order: Any) -> Traced:
    np.empty(0, order=order)  # NumPy judges it.
    if order in ("F", "f"):
        return array(node, layouts.copied(node.shape, (), "F"))
    return array(node)


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Traced:
    fill = node_of(fill_value, None if dtype is None else supported(dtype))
    filled = array(graph.const(0, fill.dtype, as_shape(shape)))
    filled.assign(fill)
    return _in_order(filled.node, order)


def _filled_with(value: int, shape: Any, dtype: Any = None, order: Any = "C") -> Traced:
    return _in_order(graph.const(value, supported(dtype), as_shape(shape)), order)


def counting(shape: Shape, axis: int = 0) -> Any:
    """Each element's coordinate along an axis."""
    if 0 in shape or shape[axis] == 1:
        return array(graph.const(0, INT64, shape))
    return array(graph.make(MicroOp.INDEX, INT64, shape, indices=[axes(shape)[axis]]))


def _whole(value: Any) -> Size:
    if isinstance(value, int | np.integer) or (type(value) is Traced and value.dtype.kind in "iu"):
        return as_size(value)
    if type(value) is Number or not isinstance(value, float | np.floating) or not float(value).is_integer():
        unsupported("np.arange of anything but whole numbers", "scale a range of whole numbers")
    if not value and np.signbit(value):
        unsupported("np.arange with -0.0", "use 0.0")
    return int(value)


def _check_exact(dtype: DType, *values: Size) -> None:
    """NumPy steps through a range in its own dtype, which must hold these for that to be plain counting."""
    if kind_of(dtype) == "f":
        most = 2 ** (element_type(dtype).finfo.nmant + 1)
        least = -most
    else:
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    known = [each for each in values if dtype.itemsize < 8 or not is_local(each)]  # No array is as long as that.
    if not all(holds(each - least) and holds(most - each) for each in known):
        unsupported(f"a range that {dtype} cannot hold", "use a wider dtype")


def _arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Traced:
    if stop is None:
        start, stop = None, start
    given = (0 if start is None else start, stop, 1 if step is None else step)
    first, end, stride = map(_whole, given)
    final = supported(
        np.result_type(INT64, *(getattr(each, "dtype", each.__class__) for each in given)) if dtype is None else dtype
    )
    if equal(stride, 0):
        raise ZeroDivisionError("division by zero")
    sign = 1 if holds(stride) else -1
    length = (shapes.extent((end - first) * sign) - 1) // (stride * sign) + 1
    _check_exact(INT64 if not any(isinstance(each, float | np.floating) for each in given) else _FLOAT64, first, end)
    if kind_of(final) != "f" or (first, stride) != (0, 1):
        _check_exact(final, first, first + stride, stride, end - sign, (end - first) * sign - 1)
    values = counting((length,))
    values = values if stride == 1 else values * size_operand(stride)
    return array(node_of(values if first == 0 else values + size_operand(first), final))


def _band(N: Any, M: Any, k: Any, dtype: Any, signs: tuple[int, ...]) -> GraphNode:
    """Ones where `(row - column + k) * sign` is at least 0 for each sign."""
    shape, dtype = as_shape((N, N if M is None else M)), supported(dtype)
    below: Index = axes(shape)[0] - axes(shape)[1] + as_size(k)
    wanted = graph.test(shape, [below * sign for sign in signs])
    return graph.broadcast(graph.select(wanted, graph.const(1, dtype), graph.const(0, dtype)), shape)


def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: Any = "C") -> Traced:
    return _in_order(_band(N, M, k, dtype, (1, -1)), order)


def _identity(n: Any, dtype: Any = None) -> Traced:
    return _eye(n, dtype=dtype)


def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Traced:
    rows, columns = (shapes.extent(as_size(each)) for each in (N, N if M is None else M))
    return array(_band(rows, columns, k, dtype, (1,)))


def _indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    shape, final = as_shape(tuple(dimensions)), supported(dtype)
    if kind_of(final) != "f":
        _check_exact(final, 1, *(size - 1 for size in shape if size != 0))
    thin = [tuple(size if each == axis else 1 for each in range(len(shape))) for axis, size in enumerate(shape)]
    parts = tuple(counting(own if sparse else shape, axis).astype(final) for axis, own in enumerate(thin))
    return parts if sparse else np.stack(parts)


def _from_items(items: Any, dtype: DType | None) -> Traced:
    """Nested sequences as a new array. Given a dtype, each item is converted straight to it."""
    if type(items) not in (list, tuple) or not items:
        return array(node_of(items, dtype))
    return array(node_of(np.stack([_from_items(each, dtype) for each in items])))


def _from_iterable(iter: Any, dtype: Any, count: Any = -1) -> Any:
    made: Any = _converted(iter, dtype, copy=True)
    if made.ndim != 1 or made.shape[0] < count:
        raise ValueError("the iterator must give numbers, and at least `count` of them")
    return made[:count] if count >= 0 else made


def _require(a: Any, dtype: Any = None, requirements: Any = None) -> Any:
    wanted = {each[0].upper() for each in requirements or ()}
    order = "F" if "F" in wanted else "C" if "C" in wanted else None
    return _converted(a, dtype, order, copy="O" in wanted or ("W" in wanted and not traced(a).writeable) or None)


def _finite(a: Any, dtype: Any = None, order: Any = None) -> Any:
    made = _converted(a, dtype, order)
    current().raise_if((~np.isfinite(made)).any().node, BadValueError, "array must not contain infs or NaNs")
    return made


def _scalar(kind: type, value: Any) -> Any:
    """`np.float32(value)` and its like."""
    return result(node_of(value, supported(kind)))


def _converted(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None, ndmin: int = 0) -> Any:
    if type(a) is not Traced:
        if copy is False:
            raise ValueError("Unable to avoid copy while creating an array as requested")
        a, copy = _from_items(a, None if dtype is None else supported(dtype)), None
    a = array(a.node) if a.is_scalar else a
    made = a.astype(a.dtype if dtype is None else dtype, order or "K", copy=bool(copy))
    if copy is False and made is not a:
        raise ValueError("Unable to avoid copy while creating an array as requested")
    return made[(None,) * (ndmin - a.ndim)] if ndmin > a.ndim else made


TABLE: Table = {
    np.asarray: _converted,
    np.asanyarray: _converted,
    np.array: functools.partial(_converted, copy=True),
    np.ascontiguousarray: functools.partial(_converted, order="C", ndmin=1),
    np.asfortranarray: functools.partial(_converted, order="F", ndmin=1),
    np.fromiter: _from_iterable,
    np.require: _require,
    np.asarray_chkfinite: _finite,
    np.generic: _scalar,
    np.isscalar: lambda element: type(element) is Traced and element.is_scalar,
    np.iterable: lambda y: type(y) is not Traced or bool(y.ndim),
    np.zeros: functools.partial(_filled_with, 0),
    np.empty: functools.partial(_filled_with, 0),
    np.ones: functools.partial(_filled_with, 1),
    np.full: _full,
    np.arange: _arange,
    np.eye: _eye,
    np.identity: _identity,
    np.tri: _tri,
    np.indices: _indices,
}
