"""What steps read, write and leave."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, evaluate, steps
from ckw.fusion.graph.steps import External, Leave, Let, Repeat, Scope
from ckw.fusion.jit.driving.tree import Swap, Tree
from ckw.ir import sizes
from ckw.ir.sizes import Symbol


def _in_order(roots: Iterable[GraphNode]) -> list[GraphNode]:
    return [node for node in graph.postorder([*roots]) if node.op is MicroOp.INPUT]


def variables(tree: Tree) -> list[GraphNode]:
    """In the order in which they appear."""
    swapped = [node for each in steps.walk(tree) if isinstance(each, Swap) for pair in each.pairs for node in pair]
    return _in_order([*(node for x in steps.walk(tree) for node in (*steps.graphs(x), *steps.targets(x))), *swapped])


def mentions(tree: Tree) -> Counter[GraphNode]:
    """How many steps read or write each variable."""
    return Counter(node for x in steps.walk(tree) for node in _in_order([*steps.graphs(x), *steps.targets(x)]))


def written(tree: Tree) -> set[GraphNode]:
    swapped = {node for each in steps.walk(tree) if isinstance(each, Swap) for node, _ in each.pairs}
    return {node for each in steps.walk(tree) for node in steps.targets(each)} | swapped


def named(tree: Tree) -> list[Symbol]:
    """The local symbols that it gives values."""
    found: list[Symbol] = []
    for each in steps.walk(tree):
        match each:
            case Let(symbol) | Repeat(symbol):
                found.append(symbol)
            case External(names=names):
                found += names
    return found


def symbols(tree: Tree) -> list[Symbol]:
    """Those that it uses, each once."""
    found = [size for each in variables(tree) for size in each.arg.strides]
    found += (size for each in steps.walk(tree) for size in steps.sizes_of(each))
    nodes = graph.postorder([node for x in steps.walk(tree) for node in (*steps.graphs(x), *steps.targets(x))])
    return sizes.symbols([*found, *(size for node in nodes for size in evaluate.sizes_of(node))])


def exits(tree: Tree) -> list[int]:
    """The labels of the scopes outside it that it may leave."""
    own = {each.label for each in steps.walk(tree) if isinstance(each, Scope)}
    return [
        *dict.fromkeys(each.label for each in steps.walk(tree) if isinstance(each, Leave) and each.label not in own)
    ]
