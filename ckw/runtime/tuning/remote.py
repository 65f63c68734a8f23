"""Runs jobs through a `concurrent.futures.Executor`, whose workers may be on other machines."""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckw.errors import DeviceError
from ckw.runtime.device.process import OtherDeviceError
from ckw.runtime.tuning.problem import Problem, TrialJob
from ckw.runtime.tuning.runner import Heat, LocalRunner
from ckw.runtime.tuning.worker import Outcome

# Each task starts a process and carries the arguments, so it takes several jobs to be worth it.
_JOBS_PER_TASK = 3
_TASKS = 8
_MAX_LOSSES, _MAX_REFUSALS = 3, 15


@dataclass(frozen=True)
class _Answer:
    outcomes: list[Outcome | None]
    timeout: float | None


def run_task(problem: Problem, jobs: Sequence[TrialJob], heat: Heat) -> _Answer | str:
    """Runs on the executor's worker, but in a process of its own, which a candidate may crash. A string refuses."""
    with contextlib.closing(LocalRunner(problem, workers=1)) as runner:
        try:
            return _Answer(runner.run(jobs, heat), runner.timeout)
        except OtherDeviceError as error:
            return str(error)


class RemoteRunner:
    def __init__(self, problem: Problem, executor: concurrent.futures.Executor) -> None:
        self._problem, self._executor = problem, executor
        self._pending: dict[concurrent.futures.Future[_Answer | str], int] = {}
        self.width = _JOBS_PER_TASK  # One task, until the default has shown how long a job may take.
        self._timeout: float | None = None
        self.refused: set[str] = set()  # The devices of the workers that were refused.

    def close(self) -> None:
        for future in self._pending:
            future.cancel()
        self._pending.clear()

    def run(self, jobs: Sequence[TrialJob], heat: Heat) -> list[Outcome | None]:
        size, deadline = len(jobs) if heat.final else _JOBS_PER_TASK, time.monotonic() + heat.seconds
        parts = {start: jobs[start : start + size] for start in range(0, len(jobs), size)}
        answers: dict[int, list[Outcome | None]] = {}
        losses, refusals = dict.fromkeys(parts, 0), dict.fromkeys(parts, 0)

        def submit(start: int) -> None:
            own = replace(heat, timeout=heat.timeout or self._timeout, seconds=deadline - time.monotonic())
            try:
                self._pending[self._executor.submit(run_task, self._problem, parts[start], own)] = start
            except RuntimeError as error:
                raise DeviceError(f"the executor takes no more tasks ({error}); the trials so far are stored") from None

        for start in parts:
            submit(start)
        while len(answers) < len(parts):
            left = math.inf if heat.first_is_needed and 0 not in answers else deadline + 1 - time.monotonic()
            if left <= 0:
                break
            for future in concurrent.futures.wait(self._pending, min(left, 1), "FIRST_COMPLETED").done:
                if (start := self._pending.pop(future)) in answers:
                    continue
                try:
                    answer = future.result()
                except (Exception, concurrent.futures.CancelledError) as error:
                    losses[start] += 1
                    if losses[start] == _MAX_LOSSES:
                        raise DeviceError(f"a task failed {_MAX_LOSSES} times on the executor: {error!r}") from error
                    submit(start)
                    continue
                if isinstance(answer, _Answer):
                    answers[start], self._timeout = answer.outcomes, self._timeout or answer.timeout
                    continue
                self.refused.add(answer)
                refusals[start] += 1
                if start not in self._pending.values():
                    if refusals[start] >= _MAX_REFUSALS:
                        wanted = ", ".join(map(str, self._problem.device.values()))
                        raise DeviceError(f"no worker has the device {wanted}; they have {sorted(self.refused)}")
                    # A worker that refuses is soon idle, and draws the next task. It cannot draw them all at once.
                    for _ in range(refusals[start] + 1):
                        submit(start)
        self.close()
        self.width = _JOBS_PER_TASK * _TASKS
        return [outcome for start, part in parts.items() for outcome in answers.get(start, [None] * len(part))]
