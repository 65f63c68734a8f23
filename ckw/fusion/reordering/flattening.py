"""Gives arrays that a loop treats as flat, as masks do, their own axes again, so that those can be reasoned about."""

from __future__ import annotations

from typing import Any

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, Shape, liveness, steps
from ckw.fusion.graph.indices import axis_vars, divisible_var
from ckw.fusion.graph.steps import Assign, Block, Repeat, Step
from ckw.fusion.reordering.accesses import Coordinates, composed
from ckw.fusion.reordering.site import Site
from ckw.fusion.reordering.spelling import ELEMENTWISE, elementwise, everywhere, mapped, replacing

_Element = tuple[GraphNode, Coordinates]


def _is_reshape(node: GraphNode) -> bool:
    if node.op is not MicroOp.REINDEX or node.size != node.args[0].size or node.shape == node.args[0].shape:
        return False
    return node.indices == graph.reshape_coordinates(node.args[0].shape, node.shape)


def _needs(element: _Element) -> list[_Element]:
    node, at = element
    if _is_reshape(node):
        return [(node.args[0], composed(node, at))]
    return [(each, at if each.shape else ()) for each in node.args] if node.op in ELEMENTWISE and node.shape else []


def _reshaped(root: GraphNode, shape: Shape) -> GraphNode:
    """With the reshape moved down to the leaves, where it cancels with those that it meets."""
    wanted: list[Any] = [(root, graph.reshape_coordinates(root.shape, shape))]
    done: dict[_Element, GraphNode] = {}
    for node, at in graph.postorder(wanted, (), _needs):
        if operands := [done[each] for each in _needs((node, at))]:
            done[node, at] = operands[0] if node.op is MicroOp.REINDEX else elementwise(node, shape, operands)
        else:
            done[node, at] = graph.reindex(node, shape, at) if node.shape else node
    return graph.broadcast(done[wanted[0]], shape)


def _with_digits(step: Step) -> Step:
    """An axis whose position is divided, to say where it is written, becomes two."""
    while isinstance(step, Assign) and step.at and (found := divisible_var(step.at, axis_vars(step.values.shape))):
        (var, low), shape = found, step.values.shape
        axis = axis_vars(shape).index(var)
        split = (*shape[:axis], var.size // low, low, *shape[axis + 1 :])
        values = dict(zip(axis_vars(shape), graph.reshape_coordinates(shape, split), strict=True))
        step = Assign(step.target, _reshaped(step.values, split), tuple(x.substitute(values) for x in step.at))
        step = Assign(step.target, step.values) if liveness.is_whole(step) else step
    return step


def _own_shape(step: Assign) -> Shape | None:
    """That of an array which its flat values come from."""
    direct = graph.postorder([step.values], (), lambda node: node.args * (node.op in ELEMENTWISE))
    return next((x.args[0].shape for x in direct if x.ndim == 1 and _is_reshape(x) and x.args[0].ndim > 1), None)


def _unflattened(block: Block, flat: GraphNode, own: GraphNode) -> Block:
    def change(step: Step) -> Step:
        if flat in liveness.variables_in(steps.graphs(step)):
            step = mapped(
                step, lambda root: _reshaped(replacing(root, {flat: graph.reshape(own, flat.shape)}), root.shape)
            )
        is_filled = isinstance(step, Assign) and step.target is flat
        return Assign(own, _reshaped(steps.graphs(step)[0], own.shape)) if is_filled else step

    return everywhere(block, change)


def unflattened(loop: Step, site: Site) -> Block:
    if not isinstance(loop, Repeat):
        return (loop,)
    body, private = everywhere(loop.body, _with_digits), site.private(loop)
    for flat in dict.fromkeys(x for step in steps.walk(body) for x in steps.targets(step) if x in private):
        writers = [step for step in steps.walk(body) if flat in steps.targets(step)]
        fills = [x for x in writers if isinstance(x, Assign) and x.at is None and x.values.shape == flat.shape]
        if len(fills) == len(writers) and (shape := _own_shape(fills[0])):
            body = _unflattened(body, flat, site.supply.variable(flat.dtype, shape))
    return (steps.with_blocks(loop, [body]),)
