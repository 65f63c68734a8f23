"""Which configurations to try. A strategy sees only a `Lab`, so it can be tested by replaying recorded times."""

from __future__ import annotations

import itertools
import json
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from ckw.runtime.tuning.surrogate import Features, by_promise
from ckw.runtime.tuning.trial import Choices, Point, Result

# A stage that takes less of the time than this keeps its default work-group, except in an exhaustive search.
_MINOR_STAGE = 0.08
_MAX_POOL = 600


@dataclass(frozen=True)
class Survey:
    """What tracing shows. `choices` are those really made, since some exist only under certain values of others."""

    choices: Choices
    space: Mapping[str, tuple[str, ...]]
    groups: Mapping[str, tuple[tuple[int, ...], ...]] = field(default_factory=dict)  # The default first.
    rejection: str = ""


class Lab(Protocol):
    default: Point
    results: dict[Point, Result]

    @property
    def width(self) -> int:
        """How many points it can try at once."""

    def survey(self, wishes: Choices) -> Survey:
        """A choice that is not wished for, or does not have the value wished for, takes its default."""

    def measure(self, points: Iterable[Point]) -> None:
        """Adds to `results`. It may end the search by raising an exception."""

    def expect(self, total: int) -> None:
        """About how many results there will be in the end."""


def ranking(results: Mapping[Point, Result]) -> list[Point]:
    """The points that work, fastest first."""
    return sorted((point for point in results if results[point].seconds), key=lambda at: results[at].seconds or 0)


def _combinations(lab: Lab, fixed: Choices = ()) -> Iterator[Survey]:
    found = lab.survey(fixed)
    yield found
    for at in range(len(fixed), len(found.choices)):
        name, chosen = found.choices[at]
        for other in found.space[name]:
            if other != chosen:
                yield from _combinations(lab, (*found.choices[:at], (name, other)))


def _size(survey: Survey) -> tuple[int, int]:
    """How many combinations of choices there are, and work-group sizes for each, if all are like this one."""
    return math.prod(map(len, survey.space.values())), 1 + sum(len(each) - 1 for each in survey.groups.values())


def _regrouped(lab: Lab, point: Point, least_share: float) -> Iterator[Point]:
    """Stages do not affect each other's speed, so their sizes are varied one at a time."""
    shares = dict(lab.results[point].shares)
    for stage, groups in lab.survey(point.choices).groups.items():
        if shares.get(stage, 1) >= least_share:
            yield from (point.with_group(stage, group) for group in groups[1:])


def _combine_stages(lab: Lab) -> None:
    """Tries the leading choices with every stage at the best size found for it."""
    order = ranking(lab.results)
    for choices in list(dict.fromkeys(point.choices for point in order))[:2]:
        alike = [point for point in order if point.choices == choices]
        better = alike[: alike.index(Point(choices))] if Point(choices) in alike else alike
        sizes = {stage: group for point in better[::-1] for stage, group in point.groups}
        lab.measure([Point(choices, tuple(sorted(sizes.items())))])


def exhaustive(lab: Lab) -> None:
    lab.expect(math.prod(_size(lab.survey(lab.default.choices))))
    lab.measure(itertools.chain([lab.default], (Point(each.choices) for each in _combinations(lab))))
    plain = [point for point in ranking(lab.results) if not point.groups]
    points = [each for point in plain for each in _regrouped(lab, point, 0)]
    lab.expect(len({*lab.results, *points}))
    lab.measure(points)
    _combine_stages(lab)


def _number(text: str) -> float | None:
    value = json.loads(text)
    return math.log2(value + (value == 0) / 2) if type(value) in (int, float) and value >= 0 else None


def _features(point: Point, like: Survey) -> Features:
    groups = {stage: each[0] for stage, each in like.groups.items()} | dict(point.groups)
    features: dict[object, float | str] = {}
    for name, text in point.choices:
        features[name] = text if (number := _number(text)) is None else number
    for stage, group in groups.items():
        features |= {(stage, axis): math.log2(size) for axis, size in enumerate(group)}
    return features


