"""The writer's statements: variables, loops, conditionals and the rest of a kernel's body."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from numpy.typing import DTypeLike

from ckw.cl.target import Target
from ckw.errors import Location, TraceError
from ckw.ir import build
from ckw.ir.arguments import element_type
from ckw.ir.node import LOADED, ONE, VARYING, ZERO, Node, postorder, symbol
from ckw.ir.ops import Op
from ckw.ir.statements import Block, Comment, Forever, Jump, Load, Loop, Print, Raw, Read, Statement, defined, walk
from ckw.ir.types import INDEX
from ckw.writer.arrays import broadcast_to, lacks_dtype, own_type
from ckw.writer.large.tile import LargeTile
from ckw.writer.large.variable import LargeVar, suits_an_array
from ckw.writer.masking import Mask, branch
from ckw.writer.operands import as_index, as_tile, in_loops, scalar_node
from ckw.writer.raw import emit_raw
from ckw.writer.recorder import MAX_NESTING, Frame, Opening, Recorder
from ckw.writer.tile import Tile, TileLike
from ckw.writer.ufunc import cast
from ckw.writer.variable import Var


@dataclass(frozen=True)
class _Arm:
    """One branch of a conditional. The `preamble` has what an elif_ loaded for its test."""

    preamble: Block
    test: Mask
    location: Location
    body: Block


def _condition(value: TileLike) -> Mask:
    tile = as_tile(value).astype(bool)
    if isinstance(tile, LargeTile):
        return Mask((tile.formula,), tile.shape, is_formula=True)
    return Mask(tile.rows, tile.shape if tile.size > 1 else ())


def _varies(tests: Iterable[Mask]) -> bool:
    return any(row.flags & VARYING for test in tests for row in test.rows)


def _check_step(*rows: Node) -> None:
    if ZERO in rows:
        raise TraceError("a loop's step is 0; use a positive or negative step")


class Statements:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._recorder = Recorder(target)
        # For each conditional that an elif_ or else_ may still continue, its branches.
        self._chains: dict[Statement, list[_Arm]] = {}

    def var(self, tile: TileLike, dtype: DTypeLike | None = None) -> Var:
        """A variable that starts as `tile`. Change it with `v += t`, `v[r] = t` or `v.set(t)`."""
        start = as_tile(tile)
        type = own_type(start) if dtype is None else element_type(dtype)
        kind = LargeVar if suits_an_array(start.shape) else Var
        return kind(self._recorder, start, type, dtype is None and lacks_dtype(start))

    def let(self, name: str, tile: TileLike) -> Tile:
        """The same value, declared under this name in the source."""
        value = as_tile(tile)
        if isinstance(value, LargeTile):
            named: Tile = in_loops(functools.partial(self.let, name), value)
            return named
        rows = value.rows
        names = [name] if len(rows) == 1 else [f"{name}{number}" for number in range(len(rows))]
        nodes = [build.make(Op.NAMED, row.type, (row,), each) for row, each in zip(rows, names, strict=True)]
        return Tile(nodes, value.shape, value.weak, None if value.wide is None else self.let(name, value.wide))

    def loop(
        self,
        start: TileLike = 0,
        stop: TileLike = None,
        step: TileLike = 1,
        unroll: int | bool | None = None,
        *,
        peel: bool = False,
    ) -> Opening[Tile]:
        """A loop over `range(start, stop, step)`, any of which may be traced. `unroll` is a factor, or True for all.

        If any is a tile, each lane has its own range, and the counter is a tile. With `peel`, each edge of the loop
        gets code of its own, which is longer, and quicker if there are few iterations.
        """
        start, stop = (0, start) if stop is None else (start, stop)
        by_lane = any(as_tile(each).size > 1 for each in (start, stop, step))
        bounds = start, stop, step, unroll
        return Opening(self._recorder, "loop", self._lane_loop(*bounds) if by_lane else self._loop(*bounds, bool(peel)))

    @contextmanager
    def _lane_loop(self, start: TileLike, stop: TileLike, step: TileLike, unroll: int | bool | None) -> Iterator[Tile]:
        first, end, stride = (as_index(each, "a loop's bound") for each in (start, stop, step))
        _check_step(*stride.rows)
        trips = -((first - end) // stride)
        with self._loop(0, trips.max(), 1, unroll) as trip:
            self._recorder.emit(branch(_condition(trip >= trips), Location.here(), (Jump("break"),)))
            counter = self._recorder.frames[-1].counter = broadcast_to(first + trip * stride, trips.shape)
            yield counter

    @contextmanager
    def _loop(
        self, start: TileLike, stop: TileLike, step: TileLike, unroll: int | bool | None, peel: bool = False
    ) -> Iterator[Tile]:
        first, end, stride = (
            scalar_node(as_index(each, "a loop's bound"), "a loop's bound") for each in (start, stop, step)
        )
        _check_step(stride)
        if not isinstance(unroll, int | None) or (unroll or 0) < 0:
            raise TraceError(f"unroll={unroll!r} is not a factor; give a positive int, or True")
        if stride.lo >= 0:
            bounds = first, build.select(build.less(ZERO, stride), end, first), stride
        else:  # Only counting up is analysed, so this counts the iterations.
            bounds = ZERO, build.make(Op.NEG, INDEX, (build.floordiv(build.sub(first, end), stride),)), ONE
        flags = (first.flags | end.flags | stride.flags) & (VARYING | LOADED)
        counter = symbol(INDEX, "k", within=(bounds[0].lo, max(bounds[0].lo, bounds[1].hi - 1)), flags=flags)
        if unroll is True:
            trips = build.ceildiv(build.sub(bounds[1], bounds[0]), bounds[2])
            unroll = max(trips.arg, 1) if trips.op is Op.CONST else None
        frame = Frame("loop", bool(flags & VARYING))
        with self._recorder.block(frame) as body:
            frame.counter = Tile([counter if stride.lo >= 0 else build.add(first, build.mul(counter, stride))], ())
            yield frame.counter
        self._recorder.emit(Loop(counter, *bounds, tuple(body), unroll or None, peel))

    def while_(self, condition: Callable[[], TileLike]) -> Opening[None]:
        """Repeats while the condition holds. It is a function, because it is evaluated inside the loop.

        If it gives a tile, each lane stops for itself.
        """
        if not callable(condition):
            raise TraceError("w.while_ has to evaluate its condition again each time; write w.while_(lambda: ...)")
        return Opening(self._recorder, "while_", self._while(condition))

    @contextmanager
    def _while(self, condition: Callable[[], TileLike]) -> Iterator[None]:
        frame = Frame("while_")
        with self._recorder.block(frame) as body:
            test = _condition(condition())
            frame.varying = _varies([test])
            self._recorder.emit(branch(~test, Location.here(), (Jump("break"),)))
            yield
        inside = list(walk(tuple(body)))
        changing = set(map(defined, inside))
        exits = [
            each for each in inside if isinstance(each, Raw) or (isinstance(each, Jump) and each.kind != "continue")
        ]
        if len(exits) == 1 and changing.isdisjoint(postorder(test.rows)):
            raise TraceError(
                "this loop's condition never changes and nothing leaves it; test a `w.var` that the body updates"
            )
        self._recorder.emit(Forever(tuple(body)))

    def if_(self, condition: TileLike) -> Opening[None]:
        """A block that runs if the condition holds. If that is a tile, it acts on the lanes for which it does."""
        return Opening(self._recorder, "if_", self._branch("if_", _condition(condition)))

    def elif_(self, condition: TileLike) -> Opening[None]:
        """Continues the `if_` or `elif_` just before it."""
        return Opening(self._recorder, "elif_", self._branch("elif_", _condition(condition)))

    def else_(self) -> Opening[None]:
        """Ends the `if_` or `elif_` just before it."""
        return Opening(self._recorder, "else_", self._branch("else_", None))

    @contextmanager
    def _branch(self, kind: str, test: Mask | None) -> Iterator[None]:
        statements = self._recorder.frames[-1].statements
        chain: list[_Arm] = []
        preamble: list[Statement] = []
        if kind != "if_":
            while statements and isinstance(statements[-1], Load | Read | Comment):
                preamble.insert(0, statements.pop())
            if not statements or statements[-1] not in self._chains:
                raise TraceError(
                    f"w.{kind} has no conditional to continue; put it right after a w.if_ or w.elif_ block"
                )
            chain = self._chains.pop(statements.pop())
        if len(chain) >= MAX_NESTING:
            raise TraceError(f"a conditional has more than {MAX_NESTING} branches; look the values up in a tensor")
        tests = [arm.test for arm in chain] + ([test] if test else [])
        here = Location.here()
        with self._recorder.block(Frame(kind, _varies(tests))) as body:
            yield
        rest: Block = (*preamble, *body)
        if test is not None:
            chain, rest = [*chain, _Arm(tuple(preamble), test, here, tuple(body))], ()
        for arm in chain[::-1]:
            rest = (*arm.preamble, branch(arm.test, arm.location, arm.body, rest))
        self._recorder.emit(*rest)
        if test is not None:
            self._chains[rest[-1]] = chain

    def break_(self) -> None:
        """Leaves the innermost `loop` or `while_`."""
        self._jump_in_loop(Jump("break"))

    def continue_(self) -> None:
        """Goes on to the next iteration of the innermost `loop` or `while_`."""
        self._jump_in_loop(Jump("continue"))

    def _jump_in_loop(self, jump: Jump) -> None:
        if not self._recorder.in_loop:
            raise TraceError(
                f"w.{jump.kind}_() is outside any w.loop or w.while_; use w.return_() to end the work-item"
            )
        self._recorder.emit(jump)

    def return_(self) -> None:
        """Ends this work-item's part in the stage."""
        self._recorder.emit(Jump("return"))

    def comment(self, text: str) -> None:
        """A comment in the source."""
        self._recorder.emit(Comment(str(text)))

    def print(self, text: str, *tiles: TileLike) -> None:
        """Prints a line from the device: the text as it is, then the tiles."""
        parts: list[str | Node] = [str(text)]
        for tile in map(as_tile, tiles):
            tile = cast(tile, own_type(tile).computed)
            parts.append(" " + "[" * tile.ndim)
            for number, row in enumerate(tile.rows):
                for lane in range(tile.width):
                    real, imag = build.parts(build.take(row, [lane]))
                    parts += [", " if lane else "], [" if number else "", real]
                    parts += [" + ", imag, "j"] if tile.type.kind == "c" else []
            parts.append("]" * tile.ndim)
        self._recorder.emit(Print(tuple(parts)))

    def raw(self, template: str, /, **values: Any) -> None:
        """Your own OpenCL C, as a Jinja template. Nothing in it is checked, bounds included.

        A tile renders as its value and a variable as its name, so it can be assigned. A tensor renders as a pointer
        to its first element, and counts as read and written; `{{ x | read_only }}` counts as read.
        """
        emit_raw(self._recorder, template, values)
