"""Makes one graph of several rounds of a time loop, which a stencil chain can then do in one pass over memory.

Nothing changes order here: each write becomes a new value of its array. The chain's cuts prove what a tile needs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, liveness, shapes
from ckw.fusion.graph.indices import Index, as_index
from ckw.fusion.graph.inverse import preimage
from ckw.fusion.graph.steps import Assign, Block, Repeat
from ckw.fusion.lowering.nests import typical
from ckw.fusion.lowering.stored import ELEMENTWISE
from ckw.fusion.reordering.site import Site
from ckw.fusion.reordering.spelling import CannotError, mapped, mentions, replacing, with_symbols
from ckw.ir import sizes
from ckw.ir.sizes import prefer

# A part of an array: the coordinates of an `Assign`, over this shape.
Region = tuple[tuple[Index, ...], graph.Shape]


@dataclass(frozen=True)
class _Contents:
    """A `base` with patches on it, the latest last. One that is written again hides the old one completely."""

    base: GraphNode
    patches: Mapping[Region, GraphNode] = field(default_factory=dict)

    def patched(self, region: Region, values: GraphNode) -> _Contents:
        return _Contents(self.base, {**{x: old for x, old in self.patches.items() if x != region}, region: values})

    @property
    def node(self) -> GraphNode:
        made = self.base
        for (at, shape), values in self.patches.items():
            if (found := preimage(made.shape, shape, at)).shape != made.shape:
                raise CannotError("it writes an element twice")
            new = graph.reindex(values, made.shape, found.coordinates)
            share = typical(shapes.count(shape)) / typical(made.size)
            made = graph.select(graph.test(made.shape, found.tests), new, made, share)
        return made


class _Rounds:
    """What the variables hold after some rounds, in terms of what they held before."""

    def __init__(self, loop: Repeat) -> None:
        self._loop, self.now = loop, dict[GraphNode, _Contents]()
        # For each variable's first contents, the regions that were covered whenever those were read.
        self.unseen: dict[GraphNode, set[Region]] = {}

    def of(self, variable: GraphNode) -> _Contents:
        return self.now.get(variable, _Contents(variable))

    def read(self, variable: GraphNode) -> GraphNode:
        own = self.of(variable)
        self.unseen[own.base] = self.unseen.get(own.base, own.patches.keys()) & {*own.patches}
        return own.node

    def add(self, counter: Index) -> None:
        for step in self._loop.body:
            if not isinstance(step, Assign) or any(
                x.data or mentions([x], [self._loop.counter]) for x in step.at or ()
            ):
                raise CannotError("it does more than write fixed parts of arrays")
            target, values = step.target, with_symbols(step.values, {self._loop.counter: counter})
            if any(node.op not in ELEMENTWISE for node in graph.postorder([values])):
                raise CannotError("an element may depend on any other")
            if (is_whole := liveness.is_whole(step)) and values.shape != target.shape:
                raise CannotError("an array changes its shape")
            if is_whole and values.op is MicroOp.INPUT:
                self.now[target] = self.of(values)
                continue
            values = replacing(values, {each: self.read(each) for each in liveness.variables_in([values])})
            region = step.at or (), step.values.shape
            self.now[target] = _Contents(values) if is_whole else self.of(target).patched(region, values)


def _with_counter(loop: Repeat, counter: Index) -> Block:
    return tuple(mapped(step, lambda node: with_symbols(node, {loop.counter: counter})) for step in loop.body)


def in_blocks(loop: Repeat, site: Site, count: int) -> tuple[Repeat, Repeat]:
    """A loop that does `count` rounds at a time, and one for the rounds that are left.

    The first half of the first one's body computes what lasts, and the second half moves that into the variables.
    """
    if loop.count is None or loop.private is not None or not {*sizes.symbols([loop.count])} <= {*site.supply.symbols}:
        raise CannotError("it is no time loop with a known count")
    block, rest = site.supply.symbol("block"), site.supply.symbol("rest")
    rounds, history = _Rounds(loop), list[list[_Contents]]()
    for number in range(count):
        rounds.add(as_index(sizes.symbolic(block) * count + number))
        history.append([*rounds.now.values()])
    live = site.live | liveness.before(loop, site.live, site.exits)
    changed = [x for x in rounds.now if x in live and rounds.of(x) != _Contents(x)]
    # A spare array, as in `u, new = new, u`, need not be written if all that differs is covered before it is read.
    # The last rounds then bring it up to date.
    for variable in (each for each in changed if rounds.of(each).base is not each):
        rounds.read(variable)
    spares: dict[GraphNode, int] = {}
    for variable in (each for each in changed if rounds.of(each).base is each):
        regions = {*rounds.of(variable).patches}
        fresh = [all(regions <= {*each.patches} for each in now if each.base is variable) for now in history]
        if regions <= rounds.unseen.get(variable, set()) and any(fresh):
            spares[variable] = fresh.index(True) + 1
    if len(spares) == len(changed) or not prefer(loop.count - (last := max(spares.values(), default=0))):
        raise CannotError("it is too short, or no round needs the one before")
    new = {each: site.supply.variable(each.dtype, each.shape) for each in changed if each not in spares}
    body = (*(Assign(x, rounds.of(each).node) for each, x in new.items()), *map(Assign, new, new.values()))
    whole = (loop.count - last) // count
    left = _with_counter(loop, as_index(sizes.symbolic(rest) + whole * count))
    return (
        replace(loop, counter=block, count=whole, body=body),
        replace(loop, counter=rest, count=loop.count - whole * count, body=left),
    )
