"""Turns a loop into steps on whole arrays, with one more axis. Each step then does its part of every iteration.

That keeps the results if the steps can be put in an order that every dependence follows. A step may read what its own
later iterations write, as it reads before it writes, and accumulations of one kind may come in any order.
"""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, steps
from ckw.fusion.graph.indices import as_index, within
from ckw.fusion.graph.steps import Assign, Block, Branch, Check, Repeat, Step
from ckw.fusion.reordering.accesses import Access, old, place, reads, write_of
from ckw.fusion.reordering.accumulations import Accumulation, accumulation, reduced
from ckw.fusion.reordering.dependence import Iterations
from ckw.fusion.reordering.lifting import Lifting
from ckw.fusion.reordering.padding import Padding
from ckw.fusion.reordering.site import Site
from ckw.fusion.reordering.spelling import CannotError
from ckw.fusion.reordering.straight import Line, Straightener
from ckw.fusion.reordering.work import mean_work, work_of
from ckw.ir import sizes
from ckw.ir.sizes import Size, example, prefer

# Masks may multiply the work by this much. A triangle doubles it.
_MOST_WASTE = 3.5
_MOST_REPEATED = 1.3
# So much work in an iteration costs less than a branch that skips it.
_LIGHT = 400
# Lowering writes out a reduction this short, if its result would be large.
_SHORT = 64


@dataclass(frozen=True)
class _Statement:
    """The old value in an accumulation is not among the `reads`, and neither is anything private."""

    line: Line
    accumulation: Accumulation | None
    reads: list[Access]
    writes: list[Access]


def _statement(line: Line, private: Collection[GraphNode]) -> _Statement:
    step = line.step
    found = accumulation(step) if isinstance(step, Assign) and step.target not in private else None
    roots = [found.term, *steps.graphs(step)[1:]] if found else steps.graphs(step)
    read, written = (
        [replace(x, facts=(*line.tests, *x.facts)) for x in each if x.variable not in private]
        for each in (reads(roots), [write_of(step)] if isinstance(step, Assign) else [])
    )
    return _Statement(line, found, read, written)


def _precedes(a: _Statement, b: _Statement, iterations: Iterations, gap: int) -> bool:
    """Whether `b` may depend on what `a` did at least so many iterations before."""
    commute = a.accumulation and b.accumulation and a.accumulation.kind == b.accumulation.kind
    return iterations.conflict(a.reads, b.writes, gap) or iterations.conflict(
        a.writes, b.reads if commute else b.reads + b.writes, gap
    )


def _ordered(body: Sequence[_Statement], iterations: Iterations, private: Collection[GraphNode]) -> list[_Statement]:
    if any(iterations.conflict(each.writes, each.reads) for each in body):
        raise CannotError("an iteration reads what an earlier one wrote")
    pairs = [*itertools.combinations(range(len(body)), 2)]
    backward = [(b, a) for a, b in pairs if _precedes(body[b], body[a], iterations, 1)]
    if not backward:
        return list(body)
    own = [{*graph.postorder([*steps.graphs(x.line.step), *steps.targets(x.line.step)])} & {*private} for x in body]
    sorter = graphlib.TopologicalSorter(dict.fromkeys(range(len(body)), ()))
    for a, b in pairs:
        if own[a] & own[b] or isinstance(body[a].line.step, Check) or _precedes(body[a], body[b], iterations, 0):
            sorter.add(b, a)
    for a, b in backward:
        sorter.add(b, a)
    try:
        return [body[number] for number in sorter.static_order()]
    except graphlib.CycleError:
        raise CannotError("its steps depend on each other") from None


