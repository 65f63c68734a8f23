"""What a loop carries from round to round. Each pass over its body starts from what the earlier ones have shown."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckw.errors import Location
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.mistakes import UnsupportedError
from ckw.fusion.tracing.array import Storage
from ckw.fusion.tracing.flow import joins
from ckw.fusion.tracing.flow.joins import AnyArray, AnyNumber, Conflict, Plan, Sight, sight
from ckw.fusion.tracing.flow.paths import Edge, Paths
from ckw.fusion.tracing.flow.slots import Length, Slot, lengths_on_paths
from ckw.fusion.tracing.flow.state import UNBOUND, Cell, Holder, Maybe
from ckw.fusion.tracing.numbers import as_number, as_size, is_on_device, is_size
from ckw.ir.sizes import Size, is_local, prefer

Leaf = tuple[Holder, int]  # A number or an array, by its position in what a holder has.


@dataclass(frozen=True)
class _Kind:
    """Axes of one `number` have been equally long in every round, and none longer than `most`."""

    number: int
    most: Size | None


class Carrying:
    """`entry` has what each holder has before the loop, and `plans` those that are carried."""

    def __init__(self, cells: Sequence[Cell], carried: Sequence[Cell], line: Location) -> None:
        self.entry: dict[Holder, Sight] = {each: sight(each.get()) for each in cells}
        self.plans: dict[Holder, Plan] = {each: _first_plan(self.entry[each]) for each in carried}
        self._line = line
        self._heads: dict[Holder, Sight] = {}  # What each had at the start of the latest pass.
        self._kin: dict[Leaf, set[Leaf | Storage]] = {}  # The memories that each array may be.
        self.strides: dict[Holder, int] = {}  # What each round adds to these ints, which makes them sizes.
        self._uneven: set[Holder] = set()  # Those that only seemed to have one.
        self._lengths: dict[Leaf, dict[int, _Kind]] = {}  # For the axes whose lengths change.
        self._strangers: list[dict[int, Holder]] = [{}]  # For each pass, the other state that it has changed.

    def reset(self) -> None:
        for holder, before in self.entry.items():
            holder.set(before.value)

    def start(self, paths: Paths, counter: Size) -> list[tuple[Slot, Any]]:
        """Gives Python the state at the head of any round. Returns a slot for each leaf, with its value."""
        found: dict[Leaf, tuple[Slot, Any]] = {}
        length = functools.cache(lambda kind: Length(kind.most))
        for holder in self.entry:
            if not isinstance(holder, Cell):
                paths.touch(holder)
            plan = self.plans.get(holder, joins.NOTHING)
            slots = [
                Slot(leaf, {axis: length(x) for axis, x in self._lengths.get((holder, at), {}).items()})
                for at, (leaf, _) in enumerate(joins.leaves(plan))
            ]
            values = [each.arrive() for each in slots]
            if holder in self.strides:
                values = [self.entry[holder].value + self.strides[holder] * as_number(counter)]
            holder.set(joins.assembled(plan, iter(values)))
            found |= {(holder, at): pair for at, pair in enumerate(zip(slots, values, strict=True))}
        arrays = {leaf: value.storage for leaf, (slot, value) in found.items() if isinstance(slot.plan, AnyArray)}
        for leaf, storage in arrays.items():
            kin = self._kin.get(leaf, ())
            storage.entangle(
                x if isinstance(x, Storage) else arrays[x] for x in kin if type(x) is Storage or x in arrays
            )
        self._heads = {each: sight(each.get()) for each in self.entry}
        return [found[leaf] for leaf, _, _ in self._leaves(())]

    def _on(self, edges: Sequence[Edge], holder: Holder) -> list[Sight]:
        return [each.state.get(holder.key) or self._heads.get(holder) or self.entry[holder] for each in edges]

    def _leaves(self, edges: Sequence[Edge]) -> Iterator[tuple[Leaf, Any, tuple[Sight, ...]]]:
        for holder, plan in self.plans.items():
            for at, (leaf, sights) in enumerate(joins.leaves(plan, self.entry[holder], *self._on(edges, holder))):
                yield (holder, at), leaf, sights

    def leaves(self, edges: Sequence[Edge]) -> list[tuple[Any, tuple[Sight, ...]]]:
        """For each slot, its plan, and what it is on entry and then on each edge."""
        return [(plan, sights) for _, plan, sights in self._leaves(edges)]

    def learn(self, back: Edge | None, edges: Sequence[Edge], touched: dict[int, tuple[Holder, Any]]) -> bool:
        """Takes in how a pass has ended. Returns whether there was anything to learn, in which case it was wrong."""
        before = dict(self.plans)
        for holder, plan in before.items():
            self.plans[holder] = self._widened(holder, plan, self._on(edges, holder))
        news = [
            self._learn_kin(edges),
            self._learn_lengths(edges),
            self.plans != before or (back and self._learn_strides(back)),
        ]
        return any([*news, self._meet_strangers(touched)])

    def _widened(self, holder: Holder, old: Plan, sights: Sequence[Sight]) -> Plan:
        plan = old
        for each in sights:
            plan = joins.widened(plan, each)
        if self.entry[holder].value is None and all(x.value is not None and type(x.value) is not Maybe for x in sights):
            plan = Conflict("None only before the first round")
        known = [leaf for leaf, _ in joins.leaves(old)]
        for leaf, (entry, *later) in joins.leaves(plan, self.entry[holder], *sights):
            if leaf not in known and (reason := _changes_form(leaf, entry, later)):
                plan = Conflict(reason)
        if (reason := joins.conflict_in(plan)) and not isinstance(holder, Cell):
            raise UnsupportedError(f"it changes a {holder.name}, which is then {reason}", self._line)
        return plan

    def _meet_strangers(self, touched: dict[int, tuple[Holder, Any]]) -> bool:
        """A container or a closure's variable is from outside the loop if two passes change it, and is then carried."""
        own = {each.key for each in self.entry}
        new = {key: pair for key, pair in touched.items() if key not in own}
        again = [pair for key, pair in new.items() if any(key in each for each in self._strangers)]
        for holder, before in again:
            self.entry[holder] = sight(before)
            self.plans[holder] = _first_plan(self.entry[holder])
        self._strangers.append({key: holder for key, (holder, _) in new.items() if holder not in self.plans})
        return bool(again) or len(new) > len(self._strangers[-2])

    def _learn_strides(self, back: Edge) -> bool:
        """A stride may have come from an array that was taken not to change, so each pass has to bear it out."""
        before = dict(self.strides)
        for holder in (each for each in self.plans if each not in self._uneven):
            head, end = self._heads[holder].value, self._on([back], holder)[0].value
            if holder in before:
                if not is_size(end) or as_size(end) - as_size(head) != before[holder]:
                    del self.strides[holder]
                    self._uneven.add(holder)
                continue
            is_open = all(is_on_device(each) and not is_size(each) for each in (head, end))
            stride = _gain(head.on_device.node, end.on_device.node) if is_open else None
            if stride is not None and self.entry[holder].value.__class__ is int and end.__class__ is int:
                self.strides[holder] = stride
        return self.strides != before

    def _learn_lengths(self, edges: Sequence[Edge]) -> bool:
        before, kinds = self._lengths, dict[object, _Kind]()
        self._lengths = {}
        for leaf, plan, sights in self._leaves(edges):
            for axis, (first, *later) in lengths_on_paths(plan, sights).items():
                old = before.get(leaf, {}).get(axis, _Kind(-1, first))
                shrinks = old.most is not None and all(x is None or prefer(old.most - x) for x in later)
                kind = kinds.setdefault((old, first, *later), _Kind(len(kinds), old.most if shrinks else None))
                self._lengths.setdefault(leaf, {})[axis] = kind
        return self._lengths != before

    def _learn_kin(self, edges: Sequence[Edge]) -> bool:
        arrays = {leaf: sights for leaf, plan, sights in self._leaves(edges) if isinstance(plan, AnyArray)}
        is_news = False
        for leaf, kin in zip(arrays, joins.kinship([*arrays.values()]), strict=True):
            named = {[*arrays][each] if isinstance(each, int) else each for each in kin}
            is_news |= not named <= self._kin.setdefault(leaf, set())
            self._kin[leaf] |= named
        return is_news


