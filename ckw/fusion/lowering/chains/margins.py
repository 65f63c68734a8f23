"""Tells the ends of a loop, where tests, clamps and wraps take effect, from its interior, where they fall away."""

from __future__ import annotations

from dataclasses import replace

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.indices import Atom, Data, Div, Index, LoopVar, Ramp, as_index, maximum, total
from ckw.fusion.lowering import loops
from ckw.fusion.lowering.nests import Nest, typical
from ckw.ir.sizes import Size, example, prefer

_MARGINS = (0, 1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32)


def _settled_atom(atom: Atom) -> Index:
    if isinstance(atom, LoopVar | Data):
        return as_index(atom)
    inner = settled(atom.inner)
    if isinstance(atom, Ramp):
        return inner if prefer(inner.lo) else Index() if prefer(-inner.hi) else maximum(inner, 0)
    turn = example(inner.lo) // typical(atom.by)
    rest = inner - turn * atom.by
    if example(rest.hi) < example(atom.by) and prefer(rest.lo) and prefer(atom.by - 1 - rest.hi):
        return as_index(turn) if isinstance(atom, Div) else rest
    return inner // atom.by if isinstance(atom, Div) else inner % atom.by


def settled(index: Index) -> Index:
    """Without the bends that its range passes by. For dynamic sizes that takes guards, such as that a row is long."""
    if index.linear:
        return index
    return total([(_settled_atom(atom), factor) for atom, factor in index.terms.items()], index.constant)


def _is_open(test: Index) -> bool:
    return not prefer(test.lo) and not prefer(-1 - test.hi)


def _settled_node(node: GraphNode) -> GraphNode:
    indices = [*map(settled, node.indices)]
    if node.op is not MicroOp.TEST:
        return graph.make(node.op, node.dtype, (), (), node.arg, indices) if indices else node
    if any(prefer(-1 - each.hi) for each in indices):
        return graph.const(False, graph.BOOL)
    return graph.test((), filter(_is_open, indices))


def piece(nest: Nest, var: LoopVar, start: Size, stop: Size) -> Nest:
    """Just these steps of one row variable, with nothing that only the others need."""
    part = loops.part(nest, var, start, stop)
    nodes = graph.rewrite([node for store in part.stores for node in (store.target, store.value)], _settled_node)
    sides = zip(part.stores, nodes[::2], nodes[1::2], strict=True)
    return replace(part, stores=tuple(replace(x, address=at.indices[0], value=value) for x, at, value in sides))


def margin(nest: Nest, var: LoopVar) -> int:
    """How many steps to leave out at each end of a loop, so that as few bends as can be remain."""
    tests = {at for node in nest.nodes if node.op is MicroOp.TEST for at in node.indices if var in at.vars}
    bent = {at for at in nest.indices() if at.slope(var) is None} - tests
    left: dict[int, int] = {}
    for width in _MARGINS:
        if width and not (4 * width <= typical(var.size) and prefer(var.size - 2 * width - 2)):
            break
        inside = {var: as_index(inner := LoopVar(var.name, var.size - 2 * width)) + width}
        left[width] = sum(_is_open(settled(at.substitute(inside))) for at in tests)
        left[width] += sum(settled(at.substitute(inside)).slope(inner) is None for at in bent)
        if not left[width]:
            break
    return min(left, key=left.__getitem__)
