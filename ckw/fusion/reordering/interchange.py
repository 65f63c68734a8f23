"""Moves an axis that a loop's steps all treat independently to the outside, as a loop of its own.

Each slice then goes through all its iterations at once, in registers or the nearest cache, and there is one launch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ckw.fusion.graph import layouts, steps
from ckw.fusion.graph.liveness import Live, is_whole
from ckw.fusion.graph.steps import Assign, Block, Repeat, Step
from ckw.fusion.lowering import ranges
from ckw.fusion.reordering.accesses import place, write_of, written
from ckw.fusion.reordering.dependence import named_in
from ckw.fusion.reordering.independence import is_independent
from ckw.fusion.reordering.promotion import is_row, promoted
from ckw.fusion.reordering.site import Site, attempt, with_inner
from ckw.fusion.reordering.slicing import one_slice
from ckw.fusion.reordering.spelling import CannotError, everywhere, mentions
from ckw.fusion.reordering.work import trips, work_of
from ckw.ir import sizes
from ckw.ir.sizes import Size, example, magnitude, symbolic

# A shorter axis does not fill a vector, and stays inside.
_LEAST_LENGTH = 8
_LEAST_TRIPS = 4
_MOST_NEIGHBOURS = 12
# What all slices have in common is done for each, which may multiply the work by this much.
_MOST_WASTE = 2


@dataclass(frozen=True)
class _Axis:
    """In each array, the one of this length with this number among such, or else the last of them."""

    length: Size
    number: int


def _assigns(block: Block) -> Iterator[Assign]:
    return (each for each in steps.walk(block) if isinstance(each, Assign))


def _candidates(block: Block) -> list[_Axis]:
    """The long axes of its largest write, from the outermost in memory."""
    varying = named_in(block)
    steady = (each for each in _assigns(block) if not mentions(each.values.shape, varying))
    largest = max(steady, key=lambda step: example(step.values.size), default=None)
    if largest is None or write_of(largest).at is None:
        return []
    shape = largest.values.shape
    strides = layouts.viewed(largest.target.arg.strides, shape, place(largest)) or (0,) * len(shape)
    order = sorted(range(len(shape)), key=lambda axis: -magnitude(strides[axis]))
    return [_Axis(shape[x], shape[:x].count(shape[x])) for x in order if example(shape[x]) >= _LEAST_LENGTH]


def _one_slice(block: Block, axis: _Axis, position: Size) -> Block:
    def change(step: Step) -> Step:
        if isinstance(step, Repeat) and step.private is not None:
            raise CannotError("it has a loop that is independent already")
        if not isinstance(step, Assign) or axis.length not in (shape := step.values.shape):
            return step
        if write_of(step).at is None:
            raise CannotError("an array changes its shape")
        chosen = [x for x, size in enumerate(shape) if size == axis.length][: axis.number + 1][-1]
        return one_slice(step, tuple(position if x == chosen else None for x in range(len(shape))))

    return everywhere(block, change)


def _outside(block: Block, axis: _Axis, site: Site) -> Repeat:
    """The site is that of the block's last step."""
    counter, name = site.supply.symbol("slice"), next(x.name for x in steps.walk(block) if isinstance(x, Repeat))
    with site.inside(Repeat(counter, axis.length, ())):
        loop = Repeat(counter, axis.length, _one_slice(block, axis, symbolic(counter)), name)
    if work_of([loop]) > _MOST_WASTE * work_of(block):
        raise CannotError("the slices have too much in common")
    return loop


def _independent(loop: Repeat, site: Site) -> Repeat:
    if not is_independent(loop, site, private := site.private(loop)):
        raise CannotError("the slices are not independent")
    return replace(loop, private=private)


def _all_outside(block: Block, axes: Sequence[_Axis], site: Site, dead: Live) -> Block:
    """Loops over these axes. The variables that are `dead` are so after the outermost."""
    loop = _independent(_outside(block, axes[0], site), site)
    rest = [_Axis(x.length, x.number - (x.length == axes[0].length and x.number > axes[0].number)) for x in axes[1:]]
    with site.inside(loop) as inner:
        body = _all_outside(loop.body, rest, inner, dead) if rest else promoted(loop.body, inner, dead)
    return (_independent(replace(loop, body=body), site),)  # A part that is copied may be more than was touched.


def _is_long_loop(step: Step) -> bool:
    for each in step.body if isinstance(step, steps.Scope) else (step,):
        if isinstance(each, Repeat) and each.private is None and trips(each) >= _LEAST_TRIPS:
            return True
        ranges.passed(each)
    return False


class _Run:
    """A loop, with as many of its neighbours as gain from going with it."""

    def __init__(self, placed: Sequence[tuple[Step, Site]], at: int, earliest: int) -> None:
        self._placed, self.start, self.stop = placed, at, at + 1
        self._axes: list[_Axis] = []
        self.made: Block = ()
        for axis in _candidates((placed[at][0],)):
            if not sizes.is_local(axis.length) and (found := self._tried(at, at + 1, [*self._axes, axis])):
                self._axes, self.made = [*self._axes, axis], found
        while (
            self.made and self.stop < min(len(placed), at + _MOST_NEIGHBOURS) and self._grow(self.start, self.stop + 1)
        ):
            pass
        while self.made and self.start > max(earliest, at - _MOST_NEIGHBOURS) and self._grow(self.start - 1, self.stop):
            pass

    def _tried(self, start: int, stop: int, axes: Sequence[_Axis]) -> Block:
        block, last = tuple(step for step, _ in self._placed[start:stop]), self._placed[stop - 1][1]
        site = Site(last.supply, self._placed[start][1].facts, last.live, last.exits)
        return attempt(_all_outside, block, axes, site, written(block) - site.live) or ()

    def _stays_close(self, step: Assign, live: Live) -> bool:
        """Whether the run is to keep each slice of what this step starts in a variable of its own."""
        target, lengths = step.target, [each.length for each in self._axes]
        is_swept = [*target.shape[:-1]] == lengths and is_row(target, (*[0] * len(lengths), None))
        return target not in live or (is_swept and target in written(self.made))

    def _grow(self, start: int, stop: int) -> bool:
        """A step on long arrays is quicker alone, unless it starts a variable that then stays in the cache."""
        step, live = self._placed[start if start < self.start else stop - 1][0], self._placed[stop - 1][1].live
        if isinstance(step, Assign):
            is_thin = example(step.values.size) < _LEAST_LENGTH * math.prod(example(x.length) for x in self._axes)
            if not is_thin and not (start < self.start and is_whole(step) and self._stays_close(step, live)):
                return False
        elif not _is_long_loop(step):
            return False
        if found := self._tried(start, stop, self._axes):
            self.start, self.stop, self.made = start, stop, found
        return bool(found)


def interchanged(block: Block, site: Site) -> Block:
    made: list[Step] = []
    whole = [*site.along(block)]
    done = 0  # The steps before this one are in a run, or come before one.
    for number, (step, here) in enumerate(whole):
        if number < done:
            continue
        if _is_long_loop(step) and (run := _Run(whole, number, done)).made:
            made[len(made) - (number - run.start) :] = run.made
            done = run.stop
        else:
            made.append(with_inner(step, here, interchanged))
    return tuple(made)
