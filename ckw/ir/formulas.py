"""A large tile is a *formula*: one scalar node that gives any element, in terms of that element's two coordinates.

So arithmetic, and broadcasting too, cost the same whatever the size. A formula reads other tiles as the ELEMENTs of an
*array*: a node that stands for a whole tile. That is the symbol of a load, or an ARRAY or RESULT that says how to fill
it. `ckw.writer.large.expand` turns all this into loops, and no later pass sees any of it.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.ir import build, poly
from ckw.ir.build import add, mul, rule
from ckw.ir.evaluate import constant_lanes
from ckw.ir.node import ALONG, ARRAYED, DEVICE, DOWN, FREE, LOADED, ZERO, Node, index, iota, postorder, symbol
from ckw.ir.ops import Function, Op
from ckw.ir.powers import power_of_two_above
from ckw.ir.statements import Access, Buffer
from ckw.ir.types import BOOL, I64, INDEX, U8, Type

# A tile's height and width. One with a single axis is a row.
Extent = tuple[int, int]

LANES = 16
# Above both of these, no processor has the registers for a tile.
MOST_VECTORS = 48
MOST_ELEMENTS = 256
# Up to this many vectors are shorter written out than as a loop.
FEW_VECTORS = 4
_MOST_IN_A_GROUP = 2**14  # Elements of one tile, in all of its work-items.

_coordinates: weakref.WeakValueDictionary[tuple[int, int], Node] = weakref.WeakValueDictionary()


@dataclass
class Sizing:
    """Which tiles count as large: none unless `allowed`, and then also those of these `heights`, however narrow.

    Those of a stage with several items in a group count only if `in_groups`.
    A trace notes the sides of the small tiles that it `copied` into arrays for a product, or out of them for a
    column. Had they been large from the start, its source would be shorter.
    """

    allowed: bool = True
    in_groups: bool = True
    heights: frozenset[int] = frozenset()
    copied: set[int] = field(default_factory=set)

    @contextmanager
    def applied(self) -> Iterator[Sizing]:
        token = _sizing.set(self)
        try:
            yield self
        finally:
            _sizing.reset(token)


_sizing: ContextVar[Sizing | None] = ContextVar("sizing", default=None)


# The work-items in a group of the stage that is being written.
group_size: ContextVar[int] = ContextVar("group_size", default=1)


def has_room(shape: Sequence[int]) -> bool:
    """A CPU keeps the arrays of a whole group at once, whereas it spills rows for one work-item at a time."""
    items, wanted = group_size.get(), sizing()
    return wanted.allowed and (items == 1 or (wanted.in_groups and items * math.prod(shape) <= _MOST_IN_A_GROUP))


def sizing() -> Sizing:
    return _sizing.get() or Sizing()


def written_out() -> AbstractContextManager[Sizing]:
    """Makes no new large tiles."""
    return Sizing(allowed=False).applied()


def extent(shape: Sequence[int]) -> Extent:
    *_, height, width = (1, 1, *shape)
    return height, width


def vectors(shape: Sequence[int]) -> int:
    """How many it takes to hold a tile by rows."""
    height, width = extent(shape)
    return height * -(-width // LANES)


def is_large(shape: Sequence[int]) -> bool:
    is_beyond_registers = math.prod(shape) > MOST_ELEMENTS and vectors(shape) > MOST_VECTORS
    return (is_beyond_registers or (len(shape) == 2 and shape[0] in sizing().heights)) and has_room(shape)


def is_tiny(shape: Sequence[int]) -> bool:
    return math.prod(shape) == 1 or (vectors(shape) <= FEW_VECTORS and not is_large(shape))


def lanes_for(length: int) -> int:
    """The width of the vectors that go along an axis."""
    return min(LANES, power_of_two_above(length))


def padded(length: int) -> int:
    return length + -length % lanes_for(length)


@dataclass(frozen=True)
class Whole:
    """An ARRAY that holds the formula that is its operand."""

    extent: Extent


@dataclass(frozen=True)
class Table:
    """An ARRAY whose operands are its rows."""

    extent: Extent


@dataclass(frozen=True)
class Joined:
    """An ARRAY whose operands are the formulas of its `pieces`, which follow each other along an axis."""

    extent: Extent
    axis: int
    pieces: tuple[Extent, ...]


@dataclass(frozen=True)
class Reduction:
    """A RESULT, in one row: its operand, of the extent `source`, reduced along these axes."""

    extent: Extent
    kind: str
    source: Extent
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Scan:
    """A RESULT: the running "sum" or "prod" of its operand along an axis."""

    extent: Extent
    kind: str
    axis: int


@dataclass(frozen=True)
class ByRow:
    """An ARRAY whose operand is any of its rows: a vector that depends on the row's coordinate."""

    extent: Extent


