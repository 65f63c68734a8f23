"""The loops that fill an array, for each kind of array."""

from __future__ import annotations

import functools

from ckw.cl.target import Target
from ckw.ir import build, formulas
from ckw.ir.build import add, mul
from ckw.ir.formulas import Joined, Reduction, Scan, TileArray, lanes_for, padded
from ckw.ir.node import TRUE, ZERO, Node, const, index, iota
from ckw.ir.ops import Op
from ckw.ir.statements import Assign, If, Variable
from ckw.ir.types import BOOL, Type
from ckw.writer import rows
from ckw.writer.large.points import Code, Point

# A short formula is reduced into this many vectors at once, so that no step waits for the one before.
_CHAINS = 4
_SHORT = 5
_RUN = 32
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


class _Total:
    """A reduction in progress. A long sum of floats is taken in runs, so that its error grows far more slowly."""

    def __init__(self, code: Code, kind: str, type: Type, lanes: int, steps: int) -> None:
        self._code, self._combine, self._start = code, rows.combiner(kind), neutral(kind, type)
        self._latest = Variable(type, lanes, f"{kind}_so_far")
        in_runs = kind == "sum" and type.is_inexact and steps > 4 * _RUN
        self._earlier = [Variable(type, lanes, "earlier_runs")] if in_runs else []
        code.out += [Assign(each, self._start, declares=True) for each in (self._latest, *self._earlier)]

    def take_in(self, value: Node, wanted: Node, step: Node) -> None:
        code = self._code
        before = code.value_of(self._latest)
        code.out.append(Assign(self._latest, build.select(wanted, self._combine(before, value), before)))
        for earlier in self._earlier:
            with code.block() as flush:
                code.out += [Assign(earlier, self.value()), Assign(self._latest, self._start)]
            code.out.append(If(build.equal(build.mod(step, index(_RUN)), ZERO), tuple(flush)))

    def value(self) -> Node:
        return functools.reduce(self._combine, map(self._code.value_of, (*self._earlier, self._latest)))


def fill_reduced(code: Code, array: TileArray, node: Node, recipe: Reduction) -> None:
    (term,), (height, width), lanes = node.args, recipe.source, lanes_for(recipe.source[1])
    count = padded(width) // lanes
    is_short = term in code.plan.stored or len(formulas.open_nodes(term)) <= _SHORT
    if is_short and node.type is not BOOL and (1 not in recipe.axes or count >= 4 * _CHAINS):
        lanes *= max(chains for chains in range(1, _CHAINS + 1) if count % chains == 0)
    if 1 not in recipe.axes:
        with code.loop("col", width, lanes) as column:
            total, columns = _Total(code, recipe.kind, node.type, lanes, height), add(column, iota(lanes))
            with code.loop("row", height) as row:
                total.take_in(Point(code, node, recipe.source, row, columns)(term), TRUE, row)
            code.write(array, columns, total.value())
        return
    clear_padding(code, array)
    kept, steps = recipe.extent[1], padded(width) // lanes
    with code.loop("row", kept) as outer:
        total = _Total(code, recipe.kind, node.type, lanes, height // kept * steps)
        with code.loop("row", height // kept) as inner, code.loop("col", width, lanes) as column:
            point = Point(code, node, recipe.source, add(outer, inner), add(column, iota(lanes)))
            step = add(mul(inner, index(steps)), build.floordiv(column, index(lanes)))
            total.take_in(point(term), point.inside, step)
        code.write(array, outer, rows.reduce_lanes(total.value(), lanes, rows.combiner(recipe.kind)))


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
