"""Gives the one part of an array that a block touches a variable of its own, which can then be in registers."""

from __future__ import annotations

from dataclasses import replace

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, liveness, steps
from ckw.fusion.graph.indices import axes, within
from ckw.fusion.graph.liveness import Live
from ckw.fusion.graph.steps import Assign, Block, Repeat, Step
from ckw.fusion.reordering.accesses import Access, Coordinates, accesses, place, read, viewed, written
from ckw.fusion.reordering.dependence import named_in
from ckw.fusion.reordering.site import Site
from ckw.fusion.reordering.slicing import Cut, remaining
from ckw.fusion.reordering.spelling import everywhere, mapped, mentions, replacing
from ckw.fusion.reordering.work import trips
from ckw.ir.sizes import Symbol, example, prefer

_MOST_REGISTERS = 16
# A row up to this long is copied as a whole, which several lanes do far sooner than they go through it one by one.
_LONGEST_ROW = 2**14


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


def is_row(variable: GraphNode, cut: Cut) -> bool:
    """Whether the part is one short run of memory."""
    sides = [
        (size, step) for size, step, at in zip(variable.shape, variable.arg.strides, cut, strict=True) if at is None
    ]
    return len(sides) == 1 and sides[0][1] == 1 and prefer(_LONGEST_ROW - sides[0][0])


def _is_mostly_used(part: GraphNode, block: Block) -> bool:
    """Whether a loop goes along it that is not much shorter."""
    loops, varying = (each for each in steps.walk(block) if isinstance(each, Repeat)), named_in(block)
    steady = (each for each in loops if each.count is not None and not mentions([each.count], varying))
    return any(2 * trips(each) > example(part.size) and part in read(each.body) | written(each.body) for each in steady)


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
        is_small = isinstance(part.size, int) and part.size <= _MOST_REGISTERS
        if not (first or last) or is_small or (is_row(variable, cut) and _is_mostly_used(part, inner)):
            block = (*first, *inner, *last)
    return block
