"""`qmatmul` on words that each hold two steps of the depth as int16s, which `dot_pairs` multiplies at once.

The zero points are applied afterwards, from the operands' sums, so a packed constant does not depend on them:
Σ(a - x)(b - y) = Σab - yΣa - x(Σb - y·depth), which holds in wrapping arithmetic too.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ckw.ir.types import kind_of
from ckw.ops.tiled import blocks, registers
from ckw.ops.tiled.extents import always, is_static
from ckw.ops.tiled.matmul import as_product
from ckw.ops.tiled.product import Factors, Index, Product, Shape
from ckw.writer import api as ckw

_WORD = np.dtype(np.int32)

# A number, a tensor of one element, or a vector, which may be a matrix's one row or column.
Parameter = ckw.Tile | ckw.Tensor


def wraps(scale: Any, dtype: np.dtype[Any]) -> bool:
    """Whether it is all plain int32 arithmetic, as NumPy's would be."""
    return scale is None and dtype == _WORD


def requantise(total: Any, bias: Any, scale: Any, zero: Any, dtype: np.dtype[Any]) -> Any:
    """From the sums to the result. It works on traced arrays and on tiles."""
    exact = _WORD if wraps(scale, dtype) else np.dtype(np.int64)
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


def _words(source: Factors) -> Factors:
    """Matrices half as deep, in which each word holds the elements of two neighbouring rows."""

    def read(batch: Index, row: Index, column: Index, shape: Shape, flipped: bool) -> ckw.Tile:
        both = source.read(batch, 2 * row, column, (2 * shape[0], shape[1]), flipped)
        if flipped:
            return both.astype(np.int16).view(_WORD)
        return both[0::2].astype(_WORD) & 0xFFFF | both[1::2].astype(_WORD) << 16

    return replace(source, read=read, rows=ckw.cdiv(source.rows, 2), dtype=_WORD)


def _packed(w: ckw.KernelWriter, source: Factors, name: str, keep: bool) -> tuple[Factors, ckw.Tensor]:
    """A stage that sums each column. With `keep`, it also saves the words, each column's side by side."""
    words, lanes = _words(source), w.target.vector_width(_WORD)
    sums = w.scratch(_WORD, (source.count, source.columns), name=f"{name}_sums")
    kept = w.scratch(_WORD, (source.count, source.columns, words.rows), name=f"{name}_words") if keep else None
    down = source.column_major or always(source.columns, 1)
    shape = (lanes, 1) if down else (min(lanes, 8) if keep else 1, lanes * (1 if keep else 4))
    with w.stage(f"sum_{name}"):
        batch, j = w.grid(source.count, ckw.cdiv(source.columns, shape[1]))
        total = w.var(ckw.zeros(shape[::-1] if down else shape[1], _WORD))
        with w.loop(0, words.rows, shape[0]) as k:
            tile = words.read(batch, k, j * shape[1], shape, down)
            if kept:
                kept.store(tile if down else tile.T, (batch, j * shape[1], k))
            both = ckw.dot_pairs(tile, np.int32(0x10001))
            total += both if down else both.sum(axis=0, dtype=_WORD)
        sums.store(total.sum(axis=1, dtype=_WORD) if down else total, (batch, j * shape[1]))
    return Factors.of(kept).T if kept else words, sums


def _values(parameter: Parameter, first: Index, count: int) -> ckw.Tile:
    if isinstance(parameter, ckw.Tile):
        return parameter
    if always(parameter.size, 1):
        return parameter.load((0,) * parameter.ndim)
    # A dynamic vector may have just one element, for all.
    return parameter.merge(*range(parameter.ndim)).load(
        first, count, edge="fill" if is_static(parameter.size) else "clamp"
    )


def _add_pairs(acc: ckw.Tile, left: ckw.Tile, right: ckw.Tile) -> ckw.Tile:
    return acc + ckw.dot_pairs(left, right)


def pairs(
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
) -> None:
    plain, on_cpu = as_product(a, b, out), w.target.path == "cpu"
    left, row_sums = _packed(w, plain.left.T, "a", keep=on_cpu)
    right, column_sums = _packed(w, plain.right, "b", keep=False)
    rows_each = a.dim(-2) if a.ndim > 1 else 1  # A stack may have become one tall matrix.

    def store(batch: Index, row: Index, column: Index, tile: ckw.Tile) -> None:
        height, width = tile.shape
        x = ckw.stack([_values(a_zero, (row + at) % rows_each, 1).reshape(1) for at in range(height)]).astype(_WORD)
        y = _values(b_zero, column, width).astype(_WORD)
        a_sums = row_sums.load((plain.left_batch(batch), row), height).reshape(height, 1)
        b_sums = column_sums.load((plain.right_batch(batch), column), width) - y * ckw.array(a.dim(-1)).astype(_WORD)
        offset, factor, zero = (
            None if each is None else _values(each, column, width) for each in (bias, scale, out_zero)
        )
        plain.store(batch, row, column, requantise(tile - y * a_sums - x * b_sums, offset, factor, zero, dtype))

    product = Product(left.T, right, plain.count, _WORD, store, plain.left_batch, plain.right_batch, _add_pairs)
    if on_cpu:
        registers.multiply(w, product, packing)
    else:
        blocks.multiply(w, product)
