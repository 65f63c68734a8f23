"""Lets a scatter write over the array that it starts from, so that it costs only the elements that it writes."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Collection, Iterator, Mapping, Sequence

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.scatters import chain

_ALWAYS_STORED = (MicroOp.REDUCE, MicroOp.SCATTER, MicroOp.CALL)


def _loads(operands: Sequence[GraphNode], is_stored: Collection[GraphNode]) -> set[GraphNode]:
    """The arrays in memory that computing these would read."""
    behind = graph.postorder(operands, (), lambda node: () if node in is_stored else node.args)
    return {node for node in behind if node in is_stored or node.op is MicroOp.INPUT}


def _landed(node: GraphNode) -> tuple[GraphNode, ...]:
    """A scatter's operands, but for its base."""
    return node.args[:1] + node.args[2:]


def read_first(order: Sequence[GraphNode], updated: Collection[GraphNode]) -> Iterator[GraphNode]:
    """The operands that read what their scatter may write over, as in `x[i] += 1`. They have to be stored."""
    scatters = [node for node in order if node.op is MicroOp.SCATTER]
    stored = {node for node in order if node.op in _ALWAYS_STORED} if scatters else ()
    for node in scatters:
        if (base := node.args[1]) in updated or base.op is MicroOp.SCATTER:
            yield from (each for each in _landed(node) if each is not base and base in _loads([each], stored))


class Overwrites:
    """`bases` has, for each scatter that is done in place, the array whose memory it takes over.

    `updates` has the new contents of each input that gets them as a whole. What the roots read must outlast all else.
    """

    def __init__(
        self,
        order: Sequence[GraphNode],
        stored: Collection[GraphNode],
        updates: Mapping[GraphNode, GraphNode],
        roots: Sequence[GraphNode],
    ) -> None:
        self.order = [node for node in order if node in stored]
        self.bases: dict[GraphNode, GraphNode] = {}
        scatters = [node for node in self.order if node.op is MicroOp.SCATTER]
        if not scatters:
            return
        self._kept = _loads(roots, stored)
        self._reads = {node: _loads(node.args, stored) for node in self.order}
        self._own = {node: _loads(_landed(node), stored) for node in scatters}
        self._before = {node: {x for x in reads if x in stored} for node, reads in self._reads.items()}
        for node in scatters:
            if node.args[1].op is MicroOp.SCATTER:
                self._take(node)
        for target, new in updates.items():
            base, run = chain(new)
            if base is target and run and all(each in self.bases for each in run[1:]):
                self._take(run[0])
        self.order = self._sorted()

    def earlier(self, node: GraphNode) -> list[GraphNode]:
        """The arrays that had its memory before it, the latest first."""
        found = []
        while node in self.bases:
            found.append(node := self.bases[node])
        return found

    def _take(self, node: GraphNode) -> None:
        """If all else that reads its base can run before it."""
        base = node.args[1]
        readers = [each for each, reads in self._reads.items() if base in reads and each is not node]
        if base in self._kept or base in self._own[node] or base in self.bases.values():
            return
        if node not in graph.postorder(readers, (), lambda each: tuple(self._before[each])):
            self._before[node].update(readers)
            self.bases[node] = base

    def _sorted(self) -> list[GraphNode]:
        """As near to the order that they had as can be."""
        numbers = {node: at for at, node in enumerate(self.order)}
        sorter = graphlib.TopologicalSorter(
            {numbers[x]: [numbers[y] for y in each] for x, each in self._before.items()}
        )
        sorter.prepare()
        ready: list[int] = []
        found = []
        while sorter.is_active():
            for number in sorter.get_ready():
                heapq.heappush(ready, number)
            sorter.done(number := heapq.heappop(ready))
            found.append(self.order[number])
        return found
