"""Gives a place and a loop nest to each array of a graph that has to be in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, Shape, layouts
from ckw.fusion.graph.scatters import chain
from ckw.fusion.lowering.calls import SettledCall, view_of
from ckw.fusion.lowering.chains.producers import Producers
from ckw.fusion.lowering.lower import NestMaker
from ckw.fusion.lowering.nests import Invocation, Nest, Place
from ckw.fusion.lowering.overwrites import Overwrites, read_first
from ckw.fusion.lowering.partition import partition
from ckw.fusion.lowering.scatters import is_pack

# What can be computed for one element, wherever that is wanted.
ELEMENTWISE = frozenset(
    MicroOp[name] for name in ("INPUT", "SCALAR", "CONST", "INDEX", "TEST", "MAP", "SELECT", "REINDEX", "COPY")
)


@dataclass(frozen=True)
class Stored:
    """The nests are in an order that works."""

    nests: list[Nest]
    places: dict[GraphNode, Place]
    strides: dict[GraphNode, Shape]

    def maker(self) -> NestMaker:
        return NestMaker(self.places, self.strides)


def _invocation(node: GraphNode, places: dict[GraphNode, Place], strides: dict[GraphNode, Shape]) -> Invocation:
    choice: SettledCall = node.arg
    call = choice.call

    def placed(each: GraphNode) -> Place:
        base, steps, offset = view_of(each, strides, places)
        return Place(places[base].buffer, each.shape, steps, places[base].offset + offset)

    pairs = zip(call.kinds, call.spread(node.args), strict=True)
    inputs = tuple(placed(each) if kind == "array" else each for kind, each in pairs)
    return Invocation(choice.label, choice.implementation, inputs, choice.options, node.shape, node.dtype)


def store(
    inputs: Mapping[GraphNode, Place],
    roots: Sequence[GraphNode],
    homes: Sequence[Place] = (),
    kept: Sequence[GraphNode] = (),
    loose: bool = False,
    stem: str = "t",
    updated: Sequence[Place] = (),
    producers: Producers | None = None,
) -> Stored:
    """The first roots go straight to their `homes`, where they can. What is `kept` is stored, whatever that costs.

    Roots that are `loose` are not stored for their own sake. Temporaries have names that start with `stem`.
    The last roots are bound for the `updated` places. One that only scatters into the input there does so in place.
    What the `producers` of stencils want is stored too, in places that they chart.
    """
    order = graph.postorder(roots)
    strides = layouts.infer(roots, {node: inputs[node].strides for node in order if node in inputs})
    operands = [
        view_of(each, strides)[0]
        for node in order
        if node.op is MicroOp.CALL
        for kind, each in zip(node.arg.call.kinds, node.arg.call.spread(node.args), strict=True)
        if kind == "array"
    ]

    def suits(place: Place, *nodes: GraphNode) -> bool:
        """An operator takes what is stored to have no gaps, and a pack leaves none."""
        return all(
            (x not in operands and not is_pack(x)) or place.strides == layouts.dense(x.shape, strides[x]) for x in nodes
        )

    scattered = {}
    for root, place in zip(roots[::-1], updated[::-1], strict=False):
        base, run = chain(root)
        if run and inputs.get(base) == place and suits(place, *run):
            scattered[base] = root
    stored = partition(roots, [*operands, *kept, *read_first(order, scattered)], producers.wants if producers else None)
    stored -= {root for root in roots if loose and root.op in ELEMENTWISE and root not in operands}
    overwrites = Overwrites(order, stored, scattered, roots)
    places = {**inputs, **{root: inputs[x] for x, root in scattered.items() if x in overwrites.earlier(root)}}
    charted = {*filter(producers.holds, stored)} - {*operands} if producers else set()
    for root, place in zip(roots, homes, strict=False):
        if root not in charted and suits(place, root, *overwrites.earlier(root)):
            places.setdefault(root, place)
    taken = {*overwrites.bases.values()}
    for node in order:
        if node in stored and node not in places and node not in taken:
            places[node] = Place.new(f"{stem}{len(places) - len(inputs)}", node.dtype, node.shape, strides[node])
            if producers and node in charted:
                places[node] = producers.charted(node, places[node])
    places |= {each: places[node] for node in overwrites.bases.keys() - taken for each in overwrites.earlier(node)}
    maker = NestMaker(places, strides)
    nests = []
    for node in overwrites.order:
        nests += maker.nests(node, _invocation(node, places, strides) if node.op is MicroOp.CALL else None)
    return Stored(nests, places, strides)
