"""Cuts a computation's steps into the runs that are one kernel each, and what Python drives between them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, layouts, shapes, steps
from ckw.fusion.graph.computation import Computation
from ckw.fusion.graph.evaluate import symbols_in
from ckw.fusion.graph.indices import axes
from ckw.fusion.graph.liveness import variables_in
from ckw.fusion.graph.nodes import MapFunction
from ckw.fusion.graph.steps import Assign, Block, Branch, Check, External, Leave, Let, Repeat, Scope, Step
from ckw.fusion.jit.driving import swapping, uses
from ckw.fusion.jit.driving.blocking import in_time_blocks
from ckw.fusion.jit.driving.costs import Costs
from ckw.fusion.jit.driving.numbers import Host
from ckw.fusion.jit.driving.scalars import host_scalars, out_of_runs
from ckw.fusion.jit.driving.tree import Cut, Run, Tree, driven, run_of
from ckw.fusion.jit.driving.typical import typical_sizes
from ckw.fusion.jit.driving.variables import NewVariables
from ckw.fusion.jit.registry import REGISTRY
from ckw.fusion.lowering.stages import fits_in_kernel
from ckw.fusion.numpy.hosted.kernels import KernelCall
from ckw.fusion.reordering.passes import reordered
from ckw.ir import sizes
from ckw.writer.api import Target

_CODE = np.dtype(np.int32)


def in_best_order(work: Computation) -> Computation:
    """For sizes like the current examples."""
    return reordered(work, REGISTRY["matmul"]._in_graph)


def cut(work: Computation, target: Target) -> Cut | None:
    """For sizes like the current examples. None if it is just one kernel."""
    work = in_time_blocks(work, target)
    typical, new = typical_sizes(work.steps), NewVariables(work)
    with sizes.Assumptions(sizes.current().examples | typical) as assumptions:
        results, ending = _ending(work, new)
        body, may_fail = (*work.steps, *ending), _may_fail_late((*work.steps, *ending), work)
        tree = _Cutter(body, results, host := Host(work), Costs(target, host), new).block(body)
        is_fixed = typical.keys().isdisjoint(sizes.symbols(size for each in results for size in each.shape))
        is_one_kernel = is_fixed and not may_fail and [type(x) for x in tree if not isinstance(x, Check)] == [Run]
        scalars = host_scalars(tree, kept := frozenset([*work.inputs, *results]), host)
        tree = swapping.with_swaps(work, out_of_runs(tree, scalars), kept, new)
        status = new(_CODE, (1,)) if any(isinstance(each, Run) and each.has_status for each in driven(tree)) else None
    sizes.rely_on(each for each in assumptions.guards if typical.keys().isdisjoint(sizes.symbols([each])))
    return None if is_one_kernel else Cut(work, tree, results, scalars, status, typical, assumptions.examples, may_fail)


def obstacle(work: Computation) -> str | None:
    """What it does that no one kernel can, however slowly."""
    named = {*uses.named(work.steps)}
    if (external := next((each for each in steps.walk(work.steps) if isinstance(each, External)), None)) is not None:
        return f"calls {external.name} between kernels"
    if named & {*sizes.symbols(size for each in work.results for size in each.shape)}:
        return "returns an array whose size depends on the data"
    in_order = [x for x in work.steps if not isinstance(x, Assign) or named & {*uses.symbols((x,))}]
    last = [x for x in (*work.results, *(x.values for x in work.updates)) if named & {*symbols_in(x)}]
    in_order += [Assign(NewVariables(work)(each.dtype, each.shape), each) for each in last]
    return None if fits_in_kernel(tuple(in_order)) else "needs launches that follow from the data or from a loop"


def _ending(work: Computation, new: NewVariables) -> tuple[tuple[GraphNode, ...], Block]:
    """A variable for each result, and the steps that fill those and make the updates."""
    natural, results = layouts.infer(work.results, {}), []
    for node in work.results:
        in_c_order = work.on_device or 0 in node.shape or not {*sizes.symbols(node.shape)} <= {*work.symbols}
        strides = shapes.c_strides(node.shape) if in_c_order else layouts.dense(node.shape, natural[node])
        results.append(new(node.dtype, node.shape, strides))
    first, last = list(map(Assign, results, work.results)), list[Assign]()
    for update in work.updates:
        values = update.values
        if not {each.target for each in last}.isdisjoint(variables_in([values])):
            first.append(Assign(values := new(values.dtype, values.shape), update.values))
        sides = zip(axes(values.shape), update.steps, update.starts, strict=True)
        last.append(Assign(work.inputs[update.position], values, tuple(x * step + start for x, step, start in sides)))
    return tuple(results), (*first, *last)


def _may_fail_late(block: Block, work: Computation) -> bool:
    """Whether it may fail once it has written to an input."""
    late = itertools.dropwhile(lambda step: uses.written((step,)).isdisjoint(work.inputs), block)
    return _has(tuple(late), Check | External)


def _has(block: Tree, kind: Any) -> bool:
    return any(isinstance(each, kind) for each in steps.walk(block))


def _reshapes(step: Step) -> bool:
    return isinstance(step, Assign) and step.at is None and step.values.shape != step.target.shape


def _needing(let: Let, rest: Block) -> Block:
    """The steps after it, up to the last that needs its symbol or that of another `Let` among them."""
    named, last = {let.symbol}, 0
    later = [{*uses.symbols((each,))} for each in rest]
    while found := [at for at in range(last, len(rest)) if named & later[at]]:
        named |= {each.symbol for each in rest[last : found[-1] + 1] if isinstance(each, Let)}
        last = found[-1] + 1
    return rest[:last]


class _Cutter:
    def __init__(self, whole: Block, results: Sequence[GraphNode], host: Host, costs: Costs, new: NewVariables) -> None:
        self._mentions = uses.mentions(whole) + Counter(results)
        self._host, self._costs, self._new = host, costs, new
        labels = (each.label for each in steps.walk(whole) if isinstance(each, Scope))
        self._labels = itertools.count(1 + max(labels, default=0))
        self._may_have_failed = False

    def block(self, block: Block) -> Tree:
        made: list[Any] = []
        while block:
            together = self._with_its_uses(block)
            if together:
                parts = self._inside_kernel(together)
            else:
                parts = [block[0]] if made and self._is_free_to_check(block[0], made[-1]) else self._parts(block[0])
            for each in parts:
                self._add(made, each)
            block = block[len(together) or 1 :]
        return tuple(made)

    def _with_its_uses(self, block: Block) -> Block:
        """If it starts with a `Let` of data that need not be read back, that and the steps that need it."""
        let = block[0]
        if not isinstance(let, Let) or not let.value.data:
            return ()
        together = (let, *_needing(let, block[1:]))
        return together if self._fits(together) and not self._costs.is_worth_reading_back(together) else ()

    def _add(self, made: list[Any], step: Any) -> None:
        """Joins runs, and moves what Python can do at once ahead of the run before it."""
        last = made[-1] if made and isinstance(made[-1], Run) else None
        if isinstance(step, Run):
            self._may_have_failed |= _has(step.body, Check)
            body = (*made.pop().body, *step.body) if last else step.body
            made.append(replace(step, body=body, has_status=self._may_have_failed))
        elif last and self._may_precede(step, last):
            made.insert(-1, step)
        else:
            made.append(step)

    def _parts(self, step: Step) -> list[Any]:
        first: list[Any] = []
        match step:
            case Assign(target, values) if _reshapes(step):
                spare = self._new(values.dtype, values.shape)
                return [run_of(Assign(spare, values)), Assign(target, spare)]
            case Assign():
                return [run_of(step)]
            case Check() if not self._is_checked_at_once(step):
                return [run_of(step)]
            case Repeat() | Scope() | Branch() if not self._is_driven(step):
                return self._inside_kernel((step,))
            case External(KernelCall(written=written), operands, results):
                # It works on its results, and the copies that fill those often become swaps.
                first += [run_of(*map(Assign, results, (operands[at] for at in written)))] if written else []
                own = dict(zip(written, results, strict=True))
                step = replace(step, operands=tuple(own.get(at, each) for at, each in enumerate(operands)))
            case Repeat(body=body):
                self._may_have_failed |= _has(tuple(x for x in body if not self._is_checked_at_once(x)), Check)
        step = steps.with_graphs(step, [self._for_host(each, first) for each in steps.graphs(step)])
        return [*first, steps.with_blocks(step, [*map(self.block, steps.blocks(step))])]

    def _for_host(self, node: GraphNode, first: list[Any]) -> GraphNode:
        """The same values, in a form that takes at most one read-back."""
        if node.op is MicroOp.INPUT or (self._host.can_compute(node) and len(self._host.reads_back(node)) < 2):
            return node
        first.append(run_of(Assign(variable := self._new(node.dtype, node.shape), node)))
        return variable

    def _fits(self, block: Block) -> bool:
        """An array whose shape only the kernel knows can be of no use outside it."""
        named, own = {*uses.named(block)}, uses.mentions(block)
        changing = {x for x in own if named & {*sizes.symbols(x.shape)}}
        changing |= {each.target for each in steps.walk(block) if isinstance(each, Assign) and _reshapes(each)}
        if any(own[each] < self._mentions[each] for each in changing):
            return False
        return fits_in_kernel(block)

    def _is_driven(self, step: Step) -> bool:
        if isinstance(step, Branch) and self._host.knows(step.condition):
            return True
        only_jumps = not isinstance(step, Repeat) and bool(uses.exits((step,)))
        return only_jumps or not self._fits((step,)) or self._costs.is_worth_driving(step)

    def _inside_kernel(self, block: Block) -> list[Any]:
        """A jump out of it ends the kernel's own scope, and then goes on in Python."""
        if not (exits := uses.exits(block)):
            return [run_of(*block)]
        label, way_out = next(self._labels), self._new(_CODE, ())
        codes = {each: graph.const(number, _CODE) for number, each in enumerate(exits, 1)}

        def closed(step: Step) -> Block:
            if isinstance(step, Leave) and step.label in codes:
                return Assign(way_out, codes[step.label]), Leave(label)
            inner = [tuple(x for each in body for x in closed(each)) for body in steps.blocks(step)]
            return (steps.with_blocks(step, inner),)

        taken = {each: graph.apply(MapFunction(np.equal), graph.BOOL, way_out, code) for each, code in codes.items()}
        run = run_of(Assign(way_out, graph.const(0, _CODE)), *closed(Scope(label, block)))
        return [run, *(Branch(condition, (Leave(each),)) for each, condition in taken.items())]

    def _is_checked_at_once(self, step: Step) -> bool:
        return isinstance(step, Check) and self._host.knows(step.wrong)

    def _is_free_to_check(self, step: Step, before: Any) -> bool:
        """Whether Python can make this check, having just waited for the device anyway."""
        has_waited = isinstance(before, Let | Check) and bool(self._host.reads_back(*steps.graphs(before)))
        is_simple = isinstance(step, Check) and self._host.can_compute(step.wrong)
        return is_simple and (has_waited or isinstance(before, External))

    def _may_precede(self, step: Any, run: Run) -> bool:
        if not isinstance(step, Let | Check) or (isinstance(step, Let) and step.symbol in uses.symbols((run,))):
            return False
        read = variables_in(steps.graphs(step))
        must_follow_checks = bool(read) or isinstance(step, Check)
        return uses.written((run,)).isdisjoint(read) and not (must_follow_checks and _has(run.body, Check))
