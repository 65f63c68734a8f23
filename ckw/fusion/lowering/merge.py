"""Merges loop nests whose bounds match, and replaces what they pass to each other by its value."""

from __future__ import annotations

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.indices import Index, LoopVar, as_index
from ckw.fusion.lowering.nests import Allocation, Nest
from ckw.fusion.lowering.partition import MAX_DEPTH, MAX_LEAVES, MAX_NODES
from ckw.ir.sizes import prefer

# An epilogue is repeated for every tile that an implementation stores.
MAX_EPILOGUE = 64
_MAX_SIBLINGS = 8


def match(a: Index, b: Index) -> dict[LoopVar, LoopVar] | None:
    """The renaming that turns one address into the other, which may reorder the loops."""
    if not a.linear or not b.linear or a.constant != b.constant or len(a.terms) != len(b.terms):
        return None
    by_step = {(step, var.size): var for var, step in b.terms.items() if isinstance(var, LoopVar)}
    found = {var: by_step.get((step, var.size)) for var, step in a.terms.items() if isinstance(var, LoopVar)}
    return {old: new for old, new in found.items() if new} if len({*found.values()} - {None}) == len(found) else None


def _link(first: Nest, second: Nest) -> dict[LoopVar, LoopVar] | None:
    """Pairs their variables through what the second takes from the first, or else through an array that both read."""
    pairs = [
        (store.address, each.indices[0]) for store in first.stores for each in second.loads if each.arg is store.buffer
    ]
    if pairs:
        return match(*max(pairs, key=lambda pair: len(pair[0].terms)))
    count = len(first.rows + first.sweep)
    whole = [each for each in first.loads if len(each.vars) == count]
    found = (match(a.indices[0], b.indices[0]) for a in whole for b in second.loads if a.arg is b.arg)
    return next((each for each in found if each and count == len(second.rows + second.sweep)), None)


def _align(first: Nest, second: Nest, link: dict[LoopVar, LoopVar]) -> tuple[Nest, Nest] | None:
    """Both over the same rows and the same sweep, if they can be."""
    back = {new: old for old, new in link.items()}
    if first.call:
        if second.sweep or {*back} != {*second.rows}:
            return None
        return first, second.substitute({new: as_index(old) for new, old in back.items()}, first.rows, ())
    if second.sweep and not first.sweep and {*back} > {*second.rows}:
        rows = list(second.rows)
    elif all(var in link for var in first.rows):
        rows = [link[var] for var in first.rows]
    else:
        return None
    if second.sweep and {*rows} != {*second.rows}:
        return None
    sweep = second.sweep or [var for var in second.rows if var not in rows]
    if not first.sweep and len(link) > len(rows) and {*back} != {*rows, *sweep}:
        return None
    own_sweep = first.sweep or [back[var] for var in sweep if var in back]
    if own_sweep and sweep and [var.size for var in own_sweep] != [var.size for var in sweep]:
        return None
    first, second = first.renamed([back[var] for var in rows], own_sweep), second.renamed(rows, sweep)
    return replace(first, sweep=first.sweep or second.sweep), second


def _forward(first: Nest, second: Nest) -> Nest | None:
    """The second, with the values of the first in place of their loads."""
    values: dict[GraphNode, GraphNode] = {}
    stores = {store.buffer: store for store in first.stores}
    for each in second.loads:
        if store := stores.get(each.arg):
            if store.address != each.indices[0]:
                return None
            values[each] = store.value
    return second.replacing(values)


def _depth(nest: Nest) -> int:
    depth: dict[GraphNode, int] = {}
    for node in nest.nodes:
        depth[node] = 1 + max((depth[each] for each in node.args), default=0)
    return max(depth.values())


def _allowed(nest: Nest) -> bool:
    scalars = sum(node.op is MicroOp.SCALAR for node in nest.nodes)
    if len(nest.nodes) > MAX_NODES or len(nest.reads + nest.writes) + scalars > MAX_LEAVES or _depth(nest) > MAX_DEPTH:
        return False
    # An argument that is updated has one store, and may be read only at the very element that is being written.
    places = {store.buffer: store.address for store in nest.stores}
    if len(places) < len(nest.stores) or any(
        places.get(each.arg, each.indices[0]) != each.indices[0] for each in nest.loads
    ):
        return False
    if nest.call is None:
        return True
    plain = all(node.op not in (MicroOp.TEST, MicroOp.INDEX) for node in nest.nodes) and all(
        x.linear for x in nest.indices()
    )
    if not plain or len(nest.nodes) > MAX_EPILOGUE or not {*nest.reads}.isdisjoint(nest.writes):
        return False
    return all(prefer(each.indices[0].lo) and prefer(each.arg.span - 1 - each.indices[0].hi) for each in nest.loads)