def _first_plan(entry: Sight) -> Plan:
    """A number is taken to change, and anything else to stay, until a pass shows otherwise."""
    if entry.value is UNBOUND:
        return joins.NOTHING
    return loose if isinstance(loose := joins.loosened(entry), AnyNumber) else joins.Same(entry)


def _changes_form(leaf: AnyNumber | AnyArray, entry: Sight, later: Sequence[Sight]) -> str | None:
    """Why the first round would not do as NumPy's does. Only a length that comes from the data may change."""
    if isinstance(leaf, AnyNumber):
        return "a number whose dtype changes" if getattr(entry.value, "dtype", leaf.dtype) != leaf.dtype else None
    lengths = [x.node.shape[at] for x in later if x.node for at, size in enumerate(leaf.shape) if size is None]
    return (
        "an array with another shape in each round" if None in leaf.shape and not any(map(is_local, lengths)) else None
    )


def _gain(start: GraphNode, end: GraphNode) -> int | None:
    """`end - start`, if it is plainly a small constant."""
    gain = 0
    while end.op is MicroOp.MAP and end.arg.name in ("add", "subtract") and end.args[1].op is MicroOp.CONST:
        gain, end = gain + int(end.args[1].arg) * (1 if end.arg.name == "add" else -1), end.args[0]
    return gain if end is start and abs(gain) < 2**20 else None