@dataclass(frozen=True)
class Product:
    """A RESULT: the matrix product of its first two operands, added to the third if there is one."""

    extent: Extent
    depth: int


@dataclass(frozen=True)
class ProductBy(Product):
    """One in which `step(sum, left, right)` adds each term."""

    step: Function


Recipe = Whole | Table | Joined | ByRow | Reduction | Scan | Product


@dataclass(frozen=True, eq=False, kw_only=True)
class TileAccess(Access):
    """One for each element of a tile, in C order. Its nodes are formulas, and the symbol that it loads is an array."""

    extent: Extent


@dataclass(frozen=True, eq=False, kw_only=True)
class TileArray(Buffer):
    """The private memory of a large tile. Its rows are padded to whole vectors, or if it is a column, its end is."""

    extent: Extent

    @staticmethod
    def of(name: str, type: Type, extent: Extent) -> TileArray:
        height, width = extent
        size = padded(height) if width == 1 else height * padded(width)
        return TileArray(name, {BOOL: U8, INDEX: I64}.get(type, type), "private", size=index(size), extent=extent)

    @property
    def length(self) -> int:
        assert self.size is not None
        return int(self.size.arg)

    @property
    def bytes(self) -> int:
        return self.length * self.type.size

    def holds(self, offset: Node) -> bool:
        return offset.lo >= 0 and offset.hi < self.length

    def offset(self, row: Node, column: Node) -> Node:
        return add(mul(row, index(padded(self.extent[1]))), column)

    def rename(self, name: str) -> None:
        """The author's name for a variable is learnt only after it is made."""
        object.__setattr__(self, "name", name)


def _coordinate(axis: int, size: int) -> Node:
    if size == 1:
        return ZERO
    node = _coordinates.get((axis, size))
    if node is None:
        node = Node(Op.COORDINATE, INDEX, 1, (), ("row", "column")[axis])
        node.flags, node.serial, node.lo, node.hi = (DOWN, ALONG)[axis], axis + 1, 0, size - 1
        node = _coordinates.setdefault((axis, size), node)
    return node


def coordinates(shape: Sequence[int]) -> tuple[Node, Node]:
    height, width = extent(shape)
    return _coordinate(0, height), _coordinate(1, width)


def array_symbol(type: Type, name: str) -> Node:
    return symbol(type, name, flags=LOADED | ARRAYED)


def element(array: Node, row: Node, column: Node) -> Node:
    return array if array.op is Op.CONST else build.make(Op.ELEMENT, array.type, (array, row, column))


def filled(recipe: Recipe, *operands: Node) -> Node:
    """The formula that reads a new array."""
    op = Op.RESULT if isinstance(recipe, Reduction | Scan | Product) else Op.ARRAY
    return element(build.make(op, operands[0].type, operands, recipe, 1), *coordinates(recipe.extent))


@rule(Op.ELEMENT)
def known_places_of_a_table(node: Node) -> Node | None:
    table, row, column = node.args
    if not isinstance(table.arg, Table) or row.flags or column.flags:
        return None
    places = zip(constant_lanes(row, node.lanes), constant_lanes(column, node.lanes), strict=True)
    return build.gather([(table.args[number], lane) for number, lane in places])


