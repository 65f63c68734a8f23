"""Finds the arrays that skip round operators, as `x` does in `x = x + f(x) @ w`.

Each is cheap to compute from the one before, but then every layer would add up all the layers before it, and no two
would be alike. So where layers repeat, these arrays are stored.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp

_ELEMENTWISE = (MicroOp.MAP, MicroOp.SELECT)


def residuals(roots: Sequence[GraphNode]) -> list[GraphNode]:
    """Elementwise results that lead to an operator and also, elementwise, to where its result joins them again."""
    order = graph.postorder(roots)
    # Sets with a bit for each node: all that a node needs, what it needs by way of an operator, and its own terms.
    needed: dict[GraphNode, int] = {}
    through: dict[GraphNode, int] = {}
    terms: dict[GraphNode, int] = {}
    skips: dict[GraphNode, GraphNode] = {}
    for position, node in enumerate(order):
        own = 1 << position
        before = _union(needed, node.args)
        needed[node] = before | own
        through[node] = before if node.op is MicroOp.CALL else _union(through, node.args)
        arrays = [each for each in node.args if each.shape] if node.op in _ELEMENTWISE else []
        terms[node] = _union(terms, arrays) | own
        for short, long in itertools.permutations(arrays, 2):
            if forks := terms[short] & through[long] & ~through[short]:
                skips[node] = order[forks.bit_length() - 1]
    # The last layer's result skips nothing, but is stored as the others' are.
    ends = [join for join, fork in skips.items() if fork in skips]
    return [node for node in dict.fromkeys([*skips.values(), *ends]) if node.op in _ELEMENTWISE]


def _union(sets: dict[GraphNode, int], nodes: Sequence[GraphNode]) -> int:
    return functools.reduce(operator.or_, (sets[each] for each in nodes), 0)
