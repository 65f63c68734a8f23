"""Arrays that trade names in a loop, as in `u, v = v, u`. Each must end up with what NumPy would have left in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, MapFunction
from ckw.fusion.tracing.array import Storage, Traced
from ckw.fusion.tracing.draft.regions import Gap, Mark, Region
from ckw.fusion.tracing.flow.joins import AnyArray, Sight, as_memory
from ckw.fusion.tracing.flow.paths import Edge
from ckw.fusion.tracing.flow.state import UNBOUND
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size, is_local

_TAG = np.dtype(np.int32)


@dataclass(frozen=True)
class Swap:
    """The loop's slots with these numbers start as the `arrays`. On each edge, each takes from the one in `sources`."""

    members: list[int]
    arrays: dict[int, Traced]
    sources: list[dict[int, int]]

    @property
    def storages(self) -> list[Storage]:
        return [each.storage for each in self.arrays.values()]

    def finish(self, values: list[Any], count: Size | None, entry: Gap, head: Gap, edges: Sequence[Edge]) -> bool:
        """Writes the slots' `values` back. If it is known which array each is, that takes its place there."""
        is_given = any(each.is_input for each in self.storages)
        if count is None or is_local(count) or len(edges) > 1 or not (is_given or isinstance(count, int)):
            self._by_tags(values, entry, head, edges)
            return False
        rounds = [{each: each for each in self.members}]
        while (after := {x: rounds[-1][self.sources[0][x]] for x in self.members}) != rounds[0]:
            rounds.append(after)
        for slot, start in rounds[int(count % len(rounds))].items():
            self.arrays[start].assign(values[slot].node)
            values[slot] = self.arrays[start]
        return True

    def _by_tags(self, values: Sequence[Any], entry: Gap, head: Gap, edges: Sequence[Edge]) -> None:
        """A number travels with each slot, and says which array it started as."""
        flow = current().flow
        tags = {each: flow.variable(_TAG, ()) for each in self.members}
        first, last = ({each: flow.version(tag) for each, tag in tags.items()} for _ in range(2))
        head.steps += map(Mark, first.values())
        for slot, tag in tags.items():
            flow.store(entry.steps, tag, graph.const(slot, _TAG))
            for edge, sources in zip(edges, self.sources, strict=True):
                flow.store(edge.gap.steps, tag, first[sources[slot]])
        flow.add(*map(Mark, last.values()))
        for start, array in self.arrays.items():
            node = values[start].node
            for slot in (x for x in self.members if x != start and values[x].node.shape == node.shape):
                is_it = graph.apply(MapFunction(np.equal), BOOL, last[slot], graph.const(start, _TAG))
                node = graph.select(is_it, graph.cast(values[slot].node, node.dtype), node)
            array.assign(node)


def find(leaves: Sequence[tuple[Any, tuple[Sight, ...]]], heads: Sequence[Any], region: Region) -> Swap | None:
    """Each leaf has its plan, and what it is on entry and on each edge. None unless the loop writes such arrays."""
    assert region.repeating is not None
    slots = {x.storage: at for at, x in enumerate(heads) if isinstance(leaves[at][0], AnyArray)}
    entries = {at: leaves[at][1][0].value for at in slots.values()}
    starts = {at: as_memory(x) for at, x in entries.items() if x is not UNBOUND}
    members = {
        at
        for at, x in starts.items()
        if x.writeable and x.storage not in region.repeating.entries and None not in leaves[at][0].shape
    }

    def source(seen: Sight) -> int | None:
        return slots.get(seen.value.storage) if type(seen.value) is Traced and not seen.value.views else None

    while strays := {at for at in members if any(source(each) not in members for each in leaves[at][1][1:])}:
        members -= strays
    columns = zip(*(leaves[at][1][1:] for at in sorted(members)), strict=True)
    sources: list[Any] = [dict(zip(sorted(members), map(source, each), strict=True)) for each in columns]
    arrays: Any = {at: starts[at] for at in sorted(members)}
    is_one_to_one = all({*each.values()} == members for each in sources)
    if not sources or not is_one_to_one or len({each.storage for each in arrays.values()}) < len(members):
        return None
    return Swap(sorted(members), arrays, sources) if any(x.storage in region.written for x in arrays.values()) else None
