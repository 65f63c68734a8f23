"""From micro-ops to loop nests, one for each array that is stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MapFunction, MicroOp, Shape, layouts
from ckw.fusion.graph.indices import Data, Index, LoopVar, as_index, axis_vars
from ckw.fusion.graph.scatters import Manner, independent_axes
from ckw.fusion.lowering import loops
from ckw.fusion.lowering.nests import Invocation, Nest, Place, Write, call_nest, fold
from ckw.fusion.lowering.partition import Coordinates, bind, chosen_side
from ckw.fusion.lowering.scatters import Lands, is_unset


def loops_over(shape: Shape, strides: Shape, stem: str) -> tuple[list[LoopVar], Coordinates]:
    """Variables from the outermost axis in memory to the innermost, and the coordinates that they make."""
    named = axis_vars(shape, stem)
    return [named[axis] for axis in layouts.order(strides) if shape[axis] not in (0, 1)], tuple(map(as_index, named))


class NestMaker:
    """`places` has the inputs and everything that is stored."""

    def __init__(self, places: Mapping[GraphNode, Place], strides: Mapping[GraphNode, Shape]) -> None:
        self._places, self._strides = places, strides
        self._done: dict[tuple[GraphNode, Coordinates], GraphNode] = {}

    def element(self, node: GraphNode, at: Coordinates) -> GraphNode:
        at = at if node.shape else ()
        if (node, at) not in self._done:
            self._done[node, at] = self._places[node].load(at) if node in self._places else self._compute(node, at)
        return self._done[node, at]

    def reads(self, node: GraphNode) -> list[Coordinates]:
        """Where the elements made so far have needed this array."""
        return [at for each, at in self._done if each is node]

    def indices(self, node: GraphNode, over: GraphNode, at: Coordinates) -> list[Index]:
        data = [atom for index in node.indices for atom in index.atoms() if isinstance(atom, Data)]
        values: dict[Any, Index] = {atom: as_index(Data(self.element(atom.node, at))) for atom in data}
        values.update(bind(over, at))
        return [each.substitute(values) for each in node.indices]

    def _compute(self, node: GraphNode, at: Coordinates) -> GraphNode:
        match node.op:
            case MicroOp.CONST | MicroOp.SCALAR:
                return node
            case MicroOp.COPY:
                return self.element(node.args[0], at)
            case MicroOp.REINDEX:
                return self.element(node.args[0], tuple(self.indices(node, node, at)))
            case MicroOp.TEST:
                return graph.test((), self.indices(node, node, at))
            case MicroOp.INDEX:
                return graph.make(MicroOp.INDEX, node.dtype, (), indices=self.indices(node, node, at))
            case MicroOp.SELECT if side := chosen_side(node, at):
                return self.element(side, at)
        args = [self.element(each, at) for each in node.args]
        return (
            graph.select(args[0], args[1], args[2], node.arg)
            if node.op is MicroOp.SELECT
            else graph.apply(node.arg, node.dtype, *args)
        )

    def copy(self, node: GraphNode, place: Place) -> Nest:
        rows, at = loops_over(node.shape, place.strides, "r")
        return plain_nest(rows, [], Write(place.buffer, place.address(at), self.element(node, at)))

    def nests(self, node: GraphNode, call: Invocation | None) -> list[Nest]:
        place = self._places[node]
        rows, at = loops_over(node.shape, place.strides, "r")
        if call is not None:
            return [call_nest(call, place)]
        if node.op is MicroOp.SCATTER:
            is_there = is_unset(base := node.args[1]) or self._places.get(base) is place
            return [*([] if is_there else [self.copy(base, place)]), self._scatter(node, place)]
        if node.op is not MicroOp.REDUCE:
            return [plain_nest(rows, [], Write(place.buffer, place.address(at), self._compute(node, at)))]
        source, (kind, over) = node.args[0], node.arg
        sizes, steps = (tuple(each[axis] for axis in over) for each in (source.shape, self._strides[source]))
        sweep, inner = loops_over(sizes, steps, "s")
        full = dict(zip([*graph.kept(node), *over], [*at, *inner], strict=True))
        body = self.element(source, tuple(full[axis] for axis in range(source.ndim)))
        return [plain_nest(rows, sweep, Write(place.buffer, place.address(at), fold(kind, sweep, body)))]

    def _scatter(self, node: GraphNode, place: Place) -> Nest:
        """Its sweep has the axes along which values may meet, in C order."""
        (source, _, wanted), manner = node.args[:3], node.arg.manner
        rows, at = loops_over(source.shape, self._strides[source], "r")
        apart = {Manner.AT_ONCE: range(source.ndim), Manner.PACKED: [0]}.get(manner) or independent_axes(node)
        sweep = [var for axis, var in enumerate(axis_vars(source.shape, "r")) if axis not in apart and var in rows]
        operands = self.element(source, at), self.element(wanted, at)
        value = graph.apply(MapFunction(Lands(node.arg)), node.dtype, *operands)
        store = Write(place.buffer, place.address(self.indices(node, source, at)), value, scatters=True)
        rows = [var for var in rows if var not in sweep]
        return Nest(tuple(rows), tuple(sweep), (store,)) if manner is Manner.PACKED else plain_nest(rows, sweep, store)


def plain_nest(rows: Sequence[LoopVar], sweep: Sequence[LoopVar], store: Write) -> Nest:
    nest = loops.remove_divisions(Nest(tuple(rows), tuple(sweep), (store,)))
    return nest.renamed(nest.rows, nest.sweep)
