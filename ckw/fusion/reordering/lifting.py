"""From the graph of one iteration to that of all of them, which has one more axis in front."""

from __future__ import annotations

from collections.abc import Collection

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, Shape
from ckw.fusion.graph.indices import Index, axes, axis_vars
from ckw.fusion.graph.steps import Assign
from ckw.fusion.reordering.accesses import place
from ckw.fusion.reordering.site import Supply
from ckw.fusion.reordering.spelling import (
    ELEMENTWISE,
    INDEXED,
    CannotError,
    definition,
    elementwise,
    indexed,
    mentions,
    moved,
    translated,
)
from ckw.ir.sizes import Size, Symbol


class Lifting:
    """No shape may have the counter in it. Each `private` variable gives way to one with a part for each iteration."""

    def __init__(self, counter: Symbol, count: Size, private: Collection[GraphNode], supply: Supply) -> None:
        self._counter, self._count, self._private, self._supply = counter, count, private, supply
        self._lifted: dict[GraphNode, GraphNode | None] = {}  # None if it is the same in every iteration.

    def _own(self, root: GraphNode) -> GraphNode | None:
        for node in graph.postorder([root], self._lifted):
            self._lifted[node] = self._lift(node)
        return self._lifted[root]

    def varies(self, node: GraphNode) -> bool:
        return self._own(node) is not None

    def node(self, node: GraphNode, shape: Shape | None = None) -> GraphNode:
        """In the shape that it broadcasts to, if it is a scalar."""
        whole = (self._count, *(node.shape if shape is None else shape))
        if (own := self._own(node)) is None:
            return graph.reindex(node, whole, axes(whole)[1 : 1 + node.ndim])
        return graph.reindex(own, whole, axes(whole)[: own.ndim])

    def _operand(self, node: GraphNode, shape: Shape) -> GraphNode:
        return self.node(node, shape) if node.shape or self.varies(node) else node

    def _lift(self, node: GraphNode) -> GraphNode | None:
        shape = (self._count, *node.shape)
        if node in self._private:
            return self._supply.variable(node.dtype, shape)
        if not mentions(node.indices, [self._counter]) and not any(map(self.varies, node.args)):
            return None
        if node.op in ELEMENTWISE:
            return elementwise(node, shape, [self._operand(each, node.shape) for each in node.args])
        if node.op in INDEXED:
            first, *rest = axes(shape)
            indices = moved(node, shape, rest, lambda each: self._operand(each, node.shape), {self._counter: first})
            if node.op is not MicroOp.REINDEX:
                return indexed(node, shape, indices)
            source = self._own(node.args[0])
            return indexed(node, shape, [first, *indices] if source else indices, source or node.args[0])
        if node.op is MicroOp.REDUCE:
            return graph.reduce(node.arg[0], self.node(node.args[0]), [axis + 1 for axis in node.arg[1]])
        if node.op is MicroOp.CALL and node.arg.by_lines:
            return graph.make(MicroOp.CALL, node.dtype, shape, [*map(self.node, node.args)], node.arg.stacked())
        if node.op is MicroOp.CALL:
            return self._own(definition(node))
        raise CannotError(f"it has a {node.op}")

    def moves(self, step: Assign) -> bool:
        """Whether it writes other elements in other iterations."""
        data = [each for index in place(step) for each in index.data]
        return any(map(self.varies, (step.target, *data))) or mentions(place(step), [self._counter])

    def assign(self, step: Assign) -> Assign:
        """No two iterations may write one element."""
        values = self.node(step.values)
        first, *rest = axes(values.shape)
        own = dict(zip(axis_vars(step.values.shape), rest, strict=True))
        at: list[Index] = [translated(x, values.shape, own, {self._counter: first}) for x in place(step)]  # type: ignore[arg-type]
        steady = all(index.slope(var) is not None for index in at for var in index.vars)
        if not steady or any(each.shape or self.varies(each) for index in at for each in index.data):
            raise CannotError("it writes at uneven places")
        target = self._own(step.target)
        at = [first, *at] if target else at
        target = target or step.target
        return Assign(
            target, values, None if (values.shape, tuple(at)) == (target.shape, axes(target.shape)) else tuple(at)
        )
