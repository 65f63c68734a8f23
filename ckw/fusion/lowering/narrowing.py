"""Leaves out the rows of a product that nothing reads, as when a model gives only its last position's result.

Elementwise work is computed where it is used anyway. A product is stored, and so is what it is made from.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, Shape
from ckw.fusion.graph.indices import Index, as_index, axes, axis_vars
from ckw.ir.sizes import Size, magnitude, proven

# Each row of their result comes from that row of their first input.
_BY_ROWS = ("matmul", "quantized_matmul")


class _Span(NamedTuple):
    start: Size
    length: Size


# For some axes of an array, the only part that is read.
Window = dict[int, _Span]


def _shape(node: GraphNode, window: Window) -> Shape:
    return tuple(window[axis].length if axis in window else size for axis, size in enumerate(node.shape))


def _within(node: GraphNode, window: Window) -> list[Index]:
    """The coordinates of the window's elements in the whole."""
    at = list(axes(_shape(node, window)))
    for axis, (start, length) in window.items():
        at[axis] = as_index(start) if length == 1 else at[axis] + start
    return at


def _indices(view: GraphNode, window: Window) -> Sequence[Index]:
    values = dict(zip(axis_vars(view.shape), _within(view, window), strict=True))
    return [each.substitute(values) for each in view.indices] if window else view.indices


def _reached(source: GraphNode, indices: Sequence[Index]) -> Window:
    """Along the axes of which these coordinates take at most half."""
    found = {}
    for axis, (at, size) in enumerate(zip(indices, source.shape, strict=True)):
        if at.linear and not at.data and proven(at.lo) and proven(size - 1 - at.hi) and proven(at.hi - at.lo):
            found[axis] = _Span(at.lo, at.hi - at.lo + 1)
    return {axis: x for axis, x in found.items() if 2 * magnitude(x.length) <= magnitude(source.shape[axis])}


def _possible(node: GraphNode, window: Window) -> Window:
    """As much of the window as the node can be computed in."""
    if node.op is MicroOp.CALL and node.arg.name in _BY_ROWS and not node.arg.forced:
        return {axis: x for axis, x in window.items() if axis == node.ndim - 2 and node.args[1].ndim == node.ndim}
    is_view = node.op is MicroOp.REINDEX and len(node.args) == 1
    return window if is_view or node.op in (MicroOp.MAP, MicroOp.SELECT, MicroOp.REDUCE) else {}


def _reads(node: GraphNode, window: Window) -> Iterator[tuple[GraphNode, Window]]:
    """What it takes of each operand."""
    for number, each in enumerate(node.args):
        if node.op is MicroOp.REINDEX and len(node.args) == 1:
            yield each, _reached(each, _indices(node, window))
        elif node.op is MicroOp.REDUCE:
            yield each, {graph.kept(node)[axis]: span for axis, span in window.items()}
        else:
            yield each, window if each.shape and (node.op is not MicroOp.CALL or number < 2) else {}


def _windows(roots: Sequence[GraphNode], order: Sequence[GraphNode]) -> dict[GraphNode, Window]:
    """What all of each node's users agree on."""
    windows: dict[GraphNode, Window] = {root: {} for root in roots}
    for node in reversed(order):
        windows[node] = _possible(node, windows[node])
        for each, read in _reads(node, windows[node]):
            windows[each] = {axis: x for axis, x in windows.get(each, read).items() if read.get(axis) == x}
    return windows


def narrowed(roots: Sequence[GraphNode]) -> list[GraphNode]:
    """The same values. Unless a product can be narrowed, they are the same graphs."""
    order = graph.postorder(roots)
    calls = [node for node in order if node.op is MicroOp.CALL and node.arg.name in _BY_ROWS]
    windows = _windows(roots, order) if calls else {}
    if not any(windows[node] for node in calls):
        return list(roots)
    new: dict[GraphNode, GraphNode] = {}

    def view(node: GraphNode, shape: Shape, at: Sequence[Index]) -> GraphNode:
        own = windows[node]
        return graph.reindex(new[node], shape, [x - own[i].start if i in own else x for i, x in enumerate(at)])

    def part(node: GraphNode, read: Window) -> GraphNode:
        return new[node] if read == windows[node] else view(node, _shape(node, read), _within(node, read))

    for node in order:
        window = windows[node]
        if node.op is MicroOp.REINDEX and len(node.args) == 1 and (window or windows[node.args[0]]):
            new[node] = view(node.args[0], _shape(node, window), _indices(node, window))
        elif window:
            operands = [part(*each) for each in _reads(node, window)]
            new[node] = graph.make(node.op, node.dtype, _shape(node, window), operands, node.arg)
        else:
            new[node] = graph.rebuild(node, new)
    return [new[root] for root in roots]
