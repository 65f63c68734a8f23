"""Finds the element of a given rank without sorting, and partitions a line round it. These kernels are for a CPU.

Two pivots from a sorted sample most likely have that element between them, and a pass keeps only what is there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ckw.fusion.algorithms.keys import Keys, heavy_grid, share
from ckw.fusion.algorithms.lines import as_lines
from ckw.fusion.algorithms.merging import inside
from ckw.writer import api as ckw
from ckw.writer.packing import count_true, packed_runs

_SAMPLE = 32
_MARGIN = 4
# Where the sample is taken, in parts of 2**16: once in each stretch, at no regular distance.
_SPOTS = ((np.arange(_SAMPLE) + np.arange(_SAMPLE) ** 2 * 0.618034 % 1) / _SAMPLE * 2**16).astype(np.int64)

Load = Callable[[Any, int], ckw.Tile]


class _Search:
    """`count` keys are left, among which the wanted one has this `rank`. In the end they all equal `low`."""

    def __init__(self, keys: Keys, kept: ckw.Tensor, worker: Any, rank: Any) -> None:
        self._keys, self._kept, self._worker, w = keys, kept, worker, keys.w
        self.rank, self.count = w.var(rank, np.int64), w.var(keys.length, np.int64)
        self.low, self._high = w.var(keys.largest), w.var(keys.largest)
        self._margin, self._side = w.var(np.int64(_MARGIN)), w.var(np.int64(0))
        self._sample = w.private(keys.dtype, _SAMPLE, name="sample")

    def _at(self, side: Any, position: Any, width: int) -> tuple[Any, Any, Any]:
        return self._worker, side & 1, inside(position, self._kept.dim(2), width)

    def _pick_pivots(self, load: Load) -> None:
        is_all, lane, limits = self.count <= _SAMPLE, np.arange(_SAMPLE), np.iinfo(self._keys.dtype)
        sample = load(ckw.where(is_all, lane, self.count * _SPOTS >> 16), _SAMPLE)
        self._sample.store(ckw.sort(ckw.where(lane < self.count, sample, self._keys.largest)), 0)
        middle = ckw.where(is_all, self.rank, self.rank * _SAMPLE // ckw.maximum(self.count, 1))
        margin = ckw.where(is_all, 0, self._margin)
        self.low.set(self._sample.load(middle - margin, fill=limits.min))
        self._high.set(self._sample.load(middle + margin, fill=limits.max))

    def _keep_between(self, load: Load) -> tuple[Any, Any]:
        """Returns how many keys are below the pivots, and how many between them. The padding is neither."""
        w, lanes = self._keys.w, self._keys.lanes
        below, between = w.var(np.int64(0)), w.var(np.int64(0))
        with w.loop(0, self.count.copy(), lanes) as k:
            keys = load(k, lanes)
            below += count_true(keys < self.low, lanes)
            for piece, _, count in packed_runs(keys, (keys >= self.low) & (keys <= self._high), w.target):
                self._kept.store(piece, self._at(self._side + 1, between, piece.size))
                between += count
        self._kept.store(ckw.full(lanes, self._keys.largest), self._at(self._side + 1, between, lanes))
        return ckw.minimum(below, self.count), ckw.minimum(between, ckw.maximum(self.count - below, 0))

    def _narrow(self, load: Load) -> None:
        w, limits = self._keys.w, np.iinfo(self._keys.dtype)
        self._pick_pivots(load)
        is_missed = w.var(np.True_)
        with w.while_(lambda: is_missed):
            below, between = self._keep_between(load)
            is_lower, is_higher = self.rank < below, self.rank >= below + between
            is_missed.set((is_lower | is_higher) & (self.count > 0))
            with w.if_(is_missed):
                low, high = self.low.copy(), self._high.copy()
                self.low.set(ckw.where(is_lower, limits.min, high + 1))
                self._high.set(ckw.where(is_lower, low - 1, limits.max))
            with w.else_():
                self._margin.set(ckw.where(between == self.count, 0, _MARGIN))  # One pivot always makes headway.
                self.rank -= below
                self.count.set(between)
        self._side += 1

    def run(self, line: Any) -> None:
        keys = self._keys

        def kept(at: Any, width: int) -> ckw.Tile:
            return self._kept.load(self._at(self._side, at, 1 if at.shape else width), width)

        self._narrow(lambda at, width: keys.load(keys.at(line, at), width))
        with keys.w.while_(lambda: (self.low != self._high) & (self.count > 0)):
            self._narrow(kept)


def _each_rank(keys: Keys, ranks: Any, finish: Callable[[Any, Any, Any, _Search], None]) -> None:
    """`finish` gets the line, the rank's number there, the rank, and the search that has ended."""
    w, jobs = keys.w, keys.lines * ranks.dim(1)
    workers = keys.workers(jobs)
    kept = w.scratch(keys.dtype, (workers, 2, keys.length + 2 * keys.lanes), name="kept")
    with w.stage("search"):
        worker = heavy_grid(w, workers)
        with w.loop(*share(worker, workers, jobs)) as job:
            line, number = job // ranks.dim(1), job % ranks.dim(1)
            rank = inside(ranks.load(keys.at(line, number)), keys.length)
            search = _Search(keys, kept, worker, rank)
            search.run(line)
            finish(line, number, rank, search)


def select(w: ckw.KernelWriter, x: Any, ranks: Any, *, out: Any, axis: int) -> None:
    """`np.take_along_axis(np.sort(x), ranks)`"""
    keys = Keys(w, as_lines(x, axis), as_lines(out, axis))
    _each_rank(keys, as_lines(ranks, axis), lambda line, at, _, found: keys.store(found.low, keys.at(line, at), None))


def partition(w: ckw.KernelWriter, x: Any, kth: Any, *, out: Any, axis: int, gives_positions: bool) -> None:
    """The lesser elements, the equal ones and the greater ones, each in the order that they had."""
    keys = Keys(w, as_lines(x, axis), as_lines(out, axis))

    def split(line: Any, _: Any, rank: Any, found: _Search) -> None:
        lesser = rank - found.rank
        ends = [w.var(each, np.int64) for each in (0, lesser, lesser + found.count)]
        with w.loop(0, keys.length, keys.lanes) as k:
            own, at = keys.load(keys.at(line, k), keys.lanes), k + ckw.arange(keys.lanes)
            moved = at.astype(np.int64) if gives_positions else own

            def put(end: ckw.Var, wanted: ckw.Tile) -> None:
                for piece, where, count in packed_runs(moved, wanted & (at < keys.length), w.target):
                    (keys.out.store if gives_positions else keys.store)(piece, keys.at(line, end), axes=1, where=where)
                    end += count

            put(ends[0], own < found.low)
            put(ends[2], own > found.low)
            with w.if_((own == found.low).any()):
                put(ends[1], own == found.low)

    _each_rank(keys, as_lines(kth, axis), split)
