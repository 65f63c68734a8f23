"""What the stages of all paths have in common: where work-items start, and the passes over a row."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.emit.frames import LoopFrame
from ckw.fusion.graph import ACCUMULATE, COMBINE
from ckw.fusion.graph.indices import LoopVar
from ckw.fusion.lowering.nests import typical
from ckw.fusion.lowering.schedule import Schedule
from ckw.ir.types import kind_of
from ckw.writer import api as tiles
from ckw.writer.api import KernelWriter, cdiv, round_up

# The most steps of a sum in one run, where nothing bounds their number.
_RUN = 512

# The frames that together cover a row's sweep, each with the lanes that count, or None for all.
Sweep = Callable[[], Iterator[tuple[LoopFrame, Any]]]


def starts(declare: Callable[..., Any], counts: dict[LoopVar, int]) -> dict[LoopVar, Any]:
    """Where each work-item or group starts, if it takes `counts[var]` steps of each loop."""
    ids = declare(*[cdiv(var.size, count) for var, count in counts.items()] or [1])
    return {var: each * counts[var] for var, each in zip(counts, ids if len(counts) > 1 else [ids], strict=False)}


@contextlib.contextmanager
def nested_loops(w: KernelWriter, over: Iterable[LoopVar]) -> Iterator[dict[LoopVar, Any]]:
    with contextlib.ExitStack() as stack:
        yield {var: stack.enter_context(w.loop(var.size)) for var in over}


def choose_width(w: KernelWriter, plan: Schedule, default: int, *others: int) -> int:
    """The tunable number of elements in a tile's row, which need not be much more than there are."""
    assert plan.vector is not None
    most = round_up(typical(plan.vector.size), min(others))
    return w.choice(f"{plan.name}_width", *(min(each, most) for each in (default, *others)))


class _Carries:
    """Keeps float sums of any length accurate: each is moved into a higher one after so many steps, as digits are."""

    def __init__(self, w: KernelWriter, totals: list[tiles.Var]) -> None:
        self._w, self._steps = w, w.var(np.uint32(0))
        self._digits = [[total, *(w.var(tiles.zeros_like(total)) for _ in range(2))] for total in totals]

    def _carry(self, digit: int) -> None:
        for each in self._digits:
            each[digit + 1].set(each[digit + 1] + each[digit])
            each[digit].set(tiles.zeros_like(each[digit]))

    def step(self) -> None:
        self._steps += 1
        with self._w.if_(self._steps % _RUN == 0):
            self._carry(0)
            with self._w.if_(self._steps % _RUN**2 == 0):
                self._carry(1)

    def finish(self) -> None:
        for low, middle, high in self._digits:
            low.set(low + middle + high)


def run_rows(
    plan: Schedule,
    row: LoopFrame,
    sweep: Sweep,
    finish: Callable[[str, Any], Any],
    shape: tuple[int, ...],
    writer: Any = None,
) -> None:
    """Reduces a row level by level, and then stores. `finish` turns accumulators of this shape into results."""
    w, nest = row.body.w, row.body.nest
    # The next pass over a row waits for its sum, and a fused step takes longer to finish than a plain one.
    steps = COMBINE if nest.revisits else ACCUMULATE
    for level in nest.levels:
        row.hoist([each.args[0] for each in level], nest.sweep)
        neutral = [graph.identity(each.arg[0], each.dtype).arg for each in level]
        totals = [w.var(tiles.full(shape, start)) for start in neutral]
        sums = [
            x for each, x in zip(level, totals, strict=True) if each.arg[0] == "sum" and kind_of(each.dtype) in "fc"
        ]
        carries = _Carries(w, sums) if plan.unbounded and sums else None
        for frame, valid in sweep():
            part: Any = (..., slice(frame.width)) if shape else ...
            for each, total, start in zip(level, totals, neutral, strict=True):
                value = frame.value(each.args[0])
                value = value if valid is None else tiles.where(valid, value, start)
                total[part] = steps[each.arg[0]](total[part], value)
            if carries:
                carries.step()
        if carries:
            carries.finish()
        for each, total in zip(level, totals, strict=True):
            row.known[each] = finish(each.arg[0], total).astype(each.dtype)
    row.hoist([each.value for each in nest.stores], nest.sweep)
    if swept := [each for each in nest.stores if nest.swept(each)]:
        for frame, valid in sweep():
            frame.store(swept, valid if isinstance(valid, np.ndarray) else None)
    if writer is not None and not {*nest.reads}.isdisjoint(nest.writes):
        w.barrier()
    row.store([each for each in nest.stores if each not in swept], writer)


def choose_height(w: KernelWriter, plan: Schedule, default: int) -> int:
    if plan.down is None:
        return 1
    most = typical(plan.down.size)
    return w.choice(f"{plan.name}_height", *(min(each, most) for each in (default, 2, 4, 8, 16, 32)))


def across_rows(plan: Schedule, row: LoopFrame) -> None:
    """Each lane is a row of its own, so nothing is reduced across lanes."""

    def sweep() -> Iterator[tuple[LoopFrame, Any]]:
        with nested_loops(row.body.w, row.body.nest.sweep) as steps:
            yield row.inner(steps), None

    run_rows(plan, row, sweep, lambda kind, total: total[...], row.shape)
