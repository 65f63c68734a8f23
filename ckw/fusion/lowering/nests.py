"""Loop nests: what one kernel stores, as scalar expressions of its loop variables."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckw.fusion import graph
from ckw.fusion.graph import DType, GraphNode, MicroOp, Shape, layouts
from ckw.fusion.graph.indices import Index, LoopVar, address, as_index, axis_vars
from ckw.fusion.graph.shapes import count
from ckw.fusion.lowering.ranges import capacity
from ckw.ir.sizes import Size, example


def typical(size: Size) -> int:
    """A count in the example, as a figure that heuristics can divide by."""
    return size if isinstance(size, int) else max(example(size), 1)


@dataclass(frozen=True, eq=False)
class Allocation:
    """`span` elements of memory. It is the kernel's tensor number `slot`, whose first element is `lead`, or scratch."""

    name: str
    dtype: DType
    span: Size
    slot: int | None = None
    lead: Size = 0
    constant: bool = False

    def __repr__(self) -> str:
        return self.name

    @property
    def typical_bytes(self) -> int:
        return typical(self.span) * self.dtype.itemsize


@dataclass(frozen=True)
class Place:
    """Where an array lies."""

    buffer: Allocation
    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def new(name: str, dtype: DType, shape: Shape, *models: Shape) -> Place:
        """A temporary whose axes lie in the order of these strides. It has room for the most that a local size is."""
        room = tuple(map(capacity, shape))
        return Place(Allocation(name, dtype, count(room)), shape, layouts.dense(room, *models))

    @staticmethod
    def over(buffer: Allocation, at: Index, variables: Sequence[LoopVar]) -> Place:
        """With one axis for each variable of a linear address."""
        shape, strides = tuple(var.size for var in variables), tuple(at.terms.get(var, 0) for var in variables)
        return Place(buffer, shape, strides, at.constant)

    def address(self, at: Sequence[Index]) -> Index:
        return address(at, self.strides, self.offset)

    def load(self, at: Sequence[Index]) -> GraphNode:
        return load(self.buffer, self.address(at))


def load(buffer: Allocation, at: Index) -> GraphNode:
    return graph.make(MicroOp.LOAD, buffer.dtype, (), (), buffer, (at,))


def fold(kind: str, over: Sequence[LoopVar], body: GraphNode) -> GraphNode:
    return graph.make(MicroOp.FOLD, body.dtype, (), (body,), (kind, tuple(over))) if over else body


@dataclass(frozen=True)
class Write:
    """The address names no element twice, unless it `scatters`. Then the value is marked by `Lands`."""

    buffer: Allocation
    address: Index
    value: GraphNode
    scatters: bool = False

    @property
    def target(self) -> GraphNode:
        return load(self.buffer, self.address)


@dataclass(frozen=True)
class Invocation:
    """An operator's implementation, with a Place, a scalar node or None for each input."""

    name: str
    implementation: Any
    inputs: tuple[Place | GraphNode | None, ...]
    options: Mapping[str, Any]
    shape: Shape
    dtype: DType


