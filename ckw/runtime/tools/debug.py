"""Runs a call with probes in its kernel, and reads back what they saw."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.cl.compile import generate, optimise
from ckw.cl.kernel import Handwritten, Kernel
from ckw.errors import ArgumentError, LimitError
from ckw.ir.statements import Buffer
from ckw.runtime.device import driver
from ckw.runtime.launch.recipe import enqueue
from ckw.runtime.tools import tally
from ckw.runtime.tools.findings import BadAccess, Debug, Unwritten, Value, WorkItem
from ckw.runtime.tools.instruments import LAST_ITEM, WRITTEN_BY_CHOSEN, Fault, Instruments, Log, Part, Trap, instrument
from ckw.runtime.tools.probing import Probed, probe
from ckw.runtime.tools.rehearsal import Rehearsal
from ckw.runtime.values.staging import laid_out
from ckw.writer.large.expand import expand_all

Item = int | Sequence[Any] | Mapping[str, Any]
Shape = tuple[int, ...]


def debug(rehearsal: Rehearsal, write: Callable[[], object], item: Item) -> Debug:
    """`write` traces the rehearsal's kernel again."""
    kernel = rehearsal.kernel
    if isinstance(kernel, Handwritten):
        raise ArgumentError(
            f"'{kernel.name}' is OpenCL C, which has no Python lines to show; "
            "use ckw.testing.check for its results, and `ckw check` for its accesses"
        )
    probed = probe(write)
    grids = _grids(probed, rehearsal)
    chosen = _choose(item, grids)
    program, instruments = instrument(probed.program, rehearsal, [chosen.get(name) for name in grids])
    program = optimise(expand_all(program, kernel.target), kernel.target)
    run = _Run(rehearsal, generate(program, kernel.target, kernel.choices), instruments)
    run.start()
    if any(run.read(trap.first).any() for trap in instruments.traps.values()):
        run.start(kept={trap.first.arena for trap in instruments.traps.values()})
    found = _merged([each for trap in instruments.traps.values() for each in _bad_access(run, trap, grids)])
    marks = {
        buffer.name: laid_out(run.read(part), rehearsal.view(buffer.argument))
        for buffer, part in instruments.shadows.items()
        if buffer.argument is not None
    }
    order = {name: at for at, name in enumerate(grids)}
    visits = sorted(
        ((order[x.stage], *each) for x in instruments.logs for each in _values(run, x)), key=lambda x: x[:2]
    )
    return Debug(
        kernel.name,
        {name: WorkItem(_unravel(number, grids[name]), grids[name]) for name, number in chosen.items()},
        (*(Value(line, None, (name,), value) for line, name, value in probed.constants), *(x[2] for x in visits)),
        tuple(probed.visited),
        frozenset(log.sight.line for log in instruments.logs if log.sight.line),
        tuple(each for fault, each in found if fault == "outside"),
        tuple(each for fault, each in found if fault == "undefined"),
        tuple(each for fault, each in found if fault == "race"),
        tuple(Unwritten(name, each == 0) for name, each in marks.items() if not each.all()),
        {name: np.argwhere(own) for name, each in marks.items() if (own := each == WRITTEN_BY_CHOSEN).any()},
        instruments.unchecked,
    )


