"""Turns a program's probes into code that writes what they see to memory, and says where in it to look."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ckw.cl.fences import memory_fence
from ckw.ir import build, formulas
from ckw.ir import statements as ir
from ckw.ir.batches import unshared
from ckw.ir.formulas import TileAccess
from ckw.ir.node import FALSE, LOADED, ZERO, Node, const, index, iota, symbol
from ckw.ir.program import Axis, Program, Stage
from ckw.ir.statements import Access, Block, Buffer, Statement, mapped
from ckw.ir.types import I64, INDEX, U8, U32, Type
from ckw.runtime.tools import tally
from ckw.runtime.tools.probing import AccessProbe, AccessSite, Sight, ValueProbe
from ckw.runtime.tools.rehearsal import Rehearsal
from ckw.writer.large.tile import reduced
from ckw.writer.layout import flatten
from ckw.writer.masking import Mask
from ckw.writer.probes import Probe
from ckw.writer.rows import reduce_lanes

# What a shadow holds for an element, once some work-item or the chosen one has written it.
WRITTEN, WRITTEN_BY_CHOSEN = 1, 2
LAST_ITEM = 2**32 - 1
_MOST_SHADOW_BYTES = 2**28  # For a local or private tensor, which needs a shadow for each group or work-item.
_ALIGNMENT = 64
# The kinds of access to local memory that each kind races with, if another work-item makes them.
_RIVALS = {"load": ("store",), "store": ("load",), "atomic": ("load", "store")}

Fault = Literal["outside", "undefined", "race"]


@dataclass(frozen=True)
class Part:
    """Elements of an arena: one buffer that holds many things, since a kernel may have only so many parameters."""

    arena: Buffer
    start: int
    size: int

    def at(self, offset: Node) -> Access:
        return Access(self.arena, build.add(index(self.start), offset), 1)

    def like(self, access: Access, offset: Node) -> Access:
        """The same lanes as another access has, or the same large tile."""
        return replace(access, buffer=self.arena, offset=build.add(index(self.start), offset))

    def store(self, start: Node, value: Node, shape: tuple[int, ...], is_formula: bool) -> ir.Store:
        """Of one row of a tile of that shape, or of all of a formula."""
        height, width = formulas.extent(shape)
        row, column = formulas.coordinates(shape) if is_formula else (ZERO, iota(width))
        at = self.at(build.add(start, build.add(build.mul(row, index(width)), column)))
        whole = TileAccess(**vars(at), extent=(height, width)) if is_formula else replace(at, lanes=width)
        return ir.Store(whole, build.cast(value, self.arena.type))


@dataclass(frozen=True)
class Log:
    """What a `ValueProbe` leaves. `steps` has the number of its visits, and then when each that is kept took place."""

    stage: str
    sight: Sight
    tiles: Sequence[Part]
    steps: Part
    on: Part
    among: tuple[int, ...]


@dataclass(frozen=True)
class Trap:
    """What some `AccessProbe`s leave. `words` has a tally of the elements, and then whether `details` is written.

    `first` has LAST_ITEM less the lowest number of a work-item that met one. If it has that from the start of a run,
    `details` is that work-item's first such access: its faulty lanes, and then each axis's coordinates.
    """

    stage: str
    site: AccessSite
    fault: Fault
    sizes: tuple[Node, ...]
    words: Part
    first: Part
    details: Part


@dataclass
class Instruments:
    """Every arena starts as zeros. `shadows` have a byte for each element of a global buffer."""

    arenas: dict[tuple[str, Type], Buffer] = field(default_factory=dict)
    sizes: dict[Buffer, int] = field(default_factory=dict)
    logs: list[Log] = field(default_factory=list)
    traps: dict[object, Trap] = field(default_factory=dict)
    shadows: dict[Buffer, Part] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)  # Tensors' names, each with the reason.

    def allocate(self, purpose: str, type: Type, size: int) -> Part:
        arena = self.arenas.setdefault((purpose, type), Buffer(f"ckw_{purpose}_{type}", type, "global"))
        start = self.sizes.get(arena, 0)
        self.sizes[arena] = start + (size // _ALIGNMENT + 1) * _ALIGNMENT
        return Part(arena, start, size)


def instrument(program: Program, rehearsal: Rehearsal, chosen: Sequence[int | None]) -> tuple[Program, Instruments]:
    """`chosen` has a work-item's number for each stage."""
    instruments, stages = Instruments(), [unshared(stage) for stage in program.stages]
    statements = [each for stage in stages for each in ir.walk(stage.body)]
    opaque = {x for each in statements if isinstance(each, ir.Raw) for x in ir.writes(each) if isinstance(x, Buffer)}
    instruments.unchecked |= {each.name: "raw code or an asynchronous copy writes it" for each in opaque}
    outputs = {x.access.buffer for x in statements if isinstance(x, ir.Store) and x.access.buffer.argument is not None}
    read = {x.access.buffer for x in statements if isinstance(x, AccessProbe) and x.site.method in ("load", "atomic")}
    watched = (outputs | {each for each in read if each.argument is None}) - opaque
    stages = [
        replace(stage, body=_Stage(instruments, rehearsal, stage, item, watched.__contains__).body)
        for stage, item in zip(stages, chosen, strict=True)
    ]
    sized = {arena: replace(arena, size=index(size)) for arena, size in instruments.sizes.items()}

    def place(part: Any) -> Any:
        return replace(part, buffer=sized.get(part.buffer, part.buffer))

    stages = [replace(stage, body=mapped(stage.body, lambda node: node, place)) for stage in stages]
    return replace(program, stages=tuple(stages)), instruments


