"""The kernels that do a job: one for its exact shapes, and one that it shares with jobs that differ only in rows."""

from __future__ import annotations

import hashlib
import inspect
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckw.errors import LimitError
from ckw.fusion import graph
from ckw.fusion.jit import program
from ckw.fusion.jit.batches import RowWise, row_wise
from ckw.fusion.jit.program import Job, Pipeline
from ckw.fusion.lowering.partition import own_cost
from ckw.runtime.api import Context, KernelFunction
from ckw.runtime.caches import Cache
from ckw.runtime.guards.watch import Watch
from ckw.runtime.jit.definition import Definition
from ckw.runtime.jit.specialise import BUILD_SECONDS, FOLDED_SHAPES
from ckw.writer.api import KernelWriter


@dataclass(frozen=True)
class Writing:
    """`programs` has what `function` wrote when it was last traced."""

    function: KernelFunction
    programs: list[Pipeline]


def exact(job: Job, workspace: float = math.inf) -> Writing:
    return _writing(job, lambda w, tensors: (job, tensors), True, workspace)


def batched(rows: RowWise, size: int, most: int | None = None) -> Writing:
    """It takes any number of rows, or if there is a `most`, up to so many along each of their axes."""
    slots, rank = rows.slots, len(rows.lead)

    def prepare(w: KernelWriter, tensors: list[Any]) -> tuple[Job, list[Any]]:
        chosen = w.choice("batch", size)
        for count in tensors[slots[0]].shape[:rank] if most else ():
            w.require(count <= most, f"a dynamic axis has at most {most} elements")
        views = dict(zip(slots, w.batches(chosen, *(tensors[slot] for slot in slots), axes=rank), strict=True))
        return rows.batch(chosen), [views.get(slot, each) for slot, each in enumerate(tensors)]

    return _writing(rows.batch(size), prepare, frozenset((slot, axis) for slot in slots for axis in range(rank)))


def _writing(
    job: Job, prepare: Callable[..., tuple[Job, list[Any]]], fold: Any, workspace: float = math.inf
) -> Writing:
    programs: list[Pipeline] = []

    def write(w: KernelWriter, *arguments: Any) -> None:
        work, tensors = prepare(w, list(arguments[: job.tensors]))
        programs[:] = [program.plan(work, w.target, w.choice, workspace, w.given)]
        program.write(w, programs[0], tensors, arguments[job.tensors :])

    write.__name__ = job.name
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in ("w", *job.parameters)]
    write.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    definition = Definition(write, identity=hashlib.sha256(job.digest.encode()).hexdigest(), contract=job.contract)
    return Writing(KernelFunction(definition, fold, {}), programs)


@dataclass
class _Family:
    """Jobs that differ only in their rows. `watch` is over the functions that write parts of their kernels."""

    watch: Watch
    exact: set[tuple[int, ...]] = field(default_factory=set)
    batched: dict[int, Writing] = field(default_factory=dict)


class Families:
    """One function's jobs. As with `@ckw.kernel`, the first few shapes of each family get kernels of their own."""

    def __init__(self) -> None:
        self._families: Cache[object, _Family] = Cache(256)

    def shared(self, job: Job, watch: Watch) -> Writing | None:
        if (rows := row_wise(job)) is None:
            return None
        key = rows.batch(2).key
        if (family := self._families.get(key)) is None or family.watch.changed():
            family = self._families.put(key, _Family(watch))
        if len(family.exact) < FOLDED_SHAPES:
            family.exact.add(rows.lead)
        if rows.lead in family.exact:
            return None
        size = rows.batch_size(rows.rows)
        return family.batched.get(size) or family.batched.setdefault(size, batched(rows, size))


class Launcher:
    """Runs the shared kernel, if there is one, until the calls have cost as much as building the exact one would."""

    def __init__(self, job: Job, pinned: dict[str, Any], shared: Writing | None) -> None:
        self._job, self._pinned = job, pinned
        self._credit = BUILD_SECONDS
        self._least = 0.0  # What a call is taken to cost at least, as it may not wait for the device.
        self.current = shared or self._exact()
        self.run: Callable[[Context, Sequence[Any]], None] = self._first if shared else self.current.function.run

    def _exact(self) -> Writing:
        made = exact(self._job)
        return Writing(made.function.pin(**self._pinned), made.programs)

    def _fold(self, current: Context, arguments: Sequence[Any]) -> None:
        self.current = self._exact()
        self.run = self.current.function.run
        self.run(current, arguments)

    def _first(self, current: Context, arguments: Sequence[Any]) -> None:
        if current.tuning != "off" or self._exact().function.is_tuned(*arguments):
            return self._fold(current, arguments)
        additions = sum(own_cost(node) * node.size for node in graph.postorder(self._job.roots))
        self._least = additions * 1e-9 / current.target.compute_units / 16
        self.run = self._shared
        return self.run(current, arguments)

    def _shared(self, current: Context, arguments: Sequence[Any]) -> None:
        if self._credit < self._least:
            return self._fold(current, arguments)
        builds, start = current.stats.builds, time.perf_counter()
        try:
            self.current.function.run(current, arguments)
        except LimitError:  # Nothing has run.
            return self._fold(current, arguments)
        self._credit -= max(self._least, (time.perf_counter() - start) * (current.stats.builds == builds))
        return None
