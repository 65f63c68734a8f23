"""Runs a call's configurations in the tuner's worker processes, where a crash or a hang is one more failure."""

from __future__ import annotations

import contextlib
import itertools
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckw.errors import ArgumentError
from ckw.runtime.api import Context, context
from ckw.runtime.guards import unobserved
from ckw.runtime.jit.dispatch import Keywords
from ckw.runtime.tuning import search
from ckw.runtime.tuning.problem import Problem, TrialJob
from ckw.runtime.tuning.runner import Heat, LocalRunner, runner_on
from ckw.runtime.tuning.trial import Point
from ckw.runtime.tuning.verification import Check, Expected
from ckw.testing import hints
from ckw.testing.subjects import MismatchError, Subject, subject
from ckw.testing.variants import Variant, taking_turns

_FAILURES = {"build": "does not build", "crash": "crashed", "hang": "hangs", "wrong": "is wrong"}


@dataclass(frozen=True)
class Limits:
    budget: float
    timeout: float
    paths: Iterable[str] | str | None
    check: Check | None


@dataclass(frozen=True, repr=False)
class Checked:
    """`configurations` describes each that ran. Unless it is `complete`, the budget ran out before all had.

    `unwritten` names the outputs that none of them filled, where there was no reference to say if that is right.
    """

    kernel: str
    judge: str
    configurations: tuple[str, ...]
    complete: bool
    unwritten: tuple[str, ...]

    def __repr__(self) -> str:
        count = len(self.configurations)
        ending = "".join(f", but leaves some of '{name}' unwritten" for name in self.unwritten)
        ending += "" if self.complete else "; the budget left others untried"
        return f"'{self.kernel}' agrees with {self.judge} in {count} configuration{'s' * (count != 1)}{ending}"


@dataclass(frozen=True)
class _Attempt:
    variant: Variant
    point: Point
    job: TrialJob


class _FailureError(Exception):
    def __init__(self, variant: Variant, point: Point, what: str, hint: str = "") -> None:
        super().__init__("\n  ".join(filter(None, (what, variant.describe(point), hint))))


def run(kernel: Any, args: Sequence[Any], keywords: Keywords, reference: Any, limits: Limits) -> Checked | str:
    """A string says what is wrong."""
    search.Options(budget=limits.budget, timeout=limits.timeout, check=limits.check)  # It refuses bad ones.
    deadline, current = time.monotonic() + (limits.budget or float("inf")), context()
    with unobserved(), contextlib.ExitStack() as stack:
        found = subject(current, kernel, args, keywords, reference)
        variants = [Variant(each, shaping) for each in _contexts(current, limits.paths) for shaping in found.shapings]
        try:
            return _Sweep(found, variants, limits, stack).run(deadline)
        except _FailureError as failure:
            return f"'{found.name}' {failure}"
        except MismatchError as mismatch:
            return f"'{found.name}' differs from {found.judge}: {mismatch}"


def _contexts(current: Context, paths: Iterable[str] | str | None) -> list[Context]:
    wanted: list[Any] = [current.target.paths, "cpu", "gpu"]
    if paths is not None and not (wanted := paths.split(",") if isinstance(paths, str) else list(paths)):
        raise ArgumentError('paths is empty; name some, as in paths=["cpu", "gpu"]')
    made = (Context(queue=current.queue, paths=each, tuning="off") for each in wanted)
    return list({each.target: each for each in made}.values())


class _Sweep:
    def __init__(self, found: Subject, variants: list[Variant], limits: Limits, stack: contextlib.ExitStack) -> None:
        self._subject, self._variants, self._limits, self._stack = found, variants, limits, stack
        self._benches: dict[object, tuple[Problem, LocalRunner]] = {}
        self._expected: tuple[Problem, Expected] | None = None
        self._jobs: set[str] = set()
        self._passed: list[str] = []

    def run(self, deadline: float) -> Checked:
        sources = [zip(itertools.repeat(each), each.points()) for each in self._variants]
        firsts = [each for source in sources for each in itertools.islice(source, 1)]
        if not firsts:
            raise self._variants[0].refusal or ArgumentError("no configuration serves this call")
        if (error := firsts[0][0].broken.get(firsts[0][1].choices)) is not None:
            raise error  # As a call would.
        self._try(firsts)
        rest, width = taking_turns([*sources]), max(runner.width for _, runner in self._benches.values())
        while (batch := list(itertools.islice(rest, width))) and time.monotonic() < deadline:
            self._try(batch)
        unwritten: tuple[str, ...] = ()
        if self._expected is not None and self._subject.reference is None:
            unwritten = hints.unwritten(self._expected[1].outputs, self._expected[0].names)
        return Checked(self._subject.name, self._subject.judge, tuple(self._passed), not batch, unwritten)

    def _bench(self, variant: Variant, point: Point) -> tuple[Problem, LocalRunner]:
        """Variants share their copies and workers, unless their kernels take other arrays."""
        request, call = variant.request, variant.candidates.call(point.choices)
        key = tuple((each.name, at) for at, each in enumerate(call.kernel.program.arguments) if hasattr(each, "info"))
        if key not in self._benches:
            problem = Problem.of(call, request.present)
            self._benches[key] = (
                problem,
                self._stack.enter_context(contextlib.closing(runner_on(variant.context, problem))),
            )
            if self._expected is None and (reference := self._subject.reference) is not None:
                self._expected = problem, problem.from_reference(reference, call, request.values)
        variant.candidates.twins = self._benches[key][0].twins
        return self._benches[key]

    def _new(self, points: Iterable[tuple[Variant, Point]]) -> Iterator[tuple[Problem, LocalRunner, _Attempt]]:
        """Those whose code or launch differs from all before."""
        for variant, point in points:
            if (error := variant.broken.get(point.choices)) is not None:
                said = "".join(traceback.format_exception_only(error)).strip()
                raise _FailureError(variant, point, f"cannot be written: {said}")
            problem, runner = self._bench(variant, point)
            if (key := repr(job := variant.candidates.job(point))) not in self._jobs:
                self._jobs.add(key)
                yield problem, runner, _Attempt(variant, point, job)

    def _try(self, points: Iterable[tuple[Variant, Point]]) -> None:
        for _, group in itertools.groupby(self._new(points), lambda each: each[1]):
            problems, runners, attempts = zip(*group, strict=True)
            heat = Heat(None, timeout=self._limits.timeout, timed=False)
            for attempt, outcome in zip(attempts, runners[0].run([each.job for each in attempts], heat), strict=True):
                if outcome.outputs is not None:
                    self._judge(problems[0], attempt, outcome.outputs)
                elif outcome.result.status != "invalid":  # That is a limit which only the built kernel shows.
                    what = f"{_FAILURES[outcome.result.status]}: {outcome.result.reason}"
                    raise _FailureError(attempt.variant, attempt.point, what)

    def _judge(self, problem: Problem, attempt: _Attempt, outputs: dict[int, Any]) -> None:
        source, expected = self._expected = self._expected or (problem, problem.expecting(outputs))
        by_name = {source.names[position]: array for position, array in expected.outputs.items()}
        right = {position: by_name[name] for position, name in problem.names.items() if name in by_name}
        if reason := replace(expected, outputs=right).judge(outputs, problem.arrays, problem.names, self._limits.check):
            hint = "" if self._limits.check else hints.excuse(outputs, right, problem.arrays.values())
            raise _FailureError(attempt.variant, attempt.point, f"differs from {self._subject.judge}: {reason}", hint)
        self._passed.append(attempt.variant.describe(attempt.point))
