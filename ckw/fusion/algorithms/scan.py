"""Running totals. A work-item runs along a line, and where lines are too few, along one part of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.algorithms.lines import are_rows, as_lines, expected
from ckw.fusion.graph import DType
from ckw.ir.powers import power_of_two_above
from ckw.ir.types import kind_of
from ckw.writer import api as ckw
from ckw.writer.axes import scan_lanes

_CPU_PART, _GPU_PART = 2**15, 64
_GPU_ITEMS_PER_UNIT = 512
# So many vectors of neighbouring lines share a work-item of a CPU, which then reads whole runs of each row.
_CPU_VECTORS = 8


def neutral(ufunc: np.ufunc, dtype: DType) -> Any:
    """What the ufunc leaves every value unchanged with."""
    inexact = kind_of(dtype) in "fc"
    if ufunc in (np.fmax, np.fmin) and inexact:
        return dtype.type(np.nan)
    if ufunc in (np.maximum, np.fmax, np.minimum, np.fmin):
        return graph.identity("max" if ufunc in (np.maximum, np.fmax) else "min", dtype).arg
    start = np.array(ufunc.identity).astype(dtype)
    return (-start if ufunc is np.add and inexact else start)[()]


def _may_regroup(ufunc: np.ufunc, dtype: DType) -> bool:
    """Part of a product may overflow where no running product does, and a 16-bit sum depends on its order."""
    return kind_of(dtype) not in "fc" or (ufunc is not np.multiply and dtype.itemsize > 2)


@dataclass(frozen=True)
class _Scan:
    """Tiles run `along` a line, or else across `width` neighbouring ones."""

    w: ckw.KernelWriter
    ufunc: np.ufunc
    dtype: DType
    along: bool
    width: int

    def _items(self, x: Any, length: Any) -> tuple[Any, Any, Any]:
        """A work-item's lines, and the number of its part between their coordinates."""
        lanes = 1 if self.along else self.width
        parts = 1 if length is None else ckw.cdiv(x.dim(1), length)
        outer, part, inner = self.w.grid(x.dim(0), parts, ckw.cdiv(x.dim(2), lanes))
        return outer, part, inner * lanes

    def _load(self, x: Any, at: Any, width: int) -> ckw.Tile:
        start = neutral(self.ufunc, self.dtype)
        if x.dtype == self.dtype:
            return x.load(at, width, axes=1 if self.along else 2, fill=start)  # type: ignore[no-any-return]
        values = x.load(at, width, axes=1 if self.along else 2).astype(self.dtype)
        return ckw.where(x.inside(at, width, axes=1), values, start) if self.along else values

    def _totals(self, x: Any, length: int, name: str) -> Any:
        w, shape = self.w, (x.dim(0), ckw.cdiv(x.dim(1), length), x.dim(2))
        totals = w.scratch(self.dtype, shape, name=name)
        with w.stage(name):
            outer, part, inner = self._items(x, length)
            total = w.var(ckw.full(self.width, neutral(self.ufunc, self.dtype)))
            with w.loop(part * length, (part + 1) * length, self.width if self.along else 1) as k:
                total.set(self.ufunc(total, self._load(x, (outer, k, inner), self.width)))
            totals.store(scan_lanes(total[...], self.ufunc)[-1:] if self.along else total, (outer, part, inner))
        return totals

    def run(self, x: Any, out: Any, level: int = 0) -> None:
        w, length, before = self.w, self._part_length(x), None
        if length is not None:
            totals = self._totals(x, length, f"totals{level}")
            before = w.scratch(self.dtype, totals.shape, name=f"before{level}")
            self.run(totals, before, level + 1)
        with w.stage(f"run{level}"):
            outer, part, inner = self._items(x, length)
            first, stop = (
                (0, x.dim(1)) if length is None else (part * length, ckw.minimum((part + 1) * length, x.dim(1)))
            )
            lanes, axis = (1, 1) if self.along else (self.width, 2)
            total = w.var(ckw.full(lanes, neutral(self.ufunc, self.dtype)))
            if before is not None:
                total.set(self._load(before, (outer, part - 1, inner), lanes))
            with w.loop(first, stop, self.width if self.along else 1) as k:
                values = self._load(x, (outer, k, inner), self.width)
                own = scan_lanes(values, self.ufunc) if self.along else values
                running = self.ufunc(total, own)
                if self.dtype.kind == "c" and self.ufunc is np.multiply:  # 1 * (inf + 0j) has a NaN in it.
                    running = ckw.where(k == 0, own, running)
                out.store(running, (outer, k, inner), axes=axis)
                total.set(self.ufunc(total, own[-1:]) if self.along else running)

    def _part_length(self, x: Any) -> int | None:
        """None if whole lines give the device enough to do."""
        target = self.w.target
        items = expected(x.dim(0)) * (1 if self.along else ckw.cdiv(expected(x.dim(2)), self.width))
        if target.path == "cpu":  # Parts are read twice, which takes more than two cores to make up for.
            length, wanted = _CPU_PART, target.compute_units // 2
        else:
            length, wanted = _GPU_PART, target.compute_units * _GPU_ITEMS_PER_UNIT
        is_long = expected(x.dim(1)) > 4 * length
        return length if is_long and items < wanted and _may_regroup(self.ufunc, self.dtype) else None


def scan(w: ckw.KernelWriter, x: Any, *, out: Any, axis: int, ufunc: np.ufunc, dtype: DType) -> None:
    """`ufunc.accumulate`"""
    x, out, target = as_lines(x, axis), as_lines(out, axis), w.target
    along, lanes = are_rows(x) and _may_regroup(ufunc, dtype), target.vector_width(dtype)
    if along:
        width = min(lanes, power_of_two_above(expected(x.dim(1))))
    elif target.path == "cpu":
        shared = ckw.cdiv(expected(x.dim(2)), ckw.cdiv(target.compute_units, expected(x.dim(0))))
        width = min(lanes * _CPU_VECTORS, power_of_two_above(min(max(shared, lanes), expected(x.dim(2)))))
    else:
        width = 1
    _Scan(w, ufunc, dtype, along, width).run(x, out)
