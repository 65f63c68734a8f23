"""Recognises `x += term` and its relatives, whose order does not matter, and joins their terms into reductions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, GraphNode, MapFunction, MicroOp
from ckw.fusion.graph.indices import axes
from ckw.fusion.graph.liveness import variables_in
from ckw.fusion.graph.steps import Assign
from ckw.fusion.reordering.accesses import is_old

_KINDS: dict[object, str] = {
    np.add: "sum",
    np.subtract: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
}
_OF_BOOLS: dict[object, str] = {
    **dict.fromkeys((np.add, np.maximum, np.logical_or, np.bitwise_or), "max"),
    **dict.fromkeys((np.multiply, np.minimum, np.logical_and, np.bitwise_and), "min"),
}
# Whether a comparison holds if its first operand is the larger.
_PREFERS_LARGER: dict[object, bool] = {np.greater: True, np.greater_equal: True, np.less: False, np.less_equal: False}


@dataclass(frozen=True)
class Accumulation:
    """The new value is the old one combined with the term, in the term's dtype."""

    kind: str
    term: GraphNode


def accumulation(step: Assign) -> Accumulation | None:
    """The term may read the target too, even at the same place."""
    order = graph.postorder([step.values], children=lambda x: x.args * (x.op in (MicroOp.MAP, MicroOp.SELECT)))
    if step.target not in variables_in([step.values]):
        return None
    olds = {node for node in order if is_old(node, step)}
    found: dict[GraphNode, Accumulation] = {}
    for node in order:
        if node.op is MicroOp.MAP and node.arg.on_tiles is graph.astype:
            (source,) = node.args
            is_wide = node.dtype.kind == source.dtype.kind == "f" and node.dtype.itemsize >= step.target.dtype.itemsize
            if is_wide and source in olds:
                olds.add(node)
            made = found.get(source) if is_wide else None
        else:
            made = (_selected if node.op is MicroOp.SELECT else _combined)(node, olds, found)
        if made is not None:
            found[node] = made
    whole = found.get(step.values)
    return whole and Accumulation(whole.kind, graph.broadcast(whole.term, step.values.shape))


def _widened(a: GraphNode, b: GraphNode) -> list[GraphNode]:
    return [graph.cast(each, np.result_type(a.dtype, b.dtype)) for each in (a, b)]


def _combined(node: GraphNode, olds: set[GraphNode], found: dict[GraphNode, Accumulation]) -> Accumulation | None:
    function = node.arg.on_tiles if node.op is MicroOp.MAP else None
    kind = (_OF_BOOLS if node.dtype == BOOL else _KINDS).get(function)
    if kind is None or any(each.dtype != node.dtype for each in node.args):
        return None
    for running, term in [node.args] if function is np.subtract else [node.args, node.args[::-1]]:
        term = graph.apply(MapFunction(np.negative), term.dtype, term) if function is np.subtract else term
        if running in olds:
            return Accumulation(kind, term)
        if running in found and found[running].kind == kind:
            return Accumulation(kind, graph.combine(kind, _widened(found[running].term, term)))
    return None


def _selected(node: GraphNode, olds: set[GraphNode], found: dict[GraphNode, Accumulation]) -> Accumulation | None:
    condition, *sides = node.args
    if not all(each in olds or each in found for each in sides):
        return _extreme(node, olds)
    if len(kinds := {found[each].kind for each in sides if each in found}) != 1:
        return None
    kind = kinds.pop()
    dtype = np.result_type(*(found[each].term.dtype for each in sides if each in found))
    a, b = (graph.cast(found[x].term, dtype) if x in found else graph.identity(kind, dtype) for x in sides)
    return Accumulation(kind, graph.select(condition, a, b))


def _extreme(node: GraphNode, olds: set[GraphNode]) -> Accumulation | None:
    """`x if x > t else t`, as Python's `max(t, x)` is. It passes over an `x` that is NaN."""
    condition, a, b = node.args
    larger = _PREFERS_LARGER.get(condition.arg.on_tiles) if condition.op is MicroOp.MAP else None
    if larger is None or {a, b} != {*condition.args} or (a in olds) == (b in olds) or node.dtype.kind not in "iuf":
        return None
    kind = "max" if larger == (condition.args[0] is a) else "min"
    if node.dtype.kind != "f":
        return Accumulation(kind, a if b in olds else b)
    is_number = graph.apply(MapFunction(np.equal), BOOL, a, a)
    return Accumulation(kind, graph.select(is_number, a, graph.identity(kind, a.dtype))) if b in olds else None


def reduced(kind: str, terms: GraphNode, over: Sequence[int]) -> GraphNode:
    """A reduction of reductions is one, with no array between them."""
    if kind == "sum" and terms.op is MicroOp.MAP and terms.arg.on_tiles is np.negative:
        return graph.apply(terms.arg, terms.dtype, reduced(kind, terms.args[0], over))
    is_masked = terms.op is MicroOp.SELECT and terms.args[2] is graph.broadcast(
        graph.identity(kind, terms.dtype), terms.args[2].shape
    )
    inner = terms.args[1] if is_masked else terms
    if inner.op is not MicroOp.REDUCE or inner.arg[0] != kind or inner.shape != terms.shape:
        return graph.reduce(kind, terms, over)
    source, kept = inner.args[0], graph.kept(inner)
    if is_masked:
        at = [axes(source.shape)[axis] for axis in kept]
        mask = graph.reindex(graph.broadcast(terms.args[0], terms.shape), source.shape, at)
        source = graph.select(mask, source, graph.identity(kind, terms.dtype))
    return reduced(kind, source, [*inner.arg[1], *(kept[axis] for axis in over)])