def _number(axes: Sequence[Axis]) -> Node:
    return flatten([axis.symbol for axis in axes], [axis.count for axis in axes]) if axes else ZERO


def _read(variable: ir.Variable) -> ir.Read:
    return ir.Read(symbol(variable.type, "value", flags=LOADED), variable)


def _mask(probe: Probe) -> Mask:
    return Mask(probe.on, probe.among, probe.is_formula)


def _lanes_on(probe: AccessProbe) -> Node:
    on, sizes = _mask(probe), zip(formulas.extent(probe.among), formulas.extent(probe.shape), strict=True)
    if not all(size in (1, own) for size, own in sizes):
        return on.any()
    return on.formula if isinstance(probe.access, TileAccess) else on.row(probe.row)


def _marks(shadow: Access, shape: tuple[int, ...], fill: Node) -> tuple[ir.Load, Node]:
    """A load from a shadow, and its value."""
    if isinstance(shadow, TileAccess):
        array = formulas.array_symbol(fill.type, "marks")
        return ir.Load(array, shadow, fill), formulas.element(array, *formulas.coordinates(shape))
    marks = symbol(fill.type, "marks", max(shadow.offset.lanes, shadow.mask.lanes), flags=LOADED)
    return ir.Load(marks, replace(shadow, lanes=marks.lanes), fill), marks


