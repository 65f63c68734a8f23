"""Searches a sorted table on a CPU. Values often come in order, so each search starts where the last one ended."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ckw.fusion.algorithms.lines import expected
from ckw.fusion.algorithms.merging import inside
from ckw.ir.sizes import plain, prefer
from ckw.ir.types import kind_of
from ckw.writer import api as ckw

# The first steps of a bisection are replaced by comparisons with evenly spaced elements, which need no gathers.
SPELLED_BITS = 4
_WAYS = 2**SPELLED_BITS
_VECTORS = 4
_RUN = 4096
_VALUES_PER_ANSWER = 4


def precedes(a: Any, b: Any, or_ties: bool) -> Any:
    """In the order of `np.sort`, for real arrays or tiles."""
    if kind_of(a.dtype) == "f":
        return (a <= b) | (b != b) if or_ties else ~(a >= b) & (a == a)
    return a <= b if or_ties else a < b


def _element(tensor: Any, at: Any) -> Any:
    return tensor.load((inside(at, tensor.dim(0)),), at.shape)


class _Table:
    """It has `end` elements, as a tile of the dtype that counts them."""

    def __init__(self, w: ckw.KernelWriter, elements: Any, or_ties: bool) -> None:
        self.w, self.elements, self._or_ties = w, elements, or_ties
        self.dtype = np.int32 if prefer(2**30 - plain(elements.dim(0))) else np.int64
        self.end = ckw.array(elements.dim(0)).astype(self.dtype)

    def reaches(self, count: Any, values: Any) -> Any:
        """Whether at least so many precede each value, if that is at least 1 and at most all."""
        return precedes(_element(self.elements, count - 1), values, self._or_ties)

    def bisect(self, values: Any, first: Any, step: ckw.Var) -> Any:
        """At least `first` precede each value. The step grows until `_WAYS` of them pass all the values."""
        w, end = self.w, self.end
        with w.while_(lambda: (first + step * _WAYS <= end) & self.reaches(first + step * _WAYS, values).any()):
            step *= 2
        found = w.var(ckw.broadcast_to(first, values.shape))
        with w.loop(1, ckw.minimum(_WAYS, end + 1)) as way:
            count = ckw.minimum(first + step * way.astype(self.dtype), end)
            found.set(ckw.where(self.reaches(count, values), count, found))
        with w.while_(lambda: step > 1):
            step >>= 1
            count = ckw.minimum(found + step, end)
            found.set(ckw.where(self.reaches(count, values), count, found))
        return found.copy()


class _Answers:
    """The count for every integer from a table's first to its last, if those are fewer than `room`."""

    def __init__(self, table: _Table, room: Any) -> None:
        self._table, self._room, w = table, room, table.w
        self._counts = w.scratch(table.dtype, room, name="counts")
        with w.stage("answers"), w.if_(self.are_listed()):
            (least, most), count = self._ends(), w.var(table.dtype(0))
            with w.loop(self._offset(most).astype(np.int64) + 1) as offset:
                value = least + offset.astype(least.dtype)
                with w.while_(lambda: (count < table.end) & table.reaches(count + 1, value)):
                    count += 1
                self._counts.store(count, offset)

    def _ends(self) -> tuple[Any, Any]:
        return self._table.elements.load(0), self._table.elements.load(self._table.end - 1)

    def _offset(self, values: Any) -> Any:
        return values.astype(np.uint64) - self._ends()[0].astype(np.uint64)

    def are_listed(self) -> Any:
        return (self._table.end > 0) & (self._offset(self._ends()[1]) < ckw.array(self._room).astype(np.uint64))

    def of(self, values: Any) -> Any:
        least, most = self._ends()
        listed = _element(self._counts, self._offset(values).astype(np.int64))
        return ckw.where(values < least, 0, ckw.where(values > most, self._table.end, listed))


def search(
    w: ckw.KernelWriter, values: Any, table: Any, *others: Any, out: Any, or_ties: bool, finish: Callable[..., Any]
) -> None:
    """Stores `finish(count, value, last, *columns)`, where `count` elements of the table precede the value.

    Each column is a function that gives an element of the table, or of one of the `others`, up to number `last`.
    """
    values, out, known = values.merge(*range(values.ndim)), out.merge(*range(out.ndim)), _Table(w, table, or_ties)
    width, columns = min(w.target.vector_width(table.dtype) * _VECTORS, 32), (table, *others)
    is_worth_listing = table.dtype.kind in "iu" and _WAYS < expected(table.dim(0)) < expected(values.dim(0))
    answers = _Answers(known, values.dim(0) // _VALUES_PER_ANSWER + 1) if is_worth_listing else None
    with w.stage("search"):
        start = w.grid(ckw.cdiv(values.dim(0), _RUN)) * _RUN
        latest, widest = w.var(known.dtype(0)), w.var(known.dtype(1))
        with w.while_(lambda: widest * _WAYS <= known.end):
            widest *= 2
        with w.loop(start, ckw.minimum(start + _RUN, values.dim(0)), width) as k:
            own = values.load(k, width)

            def store(count: Any) -> None:
                result = finish(count, own, known.end - 1, *(functools.partial(_element, each) for each in columns))
                out.store(ckw.broadcast_to(result, own.shape), k)

            if answers:
                with w.if_(answers.are_listed()):
                    store(answers.of(own))
                    w.continue_()
            is_ahead = (latest == 0) | known.reaches(latest, own).all()
            with w.if_(is_ahead & ((latest == known.end) | ~known.reaches(latest + 1, own).any())):
                store(latest.copy())
            with w.else_():
                found = known.bisect(own, ckw.where(is_ahead, latest, 0), w.var(ckw.where(is_ahead, 1, widest)))
                store(found)
                latest.set(found[-1])
