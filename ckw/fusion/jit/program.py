"""The pipeline from a traced graph to a kernel's stages."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ckw.fusion import graph
from ckw.fusion.emit import cpu, gpu, scatters
from ckw.fusion.emit.epilogue import rehearse, write_call
from ckw.fusion.emit.frames import Body
from ckw.fusion.emit.memory import Memory, share_scratch
from ckw.fusion.emit.routines import write_steps
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.calls import OperatorCall
from ckw.fusion.lowering.calls import settle
from ckw.fusion.lowering.choices import Draft, SharedChoices
from ckw.fusion.lowering.merge import drop_unused, merge
from ckw.fusion.lowering.nests import Allocation, Nest, Place
from ckw.fusion.lowering.partition import largest_temporary, spell_out
from ckw.fusion.lowering.residuals import residuals
from ckw.fusion.lowering.scatters import spread_out
from ckw.fusion.lowering.schedule import Choose, Schedule, schedule, worth_merging
from ckw.fusion.lowering.stored import store
from ckw.writer.api import KernelWriter, Target


@dataclass(frozen=True)
class Job:
    """Where the inputs lie, and where each result goes. An update goes to the memory of an input."""

    name: str
    tensors: tuple[str, ...]  # The names of the inputs, and then of the outputs.
    inputs: dict[GraphNode, Place]
    results: list[tuple[GraphNode, Place]]
    updates: list[tuple[GraphNode, Place]]
    contract: bool = False  # Any product may fuse with a sum.

    @property
    def roots(self) -> list[GraphNode]:
        return [node for node, _ in self.results + self.updates]

    @property
    def digest(self) -> str:
        """The same in every process, but blind to the code of `ckw.apply`'s functions."""
        return " ".join(f"{node.digest} {place.offset}" for node, place in self.results + self.updates)


@dataclass(frozen=True)
class Pipeline:
    steps: list[Schedule]
    scratch: list[list[Allocation]]
    chosen: list[tuple[OperatorCall, list[str], str]]
    micro_ops: int
    nests: int  # Before merging.
    workspace: float


def lower(job: Job, roots: Sequence[GraphNode], kept: Sequence[GraphNode] = ()) -> list[Nest]:
    """One nest for each stored array, in an order that works. `roots` are the job's values, perhaps rewritten."""
    stored = store(job.inputs, roots, [place for _, place in job.results], kept, updated=[x for _, x in job.updates])
    maker, wanted = stored.maker(), zip(roots, job.results + job.updates, strict=True)
    return stored.nests + [maker.copy(root, place) for root, (_, place) in wanted if stored.places[root] != place]


def _name(nest: Nest) -> str:
    return nest.levels[0][0].arg[0] if nest.levels else "scatter" if nest.scatters else "map"


def plan(
    job: Job, target: Target, choose: Choose, workspace: float = math.inf, given: Collection[str] = ()
) -> Pipeline:
    """Equal steps share their choices, except those that are `given` values under their own names."""
    # An update is computed apart and then copied, which merging undoes wherever that is safe.
    roots = [node for node, _ in job.results] + [graph.copy(x) if x.op is MicroOp.INPUT else x for x, _ in job.updates]
    roots = graph.rewrite(roots, functools.partial(spell_out, most=largest_temporary(roots)))

    def draft(choose: Choose, layered: bool) -> Draft:
        settled = settle(roots, target, choose, rehearse, workspace)
        settled.roots = graph.rewrite(settled.roots, functools.partial(spread_out, target=target))
        kept = residuals(settled.roots) if layered else []
        nests = lower(job, settled.roots, kept)
        merged = drop_unused(merge(nests, functools.partial(worth_merging, target=target)))
        return Draft(settled, merged, len(nests), bool(kept))

    choices = SharedChoices(choose, given)
    made = choices.settle(draft)
    named = ((f"{_name(nest)}{number}", nest) for number, nest in enumerate(made.nests))
    steps = [step for name, nest in named for step in schedule(name, nest, target, choices.of(name, nest))]
    count = sum(bool(node.args) for node in graph.postorder(made.settled.roots))
    scratch = share_scratch([step.nest for step in steps])
    return Pipeline(steps, scratch, made.settled.chosen, count, made.unmerged, workspace)


def write(w: KernelWriter, program: Pipeline, tensors: Sequence[Any], scalars: Sequence[Any]) -> None:
    def write_step(memory: Memory, step: Schedule) -> None:
        if step.nest.call:
            write_call(w, memory, step.nest, program.workspace)
        else:
            with w.stage(step.name):
                writer = scatters if step.nest.scatters else gpu if w.target.path == "gpu" else cpu
                writer.write_stage(Body(w, memory, step.nest), step)

    write_steps(w, Memory(w, tensors, scalars, program.scratch), program.steps, write_step)
