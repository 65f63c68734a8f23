"""Products with only a few rows, whose time goes into reading the right operand once, in the order that it lies in."""

from __future__ import annotations

from functools import partial

from ckw.ir.powers import power_of_two_below
from ckw.ops.tiled import registers
from ckw.ops.tiled.extents import capped
from ckw.ops.tiled.product import Index, Product, even_piece, in_parts
from ckw.writer import api as ckw

# The fewest elements of the right operand that are worth a core of a CPU, and the fewest steps worth a GPU's item.
_CORE_ELEMENTS = 2**16
_ITEM_STEPS = 32
# A GPU hides the wait for memory with about this many items on each compute unit.
_RESIDENT_ITEMS = 1024
# Sums are folded into a total this often, so that a long one stays accurate.
_FOLD_STEPS = 1024


def multiply(w: ckw.KernelWriter, product: Product) -> None:
    count, _, depth, n = product.examples
    if product.right.column_major or n == 1:
        _by_dots(w, product)
    elif w.target.path == "cpu":
        # Cores that share out short rows would each touch every page.
        parts = min(w.target.compute_units // count, depth * n // _CORE_ELEMENTS) if n <= 1024 else 1
        in_parts(w, product, parts, lambda part: registers.multiply(w, part, "none"))
    else:
        _by_rows(w, product)


def _by_dots(w: ckw.KernelWriter, product: Product) -> None:
    """Vectors run along the depth, and are summed at the end. On a GPU a team of items shares each sum."""
    (count, m, depth, n), target = product.examples, w.target
    lanes, on_cpu = target.vector_width(product.dtype), target.path == "cpu"
    accumulators = 16 if target.vector_bytes == 64 else 8
    MR = even_piece(m, 4)
    NC = min(n, w.choice("NC", power_of_two_below(min(accumulators // MR, 8 if on_cpu else 2)), 1, 2, 4, 8))
    team = (
        1
        if on_cpu
        else w.choice("TEAM", power_of_two_below(min(target.max_items, 128, depth / lanes / 4)), 32, 64, 256)
    )
    groups = count * ckw.cdiv(n, NC)
    if on_cpu:
        parts = min(target.compute_units // groups, depth * NC // _CORE_ELEMENTS)
    else:
        parts = min(target.compute_units * _RESIDENT_ITEMS // (groups * team), depth // (team * lanes * _ITEM_STEPS))

    def stage(part: Product) -> None:
        (m, length, n), stride = part.sizes, team * lanes
        left = part.left if part.left.steps[1] == 1 else registers.row_major(w, part.left, part.dtype, "rows")
        with w.stage("dots"):
            item: Index
            if on_cpu:
                (batch, j), item = w.grid(part.count, ckw.cdiv(n, NC)), 0
            else:
                (batch, j), item = w.groups(part.count, ckw.cdiv(n, NC)), w.items(team)
            with w.loop(0, m, MR) as top:
                total = w.var(ckw.zeros((MR * NC, lanes), part.dtype))
                with w.loop(0, length, stride * _FOLD_STEPS) as first:
                    acc = w.var(ckw.zeros_like(total))
                    with w.loop(first + item * lanes, ckw.minimum(first + stride * _FOLD_STEPS, length), stride) as k:
                        rows = left.read(part.left_batch(batch), top, k, (MR, lanes), False).astype(part.dtype)
                        columns = part.right.read(part.right_batch(batch), k, j * NC, (lanes, NC), True)
                        for column in range(NC * on_cpu):  # The next item's, since short columns end too soon.
                            part.right.prefetch(w, part.right_batch(batch), k, (j + 1) * NC + column, lanes)
                        acc += ckw.concatenate([row * columns.astype(part.dtype) for row in rows])
                    total += acc
                sums = total.sum(axis=1, dtype=part.dtype)
                if team > 1:
                    sums = w.group_reduce("sum", sums).astype(part.dtype)
                with w.if_(item == 0):
                    part.store(batch, top, j * NC, sums.reshape(MR, NC))

    in_parts(w, product, parts, stage)


def _by_rows(w: ckw.KernelWriter, product: Product) -> None:
    """Each item has one vector of columns, so a group reads whole rows. Splitting the depth makes enough items."""
    count, m, depth, n = product.examples
    MR, NR = even_piece(m, 8), capped(product.sizes[2], w.target.vector_width(product.dtype))
    items = count * ckw.cdiv(m, MR) * ckw.cdiv(n, NR)

    def stage(part: Product) -> None:
        m, length, n = part.sizes
        with w.stage("rows"):
            batch, i, j = w.grid(part.count, ckw.cdiv(m, MR), ckw.cdiv(n, NR))

            def left(row: Index, k: Index) -> ckw.Tile:
                return part.left.load(part.left_batch(batch), row, k, (1, 1))[0, 0].astype(part.dtype)

            def right(k: Index) -> ckw.Tile:
                return part.right.load(part.right_batch(batch), k, j * NR, (1, NR))[0].astype(part.dtype)

            acc = w.var(ckw.zeros((MR, NR), part.dtype))
            rows = [partial(left, row) for row in registers.tile_rows(i * MR, MR, m)]
            registers.accumulate(w, acc, length, rows, right)
            part.store(batch, i * MR, j * NR, acc)

    parts = min(w.target.compute_units * _RESIDENT_ITEMS // items, depth // _ITEM_STEPS, int(depth**0.5))
    in_parts(w, product, parts, stage)
