"""Whether steps are quicker inside one kernel, on one core, a team or one group, or as launches of their own.

Times are rough, and in nanoseconds. No answer here can make a result wrong.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, steps
from ckw.fusion.graph.calls import worked_from
from ckw.fusion.graph.prices import own_cost
from ckw.fusion.graph.steps import Assign, Block, Branch, Let, Repeat, Step
from ckw.fusion.jit.driving.numbers import Host
from ckw.fusion.lowering.assigns import scatters_in_place
from ckw.fusion.lowering.teams import most_members
from ckw.ir.sizes import example
from ckw.writer.api import Target

# How often a loop with no count is taken to run.
TYPICAL_COUNT = 32
# Smaller arrays are copied sooner than a kernel is cut for the sake of a swap.
LEAST_SWAPPED = 2**10


@dataclass(frozen=True)
class _Prices:
    """Work is priced as it runs inside a kernel's loop."""

    addition: float  # On 8 bytes.
    byte: float  # Of a step that moves more than the nearest caches hold.
    launch: float
    read_back: float


_CPU = _Prices(0.024, 0.02, 6_000, 20_000)
_GPU = _Prices(0.012, 0.01, 6_000, 15_000)
_CACHED_BYTES = 2**20
# A step that moves more gains from what only its own kernel does: stores past the caches, and blocks of rounds.
_TEAM_BYTES = 2**25
_SCATTERED = 12  # Additions that take as long as an access at an index from data.
_PER_LINE_ELEMENT = 48  # And those that a scan or a sort takes for each element.
_BY_DEFINITION = 2  # An operator has no implementation inside a kernel's loop, and takes so many times as long.
_FREE = (MicroOp.CONST, MicroOp.SCALAR, MicroOp.INPUT, MicroOp.COPY)


def _size(node: GraphNode) -> int:
    return max(example(node.size), 0)


def _operands(node: GraphNode) -> tuple[GraphNode, ...]:
    """A part of a larger view, such as `a.T[i]`, costs only that part."""
    if node.op is not MicroOp.REINDEX:
        return worked_from(node)
    source = node.args[0]
    while source.op is MicroOp.REINDEX and len(source.args) == 1 and _size(source) > _size(node):
        source = source.args[0]
    return source, *node.args[1:]


def _additions(node: GraphNode) -> float:
    """As many as take the time that it does."""
    if node.op is MicroOp.CALL:
        return _PER_LINE_ELEMENT * _size(node) * bool(node.arg.by_lines)
    if node.op is MicroOp.SCATTER:
        return _SCATTERED * _size(node.args[0])
    if node.op is MicroOp.REINDEX and any(each.shape for each in node.args[1:]):
        return _SCATTERED * _size(node)
    counted = node.args[0] if node.op is MicroOp.REDUCE else node
    each = own_cost(node) if node.op is MicroOp.MAP else node.op not in _FREE
    return each * _size(counted) * max(node.dtype.itemsize, 4) / 8


def _nodes(step: Step) -> list[GraphNode]:
    """A scatter in place does nothing with the rest of its target."""
    is_in_place = isinstance(step, Assign) and scatters_in_place(step)

    def operands(node: GraphNode) -> Sequence[GraphNode]:
        return [each for each in _operands(node) if not (is_in_place and each in steps.targets(step))]

    return graph.postorder(steps.graphs(step), children=operands)


def _written(step: Step) -> int:
    if not isinstance(step, Assign):
        return 0
    return _size(step.values.args[0] if scatters_in_place(step) else step.values)


def _bytes(step: Step, nodes: Sequence[GraphNode]) -> int:
    """Those that it reads and writes."""
    read: dict[GraphNode, int] = {}
    for reader in nodes:
        for each in (x for x in _operands(reader) if x.op is MicroOp.INPUT and x in nodes):
            count = min(_size(each), _size(reader)) if reader.op is MicroOp.REINDEX else _size(each)
            read[each] = max(read.get(each, 0), count)
    written = _written(step) * step.target.dtype.itemsize if isinstance(step, Assign) else 0
    return written + sum(count * each.dtype.itemsize for each, count in read.items())


def _time(step: Step, prices: _Prices) -> float:
    """That of its own work."""
    nodes = _nodes(step)
    work, moved = sum(map(_additions, nodes)), _bytes(step, nodes)
    work *= _BY_DEFINITION if any(each.op is MicroOp.CALL and not each.arg.by_lines for each in nodes) else 1
    work += 2 * _written(step)
    return work * prices.addition + moved * prices.byte * (moved > _CACHED_BYTES)


