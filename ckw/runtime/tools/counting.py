"""Counts the operations and bytes of each stage, by running a copy of the kernel that counts its own steps.

A *stretch* is a run of statements that all execute equally often. What one costs is read off the IR, and how often it
runs is counted on the device, so loops whose length depends on the data are counted as they really ran.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ckw.cl.compile import generate
from ckw.cl.kernel import Entry, Handwritten
from ckw.ir import build
from ckw.ir import statements as ir
from ckw.ir.node import DEVICE, LOADED, Node, const, index, postorder, symbol
from ckw.ir.ops import Op
from ckw.ir.program import Stage
from ckw.ir.statements import Block, Buffer, Statement
from ckw.ir.types import BOOL, INDEX, U32
from ckw.runtime.device import driver
from ckw.runtime.launch.recipe import enqueue
from ckw.runtime.tools import tally
from ckw.runtime.tools.rehearsal import Rehearsal

MATRIX = "matrix"

_OPERATIONS = dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FLOORDIV, Op.MOD, Op.MIN, Op.MAX, Op.CALL), 1)
_OPERATIONS |= dict.fromkeys((Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR), 1) | {Op.MULADD: 2}
_CALLS = {"dot_pairs": 3, "dot_bfloat16": 4} | {f"dot_quads_{a}{b}": 8 for a in "su" for b in "su"}
# A work-item's share, for each of the intrinsic's lanes: 16 terms for each of its sums, or half of a column's 64.
_MATRIX_OPERATIONS = {"mma": 32, "wgmma": 64}


@dataclass
class Cost:
    """`operations` are by the dtype that they work in, or MATRIX. `traffic` is bytes by (buffer, is it written)."""

    operations: collections.Counter[str] = field(default_factory=collections.Counter)
    traffic: collections.Counter[tuple[Buffer, bool]] = field(default_factory=collections.Counter)


@dataclass
class _Scope:
    """An open block. `seen` has the values that are computed in it."""

    cost: Cost
    repeats: bool
    seen: set[Node]


class _Counter:
    """Rewrites one stage's body. The number of runs of stretch n goes to the words 2n and 2n + 1 of `totals`."""

    def __init__(self, stage: Stage, totals: Buffer) -> None:
        self.costs: list[Cost] = []
        self._totals, self._counts = totals, list[ir.Variable]()
        self._scopes: list[_Scope] = []
        self._depths: dict[Node, int] = {}  # Of the scope that each value that is in sight belongs to.
        body = self._block(stage.body, False)
        start = (ir.Assign(each, const(U32, 0), declares=True) for each in self._counts)
        self.body = (*start, *self._reporting(body), *self._report())

    def _stretch(self) -> tuple[Cost, Block]:
        self._counts.append(count := ir.Variable(U32, 1, "runs"))
        self.costs.append(Cost())
        so_far = symbol(U32, "runs", flags=LOADED)
        return self.costs[-1], (ir.Read(so_far, count), ir.Assign(count, build.add(so_far, const(U32, 1))))

    def _block(self, block: Block, repeats: bool, counter: Node | None = None) -> Block:
        if not block:
            return block
        cost, tick = self._stretch()
        self._scopes.append(scope := _Scope(cost, repeats, set()))
        self._place(counter, len(self._scopes) - 1)
        new: list[Statement] = [*tick]
        for statement in block:
            self._charge(statement)
            loops, defined = isinstance(statement, ir.Loop | ir.Forever), ir.defined(statement)
            new.append(ir.with_blocks(statement, [self._block(each, loops, defined) for each in ir.blocks(statement)]))
            self._place(None if loops else defined, len(self._scopes) - 1)
            if any(isinstance(each, ir.Jump) for inner in ir.blocks(statement) for each in ir.walk(inner)):
                scope.cost, tick = self._stretch()
                new += tick
        for node in self._scopes.pop().seen:
            del self._depths[node]
        return tuple(new)

    def _place(self, node: Node | None, depth: int) -> None:
        if node is not None:
            self._depths[node] = depth
            self._scopes[depth].seen.add(node)

    def _charge(self, statement: Statement) -> None:
        for node in postorder(ir.operands(statement), self._depths):
            depth, needed = len(self._scopes) - 1, max((self._depths[each] for each in node.args), default=0)
            while depth > needed and self._scopes[depth].repeats:  # A compiler lifts it out of the loop.
                depth -= 1
            self._place(node, depth if node.args and node.flags & DEVICE else 0)
            if node.op in _OPERATIONS and node.flags & DEVICE and node.type not in (INDEX, BOOL):
                each = _CALLS.get(node.arg.name, 1) if node.op is Op.CALL else _OPERATIONS[node.op]
                type = node.type.computed
                self._scopes[depth].cost.operations[type.name] += each * node.lanes
        cost = self._scopes[-1].cost
        if isinstance(statement, ir.Intrinsic) and statement.helper in _MATRIX_OPERATIONS:
            cost.operations[MATRIX] += _MATRIX_OPERATIONS[statement.helper] * statement.lanes
        if isinstance(statement, ir.Load | ir.Store | ir.Atomic):
            elements = statement.access.lanes
        else:  # Raw code may touch all that it points to.
            elements = statement.lanes if isinstance(statement, ir.Intrinsic) else 2**62
        for written, places in ((False, ir.reads(statement)), (True, ir.writes(statement))):
            for place in places:
                if isinstance(place, Buffer) and place.space in ("global", "image"):
                    cost.traffic[place, written] += elements * place.type.size

    def _reporting(self, block: Block) -> Block:
        """With a report before each return."""
        new: list[Statement] = []
        for statement in block:
            if isinstance(statement, ir.Jump) and statement.kind == "return":
                new += self._report()
            new.append(ir.with_blocks(statement, [*map(self._reporting, ir.blocks(statement))]))
        return tuple(new)

    def _report(self) -> list[Statement]:
        reads = [ir.Read(symbol(U32, "runs", flags=LOADED), count) for count in self._counts]
        return [*reads, *(tally.add(self._totals, 2 * at, each.symbol) for at, each in enumerate(reads))]


