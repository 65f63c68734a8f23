"""Finds the arrays in a loop that can change places with another instead of being copied."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, liveness
from ckw.fusion.graph.liveness import Exits, Live
from ckw.fusion.graph.steps import Assign, Repeat, Step, blocks
from ckw.fusion.lowering.nests import typical
from ckw.fusion.lowering.stored import ELEMENTWISE
from ckw.ir import sizes

# An array this small is copied as quickly, and may then stay in registers.
_FEW_BYTES = 256


def _is_refill(step: Assign) -> bool:
    return liveness.is_whole(step) and step.values.shape == step.target.shape


def is_move(step: Assign, after: Live) -> bool:
    """Whether it copies a whole variable that is not read again."""
    source, target = step.values, step.target
    return source.op is MicroOp.INPUT and source.dtype == target.dtype and _is_refill(step) and source not in after


def _rank(node: GraphNode) -> int:
    return sum(size != 1 for size in node.shape)


def reads_around(step: Assign) -> bool:
    """Whether new elements of a whole variable seem to need other old ones than their own, as in a stencil."""

    def operands(node: GraphNode) -> Sequence[GraphNode]:
        """Not a row or a column, which is little to set aside."""
        return [x for x in node.args if node.op in ELEMENTWISE and _rank(x) >= _rank(step.target)]

    direct = graph.postorder([step.values], (), operands)
    moved = [node for node in direct if node.op is MicroOp.REINDEX and any(each.vars for each in node.indices)]
    return _is_refill(step) and step.target in graph.postorder(moved, (), operands)


def _is_worth_swapping(variable: GraphNode) -> bool:
    is_fixed = all(each in sizes.current().examples for each in sizes.symbols(variable.shape))
    return is_fixed and typical(variable.size) * variable.dtype.itemsize > _FEW_BYTES


def swappable(step: Step, after: Live, exits: Exits, repeats: bool = False) -> Iterator[GraphNode]:
    """Variables may come more than once."""
    if isinstance(step, Assign) and repeats and _is_worth_swapping(step.target):
        yield from (step.target, step.values) if is_move(step, after) else [step.target] * reads_around(step)
    for block in () if isinstance(step, Repeat) and step.private is not None else blocks(step):
        end, inner = liveness.at_end_of_blocks(step, after, exits)
        for each, live in zip(block, liveness.along(block, end, inner)[1:], strict=True):
            yield from swappable(each, live, inner, repeats or isinstance(step, Repeat))
