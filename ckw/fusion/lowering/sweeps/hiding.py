"""Finds a causal mask in a formula, and what the scores are behind it."""

from __future__ import annotations

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, GraphNode, MicroOp, evaluate
from ckw.fusion.graph.indices import Index
from ckw.fusion.lowering.sweeps.formulas import Space, leaves, operands
from ckw.ir.sizes import Size
from ckw.ir.types import kind_of

# By function, the operands in each of which it is monotonic.
_MONOTONIC: dict[object, tuple[int, ...]] = {
    **dict.fromkeys((np.add, np.subtract, np.multiply, np.maximum, np.minimum), (0, 1)),
    **dict.fromkeys((np.divide, np.negative, np.tanh, graph.astype), (0,)),
}
_DECIDES = {np.logical_and: False, np.bitwise_and: False, np.logical_or: True, np.bitwise_or: True}


def _folded(node: GraphNode) -> GraphNode:
    if node.op is not MicroOp.MAP:
        return node
    known = [each.arg for each in node.args if each.op is MicroOp.CONST]
    if len(known) == len(node.args) and evaluate.needs(node) is not None:
        with np.errstate(all="ignore"):
            return graph.const(evaluate.evaluate(node, {})[()], node.dtype)
    for function, outcome in _DECIDES.items():
        if node.dtype == BOOL and operands(node, function) and outcome in map(bool, known):
            return graph.const(outcome, BOOL)
    return node


def _given(formula: GraphNode, condition: Index, holds: bool) -> GraphNode:
    def rule(node: GraphNode) -> GraphNode:
        if node.op is not MicroOp.TEST:
            return _folded(node)
        met = {condition: holds, -1 - condition: not holds}
        if not all(met.get(each, True) for each in node.indices):
            return graph.const(False, BOOL)
        return graph.test((), [each for each in node.indices if each not in met])

    return graph.rewrite([formula], rule)[0]


def _is_bounded(formula: GraphNode, space: Space) -> bool:
    """Whether it ignores the key, and lies between its values at the ends of any range of the product."""
    moving: set[GraphNode] = set()
    for node in graph.postorder([formula]):
        if space.key in (node.arg.vars if node.op is MicroOp.SCALAR else node.vars):
            return False
        through = [at for at, each in enumerate(node.args) if each in moving]
        allowed = _MONOTONIC.get(node.arg.on_tiles, ()) if node.op is MicroOp.MAP else (1, 2)
        if through and (len(through) > 1 or through[0] not in allowed or kind_of(node.dtype) != "f"):
            return False
        if through or node.op is MicroOp.RESULT:
            moving.add(node)
    return True


def _may_hide(hidden: GraphNode, seen: GraphNode) -> bool:
    """Whether the first is far lower, at least if one of the numbers that are not known yet is. Kernels make sure."""

    def value(formula: GraphNode, low: GraphNode | None) -> float:
        def rule(node: GraphNode) -> GraphNode:
            if node.op is MicroOp.SCALAR and node is low:
                return graph.const(-6e4, node.dtype)
            is_open = node.op in (MicroOp.SCALAR, MicroOp.RESULT, MicroOp.TEST, MicroOp.INDEX)
            return graph.const(node.op is not MicroOp.RESULT, node.dtype) if is_open else _folded(node)

        (found,) = graph.rewrite([formula], rule)
        return float(found.arg) if found.op is MicroOp.CONST else 0

    numbers = [each for each in leaves(hidden, MicroOp.SCALAR) if kind_of(each.dtype) == "f"]
    return any(value(hidden, low) < value(seen, low) - 1000 for low in (None, *numbers))


def hidden(formula: GraphNode, space: Space) -> tuple[Size, GraphNode] | None:
    """A diagonal, and the formula for the keys beyond `row + diagonal`."""
    products = leaves(formula, MicroOp.RESULT)
    if len(products) > 1 or products[0].arg.term is not None:
        return None
    for index in (each for test in leaves(formula, MicroOp.TEST) for each in test.indices):
        for condition in (index, -1 - index):
            if condition.terms == {space.row: 1, space.key: -1}:
                behind = _given(formula, condition, False)
                if _is_bounded(behind, space) and _may_hide(behind, _given(formula, condition, True)):
                    return condition.constant, behind
    return None
