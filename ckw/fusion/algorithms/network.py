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
    count: Any,
    get: Callable[[Any], Any],
    put: Callable[[Any, Any], None],
    team: tuple[Any, int] | None = None,
) -> None:
    """Past `count`, `get` must give the largest key, which is also all that is `put` there.

    With a `team`, which is this work-item's rank and their number, the whole group must call it.
    """
    (rank, step), half = team or (0, 1), RADIX // 2
    with w.loop(rank * RADIX, count, step * RADIX) as first:
        for row, keys in enumerate(ckw.sort(ckw.stack([get(first + row) for row in range(RADIX)]), 0)):
            put(first + row, keys)
    if type(count) is int and count <= RADIX:
        return
    # Sorted runs of `run` are merged in pairs. The first pass meets the second run backwards.
    run, stride = w.var(np.int64(RADIX)), w.var(np.int64(2))
    with w.while_(lambda: run < count):
        if team:
            w.barrier()
        is_first, span = stride * half == run, stride * RADIX
        with w.loop(rank, ((count + span - 1) & -span) // RADIX, step) as number:
            offset = number & (stride - 1)
            lower = (number - offset) * RADIX + offset
            upper = lower + stride * half + ckw.where(is_first, stride - 1 - 2 * offset, 0)
            top, down = ckw.where(is_first, upper + (half - 1) * stride, upper), ckw.where(is_first, -stride, stride)
            rows = [get(lower + row * stride) for row in range(half)] + [get(top + row * down) for row in range(half)]
            for row, keys in enumerate(cleaned(rows)):
                put((lower, upper)[row // half] + row % half * stride, keys)
        run.set(ckw.where(stride == 1, 2 * run, run))
        stride.set(ckw.where(stride == 1, run // half, ckw.maximum(stride // RADIX, 1)))
