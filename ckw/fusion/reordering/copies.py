"""Spares a time loop its copy, in `old = u.copy(); u[1:-1] = f(old)` or the one that `u[1:-1] = f(u)` needs.

The two arrays change places instead. They stay equal round the part that is written, or are made so again there.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, liveness, shapes, steps
from ckw.fusion.graph.indices import Index, axes, axis_vars
from ckw.fusion.graph.steps import Assign, Block, Check, Let, Repeat, Step
from ckw.fusion.reordering.accesses import accesses, reads, write_of, written
from ckw.fusion.reordering.dependence import overlap
from ckw.fusion.reordering.site import Site, with_inner
from ckw.fusion.reordering.spelling import replacing
from ckw.fusion.reordering.work import trips
from ckw.ir import sizes
from ckw.ir.sizes import Size, example, prefer

_LEAST_TRIPS, _LEAST_ELEMENTS = 3, 256


def _starts(step: Step) -> list[Size] | None:
    """Where it starts along each axis, if it writes a box that is most of its target, but not all."""
    if not isinstance(step, Assign) or step.at is None or liveness.is_whole(step):
        return None
    target, shape = step.target, step.values.shape
    if len(shape) != target.ndim or target.arg.strides != shapes.c_strides(target.shape):
        return None
    starts = [at - own for at, own in zip(step.at, axes(shape), strict=True)]
    fixed = {*sizes.symbols([*shape, *target.shape, *(x.constant for x in starts)])} <= sizes.current().examples.keys()
    if not fixed or any(each.terms for each in starts):
        return None
    is_large = 2 * example(step.values.size) > example(target.size) >= _LEAST_ELEMENTS
    return [each.constant for each in starts] if is_large else None


def _reads_around(step: Assign, site: Site) -> bool:
    write, every = write_of(step), {*axis_vars(step.values.shape)}
    own = (each for each in reads([step.values]) if each.variable is step.target and each.at != write.at)
    moving = (each for each in own if each.at and every <= {var for index in each.at for var in index.vars})
    return any(overlap(site.facts, each, write) for each in moving)


def _border(step: Assign, starts: list[Size], source: GraphNode) -> Iterator[Assign]:
    """Copies of the slabs that together are the rest of its target."""
    whole, inner = step.target.shape, step.values.shape
    for axis, (start, length) in enumerate(zip(starts, inner, strict=True)):
        for first, count in ((0, start), (start + length, whole[axis] - start - length)):
            if sizes.holds(count - 1):
                shape, corner = (*inner[:axis], count, *whole[axis + 1 :]), (*starts[:axis], first)
                at: list[Index] = [*axes(shape)]
                at[: axis + 1] = [each + shift for each, shift in zip(at, corner, strict=False)]
                yield Assign(step.target, graph.reindex(source, shape, at), tuple(at))


def _copy_before(body: Block, at: int, loop: Repeat, site: Site) -> int | None:
    """The number of the step that copies the target of this one, if nothing but it gives the copy any contents."""
    (target,) = steps.targets(body[at])
    for number in reversed(range(at)):
        step, others = body[number], (*body[:number], *body[number + 1 :])
        if isinstance(step, Assign) and step.values is target and step.at is None:
            copy, is_like = step.target, step.target.arg.strides == target.arg.strides
            is_free = copy not in written(others) and copy not in liveness.before(loop, site.live - {copy}, site.exits)
            return number if is_like and is_free and (copy.dtype, copy.shape) == (target.dtype, target.shape) else None
        if target in written((step,)) or not isinstance(step, Assign | Let | Check):
            return None
    return None


def _without_copy(loop: Repeat, at: int, site: Site) -> tuple[Block, Repeat] | None:
    """The steps that go before the loop, and the loop, if its step with this number needs a copy."""
    body, step = loop.body, loop.body[at]
    if not isinstance(step, Assign) or (starts := _starts(step)) is None:
        return None
    target, first = step.target, _copy_before(body, at, loop, site)
    if first is not None and (copy := steps.targets(body[first])[0]) in site.live and not _runs(loop):
        first = None
    if first is None:
        if not _reads_around(step, site):
            return None
        first, copy = at, site.supply.variable(target.dtype, target.shape)
    between = steps.renamed(body[first + 1 : at], {target: copy})
    spare = site.supply.variable(target.dtype, target.shape)
    swap = Assign(spare, copy), Assign(copy, target), Assign(target, spare)
    others = [each for each in accesses((*body[:at], *body[at + 1 :])) if each.writes and each.variable is target]
    slabs = _border(step, starts, copy)
    stale = [slab for slab in slabs if any(overlap(site.facts, each, write_of(slab)) for each in others)]
    moved = steps.with_graphs(step, [replacing(each, {target: copy}) for each in steps.graphs(step)])
    return (Assign(copy, target),), replace(loop, body=(*body[:first], *swap, *between, moved, *stale, *body[at + 1 :]))


def _runs(loop: Repeat) -> bool:
    return loop.count is not None and prefer(loop.count - 1)


def without_copies(block: Block, site: Site) -> Block:
    made: list[Step] = []
    for step, here in site.along(block):
        if not isinstance(step, Repeat) or step.private is None:
            step = with_inner(step, here, without_copies)
        if isinstance(step, Repeat) and step.private is None and trips(step) >= _LEAST_TRIPS:
            for each in step.body:
                with here.inside(step):
                    found = _without_copy(step, step.body.index(each), here) if each in step.body else None
                before, step = found or ((), step)
                made += before
        made.append(step)
    return tuple(made)
