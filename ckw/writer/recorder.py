"""Collects the statements of a kernel as its Python code runs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, Generic, NoReturn, TypeVar

from ckw.cl.target import Target
from ckw.errors import Location, RequirementError, TraceError, author_frame
from ckw.ir.facts import Facts
from ckw.ir.formulas import extent, group_size
from ckw.ir.node import FALSE, LOADED, TRUE, Node, index, iota, symbol
from ckw.ir.program import Axis, Bindings, Requirement, Stage
from ckw.ir.statements import Assign, Buffer, Read, Statement
from ckw.ir.types import BOOL, F64, Type
from ckw.writer import scope, widths
from ckw.writer.aliasing import Footprints
from ckw.writer.jumps import check_for_python_jumps
from ckw.writer.masking import LanesOn, Spot, mask_lanes
from ckw.writer.probes import Listener
from ckw.writer.tile import Shape, Tile

# Compilers stop at 256 levels of brackets, and splitting edges adds some.
MAX_NESTING = 64
_MAX_LOCALS_SEARCHED = 512

T = TypeVar("T")


@dataclass
class Frame:
    """An open block. `varying` is true if it is plain already that only some work-items enter it."""

    kind: str
    varying: bool = False
    statements: list[Statement] = field(default_factory=list)
    counter: Tile | None = None


@dataclass
class StageDraft:
    name: str
    frame: Frame = field(default_factory=lambda: Frame("stage"))
    axes: dict[str, tuple[Axis, ...]] = field(default_factory=dict)
    ids: dict[str, tuple[Node, ...]] = field(default_factory=dict)
    counts: dict[str, tuple[Node, ...]] = field(default_factory=dict)  # As the author gave them, one for each id.
    bindings: Bindings = field(default_factory=Bindings)
    spots: dict[Statement, Spot] = field(default_factory=dict)

    def finished(self, name: str) -> Stage:
        return Stage(name, mask_lanes(tuple(self.frame.statements), self.spots), **self.axes, bindings=self.bindings)


class Opening(Generic[T]):
    """What `w.loop` and the like return. Without `with`, the block would silently not be one, so that is an error."""

    def __init__(self, recorder: Recorder, kind: str, manager: AbstractContextManager[T]) -> None:
        self._recorder, self._kind, self._manager = recorder, kind, manager
        recorder.unopened[self] = kind, Location.here()

    def __enter__(self) -> T:
        self._recorder.unopened.pop(self, None)
        return self._manager.__enter__()

    def __exit__(self, *exception: Any) -> bool | None:
        return self._manager.__exit__(*exception)

    def __iter__(self) -> NoReturn:
        raise TraceError(f"Python's `for` cannot run on the device; write `with w.{self._kind}(...) as k:`")

    def __bool__(self) -> NoReturn:
        raise TraceError(f"Python's `if` and `while` cannot run on the device; write `with w.{self._kind}(...):`")


def _names_in(author: FrameType) -> list[tuple[str, Any]]:
    variables = author.f_locals
    return [each for each in variables.items() if each[0].strip("_")] if len(variables) <= _MAX_LOCALS_SEARCHED else []


class Recorder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.loose = StageDraft("")  # What is written outside any w.stage.
        self.stage = self.loose
        self.stages: list[StageDraft] = []
        self.scratch: list[Buffer] = []
        self.frames = [self.loose.frame]
        self.footprints = Footprints()
        self.unopened: dict[object, tuple[str, Location]] = {}
        self.requirements: list[Requirement] = []
        self.required = Facts()
        self.floats: set[Type] = set()  # The float dtypes of the arguments.
        self.losses = widths.Losses()
        self.listener: Listener | None = None
        self._resume()

    def _resume(self) -> None:
        """Tiles do not know their kernel, so arithmetic on them belongs to the one that was last written to."""
        widths.in_float64.set(F64 in self.floats)
        group_size.set(math.prod(axis.count.arg for axis in self.stage.axes.get("items", ())))

    def note_argument(self, type: Type) -> None:
        if type.is_inexact:
            self.floats.add(type.part)
        self._resume()

    def require(self, condition: Node, message: str) -> None:
        if condition is FALSE:
            raise RequirementError(message)
        if condition is not TRUE:
            self.requirements.append(Requirement(condition, message, Location.here()))
            self.required.assume(condition)

    def emit(self, *statements: Statement) -> None:
        self._resume()
        self.learn_names()
        self.frames[-1].statements += statements

    def emit_writes(self, shape: Shape, rows: Iterable[tuple[int, Statement]], lane: int | None = None) -> None:
        """Statements that each write a row of a tile of this shape, or one lane of it. Lanes that are off mask them."""
        here, columns = Location.here(), iota(extent(shape)[1]) if lane is None else index(lane)
        self.emit_spots({statement: Spot(shape, index(number), columns, here) for number, statement in rows})

    def emit_spots(self, spots: dict[Statement, Spot]) -> None:
        self.stage.spots |= spots
        self.emit(*spots)

    @contextmanager
    def masking_by_hand(self, shape: Shape) -> Iterator[Tile]:
        """Gives which lanes of a tile of this shape are on. The writes in this block must leave the others out."""
        height, width = extent(shape)
        reads = [Read(symbol(BOOL, "on", width, flags=LOADED), LanesOn(BOOL, width)) for _ in range(height)]
        self.emit_writes(shape, enumerate(Assign(read.variable, TRUE, declares=True) for read in reads))
        self.emit(*reads)
        spots, statements = self.stage.spots, self.frames[-1].statements
        first = len(statements)
        yield Tile([read.symbol for read in reads], shape)
        spots |= {each: replace(spots[each], is_masked=True) for each in statements[first:] if each in spots}

    def learn_names(self) -> None:
        """Gives values the names that the author's Python variables have for them."""
        for name, value in _names_in(author_frame()):
            if issubclass(type(value), Tile) and not value.named:
                value.suggest_name(name)

    def _is_variable(self, value: Any) -> bool:
        return issubclass(type(value), Tile) and value.recorder is self and value.in_scope

    @property
    def in_loop(self) -> bool:
        return any(frame.kind in ("loop", "while_") for frame in self.frames)

    @contextmanager
    def block(self, frame: Frame) -> Iterator[list[Statement]]:
        if len(self.frames) > MAX_NESTING:
            raise TraceError(
                f"blocks are nested more than {MAX_NESTING} deep; combine conditions with & or use ckw.where"
            )
        self.learn_names()
        here, outer = Location.here(), scope.current.get()
        if frame.kind != "stage":
            check_for_python_jumps(here, frame.kind)
        inner = scope.Scope(
            frame.kind, here, here if frame.kind in ("loop", "while_") else outer.loop if outer else None
        )
        author = author_frame()
        variables = {name for name, value in _names_in(author) if self._is_variable(value)}
        token = scope.current.set(inner)
        self.frames.append(frame)
        try:
            yield frame.statements
        finally:
            self.frames.pop()
            inner.open = False
            scope.current.reset(token)
        for name, value in _names_in(author) if variables else ():
            if name in variables and not self._is_variable(value) and _misleads(frame, value):
                raise TraceError(
                    f"`{name} = ...` in this w.{frame.kind} block only rebinds the Python name of a variable; "
                    f"write {name}.set(...), or use another name",
                    here,
                )


def _misleads(frame: Frame, value: Any) -> bool:
    """Whether a name given this value in the block would go unnoticed, after it or in its next iteration."""
    if not issubclass(type(value), Tile) or value.in_scope:
        return True
    return frame.kind in ("loop", "while_") and value is not frame.counter
