"""When a loop that could be kept is better run by Python, and how far one that cannot be kept may be.

Work is counted in operations on arrays. A write to a part of one counts as 16, and a loop that is kept as 400.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ckw.errors import Location, TraceError
from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, steps
from ckw.fusion.mistakes import UnsupportedError
from ckw.fusion.tracing.draft.regions import Region, flattened
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size, example

MAX_WORK = 20_000
SHORT = 16
# The work that a short loop may have in all, to be unrolled so that its rounds fuse. Inside another loop, it has to be
# less if its rounds are steps, which would fuse no better.
_LIGHT, _LIGHT_STEPS = 400, 64
_FEW = 4  # An outermost loop of so few rounds, with no other inside, is unrolled whatever its work.
# Python is left to run a loop that needs nothing from the call, for this many rounds on arrays this small.
ROUNDS_IN_PYTHON, _SMALL = 2000, 1024


def most_rounds(body: Region, work: int) -> int:
    """How many of them a loop may have, to be unrolled for speed."""
    inside, is_inner = list(steps.walk(flattened(body.steps))), current().flow.is_tentative
    if any(isinstance(each, steps.Repeat) for each in inside):
        return 1
    has_steps = any(isinstance(x, steps.Branch) or (isinstance(x, steps.Assign) and x.at is not None) for x in inside)
    light = (_LIGHT_STEPS if has_steps and is_inner else _LIGHT) // max(work, 1)
    return min(max(light, 1 if is_inner else _FEW), SHORT)


def is_idle(body: Region, carried: Sequence[GraphNode], count: Size | None) -> bool:
    """Whether a loop does little, and needs no array of the call's. It starts with these `carried` values."""
    assert body.repeating is not None
    if current().flow.is_tentative or not isinstance(count, int | None):
        return False
    entries = dict(body.repeating.entries.values())
    inside = list(steps.walk(flattened(body.steps)))
    counts = [example(x.count) for x in inside if isinstance(x, steps.Repeat) and x.count is not None]
    found = graph.postorder([*carried, *(node for each in inside for node in steps.graphs(each))])
    if (count or 1) * math.prod(counts) > ROUNDS_IN_PYTHON or any(example(each.size) > _SMALL for each in found):
        return False
    outer = [each for each in found if each.op is MicroOp.INPUT and each.arg.slot > body.first_slot]
    has_numbers = any(each.op is MicroOp.SCALAR for each in found)
    return all(map(current().is_own, [*outer, *entries.values()])) and not (entries and has_numbers)


def limited(items: Iterable[Any], line: Location) -> Iterator[Any]:
    """The same items, for a loop that is no `for` statement of a plain function."""
    flow = current().flow
    start, why = flow.operations, "it is in a generator, a comprehension or a builtin; write it with `for` statements"
    for item in items:
        check_limit(flow.operations - start, 0, None, why, line)
        yield item


def check_limit(work: int, done: int, count: int | None, why: Exception | str | None, line: Location) -> None:
    """After so many of a loop's rounds. `why` is what has prevented keeping it."""
    if work <= MAX_WORK and not (count and done > 1 and work * count > 2 * MAX_WORK * done):
        return
    reason = f"{type(why).__name__}: {why}" if why and not isinstance(why, TraceError | str) else why
    raise UnsupportedError(
        f"this loop is too long to be unrolled, at more than {MAX_WORK:,} operations, and cannot be kept as a loop: "
        f"{reason or 'it goes through something other than a range or an array'}\nThe loop:",
        line,
    )
