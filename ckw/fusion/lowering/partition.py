"""Decides which arrays exist in memory. Every other one is computed where it is used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ckw.fusion import graph
from ckw.fusion.graph import Node, Op
from ckw.fusion.graph.indices import Div, Index, Mod, Ramp, Var, as_index, axes, axis_vars
from ckw.fusion.graph.shapes import count
from ckw.fusion.lowering.nests import typical
from ckw.ir.sizes import current, example

Coordinates = tuple[Index, ...]
# How many times a node is computed, for each kernel and each place in it.
Places = dict[tuple[Node, Coordinates], float]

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
_LAUNCH_COST = 200_000
_CHEAP = frozenset(
    "add subtract multiply negative positive absolute fabs maximum minimum fmax fmin square astype sign copysign equal "  # noqa: SIM905
    "not_equal less less_equal greater greater_equal logical_and logical_or logical_xor logical_not bitwise_and "
    "bitwise_or bitwise_xor invert left_shift right_shift isnan isinf isfinite signbit floor ceil trunc rint".split()
)
_COSTS = {
    "divide": 4,
    "reciprocal": 4,
    "sqrt": 4,
    "length": 4,
    "rsqrt": 4,
    "exp": 10,
    "exp2": 10,
    "log": 14,
    "tanh": 14,
    "erf": 14,
}
_DEAR = 40


def own_cost(node: Node) -> int:
    if node.op is not Op.MAP:
        return int(node.op in (Op.SELECT, Op.TEST, Op.INPUT, Op.LOAD))
    small_power = node.arg.name == "power" and node.args[1].op is Op.CONST and node.args[1].arg in (0.5, 2, 3, 4)
    return 1 if node.arg.name in _CHEAP or small_power else _COSTS.get(node.arg.name, _DEAR)


def largest_temporary(roots: Sequence[Node]) -> int:
    """Anything with more elements is a broadcast, such as all pairs of two sets of points, and is better recomputed."""
    inputs = [node for node in graph.postorder(roots) if node.op is Op.INPUT]
    return max(8 * sum(typical(node.size) for node in (*inputs, *roots)), 2**22)


def spell_out(node: Node, most: int) -> Node:
    """A rewrite rule for short reductions, so that a last axis of 3 costs no loop and no memory."""
    if node.op is not Op.REDUCE:
        return node
    source, (kind, over) = node.args[0], node.arg
    length, too_large = count([source.shape[axis] for axis in over]), typical(node.size) > most
    if typical(length) > (_MAX_SPELLED_OUT_TO_FIT if too_large else MAX_SPELLED_OUT):
        return node
    if not isinstance(length, int) and (not too_large or current().described):  # Else it is worth fixing.
        return node
    places: list[list[Index]] = [list(axes(node.shape))]
    for axis in over:
        places = [[*each[:axis], as_index(at), *each[axis:]] for each in places for at in range(source.shape[axis])]
    return graph.combine(kind, [graph.reindex(source, node.shape, each) for each in places], graph.ACCUMULATE)


def bind(node: Node, at: Coordinates) -> dict[Var, Index]:
    return dict(zip(axis_vars(node.shape), at, strict=True))


def chosen_side(node: Node, at: Coordinates) -> Node | None:
    """The only operand that a SELECT takes at these coordinates, if their ranges decide it."""
    condition = node.args[0]
    if condition.op is Op.TEST and not condition.args:
        decided = graph.test((), [each.substitute(bind(node, at)) for each in condition.indices])
        if decided.op is Op.CONST:
            return node.args[1 if decided.arg else 2]
    return None


def shares(node: Node) -> tuple[float, ...]:
    """The part of an elementwise node's elements that each operand is needed for."""
    return (1, node.arg, 1 - node.arg) if node.op is Op.SELECT and node.arg else (1,) * len(node.args)


