"""The gpu path's matrix product: a work-group takes a block of the result, and each item a tile of it in registers.

Slabs of both operands pass through two local buffers. While one is multiplied, the next slab is already on its way
from global memory into registers, so there is one barrier for each.
"""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace

from ckw.ir.powers import power_of_two_above
from ckw.ops.tiled.product import Factors, Index, Product, in_parts, multiply_add
from ckw.writer import api as ckw

# The elements in one access. An item's tile is made of squares this wide, spread over the block, so that
# neighbouring items read neighbouring words of local memory.
_QUAD = 4
# A part of the depth shorter than this does not pay for its partial sums.
_LEAST_PART = 256


@dataclass(frozen=True)
class _Block:
    """`BM` by `BN` results for a group and `TM` by `TN` for an item, from slabs `BK` deep."""

    BM: int
    BN: int
    BK: int
    TM: int
    TN: int

    @property
    def items(self) -> int:
        return (self.BM // self.TM) * (self.BN // self.TN)

    @property
    def local_elements(self) -> int:
        return 2 * self.BK * (self.BM + self.BN + 2 * _QUAD)

    def groups(self, product: Product) -> int:
        count, m, _, n = product.examples
        return int(count * ckw.cdiv(m, self.BM) * ckw.cdiv(n, self.BN))


def _default_block(target: ckw.Target, product: Product) -> _Block:
    _, m, depth, n = product.examples
    size, most_items = product.dtype.itemsize, min(target.max_items, 256)

    is_plain = product.step is multiply_add  # A dot product of words may need registers to unpack them.

    def shaped(BM: int, BN: int) -> _Block:
        # 64 accumulators of 4 bytes fill an item's registers. A smaller block keeps its items and has smaller tiles.
        TM, TN = (8 if BM >= 128 else _QUAD), (8 if BN >= 128 and size <= 4 and is_plain else _QUAD)
        # With a deep slab beside so many, an item takes over 128 registers, and only half as many run at once.
        deepest = 8 if TM * TN == 64 else 16
        return _Block(BM, BN, min(deepest, max(_QUAD, power_of_two_above(depth))), TM, TN)

    def halved(block: _Block) -> _Block:
        return shaped(block.BM // 2, block.BN) if block.BM > block.BN else shaped(block.BM, block.BN // 2)

    block = shaped(*(min(128, max(_QUAD, power_of_two_above(side))) for side in (m, n)))
    while block.BM * block.BN > 64 * 64 and block.groups(product) < target.compute_units:
        block = halved(block)
    while block.items > most_items or (
        block.items > 1 and replace(block, BK=_QUAD).local_elements * size > target.local_bytes
    ):
        block = halved(block)
    while block.BK > _QUAD and block.local_elements * size > target.local_bytes:
        block = replace(block, BK=block.BK // 2)
    return block


class _Slabs:
    """One operand's way into local memory. It is seen as depth by width, and `first` is the block's first column."""

    def __init__(
        self, source: Factors, batch: Index, first: Index, shared: ckw.Tensor, item: Index, items: int
    ) -> None:
        self._source, self._batch, self._first, self._shared = source, batch, first, shared
        self._depth, self._width = shared.dim(1), shared.dim(2) - _QUAD
        run = 1 if source.multiple % _QUAD else _QUAD
        self._shape = (run, 1) if source.column_major else (1, run)
        # Neighbouring items fetch neighbouring runs of global memory. These are all powers of two.
        length, lines = (self._depth, self._width) if source.column_major else (self._width, self._depth)
        across = length // run
        starts = range(0, lines * across, items)
        places = [(item // across + start // across, (item % across + start % across) * run) for start in starts]
        self._places = [place[::-1] if source.column_major else place for place in places]

    def fetch(self, slab: Index) -> list[ckw.Tile]:
        top = slab * self._depth
        return [self._source.load(self._batch, top + k, self._first + j, self._shape) for k, j in self._places]

    def keep(self, runs: list[ckw.Tile], buffer: Index) -> None:
        for run, place in zip(runs, self._places, strict=True):
            self._shared.store(run, (buffer, *place), where=place[1] < self._width)

    def starts(self, position: Index, size: int) -> list[Index]:
        """Where the quads of an item's `size` columns start in the block."""
        return [position * _QUAD + start for start in range(0, self._width, self._width * _QUAD // size)]

    def line(self, buffer: Index, k: Index, starts: list[Index]) -> ckw.Tile:
        return ckw.concatenate([self._shared.load((buffer, k, start), _QUAD) for start in starts])


def multiply(w: ckw.KernelWriter, product: Product) -> None:
    """Writes the stages of a product. If it has too few blocks to fill the device, its depth is split as well."""
    default = _default_block(w.target, product)
    block = _Block(
        w.choice("BM", default.BM, 32, 64, 128, 256),
        w.choice("BN", default.BN, 32, 64, 128, 256),
        w.choice("BK", default.BK, 8, 16, 32),
        w.choice("TM", default.TM, 4, 8, 16),
        w.choice("TN", default.TN, 4, 8, 16),
    )
    w.require(block.BM >= block.TM and block.BN >= block.TN, "a block must hold at least one item's tile")
    parts = min(2 * w.target.compute_units // block.groups(product), product.examples[2] // _LEAST_PART)
    in_parts(w, product, parts, lambda part: _stage(w, part, block))


def _step(w: ckw.KernelWriter, product: Product, acc: ckw.Tile, down: ckw.Tile, along: ckw.Tile) -> ckw.Tile:
    if not w.target.nvidia or product.step is multiply_add:
        return product.step(acc, down.reshape(-1, 1), along)
    # LLVM splits a load whose lanes go to assembly, and joins it again only if they are all taken out at one place.
    xs, ys = ([w.var(each) for each in line] for line in (down, along))
    return ckw.stack([ckw.stack([product.step(acc[i, j], x, y) for j, y in enumerate(ys)]) for i, x in enumerate(xs)])


def _stage(w: ckw.KernelWriter, product: Product, block: _Block) -> None:
    (m, depth, n), (BM, BN, BK, TM, TN) = product.sizes, astuple(block)
    with w.stage("multiply"):
        batch, i, j = w.groups(product.count, ckw.cdiv(m, BM), ckw.cdiv(n, BN))
        item = w.items(block.items)
        # The padding keeps a transposing store's quads in different banks.
        a, b = (w.local(product.dtype, (2, BK, side + _QUAD), name=name) for name, side in (("a", BM), ("b", BN)))
        left = _Slabs(product.left.T, product.left_batch(batch), i * BM, a, item, block.items)
        right = _Slabs(product.right, product.right_batch(batch), j * BN, b, item, block.items)
        # A GPU reads local memory twice as fast if each two neighbouring items want the same row or the same column.
        pair, across = min(BM // TM, 2), BN // TN
        rows = left.starts(item // (pair * across) * pair + item % pair, TM)
        columns = right.starts(item // pair % across, TN)
        acc = w.var(ckw.zeros((TM, TN), product.dtype))
        for side in (left, right):
            side.keep(side.fetch(0), 0)
        w.barrier()
        # The last slab is fetched twice. Compilers move a product after the loop into the stores' tests, and spill.
        slabs = ckw.cdiv(depth, BK)
        with w.loop(slabs) as slab:
            ahead = [side.fetch(ckw.minimum(slab + 1, slabs - 1)) for side in (left, right)]
            with w.loop(BK, unroll=True) as k:
                acc.set(_step(w, product, acc, left.line(slab % 2, k, rows), right.line(slab % 2, k, columns)))
            for side, runs in zip((left, right), ahead, strict=True):
                side.keep(runs, (slab + 1) % 2)
            w.barrier()
        for r, row in enumerate(rows):
            for c, column in enumerate(columns):
                square = acc[r * _QUAD : (r + 1) * _QUAD, c * _QUAD : (c + 1) * _QUAD]
                product.store(batch, i * BM + row, j * BN + column, square)