def _grids(probed: Probed, rehearsal: Rehearsal) -> dict[str, Shape]:
    """By stage. One that `w.batches` repeats has an axis more than its author gave it."""
    grids = {}
    for stage, ids in zip(probed.program.stages, probed.ids, strict=True):
        own, real = (
            tuple(max(int(size), 0) for size in rehearsal.numbers(counts))
            for counts in (ids, [stage.bindings.value(axis.count) for axis in stage.axes])
        )
        if (total := math.prod(real)) >= LAST_ITEM:
            raise LimitError(f"debug takes fewer than {LAST_ITEM} work-items, and this call has {total}")
        grids[stage.name] = own if math.prod(own) == total else (total // math.prod(own), *own)
    return grids


def _unravel(number: int, shape: Shape) -> Shape:
    return tuple(map(int, np.unravel_index(number, shape)))


def _number(item: Any, shape: Shape) -> int | None:
    """None if the grid has no such work-item. Groups' and items' coordinates may come as two tuples."""
    parts = item if isinstance(item, tuple | list) else (item,)
    at = [each for part in parts for each in (part if isinstance(part, tuple | list) else (part,))]
    if not all(isinstance(each, int | np.integer) for each in at):
        raise ArgumentError(
            f"item={item!r} names no work-item; give an int, a tuple of ints, or a dict of those by stage"
        )
    shape = shape if parts is item else (math.prod(shape),)
    if len(at) != len(shape) or not all(-size <= each < size for each, size in zip(at, shape, strict=True)):
        return None
    return int(np.ravel_multi_index(tuple(at), shape, mode="wrap")) if shape else 0


def _choose(item: Item, grids: Mapping[str, Shape]) -> dict[str, int]:
    """The number of the work-item in each stage that has it."""
    wishes = item if isinstance(item, Mapping) else dict.fromkeys(grids, item)
    numbers = {name: _number(wish, grids[name]) if name in grids else None for name, wish in wishes.items()}
    chosen = {name: number for name in grids if (number := numbers.get(name)) is not None}
    if any(map(math.prod, grids.values())) and len(chosen) < (len(item) if isinstance(item, Mapping) else 1):
        shown = ", ".join(f"{shape} in stage '{name}'" if name else str(shape) for name, shape in grids.items())
        raise ArgumentError(f"there is no work-item {item!r}; the work-items have shape {shown}")
    return chosen


class _Run:
    def __init__(self, rehearsal: Rehearsal, kernel: Kernel, instruments: Instruments) -> None:
        self.rehearsal, self._kernel = rehearsal, kernel
        self._arenas = {arena: np.zeros(size, arena.type.dtype) for arena, size in instruments.sizes.items()}

    def start(self, kept: Collection[Buffer] = ()) -> None:
        """Runs the kernel on fresh copies, with zeros in all arenas but those that are `kept` from the last run."""
        context, (loaded, scratch) = self.rehearsal.context, self.rehearsal.load(self._kernel)
        used = [(each, array, scratch[each.name]) for each, array in self._arenas.items() if each.name in scratch]
        for arena, array, memory in used:
            if arena not in kept:
                array[:] = 0
            driver.cl.enqueue_copy(context.queue, memory, array)
        enqueue(context, loaded.commands, loaded.slots)
        for _, array, memory in used:
            driver.cl.enqueue_copy(context.queue, array, memory)
        context.finish()

    def read(self, part: Part) -> NDArray[Any]:
        return self._arenas[part.arena][part.start : part.start + part.size]


def _values(run: _Run, log: Log) -> Iterator[tuple[int, Value]]:
    """Each with when it was seen."""
    sight, (visits, *steps) = log.sight, run.read(log.steps).tolist()
    tiles = [
        run.read(part).view(dtype).reshape(sight.kept, *shape).copy()
        for part, (dtype, shape) in zip(log.tiles, sight.forms, strict=True)
    ]
    masks = run.read(log.on).astype(bool).reshape(sight.kept, *log.among)
    for slot in range(min(visits, sight.kept)):
        value, *at = (each[slot] for each in tiles)
        on = masks[slot]
        if sight.access is not None:
            where = at.pop(0).astype(bool)
            with contextlib.suppress(ValueError):  # Lanes of one shape may load a tile of another.
                on = on & where
        on = None if on.all() else on
        skipped = visits - sight.kept if slot == sight.kept - 1 else 0
        yield steps[slot], Value(sight.line, log.stage, tuple(sight.names), value, sight.access, tuple(at), on, skipped)


def _bad_access(run: _Run, trap: Trap, grids: Mapping[str, Shape]) -> Iterator[tuple[Fault, BadAccess]]:
    if count := tally.total(run.read(trap.words), 0):
        faulty, *coordinates = run.read(trap.details).reshape(1 + len(trap.sizes), -1)
        # Where work-items race, the second run may not go as the first did.
        at = tuple(int(each[faulty.argmax()]) for each in coordinates) if faulty.any() else None
        item, site = _unravel(LAST_ITEM - int(run.read(trap.first)[0]), grids[trap.stage]), trap.site
        shape = tuple(run.rehearsal.numbers(trap.sizes))
        yield trap.fault, BadAccess(site.line, trap.stage, site.method, site.tensor, shape, count, item, at)


def _merged(found: Sequence[tuple[Fault, BadAccess]]) -> list[tuple[Fault, BadAccess]]:
    """A line's accesses of different widths have a trap each."""
    alike: dict[tuple[Fault, BadAccess], list[BadAccess]] = {}
    for fault, each in found:
        alike.setdefault((fault, replace(each, count=0, item=(), at=None)), []).append(each)
    return [
        (key[0], replace(min(group, key=lambda each: each.item), count=sum(each.count for each in group)))
        for key, group in alike.items()
    ]
