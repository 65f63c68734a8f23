"""NumPy's functions that take integers apart or together: flat positions, bits, and choices."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ckw.fusion.graph import INT64, shapes
from ckw.fusion.mistakes import BadValueError
from ckw.fusion.numpy.lengths import as_shape, size_operand
from ckw.fusion.numpy.makers import TABLE as MAKE
from ckw.fusion.tracing.array import result, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import static
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size


def _within(index: Any, size: Size, mode: str, what: str) -> Any:
    at, length = traced(index).astype(INT64, casting="same_kind"), size_operand(size)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode == "raise":
        current().raise_if(((at < 0) | (at >= length)).any().node, BadValueError, f"{what} is out of bounds")
        return at
    return at % length if mode == "wrap" else np.clip(at, 0, length - 1)


def _direction(order: str) -> int:
    if order not in ("C", "F"):
        raise ValueError("only 'C' or 'F' order is permitted")
    return 1 if order == "C" else -1


def _unravel_index(indices: Any, shape: Any, order: str = "C") -> Any:
    sizes, found = as_shape(shape)[:: -_direction(order)], []
    rest = _within(indices, shapes.count(sizes), "raise", "an index")
    for size in sizes[:-1]:
        rest, digit = np.divmod(rest, size_operand(size))
        found.append(digit)
    return (*found, result(rest.node))[:: -_direction(order)]


def _ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Any:
    sizes, parts = as_shape(dims), [*multi_index]
    if len(parts) != len(sizes):
        raise ValueError(f"parameter multi_index must be a sequence of length {len(sizes)}")
    total: Any = 0
    modes = [mode] * len(sizes) if isinstance(mode, str) else mode
    for part, size, own in [*zip(parts, sizes, modes, strict=True)][:: _direction(order)]:
        total = total * size_operand(size) + _within(part, size, own, "a coordinate")
    return total


def _choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Any:
    options = [*choices]
    at = _within(a, len(options), mode, "a choice")
    chosen = np.select([at == number for number in range(len(options))], options, options[0])
    return result(chosen.node, out)


def _shifts(bitorder: str) -> Any:
    if bitorder not in ("big", "little"):
        raise ValueError("'order' must be either 'little' or 'big'")
    return MAKE[np.arange](8, dtype=np.uint8)[:: -1 if bitorder == "big" else 1]


def _on_last_axis(function: Any, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    if axis is None:
        return function(a.ravel(), *args, **options)
    return np.moveaxis(function(np.moveaxis(a, axis, -1), *args, **options), -1, axis)


def _packbits(a: Any, bitorder: str = "big") -> Any:
    if a.dtype.kind not in "biu":
        raise TypeError("Expected an input array of integer or boolean data type")
    bits = np.pad(a != 0, [(0, 0)] * (a.ndim - 1) + [(0, -a.shape[-1] % 8)])
    return (bits.reshape(*a.shape[:-1], (a.shape[-1] + 7) // 8, 8) << _shifts(bitorder)).sum(-1, np.uint8)


def _unpackbits(a: Any, count: Any = None, bitorder: str = "big") -> Any:
    if a.dtype != np.uint8:
        raise TypeError("Expected an input array of unsigned byte data type")
    bits = (a[..., None] >> _shifts(bitorder) & 1).reshape(*a.shape[:-1], 8 * a.shape[-1])
    if count is not None and (extra := count - bits.shape[-1]) > 0:
        return np.pad(bits, [(0, 0)] * (a.ndim - 1) + [(0, static(extra))])
    return bits[..., :count]


TABLE: Table = {
    np.unravel_index: _unravel_index,
    np.ravel_multi_index: _ravel_multi_index,
    np.choose: _choose,
    np.packbits: functools.partial(_on_last_axis, _packbits),
    np.unpackbits: functools.partial(_on_last_axis, _unpackbits),
}
