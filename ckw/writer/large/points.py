"""Loops over a tile, and the values of formulas at one step of such a loop."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ckw.cl.split import lane_stride
from ckw.ir import build
from ckw.ir.formulas import Extent, TileArray, lanes_for, moved, rebuilt
from ckw.ir.node import (
    ALONG,
    ARRAYED,
    DOWN,
    FREE,
    IN_TILE,
    LOADED,
    TRUE,
    ZERO,
    Node,
    const,
    index,
    iota,
    postorder,
    symbol,
)
from ckw.ir.ops import Op
from ckw.ir.statements import Access, Load, Loop, Read, Statement, Store, Variable
from ckw.ir.types import Type
from ckw.writer.large.plan import Plan
from ckw.writer.large.runs import covering_runs


class Code:
    """The statements that are being written, and what has been computed by them."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.out: list[Statement] = []
        self.arrays: dict[Node, TileArray] = {}
        self.known: dict[Node, Node] = {}  # What stands for each expression that has no coordinates left.
        self._steps: dict[Node, int] = {}  # Of each loop's counter.

    @contextmanager
    def block(self) -> Iterator[list[Statement]]:
        outer, self.out = self.out, []
        yield self.out
        self.out = outer

    @contextmanager
    def loop(self, name: str, stop: int, step: int = 1, unroll: bool = False) -> Iterator[Node]:
        if stop <= step:
            yield ZERO
            return
        counter = symbol(ZERO.type, name, within=(0, (stop - 1) // step * step), flags=IN_TILE)
        self._steps[counter] = step
        with self.block() as body:
            yield counter
        factor = -(-stop // step) if unroll else None
        self.out.append(Loop(counter, ZERO, index(stop), index(step), tuple(body), factor))

    @contextmanager
    def over(self, owner: object, extent: Extent, lanes: int | None = None) -> Iterator[Point]:
        """Loops in C order. Vectors run along the rows, or down a single column."""
        height, width = extent
        if width == 1:
            lanes = lanes or lanes_for(height)
            with self.loop("row", height, lanes) as row:
                yield Point(self, owner, extent, build.add(row, iota(lanes)), ZERO)
        else:
            lanes = lanes or lanes_for(width)
            with self.loop("row", height) as row, self.loop("col", width, lanes) as column:
                yield Point(self, owner, extent, row, build.add(column, iota(lanes)))

    @contextmanager
    def overlapping(self, owner: object, extent: Extent) -> Iterator[Point]:
        """Like `over`, for work that may be done twice: a row's last vector ends at the edge, and needs no mask."""
        with self.over(owner, extent) as point:
            if extent[1] > point.lanes:
                first = build.minimum(build.take(point.column, [0]), index(extent[1] - point.lanes))
                first.hint = "start"
                point = Point(self, owner, extent, point.row, build.add(first, iota(point.lanes)))
            yield point

    def closed(self, root: Node) -> Node:
        """An expression with no coordinates, in terms of the elements that have been loaded."""
        known = self.known
        if not root.flags & ARRAYED:
            return root
        for node in postorder([root], known, lambda node: [each for each in node.args if each.flags & ARRAYED]):
            known[node] = rebuilt(node, tuple(known.get(each, each) for each in node.args))
        return known[root]

    def value_of(self, variable: Variable) -> Node:
        self.out.append(Read(value := symbol(variable.type, "value", variable.lanes, flags=LOADED), variable))
        return value

    def read(self, array: TileArray, offset: Node, type: Type, mask: Node = TRUE) -> Node:
        """What lies beyond a tile's edge is never used, so it needs no mask if it is inside the array."""
        if runs := covering_runs(array, offset, self._steps):
            vectors = [(self.read(array, run.offset, type), run) for run in runs]
            picks = {lane: (vector, place) for vector, run in vectors for lane, place in run.lanes.items()}
            return build.gather([picks[lane] for lane in range(offset.lanes)])
        inside = array.holds(offset)
        value = symbol(array.type, array.name, max(offset.lanes, 1 if inside else mask.lanes), flags=LOADED)
        self.out.append(Load(value, Access(array, offset, value.lanes, TRUE if inside else mask), const(array.type, 0)))
        return build.cast(value, type)

    def write(self, array: TileArray, offset: Node, value: Node, mask: Node = TRUE) -> None:
        self.out.append(Store(Access(array, offset, offset.lanes, mask), build.cast(value, array.type)))

    def update(self, store: Store) -> None:
        """A store of the author's. If it goes to an array, all of that has been written before."""
        array, offset = store.access.buffer, store.access.offset
        runs = covering_runs(array, offset, self._steps) if isinstance(array, TileArray) else []
        if not isinstance(array, TileArray) or not runs or store.access.mask is not TRUE:
            self.out.append(store)
            return
        for run in runs:
            old = self.read(array, run.offset, array.type)
            new = {place: (store.value, lane) for lane, place in run.lanes.items()}
            self.write(array, run.offset, build.gather([new.get(at, (old, at)) for at in range(run.offset.lanes)]))


class Point:
    """Some elements of a tile: one coordinate may be a vector, whose last lanes may lie beyond the edge."""

    def __init__(self, code: Code, owner: object, extent: Extent, row: Node, column: Node) -> None:
        self._code, self._owner, self.row, self.column = code, owner, row, column
        self.lanes = max(row.lanes, column.lanes)
        self.inside = build.all_of([build.less(row, index(extent[0])), build.less(column, index(extent[1]))])
        self._values: dict[Node, Node] = {}

    def give(self, formula: Node, value: Node) -> None:
        self._values[formula] = value

    def __call__(self, formula: Node, is_named: bool = True) -> Node:
        """A value that goes straight to an array of its name needs no other."""
        code, values = self._code, self._values

        def operands(node: Node) -> list[Node]:
            return [] if self._is_stored(node) else [each for each in node.args if each.flags & FREE]

        def value(node: Node) -> Node:
            return values[node] if node.flags & FREE else code.closed(node)

        for node in postorder([formula] if formula.flags & FREE else [], values, operands):
            if self._is_stored(node):
                array = code.arrays[node]
                at = self.row if node.flags & DOWN else ZERO, self.column if node.flags & ALONG else ZERO
                values[node] = code.read(array, array.offset(*at), node.type, self.inside)
            elif node.op is Op.COORDINATE:
                values[node] = self.row if node.flags & DOWN else self.column
            elif node.op is Op.ELEMENT:
                values[node] = self.element(node, value(node.args[1]), value(node.args[2]))
            else:
                values[node] = rebuilt(node, tuple(map(value, node.args)))
        if not is_named and formula.flags & FREE and values[formula].args:
            values[formula].hint = None
        return value(formula)

    def _is_stored(self, node: Node) -> bool:
        return node in self._code.plan.stored and node is not self._owner

    def element(self, node: Node, row: Node, column: Node) -> Node:
        code, source = self._code, node.args[0]
        if source in code.arrays and (node, self._owner) not in code.plan.in_place:
            return code.read(code.arrays[source], code.arrays[source].offset(row, column), node.type, self.inside)
        load = code.plan.loads[source]
        assert isinstance(load, Load)
        if isinstance(array := load.access.buffer, TileArray):
            return code.read(array, array.offset(row, column), node.type, self.inside)
        offset, mask = (moved(each, row, column) for each in (load.access.offset, load.access.mask))
        fetched = self.load(load, offset, mask, row, column)
        fetched.hint = node.hint
        return fetched

    def load(self, load: Load, offset: Node, mask: Node, row: Node, column: Node) -> Node:
        """The elements of a whole load that are at these coordinates of its tile."""
        is_free_standing = not load.fill.flags & ARRAYED
        fill = moved(load.fill, row, column) if is_free_standing else self(load.fill)
        access = self.access(load.access, offset, mask, row, column)
        lanes = max(offset.lanes, access.mask.lanes, fill.lanes)
        value = symbol(load.symbol.type, load.symbol.arg, lanes, flags=LOADED)
        self._code.out.append(Load(value, replace(access, lanes=value.lanes), fill))
        return value

    def access(self, whole: Access, offset: Node, mask: Node, row: Node, column: Node, stream: bool = False) -> Access:
        """A mask costs a run of neighbours next to nothing. Any other access asks for an interior."""
        interior = TRUE
        if (stream or lane_stride(offset) not in (0, 1)) and not whole.interior.flags & ARRAYED:
            ends = [[build.take(each, [lane]) for each in (row, column)] for lane in (0, self.lanes - 1)]
            inside = build.take(self.inside, [self.lanes - 1]) if stream else TRUE
            interior = build.all_of([*(moved(whole.interior, *end) for end in ends), inside])
        mask = build.all_of([mask, self.inside])
        return Access(whole.buffer, offset, self.lanes, mask, interior, location=whole.location)

    def write(self, array: TileArray, value: Node) -> None:
        """To an array of the loop's own extent, padding and all."""
        self._code.write(array, array.offset(self.row, self.column), value)