def join(first: Nest, second: Nest) -> Nest | None:
    """One nest that does the work of both, where the second may read what the first stores."""
    if not second.is_plain or not (first.is_plain or (first.call and {*first.writes}.intersection(second.reads))):
        return None
    if not all(store.address.affine for store in first.stores + second.stores):
        return None
    link = _link(first, second)
    aligned = None if link is None else _align(first, second, link)
    if aligned is None or (forwarded := _forward(*aligned)) is None:
        return None
    again = {store.target for store in forwarded.stores}
    merged = replace(aligned[0], stores=(*(x for x in aligned[0].stores if x.target not in again), *forwarded.stores))
    return merged if _allowed(merged) else None


class _Schedule:
    """Nests by number, each with those that must run before it."""

    def __init__(self) -> None:
        self.nests: dict[int, Nest] = {}
        self.before: dict[int, set[int]] = {}
        self._after: dict[int, set[int]] = defaultdict(set)
        self._earlier: dict[int, int] = {}  # A bit for each nest that must run before it, however indirectly.
        self._readers: dict[Allocation, set[int]] = defaultdict(set)
        self._writers: dict[Allocation, set[int]] = defaultdict(set)

    def _users(self, nest: Nest) -> list[set[int]]:
        return [*(self._readers[each] for each in nest.reads), *(self._writers[each] for each in nest.writes)]

    def _put(self, number: int, nest: Nest, before: set[int]) -> None:
        self.nests[number], self.before[number], self._earlier[number] = nest, before, 0
        for users in self._users(nest):
            users.add(number)
        for other in before:
            self._after[other].add(number)
            self._earlier[number] |= self._earlier[other] | 1 << other

    def _take(self, number: int) -> set[int]:
        for users in self._users(self.nests.pop(number)):
            users.remove(number)
        for other in self.before[number]:
            self._after[other].discard(number)
        return self.before.pop(number)

    def add(self, number: int, nest: Nest) -> None:
        writers = (self._writers[each] for each in nest.reads + nest.writes)
        self._put(number, nest, set().union(*writers, *(self._readers[each] for each in nest.writes)))

    def between(self, first: int, last: int) -> bool:
        """Whether some third nest has to run after the one and before the other."""
        return any(self._earlier[other] >> first & 1 for other in self.before[last])

    def absorb(self, number: int, other: int, merged: Nest) -> None:
        self._put(number, merged, (self._take(number) | self._take(other)) - {number, other})
        for later in self._after.pop(other, ()):
            self.before[later] = self.before[later] - {other} | {number}
            self._after[number].add(later)
        added, pending = self._earlier[number] | 1 << number, [*self._after[number]]
        while pending:
            if added & ~self._earlier[later := pending.pop()]:
                self._earlier[later] |= added
                pending += self._after[later]

    def candidates(self, number: int) -> list[int]:
        siblings = set().union(*(self._readers[each] for each in self.nests[number].reads)) - {number}
        nearest = heapq.nlargest(_MAX_SIBLINGS, siblings)
        return list(dict.fromkeys([*sorted(self.before[number], reverse=True), *nearest]))


def merge(nests: Sequence[Nest], worthwhile: Callable[[Nest], bool]) -> list[Nest]:
    """`nests` are in an order that works, and so is the result."""
    schedule = _Schedule()

    def grow(number: int) -> bool:
        for other in schedule.candidates(number):
            first, second = (number, other) if number in schedule.before[other] else (other, number)
            if schedule.between(first, second) or schedule.between(second, first):
                continue
            merged = join(schedule.nests[first], schedule.nests[second])
            if merged is not None and worthwhile(merged):
                schedule.absorb(number, other, merged)
                return True
        return False

    for number, nest in enumerate(nests):
        schedule.add(number, nest)
        while grow(number):
            pass
    sorter = graphlib.TopologicalSorter(schedule.before)
    sorter.prepare()
    ready: list[int] = []
    order = []
    while sorter.is_active():
        ready += sorter.get_ready()
        ready.remove(number := min(ready))
        order.append(schedule.nests[number])
        sorter.done(number)
    return order


def drop_unused(nests: Sequence[Nest], wanted: Collection[Allocation] = ()) -> list[Nest]:
    """Removes the stores to scratch that nothing reads or `wanted`, and with them the work that only they needed."""
    read = set(wanted)
    kept = []
    for nest in reversed(nests):
        if stores := tuple(each for each in nest.stores if each.buffer.slot is not None or each.buffer in read):
            kept.append(replace(nest, stores=stores))
            read.update(kept[-1].reads)
    return kept[::-1]
