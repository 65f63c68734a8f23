"""`matmul`'s implementations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ckw.ir.types import computed_dtype
from ckw.ops.tiled import blocks, cores, registers, skinny
from ckw.ops.tiled.extents import always
from ckw.ops.tiled.product import Factors, Index, Product, unravel
from ckw.writer import api as ckw


def _broadcast(own: Sequence[int], stack: Sequence[int]) -> Callable[[Index], Index]:
    """From the number of a result's matrix to that of an operand's."""

    def number(batch: Index) -> Index:
        if always(math.prod(own), math.prod(stack)):
            return batch
        position: Index = 0
        lead = len(stack) - len(own)
        for coordinate, size, whole in zip(unravel(batch, stack)[lead:], own, stack[lead:], strict=True):
            at = 0 if always(size, 1) else coordinate if always(size, whole) else ckw.minimum(coordinate, size - 1)
            position = position * size + at
        return position

    return number


def as_product(a: ckw.Tensor, b: ckw.Tensor, out: Any) -> Product:
    """NumPy's rules: a vector is one row on the left and one column on the right, and stacks broadcast."""
    return product_of(a, Factors.of(b) if b.ndim > 1 else Factors.row(b).T, b.shape, out)


def product_of(a: ckw.Tensor, right: Factors, shape: Sequence[int], out: Any) -> Product:
    """The same for any right operand, which stands for an array of this `shape`."""
    rank = len(shape)
    if a.ndim > 2 and rank <= 2 and _evenly_spaced(a):  # One tall matrix makes better use of the right operand.
        a, out = a.merge(*range(a.ndim - 1)), out.merge(*range(a.ndim - 1))
    left = Factors.of(a) if a.ndim > 1 else Factors.row(a)
    stack = out.shape[: out.ndim - (a.ndim > 1) - (rank > 1)]

    def store(batch: Index, row: Index, column: Index, tile: ckw.Tile) -> None:
        at = unravel(batch, stack)
        if a.ndim > 1 and rank > 1:
            if tile.shape[1] == 1:
                out.store(tile[:, 0], (*at, row, column), axes=(out.ndim - 2,))
            else:
                out.store(tile, (*at, row, column))
        elif a.ndim > 1:
            out.store(tile[:, 0], (*at, row), where=column == 0)
        elif rank > 1:
            out.store(tile[0], (*at, column), where=row == 0)
        else:
            out.store(tile[0, 0], (), where=(row == 0) & (column == 0))

    left_batch, right_batch = (_broadcast(each[:-2], stack) for each in (a.shape, shape))
    return Product(left, right, math.prod(stack), computed_dtype(out.dtype), store, left_batch, right_batch)


def _evenly_spaced(a: ckw.Tensor) -> bool:
    """Whether the rows of all the matrices follow one another at one stride."""
    try:
        a.merge(*range(a.ndim - 1)).stride(0)
    except ckw.TraceError:
        return False
    return True


def tiled(w: ckw.KernelWriter, a: ckw.Tensor, b: ckw.Tensor, *, out: Any) -> None:
    registers.multiply(w, as_product(a, b, out), "item")


def packed(w: ckw.KernelWriter, a: ckw.Tensor, b: ckw.Tensor, *, out: Any) -> None:
    registers.multiply(w, as_product(a, b, out), "stage")


def blocked(w: ckw.KernelWriter, a: ckw.Tensor, b: ckw.Tensor, *, out: Any) -> None:
    blocks.multiply(w, as_product(a, b, out))


def on_cores(w: ckw.KernelWriter, a: ckw.Tensor, b: ckw.Tensor, *, out: Any) -> None:
    cores.multiply(w, as_product(a, b, out))


def thin(w: ckw.KernelWriter, a: ckw.Tensor, b: ckw.Tensor, *, out: Any) -> None:
    product = as_product(a, b, out)
    _, m, _, n = product.examples
    skinny.multiply(w, product if m <= n else product.T)
