"""What runs in a worker process: it builds, verifies and times jobs, and may die at any point."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.errors import BuildError, LimitError
from ckw.runtime.device import driver
from ckw.runtime.device.context import Context
from ckw.runtime.device.process import context_on
from ckw.runtime.launch.recipe import Command, enqueue, first_of_each_function
from ckw.runtime.tuning.problem import Copy, Problem, TrialJob, Use
from ckw.runtime.tuning.trial import Result
from ckw.runtime.tuning.verification import Expected, bits
from ckw.runtime.values.arguments import View
from ckw.runtime.values.images import as_image
from ckw.runtime.values.staging import Resident

# A sample runs for about this long, so that the clock's grain and the cost of waking threads vanish in it.
_SAMPLE_SECONDS = 1e-3
_MAX_LAUNCHES = 64


@dataclass(frozen=True)
class Outcome:
    """`outputs` is there if the worker was not told what to expect. `samples` has the seconds of each round."""

    result: Result
    outputs: dict[int, NDArray[Any]] | None = None
    samples: tuple[float, ...] = ()


@dataclass
class Loaded:
    """A job that is built and has its memory. A run spoils the arguments in `restore` for the next."""

    commands: list[Command]
    slots: list[Any]
    restore: list[Use]
    write_backs: list[Callable[[], None]]  # From images.


def open_bench(problem: Problem, index: int) -> Bench:
    return Bench(problem, context_on(problem.device, index))


class Bench:
    def __init__(self, problem: Problem, context: Context) -> None:
        self._context, self._problem = context, problem
        self._memory: dict[tuple[int, View], tuple[Copy, Any]] = {}
        self._written: set[int] = set()  # By any job so far.
        self._scratch: list[Any] = []
        self._ready: dict[int, Loaded] = {}
        self._expected: Expected | None = None

    def expect(self, expected: Expected) -> None:
        self._expected = expected

    def release(self) -> None:
        self._ready.clear()

    def _place(self, use: Use, fresh: bool = False) -> tuple[Copy, Any]:
        """The argument's first contents, and the buffer that candidates work on."""
        if (use.position, use.view) not in self._memory:
            copy, fresh = self._problem.copies[use.position], True
            copy = copy if copy.view == use.view else Copy.of(copy.array, use.view, copy.flat.dtype)
            self._memory[use.position, use.view] = copy, self._context.pool.allocate(copy.flat.nbytes)
        copy, buffer = self._memory[use.position, use.view]
        if fresh:
            driver.cl.enqueue_copy(self._context.queue, buffer, copy.flat)
        return copy, buffer

    def _scratch_for(self, job: TrialJob) -> list[Any]:
        """Filled with NaN, or a stage that skips work would find an earlier candidate's results there."""
        pool, sizes, kept = self._context.pool, job.recipe.scratch_bytes, job.recipe.kept
        for at, size in enumerate(sizes[kept:]):
            if at == len(self._scratch) or self._scratch[at].size < size:
                self._scratch[at : at + 1] = [pool.allocate(size)]
        buffers = [*map(pool.allocate, sizes[:kept]), *self._scratch][: len(sizes)]
        for buffer, size in zip(buffers, sizes, strict=True):
            driver.cl.enqueue_copy(self._context.queue, buffer, np.full(size, 0xFF, np.uint8))
        return buffers

    def prepare(self, ticket: int, job: TrialJob) -> Outcome:
        """Builds a job, runs it once on fresh copies, which is also its warm-up, and examines what it wrote."""
        try:
            return self._prepare(ticket, job)
        except BuildError as error:
            lines = [line.strip() for line in str(error).splitlines()]
            return Outcome(Result("build", reason=next((line for line in lines if "error" in line), lines[-1])))
        except LimitError as error:
            return Outcome(Result("invalid", reason=str(error)))

    def load(self, job: TrialJob) -> Loaded:
        """Builds a job, and gives it fresh copies of the arguments."""
        context, commands = self._context, job.recipe.build(self._context)
        memory, write_backs = [], []
        for use in job.uses:
            copy, buffer = self._place(use, fresh=use.written or use.position in self._written)
            if use.pixels:
                buffer, write_back = as_image(context, "", use.pixels, copy.flat.dtype, use.view, Resident(buffer))
                write_backs += [write_back] if use.written else []
            memory.append(buffer)
        self._written |= {use.position for use in job.uses if use.written}
        slots = [*memory, *job.numbers, *job.recipe.fixed_on(context), *self._scratch_for(job)]
        restore = [use for use in job.uses if use.written and use.read and not use.pixels]
        return Loaded(commands, slots, restore, write_backs)

    def _prepare(self, ticket: int, job: TrialJob) -> Outcome:
        loaded = self.load(job)
        enqueue(self._context, loaded.commands, loaded.slots)
        for write_back in loaded.write_backs:
            write_back()
        outputs, reason = self._examine(job)
        if not reason and self._expected is not None:
            reason = self._expected.judge(outputs, self._problem.arrays, self._problem.names)
        if reason:
            self._written |= set(() if job.trusted else self._problem.copies)
            return Outcome(Result("wrong", reason=reason))
        ready = self._ready[ticket] = replace(loaded, commands=[x for x in loaded.commands if not x.step.cached])
        staged = ready.commands if len(ready.commands) > 1 else []
        first = first_of_each_function(each.step for each in staged)
        times = {
            step.stage: self._time(replace(ready, commands=[each for each in staged if each.step.name == name]), 1)
            for name, step in first.items()
        }
        shares = tuple((stage, round(seconds / sum(times.values()), 2)) for stage, seconds in times.items())
        return Outcome(Result("ok", shares=shares), outputs if self._expected is None else None)

    def _examine(self, job: TrialJob) -> tuple[dict[int, NDArray[Any]], str]:
        """The written arguments, and a complaint if anything else has changed."""
        outputs, written = {}, {use.position for use in job.uses if use.written}
        for use in job.uses:
            if use.written or not (job.trusted or use.position in written):
                (before, buffer), name = self._place(use), self._problem.names[use.position]
                after = Copy(np.empty_like(before.flat), use.view)
                driver.cl.enqueue_copy(self._context.queue, after.flat, buffer)
                start = 0
                if use.written and use.view.span == use.view.size:
                    outputs[use.position], start = after.array, use.view.span
                elif use.written:
                    outputs[use.position] = after.array.copy()
                    after.array[...] = before.array
                if not np.array_equal(bits(after.flat[start:]), bits(before.flat[start:])):
                    return {}, f"it wrote outside '{name}'" if use.written else f"it changed the input '{name}'"
        return outputs, ""

    def restore(self, ready: Loaded) -> None:
        for use in ready.restore:
            self._place(use, fresh=True)

    def _time(self, ready: Loaded, launches: int) -> float:
        """By the wall clock: some drivers' event timers read zero, or many times too little."""
        context, total = self._context, 0.0
        for together in [1] * launches if ready.restore else [launches]:
            self.restore(ready)
            context.finish()
            start = time.perf_counter()
            enqueue(context, ready.commands * together, ready.slots)
            context.finish()
            total += time.perf_counter() - start
        return total / launches

    def sample(self, ticket: int) -> float:
        return self.seconds(self._ready[ticket])

    def seconds(self, ready: Loaded) -> float:
        """What one run takes."""
        seconds = self._time(ready, 1)
        if seconds > 4 * _SAMPLE_SECONDS:
            return seconds
        # That run was too short to trust: another worker's turn had left the processor's caches cold.
        return self._time(ready, min(_MAX_LAUNCHES, int(_SAMPLE_SECONDS / seconds) + 1))