def _changes(point: Point, space: Mapping[str, tuple[str, ...]]) -> Iterator[Point]:
    for name, texts in space.items():
        for text in texts:
            yield Point(tuple({**dict(point.choices), name: text}.items()), point.groups)


def _settled(lab: Lab, wish: Point) -> Point:
    """The point that a wish comes to once it has been traced."""
    found = lab.survey(wish.choices)
    return Point(found.choices, tuple(pair for pair in wish.groups if pair[1] in found.groups.get(pair[0], ())[1:]))


def _promising(lab: Lab, dead: set[Point], regroup: bool) -> Iterator[Point]:
    """Untried neighbours of the leaders. `dead` collects the wishes that have nothing more to give."""
    pool: dict[Point, Survey] = {}
    for leader in ranking(lab.results)[:3] or list(lab.results):
        survey = lab.survey(leader.choices)
        near = list(_changes(leader, survey.space))
        far = [each for point in near for each in _changes(point, survey.space)]
        far = random.Random(len(dead)).sample(far, min(len(far), _MAX_POOL // 3))
        others = _regrouped(lab, leader, _MINOR_STAGE) if regroup else ()
        pool |= {point: survey for point in (*near, *others, *far) if point not in lab.results and point not in dead}
    tried = {point: each.seconds or math.inf for point, each in lab.results.items() if each.status != "invalid"}
    if not pool or not tried:
        return
    known, wishes = [_features(point, lab.survey(point.choices)) for point in tried], list(pool)
    for at in by_promise(known, list(tried.values()), [_features(*pair) for pair in pool.items()]):
        dead.add(wishes[at])
        point = _settled(lab, wishes[at])
        if lab.survey(point.choices).rejection:
            lab.measure([point])
        elif point not in lab.results:
            yield point


def _openings(lab: Lab, survey: Survey) -> Iterator[Point]:
    """Every value of each unordered choice, as nothing can be guessed about those, and the ends of the ordered ones."""
    for name, texts in survey.space.items():
        numbers = {text: number for text in texts if (number := _number(text)) is not None}
        ends = [max(numbers, key=numbers.__getitem__)] if len(numbers) == len(texts) else texts
        yield from (_settled(lab, wish) for wish in _changes(lab.default, {name: tuple(ends)}))


def _guided(lab: Lab, sweep_below: int, allowance: int) -> None:
    survey, dead = lab.survey(lab.default.choices), set[Point]()
    combinations, sizes = _size(survey)
    lab.expect(min(allowance, combinations * sizes))
    if combinations <= sweep_below:
        first: Iterable[Point] = (Point(each.choices) for each in itertools.islice(_combinations(lab), 2 * sweep_below))
    else:
        first = _openings(lab, survey)
    first, again = itertools.tee(first)  # Lazy, so that each result is stored before much else is traced.
    lab.measure(itertools.chain([lab.default], first))
    # A choice that only some configurations have makes the space larger than the default showed.
    unseen = sum(len(texts) for name, texts in _all_choices(lab).items() if name not in survey.space)
    allowance = max(allowance + min(unseen, allowance), len(set(again)) + allowance // 3)
    while (left := allowance - _spent(lab)) > 0:
        lab.expect(len(lab.results) + left)
        before = len(lab.results)
        regroup = combinations <= sweep_below or left < 0.6 * allowance
        lab.measure(
            list(itertools.islice(_promising(lab, dead, regroup), min(lab.width, left, max(2, allowance // 5))))
        )
        if len(lab.results) == before:
            if regroup:
                break
            combinations = 0
    _combine_stages(lab)


def _spent(lab: Lab) -> int:
    return sum(result.status != "invalid" for result in lab.results.values())


def _all_choices(lab: Lab) -> dict[str, tuple[str, ...]]:
    return {name: texts for point in lab.results for name, texts in lab.survey(point.choices).space.items()}


def rapid(lab: Lab) -> None:
    _guided(lab, 6, 8)


def normal(lab: Lab) -> None:
    size = math.prod(_size(lab.survey(lab.default.choices)))
    _guided(lab, 12, max(16, min(64, round(1.4 * math.sqrt(size)))))


STRATEGIES = {"rapid": rapid, "normal": normal, "exhaustive": exhaustive}
