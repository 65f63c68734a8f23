"""What the stages of all paths have in common: where work-items start, and the passes over a row."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.emit.frames import Body, LoopFrame
from ckw.fusion.graph import ACCUMULATE, COMBINE
from ckw.fusion.graph.indices import LoopVar
from ckw.fusion.lowering.nests import typical
from ckw.fusion.lowering.schedule import Schedule
from ckw.ir.sizes import Size
from ckw.ir.types import kind_of
from ckw.writer import api as tiles
from ckw.writer.api import KernelWriter, Tensor, cdiv, round_up
from ckw.writer.operands import as_tile

# The most steps of a sum in one run, where nothing bounds their number.
_RUN = 512

Counts = dict[LoopVar, int]
# The frames that together cover a row's sweep, each with the lanes that count, or None for all.
Sweep = Callable[[], Iterator[tuple[LoopFrame, Any]]]


def stage(w: KernelWriter, name: str, status: Tensor | None) -> contextlib.AbstractContextManager[None]:
    """One that does nothing if the `status` says that a `Check` has failed."""
    return w.stage(name) if status is None else _unless_failed(w, name, status)


@contextlib.contextmanager
def _unless_failed(w: KernelWriter, name: str, status: Tensor) -> Iterator[None]:
    with w.stage(name):
        with w.if_(status.load(0) != 0):
            w.return_()
        yield


def starts(declare: Callable[..., Any], counts: dict[LoopVar, int]) -> dict[LoopVar, Any]:
    """Where each work-item or group starts, if it takes `counts[var]` steps of each loop."""
    ids = declare(*[cdiv(var.size, count) for var, count in counts.items()] or [1])
    return {var: each * counts[var] for var, each in zip(counts, ids if len(counts) > 1 else [ids], strict=False)}


def _stretches(w: KernelWriter, size: Size, count: int, least: int) -> Iterator[tuple[Any, int]]:
    """Loops that cover a range, each with the start and the length of its tile. Only the last may pass the end."""
    left = size % count if least else 0
    if size != left:
        with w.loop(0, size - left, count) as i:
            yield i, count
    if isinstance(left, int):
        yield from [(as_tile(size - left), left)] * (left > 0)
    elif least < count:
        with w.loop(size - left, size, least) as i:
            yield i, least
    else:
        with w.if_(as_tile(left) > 0):
            yield as_tile(size - left), least


def tiling(body: Body, counts: Counts, least: Counts | None = None) -> Iterator[tuple[dict[LoopVar, Any], Counts]]:
    """Where each tile starts and how many steps of each loop it spans: once for a grid, or else in loops.

    Those end in smaller tiles, of the `least` steps or of 1, so that the whole ones need no checks. With a
    `least` of 0 the last tile passes the end instead, as in a grid.
    """
    if not body.in_order:
        yield starts(body.w.grid, counts), counts
    elif not counts:
        yield {}, {}
    else:
        (var, count), *rest = counts.items()
        for start, length in _stretches(body.w, var.size, count, (least or {}).get(var, 1)):
            for at, lengths in tiling(body, dict(rest), least):
                yield {var: start, **at}, {var: length, **lengths}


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
    rest: Sweep | None = None,
) -> None:
    """Reduces a row level by level, and then stores. `finish` turns accumulators of this shape into results.

    What the sweep leaves out is the `rest`, whose frames have the shape of the results.
    """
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
        if rest:
            totals = [w.var(row.known[each]) for each in level]
            for frame, _ in rest():
                for each, total in zip(level, totals, strict=True):
                    total.set(steps[each.arg[0]](total, frame.value(each.args[0])))
            row.known |= {each: total[...] for each, total in zip(level, totals, strict=True)}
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
