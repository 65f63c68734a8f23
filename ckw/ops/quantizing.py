"""`ckw.quantize`, and the products that read its weights as they are packed."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion.api import operator
from ckw.fusion.tracing.quantized import packed_form
from ckw.fusion.tracing.trace import active
from ckw.ir.types import kind_of
from ckw.ops.checks import Array
from ckw.ops.products import matmul
from ckw.ops.tiled import weights
from ckw.runtime.api import Constant, constant
from ckw.runtime.device import driver
from ckw.runtime.launch.entry import to_host
from ckw.runtime.values.arguments import normalise
from ckw.runtime.values.quantized import Packing, Quantized

_LARGEST = 2.0**127  # A scale is rounded up, and its multiples must stay finite.


def _is_int(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def quantize(w: Any, bits: int = 8, group: int = 32, *, axis: int = 0) -> Quantized:
    """A constant float32 matrix near `w`, stored as integers of 8 or 4 bits with a scale for each `group` along `axis`.

    In fused functions and `ops.matmul`, `@` reads it as it is stored. Any other use sees its values.

    >>> q = quantize(np.float32([[7, 0.5], [-3.2, 3.5]]), bits=4)
    >>> np.asarray(q).tolist()
    [[7.0, 0.5], [-3.0, 3.5]]
    >>> matmul(np.float32([1, 1]), q)
    array([4., 4.], dtype=float32)
    """
    if active.get() is not None:
        raise ArgumentError(
            "ckw.quantize cannot be called in a fused function; call it once outside, and pass the result"
        )
    if not _is_int(bits) or bits not in (8, 4):
        raise ArgumentError(f"bits must be 8 or 4, but is {bits!r}")
    if not _is_int(group) or group < 1 or group * int(bits) % 8:
        raise ArgumentError(f"group must be a positive integer, and even with 4 bits, but is {group!r}")
    if not _is_int(axis) or not -2 <= axis < 2:
        raise ArgumentError(f"axis must be 0 or 1, but is {axis!r}")
    given = normalise(w, "w")
    matrix = to_host(given) if driver.is_device_array(given) else np.asarray(given)
    if matrix.ndim != 2 or kind_of(matrix.dtype) not in "fiu":
        raise ArgumentError(f"'w' is {matrix.dtype}{list(matrix.shape)}; expected a matrix of real numbers")
    if matrix.size and not -_LARGEST <= float(matrix.min()) <= float(matrix.max()) <= _LARGEST:
        raise ArgumentError("'w' has a NaN, an infinity or a value beyond 2**127, which cannot be quantized")
    matrix = matrix.T if axis % 2 else matrix
    rows, columns = matrix.shape
    packing = Packing(rows, columns, int(bits), min(int(group), max(rows + rows % 2, 2)))
    codes, scales = map(constant, packing.pack(matrix))
    codes.from_host = scales.from_host = (
        given.from_host if type(given) is Constant else not driver.is_device_array(given)
    )
    return Quantized(codes, scales, packing, bool(axis % 2))  # type: ignore[abstract]


def _values(codes: Array, scales: Array, layout: tuple[int, ...], flipped: bool) -> Array:
    values = Packing(*layout).values(codes, scales)
    return values.T if flipped else values


@operator
def quantized_matmul(a: Array, codes: Array, scales: Array, *, layout: tuple[int, ...], flipped: bool) -> Array:
    """`a` times a packed matrix, or its transpose. `layout` has the fields of its `Packing`."""
    return np.einsum("...k,kn->...n", a, _values(codes, scales, layout, flipped))


@quantized_matmul.gradient
def _by_the_transpose(g: Array, a: Array, codes: Array, scales: Array, *, layout: Any, flipped: bool) -> Any:
    return quantized_matmul(g, codes, scales, layout=layout, flipped=not flipped), None, None


@matmul.shortcut
def _as_packed(a: Array, b: Array) -> Array | None:
    dtype = np.result_type(a.dtype, b.dtype)
    if dtype not in (np.float32, np.float64):
        return None

    def times(x: Array, other: Array) -> Array:
        if (found := packed_form(other)) is None:
            return None
        return quantized_matmul(x.astype(dtype), found.codes, found.scales, layout=found.layout, flipped=found.flipped)

    if (product := times(a, b)) is not None:
        return product
    turned = times(b.mT if b.ndim > 1 else b, a.T)
    return turned.mT if turned is not None and b.ndim > 1 else turned


def _register(name: str, paths: tuple[str, ...]) -> None:
    def priority(a: Array, *_: Array, out: Array, layout: Any, flipped: bool) -> float:
        return 2 if weights.favourite(a.target, a.size // a.shape[-1], flipped) == name else 1

    quantized_matmul.implementation(name, paths=paths, priority=priority)(getattr(weights, name))


_register("streamed", ("cpu",))
_register("tiled", ("cpu",))
_register("blocked", ("gpu", "portable"))
_register("thin", ("gpu", "portable"))
