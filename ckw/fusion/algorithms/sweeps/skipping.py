"""Leaves out the keys that a causal mask hides, where it is proven that they could not change the result.

They could if a hidden score comes near the row's peak, or if anything is infinite or NaN. So a first stage finds the
largest operands, which bound every product. Rows that then fail the test get all the keys.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

from ckw.fusion.algorithms.sweeps.folds import Softmax
from ckw.fusion.algorithms.sweeps.sweep import Position, Sweep, is_column_major
from ckw.ir.sizes import example
from ckw.writer import api as ckw

_LEAST_HIDDEN = 128


def pays(sweep: Sweep) -> bool:
    """Whether the first row has enough hidden keys."""
    return sweep.hidden is not None and example(sweep.keys - sweep.hidden.diagonal) >= _LEAST_HIDDEN


class Skipping:
    """Unless it is `wanted`, it does nothing."""

    def __init__(self, w: ckw.KernelWriter, sweep: Sweep, wanted: bool) -> None:
        self._w, self._sweep, self.hidden = w, sweep, sweep.hidden if wanted else None
        if self.hidden is None:
            return
        pair, shares = sweep.pairs[0], 4 if w.target.path == "cpu" else 32
        tensors = [pair.left, pair.right, *([] if sweep.values is None else [sweep.values])]
        self._largest = w.scratch(pair.dtype, (*sweep.stack, len(tensors), shares), name="largest")
        with w.stage("bounds"):
            _, *stack, share = w.grid(1, *sweep.stack, shares)
            for number, tensor in enumerate(tensors):
                self._largest.store(self._largest_in(tensor, stack, share, shares), (*stack, number, share))

    def _largest_in(self, tensor: ckw.Tensor, stack: Sequence[Position], share: Position, shares: int) -> ckw.Tile:
        w, dtype = self._w, self._largest.dtype
        width, (outer, inner) = 4 * w.target.vector_width(dtype), (-1, -2) if is_column_major(tensor) else (-2, -1)
        most, length = w.var(ckw.zeros(width, dtype)), ckw.cdiv(tensor.dim(outer), shares)
        with w.loop(share * length, (share + 1) * length) as i, w.loop(0, tensor.dim(inner), width) as j:
            at = (*self._sweep.matrix(tensor, stack), *((i, j) if inner == -1 else (j, i)))
            most.set(ckw.maximum(most, abs(tensor.load(at, width, axes=(inner,)).astype(dtype))))
        return most.max()

    @contextlib.contextmanager
    def attempts(self) -> Iterator[Position]:
        """Gives how far beyond its own number a row's keys go. The block must end by leaving if it `is_settled`."""
        if self.hidden is None:
            yield None
        else:
            with self._w.loop(2) as attempt:
                yield ckw.where(attempt == 0, self.hidden.diagonal, self._sweep.keys)

    def safe_peak(self, stack: Sequence[Position], row: Position, width: int) -> ckw.Tile:
        """For each of these rows, the peak above which its hidden keys weigh nothing. It is NaN if there is none."""
        sweep, fold = self._sweep, self._sweep.fold
        assert self.hidden is not None
        assert isinstance(fold, Softmax)
        largest = self._w.var(ckw.zeros(count := self._largest.dim(-2), self._largest.dtype))
        with self._w.loop(self._largest.dim(-1)) as share:
            largest.set(ckw.maximum(largest, self._largest.load((*stack, 0, share), count, axes=(-2,))))
        bound = largest[0] * largest[1] * 2 * sweep.pairs[0].depth
        ends = [sweep.point([ckw.broadcast_to(each, (1, width))], stack, row, 0) for each in (bound, -bound)]
        highest = functools.reduce(ckw.maximum, [self.hidden.score(each).astype(fold.dtype) for each in ends])
        return ckw.where(ckw.isfinite(largest).all() & ckw.isfinite(bound), highest + fold.vanishes, math.nan)

    def is_settled(self, row: Position, peak: ckw.Tile, safe_peak: ckw.Tile) -> ckw.Tile:
        return ckw.array(((peak > safe_peak) | (row + ckw.arange(peak.shape[0]) >= self._sweep.rows)).all())


def last_key(stop: Position, bottom: Position, reach: Position) -> Position:
    """Where the keys end for the rows before `bottom`."""
    return stop if reach is None else ckw.minimum(stop, bottom + reach)
