"""The cpu path's matrix product: a work-item keeps a tile of the result in registers while it runs down the depth.

The right operand is read from panels one tile wide, and the left one straight from its rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from ckw.ir.sizes import example
from ckw.ops.tiled.extents import always, at_least_one, capped, is_static
from ckw.ops.tiled.product import Factors, Index, Product, Step, copy_rows, even_piece, multiply_add
from ckw.writer import api as ckw

# The part of a core's second-level cache that the panels in use may take.
_PANEL_BYTES = 2**18
# The most that a work-item keeps of unfinished sums.
_SUM_BYTES = 2**19
_STRIP_BYTES = 2**13
# The fewest tiles worth fetching a panel for, and worth packing one for.
_LEAST_TILES = 8
_PACKING_TILES = 128
_MOST_PREFETCHED_USES = 40
_MOST_PREFETCHED_SOURCE_USES = 128
_LEAST_SUMS = 12  # Vectors in a tile.

Packing = Literal["stage", "item", "none"]
Reader = Callable[[Index], ckw.Tile]


def accumulate(
    w: ckw.KernelWriter,
    acc: ckw.Var,
    depth: Index,
    left: Sequence[Reader],
    right: Reader,
    step: Step = multiply_add,
    columns: Index | None = None,
) -> None:
    """The inner loop: adds a number from each row on the left times a row on the right, `depth` times.

    If only so many `columns` are wanted, and they are few, it leaves the rest of the tile alone.
    """

    def loop(part: slice) -> None:
        with w.loop(depth, unroll=w.choice("UNROLL", 2, 1, 4)) as k:
            line = right(k)[part]
            for row, read in enumerate(left):  # Loading each number just before its use needs one register for all.
                acc[row, part] = step(acc[row, part], read(k), line)

    lanes = w.target.vector_width(acc.dtype)
    vectors = acc.shape[1] // lanes
    if columns is None or vectors < 2:
        return loop(slice(None))
    for number, width in enumerate(dict.fromkeys((lanes, vectors // 2 * lanes))):
        with (w.elif_ if number else w.if_)(columns <= width):
            loop(slice(width))
    with w.else_():
        loop(slice(None))
    return None


def columns_from(first: Index, columns: int) -> Index | None:
    """Those that remain, if they are dynamic, as the tile's width then suits only the example."""
    return None if is_static(columns) else columns - first