def count(rehearsal: Rehearsal) -> dict[str, tuple[collections.Counter[str] | None, int]]:
    """For each stage that runs, its operations and bytes. Of handwritten code, only the arguments' sizes are known."""
    kernel = rehearsal.kernel
    stages = {stage.name: (stage, entry) for stage, entry in zip(kernel.program.stages, kernel.entries, strict=True)}
    if isinstance(kernel, Handwritten):
        return {name: (None, _bytes(rehearsal, _whole(entry))) for name, (_, entry) in stages.items()}
    return {
        name: (cost.operations, _bytes(rehearsal, cost.traffic, stages[name][0]))
        for name, cost in _run_counting(rehearsal).items()
    }


def _whole(entry: Entry) -> dict[tuple[Buffer, bool], float]:
    return dict.fromkeys([*((x, False) for x in entry.reads), *((x, True) for x in entry.writes)], math.inf)


def _bytes(rehearsal: Rehearsal, traffic: Mapping[tuple[Buffer, bool], float], stage: Stage | None = None) -> int:
    """The caches are taken to hold whatever a stage touches twice."""
    moved = collections.defaultdict[tuple[Buffer, bool], float](float)
    for (buffer, written), size in traffic.items():
        moved[stage.bindings.buffer(buffer) if stage else buffer, written] += size
    total = 0
    for (buffer, _), size in moved.items():
        total += int(min(size, rehearsal.elements(buffer) * buffer.type.size))
    return total


def _run_counting(rehearsal: Rehearsal) -> dict[str, Cost]:
    kernel, queue = rehearsal.kernel, rehearsal.context.queue
    words = 2 * max(2 * len([*ir.walk(stage.body)]) + 1 for stage in kernel.program.stages)
    totals = Buffer("ckw_totals", U32, "global", size=index(words))
    shared = {stage.bindings.body: stage for stage in kernel.program.stages}
    by_body = {body: _Counter(stage, totals) for body, stage in shared.items()}
    counters = {stage.name: by_body[stage.bindings.body] for stage in kernel.program.stages}
    stages = tuple(replace(stage, body=counters[stage.name].body) for stage in kernel.program.stages)
    loaded, scratch = rehearsal.load(generate(replace(kernel.program, stages=stages), kernel.target, kernel.choices))
    found = {}
    for command in loaded.commands:
        runs, total = np.zeros(words, np.uint32), Cost()
        if costs := counters[command.step.stage].costs:
            driver.cl.enqueue_copy(queue, scratch[totals.name], runs)
            enqueue(rehearsal.context, [command], loaded.slots)
            driver.cl.enqueue_copy(queue, runs, scratch[totals.name])
        for at, cost in enumerate(costs):
            times = tally.total(runs, 2 * at)
            total.operations += collections.Counter({kind: times * each for kind, each in cost.operations.items()})
            total.traffic += collections.Counter({kind: times * each for kind, each in cost.traffic.items()})
        found[command.step.stage] = total
    return found
