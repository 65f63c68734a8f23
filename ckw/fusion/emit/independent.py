"""Writes independent loops: as a grid of workers where one is a stage of its own, and with lanes where those suit."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

from ckw.fusion.emit.control import ControlWriter, Ends
from ckw.fusion.emit.crews import Crew
from ckw.fusion.emit.lanes import Lanes
from ckw.fusion.graph.prices import own_cost
from ckw.fusion.graph.steps import Repeat
from ckw.fusion.lowering import ranges
from ckw.fusion.lowering.code import Code, Control, items
from ckw.fusion.lowering.independent import (
    allows_lanes,
    count_of,
    is_independent,
    is_sparse,
    nested,
    runs_along,
    suits_lanes,
)
from ckw.fusion.lowering.nests import Nest, typical
from ckw.fusion.lowering.schedule import lanes
from ckw.writer import api as tiles
from ckw.writer.api import Target, cdiv
from ckw.writer.operands import as_tile

# For each compute unit. A CPU's take turns with runs of iterations, which evens out triangles and slow pixels.
_CPU_WORKERS, _GPU_WORKERS = 4, 1024
_RUNS = 8
_MOST_OWN_BYTES = 2**28


def _levels(loop: Control) -> list[Control]:
    return [loop, *(_levels(inner) if (inner := nested(loop)) else ())]


def count_workers(code: Code, target: Target) -> int:
    """For a stage that is some `Let`s, and then an independent loop."""
    with ranges.scope():
        *_, loop = controls = [each for each in code if isinstance(each, Control)]
        for each in controls:
            ranges.passed(each.step)
        iterations = math.prod(typical(count_of(each)) for each in _levels(loop))
    own = sum(each.typical_bytes for each in loop.own or ())
    wanted = target.compute_units * (_GPU_WORKERS if target.path == "gpu" else _CPU_WORKERS)
    return max(min(wanted, iterations, _MOST_OWN_BYTES // max(own, 1)), 1)


class LoopWriter(ControlWriter):
    """`shared` has the loop that several workers share, if there is one, then this one's number, how many
    there are, and how many there may be.
    """

    def __init__(self, crew: Crew, shared: tuple[Control | None, Any, Any, int] = (None, 0, 1, 1)) -> None:
        super().__init__(crew)
        self._shared = shared
        self._given: dict[Control, tuple[Any, int]] = {}  # The counter and the width of each loop in the task at hand.

    def _width(self, loop: Control) -> int:
        """How many iterations run side by side, or 0 if each has vectors of its own."""
        target, nests = self.w.target, [each for each in items(loop.blocks[0]) if isinstance(each, Nest)]
        if not nests or not allows_lanes(loop, {*self.crew.memory.registers}):
            return 0
        if target.path == "gpu":
            return 1
        natural = min(lanes(each, target) for each in nests)
        # Several vectors hide the latency of a recurrence, as far as there are registers for them.
        weight = sum(own_cost(node) for each in nests for node in each.nodes)
        vectors = 4 if weight <= 24 and runs_along(loop) else 2 if weight <= 96 else 1
        while vectors > 1 and vectors * natural * 2 > typical(count_of(loop)):
            vectors //= 2
        usual = (vectors if runs_along(loop) else min(vectors, max(16 // natural, 1))) * natural * suits_lanes(loop)
        usual = 1 if is_sparse(loop) else usual
        name = f"{self.crew.name}_lanes{next(self.crew.numbers)}"
        return int(self.w.choice(name, usual, 0, 1, natural, 2 * natural, 4 * natural))

    def _control(self, item: Control, ends: Ends) -> None:
        if item in self._given:
            self._task(item, *self._given[item])
        elif item is self._shared[0]:
            self._spread(*self._shared)
        elif is_independent(item) and self.crew.leads is None and (width := self._width(item)):
            with self.w.loop(0, as_tile(count_of(item)), width) as start:
                self._side_by_side(item, start, width)
        else:
            super()._control(item, ends)

    def _side_by_side(self, loop: Control, start: Any, width: int) -> None:
        """Lanes past the end repeat the last iteration, in step with it, and so need no masks."""
        w, count, counters = self.w, count_of(loop), start + tiles.arange(width) if width > 1 else start
        if width == 1 or count % width == 0:
            return self._in_lanes(loop, counters, width)
        if not runs_along(loop):
            return self._in_lanes(loop, tiles.minimum(counters, count - 1), width)
        with w.if_(start + width <= count):
            self._in_lanes(loop, counters, width)
        with w.else_(), w.loop(start, as_tile(count), narrow := min(width, 4)) as rest:
            return self._in_lanes(loop, tiles.minimum(rest + tiles.arange(narrow), count - 1), narrow)

    def _in_lanes(self, loop: Control, counters: Any, width: int) -> None:
        (body,), written = loop.blocks, dict.fromkeys(x for item in items(loop.blocks[0]) for x in item.writes)
        crew = Lanes(self.crew, width, [each for each in written if each in (loop.own or ())])
        with self._iteration(loop, counters):
            ControlWriter(crew).block(body)

    @contextlib.contextmanager
    def _iteration(self, loop: Control, counter: Any) -> Iterator[None]:
        assert isinstance(loop.step, Repeat)
        with ranges.inside(loop.step):
            self.name(loop.step.counter, counter)
            yield

    def _spread(self, loop: Any, worker: Any, workers: Any, most: int) -> None:
        """Does this worker's share of the loop, and of those that are nested in it."""
        levels = _levels(loop)
        widths = [self._width(each) if each is levels[-1] or self.w.target.path != "gpu" else 0 for each in levels]
        depth = next((at + 1 for at, width in enumerate(widths) if width), len(levels))
        levels, width = levels[:depth], widths[depth - 1]
        counts = [tiles.maximum(as_tile(count_of(each)), 0) for each in levels]
        counts[-1] = cdiv(counts[-1], max(width, 1))
        with self._tasks(functools.reduce(operator.mul, counts), worker, workers, most) as task:
            counters: list[Any] = []
            for count in counts[:0:-1]:
                task, counter = divmod(task, tiles.maximum(count, 1))
                counters.insert(0, counter)
            for level, counter in zip(levels, (task, *counters), strict=True):
                self._given[level] = counter, width * (level is levels[-1])
            self._control(loop, frozenset())

    @contextlib.contextmanager
    def _tasks(self, total: Any, worker: Any, workers: Any, most: int) -> Iterator[Any]:
        w = self.w
        if w.target.path == "gpu":
            with w.loop(worker, total, workers) as task:
                yield task
        else:
            run = tiles.maximum(total // (most * _RUNS), 1)
            with (
                w.loop(worker * run, total, workers * run) as first,
                w.loop(first, tiles.minimum(first + run, total)) as task,
            ):
                yield task

    def _task(self, loop: Control, number: Any, width: int) -> None:
        self.crew.trust(counter := number * max(width, 1), 0, count_of(loop) - 1)
        if width:
            self._side_by_side(loop, counter, width)
        else:
            with self._iteration(loop, counter):
                self.block(loop.blocks[0])
