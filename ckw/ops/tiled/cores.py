"""The float16 product on the writer's group accumulator, which is tensor cores on the nvidia path.

Both operands are read as they lie, in asynchronous copies of 16 bytes that run several slabs ahead.
"""

from __future__ import annotations

import numpy as np

from ckw.ir.powers import power_of_two_above, power_of_two_below
from ckw.ir.sizes import example
from ckw.ops.tiled.extents import is_static
from ckw.ops.tiled.product import Factors, Index, Product, copy_rows
from ckw.writer import api as ckw

DTYPE = np.dtype(np.float16)
_CHUNK = 8
_DEPTH = 64
# What one work-item can keep in registers.
_MOST_SUMS = 128
# Groups that run together take this many rows of blocks, so that they share both operands in the cache.
_BAND = 8


def _in_chunks(w: ckw.KernelWriter, matrices: Factors, name: str) -> Factors:
    """The matrices themselves if their memory is whole chunks, or else a padded copy in the same order."""
    if matrices.multiple % _CHUNK == 0:
        return matrices
    if matrices.column_major:
        return _in_chunks(w, matrices.T, name).T
    return Factors.of(copy_rows(w, matrices, DTYPE, name, _CHUNK))


def _default_block(target: ckw.Target, product: Product) -> tuple[int, int, int]:
    """The rows and columns of a group's block, and the number of buffers."""
    count, m, _, n = product.examples
    BM, BN = (min(most, max(16, power_of_two_above(side))) for side, most in ((m, 128), (n, 128 << target.wgmma)))

    def buffers() -> int:
        padding = 0 if target.nvidia >= 80 and min(BM, BN) >= _DEPTH else _CHUNK
        elements = sum(side * _DEPTH + padding * max(side, _DEPTH) for side in (BM, BN))
        return min(4, target.local_bytes // (elements * DTYPE.itemsize))

    def underfills() -> bool:
        return BM * BN > 64 * 64 and count * ckw.cdiv(m, BM) * ckw.cdiv(n, BN) < target.compute_units

    while BM * BN > 16 * 16 and (buffers() < 2 or underfills() or _MOST_SUMS * target.max_items < BM * BN):
        BM, BN = (BM // 2, BN) if BM > BN else (BM, BN // 2)
    return BM, BN, max(buffers(), 2)


def multiply(w: ckw.KernelWriter, product: Product) -> None:
    """Writes the stages of a product."""
    (m, depth, n), defaults = product.sizes, _default_block(w.target, product)
    BM, BN = w.choice("BM", defaults[0], 64, 128, 256), w.choice("BN", defaults[1], 64, 128, 256)
    BUFFERS = w.choice("BUFFERS", defaults[2], 2, 3, 4)
    items = min(power_of_two_below(w.target.max_items), 256, max(32, BM * BN // 64, min(2 * BM, 4 * BN, BM * BN // 8)))
    sources = _in_chunks(w, product.left, "rows"), _in_chunks(w, product.right.T, "columns")
    # A product that is still running keeps its buffer from the copies.
    pending = w.choice("PENDING", 1, 0) if w.target.wgmma and BUFFERS > 2 else 0
    ahead = BUFFERS - 1 - pending
    band = max(size for size in range(1, _BAND + 1) if ckw.cdiv(example(m), BM) % size == 0)
    # PoCL 3.0 miscompiles the unrolled copies if their bounds are dynamic.
    may_unroll = not w.target.faulty_builtins or all(map(is_static, product.sizes))
    with w.stage("multiply"):
        batch, upper, within = w.groups(product.count, ckw.cdiv(m, BM * band), band * ckw.cdiv(n, BN))
        item = w.items(items)
        corner = (upper * band + within % band) * BM, within // band * BN
        batches = product.left_batch(batch), product.right_batch(batch)
        slabs = [
            w.operand(DTYPE, (BUFFERS, _DEPTH, side), name, depth_first=True)
            if source.column_major
            else w.operand(DTYPE, (BUFFERS, side, _DEPTH), name)
            for name, side, source in zip("ab", (BM, BN), sources, strict=True)
        ]

        def fetch(step: Index) -> None:
            with w.if_(step * _DEPTH < depth):
                for slab, source, number, top in zip(slabs, sources, batches, corner, strict=True):
                    assert source.locate is not None
                    across, lines = slab.dim(2) // _CHUNK, slab.dim(1)
                    down, first = max(items // across, 1), item // across
                    with w.loop(0, lines, down, unroll=may_unroll and lines <= 16 * down) as start:
                        for left in range(0, across, items):
                            at = start + first, (left + item % across) * _CHUNK
                            row, k = at[::-1] if slab.depth_first else at
                            tensor, place, where = source.locate(number, top + row, step * _DEPTH + k)
                            w.copy_async(slab, (step % BUFFERS, *at), tensor, place, _CHUNK, where)
            w.commit_copies()

        total = w.accumulator(*slabs)
        with w.loop(ahead) as step:
            fetch(step)
        with w.loop(ckw.cdiv(depth, _DEPTH)) as step:
            w.wait_copies(ahead - 1)  # Slab `step` has arrived, and nobody still reads the buffer that is filled next.
            fetch(step + ahead)
            total.add_product(step, pending)
        for tile, row, column in total.tiles():
            product.store(batch, corner[0] + row, corner[1] + column, tile.reshape(1, -1))
