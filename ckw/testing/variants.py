"""The configurations of one call, on one path and with its shapes folded or not, in the order to try them."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import TypeVar

from ckw.cl.kernel import Kernel
from ckw.errors import ArgumentError, LimitError, RequirementError
from ckw.runtime.api import Context
from ckw.runtime.tuning import lab
from ckw.runtime.tuning.choices import Space, Wishes, granted
from ckw.runtime.tuning.report import label
from ckw.runtime.tuning.trial import Point
from ckw.testing.subjects import Shaping

T = TypeVar("T")

_MOST_REFUSALS = 512  # In a row, after which a call gives up too.


class Variant:
    """`broken` has what was raised in writing each configuration, unless the kernel or the device just refused it."""

    def __init__(self, context: Context, shaping: Shaping) -> None:
        self.context, self.shaping, self.request = context, shaping, shaping.request
        self.refusal: Exception | None = None  # The first.
        self.broken: dict[Wishes, Exception] = {}
        self._written = functools.lru_cache(lab.KEPT_KERNELS)(self._write)
        self.candidates = lab.Candidates(context, self._trace, self.request.present, self.request.pinned)

    def _write(self, wishes: Wishes) -> tuple[Kernel | Exception, Space]:
        space = Space()
        try:
            kernel = self.shaping.trace(self.context.target, wishes, space)
        except Exception as error:
            return error, space
        return kernel, dict(kernel.choices)

    def _trace(self, wishes: Wishes, space: Space) -> Kernel:
        kernel, met = self._written(wishes)
        space.update(met)
        if isinstance(kernel, Exception):
            raise kernel
        return kernel

    def _allows(self, wishes: Wishes) -> bool:
        try:
            self.request.definition.check_keywords(self.request.pinned, dict(self._trace(wishes, {}).choices))
            self.candidates.job(Point(wishes))
        except (RequirementError, LimitError, ArgumentError) as error:
            self.refusal = self.refusal or error
            return False
        except Exception as error:
            self.broken[wishes] = error
        return True

    def _combinations(self) -> Iterator[Wishes]:
        """The default, then those that differ from it in one choice, then in two, and so on."""
        waiting, seen, refusals = collections.deque[Wishes]([()]), set[object](), 0
        while waiting and refusals < _MOST_REFUSALS:
            survey = self.candidates.survey(wishes := waiting.popleft())
            refusals += 1
            if self._allows(wishes):
                refusals = 0
                yield wishes
            for name, values in survey.space.items():
                for value in values[1:] if name not in dict(wishes) else ():
                    if (key := frozenset(further := (*wishes, (name, value)))) not in seen:
                        seen.add(key)
                        waiting.append(further)

    def points(self) -> Iterator[Point]:
        """Each combination of choices comes with its default work-group sizes, and takes turns with the next of the
        first one's other sizes. A last round gives each of the rest one other size.
        """
        combinations = self._combinations()
        if (first := next(combinations, None)) is None:
            return
        yield Point(first)
        later, again = itertools.tee(combinations)
        yield from taking_turns([map(Point, later), iter(self._resized(first))])
        for number, wishes in enumerate(again):
            if others := self._resized(wishes):
                yield others[number % len(others)]

    def _resized(self, wishes: Wishes) -> list[Point]:
        """All stages change size together."""
        groups = {stage: sizes[1:] for stage, sizes in self.candidates.survey(wishes).groups.items() if sizes[1:]}
        return [
            Point(wishes, tuple((stage, sizes[number % len(sizes)]) for stage, sizes in groups.items()))
            for number in range(max(map(len, groups.values()), default=0))
        ]

    def describe(self, point: Point) -> str:
        space = self._written(point.choices)[1]
        config = {name: granted(values, dict(point.choices).get(name)) for name, values in space.items()}
        config = config | self.candidates.config(point) | dict(self.request.pinned)
        path = next(iter(self.context.target.paths))
        return f"{f'with {label(config)}, ' * bool(config)}on the {path} path, with {self.shaping.shapes} shapes"


def taking_turns(sources: list[Iterator[T]]) -> Iterator[T]:
    waiting = collections.deque(sources)
    while waiting:
        for each in (source := waiting.popleft()):
            waiting.append(source)
            yield each
            break
