"""NumPy's sorts. One kernel sorts real numbers. To find an order, it gets keys that end in positions."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.algorithms.sort import NETWORK_LENGTH, sort
from ckw.fusion.graph import INT64, MapFunction, inverse, shapes
from ckw.fusion.graph.indices import axes
from ckw.fusion.mistakes import unsupported
from ckw.fusion.numpy.along import Algorithm, all_pairs, picked, positions, with_axis
from ckw.fusion.tracing.array import Traced, array, as_copy, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import static
from ckw.ir.sizes import Size, example, holds, is_local, prefer
from ckw.ir.types import kind_of
from ckw.writer.sorting import ordinal


def ranks(x: Traced) -> list[Traced]:
    """Signed integers that are ordered as the values are. The first decides, and the others break its ties."""
    if x.dtype.kind == "c":
        return [(x.real != x.real) * np.int8(2) + (x.imag != x.imag), *ranks(x.real), *ranks(x.imag)]
    signed = np.dtype(f"i{x.itemsize}")
    if kind_of(x.dtype) == "f":
        return [array(graph.apply(MapFunction(ordinal), signed, x.node))]
    return [x.astype(signed) ^ np.iinfo(signed).min if x.dtype.kind == "u" else x.astype(signed)]


def _definition(x: Traced, axis: int) -> Traced:
    if 0 in x.sizes:
        return x
    own, other = all_pairs(ranks(x)[0], axis)
    at = axes(own.sizes)
    is_earlier = array(graph.test(own.sizes, [at[axis] - at[-1] - 1]))
    place = np.where(is_earlier, other <= own, other < own).sum(-1)
    is_here = all_pairs(place, axis)[1] == positions(own.sizes, axis)
    return picked(x, np.where(is_here, positions(own.sizes, -1), 0).max(-1, initial=0), axis)


def _gradient(g: Traced, x: Traced, axis: int) -> tuple[Traced]:
    return (array(inverse.transpose(picked(x, order_of([x], axis), axis).node, g.node)),)


_SORT = Algorithm(sort, _definition, np.sort, _gradient)


def in_order(x: Traced, axis: int) -> Traced:
    if x.dtype.kind == "c":
        return picked(x, order_of([x], axis), axis)
    return _SORT(x, axis, last=example(x.sizes[axis]) > NETWORK_LENGTH)


def _position_bits(length: Size) -> int:
    if isinstance(length, int):
        bits = max(length - 1, 1).bit_length()
    else:
        bits = 16 if prefer(2**16 - length) else 32 if is_local(length) or holds(2**32 - length) else 64
    if bits > 32:
        unsupported("the order of more than 2**32 elements")
    return bits


def _digits(keys: Sequence[Traced], room: int) -> Iterator[tuple[Any, int]]:
    """Signed integers of at most so many bits, each with its number of them, from the least significant on."""
    for key in reversed(keys):
        bits = 8 * key.itemsize
        if (low := bits - room) > 0:
            yield (key & (2**low - 1)) - 2 ** (low - 1), low
        yield (key >> low, room) if low > 0 else (key, bits)


def order_of(columns: Sequence[Traced], axis: int) -> Traced:
    """The positions that sort the first column, and its ties by the next. It is a stable sort by each digit in turn."""
    shape, keys, order = columns[0].sizes, [key for each in columns for key in ranks(each)], None
    spare = _position_bits(shape[axis])
    for digit, bits in _digits(keys, 64 - spare):
        dtype = np.dtype(np.int32 if bits + spare <= 32 else np.int64)
        digit = (digit if order is None else picked(digit, order, axis)).astype(dtype)
        step = in_order(digit << spare | positions(shape, axis, dtype), axis) & (2**spare - 1)
        order = step if order is None else picked(order, step, axis)
    assert order is not None
    return array(graph.cast(order.node, INT64))


def check_options(function: Any, **options: Any) -> None:
    """NumPy's own errors. Every sort here is stable."""
    function(np.zeros(1), **{name: static(value) for name, value in options.items() if value is not None})


def _sort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Traced:
    check_options(np.sort, kind=kind, order=order, stable=stable)
    x, axis = with_axis(a, axis)
    return array(in_order(x, axis).node, as_copy(x))


def _argsort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Traced:
    check_options(np.sort, kind=kind, order=order, stable=stable)
    x, axis = with_axis(np.atleast_1d(traced(a)), axis)
    return order_of([x], axis)


def _lexsort(keys: Any, axis: Any = -1) -> Any:
    columns = [traced(each) for each in keys]
    if not columns:
        raise TypeError("need sequence of keys with len > 0 in lexsort")
    shape = columns[0].sizes
    if not all(shapes.same(each.sizes, shape) for each in columns):
        raise ValueError("all keys need to be the same shape")
    if not shape:
        return np.int64(0)
    columns = [array(graph.conform(each.node, shape)) for each in reversed(columns)]
    return order_of(columns, with_axis(columns[0], operator.index(axis))[1])


def _sort_complex(a: Any) -> Any:
    x = traced(a)
    return _sort(x).astype(np.sort_complex(np.zeros(1, x.dtype)).dtype)


TABLE: Table = {
    np.sort: _sort,
    np.argsort: _argsort,
    np.lexsort: _lexsort,
    np.sort_complex: _sort_complex,
}
# NumPy looks for traced keys in a tuple, but not in a list.
UNHOOKED: Table = {np.lexsort: _lexsort}
