"""Whether a candidate's output is right."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.ir.arguments import element_type
from ckw.ir.records import members
from ckw.ir.types import BF16, F16, F32, F64, kind_of

Check = Callable[[NDArray[Any], NDArray[Any]], object]
UNWRITTEN = "unwritten"

# By the coarsest float among the arguments. They leave room for reordered sums of many thousand terms.
_TOLERANCES = {BF16: 3e-2, F16: 4e-3, F32: 1e-4, F64: 1e-11}
# NaNs that no arithmetic produces, so that an element left alone differs even from a NaN that was computed.
_NANS = {2: 0x7FA5, 4: 0x7FE5A5A5, 8: 0x7FFDA5A5A5A5A5A5}
_CHUNK = 2**18


def bits(array: NDArray[Any]) -> NDArray[Any]:
    """As unsigned integers, or as plain bytes if the elements have parts."""
    return array.view(f"{'V' if kind_of(array.dtype) in 'cV' else 'u'}{array.itemsize}")


def poison(dtype: np.dtype[Any]) -> Any:
    """The bits that fill an output before a candidate runs."""
    if dtype.kind == "c":
        dtype = np.dtype([(name, np.finfo(dtype).dtype) for name in ("real", "imag")])
    if dtype.names:
        record = np.full(dtype.itemsize, 0xA5, np.uint8).view(dtype)
        for name, member in members(dtype).items():
            bits(record[name])[...] = poison(member)
        return bits(record)[0]
    return _NANS[dtype.itemsize] if kind_of(dtype) == "f" else int.from_bytes(b"\xa5" * dtype.itemsize)


def tolerance(dtypes: Iterable[np.dtype[Any]]) -> float:
    each = (tolerance(members(x).values()) if x.names else _TOLERANCES.get(element_type(x).part, 0.0) for x in dtypes)
    return max((_TOLERANCES[F64], *each))


def converted(right: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """A reference's result in an output's dtype, or None if that would drop imaginary parts."""
    if right.dtype.kind == "c" and dtype.kind != "c":
        return None if (np.abs(right.imag) > _imaginary_noise(right, dtype)).any() else right.real.astype(dtype)
    return right.astype(dtype)


def _imaginary_noise(right: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    """What rounding may leave there, as after an inverse Fourier transform."""
    return tolerance([dtype, np.dtype(np.float32)]) * np.abs(right.real).max(initial=0, where=np.isfinite(right.real))


def _wrong(got: NDArray[Any], want: NDArray[Any], relative: float, typical: float) -> NDArray[np.bool_]:
    differs: NDArray[np.bool_] = bits(got) != bits(want)
    if kind_of(got.dtype) not in "fc" or not differs.any():
        return differs
    wide = np.promote_types(got.dtype, np.float32)
    with np.errstate(all="ignore"):
        allowed = relative * np.abs(want.astype(wide, copy=False)) + (
            relative * typical + float(element_type(got.dtype).finfo.tiny)
        )
        close = np.isfinite(want) & (np.abs(np.subtract(got, want, dtype=wide)) <= allowed)
    marked = (bits(got) == poison(got.dtype)) | (bits(want) == poison(got.dtype))
    differs &= marked | ~(close | (np.isnan(got) & np.isnan(want)))
    return differs


def difference(name: str, got: NDArray[Any], want: NDArray[Any], relative: float) -> str:
    """How two arrays differ, or "". A float may be off by `relative` times its own size plus a typical element's."""
    if want.dtype.names:
        by_field = (difference(f"{name}['{each}']", got[each], want[each], relative) for each in members(want.dtype))
        return next(filter(None, by_field), "")
    flat_got, flat_want, typical = got.reshape(-1), want.reshape(-1), 0.0
    if kind_of(want.dtype) in "fc":
        sample = np.abs(flat_want[:: want.size // 4096 | 1]).astype(np.float64)
        sample = sample[np.isfinite(sample) & (sample > 0)]
        typical = float(np.median(sample)) if sample.size else 0.0  # A mean would let one huge element excuse the rest.
    count, first = 0, 0
    for start in range(0, want.size, _CHUNK):
        wrong = _wrong(flat_got[start : start + _CHUNK], flat_want[start : start + _CHUNK], relative, typical)
        first = first if count else start + int(wrong.argmax())
        count += int(np.count_nonzero(wrong))
    if not count:
        return ""
    place = f"{name}[{', '.join(map(str, np.unravel_index(first, want.shape))) or '()'}]"
    extent = f"({count} of {want.size} elements differ)"
    if bits(flat_got)[first] == poison(got.dtype):
        return f"{place} was left {UNWRITTEN} {extent}"
    if bits(flat_want)[first] == poison(got.dtype):
        return f"{place} was written, and should have been left alone {extent}"
    got_text, want_text = (
        f"{each[first].item():.5g}" if kind_of(got.dtype) in "fc" else each[first] for each in (flat_got, flat_want)
    )
    return f"{place} is {got_text} and should be {want_text} {extent}"


@dataclass(frozen=True)
class Expected:
    """The right contents of the written arguments, by position. Any other argument must stay as it was."""

    outputs: Mapping[int, NDArray[Any]]
    relative: float

    def judge(
        self,
        got: Mapping[int, NDArray[Any]],
        before: Mapping[int, NDArray[Any]],
        names: Mapping[int, str],
        check: Check | None = None,
    ) -> str:
        """The reason to reject a candidate that wrote `got`, or ""."""
        for position in sorted({*self.outputs, *got}):
            name, actual = names[position], got.get(position, before[position])
            if position not in self.outputs:
                reason = difference(name, actual, before[position], 0.0)
            elif check is None:
                reason = difference(name, actual, self.outputs[position], self.relative)
            else:
                reason = _checked(check, name, actual, self.outputs[position])
            if reason:
                return reason
        return ""


def _checked(check: Check, name: str, got: NDArray[Any], want: NDArray[Any]) -> str:
    """The function gets copies, since it may well sort them in place. What both runs left alone is 0 in them."""
    untouched = (bits(got) == poison(got.dtype)) & (bits(want) == poison(got.dtype))
    try:
        verdict = check(*(np.where(untouched, np.zeros((), got.dtype), each) for each in (got, want)))
    except AssertionError as error:
        return f"check= refused '{name}': {' '.join(str(error).split())[:200]}"
    return "" if verdict is None or np.all(verdict) else f"check= refused '{name}'"  # type: ignore[call-overload]
