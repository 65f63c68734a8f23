"""What `check` can add to its verdict, where a right kernel may differ or a wrong one agree."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.ir.types import kind_of
from ckw.runtime.tuning.verification import bits, poison

Arrays = Mapping[int, NDArray[Any]]


def unwritten(outputs: Arrays, names: Mapping[int, str]) -> tuple[str, ...]:
    """The outputs that still hold poison. Bytes and shorts are left out, since real results may well equal theirs."""
    return tuple(
        names[position]
        for position, array in outputs.items()
        if (array.itemsize > 2 or kind_of(array.dtype) == "f") and (bits(array) == poison(array.dtype)).any()
    )


def excuse(got: Arrays, right: Arrays, arguments: Iterable[NDArray[Any]]) -> str:
    """How outputs that differ might both be right, or ""."""
    pairs = [(got[at], right[at]) for at in got if at in right and (bits(got[at]) != bits(right[at])).any()]
    if not pairs or any(each.dtype.names for each, _ in pairs):
        return ""
    if all(np.array_equal(np.sort(bits(a), axis=None), np.sort(bits(b), axis=None)) for a, b in pairs):
        return "these are the right values in another order; if any order will do, compare them with check="
    if all(kind_of(each.dtype) in "fc" for each, _ in pairs):
        with np.errstate(all="ignore"):
            error = np.max([np.abs(np.subtract(*pair, dtype=np.complex128)).max() for pair in pairs])
            if error <= max(_rounding(each) for each in arguments if kind_of(each.dtype) in "fc"):
                return "that may be only the rounding of a sum whose terms cancel; if so, set a tolerance with check="
    return ""


def _rounding(terms: NDArray[Any]) -> float:
    """About the most by which two orders of summing them differ, if they cancel. Sums are at least float32."""
    sizes = np.abs(terms.astype(np.promote_types(terms.dtype, np.float32)))
    return float(np.finfo(sizes.dtype).eps * np.nansum(sizes, dtype=np.float64))
