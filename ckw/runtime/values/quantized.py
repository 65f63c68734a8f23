"""Matrices of 8- or 4-bit weights: how they are packed, and the values that they stand for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

from ckw.runtime.values.constants import Constant

PANEL = 64  # So many columns lie side by side, which is a cache line of codes.


@dataclass(frozen=True)
class Packing:
    """A matrix in which each `group` elements down a column are small integers, its codes, times one scale.

    Zeros pad it to whole groups and panels. The codes are int8[panel, byte, PANEL], and a byte of 4-bit codes has two
    rows, the first in its low half. The scales are uint16[panel, group, PANEL]. Each is the upper half of a float32, so
    that its products with codes are exact. The methods work on NumPy's arrays, traced ones and tiles.
    """

    rows: int
    columns: int
    bits: int
    group: int

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    def unpacked(self, codes: Any) -> list[Any]:
        """Those of each row that these bytes hold, as int32."""
        wide = codes.astype(np.int32)
        return [wide] if self.bits == 8 else [wide << 28 >> 28, wide >> 4]

    @staticmethod
    def widened(scales: Any) -> Any:
        return (scales.astype(np.uint32) << 16).view(np.float32)

    def values(self, codes: Any, scales: Any) -> Any:
        panels, groups, _ = scales.shape
        each = np.stack(self.unpacked(codes), 2).reshape(panels, groups, self.group, PANEL)
        whole = each.astype(np.float32) * self.widened(scales)[:, :, None]
        return whole.transpose(1, 2, 0, 3).reshape(groups * self.group, panels * PANEL)[: self.rows, : self.columns]

    def pack(self, matrix: NDArray[Any]) -> tuple[NDArray[np.int8], NDArray[np.uint16]]:
        """The nearest codes, with the least scales for which none is clipped."""
        panels, groups, most = -(-self.columns // PANEL), -(-self.rows // self.group), 2 ** (self.bits - 1) - 1
        codes = np.empty((panels, groups * self.group // self.per_byte, PANEL), np.int8)
        scales = np.empty((panels, groups, PANEL), np.uint16)
        for panel in range(panels):  # One at a time, which stays in the cache.
            part = matrix[:, panel * PANEL : (panel + 1) * PANEL]
            padded = np.zeros((groups, self.group, PANEL), np.float32)
            padded.reshape(-1, PANEL)[: self.rows, : part.shape[1]] = part
            largest = np.abs(padded).max(axis=1)
            scales[panel] = np.maximum(((largest / most).view(np.uint32) + 0xFFFF) >> 16, largest > 0)
            steps = np.where(largest > 0, self.widened(scales[panel]), 1)
            found = np.rint(padded / steps[:, None]).astype(np.int8).reshape(-1, PANEL)
            codes[panel] = found if self.bits == 8 else found[0::2] & 15 | found[1::2] << 4
        return codes, scales


class Quantized(NDArrayOperatorsMixin):
    """What `ckw.quantize` returns. If it is `flipped`, it is the transpose of the matrix that was packed."""

    dtype, ndim = np.dtype(np.float32), 2
    __hash__ = object.__hash__

    def __init__(self, codes: Constant, scales: Constant, packing: Packing, flipped: bool) -> None:
        self.codes, self.scales, self.packing, self.flipped = codes, scales, packing, flipped
        self.shape = (packing.columns, packing.rows) if flipped else (packing.rows, packing.columns)
        self.size, self.nbytes = packing.rows * packing.columns, codes.nbytes + scales.nbytes
        self.layout = packing.rows, packing.columns, packing.bits, packing.group, flipped  # Quick to compare.

    @property
    def T(self) -> Quantized:
        return Quantized(self.codes, self.scales, self.packing, not self.flipped)  # type: ignore[abstract]

    mT = T

    def __getattr__(self, name: str) -> Any:
        """An array's methods, on values that are read-only, since a write would be lost."""
        if name.startswith("_") or not callable(getattr(np.ndarray, name, None)):
            raise AttributeError(f"a quantized matrix has no attribute {name!r}; np.asarray gives its values")
        values = np.asarray(self)
        values.flags.writeable = False
        return getattr(values, name)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("the values of a quantized matrix are not stored, so they cannot be had without a copy")
        values = self.packing.values(np.asarray(self.codes), np.asarray(self.scales))
        return np.ascontiguousarray(values.T if self.flipped else values, dtype)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __iter__(self) -> Any:
        return iter(np.asarray(self))

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<quantized float32{list(self.shape)}, {self.packing.bits} bits in groups of {self.packing.group}>"
