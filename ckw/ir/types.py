"""Element types."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Type:
    name: str
    dtype: np.dtype[Any]
    kind: str
    size: int
    lo: Any
    hi: Any

    def __repr__(self) -> str:
        return self.name

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"


def _define(name: str, stored_as: str | None = None) -> Type:
    dtype = np.dtype(stored_as or name)
    if dtype.kind in "iu":
        return Type(name, dtype, dtype.kind, dtype.itemsize, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    lo, hi = (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)
    return Type(name, dtype, dtype.kind, dtype.itemsize, lo, hi)


BOOL = _define("bool")
SIGNED = {size: _define(f"int{8 * size}") for size in (1, 2, 4, 8)}
UNSIGNED = {size: _define(f"uint{8 * size}") for size in (1, 2, 4, 8)}
I32, I64, U8, U16, U32, U64 = SIGNED[4], SIGNED[8], UNSIGNED[1], UNSIGNED[2], UNSIGNED[4], UNSIGNED[8]
F16, F32, F64 = _define("float16"), _define("float32"), _define("float64")
# An int64 that is taken never to overflow, so that ordinary algebra holds for it and it can be narrowed.
INDEX = _define("index", "int64")

BY_DTYPE = {each.dtype: each for each in (BOOL, *SIGNED.values(), *UNSIGNED.values(), F16, F32, F64)}
