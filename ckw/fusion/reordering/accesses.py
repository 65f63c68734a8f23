"""Which elements of which variables steps read and write."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, steps
from ckw.fusion.graph.indices import Index, as_index, axes, axis_vars
from ckw.fusion.graph.liveness import Live, variables_in
from ckw.fusion.graph.steps import Assign, Block, Branch, Let, Repeat, Step

Coordinates = tuple[Index, ...]
# What is known where an access happens. An index is at least 0.
Fact = Index | Let | Repeat

_MAX_VISITS = 20_000


@dataclass(frozen=True, eq=False)
class Access:
    """The elements at these coordinates, for all values of their loop variables. None stands for the whole variable."""

    variable: GraphNode
    at: Coordinates | None
    writes: bool = False
    facts: tuple[Fact, ...] = ()


def is_test(node: GraphNode) -> bool:
    """Whether it is a condition on sizes and coordinates alone."""
    return node.op is MicroOp.TEST and not node.args


def composed(node: GraphNode, at: Coordinates) -> Coordinates:
    """The node's indices, at these coordinates of its own."""
    values = dict(zip(axis_vars(node.shape), at, strict=True))
    return tuple(each.substitute(values) for each in node.indices)


def written(block: Block) -> Live:
    """The variables that steps at any depth write."""
    return frozenset(each for step in steps.walk(block) for each in steps.targets(step))


def read(block: Block) -> Live:
    return variables_in(each for step in steps.walk(block) for each in steps.graphs(step))


def viewed(node: GraphNode) -> tuple[GraphNode, Coordinates]:
    """What is left without the reindexes at the top, and the coordinates that it is read at."""
    at = axes(node.shape)
    while node.op is MicroOp.REINDEX and not any(each.shape for each in node.args[1:]):
        node, at = node.args[0], composed(node, at)
    return node, at


def place(step: Assign) -> Coordinates:
    return axes(step.values.shape) if step.at is None else step.at


_Visit = tuple[GraphNode, Coordinates, tuple[Index, ...]]


def _operands(node: GraphNode, at: Coordinates, facts: tuple[Index, ...], number: int) -> Iterator[_Visit]:
    def anywhere(each: GraphNode) -> Coordinates:
        return tuple(map(as_index, axis_vars(each.shape, f"any{number}_")))

    def alike(operands: Sequence[GraphNode], *more: Index) -> Iterator[_Visit]:
        return ((each, at if each.shape else (), (*facts, *more)) for each in operands)

    match node.op:
        case MicroOp.REINDEX:
            yield node.args[0], composed(node, at), facts
            yield from alike(node.args[1:])
        case MicroOp.REDUCE:
            own = dict(zip(graph.kept(node), at, strict=True))
            yield node.args[0], tuple(own.get(axis, x) for axis, x in enumerate(anywhere(node.args[0]))), facts
        case MicroOp.SELECT if is_test(test := node.args[0]) and len(facts) < 4:
            held = composed(test, at if test.shape else ())
            yield from alike(node.args[1:2], *held)
            yield from alike(node.args[2:], *[-1 - held[0]] * (len(held) == 1))
        case MicroOp.MAP | MicroOp.SELECT | MicroOp.TEST | MicroOp.INDEX | MicroOp.COPY:
            yield from alike(node.args)
        case MicroOp.CALL:
            yield from ((each, anywhere(each), facts) for each in node.args[1:])
        case _:
            yield from ((each, anywhere(each), facts) for each in node.args)


def reads(roots: Sequence[GraphNode]) -> list[Access]:
    pending: list[_Visit] = [(root, axes(root.shape), ()) for root in roots]
    seen = dict.fromkeys(pending)
    while pending:
        if len(seen) > _MAX_VISITS:
            return [Access(each, None) for each in variables_in(roots)]
        fresh = [each for each in _operands(*pending.pop(), len(seen)) if each not in seen]
        seen |= dict.fromkeys(fresh)
        pending += fresh
    return [Access(node, at, False, facts) for node, at, facts in seen if node.op is MicroOp.INPUT]


def write_of(step: Assign) -> Access:
    return Access(
        step.target, place(step) if step.at is not None or step.values.shape == step.target.shape else None, True
    )


def is_old(node: GraphNode, step: Assign) -> bool:
    """Whether it is what the step overwrites, element for element."""
    return node.shape == step.values.shape and viewed(node) == (step.target, place(step))


def accesses(block: Block, facts: tuple[Fact, ...] = ()) -> Iterator[Access]:
    """Those of every step at every depth."""
    for step in block:
        yield from (replace(each, facts=(*facts, *each.facts)) for each in _own(step))
        if isinstance(step, Let):
            facts = (*facts, step)
        for inner, known in zip(steps.blocks(step), facts_inside(step), strict=True):
            yield from accesses(inner, (*facts, *known))


def _own(step: Step) -> list[Access]:
    written = [write_of(step)] if isinstance(step, Assign) else [Access(x, None, True) for x in steps.targets(step)]
    return [*reads(steps.graphs(step)), *written]


def facts_inside(step: Step) -> list[tuple[Fact, ...]]:
    """For each of its blocks."""
    if isinstance(step, Branch) and is_test(step.condition):
        held = step.condition.indices
        return [held, (-1 - held[0],) * (len(held) == 1)]
    return [(step,) if isinstance(step, Repeat) else () for _ in steps.blocks(step)]


def old(step: Assign) -> GraphNode:
    """What it overwrites."""
    return graph.reindex(step.target, step.values.shape, place(step))