def _operands(node: Node, at: Coordinates) -> Iterator[tuple[Node, Coordinates, float]]:
    """Each with the coordinates it is read at, and how often for each element of the node."""
    if node.op is Op.REINDEX:
        yield node.args[0], tuple(each.substitute(bind(node, at)) for each in node.indices), 1
        yield from ((each, at, 1) for each in node.args[1:])
    elif node.op in (Op.REDUCE, Op.SCATTER, Op.CALL):
        yield from ((each, axes(each.shape), typical(each.size) / typical(node.size)) for each in node.args)
    elif node.op is Op.SELECT and (side := chosen_side(node, at)):
        yield side, at if side.shape else (), 1
    else:
        parts = zip(node.args, shares(node), strict=True)
        yield from ((each, at if each.shape else (), share) for each, share in parts)


def _capped(order: Sequence[Node], stored: set[Node]) -> tuple[dict[Node, int], dict[Node, int]]:
    """Stores operands wherever a kernel would get too large. Returns what each node costs, and its code's size."""
    behind: dict[Node, frozenset[Node]] = {}
    depth: dict[Node, int] = {}

    def leaf(node: Node) -> bool:
        return node in stored or not node.args

    def measure(node: Node) -> bool:
        behind[node] = frozenset(node.args).union(*(behind[each] for each in node.args if not leaf(each)))
        depth[node] = 1 + max((depth[each] for each in node.args if not leaf(each)), default=0)
        leaves = sum(each in stored or each.op in (Op.INPUT, Op.SCALAR) for each in behind[node])
        return len(behind[node]) <= MAX_NODES and depth[node] <= MAX_DEPTH and leaves <= MAX_LEAVES

    cost: dict[Node, int] = {}
    for node in order:
        while not measure(node) and (inner := [each for each in node.args if not leaf(each)]):
            stored.add(max(inner, key=lambda each: len(behind[each])))
        cost[node] = own_cost(node) + sum(1 if each in stored else own_cost(each) for each in behind[node])
    return cost, {node: len(each) for node, each in behind.items()}


def _tangled(node: Node, at: Coordinates, most: int) -> bool:
    """Whether a reindex would make these coordinates unwieldy. Each reshape in a chain multiplies their size."""
    composed = [each.substitute(bind(node, at)) for each in node.indices]
    atoms = [atom for each in composed for atom in each.atoms()]
    sums = [*composed, *(atom.inner for atom in atoms if isinstance(atom, Div | Mod | Ramp))]
    factors = (abs(example(each)) for index in sums for each in (index.constant, *index.terms.values()))
    return len(atoms) > _MAX_ATOMS or max(factors, default=0) > max(
        typical(node.size), typical(node.args[0].size), most
    )


def _worth_storing(node: Node, places: Places, cost: int, code: int, most: int) -> bool:
    """Whether computing it at each of these places takes more time, or far more code, than storing it."""
    if node.op is Op.REINDEX:
        return any(at != axes(node.shape) and _tangled(node, at, most) for _, at in places)
    if node.op not in (Op.MAP, Op.SELECT):
        return False
    copies = len(places) - len({kernel for kernel, _ in places}) + 1
    if (size := typical(node.size)) > most:
        return copies * code > 8 * MAX_NODES
    again = (sum(places.values()) - size) * (cost - _LOAD_COST)
    slow = again > STORE_COST * size + _LAUNCH_COST and (bool(node.shape) or cost > _DEAR)
    return (
        slow
        or (copies > 1 and copies * code > MAX_NODES // 2)
        or (len(places) > 2 and len(places) * code > 2 * MAX_NODES)
    )


def partition(roots: Sequence[Node], needed: Sequence[Node] = ()) -> set[Node]:
    """The roots and what is `needed`, reductions, and whatever is dearer to compute again than to store."""
    order, most = graph.postorder(roots), largest_temporary(roots)
    stored = {*roots, *needed, *(node for node in order if node.op in (Op.REDUCE, Op.SCATTER, Op.CALL))}
    cost, code = _capped(order, stored)
    uses: dict[Node, Places] = defaultdict(dict)
    for node in reversed(order):
        places = uses.pop(node, {})
        if places and _worth_storing(node, places, cost[node], code[node], most):
            stored.add(node)
        if node in stored:
            places = {(node, axes(node.shape)): typical(node.size)}
        for (kernel, at), times in places.items():
            for operand, where, share in _operands(node, at):
                known = uses[operand]
                known[kernel, where] = max(known.get((kernel, where), 0), times * share)
    return {node for node in stored if node.op is not Op.INPUT}
