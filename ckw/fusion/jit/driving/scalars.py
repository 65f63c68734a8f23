"""Finds the scalars that only Python needs, such as the length of an array that shrinks, and keeps them there."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ckw.fusion.graph import GraphNode, steps
from ckw.fusion.graph.steps import Assign, External
from ckw.fusion.jit.driving import uses
from ckw.fusion.jit.driving.numbers import Host
from ckw.fusion.jit.driving.tree import Run, Tree, driven


def host_scalars(tree: Tree, kept: Collection[GraphNode], host: Host) -> frozenset[GraphNode]:
    """No kernel reads them, and they follow from sizes, from the call's numbers and from each other."""
    inside = [step for each in driven(tree) if isinstance(each, Run) for step in each.body]
    externals = uses.variables(tuple(each for each in driven(tree) if isinstance(each, External)))
    found = {x.target for x in inside if isinstance(x, Assign) and not x.target.shape}.difference(kept, externals)
    in_kernels = {symbol for each in inside for symbol in uses.named((each,))}

    def can_move(step: Any) -> bool:
        is_own = isinstance(step, Assign) and step.target in found and step.values.dtype == step.target.dtype
        is_own = is_own and in_kernels.isdisjoint(uses.symbols((step,)))
        return is_own and host.can_compute(step.values) and host.reads_back(step.values) <= found

    while needed := found.intersection(uses.variables(tuple(each for each in inside if not can_move(each)))):
        found -= needed
    return frozenset(found)


def out_of_runs(tree: Tree, scalars: Collection[GraphNode]) -> Tree:
    """What writes them comes before the run that it was in."""
    made: list[Any] = []
    for step in tree:
        if not isinstance(step, Run):
            made.append(steps.with_blocks(step, [out_of_runs(each, scalars) for each in steps.blocks(step)]))
            continue
        moved = [each for each in step.body if isinstance(each, Assign) and each.target in scalars]
        rest = tuple(each for each in step.body if each not in moved)
        made += [*moved, *[replace(step, body=rest)] * bool(rest)]
    return tuple(made)
