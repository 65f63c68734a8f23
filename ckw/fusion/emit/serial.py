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
from ckw.fusion.lowering.nests import Allocation
from ckw.fusion.lowering.stages import Serial
from ckw.writer.api import KernelWriter, Target, Tensor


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


def plan_serial(name: str, stage: Serial, own: Collection[Allocation], target: Target) -> SerialPlan:
    """Its `own` buffers are the temporaries that no other stage touches."""
    if stage.grid is not None:
        return SerialPlan(name, stage, [each for each in stage.writes if each in (stage.grid.own or ())], 0)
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
        LoopWriter(Crew(w, plan.name, own, None), (plan.stage.grid, worker, workers)).block(plan.stage.code)


def write_serial(w: KernelWriter, memory: Memory, plan: SerialPlan, status: Tensor | None, is_set: bool) -> None:
    """The `status` `is_set` once an earlier stage has had a `Check`."""
    if plan.stage.grid is not None:
        return _write_grid(w, memory, plan, status if is_set else None)
    with stage(w, plan.name, status if is_set else None):
        parts = w, plan.name, OwnMemory(w, memory, plan.stage, plan.inside), status
        crew = Group(*parts, group_size(w, plan.name, plan.largest)) if plan.largest else Crew(*parts)
        if plan.stage.checks and not is_set:
            crew.report(0)
        LoopWriter(crew).block(plan.stage.code)
        crew.finish()
