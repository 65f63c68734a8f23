"""Element types. Each has a form in which it is stored, and one in which it is computed."""

from __future__ import annotations

import functools
import importlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

SUPPORTED = "bool, an 8- to 64-bit integer, float16, bfloat16, float32, float64, complex64 or complex128"


@dataclass(frozen=True, eq=False, repr=False)
class Type:
    """`kind` is NumPy's letter, except that bfloat16 is an "f" like any other float."""

    name: str
    kind: str
    size: int
    lo: Any = -math.inf
    hi: Any = math.inf

    def __repr__(self) -> str:
        return self.name

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def is_inexact(self) -> bool:
        return self.kind in "fc"

    @functools.cached_property
    def part(self) -> Type:
        """That of its real part."""
        return (F32 if self is C64 else F64) if self.kind == "c" else self

    def with_part(self, part: Type) -> Type:
        """float32 or float64, or if this type is complex, a pair of them."""
        return (C64 if part is F32 else C128) if self.kind == "c" else part

    @property
    def _library(self) -> Any:
        """Importing ml_dtypes takes as long as all of ckw, so it waits for the first bfloat16."""
        return importlib.import_module("ml_dtypes") if self is BF16 else np

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int64 if self is INDEX else getattr(self._library, self.name))

    @functools.cached_property
    def finfo(self) -> Any:
        return self._library.finfo(self.dtype)

    @functools.cached_property
    def is_narrow(self) -> bool:
        """Whether it is a float that has no arithmetic of its own, and is only ever converted."""
        return self.kind == "f" and self.size < 4

    @functools.cached_property
    def computed(self) -> Type:
        """The type in which arithmetic on it is done, and its sums are kept."""
        return F32 if self.is_narrow else self

    @functools.cached_property
    def stored(self) -> Type:
        """The type that holds it in memory and in parameters. A narrow float is its bits, and a complex two parts."""
        return UNSIGNED[self.size] if self.is_narrow or self is BOOL else self.part

    def bits(self, value: float) -> int:
        """Those of the float of this type that is nearest to the value."""
        with np.errstate(over="ignore"):
            return int(self.dtype.type(value).view(UNSIGNED[self.size].dtype))


BOOL = Type("bool", "b", 1, 0, 1)
SIGNED = {n: Type(f"int{8 * n}", "i", n, -(256**n // 2), 256**n // 2 - 1) for n in (1, 2, 4, 8)}
UNSIGNED = {n: Type(f"uint{8 * n}", "u", n, 0, 256**n - 1) for n in (1, 2, 4, 8)}
I32, I64, U8, U16, U32, U64 = SIGNED[4], SIGNED[8], UNSIGNED[1], UNSIGNED[2], UNSIGNED[4], UNSIGNED[8]
F16, BF16, F32, F64 = (
    Type("float16", "f", 2),
    Type("bfloat16", "f", 2),
    Type("float32", "f", 4),
    Type("float64", "f", 8),
)
C64, C128 = Type("complex64", "c", 8), Type("complex128", "c", 16)
# An int64 that is taken never to overflow, so that ordinary algebra holds for it and it can be narrowed.
INDEX = Type("index", "i", 8, I64.lo, I64.hi)

BY_NAME = {each.name: each for each in (BOOL, *SIGNED.values(), *UNSIGNED.values(), F16, BF16, F32, F64, C64, C128)}


@functools.lru_cache(maxsize=256)
def find_type(dtype: np.dtype[Any]) -> Type | None:
    """That of a dtype in either byte order, if it is supported."""
    return BY_NAME.get(dtype.name)


def kind_of(dtype: np.dtype[Any]) -> str:
    """Use this, not `dtype.kind`, to ask whether a dtype is a float."""
    return (find_type(dtype) or dtype).kind


def computed_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return BY_NAME[dtype.name].computed.dtype if kind_of(dtype) == "f" else dtype
