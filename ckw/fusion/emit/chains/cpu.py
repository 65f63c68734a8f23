"""A chain on a CPU: each worker slides rings of rows down a strip, or fills a tile of each array in turn."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ckw.errors import ArgumentError
from ckw.fusion.emit.chains.ahead import Run, next_rows
from ckw.fusion.emit.chains.windows import Layout, WindowFrame, WindowMemory
from ckw.fusion.emit.frames import Body, LoopFrame, interleaving
from ckw.fusion.emit.memory import Memory
from ckw.fusion.graph import BOOL
from ckw.fusion.graph.indices import Index, LoopVar
from ckw.fusion.graph.shapes import count
from ckw.fusion.lowering import loops
from ckw.fusion.lowering.chains.margins import margin, piece
from ckw.fusion.lowering.chains.tilings import Tiling, line_var
from ckw.fusion.lowering.nests import Allocation, Nest, typical
from ckw.fusion.lowering.schedule import MAX_INTERLEAVED
from ckw.ir.sizes import Size, proven
from ckw.writer import api as tiles
from ckw.writer.api import KernelWriter, cdiv, round_up
from ckw.writer.operands import as_tile
from ckw.writer.trusted import window

_WORKERS_FOR_A_CORE = 4
# A strip has at least so many steps for each that it repeats.
_LEAST_STRIP = 16
_LIGHT_NODES, _HEAVY_NODES = 24, 80
_LONG_LINE = 32

At = dict[LoopVar, Any]


def _is_tested(at: Index, step: Size) -> bool:
    """Whether the ends of a run are tested before its line, which spares each vector that."""
    return isinstance(step, int) and not at.data


@dataclass
class _LineFrame(WindowFrame):
    def _stretch(self, buffer: Allocation, at: Index, count: int, step: Size) -> Any:
        if not _is_tested(at, step):
            return super()._stretch(buffer, at, count, step)
        return window(self.body.memory.flat(buffer), (count,), (step,), self.index(at, first=True)).load(0, count)

    def _put(self, buffer: Allocation, at: Index, value: Any, step: Size) -> None:
        start = self.index(at, first=True)
        window(self.body.memory.flat(buffer), (value.size,), (step,), start).store(value, 0)


def _width(w: KernelWriter, nest: Nest, length: int) -> int:
    """A whole register of the narrowest type, unless the widest would then take too many."""
    kinds = {node.dtype for node in nest.nodes if node.vars and node.dtype != BOOL} | {x.dtype for x in nest.writes}
    lanes = [w.target.vector_width(each, full=True) for each in kinds]
    width = min(max(lanes), min(lanes) * (2 if len(nest.nodes) > _HEAVY_NODES else 4))
    if len(nest.nodes) <= _LIGHT_NODES and width == min(lanes) and length >= _LONG_LINE * width:
        return 2 * width
    return min(width, 1 << length.bit_length() - 1)


class _Line:
    """A nest's innermost long loop and the short ones inside it. Vectors do its interior, and scalars the rest."""

    def __init__(self, w: KernelWriter, name: str, memory: Memory, layout: Layout, nest: Nest) -> None:
        self._w, self._memory, self.var = w, memory, line_var(nest)
        self.ahead: list[Run] = []  # What its vectors fetch for the other nests.
        var, by_var = self.var, {cut.variables[nest]: cut for cut in layout.origins}
        inner = nest.rows[nest.rows.index(var) + 1 :]
        is_short = all(isinstance(x.size, int) and x not in by_var for x in inner)
        self.pixel = inner if is_short and typical(count([x.size for x in inner])) <= MAX_INTERLEAVED else ()
        self._margin = width = margin(nest, var)
        self._general = replace(layout.placed(nest), rows=(var, *self.pixel))
        straight = replace(layout.placed(nest, by_var.get(var)), rows=(var, *self.pixel))
        interior = piece(straight, var, width, var.size - width)
        self._interior, self._scale = loops.collapse(interior), math.prod(typical(x.size) for x in self.pixel)
        if len(self._interior.rows) > 1:
            self._interior, self._scale = interior, 1
            for each in self.pixel:
                self._interior = loops.unroll(self._interior, each)
        steps = layout.tiling.blocks.get(by_var[var]) if var in by_var else None
        length = max(min(steps or math.inf, typical(var.size) - 2 * width), 1) * self._scale
        default = _width(w, self._interior, int(length))
        self._width = w.choice(f"{name}_width", default, *(x for x in (default // 2, 2 * default) if 1 < x <= length))
        ends = [x for step in range(width) for x in (step, var.size - 1 - step)] if steps is None and width <= 2 else []
        # Ends that have less to do, as at a fixed boundary, get code of their own.
        self._ends = [piece(self._general, var, end, end + 1) for end in ends]
        if sum(len(each.nodes) for each in self._ends) > len(self._general.nodes):
            self._ends = []

    def _scalars(self, nest: Nest, at: At) -> None:
        with contextlib.ExitStack() as stack:
            own = {var: stack.enter_context(self._w.loop(var.size)) for var in self.pixel}
            WindowFrame(Body(self._w, self._memory, nest), at | own).store(nest.stores)

    def _are_inside(self, at: At, first: Any, last: Any) -> Iterator[Any]:
        """The tests that the interior's runs lie in their arrays. One under a false condition may not."""
        (var,), body = self._interior.rows, Body(self._w, self._memory, self._interior)
        reach: dict[tuple[Allocation, Index], list[int]] = {}
        for each in self._interior.loads:
            place, step = each.indices[0], each.indices[0].slope(var)
            if step is None or var not in place.vars or not _is_tested(place, step):
                continue
            ways, phase = interleaving(place, step)
            start = place - phase
            if not (proven(start.lo) and proven(each.arg.span - ways - start.hi)):
                shift = start.constant if isinstance(start.constant, int) else start.constant.terms.get((), 0)
                reach.setdefault((each.arg, start - shift), []).extend((shift, shift + ways - 1))
        for (buffer, start), shifts in reach.items():
            ends = (first, last)[:: 1 if start.terms[var] > 0 else -1]
            low, high = (LoopFrame(body, at | {var: end}).index(start) for end in ends)
            yield (low + min(shifts) >= 0) & (high + max(shifts) < as_tile(buffer.span))

    def _vectors(self, at: At, first: Any, stop: Any) -> None:
        """The last one steps back, to end with the line."""
        (var,), width = self._interior.rows, self._width
        with self._w.loop(first, stop, width) as start:
            place = at | {var: tiles.minimum(start, stop - width)}
            frame = _LineFrame(Body(self._w, self._memory, self._interior), place, var, width)
            for run in self.ahead:
                row, line = frame.index(run.start), self._w.target.line_bytes // run.buffer.dtype.itemsize
                for lane in range(0, cdiv(width * run.step, self._scale), line):
                    self._memory.flat(run.buffer).prefetch(row + start * run.step // self._scale + lane)
            frame.store(self._interior.stores)

    def run(self, at: At, first: Any, stop: Any, period: Size | None) -> None:
        w, width, first, stop = self._w, self._margin, as_tile(first), as_tile(stop)
        inside = tiles.maximum(first, width), tiles.minimum(stop, as_tile(self.var.size - width))
        low, high = ((each - width) * self._scale for each in inside)
        is_plain = high - low >= self._width
        for test in self._are_inside(at, low, high - 1) if self._interior.rows else [False]:
            is_plain = is_plain & test
        with w.if_(is_plain):
            if self._interior.rows:
                self._vectors(at, low, high)
            for end in self._ends:
                self._scalars(end, at)
        done = tiles.where(is_plain, stop - first if self._ends else inside[1] - inside[0], 0)
        with w.loop(first, stop - done) as step:
            own = step + tiles.where(step >= inside[0], done, 0)
            self._scalars(self._general, at | {self.var: own if period is None else own % as_tile(period)})


def _run_nest(w: KernelWriter, layout: Layout, nest: Nest, line: _Line, at: At, strip: Any) -> None:
    """Its part of a tile, or of one step of a slide that began its own work at the step `strip`."""
    tiling, bounds, periods = layout.tiling, {var: (0, as_tile(var.size)) for var in nest.rows}, {}
    for cut, origin in layout.origins.items():
        var, span = cut.variables[nest], cut.needed[nest]
        if cut is tiling.slide:
            stop = (at[origin] - layout.warm_up) * span.rate + span.hi + 1
            first = tiles.maximum(stop - span.rate, strip * span.rate + span.lo)
        else:
            first = layout.first(cut, nest, at)
            stop = first + span.length(tiling.blocks[cut])
        if cut.period is None or (span.lo, span.hi) == (0, 0):
            first, stop = tiles.maximum(first, 0), tiles.minimum(stop, as_tile(var.size))
        else:
            periods[var] = cut.period
        bounds[var] = first, stop
    with contextlib.ExitStack() as stack:
        own = dict(at)
        for var in (each for each in nest.rows if each not in (line.var, *line.pixel)):
            step = stack.enter_context(w.loop(*bounds[var]))
            own[var] = step % as_tile(periods[var]) if var in periods else step
        line.run(own, *bounds[line.var], periods.get(line.var))


def _strips(w: KernelWriter, name: str, tiling: Tiling) -> int:
    if tiling.slide is None:
        return 1
    units, most = w.target.compute_units, typical(tiling.slide.steps) // (_LEAST_STRIP * tiling.slide.halo)
    least = units // math.gcd(units, tiling.tiles) if tiling.tiles < _WORKERS_FOR_A_CORE * units else 1
    default = least * max(min(most // least, _WORKERS_FOR_A_CORE * units // (least * tiling.tiles)), 1)
    if (strips := w.choice(f"{name}_strips", default, least, 2 * default, 4 * default)) < 1:
        raise ArgumentError(f"{name}_strips must be at least 1, but is {strips!r}")
    return strips


def write_chain(w: KernelWriter, name: str, outer: Memory, tiling: Tiling) -> None:
    layout, strips = Layout(tiling, w.target.line_bytes), _strips(w, name, tiling)
    counts = {cut: cdiv(cut.steps, steps) for cut, steps in tiling.blocks.items()}
    tasks = as_tile(count([*counts.values(), strips]))
    workers = min(tiling.tiles * strips, _WORKERS_FOR_A_CORE * w.target.compute_units)
    worker, own = w.groups(workers) + w.items(1), {}
    for buffer in (place.buffer for place in layout.places.values()):
        pitch = round_up(buffer.span, w.target.line_bytes)
        scratch = w.scratch(buffer.dtype, pitch * workers, buffer.name)
        own[buffer] = window(scratch, (buffer.span,), (1,), worker * as_tile(pitch))
    memory = WindowMemory(w, outer, own)
    lines = {nest: _Line(w, f"{name}_{at}", memory, layout, nest) for at, nest in enumerate(tiling.nests)}
    host = max(lines, key=lambda nest: len(nest.nodes))
    if runs := next_rows(layout, host):
        lines[host].ahead = runs * w.choice(f"{name}_prefetch", True, False)
    with w.loop(worker * tasks // workers, (worker + 1) * tasks // workers) as task, contextlib.ExitStack() as stack:
        at, strip, rest = At(), None, task // strips
        for cut in reversed(counts):
            at[layout.origins[cut]] = rest % as_tile(counts[cut]) * tiling.blocks[cut]
            rest //= as_tile(counts[cut])
        if tiling.slide:
            strip, end = ((task % strips + side) * as_tile(tiling.slide.steps) // strips for side in (0, 1))
            at[layout.origins[tiling.slide]] = stack.enter_context(w.loop(strip, end + layout.warm_up))
        for nest, line in lines.items():
            _run_nest(w, layout, nest, line, at, strip)
