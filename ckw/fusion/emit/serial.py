"""Writes a stage whose steps run in order."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from ckw.fusion.emit.crews import Crew
from ckw.fusion.emit.group import Group, group_size, is_shared
from ckw.fusion.emit.independent import LoopWriter, count_workers
from ckw.fusion.emit.memory import Memory
from ckw.fusion.emit.own_memory import OwnMemory, kept_inside
from ckw.fusion.emit.stages import stage
from ckw.fusion.emit.team import Team, TeamWriter, patience
from ckw.fusion.lowering.nests import Allocation
from ckw.fusion.lowering.schedule import Choose
from ckw.fusion.lowering.stages import Serial
from ckw.fusion.lowering.teams import with_team
from ckw.writer.api import KernelWriter, Target, Tensor
from ckw.writer.teams import Roll


@dataclass(frozen=True, eq=False)
class SerialPlan:
    """`inside` are the buffers that need no scratch. It takes a group if that has a `largest` nest to share."""

    name: str
    stage: Serial
    inside: list[Allocation]
    largest: int

    @property
    def reads(self) -> list[Allocation]:
        return [each for each in self.stage.reads if each not in self.inside]

    @property
    def writes(self) -> list[Allocation]:
        return [each for each in self.stage.writes if each not in self.inside]


def plan_serial(name: str, stage: Serial, own: Collection[Allocation], target: Target, choose: Choose) -> SerialPlan:
    """Its `own` buffers are the temporaries that no other stage touches."""
    if stage.grid is not None:
        return SerialPlan(name, stage, [each for each in stage.writes if each in (stage.grid.own or ())], 0)
    if (shared := with_team(stage, target)).members > 1 and choose(f"{name}_team", True, False):
        return SerialPlan(name, shared, kept_inside(shared, own, False), 0)
    has_groups = target.path == "gpu" and not target.faulty_barriers
    largest = stage.largest if has_groups and any(map(is_shared, stage.items)) else 0
    return SerialPlan(name, stage, kept_inside(stage, own, not largest), largest)


def _write_grid(w: KernelWriter, memory: Memory, plan: SerialPlan, status: Tensor | None) -> None:
    with stage(w, plan.name, status):
        workers = count_workers(plan.stage.code, w.target)
        worker = w.grid(workers) if w.target.path == "gpu" else w.groups(workers) + w.items(1)
        inside = kept_inside(plan.stage, plan.inside, w.target.path != "gpu")
        own = OwnMemory(w, memory, plan.stage, inside)
        own.divide({*plan.inside} - {*inside}, worker, workers)
        LoopWriter(Crew(w, plan.name, own, None), (plan.stage.grid, worker, workers, workers)).block(plan.stage.code)


def _write_team(w: KernelWriter, memory: Memory, plan: SerialPlan, status: Tensor | None, is_set: bool) -> None:
    roll = Roll(w, f"{plan.name}_roll", plan.stage.members)
    with stage(w, plan.name, status if is_set else None):
        roll.join(patience(plan.stage))
        own = OwnMemory(w, memory, plan.stage, plan.inside)
        own.number_workers(roll.member, roll.most)
        _write_code(TeamWriter(Team(w, plan.name, own, status, plan.stage, roll)), plan, is_set)


def _write_code(writer: LoopWriter, plan: SerialPlan, is_set: bool) -> None:
    if plan.stage.checks and not is_set:
        writer.crew.report(0)
    writer.block(plan.stage.code)
    writer.crew.finish()


def write_serial(w: KernelWriter, memory: Memory, plan: SerialPlan, status: Tensor | None, is_set: bool) -> None:
    """The `status` `is_set` once an earlier stage has had a `Check`."""
    if plan.stage.grid is not None:
        return _write_grid(w, memory, plan, status if is_set else None)
    if plan.stage.members > 1:
        return _write_team(w, memory, plan, status, is_set)
    with stage(w, plan.name, status if is_set else None):
        parts = w, plan.name, OwnMemory(w, memory, plan.stage, plan.inside), status
        crew = Group(*parts, group_size(w, plan.name, plan.largest)) if plan.largest else Crew(*parts)
        _write_code(LoopWriter(crew), plan, is_set)
