"""NumPy's sorts. One kernel sorts real numbers. To find an order, it gets keys that end in positions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.algorithms.sort import NETWORK_LENGTH, sort
from ckw.fusion.graph import INT64, MapFunction, inverse, shapes
from ckw.fusion.graph.indices import axes
from ckw.fusion.mistakes import BadValueError, unsupported
from ckw.fusion.numpy.along import Algorithm, all_pairs, picked, positions, with_axis
from ckw.fusion.numpy.lengths import size_operand
from ckw.fusion.tracing.array import Traced, array, as_copy, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import as_size, is_number, static
from ckw.fusion.tracing.trace import current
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
    return (array(inverse.transpose(picked(x, _order(ranks(x), axis), axis).node, g.node)),)


_SORT = Algorithm(sort, _definition, np.sort, _gradient)


def in_order(x: Traced, axis: int) -> Traced:
    if x.dtype.kind == "c":
        return picked(x, _order(ranks(x), axis), axis)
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


def _order(keys: Sequence[Traced], axis: int) -> Any:
    """A stable sort by each digit in turn."""
    shape, order = keys[0].sizes, None
    spare = _position_bits(shape[axis])
    for digit, bits in _digits(keys, 64 - spare):
        dtype = np.dtype(np.int32 if bits + spare <= 32 else np.int64)
        digit = (digit if order is None else picked(digit, order, axis)).astype(dtype)
        step = in_order(digit << spare | positions(shape, axis, dtype), axis) & (2**spare - 1)
        order = step if order is None else picked(order, step, axis)
    assert order is not None
    return order.astype(INT64)


def _check_options(function: Any, **options: Any) -> None:
    """NumPy's own errors. Every sort here is stable."""
    function(np.zeros(1), **{name: static(value) for name, value in options.items() if value is not None})


def _sort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Traced:
    _check_options(np.sort, kind=kind, order=order, stable=stable)
    x, axis = with_axis(a, axis)
    return array(in_order(x, axis).node, as_copy(x))


def _argsort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Traced:
    _check_options(np.sort, kind=kind, order=order, stable=stable)
    x, axis = with_axis(np.atleast_1d(traced(a)), axis)
    return array(_order(ranks(x), axis).node)


def _lexsort(keys: Any, axis: Any = -1) -> Any:
    columns = [traced(each) for each in keys]
    if not columns:
        raise TypeError("need sequence of keys with len > 0 in lexsort")
    shape = columns[0].sizes
    if not all(shapes.same(each.sizes, shape) for each in columns):
        raise ValueError("all keys need to be the same shape")
    if not shape:
        return np.int64(0)
    parts = [part for each in reversed(columns) for part in ranks(array(graph.conform(each.node, shape)))]
    return array(_order(parts, with_axis(columns[0], static(axis) + 0)[1]).node)


def _check_kth(kth: Any, x: Traced, axis: int) -> None:
    length, wanted = x.sizes[axis], traced(kth)
    if wanted.dtype.kind not in "iu":
        raise TypeError("Partition index must be integer")
    if wanted.ndim > 1:
        raise ValueError("kth array must have dimension <= 1")
    if 0 in x.sizes:
        return
    if is_number(kth) and not is_local(length) and not is_local(size := as_size(kth)):
        if not -length <= size < length:
            raise ValueError(f"kth(={example(size)}) out of bounds ({example(length)})")
    else:
        wrong = (wanted.astype(INT64) < -size_operand(length)) | (wanted.astype(INT64) >= size_operand(length))
        current().raise_if(wrong.any().node, BadValueError, "kth is out of bounds")


def _partition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Traced:
    _check_options(np.partition, kth=0, kind=kind, order=order)
    _check_kth(kth, *with_axis(a, axis))
    return _sort(a, axis)


def _argpartition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Traced:
    _check_options(np.partition, kth=0, kind=kind, order=order)
    _check_kth(kth, *with_axis(np.atleast_1d(traced(a)), axis))
    return _argsort(a, axis)


def _sort_complex(a: Any) -> Any:
    x = traced(a)
    return _sort(x).astype(np.sort_complex(np.zeros(1, x.dtype)).dtype)


TABLE: Table = {
    np.sort: _sort,
    np.argsort: _argsort,
    np.lexsort: _lexsort,
    np.partition: _partition,
    np.argpartition: _argpartition,
    np.sort_complex: _sort_complex,
}
# NumPy looks for traced keys in a tuple, but not in a list.
UNHOOKED: Table = {np.lexsort: _lexsort}
