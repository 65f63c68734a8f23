"""Marks the loops whose iterations are independent, or are so once each part of them has totals of its own."""

from __future__ import annotations

from dataclasses import replace

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, steps
from ckw.fusion.graph.indices import as_index, axes, minimum
from ckw.fusion.graph.liveness import Live, variables_in
from ckw.fusion.graph.steps import Assign, Block, External, Leave, Let, Repeat, Scope, Step
from ckw.fusion.reordering.accesses import accesses, written
from ckw.fusion.reordering.accumulations import accumulation
from ckw.fusion.reordering.dependence import Iterations
from ckw.fusion.reordering.site import Site, attempt, with_inner
from ckw.fusion.reordering.spelling import CannotError
from ckw.fusion.reordering.work import work_of
from ckw.ir import sizes
from ckw.ir.sizes import example, prefer, symbolic

# A loop that adds to whole arrays is cut into so many parts, if it has this much work.
_PARTS, _LEAST_WORK = 16, 2**18


def escapes(block: Block) -> bool:
    """Whether it may leave a scope that is outside it."""
    inside = [*steps.walk(block)]
    return bool({x.label for x in inside if isinstance(x, Leave)} - {x.label for x in inside if isinstance(x, Scope)})


def is_independent(loop: Repeat, site: Site, apart: Live) -> bool:
    """If each iteration had its own copy of the variables that are `apart`."""
    if loop.count is None or escapes(loop.body) or any(isinstance(x, External) for x in steps.walk(loop.body)):
        return False
    shared = written(loop.body) - apart
    with site.inside(loop):
        touched = [each for each in accesses(loop.body) if each.variable in shared]
        return not Iterations(loop, site.facts).conflict(touched, touched)


def totals_of(loop: Repeat, private: Live) -> dict[GraphNode, str]:
    """The variables that it only accumulates into, each in one way."""
    kinds: dict[GraphNode, set[str]] = {}
    read = {*private}
    for step in steps.walk(loop.body):
        found = accumulation(step) if isinstance(step, Assign) else None
        read |= variables_in([found.term, *steps.graphs(step)[1:]] if found else steps.graphs(step))
        for target in steps.targets(step):
            kinds.setdefault(target, set()).add(found.kind if found else "")
    return {x: min(own) for x, own in kinds.items() if x not in read and len(own) == 1 and min(own)}


def _with_own_totals(loop: Repeat, totals: dict[GraphNode, str], private: Live, site: Site) -> Block:
    """Each iteration starts its totals afresh and stores them, and they are combined after the loop."""
    assert loop.count is not None
    own = {each: site.supply.variable(each.dtype, each.shape) for each in totals}
    before, first, last, after = [], [], [], []
    for total, kind in totals.items():
        shape = (loop.count, *total.shape)
        if not prefer(loop.count - (not sizes.is_local(loop.count))) or not site.supply.has_room(shape):
            raise CannotError("there may be no iterations, or too many")
        parts = site.supply.variable(total.dtype, shape)
        nothing = graph.identity(kind, total.dtype)
        before.append(Assign(parts, graph.broadcast(nothing, shape)))  # So it is private to a loop round this one.
        first.append(Assign(own[total], graph.broadcast(nothing, total.shape)))
        last.append(Assign(parts, own[total], (as_index(symbolic(loop.counter)), *axes(total.shape))))
        after.append(Assign(total, graph.combine(kind, [total, graph.reduce(kind, parts, [0])])))
    body = (*first, *steps.renamed(loop.body, own), *last)
    return (*before, replace(loop, body=body, private=private.union(own.values())), *after)


def marked(loop: Step, site: Site) -> Block:
    """Numbers that it accumulates into are kept apart only if an iteration has a loop, and so work enough."""
    if not isinstance(loop, Repeat) or loop.count is None:
        return (loop,)
    private = site.private(loop)
    has_loop = any(isinstance(each, Repeat) for each in steps.walk(loop.body))
    totals = {x: kind for x, kind in totals_of(loop, private).items() if has_loop and not x.shape}
    if not is_independent(loop, site, private.union(totals)):
        return (loop,)
    return _with_own_totals(loop, totals, private, site)


def with_private(loop: Step, site: Site) -> Block:
    """An independent loop has to name the variables that rewrites inside it have made, too."""
    if not isinstance(loop, Repeat) or loop.private is None:
        return (loop,)
    return (replace(loop, private=site.private(loop) | (loop.private & written(loop.body))),)


def _cut_up(loop: Repeat, site: Site) -> Block:
    private = site.private(loop)
    totals, count = totals_of(loop, private), loop.count
    if count is None or sizes.is_local(count) or example(count) < 2 * _PARTS:
        raise CannotError("it is too short")
    totals = {x: kind for x, kind in totals.items() if not is_independent(loop, site, written(loop.body) - {x})}
    cleared = _PARTS * sum(example(each.size) for each in totals)
    if not totals or work_of([loop]) < max(_LEAST_WORK, 8 * cleared):
        raise CannotError("it has too little work")
    if not is_independent(loop, site, private.union(totals)) or not prefer(count - _PARTS):
        raise CannotError("its iterations depend on each other")
    part, length, step = (site.supply.symbol(name) for name in ("part", "length", "step"))
    start, most = symbolic(part) * count // _PARTS, count // _PARTS + 1
    named = Let(loop.counter, as_index(start + symbolic(step)), count - 1)
    body = (
        Let(length, minimum(as_index((symbolic(part) + 1) * count // _PARTS - start), most), most),
        Repeat(step, symbolic(length), (named, *loop.body), loop.name),
    )
    return _with_own_totals(Repeat(part, _PARTS, body, loop.name), totals, private, site)


def in_parts(block: Block, site: Site) -> Block:
    """Cuts up the outermost loops that only their totals keep from being independent, as in a histogram."""
    made: list[Step] = []
    for step, here in site.along(block):
        if isinstance(step, Repeat) and step.private is not None:
            made.append(step)
        else:
            cut = attempt(_cut_up, step, here) if isinstance(step, Repeat) else ()
            made += cut or [with_inner(step, here, in_parts)]
    return tuple(made)
