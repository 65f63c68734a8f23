"""The loops that fill an array, for each kind of array."""

from __future__ import annotations

import functools

from ckw.cl.target import Target
from ckw.ir import build, formulas
from ckw.ir.build import add, mul
from ckw.ir.formulas import Joined, Reduction, Scan, TileArray, lanes_for, padded
from ckw.ir.node import ZERO, Node, const, index, iota
from ckw.ir.ops import Op
from ckw.ir.statements import Assign, Variable
from ckw.ir.types import BOOL, Type
from ckw.writer import rows
from ckw.writer.large.points import Code, Point

# A short formula is reduced into this many vectors at once, so that no step waits for the one before.
_CHAINS = 4
_SHORT = 3
_LARGEST_SQUARE = 16


def fill_with(code: Code, array: TileArray, formula: Node) -> None:
    with code.over(formula, array.extent) as point:
        point.write(array, point(formula, is_named=False))


def fill_turned(code: Code, array: TileArray, formula: Node, target: Target) -> None:
    """A transpose, square by square. Each round interleaves the first half of a square's rows with the second."""
    height, width = array.extent
    side = min(lanes_for(height), lanes_for(width), max(4, target.vector_width(array.type.dtype)), _LARGEST_SQUARE)
    half, rounds, lane = side // 2, side.bit_length() - 1, iota(side)
    work = TileArray.of("turning", array.type, ((rounds + 1) * side, side))

    def line(number: Node, past: int = 0) -> Node:
        return work.offset(add(number, index(past)), lane)

    with code.loop("top", height, side) as top, code.loop("left", padded(width), side) as left:
        with code.loop("line", side, unroll=True) as number:
            point = Point(code, formula, array.extent, add(top, lane), add(left, number))
            code.write(work, line(number), point(formula))
        with code.loop("pair", rounds * half, unroll=True) as pair:
            first = add(pair, mul(build.floordiv(pair, index(half)), index(half)))
            both = [code.read(work, line(first, past), array.type) for past in (0, half)]
            for part, start in enumerate((0, half)):
                mixed = build.gather([(source, at) for at in range(start, start + half) for source in both])
                code.write(work, line(mul(pair, index(2)), side + part), mixed)
        with code.loop("line", side, unroll=True) as number:
            value, row = code.read(work, line(number, rounds * side), array.type), add(top, number)
            code.write(array, array.offset(row, add(left, lane)), value, _below(row, height, side))


def _below(row: Node, height: int, step: int) -> Node:
    return build.less(row, index(height if height % step else row.hi + 1))


def fill_table(code: Code, array: TileArray, node: Node) -> None:
    for number, row in enumerate(node.args):
        _write_row(code, array, index(number), code.closed(row))


def fill_by_row(code: Code, array: TileArray, node: Node) -> None:
    height = array.extent[0]
    with code.loop("row", height) as number:
        _write_row(code, array, number, Point(code, node, (height, 1), number, ZERO)(node.args[0]))


def _write_row(code: Code, array: TileArray, number: Node, row: Node) -> None:
    width, zero = array.extent[1], const(row.type, 0)
    value = build.gather([(row, lane) if lane < width else (zero, 0) for lane in range(padded(width))])
    code.write(array, array.offset(number, iota(padded(width))), value)


def fill_joined(code: Code, array: TileArray, node: Node, recipe: Joined) -> None:
    clear_padding(code, array)
    start = [0, 0]
    for formula, piece in zip(node.args, recipe.pieces, strict=True):
        with code.over(node, piece) as point:
            offset = array.offset(add(point.row, index(start[0])), add(point.column, index(start[1])))
            code.write(array, offset, point(formula), point.inside)
        start[recipe.axis] += piece[recipe.axis]


