"""The backward pass of reverse-mode gradients. It is more micro-ops, which are fused like any others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, inverse, packs, shapes
from ckw.fusion.graph.scatters import ADD, LARGEST, coordinate, scatter
from ckw.fusion.mistakes import unsupported
from ckw.fusion.numpy.derivatives import DERIVATIVES, length, times_the_others
from ckw.fusion.numpy.views import broadcast_to
from ckw.fusion.tracing.array import Traced, array, node_of
from ckw.ir.types import computed_dtype, kind_of
from ckw.runtime.guards import observed
from ckw.writer import api as tiles


def _sum_to(g: Traced, shape: graph.Shape) -> GraphNode:
    """Undoes a broadcast."""
    extra = g.ndim - len(shape)
    over = [axis for axis in range(g.ndim) if axis < extra or shapes.stretches(shape[axis - extra], g.sizes[axis])]
    return graph.reshape(graph.reduce("sum", g.node, over), shape)


def _of_reduction(node: GraphNode, g: Traced) -> Any:
    (kind, over), x = node.arg, array(node.args[0])
    g = np.expand_dims(g, over)  # type: ignore[assignment]
    if kind == "sum":
        return broadcast_to(g, x.sizes)
    if kind == "prod":
        return times_the_others(g, x, over)
    won = x == np.expand_dims(array(node), over)
    return np.where(won, g / won.sum(over, x.dtype, keepdims=True), 0)


def _of_call(node: GraphNode, g: Traced) -> list[tuple[GraphNode, Any]]:
    call = node.arg
    operands = call.spread(node.args[1:])
    inputs = [each and array(each) for each in operands]
    options = observed(call.normalise)(*inputs, **call.options) if call.normalise else call.options
    if call.gradient is None or (shares := observed(call.gradient)(g, *inputs, **options)) is None:
        return [(node.args[0], g)]
    return [(each, share) for each, share in zip(operands, shares, strict=True) if each]


def _of_map(node: GraphNode, g: Traced, number: int) -> Any:
    function, name = node.arg.on_tiles, node.arg.name
    known = isinstance(function, np.ufunc) or function in (graph.astype, length, getattr(tiles, name, None))
    if not known or name not in DERIVATIVES:
        unsupported(f"the gradient of {name}", "write it with functions that have one")
    # A 16-bit float has no room for the steps of a rule.
    g, y, base, *rest = (array(graph.cast(each, computed_dtype(each.dtype))) for each in (g.node, node, *node.args))
    if name == "power" and not number and node.args[1].op is MicroOp.CONST:  # A small exponent must stay a constant.
        exponent = node.args[1].arg.astype(base.dtype)
        if abs(np.spacing(exponent)) <= 1:
            return g * exponent * base ** (exponent - 1) if exponent else None
    rule = DERIVATIVES[name][number]
    return rule and rule(g, y, base, *rest)


def _of_scatter(node: GraphNode, g: Traced) -> Iterator[tuple[GraphNode, Any]]:
    """Of values that replace, only the last counts. Those that tie for an extreme share its gradient."""
    (values, base, wanted), combine = node.args[:3], node.arg.combine

    def there(whole: Traced) -> Traced:
        return array(graph.reindex(whole.node, values.shape, node.indices))

    if combine is np.add:
        won, kept = array(wanted), True
    elif combine is None:
        number = packs.numbered(values.shape)
        last = array(scatter(graph.const(-1, number.dtype, node.shape), number, node.indices, LARGEST, wanted))
        won, kept = array(wanted) & (there(last) == array(number)), last < 0
    elif combine in (np.maximum, np.minimum):
        won, kept = array(wanted) & (there(array(node)) == array(values)), array(node) == array(base)
        ties = scatter(node_of(kept, g.dtype), node_of(won, g.dtype), node.indices, ADD, wanted)
        g = g / array(ties)
    else:
        unsupported(f"the gradient of np.{combine.__name__}.at", "use np.add.at, np.maximum.at or np.minimum.at")
    yield values, np.where(won, there(g), 0)
    yield base, np.where(kept, g, 0)


def _pull(node: GraphNode, g: Traced, wanted: set[GraphNode]) -> Iterator[tuple[GraphNode, Any]]:
    """What each wanted operand gets of the node's gradient."""
    source = node.args[0]
    match node.op:
        case MicroOp.MAP:
            yield from ((x, _of_map(node, g, number)) for number, x in enumerate(node.args) if x in wanted)
        case MicroOp.SELECT:
            yield node.args[1], np.where(array(source), g, 0)
            yield node.args[2], np.where(array(source), 0, g)
        case MicroOp.REINDEX:
            yield source, array(inverse.transpose(node, g.node))
        case MicroOp.SCATTER:
            yield from _of_scatter(node, g)
        case MicroOp.PACK:
            at = [coordinate(packs.positions(node.args[1], node.shape[0]))]
            yield source, array(scatter(graph.const(0, g.dtype, source.shape), g.node, at))
        case MicroOp.REDUCE:
            yield source, _of_reduction(node, g)
        case MicroOp.CALL:
            yield from _of_call(node, g)
        case _:
            yield source, g


def backward(seeds: Sequence[tuple[GraphNode, GraphNode]], leaves: Sequence[GraphNode]) -> list[GraphNode]:
    """The gradient of each leaf, given those of some nodes that follow from them."""
    order = graph.postorder([node for node, _ in seeds], set(leaves))
    wanted = set(leaves)
    for node in order:
        if kind_of(node.dtype) in "fc" and not wanted.isdisjoint(node.args):
            wanted.add(node)
    parts: dict[GraphNode, list[GraphNode]] = {}
    for node, g in seeds:
        parts.setdefault(node, []).append(g)
    for node in reversed(order):
        if node in wanted and node in parts:
            if any(each.dtype.kind == "c" and each in wanted for each in (node, *node.args)):
                unsupported("a gradient through complex numbers", "keep the real and imaginary parts as two arrays")
            for operand, share in _pull(node, array(graph.combine("sum", parts.pop(node))), wanted):
                if operand in wanted and share is not None:
                    parts.setdefault(operand, []).append(graph.cast(_sum_to(share, operand.shape), operand.dtype))
    return [graph.combine("sum", parts.get(leaf) or [graph.const(0, leaf.dtype, leaf.shape)]) for leaf in leaves]
