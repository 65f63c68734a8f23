"""The pipeline from a traced graph to a kernel's stages."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from ckw.fusion import graph
from ckw.fusion.emit import cpu, gpu, scatters
from ckw.fusion.emit.chains.stage import write_chain
from ckw.fusion.emit.epilogue import Prefixed, rehearse, write_call
from ckw.fusion.emit.frames import Body
from ckw.fusion.emit.memory import Memory, share_scratch
from ckw.fusion.emit.routines import write_steps
from ckw.fusion.emit.serial import SerialPlan, plan_serial, write_serial
from ckw.fusion.emit.stages import stage
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.calls import OperatorCall
from ckw.fusion.graph.evaluate import symbols_in
from ckw.fusion.graph.steps import Assign, Block, Let, Step, graphs, walk, with_graphs
from ckw.fusion.lowering import ranges
from ckw.fusion.lowering.blocks import defined
from ckw.fusion.lowering.calls import settle
from ckw.fusion.lowering.chains.gathering import Chain, with_chains
from ckw.fusion.lowering.chains.producers import Producers
from ckw.fusion.lowering.choices import Draft, SharedChoices
from ckw.fusion.lowering.narrowing import narrowed
from ckw.fusion.lowering.nests import Allocation, Nest, Place
from ckw.fusion.lowering.partition import largest_temporary, spell_out
from ckw.fusion.lowering.residuals import residuals
from ckw.fusion.lowering.scatters import spread_out
from ckw.fusion.lowering.schedule import Choose, Schedule, schedule
from ckw.fusion.lowering.stages import Serial, StageMaker
from ckw.fusion.lowering.stored import store
from ckw.fusion.lowering.sweeps.planning import with_sweeps
from ckw.fusion.lowering.variables import Variables
from ckw.writer.api import KernelWriter, Target, Tensor


@dataclass(frozen=True)
class Job:
    """Where the inputs lie, and where each result goes. An update goes to the memory of an input."""

    name: str
    tensors: tuple[str, ...]  # The names of the inputs, and then of the outputs.
    inputs: dict[GraphNode, Place]
    results: list[tuple[GraphNode, Place]]
    updates: list[tuple[GraphNode, Place]]
    contract: bool = False  # Any product may fuse with a sum.
    steps: Block = ()
    status: Allocation | None = None  # An output that takes 0, or 1 more than the number of a `Check` that fails.

    @property
    def roots(self) -> list[GraphNode]:
        return [node for node, _ in self.results + self.updates]

    @property
    def inherits_status(self) -> bool:
        return any(place.buffer is self.status for place in self.inputs.values())

    @property
    def digest(self) -> str:
        """The same in every process, but blind to the code of `ckw.apply`'s functions."""
        values = (f"{node.digest} {place.offset}" for node, place in self.results + self.updates)
        return " ".join([*values, *map(_digest, walk(self.steps))])


def _digest(step: Step) -> str:
    """Of a block it has only the length."""

    def text(value: Any) -> Any:
        is_block = isinstance(value, tuple) and all(isinstance(each, Step) for each in value)
        if isinstance(value, frozenset):
            return sorted(map(text, value))
        return value.digest if isinstance(value, GraphNode) else len(value) if is_block else value

    return f"{type(step).__name__}{[text(getattr(step, each.name)) for each in fields(step) if each.name != 'name']}"


@dataclass(frozen=True)
class Pipeline:
    steps: list[Schedule | SerialPlan]
    scratch: list[list[Allocation]]
    chosen: list[tuple[OperatorCall, list[str], str]]
    micro_ops: int
    nests: int  # Before merging.
    workspace: float
    status: Allocation | None = None
    inherits_status: bool = False


def lower(
    job: Job, roots: Sequence[GraphNode], kept: Sequence[GraphNode] = (), producers: Producers | None = None
) -> list[Nest]:
    """One nest for each stored array, in an order that works. `roots` are the job's values, perhaps rewritten."""
    homes, updated = ([place for _, place in each] for each in (job.results, job.updates))
    stored = store(job.inputs, roots, homes, kept, updated=updated, producers=producers)
    maker, wanted = stored.maker(), zip(roots, job.results + job.updates, strict=True)
    return stored.nests + [maker.copy(root, place) for root, (_, place) in wanted if stored.places[root] != place]


def _outermost(steps: Block) -> list[GraphNode]:
    """The graphs that may become parallel stages."""
    return [node for step in steps if isinstance(step, Assign) for node in graphs(step)]


