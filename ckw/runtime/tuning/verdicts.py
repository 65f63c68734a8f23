"""What is known for one key, and how two such records combine. A rejection outranks speed.

A judge is what verified a search: the default configuration, or the user's `reference` and `check`. The default
configuration may itself be wrong, so its word counts for less.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckw.runtime.tuning.trial import Point, Result

DEFAULT_JUDGE = "default"
# The other failures say more about the machine or the time limit than about the configuration.
_FAULTS = ("wrong", "crash")


@dataclass(frozen=True)
class Rejection:
    """With `any_group`, no work-group size passed with these choices, so it holds for those that were not tried."""

    point: Point
    result: Result
    judge: str
    any_group: bool

    def covers(self, point: Point) -> bool:
        return dict(point.choices) == dict(self.point.choices) and (self.any_group or point.groups == self.point.groups)


@dataclass(frozen=True)
class StoredResult:
    """What is known for one key. `best` is None until a search ends.

    `judge` names what verified the trials, and `earlier` has the rejections of other judges.
    """

    key: dict[str, Any]
    judge: str = DEFAULT_JUDGE
    best: Point | None = None
    seconds: float | None = None
    default_seconds: float | None = None
    trials: dict[Point, Result] = field(default_factory=dict, repr=False)
    earlier: tuple[Rejection, ...] = field(default=(), repr=False)

    @property
    def kernel(self) -> str:
        return str(self.key["kernel"])

    @property
    def config(self) -> dict[str, Any] | None:
        """The best configuration, as it is stored."""
        return point_data(self.best) if self.best else None

    @property
    def passed(self) -> list[Point]:
        return [point for point, result in self.trials.items() if result.status == "ok"]

    @property
    def rejections(self) -> list[Rejection]:
        working = {point.choices for point in self.passed}
        faults = [(point, result) for point, result in self.trials.items() if result.status in _FAULTS]
        return [*self.earlier, *(Rejection(*each, self.judge, each[0].choices not in working) for each in faults)]


def point_data(point: Point) -> dict[str, Any]:
    return {"choices": {name: json.loads(text) for name, text in point.choices}, "work_group": dict(point.groups)}


def against(point: Point, rejections: Iterable[Rejection]) -> Rejection | None:
    return next((each for each in rejections if each.covers(point)), None)


def by_users(rejections: Iterable[Rejection]) -> list[Rejection]:
    """Those that a `reference` or `check` made."""
    return [each for each in rejections if each.judge != DEFAULT_JUDGE]


def _discredited(result: StoredResult, other: StoredResult) -> bool:
    """Whether the default configuration was its judge, and passed what the other knows to be wrong."""
    wrong = [each for each in by_users(other.rejections) if each.result.status == "wrong"]
    return result.judge == DEFAULT_JUDGE and any(against(point, wrong) for point in result.passed)


def merged(old: StoredResult, new: StoredResult, *, searched: bool, final: bool) -> StoredResult:
    """The faster best that neither has rejected, or the new one if it is `final`.

    What has just been `searched` and has passed is cleared, so that a mistaken `reference` can be corrected.
    """
    if _discredited(new, old):
        return old
    if _discredited(old, new):
        old = StoredResult(old.key, earlier=tuple(by_users(old.earlier)))
    standing = [each for each in old.rejections if not (searched and any(map(each.covers, new.passed)))]
    rejections = [*standing, *new.earlier] if searched else [*standing, *new.rejections]
    every = [*rejections, *new.rejections]
    sides = [new] if final else sorted([new, old], key=lambda each: each.seconds or math.inf)
    winner = next((each for each in sides if each.best and not against(each.best, every)), None)
    basis = new if searched or winner is None else winner
    trials = {
        point: result for each in (old, new) if each.judge == basis.judge for point, result in each.trials.items()
    }
    trials |= {each.point: each.result for each in every if each.judge == basis.judge and each.point in trials}
    trials = {point: each for point, each in trials.items() if each.status != "ok" or not against(point, every)}
    earlier = {
        (each.point, each.judge): each for each in rejections if each.judge != basis.judge or each.point not in trials
    }
    found = replace(winner or new, judge=basis.judge, trials=trials, earlier=tuple(earlier.values()))
    if winner is not None:
        return found
    # The default may be among the rejected, so the fastest that is left is better than none.
    left = found.passed if any(each.best for each in sides) else []
    best = min(left, key=lambda point: trials[point].seconds or math.inf, default=None)
    return replace(found, best=best, seconds=trials[best].seconds if best else None)


def chosen(results: Sequence[StoredResult]) -> Point | None:
    """The first best that still stands, among a call's own result and then those of calls less and less like it."""
    for at, result in enumerate(results):
        nearer, farther = ([x for each in part for x in each.rejections] for part in (results[:at], results[at + 1 :]))
        counted = [*nearer, *by_users(farther)] if result.judge == DEFAULT_JUDGE else by_users(nearer)
        if result.best and not against(result.best, counted):
            return result.best
    return None


def for_other_arguments(result: StoredResult) -> StoredResult:
    """Its work-group sizes may not fit them, so they are kept only if others were found at fault."""
    if result.best is None or any(each.point.choices == result.best.choices for each in result.rejections):
        return result
    return replace(result, best=Point(result.best.choices))
