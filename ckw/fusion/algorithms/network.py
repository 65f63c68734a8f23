"""A bitonic sort of any number of vectors in memory, each lane on its own. Nothing in it depends on the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckw.writer import api as ckw

# The vectors that are in registers at once, which then take four steps of the network for one load and store.
RADIX = 16


def cleaned(rows: Sequence[Any]) -> list[Any]:
    """Sorts a sequence that rises and then falls, or the reverse."""
    if len(rows) == 1:
        return list(rows)
    halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    return cleaned([*map(ckw.minimum, *halves)]) + cleaned([*map(ckw.maximum, *halves)])


def sort_rows(
    w: ckw.KernelWriter,
    end: Any,
    get: Callable[[Any], Any],
    put: Callable[[Any, Any], None],
    unit: int = 1,
    team: tuple[Any, int] | None = None,
) -> None:
    """Sorts the vectors that are `unit` apart, from 0 to `end`. That is less than 2**31.

    From there on, `get` must give the largest key, which is also all that is `put`. With a `team`, which is this
    work-item's rank and their number, the whole group must call it.
    """
    (rank, step), half = team or (0, 1), RADIX // 2
    with w.loop(rank * RADIX * unit, end, step * RADIX * unit) as first:
        for row, keys in enumerate(ckw.sort(ckw.stack([get(first + row * unit) for row in range(RADIX)]), 0)):
            put(first + row * unit, keys)
    if type(end) is int and end <= RADIX * unit:
        return
    # Sorted runs of `run` are merged in pairs. The first pass meets the second run backwards.
    run, stride, end = w.var(np.uint32(RADIX * unit)), w.var(np.uint32(2 * unit)), ckw.array(end).astype(np.uint32)
    with w.while_(lambda: run < end):
        if team:
            w.barrier()
        is_first, span = stride * half == run, stride * RADIX
        with w.loop(rank * unit, ((end + span - 1) & -span) // RADIX, step * unit) as counter:
            offset = (number := counter.astype(np.uint32)) & (stride - 1)
            lower = (number - offset) * RADIX + offset
            upper = lower + half * stride + ckw.where(is_first, stride - unit - 2 * offset, 0)
            lows, highs = ([first + row * stride for row in range(half)] for first in (lower, upper))
            top, down = ckw.where(is_first, highs[-1], upper), ckw.where(is_first, -stride, stride)
            rows = [*map(get, lows), *(get(top + row * down) for row in range(half))]
            for at, keys in zip(lows + highs, cleaned(rows), strict=True):
                put(at, keys)
        run.set(ckw.where(stride == unit, 2 * run, run))
        stride.set(ckw.where(stride == unit, run // half, ckw.maximum(stride // RADIX, unit)))
