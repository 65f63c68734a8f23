"""Turns a strategy's points into jobs, in the caller's process, and their outcomes into results."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckw.cl.kernel import Kernel
from ckw.errors import BuildError, DeviceError, TraceError
from ckw.runtime.launch import geometry
from ckw.runtime.launch.call import Call
from ckw.runtime.launch.recipe import first_of_each_function
from ckw.runtime.tuning.choices import Config, Space, granted
from ckw.runtime.tuning.identity import text
from ckw.runtime.tuning.problem import Problem, TrialJob
from ckw.runtime.tuning.runner import Heat, Runner
from ckw.runtime.tuning.strategy import Survey
from ckw.runtime.tuning.trial import Choices, Point, Result, work_group
from ckw.runtime.tuning.verdicts import Rejection, against
from ckw.runtime.tuning.verification import Check, Expected
from ckw.runtime.tuning.worker import Outcome

if TYPE_CHECKING:
    from ckw.runtime.device.context import Context

# Traces the kernel with these wishes. The space gets the choices met, even if tracing fails.
Trace = Callable[[Choices, Space], Kernel]


class OutOfTimeError(Exception):
    """Ends a search when its budget is spent."""


# Traced kernels are large, so only the latest are kept.
KEPT_KERNELS = 128


class Candidates:
    """The configurations of one call."""

    def __init__(self, context: Context, trace: Trace, values: Sequence[Any], pinned: Config) -> None:
        self._context, self._trace, self._values, self._pinned = context, trace, values, pinned
        self._surveys: dict[Choices, Survey] = {}
        self._chosen: dict[Choices, dict[str, Any]] = {}
        self.twins: dict[int, int] = {}
        self.call = functools.lru_cache(KEPT_KERNELS)(lambda choices: Call(context, trace(choices, {}), values))

    def job(self, point: Point) -> TrialJob:
        call = self.call(point.choices)
        return TrialJob.of(
            call, self._values, work_group(call.kernel, self._pinned.get("work_group"), point), self.twins
        )

    def survey(self, wishes: Choices) -> Survey:
        if wishes not in self._surveys:
            space, groups, rejection = Space(), {}, ""
            try:
                self._trace(wishes, space)
                groups = self._groups(self.job(Point(wishes)))
            except Exception as error:  # The default has worked, so whatever this is, it is the configuration's fault.
                rejection = error.reason if isinstance(error, TraceError) else f"{type(error).__name__}: {error}"
            space = {name: values for name, values in space.items() if name not in self._pinned}
            chosen = {name: granted(values, dict(wishes).get(name)) for name, values in space.items()}
            choices = tuple((name, text(value)) for name, value in chosen.items())
            texts = {name: tuple(dict.fromkeys(map(text, values))) for name, values in space.items()}
            self._surveys[wishes] = self._surveys[choices] = Survey(choices, texts, groups, rejection)
            self._chosen[choices] = chosen
        return self._surveys[wishes]

    def _groups(self, job: TrialJob) -> dict[str, tuple[tuple[int, ...], ...]]:
        """By the device's limits. The worker refuses any that the built kernel does not allow.

        Stages with one function share the size of the first.
        """
        context, groups = self._context, {}
        for step in first_of_each_function(job.recipe.steps).values():
            if step.counts and step.items is None and step.group is None:
                allowed = geometry.limits(context, step, context.target.max_items)
                sizes = (
                    geometry.default_group(context, step, allowed),
                    *geometry.other_groups(step, allowed, context.is_cpu),
                )
                groups[step.stage] = tuple(dict.fromkeys(sizes))
        return groups

    def offers(self, point: Point) -> bool:
        """Whether a stored point is still one of this kernel's."""
        survey = self.survey(point.choices)
        sizes = all(group in survey.groups.get(stage, ()) for stage, group in point.groups)
        return sizes and survey.choices == point.choices and not survey.rejection

    def config(self, point: Point) -> dict[str, Any]:
        """The keywords that pin a call to this point."""
        survey = self.survey(point.choices)
        groups = {stage: sizes[0] for stage, sizes in survey.groups.items()} | dict(point.groups)
        sizes = {"work_group": groups.get("", groups)} if groups else {}
        return self._chosen[survey.choices] | sizes


