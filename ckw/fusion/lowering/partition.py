"""Decides which arrays exist in memory. Every other one is computed where it is used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.indices import Div, Index, LoopVar, Mod, Ramp, as_index, axes, axis_vars
from ckw.fusion.graph.prices import DEAR, own_cost
from ckw.fusion.graph.shapes import count
from ckw.fusion.lowering.nests import typical
from ckw.ir.sizes import current, example, is_local

Coordinates = tuple[Index, ...]
# How many times a node is computed, for each kernel and each place in it.
Places = dict[tuple[GraphNode, Coordinates], float]

MAX_NODES = 400
MAX_DEPTH = 120
# OpenCL promises 1024 bytes of parameters, and a device array takes a pointer and an offset.
MAX_LEAVES = 48
# A reduction this short is written out as elementwise work.
MAX_SPELLED_OUT = 4
# And one this long, if its result would be too large to store.
_MAX_SPELLED_OUT_TO_FIT = 64
_MAX_ATOMS = 40

# Costs are in additions for each element.
STORE_COST = 16
_LOAD_COST = 3
_GATHERED = 2  # Work at places from data takes so many times as long, as each of its loads is scattered.
_LAUNCH_COST = 200_000


def largest_temporary(roots: Sequence[GraphNode]) -> int:
    """Anything with more elements is a broadcast, such as all pairs of two sets of points, and is better recomputed."""
    inputs = [node for node in graph.postorder(roots) if node.op is MicroOp.INPUT]
    return max(8 * sum(typical(node.size) for node in (*inputs, *roots)), 2**22)


def spell_out(node: GraphNode, most: int) -> GraphNode:
    """A rewrite rule for short reductions, so that a last axis of 3 costs no loop and no memory."""
    if node.op is not MicroOp.REDUCE:
        return node
    source, (kind, over) = node.args[0], node.arg
    length, too_large = count([source.shape[axis] for axis in over]), typical(node.size) > most
    if typical(length) > (_MAX_SPELLED_OUT_TO_FIT if too_large else MAX_SPELLED_OUT):
        return node
    if not isinstance(length, int) and (
        not too_large or current().described or is_local(length)
    ):  # Else it is worth fixing.
        return node
    places: list[list[Index]] = [list(axes(node.shape))]
    for axis in over:
        places = [[*each[:axis], as_index(at), *each[axis:]] for each in places for at in range(source.shape[axis])]
    return graph.combine(kind, [graph.reindex(source, node.shape, each) for each in places], graph.ACCUMULATE)


def bind(node: GraphNode, at: Coordinates) -> dict[LoopVar, Index]:
    return dict(zip(axis_vars(node.shape), at, strict=True))


def chosen_side(node: GraphNode, at: Coordinates) -> GraphNode | None:
    """The only operand that a SELECT takes at these coordinates, if their ranges decide it."""
    condition = node.args[0]
    if condition.op is MicroOp.TEST and not condition.args:
        decided = graph.test((), [each.substitute(bind(node, at)) for each in condition.indices])
        if decided.op is MicroOp.CONST:
            return node.args[1 if decided.arg else 2]
    return None


def shares(node: GraphNode) -> tuple[float, ...]:
    """The part of an elementwise node's elements that each operand is needed for."""
    return (1, node.arg, 1 - node.arg) if node.op is MicroOp.SELECT and node.arg else (1,) * len(node.args)


def _operands(node: GraphNode, at: Coordinates) -> Iterator[tuple[GraphNode, Coordinates, float]]:
    """Each with the coordinates it is read at, and how often for each element of the node."""
    if node.op is MicroOp.REINDEX:
        yield node.args[0], tuple(each.substitute(bind(node, at)) for each in node.indices), 1
        yield from ((each, at, 1) for each in node.args[1:])
    elif node.op in (MicroOp.REDUCE, MicroOp.SCATTER, MicroOp.CALL):
        yield from ((each, axes(each.shape), typical(each.size) / typical(node.size)) for each in node.args)
    elif node.op is MicroOp.SELECT and (side := chosen_side(node, at)):
        yield side, at if side.shape else (), 1
    else:
        parts = zip(node.args, shares(node), strict=True)
        yield from ((each, at if each.shape else (), share) for each, share in parts)


