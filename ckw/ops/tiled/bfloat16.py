"""A product of bfloat16 matrices by `dot_bfloat16`, which is as accurate as one of their values in float32.

That function takes subnormals for zero. So each tile first looks at the least exponents in its rows and columns, and
if an operand or a sum could be subnormal, it multiplies the same words in float32.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ckw.ops.tiled import registers
from ckw.ops.tiled.matmul import as_product
from ckw.ops.tiled.product import Detour, Index, Shape, multiply_add
from ckw.ops.tiled.words import WORD, Survey, as_words, surveyed
from ckw.writer import api as ckw

# A number with the biased exponent e is a multiple of 2**(e - 134). Sums of multiples of 2**-126 are never subnormal.
_LEAST_EXPONENTS = 2 * 134 - 126


def _least_exponent(words: ckw.Tile) -> ckw.Tile:
    """Or one less than that. A zero wraps round to a large one."""
    low, high = ((half & 0x7FFF0000) - 1 for half in (words.view(np.uint32) << 16, words.view(np.uint32)))
    least: ckw.Tile = ckw.minimum(low, high) >> 23
    return least.view(WORD)


def _in_float32(acc: ckw.Tile, left: ckw.Tile, right: ckw.Tile) -> ckw.Tile:
    acc = multiply_add(acc, (left & -0x10000).view(np.float32), (right & -0x10000).view(np.float32))
    return multiply_add(acc, (left << 16).view(np.float32), (right << 16).view(np.float32))


def _by_pairs(acc: ckw.Tile, left: ckw.Tile, right: ckw.Tile) -> ckw.Tile:
    return ckw.dot_bfloat16(left, right, acc)


def pairs(w: ckw.KernelWriter, a: ckw.Tensor, b: ckw.Tensor, *, out: Any, packing: registers.Packing) -> None:
    plain, survey = as_product(a, b, out), Survey("min", _least_exponent)
    left, of_rows = surveyed(w, as_words(plain.left.T, a.dtype), survey, "a", keep=True)
    right, of_columns = surveyed(w, as_words(plain.right, b.dtype), survey, "b", keep=False)

    def is_faint(batch: Index, row: Index, column: Index, shape: Shape) -> ckw.Tile:
        x = of_rows.load((plain.left_batch(batch), row), shape[0], fill=255).min()
        y = of_columns.load((plain.right_batch(batch), column), shape[1], fill=255).min()
        return (x == 0) | (y == 0) | (x + y < _LEAST_EXPONENTS)

    detour = Detour(is_faint, _in_float32)
    registers.multiply(w, replace(plain, left=left.T, right=right, step=_by_pairs, words=True, detour=detour), packing)
