"""Arithmetic on narrow integers that are packed side by side in 32-bit words."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.errors import TraceError
from ckw.ir.types import I32
from ckw.writer.operands import as_tile
from ckw.writer.tile import Tile, TileLike
from ckw.writer.ufunc import builtin


def _evaluate(a: NDArray[np.int32], b: NDArray[np.int32]) -> Any:
    return np.add(np.multiply(a << 16 >> 16, b << 16 >> 16), np.multiply(a >> 16, b >> 16))


_dot_pairs = builtin("dot_pairs", _evaluate)


def dot_pairs(a: TileLike, b: TileLike) -> Tile:
    """Takes each int32 as two int16s, and gives `a.low * b.low + a.high * b.high` as an int32, which wraps.

    It is one instruction on x86. To pack an int16 tile, write `.view(np.int32)`.

    >>> words = np.array([1, -2, 3, 4], np.int16).view(np.int32)
    >>> int(dot_pairs(words[0], words[1]))
    -5
    """
    left, right = as_tile(a), as_tile(b)
    if left.type is not I32 or right.type is not I32:
        raise TraceError(
            f"dot_pairs takes int32 words, not {left.dtype} and {right.dtype}; pack int16 tiles with .view(np.int32)"
        )
    return _dot_pairs(left, right)
