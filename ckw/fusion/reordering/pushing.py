"""Turns a sum over all earlier iterations round, where it would go down a column, as `a[i, :j] @ a[:j, j]` does.

Each iteration then adds its own term to the sums of all the later ones, and that goes along a row.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.indices import address, as_index, axes, axis_vars
from ckw.fusion.graph.steps import Assign, Block, Repeat, Step
from ckw.fusion.reordering.accesses import accesses, reads
from ckw.fusion.reordering.dependence import Iterations, named_in
from ckw.fusion.reordering.independence import escapes
from ckw.fusion.reordering.lifting import Lifting
from ckw.fusion.reordering.site import Site
from ckw.fusion.reordering.slicing import sliced
from ckw.fusion.reordering.spelling import CannotError, mapped, mentions, replacing, with_symbols
from ckw.fusion.reordering.work import trips
from ckw.ir.sizes import Size, example, symbolic

_LEAST_TRIPS = 16


def _is_strided(terms: GraphNode) -> bool:
    (var,) = axis_vars(terms.shape)
    steps = [address(each.at or (), each.variable.arg.strides).slope(var) if each.at else 0 for each in reads([terms])]
    return any(step is None or abs(example(step)) > 1 for step in steps)


def _sums(loop: Repeat) -> Iterator[tuple[GraphNode, GraphNode]]:
    """Each value in its assignments that is a strided sum with a term for each earlier iteration, and those terms."""
    roots, inner = [each.values for each in loop.body if isinstance(each, Assign)], named_in(loop.body)
    for node in graph.postorder(roots, children=lambda node: node.args * (node.op is not MicroOp.CALL)):
        total = node.args[0] if node.op is MicroOp.CALL and node.arg.name == "matmul" else node
        if total.op is MicroOp.REDUCE and total.arg[0] == "sum" and total.args[0].shape == (symbolic(loop.counter),):
            behind = [each for x in graph.postorder([total]) for each in (*x.indices, *x.shape)]
            if not mentions(behind, inner) and _is_strided(total.args[0]):
                yield node, total.args[0]


def _later_terms(terms: GraphNode, loop: Repeat, count: Size, site: Site) -> GraphNode:
    """For each of so many later iterations, the term that this one stands for."""
    own, ahead, counter = site.supply.symbol("own"), site.supply.symbol("ahead"), symbolic(loop.counter)
    values = {own: as_index(counter), loop.counter: as_index(counter + 1 + symbolic(ahead))}
    return Lifting(ahead, count, (), site.supply).node(with_symbols(sliced(terms, (symbolic(own),)), values))


def pushed(loop: Step, site: Site) -> Block:
    if not isinstance(loop, Repeat) or loop.count is None or loop.private is not None:
        return (loop,)
    if trips(loop) < _LEAST_TRIPS or escapes(loop.body):
        return (loop,)
    with site.inside(loop):
        node, terms = next(_sums(loop), (None, None))
        if node is None or terms is None:
            return (loop,)
        counter = symbolic(loop.counter)
        later = _later_terms(terms, loop, loop.count - counter - 1, site)
        if _is_strided(later) or not site.proves(as_index(loop.count)) or not site.supply.has_room((loop.count,)):
            raise CannotError("there is nothing to gain")
        if Iterations(loop, site.facts).conflict(reads([later]), [*accesses(loop.body)]):
            raise CannotError("a term changes before its sum is taken")
        sums, at = site.supply.variable(node.dtype, (loop.count,)), (axes(later.shape)[0] + counter + 1,)
        push = Assign(sums, graph.combine("sum", [graph.reindex(sums, later.shape, at), later]), at)
        ready = {node: graph.reindex(sums, (), [as_index(counter)])}
        body = [mapped(x, lambda root: replacing(root, ready)) if isinstance(x, Assign) else x for x in loop.body]
    return Assign(sums, graph.const(0, sums.dtype, sums.shape)), replace(loop, body=(*body, push))