def _stages(step: Step) -> float:
    """About how many it adds. Work on scalars mostly joins another's."""
    nodes = graph.postorder(steps.graphs(step), children=worked_from)
    own = 1 if any(each.shape for each in steps.graphs(step)) else 0.5
    passes = [node for node in nodes if node.op in (MicroOp.REDUCE, MicroOp.SCATTER, MicroOp.PACK)]
    # Over a length that changes, a reduction is staged, and a pack counts before it moves.
    return own + sum(0.5 if isinstance(each.args[0].size, int) else 2 for each in passes)


def _is_matrix_vector(call: GraphNode) -> bool:
    """Whether it is a product of arrays as they are stored, whose definition is as quick as any implementation."""
    operands = graph.postorder(call.args[1:], children=_operands)
    is_stored = all(node.dtype.kind in "fc" for node in operands if example(node.size) > example(call.size))
    return call.arg.name == "matmul" and is_stored and sum(example(size) > 1 for size in call.shape) <= 1


def _total(step: Step, prices: _Prices) -> float:
    """The time of the work in its blocks too."""
    times = 1 if not isinstance(step, Repeat) else TYPICAL_COUNT if step.count is None else example(step.count)
    inside = sum(_total(each, prices) for block in steps.blocks(step) for each in block)
    return _time(step, prices) + max(times, 0) * inside


class Costs:
    def __init__(self, target: Target, host: Host) -> None:
        self._host = host
        self._prices = _GPU if target.path == "gpu" else _CPU
        self._units, self._is_gpu = target.compute_units, target.path == "gpu"
        # Even on one core, a large step gains from a kernel of its own, with operators' implementations and swaps.
        self._share = 1 - 1 / max(target.compute_units, 1.25)
        self._members = most_members(target)
        self._without_team = Costs(replace(target, teams=False), host) if self._members > 1 else self

    def is_worth_driving(self, step: Step) -> bool:
        """Whether Python should run this loop, branch or scope, and launch the steps inside."""
        is_independent = isinstance(step, Repeat) and step.private is not None
        return not self._is_grid(step) and (self._without_team if is_independent else self)._gain_inside(step) > 0

    def _is_grid(self, step: Step) -> bool:
        """Whether it is an independent loop whose iterations are better shared out than launched one by one."""
        if not isinstance(step, Repeat) or step.private is None or step.count is None:
            return False
        nodes = graph.postorder([node for each in steps.walk(step.body) for node in steps.graphs(each)])
        fills = example(step.count) >= self._units * (256 if self._is_gpu else 2)
        has_calls = any(node.op is MicroOp.CALL for node in nodes)
        return (fills and not has_calls) or self._without_team._gain(step.body) <= 0

    def is_worth_reading_back(self, block: Block) -> bool:
        """Whether Python should learn a size from data, so that these steps, which need it, can have grids."""
        return self._without_team._gain(block[1:]) > self._waiting(block[0])

    def _gain(self, block: Block) -> float:
        """The time that is saved if Python drives this block."""
        gain = 0.0
        for step in reversed(block):
            gain += self._gain_of(step)
            if isinstance(step, Let) and step.value.data:  # Unless it is read back, what follows is one serial stage.
                gain = max(gain - self._waiting(step), -self._prices.launch)
        return gain

    def _waiting(self, step: Step) -> float:
        """What it costs Python to have the values of a `Let` or a condition."""
        return self._prices.launch / 2 if self._host.knows(*steps.graphs(step)) else self._prices.read_back

    def _gain_of(self, step: Step) -> float:
        prices = self._prices
        if self._is_grid(step):
            return _total(step, prices) * self._saved(step) - prices.launch
        if steps.blocks(step):
            return max(self._gain_inside(step), -prices.launch)
        if not isinstance(step, Assign) and self._host.knows(*steps.graphs(step)):
            return 0
        return _time(step, prices) * self._saved(step) - _stages(step) * prices.launch

    def _saved(self, step: Step) -> float:
        """The share of its time on one core that launches of its own would save."""
        nodes = _nodes(step)
        calls = [each for each in nodes if each.op is MicroOp.CALL]
        is_ordered = any(x.op in (MicroOp.SCATTER, MicroOp.PACK) for x in nodes) or any(x.arg.by_lines for x in calls)
        if self._members == 1 or is_ordered or _bytes(step, nodes) > _TEAM_BYTES:
            return self._share
        return 1 / self._members - 1 / self._units / (1 if all(map(_is_matrix_vector, calls)) else _BY_DEFINITION)

    def _gain_inside(self, step: Step) -> float:
        best = max(map(self._gain, steps.blocks(step)))
        if isinstance(step, Repeat):
            return best * (TYPICAL_COUNT if step.count is None else max(example(step.count), 1))
        return best - self._waiting(step) * isinstance(step, Branch)
