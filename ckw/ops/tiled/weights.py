"""Products with a quantized matrix, whose weights are unpacked as they are loaded."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ckw.ops.tiled import blocks, registers, skinny
from ckw.ops.tiled.matmul import product_of
from ckw.ops.tiled.product import Factors, Index, Product, Shape, copy_rows, even_piece
from ckw.runtime.values.quantized import PANEL, Packing
from ckw.writer import api as ckw

# Up to so many rows, unpacking the weights for each few rows is quicker than keeping them unpacked in the cache.
_STREAMED_ROWS = 24
_THIN_ROWS = 8
_AHEAD = 128  # So many lines of codes are on their way from memory.


def favourite(target: ckw.Target, rows: int, flipped: bool) -> str:
    if target.path == "cpu":
        return "streamed" if rows <= (_THIN_ROWS if flipped else _STREAMED_ROWS) else "tiled"
    return "thin" if rows <= _THIN_ROWS else "blocked"


class _Weights:
    """A packed matrix in a kernel, and the product that it is the right operand of."""

    def __init__(
        self, a: ckw.Tensor, codes: ckw.Tensor, scales: ckw.Tensor, *, out: Any, layout: tuple[int, ...], flipped: bool
    ) -> None:
        self.codes, self.scales, self.packing, self.flipped = codes, scales, Packing(*layout), flipped
        matrix = Factors(self._read, 1, self.packing.rows, self.packing.columns, np.dtype(np.float32), (PANEL, 1), 4)
        self.product = product_of(a, matrix.T if flipped else matrix, (self.packing.rows, self.packing.columns), out)

    def unpacked(self, panel: Index, byte: Index, column: Index, width: int) -> list[ckw.Tile]:
        """The codes of each row in a line of bytes."""
        found = self.packing.unpacked(self.codes.load((panel, byte, column), width))
        return [each.astype(self.product.dtype) for each in found]

    def scale(self, panel: Index, group: Index, column: Index, width: int) -> ckw.Tile:
        wide: ckw.Tile = self.packing.widened(self.scales.load((panel, group, column), width))
        return wide.astype(self.product.dtype)

    def prefetch_scales(self, panel: Index, group: Index) -> None:
        for column in (0, PANEL // 2):
            self.scales.prefetch((panel, group, column))

    def _read(self, batch: Index, row: Index, column: Index, shape: Shape, flipped: bool) -> ckw.Tile:
        """Products start a tile at a multiple of its width, or of a vector's, so no piece lies in two panels."""
        packing, piece = self.packing, math.gcd(shape[1], 16)

        def values(k: Index, j: Index) -> ckw.Tile:
            first, *others = self.unpacked(j // PANEL, k // packing.per_byte, j % PANEL, piece)
            codes = ckw.where(k % 2 == 0, first, others[0]) if others else first
            return codes * self.scale(j // PANEL, k // packing.group, j % PANEL, piece)

        starts = range(0, shape[1], piece)
        tile = ckw.stack([ckw.concatenate([values(row + k, column + j) for j in starts]) for k in range(shape[0])])
        return tile.T if flipped else tile


def _padded_rows(w: ckw.KernelWriter, product: Product, depth: int, multiple: int) -> Factors:
    """The left operand, with rows that can be read in whole groups or panels with no test."""
    if depth % multiple:
        return Factors.of(copy_rows(w, product.left, product.dtype, "rows", multiple))
    return registers.row_major(w, product.left, product.dtype, "rows")


def _down_panels(w: ckw.KernelWriter, weights: _Weights) -> None:
    """The groups lie along the depth. A work-item reads one panel from end to end, and scales each group's sums."""
    product, packing, lanes = weights.product, weights.packing, w.target.vector_width(weights.product.dtype)
    m, NR, lines = product.sizes[0], 4 * lanes, packing.group // packing.per_byte
    MR = even_piece(product.examples[1], 6 if w.target.vector_bytes == 64 else 2)
    left = _padded_rows(w, product, packing.rows, packing.group)
    # One row has too few sums to hide their latency, so neighbouring steps of the depth go to separate ones.
    chains = 2 if MR == 1 and packing.group % 2 == 0 else 1
    step = max(chains // packing.per_byte, 1)
    with w.stage("multiply"):
        batch, panel = w.grid(product.count, weights.codes.dim(0))
        with w.loop(0, m, MR) as top, w.loop(0, PANEL, NR) as j:
            total = w.var(ckw.zeros((MR, NR), product.dtype))
            with w.loop(weights.scales.dim(1)) as group:
                sums = [w.var(ckw.zeros_like(total)) for _ in range(chains)]
                weights.prefetch_scales(panel, group + ckw.cdiv(_AHEAD, lines))
                with w.loop(group * lines, (group + 1) * lines, step) as byte:
                    for at in range(step):
                        weights.codes.prefetch((panel, byte + at + _AHEAD, 0))
                    codes = [each for at in range(step) for each in weights.unpacked(panel, byte + at, j, NR)]
                    for k, line in enumerate(codes):
                        for r, row in enumerate(registers.tile_rows(top, MR, m)):
                            x = left.load(product.left_batch(batch), row, byte * packing.per_byte + k, (1, 1))[0, 0]
                            sums[k % chains][r] = product.step(sums[k % chains][r], x, line)
                total.set(product.step(total, sum(sums[1:], sums[0]), weights.scale(panel, group, j, NR)))
            product.store(batch, top, panel * PANEL + j, total)


def _across_panels(w: ckw.KernelWriter, weights: _Weights) -> None:
    """The groups lie across the depth. A work-item takes one group from each panel, and scales the left operand."""
    product, packing, lanes = weights.product, weights.packing, w.target.vector_width(weights.product.dtype)
    NC = math.gcd(packing.group, 16 if w.target.vector_bytes == 64 else 8)
    left, panels = _padded_rows(w, product, packing.columns, PANEL), weights.codes.dim(0)
    with w.stage("multiply"):
        batch, group = w.grid(product.count, weights.scales.dim(1))
        with w.loop(product.sizes[0]) as row, w.loop(group * packing.group, (group + 1) * packing.group, NC) as first:
            sums, byte = w.var(ckw.zeros((NC, lanes), product.dtype)), first // packing.per_byte
            with w.loop(panels) as panel:
                lines, later = range(NC // packing.per_byte), panel + ckw.cdiv(_AHEAD * packing.per_byte, NC)
                coming = byte + later // panels * len(lines)  # After the last panel come the next rows of the first.
                weights.prefetch_scales(panel, group + 1)
                with w.loop(0, PANEL, lanes) as j:
                    for at in range(ckw.cdiv(len(lines) * lanes, PANEL)):
                        weights.codes.prefetch((later % panels, coming + j * len(lines) // PANEL + at, 0))
                    x = left.load(product.left_batch(batch), row, panel * PANEL + j, (1, lanes))[0]
                    codes = ckw.stack([each for at in lines for each in weights.unpacked(panel, byte + at, j, lanes)])
                    sums.set(product.step(sums, x * weights.scale(panel, group, j, lanes), codes))
            product.store(batch, row, first, sums.sum(axis=1, dtype=product.dtype).reshape(1, NC))


def _implementation(write: Callable[[ckw.KernelWriter, _Weights], None]) -> Callable[..., None]:
    return lambda w, *inputs, **options: write(w, _Weights(*inputs, **options))


streamed = _implementation(lambda w, weights: (_across_panels if weights.flipped else _down_panels)(w, weights))
tiled = _implementation(lambda w, weights: registers.multiply(w, weights.product, "item"))
blocked = _implementation(lambda w, weights: blocks.multiply(w, weights.product))
thin = _implementation(lambda w, weights: skinny.multiply(w, weights.product))
