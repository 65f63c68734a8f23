"""Rough amounts of work, in operations on elements at the sizes' examples."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ckw.fusion import graph
from ckw.fusion.graph import MicroOp, steps
from ckw.fusion.graph.calls import worked_from
from ckw.fusion.graph.indices import Index
from ckw.fusion.graph.steps import Repeat, Step
from ckw.fusion.lowering import ranges
from ckw.ir.sizes import current, example

_SAMPLES = 8
_UNCOUNTED = 32


def trips(loop: Repeat) -> int:
    """How many iterations are typical."""
    return _UNCOUNTED if loop.count is None else max(example(loop.count), 0)


def work_of(block: Iterable[Step]) -> float:
    total = 0.0
    for step in block:
        nodes = graph.postorder(steps.graphs(step), children=worked_from)
        busy = [node for node in nodes if node.op in (MicroOp.MAP, MicroOp.REDUCE) or node in steps.graphs(step)]
        total += sum(max(example((x.args[0] if x.op is MicroOp.REDUCE else x).size), 0) for x in busy)
        for number, inner in enumerate(steps.blocks(step)):
            with ranges.inside(step, number):
                total += work_of(inner) * (trips(step) if isinstance(step, Repeat) else 1)
        ranges.passed(step)
    return total


def mean_work(loop: Repeat, block: Sequence[Step], tests: Sequence[Index] = ()) -> float:
    """For an iteration of the loop, if the block runs only where the tests are at least 0."""
    total = 0.0
    for sample in range(_SAMPLES):
        with ranges.inside(loop):
            local = current().local
            assert local is not None
            local.examples[loop.counter] = trips(loop) * (2 * sample + 1) // (2 * _SAMPLES)
            total += work_of(block) * all(each.terms or example(each.constant) >= 0 for each in tests)
    return total / _SAMPLES
