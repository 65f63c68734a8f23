"""From the graph of a whole array to that of one slice, with nothing of the rest left to compute."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, Shape
from ckw.fusion.graph.indices import Index, as_index, axes, axis_vars
from ckw.fusion.graph.steps import Assign
from ckw.fusion.reordering.accesses import place
from ckw.fusion.reordering.spelling import ELEMENTWISE, INDEXED, CannotError, data_of, elementwise, indexed, moved
from ckw.ir.sizes import Size

# The position along each axis, or None where the whole axis stays.
Cut = tuple[Size | None, ...]
_Slice = tuple[GraphNode, Cut]


def remaining(shape: Shape, cut: Cut) -> tuple[Shape, list[Index]]:
    """The slice's shape, and the coordinates of its elements in the whole."""
    left = tuple(size for size, at in zip(shape, cut, strict=True) if at is None)
    own = iter(axes(left))
    return left, [next(own) if at is None else as_index(at) for at in cut]


def _alike(operands: Sequence[GraphNode], cut: Cut) -> list[_Slice]:
    return [(each, cut if each.shape else ()) for each in operands]


def _source_cut(node: GraphNode, cut: Cut) -> Cut:
    if node.op is MicroOp.REDUCE:
        own = dict(zip(graph.kept(node), cut, strict=True))
        return tuple(map(own.get, range(node.args[0].ndim)))
    indices = moved(node, *remaining(node.shape, cut), lambda each: each, {})
    is_open = node.args[0].op in (*ELEMENTWISE, *INDEXED, MicroOp.REDUCE)
    return tuple(each.constant if is_open and not each.terms else None for each in indices)


def _needs(wanted: _Slice) -> list[_Slice]:
    node, cut = wanted
    if all(at is None for at in cut):
        return []
    if node.op in (MicroOp.REINDEX, MicroOp.REDUCE):
        return [(node.args[0], _source_cut(node, cut)), *_alike(data_of(node), cut)]
    return _alike(node.args, cut) if node.op in (*ELEMENTWISE, *INDEXED) else []


def _slice(node: GraphNode, cut: Cut, done: dict[_Slice, GraphNode]) -> GraphNode:
    shape, at = remaining(node.shape, cut)
    operands = [done[each] for each in _needs((node, cut))]
    if len(shape) == node.ndim or node.op is MicroOp.INPUT:
        return graph.reindex(node, shape, at)
    if node.op in ELEMENTWISE:
        return elementwise(node, shape, operands)
    if node.op is MicroOp.REDUCE:
        staying = [axis for axis, each in enumerate(_source_cut(node, cut)) if each is None]
        return graph.reduce(node.arg[0], operands[0], map(staying.index, node.arg[1]))
    if node.op not in INDEXED:
        raise CannotError(f"it has a {node.op}")
    indices = moved(node, shape, at, lambda each: done[each, cut if each.shape else ()], {})
    if node.op is not MicroOp.REINDEX:
        return indexed(node, shape, indices)
    left = [index for index, each in zip(indices, _source_cut(node, cut), strict=True) if each is None]
    return indexed(node, shape, left, operands[0])


def sliced(root: GraphNode, cut: Cut) -> GraphNode:
    done: dict[_Slice, GraphNode] = {}
    wanted: list[Any] = [(root, cut)]
    for node, own in graph.postorder(wanted, (), _needs):
        done[node, own] = _slice(node, own, done)
    return done[root, cut]


def one_slice(step: Assign, cut: Cut) -> Assign:
    """The cut is of its values."""
    own = dict(zip(axis_vars(step.values.shape), remaining(step.values.shape, cut)[1], strict=True))
    return Assign(step.target, sliced(step.values, cut), tuple(each.substitute(own) for each in place(step)))
