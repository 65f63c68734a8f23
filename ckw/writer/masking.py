"""Each lane its own way: turns branches and jumps on tiles into masks on the updates, stores and atomics under them.

This runs on a whole stage, because a lane that leaves a loop is also off in what was traced before its `break_`.
A loop that lanes leave one by one has a *gate*: variables that say which of them are still in it. So has the rest of a
stage, from where the first lane may return.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ckw.cl.split import chunks
from ckw.errors import Location, TraceError
from ckw.ir import build, formulas
from ckw.ir.across import any_lane
from ckw.ir.evaluate import constant_lanes
from ckw.ir.formulas import TileArray
from ckw.ir.node import LOADED, TRUE, Node, postorder, symbol
from ckw.ir.ops import Op
from ckw.ir.statements import (
    Alias,
    Assign,
    Atomic,
    Barrier,
    Block,
    Comment,
    Forever,
    If,
    Jump,
    Loop,
    Place,
    Raw,
    Read,
    Statement,
    Store,
    Variable,
    operands,
    walk,
    writes,
)  # fmt: skip
from ckw.ir.types import BOOL
from ckw.writer.large.arrays import Declaration, load_all, store_all
from ckw.writer.large.tile import reduced
from ckw.writer.probes import Probe
from ckw.writer.tile import Shape

# Up to this many operations for each statement cost less than a branch that skips them and is mispredicted.
_CHEAP = 8
_WHERE = "where lanes go their own ways"


@dataclass(frozen=True)
class Mask:
    """The lanes that are on. The default has all, whatever the shape."""

    rows: tuple[Node, ...] = (TRUE,)
    shape: Shape = ()
    is_formula: bool = False  # That of a large tile, in place of the rows.

    @property
    def formula(self) -> Node:
        return self.rows[0] if self.is_formula else formulas.from_rows(self.rows, self.shape)

    def row(self, number: int) -> Node:
        if self.is_formula:
            return formulas.row_of(self.formula, number, self.shape[-1])
        return self.rows[number if len(self.rows) > 1 else 0]

    def at(self, row: Node, column: Node) -> Node:
        """Its lanes at these coordinates: constants, or formulas."""
        if not self.is_formula and row.op is Op.CONST and not column.flags:
            return build.take(self.row(row.arg), constant_lanes(column, column.lanes))
        return formulas.moved(self.formula, row, column)

    def __and__(self, other: Mask) -> Mask:
        if self.is_formula or other.is_formula:
            both = build.all_of([self.formula, other.formula])
            return Mask((both,), np.broadcast_shapes(self.shape, other.shape), is_formula=True)
        count = max(len(self.rows), len(other.rows))
        rows = (build.all_of([self.row(number), other.row(number)]) for number in range(count))
        return Mask(tuple(rows), np.broadcast_shapes(self.shape, other.shape))

    def __invert__(self) -> Mask:
        return replace(self, rows=tuple(map(build.invert, self.rows)))

    def any(self) -> Node:
        if self.is_formula:
            return reduced("any", self.formula, formulas.extent(self.shape), (0, 1))
        return any_lane([build.take(row, run) for row in self.rows for run in chunks(row.lanes)])


@dataclass(frozen=True, eq=False, kw_only=True)
class LaneIf(If):
    """A branch that each lane takes for itself. Its `condition` says whether any does."""

    mask: Mask
    location: Location


class LanesOn(Alias):
    """Declared as true, it comes to hold which lanes of a row are on.

    A write that is computed from it has allowed for them already, so a scalar one needs no mask.
    """


def branch(test: Mask, location: Location, then: Block, otherwise: Block = ()) -> If:
    if not test.shape:
        return If(test.rows[0], then, otherwise)
    return LaneIf(test.any(), then, otherwise, mask=test, location=location)


@dataclass(frozen=True)
class Spot:
    """The part of a tile that a statement writes, by its coordinates."""

    shape: Shape
    row: Node
    column: Node
    location: Location
    is_masked: bool = False  # Whether it leaves out the lanes that are off by itself.


@dataclass(frozen=True)
class _Flags:
    """A mask that changes."""

    variables: tuple[Variable, ...]
    shape: Shape

    @staticmethod
    def declare(name: str, shape: Shape, start: Mask, out: list[Statement]) -> _Flags:
        if formulas.is_large(shape):
            array = TileArray.of(name, BOOL, formulas.extent(shape))
            out.append(store_all(array, start.formula, declares=True))
            return _LargeFlags((), shape, array)
        height = shape[0] if len(shape) == 2 else 1
        variables = [Variable(BOOL, shape[-1], f"{name}{number}" if height > 1 else name) for number in range(height)]
        out += [Assign(variable, start.row(number), declares=True) for number, variable in enumerate(variables)]
        return _Flags(tuple(variables), shape)

    def read(self, out: list[Statement]) -> Mask:
        reads = [Read(symbol(BOOL, "on", each.lanes, flags=LOADED), each) for each in self.variables]
        out += reads
        return Mask(tuple(read.symbol for read in reads), self.shape)

    def clear(self, lanes: Mask, out: list[Statement]) -> None:
        left = self.read(out) & ~lanes
        out += [Assign(variable, left.row(number)) for number, variable in enumerate(self.variables)]


@dataclass(frozen=True)
class _LargeFlags(_Flags):
    array: TileArray

    def read(self, out: list[Statement]) -> Mask:
        load, formula = load_all(self.array, BOOL)
        out.append(load)
        return Mask((formula,), self.shape, is_formula=True)

    def clear(self, lanes: Mask, out: list[Statement]) -> None:
        out.append(store_all(self.array, (self.read(out) & ~lanes).formula))


@dataclass(frozen=True)
class _Gate:
    """`going` has those of the `running` lanes that have not skipped the rest of the iteration."""

    running: _Flags
    going: _Flags
    exit: Jump


@dataclass(frozen=True)
class _Context:
    gates: tuple[_Gate, ...] = ()
    taken: Mask = Mask()  # The branches since the last gate.
    gated_loop: bool = False  # Whether the innermost loop has a gate.
    own: set[Place] | None = None  # Variables that need no mask, as no lane that is off will see them. None: all.

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(self.taken.shape, self.gates[-1].going.shape if self.gates else ())

    def active(self, out: list[Statement]) -> Mask:
        return self.gates[-1].going.read(out) & self.taken if self.gates else self.taken


@dataclass(frozen=True)
class _Exit:
    """A jump out of a block, with the shape of the lanes that decide on it, and where they do."""

    kind: str
    shape: Shape
    location: Location | None


def mask_lanes(body: Block, spots: Mapping[Statement, Spot]) -> Block:
    """A stage's body with no `LaneIf` in it."""
    if not any(isinstance(statement, LaneIf) for statement in walk(body)):
        return body
    masker = _Masker(spots)
    first = next((at for at, each in enumerate(body) if _widest(_exits((each,)))), len(body))
    out = list(masker.block(body[:first], _Context()))
    if first < len(body):
        alive = _Flags.declare("alive", _widest(_exits(body[first:])), Mask(), out)
        gate = _Gate(alive, alive, Jump("return"))
        out += masker.block(body[first:], _Context((gate,)), gate)
    return tuple(out)