class Laboratory:
    """A `Lab` that really runs things. `known` has the results of earlier searches, and `report` hears of new ones.

    What `rejections` cover is not tried.
    """

    def __init__(
        self,
        candidates: Candidates,
        default: Point,
        problem: Problem,
        runner: Runner,
        *,
        expected: Expected | None,
        check: Check | None,
        timeout: float | None,
        known: Mapping[Point, Result],
        rejections: Sequence[Rejection],
        report: Callable[[bool], None],
    ) -> None:
        self.default, self.survey = default, candidates.survey
        self.results = dict(known)  # Never the default, which has to run so that others can be held to it.
        self.deadline, self.total, self.tried = math.inf, 1, 0
        self._candidates, self._problem, self._runner = candidates, problem, runner
        self._expected, self._check, self._timeout, self._report = expected, check, timeout, report
        self._twins: dict[int, Point] = {}  # By the hash of a job: choices that change nothing are timed once.
        self._rejections, self._started = rejections, False

    @property
    def width(self) -> int:
        return self._runner.width

    def expect(self, total: int) -> None:
        self.total = total

    def measure(self, points: Iterable[Point]) -> None:
        batch: dict[Point, TrialJob] = {}
        for point in itertools.chain(points, [None]):
            if point is not None and point not in self.results and point not in batch:
                if self._started and time.monotonic() > self.deadline:
                    raise OutOfTimeError
                self._admit(point, batch)
            if batch and (point is None or len(batch) >= self.width):
                outcomes = self.run(batch)
                self.results |= {each: outcome.result for each, outcome in outcomes.items()}
                self.tried += len(outcomes)
                self._report(True)
                if len(outcomes) < len(batch):
                    raise OutOfTimeError
                batch = {}
        self._report(False)

    def _admit(self, point: Point, batch: dict[Point, TrialJob]) -> None:
        if rejection := self.survey(point.choices).rejection:
            self.results[point] = Result("invalid", reason=rejection)
        elif point != self.default and (earlier := against(point, self._rejections)):
            self.results[point] = Result("invalid", reason=f"an earlier search rejected it: {earlier.result.reason}")
        else:
            job = self._candidates.job(point)
            twin = self._twins.setdefault(hash(repr(job)), point)
            if twin in self.results:
                self.results[point] = self.results[twin]
            else:
                batch[point] = job

    def run(self, jobs: Mapping[Point, TrialJob], final: bool = False) -> dict[Point, Outcome]:
        """The first call must start with the default."""
        bar = min((result.seconds for result in self.results.values() if result.seconds), default=math.inf)
        told = None if self._check else self._expected
        heat = Heat(told, bar, self._timeout, self.deadline - time.monotonic(), final, not self._started)
        outcomes = {
            point: each for point, each in zip(jobs, self._runner.run([*jobs.values()], heat), strict=True) if each
        }
        self._started = True
        if self._expected is None:
            if (outputs := outcomes[self.default].outputs) is None:
                failure = outcomes[self.default].result
                raise (BuildError if failure.status == "build" else DeviceError)(
                    f"the default configuration failed ({failure.reason}), which leaves nothing to verify the others "
                    "against; mend it, or pass reference="
                )
            self._expected = self._problem.expecting(outputs)
        for point, outcome in outcomes.items():
            if outcome.outputs is not None:
                reason = self._expected.judge(outcome.outputs, self._problem.arrays, self._problem.names, self._check)
                outcomes[point] = Outcome(Result("wrong", reason=reason)) if reason else replace(outcome, outputs=None)
        return outcomes
