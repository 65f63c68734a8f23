"""Turns copies of whole arrays into swaps of their memory, and finds the variables that only one run needs."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from ckw.fusion.graph import GraphNode, MicroOp, liveness, steps
from ckw.fusion.graph.computation import Computation
from ckw.fusion.graph.liveness import Exits, Live
from ckw.fusion.graph.steps import Assign, Step
from ckw.fusion.jit.driving import uses
from ckw.fusion.jit.driving.costs import LEAST_SWAPPED
from ckw.fusion.jit.driving.tree import Run, Swap, Tree
from ckw.fusion.jit.driving.variables import NewVariables, form_of
from ckw.fusion.lowering.swaps import reads_around
from ckw.ir import sizes
from ckw.runtime.values.arguments import c_strides


def with_swaps(work: Computation, tree: Tree, kept: Live, new: NewVariables) -> Tree:
    """The contents of what is `kept` are needed afterwards."""
    return _Swapper(work, kept, new).block(tree, kept, {})


class _Swapper:
    def __init__(self, work: Computation, kept: Live, new: NewVariables) -> None:
        self._work, self._kept = work, kept
        self._spare = functools.cache(new)

    def block(self, tree: Tree, after: Live, exits: Exits) -> Tree:
        made: list[Any] = []
        for step, needed in zip(tree, liveness.along(tree, after, exits)[1:], strict=True):
            if isinstance(step, Run):
                made += self._run(step, needed)
            elif isinstance(step, Assign) and step.target.shape:  # One that changes the shape of its target.
                made.append(Swap(((step.target, step.values), (step.values, step.target))))
            else:
                at_end = liveness.at_end_of_blocks(step, needed, exits)
                made.append(steps.with_blocks(step, [self.block(each, *at_end) for each in steps.blocks(step)]))
        return tuple(made)

    def _run(self, run: Run, after: Live) -> list[Any]:
        """Inside the run, variables go by the names of those whose memory they are to get."""
        names: dict[GraphNode, GraphNode] = {}
        made: list[Step] = []
        before, *live = liveness.along(run.body, after, {})
        for step, needed in zip(run.body, live, strict=True):
            if isinstance(step, Assign) and (other := self._partner(step, needed)) is not None:
                if other is not step.values:
                    made += steps.renamed((Assign(other, step.values),), names)
                names[step.target], names[other] = names.get(other, other), names.get(step.target, step.target)
            else:
                made += steps.renamed((step,), names)
        outside = {*before, *(names.get(each, each) for each in after), *self._kept}
        own = {*uses.named(tuple(made))}
        private = frozenset(
            x for x in uses.variables(tuple(made)) if x not in outside or own & {*sizes.symbols(x.shape)}
        )
        pairs = tuple(pair for pair in names.items() if pair[0] is not pair[1])
        return [*[replace(run, body=tuple(made), private=private)] * bool(made), *[Swap(pairs)] * bool(pairs)]

    def _partner(self, step: Assign, needed: Live) -> GraphNode | None:
        """The variable whose memory the target is to get, if any."""
        target, values = step.target, step.values
        if not liveness.is_whole(step) or target.arg.strides != c_strides(target.shape):
            return None
        if values.op is MicroOp.INPUT:
            other = None if values in needed else values
        elif sizes.example(target.size) >= LEAST_SWAPPED and reads_around(step):
            other = self._spare(target.dtype, target.shape)
        else:
            other = None
        return other if other and form_of(self._work, other) == form_of(self._work, target) else None