def _meet(shape: Shape, other: Shape, location: Location | None) -> Shape:
    try:
        return np.broadcast_shapes(shape, other)
    except ValueError:
        raise TraceError(
            f"lanes of shape {other} are among lanes of shape {shape}; give the conditions one shape", location
        ) from None


def _exits(block: Block, shape: Shape = (), location: Location | None = None) -> Iterator[_Exit]:
    for statement in block:
        match statement:
            case Jump(kind):
                yield _Exit(kind, shape, location)
            case LaneIf():
                inner = _meet(shape, statement.mask.shape, statement.location)
                yield from _exits(statement.then + statement.otherwise, inner, statement.location)
            case If(_, then, otherwise):
                yield from _exits(then + otherwise, shape, location)
            case Loop() | Forever():
                exits = list(_exits(statement.body, shape, location))
                yield from (replace(each, shape=_widest(exits)) for each in exits if each.kind == "return")


def _widest(exits: Iterable[_Exit]) -> Shape:
    total: Shape = ()
    for each in exits:
        total = _meet(total, each.shape, each.location)
    return total


def _is_cheap(block: Block, condition: Mask) -> bool:
    if not all(isinstance(statement, Assign | Read | Store | Comment) for statement in block):
        return False
    if any(isinstance(statement, Read) and isinstance(statement.variable, LanesOn) for statement in block):
        return False  # It may have writes with no mask.
    nodes = postorder((node for each in block for node in operands(each)), set(postorder(condition.rows)))
    work = [node for node in nodes if node.args and node.flags]
    return len(work) <= _CHEAP * sum(map(bool, map(writes, block))) and all(node.op is not Op.CALL for node in work)


