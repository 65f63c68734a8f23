"""Merges two sorted runs, a block of keys at a time and without a branch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.fusion.algorithms.network import cleaned
from ckw.writer import api as ckw
from ckw.writer.packing import count_true


def inside(at: Any, size: Any, width: int = 1) -> Any:
    """A start that is known to leave room for `width` elements, in a form that spares the access its check."""
    return ckw.maximum(ckw.minimum(at, size - width), 0)


def _sort_lanes(pair: ckw.Tile) -> ckw.Tile:
    """Sorts each half, which is bitonic. They take their steps together, so that every lane compares something new."""
    places = np.arange(pair.size)
    held = places
    for gap in (pair.size >> power for power in range(2, pair.size.bit_length())):
        lows, lanes = places[places & gap == 0], np.argsort(held)
        pair = ckw.concatenate(cleaned([pair[lanes[lows]], pair[lanes[lows + gap]]]))
        held = np.concatenate([lows, lows + gap])
    return pair[np.argsort(held)]


def _sort_bitonic(keys: ckw.Tile, lanes: int) -> ckw.Tile:
    rows = cleaned([keys[at : at + lanes] for at in range(0, keys.size, lanes)])
    return ckw.concatenate([_sort_lanes(ckw.concatenate(rows[at : at + 2])) for at in range(0, len(rows), 2)])


@dataclass(frozen=True)
class Runs:
    """Two runs of `length` in a flat tensor. Each is followed by a `block` of the largest key."""

    w: ckw.KernelWriter
    keys: ckw.Tensor
    starts: tuple[Any, Any]
    length: Any
    block: int

    def _load(self, side: int, at: Any, count: int) -> ckw.Tile:
        return self.keys.load(inside(self.starts[side] + at, self.keys.dim(0), count), count)

    def split(self, count: Any) -> Any:
        """How many of the least `count` keys are the first run's."""
        w = self.w
        low, high = (
            w.var(ckw.maximum(count - self.length, 0), np.int64),
            w.var(ckw.minimum(count, self.length), np.int64),
        )
        with w.while_(lambda: low < high):
            middle = (low + high) >> 1
            is_taken = self._load(0, middle, 1)[0] <= self._load(1, count - 1 - middle, 1)[0]
            low.set(ckw.where(is_taken, middle + 1, low))
            high.set(ckw.where(is_taken, high, middle))
        return low.copy()

    def merge(self, first: Any, stop: Any, taken: Any, put: Callable[[Any, ckw.Tile], None]) -> None:
        """Puts the result from `first` to `stop` in whole blocks. `taken` is the `split` there."""
        w, block = self.w, self.block
        lanes = w.target.vector_width(self.keys.dtype) if w.target.path == "cpu" else 1
        left, right = w.var(taken, np.int64), w.var(first - taken, np.int64)
        with w.loop(first, stop, block) as at:
            rising, falling = self._load(0, left, block), self._load(1, right, block)[::-1]
            count = count_true(rising <= falling, lanes)
            left.set(ckw.minimum(left + count, self.length))
            right.set(ckw.minimum(right + block - count, self.length))
            put(at, _sort_bitonic(ckw.minimum(rising, falling), lanes))
