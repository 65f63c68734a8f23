"""A list that a kept loop or a traced branch appends to. The new items are the rows of one array."""

from __future__ import annotations

import itertools
from types import CellType
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import shapes
from ckw.fusion.graph.indices import as_index, axes
from ckw.fusion.graph.steps import Let
from ckw.fusion.mistakes import unsupported
from ckw.fusion.tracing.array import Traced, array, traced
from ckw.fusion.tracing.draft.regions import Gap, Region
from ckw.fusion.tracing.flow import branches, joins
from ckw.fusion.tracing.flow.joins import AnyArray, AnyNumber, sight
from ckw.fusion.tracing.flow.paths import Paths
from ckw.fusion.tracing.flow.state import Cell
from ckw.fusion.tracing.numbers import as_number, as_size, is_on_device
from ckw.ir import sizes
from ckw.ir.sizes import Size

_FIRST_ROOM = 64


def growing(value: Any) -> Growing | None:
    return value[-1] if type(value) is list and value and type(value[-1]) is Growing else None


class Growing:
    """It is the last item of the function's list, and stands for all that follow the `first` ones.

    Room is made once, for as many as the loops' counts allow. In a `while`, it doubles whenever it is full.
    """

    def __init__(self, paths: Paths, items: list[Any], birth: Region) -> None:
        self._paths, self._flow, self._birth, self.first = paths, paths.flow, birth, [*items]
        self._length, self._rows = Cell("length", CellType(0)), Cell("rows", CellType(None))
        self._form: Any = None
        self._most: list[Size] = []  # How many items each `append` may add.
        self._room: Gap | None = None  # For the `Let` of the room, unless that doubles.
        items.append(self)
        self._flow.promoted(birth, items.pop)

    def _rounds(self) -> Size | None:
        """How often, at most, the trace's present point is reached for each time that the list is made."""
        inner = itertools.takewhile(lambda each: each is not self._birth.actual, self._flow.region.outwards())
        counts = [each.repeating.count for each in inner if each.repeating]
        bounds: list[Any] = [None if each is None else self._flow.local.ceiling(each) for each in counts]
        return None if None in bounds else shapes.count([sizes.larger(each, 0) for each in bounds])

    def _start(self, form: AnyNumber | AnyArray, doubles: bool) -> None:
        flow, self._form, self._room = self._flow, form, None if doubles else Gap()
        room = _FIRST_ROOM if doubles else sizes.symbolic(flow.symbol("room", 0, None, _FIRST_ROOM, flow.root))
        rows = array(graph.const(0, form.dtype, (room, *getattr(form, "shape", ()))))
        rows.storage.region = self._birth
        flow.prologue += [self._room] if self._room else []
        for region in flow.region.outwards():
            region.touched.pop(self._rows.key, None)
        self._rows = Cell("rows", CellType(rows))
        flow.promoted(self._birth, lambda: None)

    def append(self, value: Any) -> None:
        form, rounds = joins.loosened(seen := sight(value)), self._rounds()
        is_fixed = isinstance(form, AnyNumber) or (isinstance(form, AnyArray) and not any(map(_changes, form.shape)))
        is_new = form != self._form or (rounds is None and self._room is not None)
        if not is_fixed or (is_new and self._most):
            unsupported(
                "appending to a list anything but numbers or arrays of one form, in a loop or a traced branch,",
                "append np.array of a tuple or a list, or keep a list for each of its parts",
            )
        if is_new:
            self._start(form, rounds is None)  # type: ignore[arg-type]
        self._reserve(rounds)
        rows, length = self._rows.get().storage, self._length.get()
        node = graph.conform(joins.node_at(self._form, seen), rows.shape[1:])
        self._flow.write(rows, node, (as_index(as_size(length)), *axes(node.shape)))
        self._paths.touch(self._length)
        self._length.set(length + 1)
        if isinstance(form, AnyArray):  # NumPy's list would hold the array itself.
            source = joins.as_memory(value).storage
            kin = {source, *source.twins}
            if any(
                each.region.actual is not self._flow.region and each.region.actual.is_open for each in kin - rows.twins
            ):
                self._flow.promoted(self._birth, lambda: None)  # An earlier line of the round may write it.
            rows.entangle(kin)

    def _reserve(self, rounds: Size | None) -> None:
        self._most.append(0 if rounds is None else rounds)
        self._flow.on_taking_back(self._most.pop)
        rows = self._rows.get()
        if self._room is not None:
            symbol, room = sizes.as_symbol(rows.sizes[0]), sum(self._most)
            assert symbol is not None
            self._room.steps[:] = [Let(symbol, as_index(room), room)]
            return

        def double() -> None:
            self._paths.touch(self._rows)
            self._rows.set(np.concatenate([rows, rows]))

        if is_on_device(is_full := self._length.get() >= rows.shape[0]):
            branches.branch(self._paths, is_full.on_device.node, double, lambda: None, (), ())
        elif is_full:
            double()

    def length(self) -> Any:
        return len(self.first) + self._length.get()

    @property
    def kind(self) -> type | None:
        """That of the rows, if they are Python's numbers."""
        return getattr(self._form, "kind", None)

    def rows(self) -> Traced:
        if (rows := self._rows.get()) is None:
            return array(graph.const(0, np.dtype(float), (0,)))
        shape = (sizes.larger(as_size(self._length.get()), 0), *rows.sizes[1:])
        return self._apart(array(graph.reindex(rows.node, shape, axes(shape))))

    def _apart(self, copy: Traced) -> Traced:
        """A copy of items, which in NumPy would be the list's own."""
        copy.storage.is_lent = True
        copy.storage.entangle(x.storage for x in (*self.first, self._rows.get()) if type(x) is Traced and x.ndim)
        return copy

    def stacked(self, dtype: Any = None) -> Any:
        """What `np.array` would make of the list."""
        parts = [*(traced(each)[None] for each in self.first), self.rows()]
        return np.concatenate([each.astype(dtype or each.dtype) for each in parts])

    def item(self, index: Any) -> Any:
        form: Any = self._form
        for each in self.first:
            form = joins.widened(form, sight(each))
        if not isinstance(form, AnyNumber | AnyArray) or any(map(_changes, getattr(form, "shape", ()))):
            unsupported("indexing a list whose items have different forms, as a loop appends to it,")
        found = self.stacked(form.dtype)[index]
        return self._apart(found) if isinstance(form, AnyArray) else found.item() if form.kind else found

    def items(self) -> list[Any]:
        rows = self.rows()
        return [*self.first, *(rows[at].item() if self.kind else rows[at] for at in range(int(self._length.get())))]

    def joined(self, function: Any, axis: Any = 0) -> Any:
        """`np.stack` and its kin of the list, or None if that has to go through the items."""
        if function is np.stack:
            return np.moveaxis(self.stacked(), 0, axis)
        if function not in (np.vstack, np.concatenate, np.column_stack) or axis != 0:
            return None
        rank = len(getattr(self._form, "shape", ()))
        if any(traced(each).sizes != getattr(self._form, "shape", ()) for each in self.first):
            return None
        whole = self.stacked()
        if function is np.column_stack:
            return whole.T if rank == 1 else None
        if function is np.vstack and rank < 2:
            return whole if rank else whole[:, None]
        return (
            whole.reshape([as_number(x) for x in (shapes.count(whole.sizes[:2]), *whole.sizes[2:])]) if rank else None
        )


def _changes(size: Size | None) -> bool:
    return size is None or sizes.is_local(size)
