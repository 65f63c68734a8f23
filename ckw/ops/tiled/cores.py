"""The float16 product on the writer's group accumulator, which is tensor cores on the nvidia path.

Both operands are read along the depth, in asynchronous copies of 16 bytes that run several slabs ahead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ckw.ir.powers import power_of_two_above, power_of_two_below
from ckw.ir.sizes import example
from ckw.ops.tiled.extents import is_static
from ckw.ops.tiled.product import Factors, Index, Product, copy_rows
from ckw.writer import api as ckw

DTYPE = np.dtype(np.float16)
CHUNK = 8
_DEPTH = 64
# Groups that run together take this many rows of blocks, so that they share both operands in the cache.
_BAND = 8

# Where a chunk of an operand is: from (batch, row, k) to a tensor, coordinates in it, and whether the chunk exists.
Chunks = Callable[[Index, Index, Index], tuple[ckw.Tensor, tuple[Index, ...], Any]]


def _copied(w: ckw.KernelWriter, matrices: Factors, name: str) -> Chunks:
    copy = copy_rows(w, matrices, DTYPE, name, CHUNK)
    return lambda batch, row, k: (copy, (batch, row, k), None)


def _default_block(target: ckw.Target, product: Product) -> tuple[int, int, int]:
    """The rows and columns of a group's block, and the number of buffers."""
    count, m, _, n = product.examples
    BM, BN = (min(most, max(16, power_of_two_above(side))) for side, most in ((m, 128), (n, 128 << target.wgmma)))

    def buffers() -> int:
        return min(4, target.local_bytes // ((BM + BN) * (_DEPTH + CHUNK) * DTYPE.itemsize))

    def underfills() -> bool:
        return BM * BN > 64 * 64 and count * ckw.cdiv(m, BM) * ckw.cdiv(n, BN) < target.compute_units

    while BM * BN > 16 * 16 and (buffers() < 2 or underfills()):
        BM, BN = (BM // 2, BN) if BM > BN else (BM, BN // 2)
    return BM, BN, max(buffers(), 2)


def multiply(w: ckw.KernelWriter, product: Product, left: Chunks | None) -> None:
    """Writes the stages of a product. The left operand is copied first, unless `left` says where its chunks are."""
    (m, depth, n), defaults = product.sizes, _default_block(w.target, product)
    BM, BN = w.choice("BM", defaults[0], 64, 128, 256), w.choice("BN", defaults[1], 64, 128, 256)
    BUFFERS = w.choice("BUFFERS", defaults[2], 2, 3, 4)
    items = min(power_of_two_below(w.target.max_items), 256, max(32, BM * BN // 64, min(2 * BM, 4 * BN, BM * BN // 8)))
    sources = left or _copied(w, product.left, "rows"), _copied(w, product.right.T, "columns")
    band = max(size for size in range(1, _BAND + 1) if ckw.cdiv(example(m), BM) % size == 0)
    # PoCL 3.0 miscompiles the unrolled copies if their bounds are dynamic.
    may_unroll = not w.target.faulty_builtins or all(map(is_static, product.sizes))
    with w.stage("multiply"):
        batch, upper, within = w.groups(product.count, ckw.cdiv(m, BM * band), band * ckw.cdiv(n, BN))
        item = w.items(items)
        corner = (upper * band + within % band) * BM, within // band * BN
        batches = product.left_batch(batch), product.right_batch(batch)
        slabs = [w.operand(DTYPE, (BUFFERS, side, _DEPTH), name=name) for name, side in (("a", BM), ("b", BN))]

        def fetch(step: Index) -> None:
            with w.if_(step * _DEPTH < depth):
                for slab, source, number, top in zip(slabs, sources, batches, corner, strict=True):
                    chunks = slab.dim(1) * _DEPTH // CHUNK
                    unroll = may_unroll and chunks <= 8 * items
                    with w.loop(0, chunks, items, unroll=unroll) as first, w.if_(first + item < chunks):
                        row, k = (first + item) // (_DEPTH // CHUNK), (first + item) % (_DEPTH // CHUNK) * CHUNK
                        tensor, at, where = source(number, top + row, step * _DEPTH + k)
                        w.copy_async(slab, (step % BUFFERS, row, k), tensor, at, CHUNK, where)
            w.commit_copies()

        total = w.accumulator(*slabs)
        with w.loop(BUFFERS - 1) as step:
            fetch(step)
        with w.loop(ckw.cdiv(depth, _DEPTH)) as step:
            w.wait_copies(BUFFERS - 2)  # Slab `step` has arrived, and nobody still reads the one before it.
            fetch(step + BUFFERS - 1)
            total.add_product(step)
        for tile, row, column in total.tiles():
            product.store(batch, corner[0] + row, corner[1] + column, tile.reshape(1, -1))
