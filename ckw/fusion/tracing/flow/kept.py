"""A loop that is kept: its body is traced with a symbol for the counter, again until what it carries has settled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckw.errors import Error, Location
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.steps import Branch, Leave, Repeat, Scope
from ckw.fusion.mistakes import UnsupportedError
from ckw.fusion.tracing.array import Storage
from ckw.fusion.tracing.draft.regions import Gap, Mark, Memory, Region, Repeating
from ckw.fusion.tracing.flow import joins, swaps
from ckw.fusion.tracing.flow.joins import AnyArray, AnyNumber, Plan, Sight, Slot, sight
from ckw.fusion.tracing.flow.paths import FINISHED, GONE, Edge, Paths
from ckw.fusion.tracing.flow.state import UNBOUND, Cell, Holder
from ckw.fusion.tracing.numbers import as_number, is_on_device, is_size
from ckw.ir import sizes
from ckw.ir.sizes import Size, Symbol, prefer
from ckw.runtime.guards.control import Jump

_MAX_PASSES = 8
_USUAL_COUNT = 64  # What heuristics take that of a `while` to be.


class UnsettledError(UnsupportedError):
    """What a loop carries changes its form. That may happen only in the first round."""


@dataclass(frozen=True)
class Loop:
    """`round` runs the body at a position. It may assign the `cells`, and may read the `carried` ones first.

    Of the rest, the `live` ones may be read after the loop. `key` is the same each time that the program comes here.
    """

    key: object
    line: Location
    cells: Sequence[Cell]
    carried: Sequence[Cell]
    live: Sequence[Cell]
    seen: Sequence[Cell] = ()  # All that it reads or assigns.


@dataclass
class _Pass:
    """One run through the body. `heads` has the values that it started from, one for each of the `slots`."""

    region: Region
    counter: Symbol
    head: Gap
    slots: list[Slot]
    heads: list[Any]
    label: int = 0
    back: Edge | None = None
    breaks: list[Edge] = field(default_factory=list)

    @property
    def edges(self) -> list[Edge]:
        return [*filter(None, [self.back]), *self.breaks]


class Keeping:
    """One attempt. If it raises, the trace is as it was."""

    def __init__(self, paths: Paths, loop: Loop, count: Size | None, run: Callable[[Size], Jump | None]) -> None:
        self._paths, self._flow, self._loop, self._count, self._run = paths, paths.flow, loop, count, run
        self._entry: dict[Holder, Sight] = {each: sight(each.get()) for each in loop.cells}
        self._plans: dict[Holder, Plan] = {each: _first_plan(self._entry[each]) for each in loop.carried}
        self._kin: dict[tuple[int, int], set[Any]] = {}  # By holder and leaf: the memories that it may be.
        self._changing: set[Memory] = set()
        self._strides: dict[Holder, int] = {}  # What each round adds to these ints, which makes them sizes.
        self._strangers: dict[int, Holder] = {}  # The state besides variables that earlier passes have changed.
        self._had_strangers = False

    def run(self, is_worthwhile: Callable[[Region, list[GraphNode]], bool]) -> Jump | None:
        """How the loop ends, or None if it is better left to Python."""
        flow, paths = self._flow, self._paths
        targets = [(each, len(each.edges)) for each in paths.targets]

        def forget(region: Region, take_back: Callable[[], None]) -> None:
            if region.is_open:
                flow.shut(region)
            paths.restore(region)
            take_back()
            paths.targets[:] = [each for each, _ in targets]
            for target, edges in targets:
                del target.edges[edges:]
            for holder, before in self._entry.items():
                holder.set(before.value if isinstance(holder, Cell) else self._contents[holder.key])

        self._contents: dict[int, Any] = {}
        promotions = len(flow.promotions)
        for _ in range(_MAX_PASSES):
            with flow.attempt() as take_back:
                region = flow.open(Region(repeating=Repeating(self._changing)))
                try:
                    done = self._pass(region)
                    if self._has_settled(done):
                        if not is_worthwhile(region, [x.node for _, (x, *_) in self._leaves(done) if x.node]):
                            forget(region, take_back)
                            flow.demote(promotions)
                            return None
                        swapped = swaps.find(self._leaves(done), done.heads, region)
                        self._check_memories(region, swapped)
                        break
                except BaseException:
                    forget(region, take_back)
                    flow.demote(promotions)
                    raise
                forget(region, take_back)
        else:
            raise UnsettledError("what the loop carries keeps changing its type", self._loop.line)
        return self._commit(done, swapped)

    def _sights(self, holder: Holder, edges: Sequence[Edge]) -> list[Sight]:
        return [each.state.get(holder.key) or self._at_head[holder.key] for each in edges]

    def _leaves(self, done: _Pass) -> list[tuple[Any, tuple[Sight, ...]]]:
        """For each slot, its plan, and what it is on entry and then on each edge."""
        return [
            each
            for holder, plan in self._plans.items()
            for each in joins.leaves(plan, self._entry[holder], *self._sights(holder, done.edges))
        ]

    def _pass(self, region: Region) -> _Pass:
        flow, paths, count = self._flow, self._paths, self._count
        example = (_USUAL_COUNT if count is None else max(sizes.example(count), 0)) // 2
        done = _Pass(region, flow.symbol("k", 0, None if count is None else count - 1, example), Gap(), [], [])
        flow.add(done.head)
        for cell in self._loop.cells:
            cell.set(UNBOUND)
        arrays: dict[tuple[int, int], Storage] = {}
        for holder, plan in self._plans.items():
            slots = [Slot(leaf) for leaf, _ in joins.leaves(plan)]
            values = [each.arrive() for each in slots]
            if holder in self._strides:
                values = [self._entry[holder].value + self._strides[holder] * as_number(sizes.symbolic(done.counter))]
            if not isinstance(holder, Cell):
                paths.touch(holder)
            holder.set(joins.assembled(plan, iter(values)))
            done.slots += slots
            done.heads += values
            arrays |= {
                (holder.key, at): x.storage for at, x in enumerate(values) if isinstance(slots[at].plan, AnyArray)
            }
        for key, storage in arrays.items():
            storage.entangle(
                {
                    arrays.get(each, each)
                    for each in self._kin.get(key, ())
                    if each in arrays or isinstance(each, Storage)
                }
            )
        self._at_head = {each.key: sight(each.get()) for each in (*self._loop.cells, *self._plans)}
        assert region.parent is not None
        exits = paths.target("break", self._loop.cells, region.parent)
        if (jump := self._run(sizes.symbolic(done.counter))) is None:
            done.back = paths.edge(self._loop.cells, region.parent, FINISHED.value)
        elif jump is not GONE:
            paths.leave(jump)
        paths.targets.remove(exits)
        done.label, done.breaks = exits.label, exits.edges
        flow.shut(region)
        return done

    def _has_settled(self, done: _Pass) -> bool:
        """Learns from a pass, which is right if there was nothing to learn."""
        repeating, before = done.region.repeating, dict(self._plans)
        assert repeating is not None
        mistaken = repeating.assumed & {*done.region.written}
        self._changing |= {*done.region.written}
        is_sure = self._meet_strangers(done)
        for holder, plan in self._plans.items():
            for each in self._sights(holder, done.edges) if holder in before else ():
                plan = joins.widened(plan, each)
            if (reason := joins.conflict_in(plan)) and not isinstance(holder, Cell):
                raise UnsupportedError(f"it changes a {holder.name}, which is then {reason}", self._loop.line)
            self._plans[holder] = self._with_steady_shapes(holder, before.get(holder), plan, done)
        is_same = self._plans == before and not self._learn_strides(done)
        return not self._learn_kin(done) and is_same and is_sure and not mistaken and not repeating.is_stale

    def _with_steady_shapes(self, holder: Holder, old: Plan | None, new: Plan, done: _Pass) -> Plan:
        """Only an array whose length comes from the data is carried with a length that changes."""
        known = [leaf for leaf, _ in joins.leaves(old)] if old else []
        for leaf, (_, *sights) in joins.leaves(new, self._entry[holder], *self._sights(holder, done.edges)):
            if isinstance(leaf, AnyArray) and None in leaf.shape and leaf not in known:
                lengths = (x.node.shape[at] for x in sights if x.node for at, y in enumerate(leaf.shape) if y is None)
                if not any(map(sizes.is_local, lengths)):
                    return joins.Conflict("an array with another shape in each round")
        return new

    def _meet_strangers(self, done: _Pass) -> bool:
        """State that two passes have changed is from outside the loop, and is carried. Says if none can be left."""
        own = {each.key for each in (*self._loop.cells, *self._plans)}
        touched = {key: pair for key, pair in done.region.touched.items() if key not in own}
        for key, (holder, before) in touched.items():
            if key in self._strangers:
                self._entry[holder], self._contents[key] = sight(before), before
                self._plans[holder], self._at_head[key] = _first_plan(self._entry[holder]), self._entry[holder]
        is_sure = not touched or len(touched) == self._had_strangers
        self._strangers |= {key: holder for key, (holder, _) in touched.items()}
        self._had_strangers = len(touched)  # type: ignore[assignment]
        return is_sure

    def _learn_strides(self, done: _Pass) -> bool:
        before = len(self._strides)
        for holder in self._plans if done.back else ():
            head, end = self._at_head[holder.key].value, self._sights(holder, done.edges)[0].value
            is_open = all(is_on_device(each) and not is_size(each) for each in (head, end))
            stride = _gain(head.on_device.node, end.on_device.node) if is_open else None
            if stride is not None and is_size(self._entry[holder].value) and end.__class__ is int:
                self._strides[holder] = stride
        return len(self._strides) > before

    def _learn_kin(self, done: _Pass) -> bool:
        keys, sights = [], []
        for holder, plan in self._plans.items():
            found = joins.leaves(plan, self._entry[holder], *self._sights(holder, done.edges))
            for at, (leaf, seen) in enumerate(found):
                if isinstance(leaf, AnyArray):
                    keys.append((holder.key, at))
                    sights.append(seen)
        is_news = False
        for key, kin in zip(keys, joins.kinship(sights), strict=True):
            named = {keys[each] if isinstance(each, int) else each for each in kin}
            is_news |= not named <= self._kin.setdefault(key, set())
            self._kin[key] |= named
        return is_news

    def _check_memories(self, region: Region, swapped: swaps.Swap | None) -> None:
        """An array that a write has made unreadable must not be an argument, nor be read in the next round."""
        assert region.repeating is not None
        for each in swapped.storages if swapped else ():
            region.contents.pop(each, None)
            region.written.pop(each, None)
        for storage, found in region.contents.items():
            if isinstance(found, Error) and (storage.is_input or storage in region.repeating.entries):
                raise UnsettledError(found.reason, self._loop.line)

    def _commit(self, done: _Pass, swapped: swaps.Swap | None) -> Jump:
        flow, paths, loop, region, entry = self._flow, self._paths, self._loop, done.region, Gap()
        leaves = self._leaves(done)
        _share_last_edge(done)
        for slot, (_, sights) in zip(done.slots, leaves, strict=True):
            for gap, seen in zip([entry, *(each.gap for each in done.edges)], sights, strict=True):
                slot.fill(gap.steps, seen)
        self._settle_versions(done)
        repeat = Repeat(done.counter, self._count, region.steps, f"line {loop.line.line}")  # type: ignore[arg-type]
        flow.operations += 400
        paths.add(entry, Scope(done.label, (repeat,)) if done.breaks else repeat)
        flow.add(*(marks := flow.after(region)))
        flow.origins |= {each.version: loop.key for each in marks}
        ends = done.edges if self._count is not None else done.breaks
        may_skip = self._count is not None and not prefer(self._count - 1)
        if not ends and not may_skip:
            return GONE
        values = [each.arrive(loop.key) for each in done.slots]
        if swapped and swapped.finish(values, self._count, entry, done.head, done.edges):
            leaves = [(None, ()) if at in swapped.members else each for at, each in enumerate(leaves)]
        arrays = [
            (value.storage, [sights[0] if may_skip else sight(UNBOUND), *sights[1:]])
            for value, (leaf, sights) in zip(values, leaves, strict=True)
            if isinstance(leaf, AnyArray)
        ]
        remaining = iter(values)
        for cell in loop.cells:
            cell.set(UNBOUND)
        for holder, plan in self._plans.items():
            holder.set(joins.assembled(plan, remaining))
        start = Edge(entry, {each.key: self._entry[each] for each in loop.live}, sight(FINISHED.value))
        unset = {x.key for x in loop.live for each in done.breaks if each.state[x.key].value is UNBOUND}
        start.state = {key: seen if may_skip or key in unset else sight(UNBOUND) for key, seen in start.state.items()}
        finished = paths.meet([start, *done.edges], loop.live, (), origin=loop.key, arrays=arrays)
        return Jump("break", finished)

    def _settle_versions(self, done: _Pass) -> None:
        """Those that arrays had at the head are versions of their variables, or were what they held before."""
        assert done.region.repeating is not None
        for storage, (version, before) in done.region.repeating.entries.items():
            if storage in done.region.written and storage.home is not None:
                self._flow.variables[version] = storage.home
                done.head.steps.append(Mark(version))
            else:
                self._flow.same[version] = before


def _share_last_edge(done: _Pass) -> None:
    """If a round ends by testing whether to leave, what it carries is assigned once, before that."""
    steps, back = done.region.steps, done.back
    at = max((at for at, each in enumerate(steps) if not isinstance(each, Gap)), default=0)
    if back is None or not done.breaks or not isinstance(last := steps[at], Branch):
        return
    leaving, inside = done.breaks[-1], list[Any]([*last.then, *last.otherwise])
    pairs = [(back.value, leaving.value), *((x, leaving.state.get(key)) for key, x in back.state.items())]
    is_bare = leaving.gap in inside and all(
        isinstance(x, Leave) or (isinstance(x, Gap) and not x.steps) for x in inside
    )
    if is_bare and sum(isinstance(x, Leave) for x in inside) == 1 and all(b and joins.is_same(a, b) for a, b in pairs):
        steps.remove(back.gap)
        steps.insert(at, back.gap)
        leaving.gap = Gap()


def _gain(start: GraphNode, end: GraphNode) -> int | None:
    """`end - start`, if it is plainly a small constant."""
    gain = 0
    while end.op is MicroOp.MAP and end.arg.name in ("add", "subtract") and end.args[1].op is MicroOp.CONST:
        gain, end = gain + int(end.args[1].arg) * (1 if end.arg.name == "add" else -1), end.args[0]
    return gain if end is start and abs(gain) < 2**20 else None


def _first_plan(entry: Sight) -> Plan:
    """A number is taken to change, and anything else to stay, until a pass shows otherwise."""
    if entry.value is UNBOUND:
        return joins.NOTHING
    return loose if isinstance(loose := joins.loosened(entry), AnyNumber) else joins.Same(entry)
