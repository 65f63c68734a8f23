"""Whether steps are quicker inside one kernel, where they have one core or one group, or as launches of their own.

Times are rough, and in nanoseconds. No answer here can make a result wrong.
"""

from __future__ import annotations

from dataclasses import dataclass

from ckw.fusion import graph
from ckw.fusion.graph import MicroOp, steps
from ckw.fusion.graph.calls import worked_from
from ckw.fusion.graph.steps import Assign, Block, Branch, Repeat, Step
from ckw.ir.sizes import example
from ckw.writer.api import Target

# How often a loop with no count is taken to run.
TYPICAL_COUNT = 32
# Smaller arrays are copied sooner than a kernel is cut for the sake of a swap.
LEAST_SWAPPED = 2**10


@dataclass(frozen=True)
class _Prices:
    operation: float  # On one element, inside a kernel's loop.
    launch: float
    read_back: float


_CPU = _Prices(0.08, 12_000, 25_000)
_GPU = _Prices(0.1, 6_000, 15_000)
_PER_LINE_ELEMENT = 16  # The operations of a scan or a sort.
_FREE = (MicroOp.CONST, MicroOp.SCALAR, MicroOp.INPUT, MicroOp.COPY)


def _operations(step: Step) -> tuple[int, int]:
    """How many it does on single elements, and in about how many stages."""
    nodes = graph.postorder(steps.graphs(step), children=worked_from)
    weights = {node: _PER_LINE_ELEMENT for node in nodes if node.op is MicroOp.CALL and node.arg.by_lines}
    count = sum(max(example(node.size), 0) * weights.get(node, 1) for node in nodes if node.op not in _FREE)
    stores = example(step.values.size) if isinstance(step, Assign) else 0
    return count + 2 * stores, 1 + sum(node.op in (MicroOp.REDUCE, MicroOp.SCATTER) for node in nodes)


def _total(step: Step) -> int:
    """The operations in its blocks too."""
    times = 1 if not isinstance(step, Repeat) else TYPICAL_COUNT if step.count is None else example(step.count)
    return _operations(step)[0] + max(times, 0) * sum(_total(each) for block in steps.blocks(step) for each in block)


class Costs:
    def __init__(self, target: Target) -> None:
        self._prices = _GPU if target.path == "gpu" else _CPU
        # Even on one core, a large step gains from a kernel of its own, with operators' implementations and swaps.
        self._units, self._is_gpu = target.compute_units, target.path == "gpu"
        self._share = 1 - 1 / max(target.compute_units, 1.25)

    def is_worth_driving(self, step: Step) -> bool:
        """Whether Python should run this loop, branch or scope, and launch the steps inside."""
        return not self._is_grid(step) and self._gain_inside(step) > 0

    def _is_grid(self, step: Step) -> bool:
        """Whether it is an independent loop whose iterations are better shared out than launched one by one."""
        if not isinstance(step, Repeat) or step.private is None or step.count is None:
            return False
        nodes = graph.postorder([node for each in steps.walk(step.body) for node in steps.graphs(each)])
        fills = example(step.count) >= self._units * (256 if self._is_gpu else 2)
        return self._gain(step.body) <= 0 or (fills and all(node.op is not MicroOp.CALL for node in nodes))

    def is_worth_reading_back(self, block: Block) -> bool:
        """Whether Python should learn a size from data, so that these steps, which need it, can have grids."""
        return self._gain(block[1:]) > self._prices.read_back

    def _gain(self, block: Block) -> float:
        """The time that is saved if Python drives this block."""
        return sum(map(self._gain_of, block))

    def _gain_of(self, step: Step) -> float:
        prices = self._prices
        if self._is_grid(step):
            return _total(step) * prices.operation * self._share - prices.launch
        if steps.blocks(step):
            return max(self._gain_inside(step), -prices.launch)
        if not steps.graphs(step):
            return 0
        count, stages = _operations(step)
        return count * prices.operation * self._share - stages * prices.launch

    def _gain_inside(self, step: Step) -> float:
        best = max(map(self._gain, steps.blocks(step)))
        if isinstance(step, Repeat):
            return best * (TYPICAL_COUNT if step.count is None else max(example(step.count), 1))
        return best - self._prices.read_back * isinstance(step, Branch)
