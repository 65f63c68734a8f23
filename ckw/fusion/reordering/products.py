"""Finds the matrix products among the sums that loops have become, so that the operator runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, GraphNode, MapFunction, MicroOp, shapes
from ckw.fusion.graph.indices import Index, axes, axis_vars, within
from ckw.fusion.graph.steps import Assign, Block, Branch, Repeat, Step
from ckw.fusion.reordering.accesses import viewed
from ckw.fusion.reordering.site import Site
from ckw.fusion.reordering.spelling import ELEMENTWISE, INDEXED, CannotError, data_of, mapped
from ckw.ir import sizes
from ckw.ir.sizes import example

# The operator's call, given its definition and then its operands.
Matmul = Callable[[GraphNode, GraphNode, GraphNode], GraphNode]

# With fewer terms, rows or columns than this, a product gains nothing from tiles.
_LEAST_DEPTH, _LEAST_SIDE = 16, 8
# An operand that has to be computed, such as the windows of a convolution, must be used this often.
_LEAST_REUSE = 16
# Terms that pay for a look at the operands first.
_LEAST_MASKED = 2**25


def used_axes(root: GraphNode) -> set[int]:
    """Those along which it may vary."""
    found: dict[GraphNode, set[int]] = {}
    for node in graph.postorder([root]):
        if node.op in ELEMENTWISE:
            found[node] = set().union(*(found[each] for each in node.args))
        elif node.op in INDEXED:
            indices = [node.indices[x] for x in found[node.args[0]]] if node.op is MicroOp.REINDEX else node.indices
            own = {axis for axis, var in enumerate(axis_vars(node.shape)) if any(var in x.vars for x in indices)}
            found[node] = own.union(*(found[each] for each in data_of(node)))
        else:
            found[node] = {axis for axis, size in enumerate(node.shape) if size != 1}
    return found[root]


def _operands(node: GraphNode, function: np.ufunc) -> list[GraphNode]:
    """Those of a chain of this function, in the node's shape."""
    if node.op is MicroOp.MAP and node.arg.on_tiles is function and len({*node.args}) > 1:
        return [graph.broadcast(x, node.shape) for each in node.args for x in _operands(each, function)]
    if node.op is MicroOp.REINDEX and len(inner := _operands(node.args[0], function)) > 1:
        return [graph.reindex(each, node.shape, node.indices) for each in inner]
    return [node]


def _along(node: GraphNode, order: Sequence[int]) -> GraphNode:
    """With just these axes, in this order. It does not vary along the others."""
    shape = tuple(node.shape[axis] for axis in order)
    own = dict(zip(order, axes(shape), strict=True))
    return graph.reindex(node, shape, [own.get(axis, Index()) for axis in range(node.ndim)])


def _operand(factor: GraphNode, groups: Sequence[Sequence[int]], reuse: int, site: Site) -> GraphNode:
    """The groups are the batch's axes, and those that make the rows and the columns."""
    node = _along(factor, [axis for group in groups for axis in group])
    base, at = viewed(node)
    batch, *matrix = ([factor.shape[axis] for axis in group] for group in groups)
    shape = (*batch, *map(shapes.count, matrix))
    is_plain = base.op is MicroOp.INPUT and all(each.linear and len(each.terms) <= 1 for each in at)
    if is_plain and all(map(site.proves, within(at, base.shape))):
        return graph.reshape(graph.reindex(base, node.shape, at), shape)
    if reuse < _LEAST_REUSE or not site.supply.has_room(node.shape):
        raise CannotError("an operand is not worth storing")
    return graph.copy(graph.reshape(node, shape))


