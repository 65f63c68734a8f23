"""The elements of a kernel's operand as integers in the same order, and the sharing of its lines among cores."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckw.fusion.algorithms.lines import expected
from ckw.ir.arguments import element_type
from ckw.writer import api as ckw
from ckw.writer.sorting import from_key, to_key

# The fewest keys that are worth a core.
CORE_KEYS = 2**14
_JOBS_PER_CORE = 4


class Keys:
    """The lines of `x` and `out` as integers of at least 32 bits. Outside a line they are not less than any in it."""

    def __init__(self, w: ckw.KernelWriter, x: Any, out: Any) -> None:
        self.w, self.out, self._x = w, out, x
        self.outer, self.length, self.inner = x.shape
        self.lines = self.outer * self.inner
        self._own = to_key(ckw.zeros((), x.dtype)).dtype
        self.dtype = self._own if self._own.itemsize >= 4 else np.dtype(np.int32)
        self.largest = self.dtype.type(np.iinfo(self.dtype).max)
        self._fill = np.iinfo(x.dtype).max if x.dtype.kind in "iu" else True if x.dtype == bool else np.nan
        self.lanes = w.target.vector_width(self.dtype)

    def at(self, line: Any, position: Any) -> tuple[Any, Any, Any]:
        return line // self.inner, position, line % self.inner

    def load(self, at: Any, shape: Any, axes: Any = 1, where: Any = None) -> ckw.Tile:
        return to_key(self._x.load(at, shape, axes=axes, where=where, fill=self._fill)).astype(self.dtype)

    def store(self, keys: ckw.Tile, at: Any, axes: Any = 1, where: Any = None) -> None:
        self.out.store(from_key(keys.astype(self._own), element_type(self._x.dtype)), at, axes=axes, where=where)

    def workers(self, jobs: Any) -> int:
        """How many work-items of a CPU should share so many jobs."""
        worth = expected(self.lines, self.length) // CORE_KEYS
        return max(min(expected(jobs), _JOBS_PER_CORE * self.w.target.compute_units, worth), 1)


def share(worker: Any, workers: int, jobs: Any) -> tuple[Any, Any]:
    """The range of one worker's jobs."""
    return worker * jobs // workers, (worker + 1) * jobs // workers


def heavy_grid(w: ckw.KernelWriter, *counts: Any) -> Any:
    """A grid whose work-items have so much to do that on a CPU each should be a group."""
    if w.target.path != "cpu":
        return w.grid(*counts)
    ids = w.groups(*counts)
    w.items(1)
    return ids
