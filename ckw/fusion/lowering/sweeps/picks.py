"""A few elements of a product, such as each row's score for its label, as sums of their own."""

from __future__ import annotations

from collections.abc import Collection

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, Shape
from ckw.fusion.graph.indices import Data, Index, as_index, axes, axis_vars
from ckw.fusion.lowering.partition import Coordinates
from ckw.fusion.lowering.sweeps.formulas import Element, summed


def _longer(at: Coordinates, shape: Shape, longer: Shape) -> Coordinates:
    """The same coordinates, in an array with a further axis."""
    own = axes(longer)[:-1]
    values: dict[object, Index] = dict(zip(axis_vars(shape), own, strict=True))
    values |= {Data(x): as_index(Data(graph.reindex(x, longer, own[: x.ndim]))) for each in at for x in each.data}
    return tuple(each.substitute(values) for each in at)


def picked(node: GraphNode, products: Collection[GraphNode], scores: Collection[GraphNode]) -> GraphNode:
    """The reindex, moved in front of the elementwise work on `scores` and in front of the products behind those."""
    shape, done = node.shape, dict[Element, GraphNode]()

    def pick(element: Element) -> GraphNode:
        element = element.resolved
        if element not in done:
            done[element] = computed(element.node, element.at) if element.at else element.node
        return done[element]

    def computed(source: GraphNode, at: Coordinates) -> GraphNode:
        if source in products:
            total = source.args[0] if source.op is MicroOp.CALL else source
            total = total if total.op is MicroOp.REDUCE else total.args[0]  # That of 16-bit floats is cast.
            if total.op is MicroOp.REDUCE and total.shape == source.shape and len(total.arg[1]) == 1:
                longer = (*shape, total.args[0].shape[total.arg[1][0]])
                term = summed(Element(total, _longer(at, shape, longer)), axes(longer)[-1])
                return graph.cast(
                    graph.reduce("sum", graph.reindex(term.node, longer, term.at), [len(shape)]), source.dtype
                )
        elif source in scores and source.op in (MicroOp.MAP, MicroOp.SELECT):
            args = [pick(Element(each, at if each.shape else ())) for each in source.args]
            is_map = source.op is MicroOp.MAP
            return graph.apply(source.arg, source.dtype, *args) if is_map else graph.select(args[0], args[1], args[2])
        return graph.reindex(source, shape, at)

    return graph.broadcast(pick(Element(node.args[0], node.indices)), shape)
