"""A loop that is kept: its body is traced with a symbol for the counter, again until what it carries has settled."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ckw.errors import Error, Location
from ckw.fusion.graph import GraphNode
from ckw.fusion.graph.steps import Branch, Leave, Repeat, Scope
from ckw.fusion.mistakes import UnsupportedError
from ckw.fusion.tracing.draft.regions import Gap, Mark, Memory, Region, Repeating
from ckw.fusion.tracing.flow import joins, swaps
from ckw.fusion.tracing.flow.carrying import Carrying
from ckw.fusion.tracing.flow.joins import AnyArray, sight
from ckw.fusion.tracing.flow.paths import FINISHED, GONE, Edge, Paths, Target
from ckw.fusion.tracing.flow.slots import Slot
from ckw.fusion.tracing.flow.state import UNBOUND, Cell
from ckw.fusion.tracing.numbers import as_number
from ckw.ir import sizes
from ckw.ir.sizes import Size, Symbol, prefer
from ckw.runtime.guards.control import Jump

_MAX_PASSES = 8
_USUAL_COUNT = 64  # What heuristics take that of a `while` to be.


class UnsettledError(UnsupportedError):
    """What a loop carries changes its form. That may happen only in the first round."""


class ReturnsError(Exception):
    """A `return` would pass over the end of the loop, where arrays that have traded names are put back."""


@dataclass(frozen=True)
class Loop:
    """Its body may assign the `cells`, and may read the `carried` ones first.

    Of the rest, the `live` ones may be read after the loop. `key` is the same each time that the program comes here.
    """

    key: object
    line: Location
    cells: Sequence[Cell]
    carried: Sequence[Cell]
    live: Sequence[Cell]
    seen: Sequence[Cell] = ()  # All that it reads or assigns.
    result: Cell | None = None  # One of the `live` cells, if a `return` is to end the loop as a `break` does.


@dataclass
class Pass:
    """One run through the body, which has done so much `work`. Each of the `slots` comes with its value at the head."""

    region: Region
    counter: Symbol
    head: Gap
    slots: list[tuple[Slot, Any]]
    exits: Target
    back: Edge | None
    work: int

    @property
    def edges(self) -> list[Edge]:
        return [*filter(None, [self.back]), *self.exits.edges]


class Keeping:
    """One attempt. Unless it succeeds, the trace is as it was."""

    def __init__(self, paths: Paths, loop: Loop, count: Size | None, run: Callable[[Size], Jump | None]) -> None:
        self._paths, self._flow, self._loop, self._count, self._run = paths, paths.flow, loop, count, run
        self._carrying = Carrying(loop.cells, loop.carried, loop.line)
        self._changing: set[Memory] = set()

    def run(self, is_worthwhile: Callable[[Pass, list[GraphNode]], bool]) -> Jump | None:
        """How the loop ends, or None if it is not worthwhile. That is told from a pass and the values on entry."""
        promotions, ending = len(self._flow.promotions), None
        try:
            ending = self._settle(is_worthwhile)
        finally:
            if ending is None:
                self._flow.demote(promotions)
        return ending

    def _settle(self, is_worthwhile: Callable[[Pass, list[GraphNode]], bool]) -> Jump | None:
        jumps = self._jumps_out()
        for _ in range(_MAX_PASSES):
            with contextlib.ExitStack() as undoing:
                undoing.callback(self._carrying.reset)
                undoing.callback(
                    self._paths.attempt(region := Region(repeating=Repeating(self._count, self._changing)))
                )
                if self._was_wrong(done := self._pass(region)):
                    continue
                leaves = self._carrying.leaves(done.edges)
                if not is_worthwhile(done, [entry.node for _, (entry, *_) in leaves if entry.node]):
                    return None
                swapped = swaps.find(leaves, [value for _, value in done.slots], region)
                if swapped and self._jumps_out() > jumps:
                    raise ReturnsError
                self._check_memories(region, swapped)
                undoing.pop_all()
            return self._commit(done, swapped)
        raise UnsettledError("what the loop carries keeps changing its type", self._loop.line)

    def _jumps_out(self) -> int:
        return sum(len(each.edges) for each in self._paths.targets)

    def _pass(self, region: Region) -> Pass:
        flow, paths, count, work = self._flow, self._paths, self._count, self._flow.operations
        example = (_USUAL_COUNT if count is None else max(sizes.example(count), 0)) // 2
        counter, back = flow.symbol("k", 0, None if count is None else count - 1, example), None
        flow.add(head := Gap())
        slots = self._carrying.start(paths, sizes.symbolic(counter))
        exits = paths.target("break", self._loop.cells, region.parent)
        if result := self._loop.result:
            exits.result = result
            result.set(None)
        if (jump := self._run(sizes.symbolic(counter))) is None:
            back = paths.edge(self._loop.cells, exits.base, FINISHED.value)
        elif jump is not GONE:
            paths.leave(jump)
        paths.targets.remove(exits)
        flow.shut(region)
        return Pass(region, counter, head, slots, exits, back, flow.operations - work)

    def _was_wrong(self, done: Pass) -> bool:
        repeating, written = done.region.repeating, {*done.region.written}
        assert repeating is not None
        self._changing |= written
        is_news = self._carrying.learn(done.back, done.edges, done.region.touched)
        return is_news or repeating.is_stale or bool(repeating.assumed & written)

    def _check_memories(self, region: Region, swapped: swaps.Swap | None) -> None:
        """An array that a write has made unreadable must not be an argument, nor be read in the next round."""
        assert region.repeating is not None
        for each in swapped.storages if swapped else ():
            region.contents.pop(each, None)
            region.written.pop(each, None)
        for storage, found in region.contents.items():
            if isinstance(found, Error) and (storage.is_input or storage in region.repeating.entries):
                raise UnsettledError(found.reason, self._loop.line)

    def _commit(self, done: Pass, swapped: swaps.Swap | None) -> Jump:
        flow, loop, entry = self._flow, self._loop, Gap()
        _share_last_edge(done)
        for (slot, _), (_, sights) in zip(done.slots, self._carrying.leaves(done.edges), strict=True):
            for gap, seen in zip([entry, *(each.gap for each in done.edges)], sights, strict=True):
                slot.fill(gap, seen)
        self._settle_versions(done)
        repeat = Repeat(done.counter, self._count, done.region.steps, f"line {loop.line.line}")  # type: ignore[arg-type]
        flow.operations += 400
        self._paths.add(entry, Scope(done.exits.label, (repeat,)) if done.exits.edges else repeat)
        flow.add(*(marks := flow.after(done.region)))
        flow.origins |= {each.version: loop.key for each in marks}
        may_skip = self._count is not None and not prefer(self._count - 1)
        if not may_skip and not (done.exits.edges if self._count is None else done.edges):
            return GONE
        return Jump("break", self._leave(done, swapped, entry, may_skip))

    def _leave(self, done: Pass, swapped: swaps.Swap | None, entry: Gap, may_skip: bool) -> Any:
        """Gives Python the state after the loop, and returns whether that has finished."""
        loop, carrying, count, nothing = self._loop, self._carrying, self._count, sight(UNBOUND)
        values, leaves = [slot.arrive(loop.key) for slot, _ in done.slots], carrying.leaves(done.edges)
        restored = (
            swapped.members if swapped and swapped.finish(values, self._count, entry, done.head, done.edges) else ()
        )
        arrays = [
            (values[at].storage, [first if may_skip else nothing, *later])
            for at, (leaf, (first, *later)) in enumerate(leaves)
            if isinstance(leaf, AnyArray) and at not in restored
        ]
        remaining = iter(values)
        for cell in loop.cells:
            cell.set(UNBOUND)
        for holder, plan in carrying.plans.items():
            holder.set(joins.assembled(plan, remaining))
        for holder, stride in carrying.strides.items() if count is not None and not done.exits.edges else ():
            assert count is not None
            holder.set(carrying.entry[holder].value + stride * as_number(sizes.larger(count, 0)))
        # A variable that no round has assigned yet is still what it was before.
        before = [x for x in loop.live if may_skip or any(y.state[x.key].value is UNBOUND for y in done.exits.edges)]
        start = Edge(entry, {each.key: carrying.entry[each] for each in before}, sight(FINISHED.value))
        return self._paths.meet([start, *done.edges], loop.live, (), origin=loop.key, arrays=arrays)

    def _settle_versions(self, done: Pass) -> None:
        """Those that arrays had at the head are versions of their variables, or were what they held before."""
        assert done.region.repeating is not None
        for storage, (version, before) in done.region.repeating.entries.items():
            if storage in done.region.written and storage.home is not None:
                self._flow.variables[version] = storage.home
                done.head.steps.append(Mark(version))
            else:
                self._flow.same[version] = before


def _share_last_edge(done: Pass) -> None:
    """If a round ends by testing whether to leave, what it carries is assigned once, before that."""
    steps, back = done.region.steps, done.back
    at = max((at for at, each in enumerate(steps) if not isinstance(each, Gap)), default=0)
    if back is None or not done.exits.edges or not isinstance(last := steps[at], Branch):
        return
    leaving, inside = done.exits.edges[-1], list[Any]([*last.then, *last.otherwise])
    pairs = [(back.value, leaving.value), *((x, leaving.state.get(key)) for key, x in back.state.items())]
    is_bare = leaving.gap in inside and all(
        isinstance(x, Leave) or (isinstance(x, Gap) and not x.steps) for x in inside
    )
    if is_bare and sum(isinstance(x, Leave) for x in inside) == 1 and all(b and joins.is_same(a, b) for a, b in pairs):
        steps.remove(back.gap)
        steps.insert(at, back.gap)
        leaving.gap = Gap()
