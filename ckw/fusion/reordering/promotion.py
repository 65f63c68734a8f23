"""Gives the one part of an array that a block touches a variable of its own, which can then be in registers."""

from __future__ import annotations

from dataclasses import replace

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, liveness
from ckw.fusion.graph.indices import axes, within
from ckw.fusion.graph.liveness import Live
from ckw.fusion.graph.steps import Assign, Block, Step
from ckw.fusion.reordering.accesses import Access, Coordinates, accesses, place, viewed, written
from ckw.fusion.reordering.dependence import named_in
from ckw.fusion.reordering.site import Site
from ckw.fusion.reordering.slicing import Cut, remaining
from ckw.fusion.reordering.spelling import everywhere, mapped, mentions, replacing
from ckw.ir.sizes import Symbol

_MOST_REGISTERS = 16


def _only_part(variable: GraphNode, touched: list[Access], varying: set[Symbol]) -> Cut:
    if any(each.at is None for each in touched):
        return (None,) * variable.ndim
    along = [{*each} for each in zip(*(each.at or () for each in touched), strict=True)]
    fixed = [next(iter(each)) if len(each) == 1 else None for each in along]
    return tuple(None if at is None or at.terms or mentions([at], varying) else at.constant for at in fixed)


def _collapsed(node: GraphNode) -> GraphNode:
    base, at = viewed(node)
    return graph.reindex(base, node.shape, at) if node.op is MicroOp.REINDEX and base.op is MicroOp.INPUT else node


def _in_place_of(block: Block, variable: GraphNode, part: GraphNode, cut: Cut) -> Block:
    def staying(at: Coordinates) -> Coordinates:
        return tuple(each for each, fixed in zip(at, cut, strict=True) if fixed is None)

    spread = {variable: graph.reindex(part, variable.shape, staying(axes(variable.shape)))}

    def change(step: Step) -> Step:
        step = mapped(step, lambda root: graph.rewrite([replacing(root, spread)], _collapsed)[0])
        if not isinstance(step, Assign) or step.target is not variable:
            return step
        step = Assign(part, step.values, staying(place(step)))
        return replace(step, at=None) if liveness.is_whole(step) else step

    return everywhere(block, change)


def promoted(block: Block, site: Site, dead: Live) -> Block:
    """No step may leave the block. Nothing after it reads the part that it writes of a variable that is `dead`."""
    touched: dict[GraphNode, list[Access]] = {}
    for each in accesses(block):
        touched.setdefault(each.variable, []).append(each)
    varying, changed = named_in(block), written(block)
    for variable, own in touched.items():
        shape, at = remaining(variable.shape, cut := _only_part(variable, own, varying))
        if len(shape) == variable.ndim or not all(map(site.proves, within(at, variable.shape))):
            continue
        part = site.supply.variable(variable.dtype, shape)
        inner = _in_place_of(block, variable, part, cut)
        last = [Assign(variable, part, tuple(at))] * (variable in changed and variable not in dead)
        is_read = part in liveness.along((*inner, *last), frozenset(), {})[0]
        first = [Assign(part, graph.reindex(variable, shape, at))] * is_read
        if not (first or last) or (isinstance(part.size, int) and part.size <= _MOST_REGISTERS):
            block = (*first, *inner, *last)
    return block