def _capped(order: Sequence[GraphNode], stored: set[GraphNode]) -> tuple[dict[GraphNode, int], dict[GraphNode, int]]:
    """Stores operands wherever a kernel would get too large. Returns what each node costs, and its code's size."""
    behind: dict[GraphNode, frozenset[GraphNode]] = {}
    depth: dict[GraphNode, int] = {}

    def leaf(node: GraphNode) -> bool:
        return node in stored or not node.args

    def measure(node: GraphNode) -> bool:
        behind[node] = frozenset(node.args).union(*(behind[each] for each in node.args if not leaf(each)))
        depth[node] = 1 + max((depth[each] for each in node.args if not leaf(each)), default=0)
        leaves = sum(each in stored or each.op in (MicroOp.INPUT, MicroOp.SCALAR) for each in behind[node])
        return len(behind[node]) <= MAX_NODES and depth[node] <= MAX_DEPTH and leaves <= MAX_LEAVES

    cost: dict[GraphNode, int] = {}
    for node in order:
        while not measure(node) and (inner := [each for each in node.args if not leaf(each)]):
            stored.add(max(inner, key=lambda each: len(behind[each])))
        cost[node] = own_cost(node) + sum(1 if each in stored else own_cost(each) for each in behind[node])
    return cost, {node: len(each) for node, each in behind.items()}


def _tangled(node: GraphNode, at: Coordinates, most: int) -> bool:
    """Whether a reindex would make these coordinates unwieldy. Each reshape in a chain multiplies their size."""
    composed = [each.substitute(bind(node, at)) for each in node.indices]
    atoms = [atom for each in composed for atom in each.atoms()]
    sums = [*composed, *(atom.inner for atom in atoms if isinstance(atom, Div | Mod | Ramp))]
    factors = (abs(example(each)) for index in sums for each in (index.constant, *index.terms.values()))
    return len(atoms) > _MAX_ATOMS or max(factors, default=0) > max(
        typical(node.size), typical(node.args[0].size), most
    )


def _worth_storing(node: GraphNode, places: Places, cost: int, code: int, most: int) -> bool:
    """Whether computing it at each of these places takes more time, or far more code, than storing it."""
    if node.op is MicroOp.REINDEX:
        return any(at != axes(node.shape) and _tangled(node, at, most) for _, at in places)
    if node.op not in (MicroOp.MAP, MicroOp.SELECT):
        return False
    copies = len(places) - len({kernel for kernel, _ in places}) + 1
    if (size := typical(node.size)) > most:
        return copies * code > 8 * MAX_NODES
    is_gathered = any(index.data and index.vars for _, at in places for index in at)
    again = (sum(places.values()) - size) * (cost * (_GATHERED if is_gathered else 1) - _LOAD_COST)
    slow = again > STORE_COST * size + _LAUNCH_COST and (bool(node.shape) or cost > DEAR)
    return (
        slow
        or (copies > 1 and copies * code > MAX_NODES // 2)
        or (len(places) > 2 and len(places) * code > 2 * MAX_NODES)
    )


def partition(
    roots: Sequence[GraphNode],
    needed: Sequence[GraphNode] = (),
    for_tiles: Callable[[GraphNode, Places, int, bool], bool] | None = None,
) -> set[GraphNode]:
    """The roots and what is `needed`, reductions, and whatever is dearer to compute again than to store.

    `for_tiles` may want more, given a node, where it is read, its cost, and whether it is stored anyway.
    """
    order, most = graph.postorder(roots), largest_temporary(roots)
    stored = {*roots, *needed, *(node for node in order if node.op in (MicroOp.REDUCE, MicroOp.SCATTER, MicroOp.CALL))}
    cost, code = _capped(order, stored)
    uses: dict[GraphNode, Places] = defaultdict(dict)
    for node in reversed(order):
        places = uses.pop(node, {})
        if places and _worth_storing(node, places, cost[node], code[node], most):
            stored.add(node)
        if places and for_tiles and for_tiles(node, places, cost[node], node in stored):
            stored.add(node)
        if node in stored:
            places = {(node, axes(node.shape)): typical(node.size)}
        for (kernel, at), times in places.items():
            for operand, where, share in _operands(node, at):
                known = uses[operand]
                known[kernel, where] = max(known.get((kernel, where), 0), times * share)
    return {node for node in stored if node.op is not MicroOp.INPUT}