class _Stage:
    def __init__(
        self,
        instruments: Instruments,
        rehearsal: Rehearsal,
        stage: Stage,
        item: int | None,
        is_watched: Callable[[Buffer], bool],
    ) -> None:
        self._instruments, self._rehearsal, self._stage, self._is_watched = instruments, rehearsal, stage, is_watched
        self._number = _number(stage.axes)
        self._chosen = FALSE if item is None else build.equal(self._number, index(item))
        self._variables: list[ir.Variable] = []
        self._step = self._counter()
        self._barriers = self._counter()  # How many this work-item has passed.
        self._has_raw = any(isinstance(each, ir.Raw) for each in ir.walk(stage.body))  # Which may hold a barrier.
        self._own_shadows: dict[tuple[Buffer, str], Part | None] = {}
        body = self._block(stage.body)
        self.body = (*(ir.Assign(each, ZERO, declares=True) for each in self._variables), *body)

    def _counter(self) -> ir.Variable:
        self._variables.append(ir.Variable(INDEX, 1))
        return self._variables[-1]

    def _block(self, block: Block) -> Block:
        return tuple(new for statement in block for new in self._statement(statement))

    def _statement(self, statement: Statement) -> Sequence[Statement]:
        match statement:
            case ValueProbe():
                return () if self._chosen is FALSE else self._log(statement)
            case AccessProbe():
                return self._check(statement)
            case Probe() | ir.Print():
                return ()
            case ir.Barrier(_, True):
                passed = _read(self._barriers)
                return statement, passed, ir.Assign(self._barriers, build.add(passed.symbol, index(1)))
            case ir.Store(access) | ir.Atomic(_, _, access) if (shadow := self._shadow(access)) is not None:
                mark = build.select(self._chosen, const(U8, WRITTEN_BY_CHOSEN), const(U8, WRITTEN))
                return statement, ir.Store(shadow, mark)
        return (ir.with_blocks(statement, [*map(self._block, ir.blocks(statement))]),)

    def _log(self, probe: ValueProbe) -> Sequence[Statement]:
        sight, allocate, on = probe.sight, self._instruments.allocate, _mask(probe)
        parts = {each: allocate("log", each.type, self._rehearsal.elements(each)) for each in sight.logs}
        width, lanes = (1, *on.shape)[-1], math.prod(on.shape)
        steps, masks = allocate("log", I64, 1 + sight.kept), allocate("log", U8, sight.kept * lanes)
        self._instruments.logs.append(Log(self._stage.name, sight, [*parts.values()], steps, masks, on.shape))

        def place(part: Any) -> Any:
            if (log := parts.get(part.buffer)) is None:
                return part
            return replace(part, buffer=log.arena, offset=build.add(index(log.start), part.offset))

        visits, step, slot = _read(self._counter()), _read(self._step), self._counter()
        more, later = (build.add(each.symbol, index(1)) for each in (visits, step))
        row = build.minimum(visits.symbol, index(sight.kept - 1))
        starts = (
            build.add(build.mul(row, index(lanes)), index(at))
            for at in range(0, lanes, lanes if on.is_formula else width)
        )
        record: Block = (
            visits,
            step,
            ir.Assign(slot, row),
            ir.Assign(visits.variable, more),
            ir.Assign(step.variable, later),
            ir.Store(steps.at(ZERO), build.cast(more, I64)),
            ir.Store(steps.at(build.add(row, index(1))), build.cast(later, I64)),
            *(
                masks.store(start, on.formula if on.is_formula else on.row(number), on.shape, on.is_formula)
                for number, start in enumerate(starts)
            ),
            ir.Read(probe.slot, slot),
            *mapped(probe.stores, lambda node: node, place),
        )
        return (ir.If(build.all_of([self._chosen, on.any()]), record),)

    def _shadow(self, access: Access) -> Access | None:
        """The same elements of the buffer's shadow, if it has one."""
        buffer, offset, instruments = access.buffer, access.offset, self._instruments
        if not self._is_watched(buffer):
            return None
        if buffer.space in ("global", "image"):
            if buffer not in instruments.shadows:
                instruments.shadows[buffer] = instruments.allocate("shadow", U8, self._rehearsal.elements(buffer))
            if buffer.space == "image" and buffer.argument is not None:
                x, line = (build.take(offset, [lane]) for lane in (0, 1))
                width = self._rehearsal.view(buffer.argument).shape[-1]
                offset = build.add(build.add(build.mul(line, index(width)), build.mul(x, index(4))), iota(4))
            return instruments.shadows[buffer].like(access, offset)
        return self._own_shadow(access, "shadow", U8)

    def _own_shadow(self, access: Access, purpose: str, type: Type) -> Access | None:
        """For a local or private buffer."""
        buffer, instruments, size = access.buffer, self._instruments, self._rehearsal.elements(access.buffer)
        owners = self._stage.groups if buffer.space == "local" else self._stage.axes
        if (buffer, purpose) not in self._own_shadows:
            total = size * math.prod(max(each, 0) for each in self._rehearsal.numbers([x.count for x in owners]))
            fits = total * type.dtype.itemsize <= _MOST_SHADOW_BYTES
            self._own_shadows[buffer, purpose] = instruments.allocate("shadow", type, total) if fits else None
        if (part := self._own_shadows[buffer, purpose]) is None:
            instruments.unchecked[buffer.name] = "the launch is too large"
            return None
        return part.like(access, build.add(build.mul(_number(owners), index(size)), access.offset))

    def _check(self, probe: AccessProbe) -> Sequence[Statement]:
        on, access = _lanes_on(probe), probe.access
        # The fuser's and the operators' own tiles overhang on purpose.
        checks = self._trap(probe, "outside", build.all_of([probe.outside, on])) if probe.site.line else []
        is_read = probe.site.method in ("load", "atomic") and access.buffer.argument is None
        if is_read and (shadow := self._shadow(access)) is not None:
            load, marks = _marks(shadow, probe.shape, const(U8, WRITTEN))
            checks += [load, *self._trap(probe, "undefined", build.all_of([build.equal(marks, const(U8, 0)), on]))]
        if probe.site.line and access.buffer.space == "local" and self._is_watched(access.buffer) and not self._has_raw:
            checks += self._races(probe, replace(access, mask=build.all_of([access.mask, on])))
        return checks

    def _races(self, probe: AccessProbe, access: Access) -> list[Statement]:
        """Each element has a stamp of its last load and of its last store, which says who made it between which
        barriers. Each access stamps before it looks, so of two that race, at least one finds the other's stamp.
        """
        loads, stores = (self._own_shadow(access, kind, U32) for kind in ("load", "store"))
        if loads is None or stores is None or probe.site.method not in _RIVALS:
            return []
        stamps, passed = {"load": loads, "store": stores}, _read(self._barriers)
        count = const(U32, math.prod(self._rehearsal.numbers([axis.count for axis in self._stage.items])))
        lowest = build.add(build.mul(build.cast(passed.symbol, U32), count), const(U32, 1))
        own = build.add(lowest, build.cast(_number(self._stage.items), U32))
        checks: list[Statement] = [passed]
        if (mine := stamps.get(probe.site.method)) is not None:
            checks += [ir.Store(mine, own), memory_fence()]
        for kind in _RIVALS[probe.site.method]:
            load, stamp = _marks(stamps[kind], probe.shape, const(U32, 0))
            is_rivals = build.all_of([build.invert(build.less(stamp, lowest)), build.invert(build.equal(stamp, own))])
            checks += [load, *self._trap(probe, "race", is_rivals)]
        return checks

    def _trap(self, probe: AccessProbe, fault: Fault, faulty: Node) -> list[Statement]:
        if faulty is FALSE:
            return []
        traps, allocate, is_large = (
            self._instruments.traps,
            self._instruments.allocate,
            isinstance(probe.access, TileAccess),
        )
        width = math.prod(probe.shape) if is_large else probe.access.lanes
        if (key := (self._stage.name, probe.site, fault, probe.sizes, width)) not in traps:
            parts = (
                allocate("words", U32, 3),
                allocate("first", U32, 1),
                allocate("log", I64, width * (1 + len(probe.sizes))),
            )
            traps[key] = Trap(self._stage.name, probe.site, fault, probe.sizes, *parts)
        trap, me = traps[key], build.cast(build.sub(index(LAST_ITEM), self._number), U32)
        first = tally.atomic("max", trap.first.arena, trap.first.start, me)
        taken = tally.atomic("max", trap.words.arena, trap.words.start + 2, const(U32, 1))
        details = tuple(
            trap.details.store(index(at * width), each, probe.shape, is_large)
            for at, each in enumerate((faulty, *probe.coordinates))
        )
        once = ir.If(build.equal(taken.symbol, const(U32, 0)), details)
        rest = first, ir.If(build.equal(first.symbol, me), (taken, once))
        ones = build.cast(faulty, U32)
        if is_large:
            count = reduced("sum", ones, formulas.extent(probe.shape), (0, 1))
        else:
            count = reduce_lanes(ones, width, build.add)
        return [tally.add(trap.words.arena, trap.words.start, count, rest)]