class _Finder:
    """A mask along a sum becomes zeros in one operand. The other is then among those that must be `finite`."""

    def __init__(self, site: Site, matmul: Matmul, takes_masks: bool) -> None:
        self._site, self._matmul, self._takes_masks = site, matmul, takes_masks
        self.finite: list[GraphNode] = []

    def _call(self, a: GraphNode, b: GraphNode) -> GraphNode:
        whole = (*a.shape, b.shape[-1])
        *lead, row, step, column = axes(whole)
        pairs = graph.reindex(a, whole, [*lead, row, step]), graph.reindex(b, whole, [*lead, step, column])
        return self._matmul(graph.reduce("sum", graph.combine("prod", pairs), [len(lead) + 1]), a, b)

    def _product(self, terms: GraphNode, over: Sequence[int], mask: GraphNode | None) -> GraphNode:
        factors = _operands(terms, np.multiply)
        used = {each: used_axes(each) for each in factors}
        inside = [each for each in factors if not used[each].isdisjoint(over)]
        widest = max((used[each] for each in inside), key=len, default=set())
        left, right = ([each for each in inside if (used[each] <= widest) == side] for side in (True, False))
        other = set().union(*(used[each] for each in right))
        batch, rows, columns = sorted((widest & other) - {*over}), sorted(widest - other), sorted(other - widest)
        if not {*over} <= widest & other or not rows or not columns:
            raise CannotError("it is no product of matrices")
        if max(rows) > max(columns):  # The result's last axis is best made the columns.
            left, right, rows, columns = right, left, columns, rows
        m, k, n = (example(shapes.count([terms.shape[axis] for axis in group])) for group in (rows, over, columns))
        if k < _LEAST_DEPTH or min(m, n) < _LEAST_SIDE:
            raise CannotError("it is too thin")
        sides, groups = (
            [graph.combine("prod", each) for each in (left, right)],
            ((batch, rows, over), (batch, over, columns)),
        )
        if mask is not None:
            masked = int(not used_axes(mask).isdisjoint(columns))
            if not used_axes(mask) <= {axis for group in groups[masked] for axis in group}:
                raise CannotError("the mask is of neither operand")
            sides[masked] = graph.select(mask, sides[masked], graph.const(0, terms.dtype))
        a, b = (_operand(*each, self._site) for each in zip(sides, groups, (n, m), strict=True))
        order, kept = [*batch, *rows, *columns], [axis for axis in range(terms.ndim) if axis not in over]
        shape, outside = (
            tuple(terms.shape[axis] for axis in kept),
            [_along(x, kept) for x in factors if x not in inside],
        )
        self.finite += [(b, a)[masked], *outside] if mask is not None and terms.dtype.kind not in "iu" else []
        unmerged = graph.reshape(self._call(a, b), tuple(terms.shape[axis] for axis in order))
        product = graph.reindex(unmerged, shape, [axes(shape)[kept.index(axis)] for axis in order])
        return graph.combine("prod", [product, *outside])

    def _sum(self, node: GraphNode) -> GraphNode:
        terms, mask = node.args[0], None
        if any(map(sizes.is_local, terms.shape)):
            return node
        if self._takes_masks and terms.op is MicroOp.SELECT and example(terms.size) >= _LEAST_MASKED:
            is_mask = terms.args[2] is graph.const(0, terms.dtype) and terms.args[1].shape
            mask, terms = terms.args[:2] if is_mask else (None, terms)
        try:
            return graph.combine("sum", [self._product(each, node.arg[1], mask) for each in _operands(terms, np.add)])
        except CannotError:
            return node

    def rewritten(self, root: GraphNode) -> GraphNode:
        new: dict[GraphNode, GraphNode] = {}
        for node in graph.postorder([root], children=lambda node: node.args * (node.op is not MicroOp.CALL)):
            made = graph.rebuild(node, new)
            is_sum = made.op is MicroOp.REDUCE and made.arg[0] == "sum" and made.dtype.kind != "b"
            new[node] = self._sum(made) if is_sum else made
        return new[root]


def with_products(step: Step, site: Site, matmul: Matmul, takes_masks: bool = False) -> Block:
    """Zero times infinity is not zero, so a masked sum stays as it is for calls in which that might come up."""
    is_once = isinstance(step, Assign) and not any(isinstance(each, Repeat) for each in site.facts)
    finder = _Finder(site, matmul, takes_masks and is_once)
    made = mapped(step, finder.rewritten)
    tests = [graph.reduce("min", graph.apply(MapFunction(np.isfinite), BOOL, x), range(x.ndim)) for x in finder.finite]
    return (Branch(graph.combine("min", tests), (made,), (step,)),) if tests else (made,)
