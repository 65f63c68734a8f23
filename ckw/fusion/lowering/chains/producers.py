"""Finds the arrays that stencils read, and that cost more to compute at each tap than to keep in the cache."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.indices import Div, Index, LoopVar, address, as_index
from ckw.fusion.lowering.nests import Allocation, Place, typical
from ckw.fusion.lowering.partition import Coordinates, Places
from ckw.ir.sizes import example, is_local
from ckw.writer.api import Target

# A smaller array stays in the cache anyway.
LEAST_ELEMENTS = 2**14
# The additions that must be saved on each element. A GPU has more of them to spare, and pays for barriers.
_LEAST_SAVED = {"gpu": 12}
_LEAST_SAVED_ELSEWHERE = 4
# What is read more often than this is a broadcast, as in a matrix product.
_MOST_TAPS = 256


class Charted(Place):
    """Its loads have their coordinates after their address."""

    def load(self, at: Sequence[Index]) -> GraphNode:
        return graph.make(MicroOp.LOAD, self.buffer.dtype, (), (), self.buffer, (self.address(at), *at))

    def written_at(self, at: Index) -> Coordinates | None:
        """The coordinates of a store to the whole array."""
        found = [Index()] * len(self.shape)
        for var, factor in at.terms.items():
            for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
                if isinstance(var, LoopVar) and example(stride) <= example(factor) < example(stride * size):
                    found[axis] += as_index(var) * (factor // stride)
        return tuple(found) if address(found, self.strides) == at else None


def _overlap(taps: Collection[Coordinates]) -> bool:
    """Whether neighbouring elements of the readers share elements, as those of a broadcast need not."""
    return len(taps) > 1 or any(
        len(at.vars) > 1 or any(isinstance(atom, Div) for atom in at.atoms()) for each in taps for at in each
    )


class Producers:
    """`stencils` are stored for the sake of tiles, unless they are `refused`. `places` has all that tiles may hold."""

    def __init__(self, target: Target, refused: Collection[GraphNode]) -> None:
        self._least_saved, self._refused = _LEAST_SAVED.get(target.path, _LEAST_SAVED_ELSEWHERE), refused
        self._read: set[GraphNode] = set()
        self.stencils: set[GraphNode] = set()
        self.places: dict[Allocation, Charted] = {}
        self.nodes: dict[Allocation, GraphNode] = {}

    def wants(self, node: GraphNode, places: Places, cost: int, is_stored: bool) -> bool:
        """Whether to store an array that is needed at these places."""
        if node.op not in (MicroOp.MAP, MicroOp.SELECT, MicroOp.REDUCE) or node in self._refused:
            return False
        if any(map(is_local, node.shape)) or (size := typical(node.size)) < LEAST_ELEMENTS:
            return False
        taps: dict[Coordinates, float] = {}
        for (_, at), times in places.items():
            taps[at] = max(taps.get(at, 0), times / size)
        if not 0.5 <= (often := sum(taps.values())) <= _MOST_TAPS:
            return False
        # A load is needed either way, and the test of a padded border is left out of the interior.
        own = cost - 1 - 2 * (node.op is MicroOp.SELECT and node.args[0].op is MicroOp.TEST)
        if _overlap(taps) and often >= 1.25 and (is_stored or (often - 1) * own >= self._least_saved):
            self.stencils.add(node)
        self._read.add(node)
        return node in self.stencils

    def holds(self, node: GraphNode) -> bool:
        """Whether a stored array is to have a charted place, even if it is a result."""
        return bool(self.stencils) and node in self._read

    def charted(self, node: GraphNode, place: Place) -> Place:
        self.nodes[place.buffer] = node
        self.places[place.buffer] = Charted(place.buffer, place.shape, place.strides)
        return self.places[place.buffer]
