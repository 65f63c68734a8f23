"""NumPy's partitions, and elements by their rank. Where a line is long and few ranks are wanted, nothing is sorted."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.algorithms.selection import partition, select
from ckw.fusion.graph import INT64, inverse
from ckw.fusion.mistakes import BadValueError
from ckw.fusion.numpy.along import Algorithm, picked, with_axis
from ckw.fusion.numpy.lengths import size_operand
from ckw.fusion.numpy.sorts import check_options, in_order, order_of
from ckw.fusion.tracing.array import Traced, array, as_copy, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import as_size, is_number
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size, example, is_local

# Sorting a line of 2 ** (_LEAST_BITS + k) elements takes about as long as finding k ranks in it.
_LEAST_BITS = 6


def _is_worth_selecting(x: Traced, axis: int, count: Size) -> bool:
    return x.dtype.kind != "c" and example(count) + _LEAST_BITS < example(x.sizes[axis]).bit_length()


def _from_sorted(x: Traced, ranks: Traced, axis: int) -> Traced:
    return picked(in_order(x, axis), ranks, axis)


_SELECT = Algorithm(select, _from_sorted, paths=("cpu",))


def ranked(x: Traced, ranks: Traced, axis: int) -> Traced:
    """`np.take_along_axis(np.sort(x, axis), ranks, axis)`, for ranks that are inside."""
    if _is_worth_selecting(x, axis, ranks.sizes[axis]):
        return _SELECT(x, axis, ranks, last=True)
    return _from_sorted(x, ranks, axis)


def _by_sorting(x: Traced, kth: Any, axis: int, gives_positions: bool) -> Traced:
    return order_of([x], axis) if gives_positions else in_order(x, axis)


def _meaning(x: Any, kth: Any, axis: int, gives_positions: bool) -> Any:
    return np.argsort(x, axis, stable=True) if gives_positions else np.sort(x, axis)


def _gradient(g: Traced, x: Traced, kth: Traced, axis: int, gives_positions: bool) -> tuple[Traced, None]:
    moved = picked(x, _PARTITION(x, axis, kth, last=True, gives_positions=True), axis)
    return array(inverse.transpose(moved.node, g.node)), None


_PARTITION = Algorithm(partition, _by_sorting, _meaning, _gradient, ("cpu",))


def _checked(kth: Any, x: Traced, axis: int) -> Any:
    """Counted from 0."""
    length, wanted = x.sizes[axis], traced(kth)
    if wanted.dtype.kind not in "iu":
        raise TypeError("Partition index must be integer")
    if wanted.ndim > 1:
        raise ValueError("kth array must have dimension <= 1")
    wanted, end = wanted.astype(INT64), size_operand(length)
    if is_number(kth) and not is_local(length) and not is_local(size := as_size(kth)):
        if 0 not in x.sizes and not -length <= size < length:
            raise ValueError(f"kth(={example(size)}) out of bounds ({example(length)})")
    elif 0 not in x.sizes:
        current().raise_if(((wanted < -end) | (wanted >= end)).any().node, BadValueError, "kth is out of bounds")
    return np.where(wanted < 0, wanted + end, wanted)


def _partitioned(x: Traced, axis: int, kth: Any, gives_positions: bool, **options: Any) -> Traced:
    check_options(np.partition, kth=0, **options)
    kth = _checked(kth, x, axis)
    if kth.sizes not in ((), (1,)) or not _is_worth_selecting(x, axis, 1):
        return _by_sorting(x, kth, axis, gives_positions)
    each = graph.broadcast(graph.reshape(kth.node, ()), (*x.sizes[:axis], 1, *x.sizes[axis + 1 :]))
    return _PARTITION(x, axis, array(each), last=True, gives_positions=gives_positions)


def _partition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Traced:
    x, axis = with_axis(a, axis)
    return array(_partitioned(x, axis, kth, False, kind=kind, order=order).node, as_copy(x))


def _argpartition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Traced:
    return array(_partitioned(*with_axis(np.atleast_1d(traced(a)), axis), kth, True, kind=kind, order=order).node)


TABLE: Table = {np.partition: _partition, np.argpartition: _argpartition}
