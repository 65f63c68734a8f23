"""The stages of scatters. A nest's rows never land on one element, and its sweep is taken in order."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ckw.fusion.emit.frames import Body, LoopFrame
from ckw.fusion.emit.stages import nested_loops, starts
from ckw.fusion.graph import DType, MicroOp, postorder
from ckw.fusion.graph.indices import LoopVar, as_index, variables
from ckw.fusion.graph.packs import counter
from ckw.fusion.graph.prices import own_cost
from ckw.fusion.graph.scatters import Manner
from ckw.fusion.lowering.nests import typical
from ckw.fusion.lowering.scatters import ATOMICS, landing_of
from ckw.fusion.lowering.schedule import Schedule, slope
from ckw.ir.sizes import example
from ckw.writer import api as tiles
from ckw.writer.api import KernelWriter

# So many places and values are worked out in vectors, and then landed one by one.
_BLOCK = 512
_SLACK = 16
_LEAST_BLOCKED = 32
_LIGHT = 8
_ROW_PART = 4096
_MOST_OWNERS = 8
_LEAST_SHARED = 2**16
_LEAST_DIVIDED_BYTES = 2**22
_GROUP = 256

At = Mapping[LoopVar, Any]


class _Block:
    """A work-item's own short array. Complex numbers are kept as their parts, for which there are instructions."""

    def __init__(self, w: KernelWriter, dtype: DType, name: str) -> None:
        self._is_complex = dtype.kind == "c"
        own = np.finfo(dtype).dtype if self._is_complex else dtype
        self._arrays = [w.private(own, _BLOCK + _SLACK, name) for _ in range(1 + self._is_complex)]

    def _pairs(self, tile: Any) -> Iterator[tuple[Any, Any]]:
        return zip(self._arrays, (tile.real, tile.imag) if self._is_complex else (tile,), strict=True)

    def store(self, tile: Any, at: Any) -> None:
        for array, part in self._pairs(tile):
            array.store(part, at)

    def sift(self, tile: Any, at: Any, wanted: Any) -> Any:
        """Stores the wanted lanes side by side, and returns their count."""
        counts = [array.store_packed(part, at, where=wanted) for array, part in self._pairs(tile)]
        return counts[0].astype(np.int32)

    def load(self, at: Any, shape: Any = ()) -> Any:
        parts = [array.load(at, shape) for array in self._arrays]
        return tiles.complex(*parts) if self._is_complex else parts[0]