class _Widener:
    def __init__(self, loop: Repeat, count: Size, site: Site, lines: Sequence[Line], private: set[GraphNode]) -> None:
        self._loop, self._site, self._private = loop, site, private
        self.padding = Padding(loop, [each.step for each in lines], site.supply)
        self._lifting = Lifting(loop.counter, count, {*map(self.padding.node, private)}, site.supply)

    def step(self, statement: _Statement) -> Step:
        line, padding, lifting = statement.line, self.padding, self._lifting
        if isinstance(line.step, Check):
            wrong = graph.combine("min", [graph.test((), line.tests), padding.node(line.step.wrong)])
            return replace(line.step, wrong=graph.reduce("max", lifting.node(wrong), [0]))
        step, spare = padding.assign(line.step), padding.tests(line.step.values.shape)
        if line.tests or spare or line.optional:
            self._check_inside(step)
        happens = graph.test(step.values.shape if spare else (), [*line.tests, *spare])
        if statement.accumulation and not lifting.moves(step):
            kind, term = statement.accumulation.kind, padding.node(statement.accumulation.term)
            total = reduced(kind, lifting.node(graph.select(happens, term, graph.identity(kind, term.dtype))), [0])
            values = graph.combine(kind, [graph.cast(old(step), term.dtype), total])
            return Assign(step.target, graph.cast(values, step.target.dtype), line.step.at and step.at)
        if line.step.target not in self._private:
            writes = [write_of(step)]
            if not lifting.moves(step) or Iterations(self._loop, self._site.facts).conflict(writes, writes):
                raise CannotError("two iterations write one element")
        elif line.step.at is None:  # Nothing reads its spare elements.
            happens = graph.test((), line.tests)
        return lifting.assign(replace(step, values=graph.select(happens, step.values, old(step))))

    def _check_inside(self, step: Assign) -> None:
        if not all(self._site.proves(each, self._loop) for each in within(place(step), step.target.shape)):
            raise CannotError("a write that does not happen may be outside its array")


def _check_pays(loop: Repeat, lines: Sequence[Line], made: Sequence[Step], site: Site, is_padded: bool) -> None:
    assert loop.count is not None
    if any(line.optional and work_of([line.step]) > _LIGHT for line in lines):
        raise CannotError("a branch saves much work")
    useful = sum(mean_work(loop, [line.step], line.tests) for line in lines)
    if is_padded and useful > _MOST_REPEATED * mean_work(loop, loop.body):
        raise CannotError("its steps, each with a mask of its own, would no longer share their work")
    if work_of(made) > max(example(loop.count), 1) * (_MOST_WASTE * useful + _LIGHT):
        raise CannotError("masks would waste too much work")
    nodes = graph.postorder([each for step in made for each in (*steps.graphs(step), *steps.targets(step))])
    before = {*graph.postorder([each for x in lines for each in (*steps.graphs(x.step), *steps.targets(x.step))])}
    if not all(site.supply.has_room(node.shape) for node in nodes if node not in before and _is_stored(node)):
        raise CannotError("it would take too much memory")


def _is_stored(node: GraphNode) -> bool:
    if node.op is not MicroOp.REDUCE:
        return node.op is MicroOp.INPUT or (node.op is MicroOp.CALL and node.arg.by_lines)
    length = graph.shapes.count([node.args[0].shape[axis] for axis in node.arg[1]])
    return not isinstance(length, int) or length > _SHORT


def widened(loop: Step, site: Site) -> Block:
    """Raises `CannotError` if that might change the results, or would not pay."""
    if not isinstance(loop, Repeat) or (count := loop.count) is None:
        return (loop,)
    if sizes.proven(-count):
        return ()
    straightener = Straightener(site.supply, site.private(loop))
    with site.inside(loop) as inner:
        lines = straightener.forwarded([*straightener.lines(loop.body)], inner.facts)
        private = straightener.private
        body = _ordered([_statement(each, private) for each in lines], Iterations(loop, site.facts), private)
        widener = _Widener(loop, count, site, lines, private)
        made = tuple(map(widener.step, body))
        _check_pays(loop, lines, made, site, bool(widener.padding.lengths))
    return _guarded(made, count, site)


def _guarded(made: Block, count: Size, site: Site) -> Block:
    """Only a local length may be 0, and none negative. Nor may a loop that never ran write outside an array."""
    nodes = graph.postorder([each for step in made for each in steps.graphs(step)])
    lengths = dict.fromkeys([count, *(size for node in nodes for size in node.shape)])
    if not all(prefer(each - 1) for each in lengths if not sizes.is_local(each)):
        raise CannotError("an array is empty")
    claims = [as_index(each) for each in lengths if sizes.is_local(each)]
    inside = [x for step in made if isinstance(step, Assign) for x in within(place(step), step.target.shape)]
    runs = as_index(count - 1)
    if not all(site.proves(each, runs) for each in claims):
        raise CannotError("a length may be negative")
    if not sizes.is_local(count) or site.proves(runs) or all(map(site.proves, claims + inside)):
        return made
    return (Branch(graph.test((), [runs]), made),)
