"""Lowers blocks of steps to code for one stage: runs of merged nests, inside loops and branches."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ckw.fusion import graph
from ckw.fusion.graph import INT64, GraphNode, MicroOp, liveness
from ckw.fusion.graph.liveness import Exits, Live
from ckw.fusion.graph.steps import (
    Assign,
    Block,
    Branch,
    Check,
    Leave,
    Let,
    Repeat,
    Step,
    blocks,
    graphs,
    with_graphs,
)
from ckw.fusion.lowering import ranges
from ckw.fusion.lowering.assigns import Places, lower_assign, lower_new, lower_scalar
from ckw.fusion.lowering.calls import settle
from ckw.fusion.lowering.code import Code, Control, Item, Swap, items
from ckw.fusion.lowering.merge import drop_unused, merge
from ckw.fusion.lowering.nests import Allocation, Nest
from ckw.fusion.lowering.partition import largest_temporary, spell_out
from ckw.fusion.lowering.recurrences import carried
from ckw.fusion.lowering.runs import with_columns_packed, with_later_sum
from ckw.fusion.lowering.scatters import in_one_part
from ckw.fusion.lowering.schedule import worth_merging_in_order
from ckw.fusion.lowering.swaps import is_move, reads_around
from ckw.writer.api import Target

# What an implementation is chosen for, if a serial stage is to run it.
ONE_CORE = Target(("cpu", "portable"))


def defined(roots: Sequence[GraphNode], wanted: Callable[[GraphNode], bool] = bool) -> list[GraphNode]:
    """With definitions in place of the `wanted` calls of operators, except for those whose definitions are slow."""

    def rule(node: GraphNode) -> GraphNode:
        is_plain = node.op is MicroOp.CALL and node.arg.meaning is None
        return graph.copy(node.args[0]) if is_plain and wanted(node) else node

    return graph.rewrite(roots, rule)


def _is_guard(item: Item) -> bool:
    """Whether what follows it runs only if it has done nothing."""
    if isinstance(item, Control) and isinstance(step := item.step, Branch):
        return not step.otherwise and bool(step.then) and isinstance(step.then[-1], Leave)
    return isinstance(item, Control) and isinstance(item.step, Check)


class BlockMaker:
    """Where a step gives a whole variable that is `swapped` new contents, the old ones need not be written over."""

    def __init__(self, places: Places, swapped: Live, target: Target, numbers: Iterator[int]) -> None:
        self._places, self._swapped, self._target, self._numbers = places, swapped, target, numbers

    def _stem(self) -> str:
        return f"t{next(self._numbers)}_"

    def block(self, block: Block, after: Live, exits: Exits) -> Code:
        live = liveness.along(block, after, exits)
        code: list[Item] = []
        run: list[Nest] = []
        with ranges.scope():
            for step, (earlier, later) in zip(block, itertools.pairwise(live), strict=True):
                nests, item = self.step(step, later, exits)
                is_early = bool(nests) and not run and self._before_guard(code, nests[0])
                run += nests[is_early:]
                if item is not None:
                    code += [*self._merged(run, earlier, [x for each in items([item]) for x in each.reads]), item]
                    run = []
                ranges.passed(step)
            return (*code, *self._merged(run, after))

    def _merged(self, run: Sequence[Nest], live: Live, wanted: Sequence[Allocation] = ()) -> list[Nest]:
        if sum(bool(nest.rows or nest.sweep) for nest in run) > 1:
            run = merge(run, functools.partial(worth_merging_in_order, target=self._target))
        used = drop_unused(run, {*wanted, *(self._places[each].buffer for each in live if each in self._places)})
        return [each for nest in used for each in with_columns_packed(nest, self._stem())]

    def _before_guard(self, code: list[Item], nest: Nest) -> bool:
        """Moves a reduction into the pass of the guard that the code ends with, as `x[i]` follows a check of `i`.

        Only loads that are proven or checked run early, and they give nothing but temporaries.
        """
        if len(code) < 2 or not _is_guard(code[-1]) or not isinstance(code[-2], Nest):
            return False
        is_temporary = all(place.buffer not in nest.writes for place in self._places.values())
        if is_temporary and (both := with_later_sum(code[-2], nest)):
            code[-2] = both
            return True
        return False

    def step(self, step: Step, after: Live, exits: Exits) -> tuple[list[Nest], Control | Swap | None]:
        """Nests, and what comes after them."""
        roots = settle(
            defined(graphs(step)), ONE_CORE, lambda _, first, *others: first, lambda *_: None, math.inf
        ).roots
        most = largest_temporary(roots)
        own = with_graphs(step, graph.rewrite(roots, lambda node: in_one_part(spell_out(node, most))))
        if isinstance(own, Assign):
            return self._assign(own, after)
        nests: list[Nest] = []
        value = None
        if isinstance(own, Let | Branch | Check):
            node = graph.make(MicroOp.INDEX, INT64, (), indices=[own.value]) if isinstance(own, Let) else graphs(own)[0]
            nests, value = lower_scalar(node, self._places, self._stem())
        inner = []
        for number, block in enumerate(blocks(step)):
            with ranges.inside(step, number):
                inner.append(self.block(block, *liveness.at_end_of_blocks(step, after, exits)))
        if isinstance(step, Repeat):
            nests, inner[0] = carried(step, inner[0])
        return nests, Control(step, value, tuple(inner), self._own(step, inner))

    def _own(self, step: Step, inner: Sequence[Code]) -> frozenset[Allocation] | None:
        if not isinstance(step, Repeat) or step.private is None:
            return None
        shared = {place.buffer for node, place in self._places.items() if node not in step.private}
        return frozenset(buffer for item in items(inner[0]) for buffer in item.writes) - shared

    def _assign(self, step: Assign, after: Live) -> tuple[list[Nest], Swap | None]:
        place = self._places[step.target]
        if step.target in self._swapped and step.values in self._swapped and is_move(step, after):
            return [], Swap(place.buffer, self._places[step.values].buffer)
        if step.target in self._swapped and reads_around(step):
            spare = replace(place, buffer=replace(place.buffer, name=f"{place.buffer}_next"))
            return lower_new(step.values, spare, self._places, self._stem()), Swap(place.buffer, spare.buffer)
        return lower_assign(step, self._places, self._stem(), self._target.path != "gpu"), None