class _Scatter:
    def __init__(self, body: Body, name: str) -> None:
        self.body, self.w, self.nest, self.name = body, body.w, body.nest, name
        (store,) = body.nest.stores
        self.buffer, self.address, (self.value, self.wanted) = store.buffer, store.address, store.value.args
        self.flat, self.landing = body.memory.flat(store.buffer), landing_of(body.nest)
        self.width = self.w.target.vector_width(np.float32)

    def land(self, value: Any, at: Any, wanted: Any = None) -> None:
        if not self.landing.combine and not value.shape:
            # Misses then overlap as those of loads do, and the compiler keeps off x86's slow scatter instruction.
            self.flat.prefetch(at)
        old = self.flat.load(at, value.shape, where=wanted) if self.landing.combine else None
        self.flat.store(self.landing.landed(old, value).astype(self.buffer.dtype), at, where=wanted)

    def lanes(self, outer: LoopFrame, at: At, across: LoopVar, width: int) -> tuple[LoopFrame, Any]:
        """A vector of the loops, and which of its lanes are wanted."""
        frame = outer.inner(at, across=across, width=width)
        inside = frame.index(as_index(across)) < across.size
        return frame, tiles.broadcast_to(frame.value(self.wanted) & inside, frame.shape)

    def values(self, frame: LoopFrame) -> Any:
        return tiles.broadcast_to(frame.value(self.value), frame.shape)

    def start(self, at: At, moving: Sequence[LoopVar]) -> LoopFrame:
        frame = LoopFrame(self.body, at)
        frame.hoist([self.value, self.wanted, *self.address.data], moving)
        return frame

    def at_once(self) -> None:
        frame = LoopFrame(self.body, starts(self.w.grid, dict.fromkeys(self.nest.rows, 1)))
        value, at, wanted = frame.value(self.value), frame.index(self.address), frame.value(self.wanted)
        if self.landing.combine is None:
            self.flat.store(value, at, where=wanted)
        else:
            adds = self.landing.combine is np.add
            self.flat.atomic(ATOMICS[self.landing.combine], value, at, where=wanted & (value != 0) if adds else wanted)

    def one_by_one(self, at: At, loops: Sequence[LoopVar]) -> None:
        outer = self.start(at, loops)
        with nested_loops(self.w, loops) as steps:
            frame = outer.inner(steps)
            self.land(frame.value(self.value), frame.index(self.address), frame.value(self.wanted))

    def packed(self, at: At, across: LoopVar) -> None:
        w, outer = self.w, self.start(at, [across])
        end, block = w.var(tiles.array(outer.index(self.address)).astype(np.int64)), _Block(w, self.value.dtype, "kept")
        with w.loop(0, across.size, _BLOCK) as start:
            count = w.var(np.int32(0))
            with w.loop(start, tiles.minimum(start + _BLOCK, across.size), self.width) as first:
                frame, wanted = self.lanes(outer, {across: first}, across, self.width)
                count += block.sift(self.values(frame), count, wanted)
            with w.loop(0, count, self.width) as first:
                self.flat.store(
                    block.load(first, self.width), end + first, where=first + tiles.arange(self.width) < count
                )
            end += count

    def packed_by_groups(self, across: LoopVar) -> None:
        w, width = self.w, 4
        at = starts(w.groups, dict.fromkeys(self.nest.rows, 1))
        item = w.items(items := max(min(_GROUP, w.target.max_items, w.target.local_bytes // 32), 1))
        outer = self.start(at, [across])
        end = w.var(tiles.array(outer.index(self.address)).astype(np.int64))
        with w.loop(0, across.size, items * width) as first:
            frame, wanted = self.lanes(outer, {across: first + item * width}, across, width)
            count = wanted.sum(dtype=np.int32)
            self.flat.store_packed(self.values(frame), end + w.group_scan("sum", count, exclusive=True), where=wanted)
            end += w.group_reduce("sum", count)

    def in_blocks(self, at: At, owner: Any, owners: int) -> None:
        """An owner takes the values that land in its stretches of memory."""
        w, (*outside, across) = self.w, self.nest.sweep
        whole = counter(self.buffer.span)
        places, values = _Block(w, whole, "places"), _Block(w, self.value.dtype, "values")
        is_masked = self.is_masked(across)
        varies, sifts = across in self.value.vars, owners > 1 or is_masked
        outer = self.start(at, self.nest.sweep)
        with nested_loops(w, outside) as steps, w.loop(0, across.size, _BLOCK) as block:
            length = tiles.minimum(across.size - block, _BLOCK)
            count = w.var(np.int32(0))
            with w.loop(0, length, self.width) as first:
                frame, wanted = self.lanes(outer, {**steps, across: block + first}, across, self.width)
                with w.if_(wanted.any() if is_masked else True):
                    place = tiles.broadcast_to(frame.index(self.address), frame.shape).astype(whole)
                    own = wanted & ((place >> 10) & (owners - 1) == owner.astype(whole)) if owners > 1 else wanted
                    if varies:
                        values.sift(self.values(frame), count, own) if sifts else values.store(
                            self.values(frame), first
                        )
                    if sifts:
                        count += places.sift(place, count, own)
                    else:
                        places.store(tiles.where(own, place, -1), first)
            same = None if varies else outer.inner(steps).value(self.value)
            with w.loop(count if sifts else length) as each:
                self.land(values.load(each) if varies else same, places.load(each))

    def is_masked(self, across: LoopVar) -> bool:
        """Whether data decides which values are wanted, so that a branch would often be guessed wrong."""
        return any(node.op is MicroOp.LOAD and across in node.vars for node in postorder([self.wanted]))

    def in_runs(self, at: At, loops: Sequence[LoopVar], across: LoopVar, owner: Any, owners: int) -> None:
        """Each place starts a run of elements, which go as vectors. An owner takes every so many runs."""
        w, outer = self.w, self.start(at, [*loops, across])
        width = min(self.w.target.vector_width(self.buffer.dtype), 1 << (typical(across.size) - 1).bit_length())
        stop = tiles.minimum(at[across] + _ROW_PART, across.size)
        with nested_loops(w, loops) as steps:
            row = outer.inner(steps)
            start = row.index(self.address - as_index(across))
            tests = [start // max(typical(across.size), 64) % owners == owner] if owners > 1 else []
            tests += [row.value(self.wanted)] if across not in self.wanted.vars else []
            with w.if_(functools.reduce(operator.and_, tests, True)), w.loop(at[across], stop, width) as first:
                frame, wanted = self.lanes(row, {across: first}, across, width)
                self.land(self.values(frame), start + first, wanted)

    def interleaved(self) -> list[LoopVar]:
        """The rows whose elements share cache lines with those of other rows, at each place."""
        rows, line = self.nest.rows, self.w.target.line_bytes // self.buffer.dtype.itemsize
        moves = [abs(example(step)) for atom, step in self.address.terms.items() if not variables(atom) <= {*rows}]
        return [var for var in rows if abs(example(self.address.terms.get(var, 0))) < min([line, *moves]) and moves]

    def owners(self, others: int, pays: bool) -> int:
        """How many work-items go through all the places, each for its own share of the memory."""
        units = min(self.w.target.compute_units, _MOST_OWNERS)
        if units < 2 * others or self.nest.height * self.nest.length < _LEAST_SHARED:
            return 1
        most = 1 << (units // others).bit_length() - 1
        return int(self.w.choice(f"{self.name}_owners", *((most, 1) if pays else (1, most))))

    def grid(self, counts: dict[LoopVar, int], owners: int) -> tuple[At, Any]:
        owner = LoopVar("owner", owners)
        at = starts(self.w.grid, counts | ({owner: 1} if owners > 1 else {}))
        return at, at.pop(owner, None)

    def on_cpu(self) -> None:
        nest, inner = self.nest, self.interleaved()
        runs = [var for var in nest.rows if slope(self.address, var) == 1 and typical(var.size) >= 4]
        counts = {var: 1 for var in nest.rows if var not in inner}
        others = int(np.prod([typical(var.size) for var in counts]))
        if runs:
            across, counts = runs[-1], {var: 1 for var in counts if var != runs[-1]} | {runs[-1]: _ROW_PART}
            owners = self.owners(others * tiles.cdiv(typical(across.size), _ROW_PART), typical(across.size) >= 32)
            at, owner = self.grid(counts, owners)
            self.in_runs(at, [*nest.sweep, *(var for var in inner if var != across)], across, owner, owners)
        elif inner or not nest.sweep or typical(nest.sweep[-1].size) < _LEAST_BLOCKED:
            self.one_by_one(self.grid(counts, 1)[0], [*nest.sweep, *inner])
        else:
            light = sum(own_cost(node) for node in nest.nodes if node is not nest.stores[0].value) <= _LIGHT
            owners = self.owners(others, self.buffer.typical_bytes >= _LEAST_DIVIDED_BYTES)
            at, owner = self.grid(counts, owners)
            usual = owners > 1 or not light or self.is_masked(nest.sweep[-1])
            if owners > 1 or self.w.choice(f"{self.name}_blocks", usual, not usual):
                self.in_blocks(at, owner, owners)
            else:
                self.one_by_one(at, nest.sweep)


def write_in_order(body: Body, plan: Schedule) -> None:
    """Inside a serial stage."""
    work, nest = _Scatter(body, plan.name), body.nest
    runs = [var for var in nest.rows if slope(work.address, var) == 1 and typical(var.size) >= 4]
    is_long = bool(nest.sweep) and typical(nest.sweep[-1].size) >= _LEAST_BLOCKED
    if work.landing.manner is Manner.PACKED and nest.sweep:
        with nested_loops(body.w, nest.rows) as at:
            work.packed(at, *nest.sweep)
    elif runs:
        with body.w.loop(0, runs[-1].size, _ROW_PART) as first:
            others = [*(var for var in nest.rows if var != runs[-1]), *nest.sweep]
            work.in_runs({runs[-1]: first}, others, runs[-1], None, 1)
    elif is_long and not nest.rows and body.w.target.path != "gpu" and work.is_masked(nest.sweep[-1]):
        work.in_blocks({}, None, 1)
    else:
        work.one_by_one({}, [*nest.rows, *nest.sweep])


def write_stage(body: Body, plan: Schedule) -> None:
    work, nest, on_gpu = _Scatter(body, plan.name), body.nest, body.w.target.path == "gpu"
    manner, rows = work.landing.manner, dict.fromkeys(body.nest.rows, 1)
    if manner is Manner.AT_ONCE:
        work.at_once()
    elif manner is Manner.PACKED and nest.sweep and on_gpu:
        work.packed_by_groups(*nest.sweep)
    elif manner is Manner.PACKED and nest.sweep:
        work.packed(starts(body.w.grid, rows), *nest.sweep)
    elif on_gpu:
        work.one_by_one(starts(body.w.grid, rows), nest.sweep)
    else:
        work.on_cpu()
