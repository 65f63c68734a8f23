"""Computes, for all the iterations of a dependent loop at once, the dear values that do not depend on what it carries.

In `h = tanh(w @ x[t] + u @ h)` the first product becomes one of matrices, and a scalar `exp(x[t])` fills vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.indices import as_index, axes
from ckw.fusion.graph.prices import own_cost
from ckw.fusion.graph.steps import Assign, Block, Repeat, Step
from ckw.fusion.reordering.accesses import written
from ckw.fusion.reordering.dependence import named_in
from ckw.fusion.reordering.independence import escapes
from ckw.fusion.reordering.lifting import Lifting
from ckw.fusion.reordering.site import Site, attempt, with_inner
from ckw.fusion.reordering.spelling import CannotError, mapped, mentions, replacing
from ckw.fusion.reordering.work import trips
from ckw.ir import sizes
from ckw.ir.sizes import example, prefer, symbolic

_LEAST_TRIPS = 32
# In additions. Less than this, a processor does while it waits for the recurrence.
_LEAST_COST = 12
# So few elements fill no vector of their own.
_FEW = 4
_LEAST_TERMS = 16  # In each sum of a product.


def _is_product(node: GraphNode) -> bool:
    return node.op is MicroOp.CALL and node.arg.name == "matmul"


def _is_dear(root: GraphNode) -> bool:
    nodes = graph.postorder([root], children=lambda node: node.args[1:] if node.op is MicroOp.CALL else node.args)
    if example(root.size) <= _FEW:
        return sum(own_cost(node) for node in nodes if node.op is MicroOp.MAP) >= _LEAST_COST
    return root.ndim == 1 and any(_is_product(x) and example(x.args[1].shape[-1]) >= _LEAST_TERMS for x in nodes)


def _unaffected(loop: Repeat) -> list[GraphNode]:
    """The largest values in its assignments that follow from the counter, and from what it does not write."""
    roots = [step.values for step in loop.body if isinstance(step, Assign)]
    changed, inner = written(loop.body), named_in(loop.body)
    affected, moving = set[GraphNode](), set[GraphNode]()
    for node in graph.postorder(roots):
        is_uneven = mentions(node.shape, {*inner, loop.counter}) or mentions(node.indices, inner)
        if node in changed or is_uneven or not affected.isdisjoint(node.args):
            affected.add(node)
        elif mentions(node.indices, [loop.counter]) or not moving.isdisjoint(node.args):
            moving.add(node)

    def operands(node: GraphNode) -> Sequence[GraphNode]:
        return () if node not in affected or node.op is MicroOp.CALL else node.args

    return [node for node in graph.postorder(roots, children=operands) if node in moving]


def _with_tables(loop: Repeat, site: Site) -> Block:
    count = loop.count
    if count is None or trips(loop) < _LEAST_TRIPS or escapes(loop.body):
        raise CannotError("it may be short")
    with site.inside(loop):
        dear = [node for node in _unaffected(loop) if _is_dear(node)]
    if not dear or not prefer(count - (not sizes.is_local(count))):
        raise CannotError("there is nothing to gain")
    lifting, tables, rows = Lifting(loop.counter, count, (), site.supply), [], {}
    for node in dear:
        if site.supply.has_room((count, *node.shape)):
            tables.append(Assign(site.supply.variable(node.dtype, (count, *node.shape)), lifting.node(node)))
            at = [as_index(symbolic(loop.counter)), *axes(node.shape)]
            rows[node] = graph.reindex(tables[-1].target, node.shape, at)
    body = (mapped(x, lambda root: replacing(root, rows)) if isinstance(x, Assign) else x for x in loop.body)
    return (*tables, replace(loop, body=tuple(body)))


def hoisted(block: Block, site: Site) -> Block:
    made: list[Step] = []
    for step, here in site.along(block):
        if not isinstance(step, Repeat) or step.private is None:
            step = with_inner(step, here, hoisted)
        is_sequential = isinstance(step, Repeat) and step.private is None
        made += (attempt(_with_tables, step, here) if is_sequential else None) or (step,)
    return tuple(made)
