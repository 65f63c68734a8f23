"""One run of the tuner, from its options to its stored result."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckw.errors import ArgumentError
from ckw.runtime.caches import forget_plans
from ckw.runtime.tuning.identity import digest, spell
from ckw.runtime.tuning.lab import Candidates, Laboratory, OutOfTimeError
from ckw.runtime.tuning.problem import Problem, by_content
from ckw.runtime.tuning.remote import RemoteRunner
from ckw.runtime.tuning.report import Report, Trial
from ckw.runtime.tuning.runner import runner_on
from ckw.runtime.tuning.store import ResultStore
from ckw.runtime.tuning.strategy import STRATEGIES, ranking
from ckw.runtime.tuning.trial import Point, Result, TuningWarning
from ckw.runtime.tuning.verdicts import DEFAULT_JUDGE, StoredResult, against, by_users
from ckw.runtime.tuning.verification import UNWRITTEN, Check
from ckw.runtime.tuning.worker import Outcome

if TYPE_CHECKING:
    from ckw.runtime.device.context import Context

# To replace the default, a configuration must be this much faster, and be ahead in this share of the final's rounds.
_CLEAR_GAIN, _CLEAR_SHARE = 1.03, 0.7
_FINALISTS, _FINALIST_GAP = 4, 1.2
# The part of a budget that is kept for the final, and the most seconds of it.
_FINAL_SHARE, _FINAL_SECONDS = 0.25, 3.0


@dataclass(frozen=True)
class Options:
    mode: str = "normal"
    budget: float | None = None
    reference: Any = None
    check: Check | None = None
    executor: concurrent.futures.Executor | None = None
    progress: Callable[[int, int], object] | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.mode, str) or self.mode not in STRATEGIES:
            raise ArgumentError(f"mode={self.mode!r} is not known; the modes are {', '.join(STRATEGIES)}")
        for name in ("budget", "timeout"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int | float) and value > 0):
                raise ArgumentError(f"{name} must be a positive number of seconds, but got {value!r}")
        for name in ("check", "progress"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise ArgumentError(f"{name} must be a function, but got {value!r}")
        if self.executor is not None and not isinstance(self.executor, concurrent.futures.Executor):
            raise ArgumentError(
                f"executor must be a concurrent.futures.Executor, but got {type(self.executor).__name__}; "
                "for Dask, pass client.get_executor(pure=False)"
            )


def winner(default: Point, final: Mapping[Point, Outcome]) -> Point | None:
    """The default, unless it is clearly beaten or does not work. None if nothing does."""
    results = {point: outcome.result for point, outcome in final.items()}
    order = ranking(results)
    if default not in order:
        return next(iter(order), None)
    for point in order[: order.index(default)]:
        ahead = [ours < theirs for ours, theirs in zip(final[point].samples, final[default].samples, strict=False)]
        gain = (results[default].seconds or 0) / (results[point].seconds or 1)
        if gain >= _CLEAR_GAIN and sum(ahead) >= _CLEAR_SHARE * len(ahead):
            return point
    return default


def dispute(default: Point, results: Mapping[Point, Result]) -> str:
    """A complaint if as many combinations of choices agree with each other as agree with the default."""
    camps = collections.defaultdict(set)
    for point, result in results.items():
        if result.status == "ok" or (result.status == "wrong" and UNWRITTEN not in result.reason):
            camps[result.reason].add(point.choices)
    agreeing = camps.pop("", {default.choices})
    reason = max(camps, key=lambda each: len(camps[each]), default="")
    if not reason or len(camps[reason]) < len(agreeing):
        return ""
    return (
        f"{len(camps[reason])} of the configurations disagree with the default in the same way, and "
        f"{len(agreeing) - 1} agree with it, so the default may be the wrong one: {reason}. "
        "Nothing was stored; pass reference= to settle it"
    )


def _final(lab: Laboratory, candidates: Candidates) -> Point | None:
    """Races the leaders and the default afresh. The best of many noisy times is flattering, and may be an old one."""
    results = lab.results
    while order := ranking(results):
        close = [
            each for each in order if (results[each].seconds or 0) < _FINALIST_GAP * (results[order[0]].seconds or 0)
        ]
        points = list(dict.fromkeys([*([lab.default] if lab.default in order else []), *close[:_FINALISTS]]))
        if points == [lab.default]:
            return lab.default
        final = lab.run({point: candidates.job(point) for point in points}, final=True)
        if len(final) < len(points):  # The budget has run out, so only a wide margin is believed.
            results |= {point: each.result for point, each in final.items() if each.result.status != "ok"}
            order = ranking(results)
            return lab.default if lab.default in close else next(iter(order), None)
        results |= {point: outcome.result for point, outcome in final.items()}
        if all(outcome.result.status == "ok" for outcome in final.values()):
            return winner(lab.default, final)
    return None


def tune(
    context: Context,
    key: dict[str, Any],
    candidates: Candidates,
    default: Point,
    values: Sequence[Any],
    options: Options,
) -> Report:
    started, store, budget = time.monotonic(), ResultStore(context.cache_dir), options.budget or math.inf
    call = candidates.call(default.choices)
    problem = Problem.of(call, [value for value in values if value is not None])
    candidates.twins = problem.twins
    expected = None if options.reference is None else problem.from_reference(options.reference, call, values)
    judge = (
        digest(spell([by_content(options.reference), options.check])) if expected or options.check else DEFAULT_JUDGE
    )
    stored = store.load(key) or StoredResult(key)
    others = [each for each in by_users(stored.rejections) if each.judge != judge]
    # Without a reference the others are held to the default, which is no use if that is known to be wrong.
    unsound = None if expected else against(default, others)
    known = {
        point: result
        for point, result in (stored.trials if stored.judge == judge else {}).items()
        if point != default and candidates.offers(point) and not (options.timeout and result.status == "hang")
    }

    def report(news: bool) -> None:
        if news and not unsound:
            store.save(StoredResult(key, judge, trials=_worth_keeping(lab.results)))
        if options.progress:
            options.progress(len(lab.results), max(lab.total, len(lab.results)) + 1)

    runner = runner_on(context, problem) if options.executor is None else RemoteRunner(problem, options.executor)
    with contextlib.closing(runner):
        lab = Laboratory(
            candidates, default, problem, runner,
            expected=expected, check=options.check, timeout=options.timeout, known=known, report=report,
            rejections=others if judge == DEFAULT_JUDGE and not unsound else (),
        )  # fmt: skip
        lab.deadline = started + budget - min(_FINAL_SHARE * budget, _FINAL_SECONDS)
        complete = True
        try:
            STRATEGIES[options.mode](lab)
        except OutOfTimeError:
            complete = False
        lab.deadline = started + budget
        complaint = "" if expected else dispute(default, lab.results)
        if unsound and not complaint:
            complaint = (
                f"an earlier search rejected the default configuration ({unsound.result.reason}), so the others "
                "cannot be held to it. Nothing was stored; pass reference=, or clear the result"
            )
        best = None if complaint else _final(lab, candidates)
    results = lab.results
    if results[default].status != "ok":
        fate = "Nothing was stored" if best is None else "Calls with any arguments now take the best one's choices"
        complaint = f"the default configuration was rejected: {results[default].reason}. {fate}"
    seconds = results[best].seconds if best else None
    # A dispute does not overrule an earlier result, which a reference may have vouched for.
    found = StoredResult(key, judge, best, seconds, results[default].seconds, _worth_keeping(results))
    path = None if unsound else store.save(found, final=bool(best or expected))
    forget_plans()
    notes = [complaint] if complaint else []
    notes += [] if complete else ["the budget ended the search; tuning again carries on from here"]
    if isinstance(runner, RemoteRunner):
        notes += [f"refused a worker that has another device: {found}" for found in sorted(runner.refused)]
    if complaint:
        warnings.warn(f"tuning '{key['kernel']}': {complaint}", TuningWarning, stacklevel=3)
    if options.progress:
        options.progress(len(results) + 1, len(results) + 1)
    trials = {
        point: Trial(candidates.config(point), result.status, result.seconds, result.reason)
        for point, result in results.items()
    }
    return Report(
        key["kernel"],
        context.device.name.strip(),
        options.mode,
        trials[best or default],
        trials[default],
        tuple(trials.values()),
        lab.tried,
        time.monotonic() - started,
        path if best else None,
        tuple(notes),
    )


def _worth_keeping(results: Mapping[Point, Result]) -> dict[Point, Result]:
    """Whether a configuration is invalid may depend on the scalars, and costs little to find out again."""
    return {point: result for point, result in results.items() if result.status != "invalid"}
