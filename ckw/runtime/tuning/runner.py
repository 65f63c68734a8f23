"""Runs jobs in worker processes on this machine: built side by side, then timed in turns while nothing else runs."""

from __future__ import annotations

import collections
import concurrent.futures
import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ckw.errors import DeviceError
from ckw.runtime.device import devices
from ckw.runtime.device.context import Context
from ckw.runtime.device.process import Process
from ckw.runtime.tuning.problem import Problem, TrialJob
from ckw.runtime.tuning.trial import Result
from ckw.runtime.tuning.turns import turn
from ckw.runtime.tuning.verification import Expected
from ckw.runtime.tuning.worker import Outcome, open_bench

# Until the default configuration has shown how long a build and a run take, a hang is anything beyond this.
_FIRST_TIMEOUT = 600.0
_MIN_TIMEOUT, _TIMEOUT_FACTOR = 15.0, 20
# What one sample may lose to another process's time slice, through no fault of the job's.
_STALL_SECONDS = 0.01
_MAX_WORKERS = 8
# A worker holds about four copies of the arguments.
_WORKERS_BYTES = 2**32


@dataclass(frozen=True)
class Heat:
    """How to run some jobs. In a `final` they share one worker's memory and get many rounds."""

    expected: Expected | None  # Without it, outcomes carry the outputs.
    bar: float = math.inf  # The best time so far. A job far behind it is dropped early.
    timeout: float | None = None  # Without it, the first job sets one by its own duration.
    seconds: float = math.inf  # What is left of the budget.
    final: bool = False
    first_is_needed: bool = False  # The first job is not cut short by the budget.
    timed: bool = True  # Or else each job runs just once.


class Runner(Protocol):
    width: int  # How many jobs to give it at once.

    def run(self, jobs: Sequence[TrialJob], heat: Heat) -> list[Outcome | None]:
        """None for a job that the budget cut short."""

    def close(self) -> None: ...


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Seat:
    """A worker, replaced when it dies."""

    def __init__(self, problem: Problem, index: int) -> None:
        self._arguments = problem, index
        self.process: Process | None = None
        self.killed: Result | None = None  # The verdict on the request that was in progress.
        self.ticket: int | None = None  # The job that it is working on.
        self.prepared: set[int] = set()
        self.used = False
        self._expected: Expected | None = None

    def start(self, expected: Expected | None) -> Process:
        if self.process is None:
            self.process = Process()
            self.process.ask(open_bench, *self._arguments)
        if expected is not self._expected:
            self.process.ask("expect", expected)
            self._expected = expected
        return self.process

    def close(self) -> None:
        if self.process is not None:
            self.process.close()
        self.process = self.killed = self._expected = self.ticket = None
        self.prepared, self.used = set(), False


