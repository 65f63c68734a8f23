"""A bitonic sort of any number of vectors in memory, each lane on its own. Nothing in it depends on the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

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


class Rows(Protocol):
    """Vectors in memory that are `unit` apart, from 0 to `end`. That is less than 2**31."""

    unit: int
    end: Any

    def block(self, first: Any) -> list[Any]:
        """The places of RADIX neighbours."""

    def place(self, at: Any) -> Any:
        """That of a uint32. From `end` on it holds the largest key, which is also all that is put there."""

    def get(self, place: Any) -> ckw.Tile: ...

    def put(self, place: Any, keys: ckw.Tile) -> None: ...


def sort_rows(w: ckw.KernelWriter, rows: Rows, team: tuple[Any, int] | None = None) -> None:
    """With a `team`, which is this work-item's rank and their number, the whole group must call it."""
    (rank, step), half, unit = team or (0, 1), RADIX // 2, rows.unit
    end = ckw.array(rows.end).astype(np.uint32)

    def in_blocks(order: Callable[[list[Any]], Any]) -> None:
        with w.loop(rank * RADIX * unit, rows.end, step * RADIX * unit) as first:
            places = rows.block(first)
            for place, keys in zip(places, order([*map(rows.get, places)]), strict=True):
                rows.put(place, keys)
        if team:
            w.barrier()

    def strided(stride: Any, is_first: Any) -> None:
        """The first pass over two runs meets the second one backwards."""
        span = stride * RADIX
        with w.loop(rank * unit, ((end + span - 1) & -span) // RADIX, step * unit) as counter:
            offset = (number := counter.astype(np.uint32)) & (stride - 1)
            lower = (number - offset) * RADIX + offset
            upper = lower + half * stride + ckw.where(is_first, stride - unit - 2 * offset, 0)
            places = [rows.place(first + row * stride) for first in (lower, upper) for row in range(half)]
            seconds = (ckw.where(is_first, *pair) for pair in zip(places[: half - 1 : -1], places[half:], strict=True))
            for place, keys in zip(places, cleaned([*map(rows.get, [*places[:half], *seconds])]), strict=True):
                rows.put(place, keys)
        if team:
            w.barrier()

    in_blocks(lambda block: ckw.sort(ckw.stack(block), 0))
    if type(rows.end) is int and rows.end <= RADIX * unit:
        return
    run = w.var(np.uint32(RADIX * unit))  # Sorted runs of this length are merged in pairs.
    with w.while_(lambda: run < end):
        stride = w.var(run // half)
        with w.while_(lambda: stride > unit):
            strided(stride.copy(), stride * half == run)
            stride //= RADIX
        in_blocks(cleaned)
        run *= 2
