"""Finds the matrix products among the sums that loops have become, so that the operator runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, shapes
from ckw.fusion.graph.indices import Index, axes, axis_vars, within
from ckw.fusion.graph.steps import Block, Step
from ckw.fusion.reordering.accesses import viewed
from ckw.fusion.reordering.site import Site
from ckw.fusion.reordering.spelling import ELEMENTWISE, INDEXED, data_of, mapped
from ckw.ir import sizes
from ckw.ir.sizes import example

# The operator's call, given its definition and then its operands.
Matmul = Callable[[GraphNode, GraphNode, GraphNode], GraphNode]

# With fewer terms, rows or columns than this, a product gains nothing from tiles.
_LEAST_DEPTH, _LEAST_SIDE = 16, 8
# An operand that has to be computed, such as the windows of a convolution, must be used this often.
_LEAST_REUSE = 16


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


def _operand(factors: Sequence[GraphNode], groups: Sequence[Sequence[int]], reuse: int, site: Site) -> GraphNode | None:
    """The groups are the batch's axes, and those that make the rows and the columns."""
    node = _along(graph.combine("prod", factors), [axis for group in groups for axis in group])
    base, at = viewed(node)
    batch, *matrix = ([factors[0].shape[axis] for axis in group] for group in groups)
    shape = (*batch, *map(shapes.count, matrix))
    is_plain = base.op is MicroOp.INPUT and all(each.linear and len(each.terms) <= 1 for each in at)
    if is_plain and all(map(site.proves, within(at, base.shape))):
        return graph.reshape(graph.reindex(base, node.shape, at), shape)
    return (
        graph.copy(graph.reshape(node, shape)) if reuse >= _LEAST_REUSE and site.supply.has_room(node.shape) else None
    )


def _product(terms: GraphNode, over: Sequence[int], site: Site, matmul: Matmul) -> GraphNode | None:
    used = {each: used_axes(each) for each in _operands(terms, np.multiply)}
    factors = _operands(terms, np.multiply)
    inside = [each for each in factors if not used[each].isdisjoint(over)]
    widest = max((used[each] for each in inside), key=len, default=set())
    left, right = ([each for each in inside if (used[each] <= widest) == side] for side in (True, False))
    other = set().union(*(used[each] for each in right))
    batch, rows, columns = sorted((widest & other) - {*over}), sorted(widest - other), sorted(other - widest)
    if not {*over} <= widest & other or not rows or not columns:
        return None
    if max(rows) > max(columns):  # The result's last axis is best made the columns.
        left, right, rows, columns = right, left, columns, rows
    m, k, n = (example(shapes.count([terms.shape[axis] for axis in group])) for group in (rows, over, columns))
    if k < _LEAST_DEPTH or min(m, n) < _LEAST_SIDE:
        return None
    a, b = _operand(left, (batch, rows, over), n, site), _operand(right, (batch, over, columns), m, site)
    if a is None or b is None:
        return None
    order, kept = [*batch, *rows, *columns], [axis for axis in range(terms.ndim) if axis not in over]
    shape, whole = tuple(terms.shape[axis] for axis in kept), (*a.shape, b.shape[-1])
    *lead, row, step, column = axes(whole)
    pairs = graph.reindex(a, whole, [*lead, row, step]), graph.reindex(b, whole, [*lead, step, column])
    call = matmul(graph.reduce("sum", graph.combine("prod", pairs), [len(lead) + 1]), a, b)
    unmerged = graph.reshape(call, tuple(terms.shape[axis] for axis in order))
    product = graph.reindex(unmerged, shape, [axes(shape)[kept.index(axis)] for axis in order])
    return graph.combine("prod", [product, *(_along(each, kept) for each in factors if each not in inside)])


def _with_products(root: GraphNode, site: Site, matmul: Matmul) -> GraphNode:
    new: dict[GraphNode, GraphNode] = {}
    for node in graph.postorder([root], children=lambda node: node.args * (node.op is not MicroOp.CALL)):
        new[node] = made = graph.rebuild(node, new) if node.op is not MicroOp.CALL else node
        if made.op is MicroOp.REDUCE and made.arg[0] == "sum" and made.dtype.kind != "b":
            terms, over = made.args[0], made.arg[1]
            if not any(map(sizes.is_local, terms.shape)):
                parts = [_product(each, over, site, matmul) for each in _operands(terms, np.add)]
                if found := [each for each in parts if each is not None] if None not in parts else []:
                    new[node] = graph.combine("sum", found)
    return new[root]


def with_products(step: Step, site: Site, matmul: Matmul) -> Block:
    return (mapped(step, lambda root: _with_products(root, site, matmul)),)
