"""A serial stage on several cores of a CPU. They share its large loops, and the first of them does the rest."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator

from ckw.fusion.emit.control import Ends
from ckw.fusion.emit.crews import Crew
from ckw.fusion.emit.independent import LoopWriter
from ckw.fusion.emit.own_memory import OwnMemory
from ckw.fusion.emit.together import Together
from ckw.fusion.graph.steps import Check, Let
from ckw.fusion.lowering.code import Control, Item, Shared, Swap, items, left_scopes
from ckw.fusion.lowering.nests import Allocation, Nest
from ckw.fusion.lowering.stages import Serial
from ckw.writer.api import KernelWriter, Tensor
from ckw.writer.teams import Roll

_LEAST_PATIENCE, _MOST_PATIENCE = 2**10, 2**15
_ADDITIONS_IN_A_POLL = 2**13


def patience(stage: Serial) -> int:
    """For how many polls a core is worth waiting: a small part of the time that it would save."""
    return min(max(stage.work // (32 * _ADDITIONS_IN_A_POLL), _LEAST_PATIENCE), _MOST_PATIENCE)


def _touched(item: Item) -> tuple[list[Allocation], list[Allocation]]:
    """What it reads and what it writes, at any depth."""
    inside = [*items((item,))]
    return [x for each in inside for x in each.reads], [*dict.fromkeys(x for each in inside for x in each.writes)]


def _may_fail(item: Item) -> bool:
    return any(isinstance(each, Control) and isinstance(each.step, Check) for each in items((item,)))


class _Alone(Crew):
    """A member on its own. If a check fails, it goes to the meeting at which the others wait to hear of that."""

    def __init__(self, team: Crew, status: Tensor | None, roll: Roll) -> None:
        super().__init__(team.w, team.name, team.memory, status, team.numbers)
        self._roll = roll

    def fail(self, number: int) -> None:
        self.report(number + 1)
        self._roll.meet()
        self.w.return_()


class Team(Together):
    def __init__(
        self, w: KernelWriter, name: str, memory: OwnMemory, status: Tensor | None, stage: Serial, roll: Roll
    ) -> None:
        super().__init__(w, name, memory, status)
        self._roll, self.leads = roll, roll.member == 0
        self._reads = Counter(x for item in stage.items for x in item.reads)
        self._news: dict[Allocation, Allocation] = {}
        self._verdict = Allocation("status", status.dtype, 1) if status is not None else None

    def _barrier(self) -> None:
        self._roll.meet()

    def run(self, nest: Nest) -> None:
        with self.unshared(nest) as crew:
            crew.run(nest)

    @contextlib.contextmanager
    def sharing(self, loop: Shared) -> Iterator[LoopWriter]:
        own, (reads, writes) = loop.own or frozenset(), _touched(loop)
        self.touch((x for x in reads if x not in own), (x for x in writes if x not in own), False)
        with self.memory.for_each_worker([each for each in writes if each in own]):
            roll = self._roll
            yield LoopWriter(_Alone(self, None, roll), (loop, roll.member, roll.members, roll.most))

    @contextlib.contextmanager
    def unshared(self, item: Item) -> Iterator[Crew]:
        """Each does the work itself if that only changes its scalars. Otherwise the leader does, and tells them."""
        w, registers, (reads, writes), may_fail = self.w, self.memory.registers, _touched(item), _may_fail(item)
        is_alone = may_fail or any(each not in registers for each in writes)
        verdict = [self._verdict] if self._verdict and may_fail else []
        own_reads = Counter(reads)
        wanted = [x for x in writes if x in registers and is_alone and self._reads[x] > own_reads[x]]
        news = {each: self._cell(each) for each in wanted}
        self.touch(reads, [*writes, *news.values(), *verdict], is_alone)
        with w.if_(self.leads if is_alone else True):
            yield _Alone(self, self._status, self._roll)
            for each, cell in news.items():
                self.memory.flat(cell).store(registers[each], 0)
        self.touch([*news.values(), *verdict], (), False)
        if verdict and self._status is not None:
            with w.if_(self._status.load(0) != 0):
                w.return_()
        for each, cell in news.items():
            registers[each].set(self.memory.flat(cell).load(0))

    def _cell(self, register: Allocation) -> Allocation:
        if register not in self._news:
            self._news[register] = cell = Allocation("news", register.dtype, 1)
            self.memory.scratch[cell] = self.w.scratch(cell.dtype, 1, cell.name)
        return self._news[register]


class TeamWriter(LoopWriter):
    crew: Team

    def _control(self, item: Control, ends: Ends) -> None:
        if isinstance(item, Shared):
            with self.crew.sharing(item) as writer:
                writer.block((item,))
        elif self._needs_all(item):
            super()._control(item, ends)
        else:
            with self.crew.unshared(item) as crew:
                LoopWriter(crew).block((item,))

    def _needs_all(self, item: Control) -> bool:
        if isinstance(item.step, Let | Check) or left_scopes((item,)):
            return True
        return any(isinstance(each, Shared | Swap) for each in items((item,)))
