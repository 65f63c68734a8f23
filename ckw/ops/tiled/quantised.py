"""`qmatmul` on words that each hold four steps of the depth as bytes, or two as int16s.

The zero points are applied afterwards, from the operands' sums, so a packed constant does not depend on them:
Σ(a - x)(b - y) = Σab - yΣa - x(Σb - y·depth), which holds in wrapping arithmetic too.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ckw.ir.types import kind_of
from ckw.ops.tiled import blocks, registers
from ckw.ops.tiled.extents import always, is_static
from ckw.ops.tiled.matmul import as_product
from ckw.ops.tiled.product import Index, Product, Step
from ckw.ops.tiled.words import WORD, Survey, as_words, surveyed
from ckw.writer import api as ckw

_TOP_BITS = 0x80808080 - 2**32

# A number, a tensor of one element, or a vector, which may be a matrix's one row or column.
Parameter = ckw.Tile | ckw.Tensor


def wraps(scale: Any, dtype: np.dtype[Any]) -> bool:
    """Whether it is all plain int32 arithmetic, as NumPy's would be."""
    return scale is None and dtype == WORD


def requantise(total: Any, bias: Any, scale: Any, zero: Any, dtype: np.dtype[Any]) -> Any:
    """From the sums to the result. It works on traced arrays and on tiles."""
    exact = WORD if wraps(scale, dtype) else np.dtype(np.int64)
    total = total if bias is None else total.astype(exact) + bias.astype(exact)
    if kind_of(dtype) == "f":
        wide = np.promote_types(dtype, np.float32)
        return (total.astype(wide) * (1 if scale is None else scale.astype(wide)) + zero.astype(wide)).astype(dtype)
    if scale is None:
        return (total.astype(exact) + zero.astype(exact)).astype(dtype, saturate=True)
    rounded = np.rint(total.astype(np.float32) * scale.astype(np.float32))
    if dtype.itemsize < 4:  # What survives the clamp is exact in float32.
        return (rounded + zero.astype(np.float32)).astype(dtype, saturate=True)
    whole = np.minimum(np.maximum(rounded, -(2.0**62)), 2.0**62).astype(np.int64, saturate=True)
    return (whole + zero.astype(np.int64)).astype(dtype, saturate=True)


def _values(parameter: Parameter, first: Index, count: int) -> ckw.Tile:
    if isinstance(parameter, ckw.Tile):
        return parameter
    if always(parameter.size, 1):
        return parameter.load((0,) * parameter.ndim)
    # A dynamic vector may have just one element, for all.
    return parameter.merge(*range(parameter.ndim)).load(
        first, count, edge="fill" if is_static(parameter.size) else "clamp"
    )


def _step(of_left: np.dtype[Any], of_right: np.dtype[Any]) -> Step:
    """For words that hold elements of these dtypes."""
    if of_left.itemsize == 2:
        return lambda acc, left, right: acc + ckw.dot_pairs(left, right)
    return lambda acc, left, right: ckw.dot_quads(left.view(f"{of_left.kind}4"), right.view(f"{of_right.kind}4"), acc)


def _sums(element: np.dtype[Any]) -> Survey:
    other = element if element.itemsize == 2 else _opposite(element)
    ones = np.ones(WORD.itemsize // other.itemsize, other).view(WORD)[0]
    return Survey("sum", lambda words: _step(element, other)(ckw.array(0, WORD), words, ckw.array(ones)))


def _opposite(byte: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.uint8 if byte == np.int8 else np.int8)


def multiply(
    w: ckw.KernelWriter,
    a: ckw.Tensor,
    b: ckw.Tensor,
    a_zero: Parameter,
    b_zero: Parameter,
    bias: Parameter | None,
    scale: Parameter | None,
    out_zero: Parameter,
    *,
    out: Any,
    dtype: np.dtype[Any],
    packing: registers.Packing,
    quads: bool,
) -> None:
    plain, on_cpu = as_product(a, b, out), w.target.path == "cpu"
    of_a, of_b = (each.dtype if quads else np.dtype(np.int16) for each in (a, b))
    # x86 multiplies bytes of opposite signs. Flipping their top bits moves those of `a` by 128, to the other sign.
    moved = (128 if of_a == np.int8 else -128) if quads and on_cpu and of_a == of_b else 0
    left, row_sums = surveyed(w, as_words(plain.left.T, of_a), _sums(of_a), "a", on_cpu, _TOP_BITS if moved else 0)
    right, column_sums = surveyed(w, as_words(plain.right, of_b), _sums(of_b), "b", keep=False)
    rows_each = a.dim(-2) if a.ndim > 1 else 1  # A stack may have become one tall matrix.

    def store(batch: Index, row: Index, column: Index, tile: ckw.Tile) -> None:
        height, width = tile.shape
        x = ckw.stack([_values(a_zero, (row + at) % rows_each, 1).reshape(1) for at in range(height)]).astype(WORD)
        y = _values(b_zero, column, width).astype(WORD)
        a_sums = row_sums.load((plain.left_batch(batch), row), height).reshape(height, 1)
        b_sums = column_sums.load((plain.right_batch(batch), column), width)
        total = tile - moved * b_sums - y * a_sums - x * (b_sums - y * ckw.array(a.dim(-1)).astype(WORD))
        offset, factor, zero = (
            None if each is None else _values(each, column, width) for each in (bias, scale, out_zero)
        )
        plain.store(batch, row, column, requantise(total, offset, factor, zero, dtype))

    step = _step(_opposite(of_a) if moved else of_a, of_b)
    product = Product(left.T, right, plain.count, WORD, store, plain.left_batch, plain.right_batch, step)
    if on_cpu:
        registers.multiply(w, product, packing)
    else:
        blocks.multiply(w, product)
