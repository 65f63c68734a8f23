"""An `if` on a condition that only the device can tell. Both sides are traced, one after the other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.steps import Branch, Check, Let
from ckw.fusion.tracing.draft.regions import Gap, Region
from ckw.fusion.tracing.flow import joins
from ckw.fusion.tracing.flow.joins import AnyArray
from ckw.fusion.tracing.flow.paths import GONE, Edge, Paths, is_the_programs
from ckw.fusion.tracing.flow.state import Cell
from ckw.ir.sizes import Size
from ckw.runtime.guards.control import Jump

Side = Callable[[], Jump | None]

_ELEMENTWISE = (MicroOp.MAP, MicroOp.SELECT, MicroOp.REINDEX, MicroOp.COPY, MicroOp.TEST, MicroOp.INDEX)
_MAX_WASTED = 64  # Operations on arrays that may be done for nothing, to spare a branch.


@dataclass
class _Traced:
    """One side. It has an `edge` unless it has raised or is gone."""

    region: Region
    jump: Jump | None
    edge: Edge | None
    raised: Exception | None


def _facts(condition: GraphNode, holds: bool) -> list[Size]:
    tests = [each.constant for each in condition.indices if not each.terms] if condition.op is MicroOp.TEST else []
    return tests if holds else [-1 - each for each in tests if len(condition.indices) == 1]


def _side(paths: Paths, side: Side, cells: Sequence[Cell], facts: Sequence[Size]) -> _Traced:
    flow, base = paths.flow, paths.flow.region
    before, region = [(each, each.get()) for each in cells], flow.open(Region())
    jump, edge, raised = None, None, None
    try:
        with flow.local.given(facts):
            jump = side()
            edge = None if jump is GONE else paths.edge(cells, base, jump and jump.value)
    except Exception as error:
        if not is_the_programs(error) or flow.region is not region:
            flow.shut(region)
            raise
        paths.fail(raised := error)
    flow.shut(region)
    paths.restore(region)
    for cell, value in before:
        cell.set(value)
    return _Traced(region, jump, edge, raised)


def branch(
    paths: Paths, condition: GraphNode, then: Side, otherwise: Side, cells: Sequence[Cell], live: Sequence[Cell]
) -> Jump | None:
    """The sides may assign the `cells`, of which the `live` ones may be read afterwards."""
    pairs = zip((then, otherwise), (True, False), strict=True)
    first, second = sides = [_side(paths, side, cells, _facts(condition, holds)) for side, holds in pairs]
    if first.edge and second.edge and getattr(first.jump, "kind", None) == getattr(second.jump, "kind", None):
        goes_to = [x for target in paths.targets if first.jump and target.kind == first.jump.kind for x in target.cells]
        wanted = {each.key for each in (*live, *goes_to)}
        return _both_go_on(paths, condition, first, second, [each for each in cells if each.key in wanted])
    going = [each for each in sides if each.edge]
    going_on = min(going, key=lambda each: each.jump is not None, default=second)
    return _one_goes_on(paths, condition, going_on, second if going_on is first else first, going_on is first, cells)


def _resume(paths: Paths, side: _Traced, cells: Sequence[Cell]) -> None:
    """Gives Python the state in which a side ended."""
    assert side.edge is not None
    for holder in (*cells, *(holder for holder, _ in side.region.touched.values())):
        holder.set(side.edge.state[holder.key].value)


def _one_goes_on(
    paths: Paths, condition: GraphNode, live: _Traced, dead: _Traced, is_first: bool, cells: Sequence[Cell]
) -> Jump | None:
    flow, taken = paths.flow, graph.negate(condition) if is_first else condition
    if dead.edge and dead.jump:
        before = [(each, each.get()) for each in cells]
        with flow.reopened(dead.region):
            _resume(paths, dead, cells)
            paths.leave(dead.jump)
        paths.restore(dead.region)
        for cell, value in before:
            cell.set(value)
    if dead.raised and len(dead.region.steps) == 1:
        paths.fail(dead.raised, taken)
    else:
        blocks = ((), dead.region.steps) if is_first else (dead.region.steps, ())
        paths.add(Branch(condition, *blocks))
        flow.note_written(dead.region)
    paths.add()
    flow.inline(live.region)
    if live.raised:
        flow.region.steps.pop()
        raise live.raised
    if live.edge:
        _resume(paths, live, cells)
    return live.jump


def _only_picks(paths: Paths, condition: GraphNode, sides: Sequence[_Traced], cells: Sequence[Cell]) -> bool:
    """Whether both sides may as well be computed, and a SELECT choose."""
    steps = [step for side in sides for step in side.region.steps]
    if any(side.region.written for side in sides) or not all(isinstance(x, Check | Gap | Let) for x in steps):
        return False
    if _facts(condition, True) and any(isinstance(each, Let) for each in steps):
        return False
    behind: list[set[GraphNode]] = [set(), set()]
    holders, earlier = paths.holders(cells, [each.region for each in sides]), paths.weighed
    earlier.update(graph.postorder([condition], earlier))
    for _, plan, sights in paths.plans([each.edge for each in sides if each.edge], holders):
        for leaf, parts in joins.leaves(plan, *sights):
            if isinstance(leaf, AnyArray) and None in leaf.shape:
                return False
            for found, part in zip(behind, parts, strict=True):
                found.update(graph.postorder([part.node] if part.node else [], earlier))
    behind[0].update(graph.postorder([each.wrong for each in steps if isinstance(each, Check)], earlier))
    wasted = [each for each in behind[0] ^ behind[1] if each.args]
    earlier.update(behind[0] & behind[1])
    return all(each.op in _ELEMENTWISE for each in wasted) and sum(bool(x.shape) for x in wasted) <= _MAX_WASTED


def _both_go_on(
    paths: Paths, condition: GraphNode, first: _Traced, second: _Traced, cells: Sequence[Cell]
) -> Jump | None:
    flow, regions, edges = (
        paths.flow,
        (first.region, second.region),
        [each.edge for each in (first, second) if each.edge],
    )
    if _only_picks(paths, condition, (first, second), cells):
        for region, taken in zip(regions, (condition, graph.negate(condition)), strict=True):
            for step in region.steps:
                if isinstance(step, Check):
                    flow.check(graph.both(taken, step.wrong), flow.errors[step.number - 1])
                elif isinstance(step, Let):
                    flow.add(step)
        value = paths.meet(edges, cells, regions, condition)
    else:
        paths.add(Branch(condition, first.region.steps, second.region.steps))  # type: ignore[arg-type]
        flow.add(*flow.after(*regions))
        value = paths.meet(edges, cells, regions)
    return first.jump and Jump(first.jump.kind, value)