def _prepared(job: Job) -> list[GraphNode]:
    """The job's values, and then the outermost graphs of its steps."""
    # An update is computed apart and then copied, which merging undoes wherever that is safe.
    roots = [node for node, _ in job.results] + [graph.copy(x) if x.op is MicroOp.INPUT else x for x, _ in job.updates]
    roots = with_sweeps(roots + _outermost(job.steps))
    roots = roots if job.steps else narrowed(roots)
    if named := {step.symbol for step in job.steps if isinstance(step, Let)}:
        roots = defined(roots, lambda call: not named.isdisjoint(symbols_in(call)))
    return graph.rewrite(roots, functools.partial(spell_out, most=largest_temporary(roots)))


def _lower_steps(
    job: Job, roots: Sequence[GraphNode], target: Target, choose: Choose
) -> tuple[Sequence[Nest | Serial], int]:
    """The stages, and how many nests there were before merging. The roots are as `_prepared` gives them."""
    own, rest = roots[: len(job.roots)], iter(roots[len(job.roots) :])
    steps = tuple(with_graphs(x, [next(rest) for _ in graphs(x)]) if isinstance(x, Assign) else x for x in job.steps)
    maker = StageMaker(steps, Variables(steps, job.inputs, job.results, job.updates), target, choose)

    def finish(places: Mapping[GraphNode, Place]) -> list[Nest]:
        last = functools.partial(lower, replace(job, inputs=dict(places)), own, ())
        # What needs a `Let` runs in order, where there are no tiles.
        return last() if any(isinstance(step, Let) for step in steps) else with_chains(last, target, choose)[0]

    return maker.stages(finish), maker.unmerged


def _planned(name: str, stage: Serial, stages: Sequence[Nest | Serial], target: Target, choose: Choose) -> SerialPlan:
    shared = {buffer for other in stages if other is not stage for buffer in other.reads + other.writes}
    return plan_serial(name, stage, {x for x in stage.reads + stage.writes if x.slot is None} - shared, target, choose)


def plan(
    job: Job, target: Target, choose: Choose, workspace: float = math.inf, given: Collection[str] = ()
) -> Pipeline:
    """Equal steps share their choices, except those that are `given` values under their own names."""

    def draft(choose: Choose, layered: bool) -> Draft:
        settled = settle(roots, target, choose, rehearse, workspace)
        settled.roots = graph.rewrite(settled.roots, functools.partial(spread_out, target=target))
        if job.steps:
            return Draft(settled, *_lower_steps(job, settled.roots, target, choose), False)
        kept = residuals(settled.roots) if layered else []
        nests, unmerged = with_chains(functools.partial(lower, job, settled.roots, kept), target, choose)
        return Draft(settled, nests, unmerged, bool(kept))

    choices, steps = SharedChoices(choose, given), list[Schedule | SerialPlan]()
    with ranges.scope() if job.steps else contextlib.nullcontext():
        for step in job.steps:
            ranges.passed(step)
        roots = _prepared(job)
        made = choices.settle(draft)
    for number, nest in enumerate(made.nests):
        if isinstance(nest, Serial):
            steps.append(_planned(f"steps{number}", nest, made.nests, target, choose))
        else:
            steps += schedule(name := f"{nest.kind}{number}", nest, target, choices.of(name, nest))
    count = sum(bool(node.args) for node in graph.postorder(made.settled.roots))
    scratch = share_scratch([step.nest if isinstance(step, Schedule) else step for step in steps])
    return Pipeline(
        steps, scratch, made.settled.chosen, count, made.unmerged, workspace, job.status, job.inherits_status
    )


def write(w: KernelWriter, program: Pipeline, tensors: Sequence[Any], scalars: Sequence[Any]) -> None:
    def write_step(memory: Memory, step: Schedule, status: Tensor | None = None) -> None:
        if step.nest.call:
            write_call(w, memory, step.nest, lambda prefix: Prefixed(w, prefix, program.workspace, status))
        elif isinstance(step.nest, Chain):
            with stage(w, step.name, status):
                write_chain(w, step.name, memory, step.nest)
        else:
            with stage(w, step.name, status):
                writer = scatters if step.nest.scatters else gpu if w.target.path == "gpu" else cpu
                writer.write_stage(Body(w, memory, step.nest), step)

    memory, checked = Memory(w, tensors, scalars, program.scratch), program.inherits_status
    status = None if program.status is None else memory.flat(program.status)
    for is_parallel, run in itertools.groupby(program.steps, lambda step: isinstance(step, Schedule)):
        if is_parallel and not checked:
            write_steps(w, memory, [step for step in run if isinstance(step, Schedule)], write_step)
            continue
        for step in run:
            if isinstance(step, Schedule):
                write_step(memory, step, status)
            else:
                write_serial(w, memory, step, status, checked)
                checked |= step.stage.checks