def open_nodes(formula: Node) -> list[Node]:
    """The part of a formula that depends on the coordinates, operands first."""
    roots = [formula] if formula.flags & FREE else []
    return postorder(roots, children=lambda node: [each for each in node.args if each.flags & FREE])


def is_indexing(node: Node) -> bool:
    """Whether it is arithmetic on coordinates, which is cheap, and which proofs about accesses must see through."""
    return node.type in (INDEX, BOOL) and not any(each.op is Op.ELEMENT for each in open_nodes(node))


def rebuilt(node: Node, args: tuple[Node, ...]) -> Node:
    new = node if args == node.args else build.rebuild(node, args)
    if new.hint is None and new.args and new.flags & ~FREE:
        new.hint = node.hint
    return new


def moved(formula: Node, row: Node, column: Node) -> Node:
    """The formula at other coordinates. Vectors of them give a vector."""
    new: dict[Node, Node] = {}
    for node in open_nodes(formula):
        if node.op is Op.COORDINATE:
            new[node] = row if node.flags & DOWN else column
        else:
            new[node] = rebuilt(node, tuple(new.get(each, each) for each in node.args))
    return new.get(formula, formula)


def row_of(formula: Node, number: int, width: int) -> Node:
    return moved(formula, index(number), iota(width))


def held(formula: Node, shape: Sequence[int]) -> Node:
    """The same formula, but one that costs little to evaluate again, or at other coordinates.

    One that the host can compute stays as it is, for Python may need its value.
    """
    if not formula.flags & FREE or not formula.flags & DEVICE or formula.op is Op.ELEMENT or is_indexing(formula):
        return formula
    return filled(Whole(own_extent(formula, extent(shape))), formula)


def own_extent(formula: Node, whole: Extent) -> Extent:
    """Without the axes along which it is only broadcast."""
    return whole[0] if formula.flags & DOWN else 1, whole[1] if formula.flags & ALONG else 1


def from_rows(rows: Sequence[Node], shape: Sequence[int]) -> Node:
    down, along = coordinates(shape)
    if all(row is rows[0] for row in rows):
        return _from_row(rows[0], along)
    if rows[0].type is INDEX and (step := _even_step(rows)) is not None:
        return add(_from_row(rows[0], along), mul(down, index(step)))
    if all(row.lanes == 1 for row in rows):
        return moved(filled(Table((1, len(rows))), build.pack(rows)), ZERO, down)
    return filled(Table(extent(shape)), *rows)


def _even_step(rows: Sequence[Node]) -> int | None:
    steps = {poly.as_constant(poly.combine(b.poly, a.poly, -1)) for a, b in itertools.pairwise(rows)}
    return steps.pop() if len(steps) == 1 else None


def _from_row(row: Node, along: Node) -> Node:
    if row.lanes == 1:
        return row
    wide = postorder([row], children=lambda node: [each for each in node.args if each.lanes > 1])
    if not all(each.op is Op.IOTA or (each.op in _ON_RAMPS and each.type in (INDEX, BOOL)) for each in wide):
        return filled(Table((1, row.lanes)), row)
    new: dict[Node, Node] = {}
    for node in wide:
        new[node] = rebuilt(node, tuple(new.get(each, each) for each in node.args)) if node.args else along
    return new[row]


_ON_RAMPS = frozenset(
    {Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.MIN, Op.MAX, Op.LT, Op.LE, Op.EQ, Op.NE, Op.AND, Op.OR, Op.NOT, Op.SELECT}
)


def evenly_spaced(numbers: NDArray[Any]) -> Node | None:
    """The formula of a tile of integers, if they change by one step down it and by another along it."""
    grid = numbers.reshape(extent(numbers.shape))
    first = int(grid[0, 0])
    down, along = (int(line[1]) - first if len(line) > 1 else 0 for line in (grid[:, 0], grid[0]))
    if max(abs(first), abs(down), abs(along)) > 2**32:
        return None
    rows, columns = np.indices(grid.shape, sparse=True)
    if not np.array_equal(grid, first + down * rows + along * columns):
        return None
    row, column = coordinates(grid.shape)
    return add(add(mul(row, index(down)), mul(column, index(along))), index(first))
