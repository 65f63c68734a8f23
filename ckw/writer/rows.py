"""Algorithms on a tile's rows, each of which is one vector node."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from ckw.cl.split import chunks
from ckw.cl.target import MAX_LANES
from ckw.ir import across, build
from ckw.ir.node import DEVICE, Node
from ckw.ir.ops import Function, Op
from ckw.ir.types import BOOL

Combine = Callable[[Node, Node], Node]

_REDUCTIONS = {"sum": Op.ADD, "prod": Op.MUL, "max": Op.MAX, "min": Op.MIN, "any": Op.OR, "all": Op.AND}
REDUCTIONS = tuple(_REDUCTIONS)


def accumulate(total: Node, term: Node) -> Node:
    """A step in a sum of floats. A term that is a product need not be rounded first."""
    return build.make(Op.MULADD, term.type, (*term.args, total)) if term.op is Op.MUL else build.add(total, term)


def combiner(kind: str) -> Combine:
    def combine(a: Node, b: Node) -> Node:
        op = _REDUCTIONS[kind]
        if op is Op.ADD and a.type.kind == "f":
            return accumulate(b, a) if b.op is not Op.MUL and a.op is Op.MUL else accumulate(a, b)
        if a.type is BOOL:
            op = Op.OR if op in (Op.ADD, Op.MAX, Op.OR) else Op.AND
        return build.binary(op, a, b)

    return combine


def reduce_rows(rows: Sequence[Node], combine: Combine) -> Node:
    """Pairwise, which is more accurate than in a line and leaves the steps independent."""
    while len(rows) > 1:
        rows = [functools.reduce(combine, rows[at : at + 2]) for at in range(0, len(rows), 2)]
    return rows[0]


def reduce_lanes(row: Node, width: int, combine: Combine) -> Node:
    """Halves the widest piece until it is as narrow as the next, so that every step is on whole vectors."""
    pieces: dict[int, list[Node]] = {}
    for run in chunks(width):
        pieces.setdefault(len(run), []).append(build.take(row, run))
    for lanes in (16, 8, 4, 2):
        if lanes in pieces:
            total = reduce_rows(pieces[lanes], combine)
            halves = build.take(total, range(lanes // 2)), build.take(total, range(lanes // 2, lanes))
            pieces.setdefault(lanes // 2, []).insert(0, combine(*halves))
    return reduce_rows(pieces[1], combine)


def reduce_row(row: Node, width: int, kind: str) -> Node:
    """Bools are tested a vector at a time. Halving them would end in a branch for each lane."""
    if row.type is not BOOL or kind not in ("any", "all") or not row.flags & DEVICE:
        return reduce_lanes(row, width, combiner(kind))
    flipped = build.invert if kind == "all" else lambda node: node
    return flipped(across.any_lane([build.take(flipped(row), run) for run in chunks(width)]))


def transpose(rows: Sequence[Node], width: int) -> list[Node]:
    """Square blocks are turned by rounds of interleaving: n log n two-vector shuffles, not n * n single lanes."""
    side = math.gcd(len(rows), width, MAX_LANES)
    if side < 4:
        side = 1
    columns: list[list[tuple[Node, int]]] = [[] for _ in range(width)]
    for top in range(0, len(rows), side):
        for left in range(0, width, side):
            block = [build.take(row, range(left, left + side)) for row in rows[top : top + side]]
            for _ in range(side.bit_length() - 1):
                block = [
                    build.gather([(source, lane) for lane in range(start, start + side // 2) for source in pair])
                    for pair in zip(block[: side // 2], block[side // 2 :], strict=True)
                    for start in (0, side // 2)
                ]
            for column, turned in enumerate(block, left):
                columns[column] += [(turned, lane) for lane in range(side)]
    return [build.gather(column) for column in columns]


def multiply_add(a: Node, b: Node, total: Node | None, step: Function | None = None) -> Node:
    """`total + a * b`, or `step(total, a, b)`."""
    if total is not None and step is not None:
        return build.make(Op.CALL, total.type, (total, a, b), step)
    if total is not None and a.type.is_inexact:
        return build.make(Op.MULADD, a.type, (a, b, total))
    product = combiner("prod")(a, b)
    return product if total is None else combiner("sum")(total, product)
