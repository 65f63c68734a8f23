"""Dot products of narrow numbers that are packed side by side in 32-bit words."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.errors import TraceError
from ckw.ir.ops import Function
from ckw.ir.types import F32, I32, U32, Type
from ckw.writer.operands import as_tile
from ckw.writer.tile import Tile, TileLike
from ckw.writer.ufunc import builtin, cast

Words = NDArray[np.int32]


def _of_pairs(a: Words, b: Words) -> Any:
    return np.add(np.multiply(a << 16 >> 16, b << 16 >> 16), np.multiply(a >> 16, b >> 16))


def _of_quads(signs: str, acc: Words, a: Words, b: Words) -> Any:
    def byte(word: Words, sign: str, at: int) -> Any:
        return word << 24 - at >> 24 if sign == "s" else word >> at & 255

    return np.add(acc, sum(byte(a, signs[0], at) * byte(b, signs[1], at) for at in range(0, 32, 8)))


def _of_bfloat16(acc: Words, a: Words, b: Words) -> Any:
    def flushed(bits: Any) -> Any:
        return (bits if bits & 0x7F800000 else bits & -(2**31)).view(np.float32)

    for x, y in ((a & -0x10000, b & -0x10000), (a << 16, b << 16)):  # float64 is wide enough to round only once.
        acc = np.float32(np.float64(flushed(x)) * flushed(y) + flushed(acc)).view(np.int32)  # type: ignore[assignment]
    return flushed(acc).view(np.int32)


_dot_pairs = builtin("dot_pairs", _of_pairs)
_QUADS = {
    signs: Function(f"dot_quads_{signs}", functools.partial(_of_quads, signs)) for signs in ("ss", "su", "us", "uu")
}
_dot_bfloat16 = builtin("dot_bfloat16", _of_bfloat16)


def _signs(*tiles: Tile) -> str:
    return "".join("u" if each.type.kind == "u" else "s" for each in tiles)


def _words(name: str, a: TileLike, b: TileLike, types: tuple[Type, ...], narrow: str) -> tuple[Tile, Tile]:
    def beside(word: Tile, other: Tile) -> Tile:
        return cast(word, other.type) if word.weak and word.type.is_integer and other.type in types else word

    left, right = beside(as_tile(a), as_tile(b)), beside(as_tile(b), as_tile(a))
    if left.type not in types or right.type not in types:
        raise TraceError(
            f"{name} takes {' or '.join(str(each.dtype) for each in types)} words, not {left.dtype} and {right.dtype}; "
            f"pack {narrow} tiles with .view(np.int32)"
        )
    return left, right


def _sum_so_far(name: str, acc: TileLike, type: Type) -> Tile:
    start = as_tile(acc)
    if start.type is not type and not (start.weak and np.can_cast(start.dtype, type.dtype, "same_kind")):
        raise TraceError(f"{name} adds to {type.dtype}, not to {start.dtype}; convert acc with .astype()")
    return cast(start, type)


def dot_pairs(a: TileLike, b: TileLike) -> Tile:
    """Takes each int32 as two int16s, and gives `a.low * b.low + a.high * b.high` as an int32, which wraps.

    It is one instruction on x86. To pack an int16 tile, write `.view(np.int32)`.

    >>> words = np.array([1, -2, 3, 4], np.int16).view(np.int32)
    >>> int(dot_pairs(words[0], words[1]))
    -5
    """
    return _dot_pairs(*_words("dot_pairs", a, b, (I32,), "int16"))


def dot_quads(a: TileLike, b: TileLike, acc: TileLike = 0) -> Tile:
    """Takes each int32 as four int8s, and each uint32 as four uint8s, and adds their four products to the int32 `acc`.

    It is exact, and the sum wraps. With VNNI it is one instruction if the signs differ, and two if not.

    >>> int(dot_quads(np.uint8([1, 2, 3, 255]).view(np.uint32)[0], np.int8([1, 1, 1, -1]).view(np.int32)[0], 1000))
    751
    """
    words = _words("dot_quads", a, b, (I32, U32), "int8")
    step = _QUADS[_signs(*words)]
    return builtin(step.name, step.evaluate)(
        _sum_so_far("dot_quads", acc, I32), *(each.view(np.int32) for each in words)
    )


def dot_bfloat16(a: TileLike, b: TileLike, acc: TileLike = 0) -> Tile:
    """Takes each int32 as two bfloat16s, and gives `fma(a.low, b.low, fma(a.high, b.high, acc))` in float32.

    Subnormal operands and sums count as zero, on every device, as they do for x86's instruction.

    >>> float(dot_bfloat16(np.int32(0x3F80_4000), np.int32(0x4040_4080), 0.5))  # 1 * 3 + 2 * 4 + 0.5
    11.5
    """
    start = _sum_so_far("dot_bfloat16", acc, F32).view(np.int32)
    return _dot_bfloat16(start, *_words("dot_bfloat16", a, b, (I32,), "bfloat16")).view(np.float32)


def interleaved(tile: Tile, axis: int = 0) -> Tile:
    """int32 words, each of which holds neighbours along an axis, the first in its low bits."""
    size = tile.dtype.itemsize
    bits, each = tile.view(f"u{size}"), 4 // size
    parts = [bits[(*[slice(None)] * axis, slice(at, None, each))] for at in range(each)]
    return functools.reduce(operator.or_, [part.astype(np.int32) << 8 * size * at for at, part in enumerate(parts)])


def as_quads(left: Tile, right: Tile) -> tuple[Tile, Tile, Function] | None:
    """The words of two matrices of bytes, and the step that multiplies them. None for any other product."""
    if not {left.dtype.char, right.dtype.char} <= {"b", "B"} or right.ndim != 2 or right.width == 1 or left.width % 4:
        return None
    return interleaved(left, left.ndim - 1), interleaved(right), _QUADS[_signs(left, right)]
