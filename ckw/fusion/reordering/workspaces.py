"""Finds the arrays that are made once, but that each iteration of a loop fills for itself before it reads them.

Such an array is cleared as each iteration begins, which makes it private.
"""

from __future__ import annotations

from collections.abc import Sequence

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, steps
from ckw.fusion.graph.indices import Index, as_index
from ckw.fusion.graph.liveness import variables_in
from ckw.fusion.graph.steps import Assign, Block, Let, Repeat, Step
from ckw.fusion.reordering.accesses import Coordinates, Fact, facts_inside, read, reads, write_of, written
from ckw.fusion.reordering.dependence import holds, named_in
from ckw.fusion.reordering.independence import escapes, is_independent
from ckw.fusion.reordering.site import Site, inside_out
from ckw.fusion.reordering.spelling import everywhere, mentions
from ckw.fusion.reordering.work import mean_work
from ckw.ir import sizes
from ckw.ir.sizes import Size, Symbol, example, symbolic

# The first and the last position along each axis.
Box = list[tuple[Size, Size]]

_MOST_BOXES = 8


def _filled(step: Step, variable: GraphNode, rounds: Size | None = None) -> list[Box]:
    """What it surely writes. Of a loop, only so many `rounds` may count."""
    if isinstance(step, Assign) and step.target is variable and (at := write_of(step).at) is not None:
        used = [var for each in at for var in each.vars]
        is_box = len({*used}) == len(used) and all(x.linear and [*x.terms.values()] in ([], [1], [-1]) for x in at)
        return [[(each.lo, each.hi) for each in at]] * is_box
    if not isinstance(step, Repeat) or step.count is None or escapes(step.body):
        return []
    found, counter, inner = [], symbolic(step.counter), named_in(step.body)
    for box in (box for each in step.body for box in _filled(each, variable)):
        moving = [axis for axis, side in enumerate(box) if mentions(side, [step.counter])]
        if len(moving) != 1 or any(mentions(side, inner) for side in box):
            continue
        (first, last), far = box[moving[0]], (step.count if rounds is None else rounds) - 1
        for sign in (1, -1):
            if first == last and not mentions([start := first - counter * sign], [step.counter]):
                box[moving[0]] = (start, start + far) if sign > 0 else (start - far, start)
                found.append(box)
    return found


def _is_among(at: Coordinates, boxes: Sequence[Box], facts: Sequence[Fact]) -> bool:
    if holds(facts, as_index(-1)):
        return True
    if not boxes:
        return False
    beside: list[Index] = [
        x for own, (first, last) in zip(at, boxes[0], strict=True) for x in (first - 1 - own, own - last - 1)
    ]
    return all(_is_among(at, boxes[1:], (*facts, each)) for each in beside)


def _reads_its_own(block: Block, variable: GraphNode, boxes: list[Box], facts: tuple[Fact, ...]) -> bool:
    """Whether it reads only elements that are in the boxes, or that it has written."""
    for step in block:
        for each in (x for x in reads(steps.graphs(step)) if x.variable is variable):
            if each.at is None or not _is_among(each.at, boxes[::-1][:_MOST_BOXES], (*facts, *each.facts)):
                return False
        earlier = _filled(step, variable, symbolic(step.counter)) if isinstance(step, Repeat) else []
        for inner, known in zip(steps.blocks(step), facts_inside(step), strict=True):
            if not _reads_its_own(inner, variable, boxes + earlier, (*facts, *known)):
                return False
        boxes, facts = boxes + _filled(step, variable), (*facts, step) if isinstance(step, Let) else facts
    return True


def with_workspaces(block: Block, site: Site) -> Block:
    """The site is that of all the steps. An array counts only if only such loops read it, from the first on."""
    fixed = sizes.current().examples.keys()
    arrays = {x for x in written(block) - site.live if x.shape and {*sizes.symbols(x.shape)} <= fixed}
    users: dict[Symbol, list[GraphNode]] = {}

    def note(loop: Step, here: Site) -> Block:
        if isinstance(loop, Repeat) and (
            shared := (written(loop.body) & read(loop.body) & arrays) - here.private(loop)
        ):
            with here.inside(loop) as inner:
                light = [x for x in shared if example(x.size) <= mean_work(loop, loop.body)]
                own = [x for x in light if _reads_its_own(loop.body, x, [], inner.facts)]
            if own and is_independent(loop, here, here.private(loop).union(own)):
                users[loop.counter] = [x for x in own if not is_independent(loop, here, written(loop.body) - {x})]
        return (loop,)

    def is_read_elsewhere(inside: Block, array: GraphNode) -> bool:
        others = [step for step in inside if not (isinstance(step, Repeat) and array in users.get(step.counter, ()))]
        inner = (each for step in others for each in steps.blocks(step))
        own = variables_in(each for step in others for each in steps.graphs(step))
        return array in own or any(is_read_elsewhere(each, array) for each in inner)

    inside_out(note)(block, site)
    first = next((at for at, step in enumerate(block) if not named_in((step,)).isdisjoint(users)), 0)
    cleared = {
        counter: [Assign(x, graph.const(0, x.dtype, x.shape)) for x in sorted(own, key=lambda x: x.arg.slot)]
        for counter, own in users.items()
        if not any(is_read_elsewhere(block[first:], each) for each in own)
    }

    def change(step: Step) -> Step:
        if not isinstance(step, Repeat):
            return step
        return steps.with_blocks(step, [(*cleared.get(step.counter, ()), *step.body)])

    return everywhere(block, change) if cleared else block