def tile_shape(
    w: ckw.KernelWriter, dtype: np.dtype[Any], sizes: Sequence[int], spare: int = 1, least: int = 1
) -> tuple[int, int]:
    """The register tile that covers a product's rows, depth and columns soonest, with `spare` registers left over.

    It is small enough for there to be `least` of them, unless that would leave it too few sums to keep a core busy.
    """
    lanes = w.target.vector_width(dtype)
    registers, (rows, _, columns) = 32 if w.target.vector_bytes == 64 else 16, map(example, sizes)
    if not all(map(is_static, sizes[1:])):  # The loop then comes in several forms, and the fullest tiles spill.
        registers -= registers // 16
    if dtype.kind == "c":  # Every value takes two.
        registers //= 2

    least = min(least, rows * -(-columns // lanes) // _LEAST_SUMS)

    def cost(shape: tuple[int, int]) -> tuple[int, float]:
        height, vectors = shape
        # Two multiplications or loads start in a cycle, and a sum takes four. A panel comes from the second cache.
        each = max(height * vectors / 2, (height + vectors) / 2, 4) + 0.25 * vectors + 0.12 * height
        count = -(-rows // height) * -(-columns // (vectors * lanes))
        return max(least - count, 0), count * each

    fitting = [
        (height, vectors)
        for height, vectors in itertools.product(range(1, 9), repeat=2)
        if height * vectors + (vectors if height > 1 else 0) + spare <= registers
    ]
    height, vectors = min(fitting, key=cost)
    return w.choice("MR", height, 4, 6, 8), lanes * w.choice("NV", vectors, 1, 2, 3, 4)


def tile_rows(top: Index, height: int, rows: Index) -> list[Index]:
    """A tile's row numbers. Those past the end repeat the last, which keeps tests out of the inner loop."""
    return [ckw.minimum(top + row, rows - 1) for row in range(height)]


def prefetch_next(
    w: ckw.KernelWriter, panels: ckw.Tensor, at: tuple[Index, ...], depth: int, use: Index, uses: int, k: Index
) -> None:
    """Fetches a share of the `depth` rows of a panel that follow those at `at`, which are used `uses` times.

    Otherwise the first use waits for memory, which idles during the rest.
    """
    if uses > _MOST_PREFETCHED_USES:
        return
    *outer, first, _ = at
    share, line = ckw.cdiv(panels.dim(-1), uses), w.target.line_bytes // panels.dtype.itemsize
    for offset in range(0, share, line):
        panels.prefetch((*outer, first + depth, (use * depth + k) * share + offset))


def row_major(w: ckw.KernelWriter, matrices: Factors, dtype: np.dtype[Any], name: str) -> Factors:
    """The matrices with contiguous rows of `dtype`, copied in a stage of their own unless they are so already."""
    if matrices.dtype == dtype and (matrices.steps[1] == 1 or always(matrices.columns, 1)):
        return matrices
    return Factors.of(copy_rows(w, matrices, dtype, name))


def _copy_panels(
    w: ckw.KernelWriter,
    source: Factors,
    at: tuple[Index, ...],
    panels: ckw.Tensor,
    to: tuple[Index, ...],
    count: Index,
    depth: Index,
) -> None:
    """Copies `depth` rows of `count` panels, in the order in which the source lies in memory."""
    (batch, top, left), (*outer, panel, first) = at, to
    width, height = panels.dim(-1), min(8, w.target.vector_width(panels.dtype)) if source.column_major else 1

    def copy(p: Index, k: Index, j: Index, piece: int) -> None:
        tile = source.load(batch, top + k, left + p * width + j, (height, piece))
        panels.store(tile, (*outer, panel + p, first + k, j))

    if source.column_major:
        piece = min(height, width)
        with w.loop(count) as p, w.loop(0, width, piece) as j, w.loop(0, depth, height) as k:
            copy(p, k, j, piece)
    else:
        with w.loop(depth) as k, w.loop(count) as p:
            copy(p, k, 0, width)


def pack(w: ckw.KernelWriter, source: Factors, width: int, dtype: np.dtype[Any]) -> ckw.Tensor:
    """A stage that copies matrices into panels of shape (matrix, panel, depth, width)."""
    panels = w.scratch(dtype, (source.count, ckw.cdiv(source.columns, width), source.rows, width), name="panels")
    run = 64 if source.column_major else 16
    if is_static(panels.size):  # Shorter runs, where there would be too few for the cores.
        run = min(run, max(8, panels.size // (width * w.target.compute_units) // 8 * 8))
    with w.stage("pack"):
        batch, k, p = w.grid(source.count, ckw.cdiv(source.rows, run), panels.dim(1))
        _copy_panels(w, source, (batch, k * run, p * width), panels, (batch, p, k * run), 1, run)
    return panels


@dataclass(frozen=True)
class Runs:
    """The left operand, as runs of `length` steps of the depth that lie side by side in memory.

    `read(batch, row, run, k)` loads step k of a run.
    """

    length: int
    read: Callable[[Index, Index, Index, Index], ckw.Tile]


def _plain_runs(w: ckw.KernelWriter, left: Factors, dtype: np.dtype[Any], length: int) -> Runs:
    left = row_major(w, left, dtype, "rows")
    return Runs(length, lambda batch, row, run, k: left.load(batch, row, run * length + k, (1, 1))[0, 0])


@dataclass(frozen=True)
class _Blocks:
    """A work-item has `MT` by `NP` tiles of `MR` by `NR`, and visits them all in each pass of `together` runs.

    With dynamic rows, `MT` is worked out for each call, and is at most `most`.
    """

    MR: int
    NR: int
    MT: Index
    NP: int
    together: int
    most: int


def _blocks(
    w: ckw.KernelWriter, product: Product, tile: tuple[int, int], length: int, KC: int, NP: int, packs: bool
) -> _Blocks:
    (count, m, depth, n), (MR, NR) = product.examples, tile
    length = example(length)
    tiles, panels = ckw.cdiv(m, MR), ckw.cdiv(n, NR)
    together = even_piece(ckw.cdiv(depth, length), KC // length)
    NP = even_piece(panels, NP)
    # Enough work-items to keep every core busy, and a count that they share evenly if there are only a few.
    cores, strips = w.target.compute_units, count * ckw.cdiv(panels, NP)
    one_pass = is_static(product.sizes[1]) and together * length >= depth
    most = 2 * tiles if one_pass else max(1, _SUM_BYTES // (MR * NP * NR * product.dtype.itemsize))
    # Small shares let a core that wakes early take work from the others, but each that packs has to pack again.
    wanted = min(
        ckw.cdiv(w.choice("SHARES", 16, 1, 4) * cores, strips), tiles // (_PACKING_TILES if packs else _LEAST_TILES)
    )
    blocks = max(ckw.cdiv(tiles, most), wanted)
    while blocks < tiles and -(blocks * strips) % cores * 16 > blocks * strips:
        blocks += 1
    MT = ckw.cdiv(tiles, blocks)
    if is_static(product.sizes[0]):
        return _Blocks(MR, NR, MT, NP, together, MT)
    # The rows are shared evenly among as many blocks, or among a multiple of that if they have grown.
    most, all_tiles = min(most, 2 * MT), ckw.cdiv(product.sizes[0], MR)
    share = ckw.cdiv(all_tiles, at_least_one(ckw.cdiv(all_tiles, most * blocks)) * blocks)
    return _Blocks(MR, NR, ckw.clip(share, 1, most), NP, together, most)


def multiply(w: ckw.KernelWriter, product: Product, packing: Packing, runs: Runs | None = None) -> None:
    """Writes the stages of a product. `runs` replaces the plain reading of its left operand.

    The panels are made by a "stage", whose result can be cached; by each "item" for itself, in its own cache; or
    "none" are, which pays if the right operand is used only a few times.
    """
    (count, m, depth, n), dtype, right = product.examples, product.dtype, product.right
    MR, NR = tile_shape(w, dtype, product.sizes, spare=1 if product.step is multiply_add else 3)
    cores = w.target.compute_units
    if packing == "stage":
        KC = _PANEL_BYTES // (NR * dtype.itemsize)
        # Short panels go together, so that rows are read and written once. Few rows leave cores to share the panels.
        NP = min(KC // depth, ckw.cdiv(n, NR * (cores if m < n else 1)))
    elif packing == "none":  # A few long rows at a time, which the prefetcher follows.
        KC, NP = (
            8 if m <= 2 else 16,
            min(_STRIP_BYTES // (NR * dtype.itemsize), ckw.cdiv(n * count, NR * cores)),
        )
    else:
        NP = min(512 // (NR * dtype.itemsize), ckw.cdiv(n * count, NR * cores))
        KC = _PANEL_BYTES // (max(NP, 2) * NR * dtype.itemsize)
    KC, NP = w.choice("KC", KC, KC // 2, KC * 2), w.choice("NP", max(NP, 1), 1, 2, 4, 8)
    length = even_piece(depth, KC, 8) if depth > KC else capped(product.sizes[1], KC)
    held = right.dtype if product.words else dtype
    runs = runs or _plain_runs(w, product.left, held, length)
    blocks = _blocks(w, product, (MR, NR), runs.length, KC, NP, packing == "item")
    shared = pack(w, right, NR, held) if packing == "stage" else None
    with w.stage("multiply"):
        _work_item(w, product, runs, blocks, shared, packing == "item")


def _work_item(
    w: ckw.KernelWriter, product: Product, runs: Runs, blocks: _Blocks, shared: ckw.Tensor | None, packs: bool
) -> None:
    (m, depth, n), dtype, (MR, NR, MT, NP, together, most) = product.sizes, product.dtype, vars(blocks).values()
    tiles, panels, run_count = ckw.cdiv(m, MR), ckw.cdiv(n, NR), ckw.cdiv(depth, runs.length)
    passes, pass_depth = at_least_one(ckw.cdiv(run_count, together)), together * runs.length
    batch, block, strip = w.groups(product.count, ckw.cdiv(tiles, MT), ckw.cdiv(panels, NP))
    w.items(1)
    left_batch, right_batch = product.left_batch(batch), product.right_batch(batch)
    held = product.right.dtype if product.words else dtype
    own = w.private(held, (NP, pass_depth, NR), name="panels") if packs else None
    sums = w.private(dtype, (most, NP, MR, NR), name="sums") if not is_static(passes) or passes > 1 else None
    here = ckw.minimum(NP, panels - strip * NP)

    def fetch_ahead(step: Index) -> None:
        """Asks for what is packed next, a little at each step. Rows of a wide matrix would evict one another."""
        uses = NP * (MT if is_static(MT) else ckw.cdiv(most, 2))
        is_far = product.right.column_major and example(depth * n) * held.itemsize > 2 * _PANEL_BYTES
        if is_far and is_static(pass_depth) and uses <= _MOST_PREFETCHED_SOURCE_USES:
            is_last = turn == passes - 1
            top, left = ckw.where(is_last, 0, turn + 1) * pass_depth, (strip + is_last) * NP * NR
            position = step * min(ckw.cdiv(NP * NR, uses), w.target.line_bytes // held.itemsize)
            product.right.prefetch(w, right_batch, top + position % pass_depth, left + position // pass_depth, 1)

    def right(p: Index, first: Index, k: Index) -> ckw.Tile:
        if own:
            fetch_ahead((i * NP + p) * pass_depth + first + k)
            return own.load((p, first + k, 0), NR)
        if shared:
            at = right_batch, strip * NP + p, turn * pass_depth, 0
            if NP == 1:
                prefetch_next(w, shared, at, pass_depth, i, MT if is_static(MT) else ckw.cdiv(most, 2), first + k)
            return shared.load((*at[:2], at[2] + first + k, 0), NR)
        row, column = turn * pass_depth + first + k, (strip * NP + p) * NR
        product.right.prefetch(w, right_batch, row + pass_depth, column, NR)
        return product.right.load(right_batch, row, column, (1, NR))[0].astype(held)

    with w.loop(passes) as turn:
        if own:
            rows = pass_depth if is_static(depth) else ckw.minimum(pass_depth, depth - turn * pass_depth)
            _copy_panels(w, product.right, (right_batch, turn * pass_depth, strip * NP * NR), own, (0, 0), here, rows)
        with w.loop(ckw.minimum(MT, tiles - block * MT)) as i, w.loop(here) as p:
            top = (block * MT + i) * MR
            acc = w.var(ckw.zeros((MR, NR), dtype))
            with w.loop(ckw.minimum(together, run_count - turn * together)) as number:
                run = turn * together + number
                left = [partial(runs.read, left_batch, row, run) for row in tile_rows(top, MR, m)]
                steps = ckw.minimum(runs.length, depth - run * runs.length)
                wanted = columns_from((strip * NP + p) * NR, n)
                add = partial(accumulate, w, acc, steps, left, partial(right, p, number * runs.length), columns=wanted)
                if product.detour is None:
                    add(product.step)
                else:
                    with w.if_(product.detour.is_needed(batch, top, (strip * NP + p) * NR, (MR, NR))):
                        add(product.detour.step)
                    with w.else_():
                        add(product.step)
            if sums:
                with w.if_(turn > 0):
                    acc += sums.load((i, p, 0, 0), (MR, NR))
                with w.if_(turn < passes - 1):
                    sums.store(acc, (i, p, 0, 0))
            with w.if_(turn == passes - 1):
                product.store(batch, top, (strip * NP + p) * NR, acc)
