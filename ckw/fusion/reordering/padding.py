"""Gives an axis whose length follows a loop's counter, as in a triangle, its greatest length in every iteration.

The spare elements go at the end that makes `A[i, :i]` and `A[i, i:]` both plain rows. Their values are arbitrary.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, Shape, steps
from ckw.fusion.graph.indices import Index, axes, axis_vars
from ckw.fusion.graph.steps import Assign, Repeat, Step
from ckw.fusion.reordering.accesses import old, place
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
)
from ckw.ir import sizes
from ckw.ir.sizes import Size, proven


class Padding:
    """For the steps of one loop's body. `variables` has the padded one for each whose own shape varies."""

    def __init__(self, loop: Repeat, body: Sequence[Step], supply: Supply) -> None:
        self._loop, self._supply = loop, supply
        self._new: dict[GraphNode, GraphNode] = {}
        self.variables: dict[GraphNode, GraphNode] = {}
        self.lengths: dict[Size, Size] = {}
        self._at_start: Counter[Size] = Counter()  # The votes for spare elements there.
        roots = [each for step in body for each in steps.graphs(step)]
        for node in graph.postorder([*roots, *(old(step) for step in body if isinstance(step, Assign))]):
            self.lengths |= {size: self._longest(size) for size in node.shape if self._varies([size])}
            if node.op is MicroOp.REINDEX:
                self._vote(node)

    def _varies(self, things: Sequence[Size | Index]) -> bool:
        return mentions(things, [self._loop.counter])

    def _longest(self, size: Size) -> Size:
        def at(counter: Size) -> Size:
            values = {each: sizes.symbolic(each) for each in sizes.symbols([size])}
            found: Size = sizes.evaluate(size, values | {self._loop.counter: counter})
            return found

        assert self._loop.count is not None
        slope = at(1) - at(0)
        if size != at(0) + slope * sizes.symbolic(self._loop.counter) or not (proven(slope) or proven(-slope)):
            raise CannotError("a length does not change evenly")
        return at(self._loop.count - 1 if proven(slope) else 0)

    def _vote(self, node: GraphNode) -> None:
        for index, length in zip(node.indices, node.args[0].shape, strict=True):
            for var in (x for x in axis_vars(node.shape) if x.size in self.lengths and x in index.terms):
                last = index.constant + index.terms[var] * var.size
                if not self._varies([length]):
                    self._at_start[var.size] += self._varies([index.constant]) - self._varies([last])

    def _shift(self, size: Size) -> Size:
        return self.lengths[size] - size if self._at_start[size] > 0 else 0

    def _shape(self, shape: Shape) -> Shape:
        return tuple(self.lengths.get(size, size) for size in shape)

    def _old_axes(self, shape: Shape) -> list[Index]:
        return [at - self._shift(size) for at, size in zip(axes(self._shape(shape)), shape, strict=True)]

    def _shifted(self, at: Sequence[Index], shape: Shape) -> list[Index]:
        return [each + self._shift(size) for each, size in zip(at, shape, strict=True)]

    def tests(self, shape: Shape, among: Sequence[int] | None = None) -> list[Index]:
        """All are at least 0 just at the elements that were there before, along these axes."""
        pairs = [*zip(self._old_axes(shape), shape, strict=True)]
        pairs = pairs if among is None else [pairs[axis] for axis in among]
        return [at if self._at_start[size] > 0 else size - 1 - at for at, size in pairs if size in self.lengths]

    def node(self, root: GraphNode) -> GraphNode:
        for node in graph.postorder([root], self._new):
            self._new[node] = self._padded(node)
        return self._new[root]

    def _padded(self, node: GraphNode) -> GraphNode:
        shape, operands = self._shape(node.shape), [self._new[each] for each in node.args]
        if shape == node.shape and all(a.shape == b.shape for a, b in zip(operands, node.args, strict=True)):
            return graph.rebuild(node, self._new)
        if node.op in ELEMENTWISE:
            return elementwise(node, shape, operands)
        if node.op in INDEXED:
            indices = moved(node, shape, self._old_axes(node.shape), self._new.__getitem__, {})
            if node.op is MicroOp.REINDEX:
                return indexed(node, shape, self._shifted(indices, node.args[0].shape), operands[0])
            return indexed(node, shape, indices)
        match node.op:
            case MicroOp.INPUT:
                return self.variables.setdefault(node, self._supply.variable(node.dtype, shape))
            case MicroOp.CALL:
                return self._new[definition(node)]
            case MicroOp.REDUCE:
                (kind, over), (terms,) = node.arg, operands
                real = graph.test(terms.shape, self.tests(node.args[0].shape, over))
                return graph.reduce(kind, graph.select(real, terms, graph.identity(kind, node.dtype)), over)
        raise CannotError(f"it has a {node.op} whose length varies")

    def assign(self, step: Assign) -> Assign:
        """It writes the spare elements too."""
        shape = step.values.shape
        own = dict(zip(axis_vars(shape), self._old_axes(shape), strict=True))
        at = self._shifted([each.substitute(own) for each in place(step)], step.target.shape)
        return Assign(self.node(step.target), self.node(step.values), tuple(at))
