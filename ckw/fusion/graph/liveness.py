"""Which variables hold something that may yet be read, at each place among the steps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ckw.fusion.graph.indices import axes
from ckw.fusion.graph.nodes import GraphNode, MicroOp
from ckw.fusion.graph.steps import Assign, Block, Branch, Leave, Repeat, Scope, Step, graphs, targets
from ckw.ir.node import postorder

Live = frozenset[GraphNode]
# What is live after each enclosing scope, by its label.
Exits = Mapping[int, Live]


def variables_in(roots: Iterable[GraphNode]) -> Live:
    return frozenset(node for node in postorder(roots) if node.op is MicroOp.INPUT)


def is_whole(step: Assign) -> bool:
    """Whether nothing of the target's old contents is left."""
    return step.at is None or (step.values.shape == step.target.shape and step.at == axes(step.target.shape))


def at_end_of_blocks(step: Step, after: Live, exits: Exits) -> tuple[Live, Exits]:
    """What is live as one of its blocks ends, and the exits that hold inside it."""
    if isinstance(step, Repeat):
        return after | along(step.body, after, exits)[0], exits
    return after, {**exits, step.label: after} if isinstance(step, Scope) else exits


def before(step: Step, after: Live, exits: Exits) -> Live:
    match step:
        case Leave(label):
            return exits[label]
        case Repeat():
            return at_end_of_blocks(step, after, exits)[0]
        case Scope(_, body):
            return along(body, *at_end_of_blocks(step, after, exits))[0]
        case Branch(condition, then, otherwise):
            return variables_in([condition]) | along(then, after, exits)[0] | along(otherwise, after, exits)[0]
    partly = isinstance(step, Assign) and not is_whole(step)
    return after.difference(() if partly else targets(step)) | variables_in(graphs(step))


def along(block: Block, after: Live, exits: Exits) -> list[Live]:
    """What is live before each step, and last of all, after the block."""
    found = [after]
    for step in reversed(block):
        found.append(before(step, found[-1], exits))
    return found[::-1]