def clear_padding(code: Code, array: TileArray) -> None:
    """Whatever it held could be subnormal, or send a function down its slow way."""
    height, width = (1, array.extent[0]) if array.extent[1] == 1 else array.extent
    if padded(width) > width:
        with code.loop("row", height) as row:
            last = add(mul(row, index(padded(width))), index(padded(width) - lanes_for(width)))
            code.write(array, add(last, iota(lanes_for(width))), const(array.type, 0))


def neutral(kind: str, type: Type) -> Node:
    if kind in ("max", "min"):
        end = type.lo if kind == "max" else type.hi
        return const(type, complex(end, end) if type.kind == "c" else end)
    zero = {"f": -0.0, "c": complex(-0.0, -0.0)}.get(type.kind, 0)
    return const(type, 1 if kind in ("prod", "all") else zero)


def fill_reduced(code: Code, array: TileArray, node: Node, recipe: Reduction) -> None:
    (term,), (height, width), type = node.args, recipe.source, node.type
    combine, start, lanes = rows.combiner(recipe.kind), neutral(recipe.kind, type), lanes_for(width)
    count = padded(width) // lanes
    is_short = term in code.plan.stored or len(formulas.open_nodes(term)) <= _SHORT + 2
    if is_short and type is not BOOL and (1 not in recipe.axes or count >= 4 * _CHAINS):
        lanes *= max(chains for chains in range(1, _CHAINS + 1) if count % chains == 0)
    total = Variable(type, lanes, f"{recipe.kind}_so_far")

    def take_in(row: Node, column: Node) -> None:
        point = Point(code, node, recipe.source, row, add(column, iota(lanes)))
        value, before = point(term), code.value_of(total)
        step = combine(before, value)
        code.out.append(Assign(total, build.select(point.inside, step, before) if 1 in recipe.axes else step))

    if 1 not in recipe.axes:
        with code.loop("col", width, lanes) as column:
            code.out.append(Assign(total, start, declares=True))
            with code.loop("row", height) as row:
                take_in(row, column)
            code.write(array, add(column, iota(lanes)), code.value_of(total))
        return
    clear_padding(code, array)
    kept = recipe.extent[1]
    with code.loop("row", kept) as outer:
        code.out.append(Assign(total, start, declares=True))
        with code.loop("row", height // kept) as inner, code.loop("col", width, lanes) as column:
            take_in(add(outer, inner), column)
        code.write(array, outer, rows.reduce_lanes(code.value_of(total), lanes, combine))


def fill_scanned(code: Code, array: TileArray, node: Node, recipe: Scan) -> None:
    """Along a row, each vector is scanned by doubling steps, and then takes in the last lane of the one before."""
    (term,), (height, width), lanes = node.args, recipe.extent, lanes_for(recipe.extent[1])
    op, is_along = Op.ADD if recipe.kind == "sum" else Op.MUL, recipe.axis == 1
    # Unlike in a reduction, no product may fuse with the sum.
    combine = rows.combiner(recipe.kind) if node.type is BOOL else functools.partial(build.binary, op)
    total = Variable(node.type, 1 if is_along else lanes, f"{recipe.kind}_so_far")
    outer, inner = [("row", height, 1), ("col", width, lanes)][:: 1 if is_along else -1]
    with code.loop(*outer) as line:
        code.out.append(Assign(total, neutral(recipe.kind, node.type), declares=True))
        with code.loop(*inner) as step:
            row, column = (line, step) if is_along else (step, line)
            point = Point(code, node, recipe.extent, row, add(column, iota(lanes)))
            value = point(term)
            for gap in (2**power for power in range(lanes.bit_length() - 1) if is_along):
                longer = combine(build.take(value, [max(lane - gap, 0) for lane in range(lanes)]), value)
                value = build.gather([(longer if lane >= gap else value, lane) for lane in range(lanes)])
            taken_in = combine(code.value_of(total), value)
            # One times an infinite complex number is not that number.
            value = build.select(build.less(ZERO, step), taken_in, value) if node.type.kind == "c" else taken_in
            point.write(array, value)
            code.out.append(Assign(total, build.take(value, [lanes - 1]) if is_along else value))
