"""Packed arrays, as `x[mask]` is, and how to do without them.

Work on a packed axis can mostly be done on all the elements instead, and the mask applied where the axis ends: in a
reduction, a scatter or another pack. Then nothing is moved, and nothing needs the count.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.fusion.graph import nodes as graph
from ckw.fusion.graph import shapes
from ckw.fusion.graph.indices import Data, Index, address, axes, axis_vars
from ckw.fusion.graph.nodes import INT64, DType, GraphNode, MicroOp, Shape
from ckw.fusion.graph.scatters import both, coordinate
from ckw.ir.sizes import Size, example, is_local, prefer

# Longer rows are cheaper to pick than to compute where they are not wanted.
_MAX_ROW = 64

# An array, and its packed axis.
Along = tuple[GraphNode, int]


def counter(most: Size) -> DType:
    """The narrower of int32 and int64 that holds this."""
    return np.dtype(np.int32 if prefer(2**31 - 1 - most) else np.int64)


def count(mask: GraphNode) -> GraphNode:
    """How many elements are true."""
    return graph.cast(reduce("sum", graph.cast(mask, counter(mask.size)), range(mask.ndim)), INT64)


def pack(values: GraphNode, mask: GraphNode, length: Size) -> GraphNode:
    """Both have the same single axis. Unless a check fails, `length` is the number of values that the mask chooses."""
    if length == 0 or 0 in mask.shape:
        return graph.const(0, values.dtype, (length,))
    if found := unpacked([values, mask], 0):
        return pack(found.nodes[0], both(found.mask, found.nodes[1]), length)
    return graph.make(MicroOp.PACK, values.dtype, (length,), (values, mask))


def numbered(shape: Shape) -> GraphNode:
    """Each element's position in C order."""
    return graph.make(MicroOp.INDEX, INT64, shape, indices=[address(axes(shape), shapes.c_strides(shape))])


def positions(mask: GraphNode, length: Size) -> GraphNode:
    return pack(numbered(mask.shape), mask, length)


def counting(node: GraphNode) -> Index | None:
    """An index whose range has all its values, if they follow from positions alone."""
    while node.op in (MicroOp.PACK, MicroOp.REINDEX) and (node.op is MicroOp.PACK or node.arg == "reshape"):
        node = node.args[0]
    return None if (found := coordinate(node)).data else found


@dataclass(frozen=True)
class Unpacked:
    """Arrays that have the packed ones' values wherever the mask, which is in their shape, is true."""

    nodes: list[GraphNode]
    mask: GraphNode


def _operands(node: GraphNode, axis: int, mask: GraphNode) -> list[Along] | None:
    """Those that have its packed axis. None if an element depends on its place along that."""
    if node.op is MicroOp.PACK:
        return [] if node.args[1] is mask else None
    if node.op is MicroOp.REDUCE:
        return [(node.args[0], graph.kept(node)[axis])]
    if node.op in (MicroOp.MAP, MicroOp.SELECT, MicroOp.COPY):
        return [(each, axis) for each in node.args if each.shape]
    if node.op not in (MicroOp.REINDEX, MicroOp.INDEX, MicroOp.TEST):
        return None
    found = [(each, axis) for index in node.indices for each in index.data if each.shape]
    moving = [at for at, index in enumerate(node.indices) if axis_vars(node.shape)[axis] in index.vars]
    if not moving:
        return found
    if node.op is not MicroOp.REINDEX or len(moving) > 1 or node.indices[moving[0]] != axes(node.shape)[axis]:
        return None
    return [*found, (node.args[0], moving[0])] if node.args[0].shape[moving[0]] == node.shape[axis] else None


def widened(indices: Sequence[Index], old: Shape, shape: Shape, new: Mapping[GraphNode, GraphNode]) -> list[Index]:
    """The same indices over the unpacked shape, where they read the `new` arrays."""
    values: dict[Any, Index] = dict(zip(axis_vars(old), axes(shape), strict=True))
    values |= {Data(each): coordinate(new[each]) for index in indices for each in index.data if each.shape}
    return [each.substitute(values) for each in indices]


def _whole(node: GraphNode, axis: int, mask: GraphNode, done: Mapping[Along, GraphNode]) -> GraphNode:
    if node.op is MicroOp.PACK:
        return node.args[0]
    shape = (*node.shape[:axis], mask.shape[0], *node.shape[axis + 1 :])
    new = {each: done[each, own] for each, own in _operands(node, axis, mask) or ()}
    if node.op not in (MicroOp.REINDEX, MicroOp.INDEX, MicroOp.TEST):
        return graph.rebuild(node, new, shape=shape)
    indices = widened(node.indices, node.shape, shape, new)
    if node.op is MicroOp.REINDEX:
        moves = any(axis_vars(node.shape)[axis] in each.vars for each in node.indices)
        return graph.reindex(new[node.args[0]] if moves else node.args[0], shape, indices)
    if node.op is MicroOp.TEST:
        return graph.broadcast(graph.test(shape, indices), shape)
    return graph.make(MicroOp.INDEX, node.dtype, shape, indices=indices)


def _is_wasteful(node: GraphNode, axis: int) -> bool:
    return node.shape.count(node.shape[axis]) > 1 or example(shapes.count(node.shape[axis + 1 :])) > _MAX_ROW


def unpacked(nodes: Sequence[GraphNode], axis: int) -> Unpacked | None:
    """The first has the shape that the others have, unless they are scalars."""
    if not is_local(length := nodes[0].shape[axis]):
        return None
    behind = graph.postorder(nodes)
    if any(node.op is MicroOp.COPY and node.arg is not None for node in behind):
        return None  # A gradient is being taken, into which the other elements could bring a NaN.
    mask = next((node.args[1] for node in behind if node.op is MicroOp.PACK and node.shape == (length,)), None)
    if mask is None:
        return None
    done: dict[Along, GraphNode] = {}
    roots: list[Any] = [(each, axis) for each in nodes if each.shape]
    for node, own in graph.postorder(roots, (), lambda at: _operands(at[0], at[1], mask) or ()):
        if _operands(node, own, mask) is None or _is_wasteful(node, own):
            return None
        done[node, own] = _whole(node, own, mask, done)
    whole = [done[each, axis] if each.shape else each for each in nodes]
    return Unpacked(whole, graph.reindex(mask, whole[0].shape, [axes(whole[0].shape)[axis]]))


def reduce(kind: str, node: GraphNode, over: Sequence[int]) -> GraphNode:
    """`graph.reduce`, of which packed axes need no packing."""
    for axis in over:
        if found := unpacked([node], axis):
            return reduce(kind, graph.select(found.mask, found.nodes[0], graph.identity(kind, node.dtype)), over)
    return graph.reduce(kind, node, over)
