"""NumPy's searches in sorted arrays. Each step of a bisection is elementwise work, which fuses like any other."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.algorithms.search import SPELLED_BITS, precedes, search
from ckw.fusion.graph import INT64, shapes
from ckw.fusion.graph.indices import Data, as_index
from ckw.fusion.mistakes import BadValueError
from ckw.fusion.numpy.along import Algorithm
from ckw.fusion.numpy.lengths import size_operand
from ckw.fusion.numpy.sorts import ranks
from ckw.fusion.tracing.array import Traced, array, result, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import static
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size, example, is_local, prefer

# No device has memory for a longer array.
_MOST_BITS = 40
_FEW_MEMBERS = 32
# Fewer values than this are not worth a stage of their own.
_MANY_VALUES = 4096


def _element(table: Traced, at: Any) -> Any:
    """Outside the table it is arbitrary."""
    at = traced(at)
    index = as_index(int(at.node.arg)) if at.node.op is graph.MicroOp.CONST else as_index(Data(at.node))
    return array(graph.reindex(table.node, at.sizes, [index]))


def _bits(length: Size) -> int:
    """Enough for it, and for a dynamic one to grow a little."""
    if isinstance(length, int):
        return length.bit_length()
    near = max(example(length), 16).bit_length() + 2
    return next((bits for bits in range(near, _MOST_BITS, 4) if prefer(2**bits - 1 - length)), _MOST_BITS)


def _precedes(a: Any, b: Any, or_ties: bool) -> Any:
    """In the order of `np.sort`."""
    if a.dtype.kind == "c":
        before: Any = or_ties
        for own, other in reversed([*zip(ranks(a), ranks(b), strict=True)]):
            before = (own < other) | ((own == other) & before)
        return before
    return precedes(a, b, or_ties)


def _count_before(table: Traced, values: Any, or_ties: bool) -> Any:
    """How many elements of a sorted table precede each value of the same dtype. It is an int32 if that has room."""
    (length,), bits = table.sizes, _bits(table.sizes[0])
    dtype = np.dtype(np.int32 if bits < 31 else np.int64)
    end = length if isinstance(length, int) else size_operand(length).astype(dtype)
    found: Any = array(graph.const(0, dtype, values.sizes))
    rest = max(bits - SPELLED_BITS, 0)

    def tried(count: Any) -> Any:
        count = min(count, end) if type(count) is type(end) is int else np.minimum(count, end)
        return np.where(_precedes(_element(table, count - 1), values, or_ties), count, found)

    for count in range(2**rest, (length if isinstance(length, int) else 2**bits - 1) + 1, 2**rest):
        found = tried(count)
    for bit in reversed(range(rest)):
        found = tried(found + 2**bit)
    return found


def _definition(values: Traced, table: Traced, *others: Traced, or_ties: bool, finish: Callable[..., Any]) -> Any:
    count = _count_before(table, values, or_ties)
    last = traced(size_operand(table.sizes[0] - 1)).astype(count.dtype)
    return finish(count, values, last, *(functools.partial(_element, each) for each in (table, *others)))


_SEARCH = Algorithm(search, _definition, paths=("cpu",))


def _searched(values: Any, table: Any, *others: Any, or_ties: bool, finish: Callable[..., Any]) -> Any:
    """As the kernel `search` describes. Each `finish` must work on tiles too."""
    is_large = example(values.node.size) >= _MANY_VALUES and example(table.sizes[0]) >= 2 ** (SPELLED_BITS - 2)
    if not is_large or table.dtype.kind == "c":
        return _definition(values, table, *others, or_ties=or_ties, finish=finish)
    return array(_SEARCH.call([each.node for each in (values, table, *others)], or_ties=or_ties, finish=finish))


def _position(count: Any, *_: Any) -> Any:
    return count.astype(INT64)


def _is_member(count: Any, value: Any, last: Any, table: Callable[[Any], Any]) -> Any:
    return (count > 0) & (table(np.maximum(count - 1, 0)) == value)


def _vector(value: Any, name: str) -> Traced:
    if (x := traced(value)).ndim != 1:
        raise ValueError(f"{name} must have one dimension, not {x.ndim}")
    return x


def _searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Traced:
    if side not in ("left", "right"):
        raise ValueError(f"search side must be 'left' or 'right', not {side!r}")
    table, values = _vector(a, "the sorted array"), traced(v)
    if sorter is not None:
        if (order := _vector(sorter, "sorter")).dtype.kind not in "iu":
            raise TypeError("sorter must only contain integers")
        if not shapes.same(order.sizes, table.sizes):
            raise ValueError("sorter.size must equal a.size")
        wrong = (order < 0) | (order >= size_operand(table.sizes[0]))
        current().raise_if(wrong.any().node, BadValueError, "Sorter index out of range.")
        table = _element(table, order.astype(INT64))
    dtype = np.result_type(table.dtype, values.dtype)
    return result(_searched(values.astype(dtype), table.astype(dtype), or_ties=side == "right", finish=_position).node)


def _digitize(x: Any, bins: Any, right: Any = False) -> Any:
    x, edges = traced(x), _vector(bins, "bins")
    if "c" in (x.dtype.kind, edges.dtype.kind):
        raise TypeError("x and bins may not be complex")
    falls, rises = (edges[1:] < edges[:-1]).any(), (edges[1:] > edges[:-1]).any()
    current().raise_if((falls & rises).node, BadValueError, "bins must be monotonically increasing or decreasing")
    found = _searchsorted(np.where(falls, edges[::-1], edges), x, "left" if static(right) else "right")
    return result(np.where(falls, size_operand(edges.sizes[0]) - found, found).node)  # type: ignore[attr-defined]


def _wrapped(x: Any, xp: Any, fp: Any, period: Any) -> tuple[Any, Any, Any]:
    """One period in order, and a point beyond each end of it."""
    if isinstance(period, Traced):
        current().raise_if((period == 0).any().node, BadValueError, "period must be a non-zero value")
    elif period == 0:
        raise ValueError("period must be a non-zero value")
    period = abs(period)
    order = np.argsort(xp % period)
    xp, fp = _element(xp % period, order), _element(fp, order)
    return x % period, np.concatenate([xp[-1:] - period, xp, xp[:1] + period]), np.concatenate([fp[-1:], fp, fp[:1]])


def _on_segment(count: Any, x: Any, last: Any, xp: Callable[[Any], Any], fp: Callable[[Any], Any]) -> Any:
    """As NumPy does, it tries from the other end if an infinity makes a NaN."""
    above = np.minimum(np.maximum(count, 1), last)
    below = np.maximum(above - 1, 0)
    ends, start, stop = (xp(below), xp(above)), fp(below), fp(above)
    slope = (stop - start) / np.where(ends[0] == ends[1], 1, ends[1] - ends[0])
    forward, backward = slope * (x - ends[0]) + start, slope * (x - ends[1]) + stop
    rescued = np.where(x == ends[0], start, np.where((backward != backward) & (start == stop), start, backward))
    return np.where(forward == forward, forward, rescued)


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    x, xp = (each.astype(np.float64, casting="same_kind") for each in (traced(x), _vector(xp, "xp")))
    fp = (fp := _vector(fp, "fp")).astype(np.complex128 if fp.dtype.kind == "c" else np.float64)
    if not shapes.same(xp.sizes, fp.sizes):
        raise ValueError("fp and xp are not of the same length.")
    if is_local(xp.sizes[0]):
        current().raise_if((size_operand(xp.sizes[0]) == 0).node, BadValueError, "array of sample points is empty")
    elif xp.sizes[0] < 1:
        raise ValueError("array of sample points is empty")
    if period is not None:
        (x, xp, fp), left, right = _wrapped(x, xp, fp, period), None, None
    last, columns = traced(size_operand(xp.sizes[0] - 1)), [fp.real, fp.imag] if fp.dtype.kind == "c" else [fp]
    parts = [_searched(x, xp, each, or_ties=True, finish=_on_segment) for each in columns]
    inner = array(graph.pair(parts[0].node, parts[1].node)) if len(parts) > 1 else parts[0]
    left, right = (
        _element(fp, at) if each is None else traced(each).astype(fp.dtype) for each, at in ((left, 0), (right, last))
    )
    inner = np.where((x == _element(xp, last)) | (last == 0), _element(fp, last), np.where(x != x, x, inner))
    return result(np.where(x < _element(xp, 0), left, np.where(x > _element(xp, last), right, inner)).node)  # type: ignore[attr-defined]


def _isin(
    element: Any, test_elements: Any, assume_unique: Any = False, invert: Any = False, *, kind: Any = None
) -> Any:
    if kind not in (None, "sort", "table"):
        raise ValueError(f"kind must be None, 'sort' or 'table', not {kind!r}")
    x, members = traced(element), traced(test_elements).ravel()
    if isinstance(length := members.sizes[0], int) and length <= _FEW_MEMBERS:
        found: Any = functools.reduce(operator.or_, [x == each for each in members], np.zeros_like(x, bool))
    else:
        dtype = np.result_type(x.dtype, members.dtype)
        found = _searched(x.astype(dtype), np.sort(members.astype(dtype)), or_ties=True, finish=_is_member)
    return array((~found if static(invert) else found).node)


TABLE: Table = {np.searchsorted: _searchsorted, np.digitize: _digitize, np.interp: _interp, np.isin: _isin}
