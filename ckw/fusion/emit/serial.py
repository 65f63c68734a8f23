"""Writes a stage whose steps run in order."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from ckw.fusion.emit.control import ControlWriter
from ckw.fusion.emit.crews import Crew
from ckw.fusion.emit.memory import Memory
from ckw.fusion.emit.own_memory import OwnMemory, kept_inside
from ckw.fusion.emit.stages import stage
from ckw.fusion.lowering.nests import Allocation
from ckw.fusion.lowering.stages import Serial
from ckw.writer.api import KernelWriter, Target, Tensor


@dataclass(frozen=True, eq=False)
class SerialPlan:
    """`inside` are the buffers that need no scratch."""

    name: str
    stage: Serial
    inside: list[Allocation]

    @property
    def reads(self) -> list[Allocation]:
        return [each for each in self.stage.reads if each not in self.inside]

    @property
    def writes(self) -> list[Allocation]:
        return [each for each in self.stage.writes if each not in self.inside]


def plan_serial(name: str, stage: Serial, own: Collection[Allocation], target: Target) -> SerialPlan:
    """Its `own` buffers are the temporaries that no other stage touches."""
    return SerialPlan(name, stage, kept_inside(stage, own, True))


def write_serial(w: KernelWriter, memory: Memory, plan: SerialPlan, status: Tensor | None, is_set: bool) -> None:
    """The `status` `is_set` once an earlier stage has had a `Check`."""
    with stage(w, plan.name, status if is_set else None):
        crew = Crew(w, plan.name, OwnMemory(w, memory, plan.stage, plan.inside), status)
        if plan.stage.checks and not is_set:
            crew.report(0)
        ControlWriter(crew).block(plan.stage.code)
        crew.meet()
        crew.memory.write_back(crew.leads)