@dataclass(frozen=True, eq=False)
class Nest:
    """`rows` are independent. Within a row, every fold and every store that names them runs over all of `sweep`.

    With a `call`, the rows are the axes of an operator's result, and the stores are what becomes of it.
    """

    rows: tuple[LoopVar, ...]
    sweep: tuple[LoopVar, ...]
    stores: tuple[Write, ...]
    call: Invocation | None = None

    @functools.cached_property
    def roots(self) -> list[GraphNode]:
        return [node for store in self.stores for node in (*store.target.args, store.value)]

    @functools.cached_property
    def nodes(self) -> list[GraphNode]:
        return graph.postorder(self.roots)

    @functools.cached_property
    def loads(self) -> list[GraphNode]:
        return [node for node in self.nodes if node.op is MicroOp.LOAD]

    @functools.cached_property
    def operands(self) -> list[Allocation]:
        return [each.buffer for each in self.call.inputs if isinstance(each, Place)] if self.call else []

    @functools.cached_property
    def reads(self) -> list[Allocation]:
        return list(dict.fromkeys([*self.operands, *(node.arg for node in self.loads)]))

    @functools.cached_property
    def writes(self) -> list[Allocation]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    @functools.cached_property
    def levels(self) -> list[list[GraphNode]]:
        """The folds, in groups that need only earlier groups."""
        depth: dict[GraphNode, int] = {}
        for node in self.nodes:
            depth[node] = max((depth[each] for each in node.args), default=0) + (node.op is MicroOp.FOLD)
        folds = [node for node in self.nodes if node.op is MicroOp.FOLD]
        return [[node for node in folds if depth[node] == level + 1] for level in range(max(depth.values()))]

    @property
    def height(self) -> int:
        """The number of rows in the example, for heuristics."""
        return typical(count([var.size for var in self.rows]))

    @property
    def exact_length(self) -> Size:
        return count([var.size for var in self.sweep])

    @property
    def length(self) -> int:
        """That of a row in the example, for heuristics."""
        return typical(self.exact_length)

    @property
    def scatters(self) -> bool:
        return any(store.scatters for store in self.stores)

    @property
    def is_plain(self) -> bool:
        """Whether it has only the maps and folds that any kind of stage can do."""
        return self.call is None and not self.scatters

    @property
    def kind(self) -> str:
        """For the name of its stage."""
        return self.levels[0][0].arg[0] if self.levels else "scatter" if self.scatters else "map"

    @property
    def revisits(self) -> bool:
        """Whether it goes over a row more than once, or does more there than reduce it."""
        return len(self.levels) > 1 or any(map(self.swept, self.stores))

    def swept(self, store: Write) -> bool:
        return not store.address.vars.isdisjoint(self.sweep)

    def indices(self) -> Iterator[Index]:
        yield from (store.address for store in self.stores)
        yield from (index for node in self.nodes for index in node.indices)

    def substitute(self, values: Mapping[LoopVar, Index], rows: Sequence[LoopVar], sweep: Sequence[LoopVar]) -> Nest:
        """The same work over other variables."""
        new: dict[GraphNode, GraphNode] = {}
        targets = [store.target for store in self.stores]
        for node in graph.postorder([*targets, *self.roots]):
            if node.op is MicroOp.FOLD:
                new[node] = fold(node.arg[0], sweep, new[node.args[0]])
            else:
                new[node] = graph.rebuild(node, new, values)
        stores = [
            replace(store, address=new[target].indices[0], value=new[store.value])
            for store, target in zip(self.stores, targets, strict=True)
        ]
        return Nest(tuple(rows), tuple(sweep), tuple(stores), self.call)

    def replacing(self, values: Mapping[GraphNode, GraphNode]) -> Nest:
        """With other nodes in place of some."""
        new = dict(values)
        for node in graph.postorder(self.roots, values):
            new[node] = graph.rebuild(node, new)
        moved = (replace(x, address=graph.rebuild(x.target, new).indices[0], value=new[x.value]) for x in self.stores)
        return replace(self, stores=tuple(moved))

    def renamed(self, rows: Sequence[LoopVar], sweep: Sequence[LoopVar]) -> Nest:
        """Its variables regrouped, under the names that all nests use, so that equal work is one node."""
        new_rows, new_sweep = (
            [LoopVar(f"{stem}{number}", var.size) for number, var in enumerate(old)]
            for stem, old in (("i", rows), ("k", sweep))
        )
        if (self.rows, self.sweep) == (tuple(rows), tuple(sweep)) == (tuple(new_rows), tuple(new_sweep)):
            return self
        values = dict(zip([*rows, *sweep], map(as_index, [*new_rows, *new_sweep]), strict=True))
        return self.substitute(values, new_rows, new_sweep)


def call_nest(call: Invocation, place: Place) -> Nest:
    """It stores the result as it is."""
    rows = axis_vars(call.shape, "r")
    value = graph.make(MicroOp.RESULT, call.dtype, (), arg=call.name)
    return Nest(rows, (), (Write(place.buffer, place.address([*map(as_index, rows)]), value),), call)
