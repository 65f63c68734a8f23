"""The matrix product of large tiles, in blocks whose sums stay in registers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ckw.cl.target import Target
from ckw.ir import build
from ckw.ir.build import add, mul
from ckw.ir.formulas import Product, ProductBy, TileArray, coordinates, element, lanes_for, padded
from ckw.ir.node import Node, index, iota
from ckw.ir.types import Type
from ckw.writer import rows
from ckw.writer.large.fills import neutral
from ckw.writer.large.points import Code, Point

_TALLEST = 12


def _even_part(count: int, most: int) -> int:
    """The size of block, up to `most`, that covers a count best: large, and with little overlap."""
    return min(range(1, min(max(most, 1), count) + 1), key=lambda size: -(-count // size) * (size + 1))


def _block(recipe: Product, type: Type, target: Target) -> tuple[int, int]:
    """The rows of sums to keep, and the vectors in each. On a CPU they take three quarters of the registers."""
    height, width = recipe.extent
    registers, across = (24, 4) if target.vector_bytes == 64 else (12, 2) if target.path == "cpu" else (16, 4)
    lanes = lanes_for(width)
    each = math.ceil(lanes * type.size / target.vector_bytes)
    count = _even_part(padded(width) // lanes, across * (2 if height == 1 else 1) // each)
    return _even_part(height, min(_TALLEST, registers // (count * each))), count


@contextmanager
def multiplying(code: Code, node: Node, owner: object, target: Target) -> Iterator[tuple[Point, Node]]:
    """Loops over a product. Gives a point that knows its value there, and whether that point is a new one.

    The last block of each axis ends at the edge, and so may repeat some of the one before.
    """
    recipe, (left, right, *start) = node.arg, node.args
    (height, width), depth, lanes = recipe.extent, recipe.depth, lanes_for(recipe.extent[1])
    by = recipe.step if isinstance(recipe, ProductBy) else None
    tall, across = _block(recipe, node.type, target)
    sums = TileArray.of("sums", node.type, (tall * across, lanes))

    with code.loop("left", padded(width), across * lanes) as edge, code.loop("top", height, tall) as top:
        corner = build.minimum(top, index(height - tall)), build.minimum(edge, index(padded(width) - across * lanes))

        @contextmanager
        def block() -> Iterator[tuple[Node, Point]]:
            with code.loop("at", tall * across, unroll=True) as at:
                row = add(corner[0], build.floordiv(at, index(across)))
                column = add(add(corner[1], mul(build.mod(at, index(across)), index(lanes))), iota(lanes))
                yield sums.offset(at, iota(lanes)), Point(code, owner, recipe.extent, row, column)

        with block() as (own, point):
            code.write(sums, own, point(start[0]) if start else neutral("sum", node.type))
        with code.loop("depth", depth) as step, block() as (own, point):
            a = Point(code, owner, (height, depth), point.row, step)(left)
            b = Point(code, owner, (depth, width), step, point.column)(right)
            code.write(sums, own, rows.multiply_add(a, b, code.read(sums, own, node.type), by))
        with block() as (own, point):
            point.give(element(node, *coordinates(recipe.extent)), code.read(sums, own, node.type))
            starts = zip((top, edge), corner, (point.row, build.take(point.column, [0])), strict=True)
            yield point, build.all_of(build.less_equal(due, at) for due, held, at in starts if held is not due)
