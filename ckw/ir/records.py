"""Record dtypes, which stand for OpenCL C's vectors and structs. Only hand-written source looks inside one."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ckw.ir.types import Type, find_type


@dataclass(frozen=True, eq=False, repr=False)
class Record(Type):
    layout: np.dtype[Any] = field(kw_only=True)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return self.layout


def members(dtype: np.dtype[Any]) -> dict[str, np.dtype[Any]]:
    """The dtype of each field's elements. The fourth lane that pyopencl gives a vector of three holds nothing."""
    names = dtype.names or ()
    return {name: dtype[name].base for name in (names[:3] if names == ("x", "y", "z", "padding0") else names)}


def alignment(dtype: np.dtype[Any]) -> int:
    """OpenCL C's: a vector, which pyopencl marks by a field `s0`, is aligned to its whole size."""
    if dtype.fields is None or "s0" in dtype.fields:
        return dtype.itemsize & -dtype.itemsize
    return max(map(alignment, members(dtype).values()))


def is_packed(dtype: np.dtype[Any]) -> bool:
    """Whether it lacks padding that a struct of these fields has in OpenCL C."""
    if dtype.fields is None:
        return False
    misplaced = (dtype.fields[name][1] % alignment(each) or is_packed(each) for name, each in members(dtype).items())
    return bool(any(misplaced) or dtype.itemsize % alignment(dtype))


@functools.lru_cache(maxsize=256)
def find_stored_type(dtype: np.dtype[Any]) -> Type | None:
    """As `find_type`, but also for a record of such types."""
    if not dtype.names:
        return find_type(dtype)
    if not all(map(find_stored_type, members(dtype).values())):
        return None
    return Record(str(dtype), "V", dtype.itemsize, layout=dtype.newbyteorder("="))