class LocalRunner:
    def __init__(self, problem: Problem, index: int = 0, workers: int | None = None) -> None:
        count = workers or max(1, min(cores(), _MAX_WORKERS, _WORKERS_BYTES // (4 * problem.nbytes + 1)))
        self._device, self._seats = problem.device, [_Seat(problem, index) for _ in range(count)]
        self._threads = concurrent.futures.ThreadPoolExecutor(count, "ckw-tuner")
        self.width = max(2, count)
        self.timeout: float | None = None
        self._closed = self._racing = False

    def close(self) -> None:
        self._closed = True
        for seat in self._seats:
            if (process := seat.process) is not None:
                process.kill()
        self._threads.shutdown(cancel_futures=True)
        for seat in self._seats:
            seat.close()

    def run(self, jobs: Sequence[TrialJob], heat: Heat) -> list[Outcome | None]:
        self._heat, self._deadline = heat, time.monotonic() + heat.seconds
        self._jobs, self._outcomes = jobs, dict[int, Outcome]()
        waiting = collections.deque(range(len(jobs)))
        with turn(self._device["name"], alone=False, patience=heat.seconds):
            self._watch([functools.partial(self._prepare_some, seat, waiting) for seat in self._seats])
        if heat.timed:
            with turn(self._device["name"], alone=True, patience=self._deadline - time.monotonic()):
                self._watch([self._race])
        return [self._outcomes.get(ticket) for ticket in range(len(jobs))]

    def _late(self, ticket: int | None) -> bool:
        if self._closed:
            return True
        return time.monotonic() > self._deadline and not (self._heat.first_is_needed and ticket in (0, None))

    def _watch(self, tasks: Sequence[Callable[[], None]]) -> None:
        """Runs tasks on threads, and kills any worker that hangs or outlasts the budget."""
        futures = [self._threads.submit(task) for task in tasks]
        while (waited := concurrent.futures.wait(futures, 0.02, "FIRST_EXCEPTION")).not_done:
            for future in waited.done:
                future.result()
            timeout = self._heat.timeout or self.timeout or _FIRST_TIMEOUT
            for seat in self._seats:
                process, ticket = seat.process, seat.ticket
                if process is not None and (since := process.busy_since) is not None:
                    if time.monotonic() - since > (_FIRST_TIMEOUT if ticket is None else timeout):
                        seat.killed = Result("hang", reason=f"it had not finished after {timeout:.3g} s")
                        process.kill()
                    elif ticket is not None and not self._racing and self._late(ticket):
                        process.kill()
        for future in futures:
            future.result()

    def _ask(self, seat: _Seat, ticket: int, method: str, *arguments: Any) -> Any:
        """None if the job has failed, and then it has its outcome, unless the budget was the cause."""
        process = seat.start(self._heat.expected)
        seat.ticket = ticket
        try:
            return None if self._closed else process.ask(method, ticket, *arguments)
        except DeviceError as error:
            self._outcomes.pop(ticket, None)
            if seat.killed or not self._late(ticket):
                self._outcomes[ticket] = Outcome(seat.killed or Result("crash", reason=str(error)))
            seat.close()
            return None
        finally:
            seat.ticket = None

    def _prepare(self, seat: _Seat, ticket: int) -> bool:
        seat.start(self._heat.expected)
        start, used = time.monotonic(), seat.used
        outcome = self._ask(seat, ticket, "prepare", self._jobs[ticket])
        if outcome is None:
            # An earlier job may have damaged the process, so a crash counts only in a fresh one.
            crashed = ticket in self._outcomes and self._outcomes[ticket].result.status == "crash"
            return used and crashed and self._prepare(seat, ticket)
        if self.timeout is None and ticket == 0:
            self.timeout = max(_MIN_TIMEOUT, _TIMEOUT_FACTOR * (time.monotonic() - start))
        self._outcomes[ticket], seat.used = outcome, True
        if outcome.result.status == "ok":
            seat.prepared.add(ticket)
        return ticket in seat.prepared

    def _prepare_some(self, seat: _Seat, waiting: collections.deque[int]) -> None:
        if seat.process is not None:
            try:
                seat.prepared.clear()
                seat.process.ask("release")
            except DeviceError:
                seat.close()
        while not self._heat.final or seat is self._seats[0]:
            try:
                ticket = waiting.popleft()
            except IndexError:
                return
            if not self._late(ticket):
                self._prepare(seat, ticket)
            if ticket == 0 and self.timeout is None:
                self.timeout = _MIN_TIMEOUT

    def _race(self) -> None:
        self._racing = True
        samples: dict[int, list[float]] = {at: [] for at, each in self._outcomes.items() if each.result.status == "ok"}
        running, started = sorted(samples), time.monotonic()
        while running:
            for ticket in running:
                seat = next((each for each in self._seats if ticket in each.prepared), None)
                if seat is None:  # Its worker died of another job.
                    seat = self._seats[0]
                    if self._late(ticket) or not self._prepare(seat, ticket):
                        continue
                if (seconds := self._ask(seat, ticket, "sample")) is not None:
                    samples[ticket].append(seconds)
            alive = [at for at in running if any(at in seat.prepared for seat in self._seats) and samples[at]]
            late = self._closed or time.monotonic() > self._deadline
            running = [] if late else _contenders(alive, samples, self._heat, time.monotonic() - started)[::-1]
        for ticket, times in samples.items():
            if (outcome := self._outcomes.get(ticket)) and outcome.result.status == "ok":
                del self._outcomes[ticket]
                if times:
                    result = replace(outcome.result, seconds=_typical(times))
                    self._outcomes[ticket] = Outcome(result, outcome.outputs, tuple(times))
        self._racing = False


def runner_on(context: Context, problem: Problem) -> LocalRunner:
    """Its workers use the context's device, even among several of one kind."""
    alike = [each for each in devices.all_devices() if devices.identify(each) == problem.device]
    return LocalRunner(problem, alike.index(context.device) if context.device in alike else 0)


def _typical(samples: Sequence[float]) -> float:
    """The lower quartile: noise only ever adds time, while the very best sample is luck."""
    return sorted(samples)[(len(samples) - 1) // 4]


def _contenders(running: list[int], samples: dict[int, list[float]], heat: Heat, elapsed: float) -> list[int]:
    """Who runs another round."""
    rounds, times = max((len(samples[at]) for at in running), default=0), {at: _typical(samples[at]) for at in running}
    if heat.final:
        if rounds >= 41 or (rounds >= 7 and (elapsed > 0.4 or len(running) == 1)):
            return []
        # The first is the default, and staying in the race is how it keeps its place against a narrow win.
        return [at for at in running if rounds < 5 or times[at] < (1.15 if at else 1.5) * min(times.values())]
    if rounds >= 7 or (rounds >= 3 and elapsed > 0.1 * len(samples)):
        return []
    slack = {1: 3.0, 2: 1.6, 3: 1.3}.get(rounds, 1.2)
    stall = _STALL_SECONDS if rounds == 1 else 0.0
    return [at for at in running if times[at] < slack * heat.bar + stall]
