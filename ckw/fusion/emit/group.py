"""A serial stage on a GPU: one group, whose work-items stride over each nest and all keep every scalar."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ckw.fusion.emit.crews import Crew
from ckw.fusion.emit.frames import LoopFrame
from ckw.fusion.emit.own_memory import OwnMemory
from ckw.fusion.emit.stages import across_rows, nested_loops, run_rows
from ckw.fusion.emit.together import Together
from ckw.fusion.graph.indices import LoopVar
from ckw.fusion.graph.shapes import count
from ckw.fusion.graph.steps import Check, Repeat
from ckw.fusion.lowering.code import Control, Item, Swap, items, left_scopes
from ckw.fusion.lowering.nests import Nest
from ckw.fusion.lowering.schedule import WARP, Schedule
from ckw.ir.powers import power_of_two_above
from ckw.writer.api import KernelWriter, Tensor
from ckw.writer.operands import as_tile

_USUAL_ITEMS, _MOST_ITEMS = 256, 1024
# The local memory that a group reduction may take for each work-item.
_EXCHANGE_BYTES = 32
# One work-item does so many elements sooner than the group would meet.
_FEW = 4


def is_shared(item: Item) -> bool:
    """Whether it is a nest that several work-items should do."""
    if not isinstance(item, Nest) or not item.is_plain:
        return False
    lengths = [var.size for var in (*item.rows, *item.sweep)]
    return not isinstance(size := count(lengths), int) or size > _FEW


def group_size(w: KernelWriter, name: str, largest: int) -> int:
    """`largest` is about how many elements the largest nest has."""
    most = max(min(w.target.max_items, w.target.local_bytes // _EXCHANGE_BYTES, _MOST_ITEMS), 1)
    wanted = min(max(power_of_two_above(largest), WARP), _USUAL_ITEMS)
    sizes = (min(each, 1 << most.bit_length() - 1) for each in (wanted, WARP, 128, 256, 512, 1024))
    return w.choice(f"{name}_items", *sizes)


def _coordinates(position: Any, rows: Sequence[LoopVar]) -> dict[LoopVar, Any]:
    """The first is not wrapped, so a position past the end stays outside."""
    at = {}
    for var in rows[:0:-1]:
        at[var], position = position % var.size, position // var.size
    return at | dict.fromkeys(rows[:1], position)


class Group(Together):
    def __init__(self, w: KernelWriter, name: str, memory: OwnMemory, status: Tensor | None, size: int) -> None:
        super().__init__(w, name, memory, status)
        w.groups(1)
        self._size, self._item = size, w.items(size)
        self.leads = self._item == 0

    def _barrier(self) -> None:
        self.w.barrier()

    def for_loop(self, item: Control) -> Iterator[Crew]:
        """The leader runs a loop of scalars alone, and then tells the others what became of the registers."""
        inside = list(items([item]))
        has_exits = left_scopes((item,)) or any(isinstance(x, Control) and isinstance(x.step, Check) for x in inside)
        if not isinstance(item.step, Repeat) or has_exits or any(is_shared(x) or isinstance(x, Swap) for x in inside):
            yield self
            return
        w, shared, writes = self.w, self.memory.registers, [buffer for each in inside for buffer in each.writes]
        self.touch((buffer for each in inside for buffer in each.reads), writes, True)
        news = {each: w.local(each.dtype, 1, "news") for each in shared if each in writes}
        with w.if_(self.leads):
            self.memory.registers = shared | {each: w.var(shared[each], each.dtype) for each in news}
            yield Crew(w, self.name, self.memory, None, self.numbers)
            for each, cell in news.items():
                cell.store(self.memory.registers[each], 0)
        self.memory.registers = shared
        if news:
            w.barrier()
            for each, cell in news.items():
                shared[each].set(cell.load(0))
            w.barrier()
            self._touched = set()

    def run(self, nest: Nest) -> None:
        is_alone = not is_shared(nest) and self.memory.registers.keys().isdisjoint(nest.writes)
        self.touch(nest.reads, nest.writes, is_alone)
        if is_alone:
            with self.w.if_(self.leads):
                super().run(nest)
        elif (plan := self.schedule(nest)).along or not plan.nest.rows:
            self._in_teams(plan)
        else:
            rows = plan.nest.rows
            with self.w.loop(self._item, as_tile(count([var.size for var in rows])), self._size) as position:
                across_rows(plan, LoopFrame(self.body(plan.nest), _coordinates(position, rows)))

    def _in_teams(self, plan: Schedule) -> None:
        """Each row has a team, which is the whole group if there is only one."""
        w, nest = self.w, plan.nest
        team = max(min(WARP, self._size), self._size // power_of_two_above(nest.height))
        rank = self._item % team

        def sweep(row: LoopFrame) -> Iterator[tuple[LoopFrame, Any]]:
            *outer, across = nest.sweep
            with nested_loops(w, outer) as at, w.loop(0, as_tile(across.size), team) as start:
                yield row.inner({**at, across: start + rank}), start + rank < across.size

        with w.loop(0, as_tile(count([var.size for var in nest.rows])), self._size // team) as first:
            row = LoopFrame(self.body(nest), _coordinates(first + self._item // team, nest.rows))
            finish = functools.partial(w.group_reduce, team=team)
            run_rows(plan, row, functools.partial(sweep, row), finish, (), rank == 0)