class _Masker:
    def __init__(self, spots: Mapping[Statement, Spot]) -> None:
        self._spots = spots
        self._lanes_on: dict[Node, _Context] = {}  # Each read of a `LanesOn`, and where it is.

    def block(self, block: Block, context: _Context, gate: _Gate | None = None) -> Block:
        """`gate` is given for the block that it belongs to, which ends as soon as it has no lanes left."""
        out: list[Statement] = []
        for at, statement in enumerate(block):
            self._statement(statement, context, out)
            kinds = {each.kind for each in _exits((statement,))} if context.gates else set()
            if not context.gated_loop:
                kinds &= {"return"}
            rest = () if isinstance(statement, Jump) else block[at + 1 :]
            if kinds and gate is None:
                self._if_any(rest, context, out)
                break
            if gate is not None and kinds - {"continue"}:
                out.append(If(build.invert(gate.running.read(out).any()), (gate.exit,)))
            if gate is not None and kinds and rest and gate.going is not gate.running:
                out.append(If(build.invert(gate.going.read(out).any()), (Jump("continue"),)))
            if not rest:
                break
        return tuple(out)

    def _if_any(self, block: Block, context: _Context, out: list[Statement]) -> None:
        body = self.block(block, context)
        if _is_cheap(body, context.taken):
            out += body
        else:
            out.append(If(context.active(out).any(), body))

    def _statement(self, statement: Statement, context: _Context, out: list[Statement]) -> None:
        match statement:
            case LaneIf(_, then, otherwise):
                _meet(context.shape, statement.mask.shape, statement.location)
                for body, mask in ((then, statement.mask), (otherwise, ~statement.mask)):
                    self._if_any(body, replace(context, taken=context.taken & mask, own=set()), out)
            case If(condition, then, otherwise):
                out.append(If(condition, self.block(then, context), self.block(otherwise, context)))
            case Loop() | Forever():
                self._loop(statement, context, out)
            case Jump("return") if context.own is not None:
                _turn_off([flags for x in context.gates for flags in (x.running, x.going)], context, out)
            case Jump("break" | "continue") if context.gated_loop:
                gate = context.gates[-1]
                _turn_off([gate.running, gate.going] if statement.kind == "break" else [gate.going], context, out)
            case _:
                out.append(self._masked(statement, context, out) if context.shape else statement)

    def _loop(self, loop: Loop | Forever, context: _Context, out: list[Statement]) -> None:
        exits = list(_exits(loop.body))
        kinds = {each.kind for each in exits}
        if not _widest(exits) and (context.own is None or "return" not in kinds):
            out.append(replace(loop, body=self.block(loop.body, replace(context, gated_loop=False))))
            return
        shape = _widest(_exits(loop.body, context.shape))
        head: list[Statement] = []
        running = _Flags.declare("running", shape, context.active(out), out)
        going = _Flags.declare("going", shape, running.read(head), head) if "continue" in kinds else running
        gate = _Gate(running, going, Jump("break"))
        inner = _Context((*context.gates, gate), gated_loop=True, own=set())
        out.append(replace(loop, body=(*head, *self.block(loop.body, inner, gate))))

    def _masked(self, statement: Statement, context: _Context, out: list[Statement]) -> Statement:
        own = context.own
        match statement:
            case Probe():
                active = context.active(out)
                return replace(statement, on=active.rows, among=active.shape, is_formula=active.is_formula)
            case Assign(LanesOn() as variable):
                return Assign(variable, self._lanes_of(statement, context, out), declares=True)
            case Read(value, LanesOn()):
                self._lanes_on[value] = context
            case Assign(variable, _, True) if own is not None:
                own.add(variable)
            case Assign(variable, value) if own is not None and variable not in own:
                mask = self._lanes_of(statement, context, out)
                out.append(old := Read(symbol(variable.type, "value", variable.lanes, flags=LOADED), variable))
                return Assign(variable, build.select(mask, value, old.symbol))
            case Declaration(access):
                if own is not None:
                    own.add(access.buffer)
            case Store(access) if isinstance(access.buffer, TileArray) and (own is None or access.buffer in own):
                pass
            case Store(access) | Atomic(_, _, access):
                mask = self._lanes_of(statement, context, out)
                if access.buffer.space == "image" and mask.lanes > 1:
                    raise TraceError(
                        f"image '{access.buffer.name}' is written in whole pixels, so not {_WHERE}; "
                        "update a variable here, and store it afterwards",
                        access.location,
                    )
                return replace(statement, access=replace(access, mask=build.all_of([access.mask, mask])))
            case Barrier():
                raise TraceError(
                    f"a barrier or group operation cannot be {_WHERE}; "
                    "move it out of any block, and ahead of any return_, whose condition is a tile",
                    statement.location,
                )
            case Raw() if not all(isinstance(x, Variable) and (own is None or x in own) for x in writes(statement)):
                raise TraceError(
                    f"raw code cannot be masked, so {_WHERE} it may change only variables that are declared there",
                    statement.location,
                )
        return statement

    def _counts_lanes(self, statement: Statement, context: _Context) -> bool:
        """Whether it is computed from which lanes are on in this very block."""
        places = filter(None, map(self._lanes_on.get, postorder(operands(statement))))
        return any(place.gates is context.gates and place.taken is context.taken for place in places)

    def _lanes_of(self, statement: Statement, context: _Context, out: list[Statement]) -> Node:
        spot, lanes = self._spots[statement], context.shape
        if spot.is_masked or (not spot.shape and self._counts_lanes(statement, context)):
            return TRUE
        sizes = zip((1, 1, *lanes)[-2:], (1, 1, *spot.shape)[-2:], strict=True)
        if not all(size in (1, written) for size, written in sizes):
            if isinstance(place := writes(statement)[0], Variable | TileArray) and not isinstance(place, LanesOn):
                what, remedy = "a variable", f"start it with one value for each, as in w.var(ckw.zeros({lanes}, dtype))"
            else:
                what, remedy = "a store or atomic", f"give it one value for each, as with ckw.full({lanes}, value)"
            raise TraceError(
                f"{what} of shape {spot.shape} cannot follow lanes of shape {lanes} that go their own ways; "
                f"{remedy}, or reduce the condition with .any()",
                spot.location,
            )
        return context.active(out).at(spot.row, spot.column)


def _turn_off(flags: Sequence[_Flags], context: _Context, out: list[Statement]) -> None:
    """The innermost gate's `going` is last, and is the only one that needs no more than the branches to tell which."""
    active = context.active(out)
    for each in dict.fromkeys(flags):
        each.clear(context.taken if each is flags[-1] else active, out)
