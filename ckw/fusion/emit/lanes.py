"""Runs neighbouring iterations of an independent loop as the lanes of a vector. Each lane goes its own way."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckw.fusion import graph
from ckw.fusion.emit.crews import Crew
from ckw.fusion.emit.frames import Body, LoopFrame
from ckw.fusion.graph import ACCUMULATE, GraphNode
from ckw.fusion.graph.indices import Data, Div, Index, LoopVar, Ramp
from ckw.fusion.lowering.independent import is_copy
from ckw.fusion.lowering.nests import Allocation, Nest, Write
from ckw.ir import build
from ckw.ir.node import LOADED, Node
from ckw.ir.sizes import Size, prefer
from ckw.writer import api as tiles
from ckw.writer.api import Tile
from ckw.writer.operands import as_index, as_tile, elementwise

# A loop this short is written out, so that small arrays can stay in registers.
_MOST_UNROLLED = 4
_MOST_TURNED = 16


def by_lane(size: Size) -> Tile:
    """Its value, which is a row if it follows from a symbol that differs between lanes."""
    node: Node = as_index(size, "a size").row(0)
    return Tile([node], (node.lanes,) * (node.lanes > 1))


def _times(a: Tile, b: Tile) -> Any:
    """A product of sizes may look vast to the writer, which would let it wrap. Only one of data really can."""
    return a * b if (a.row(0).flags & LOADED) and a.row(0).lo < -(2**60) else elementwise(build.mul, a, b)


@dataclass
class _Frame(LoopFrame):
    """One step of a nest's loops, for every lane."""

    crew: Any = None

    def _branches(self, node: GraphNode) -> bool:
        return False

    def index(self, index: Index, first: bool = False) -> Any:
        total = by_lane(index.constant)
        for atom, factor in index.terms.items():
            if isinstance(atom, LoopVar | Data):
                value = self.at[atom] if isinstance(atom, LoopVar) else self.value(atom.node)
            elif isinstance(atom, Ramp):
                value = tiles.maximum(self.index(atom.inner), 0)
            else:
                value = divmod(self.index(atom.inner), by_lane(atom.by))[not isinstance(atom, Div)]
            total = total + _times(as_index(value, "an index"), by_lane(factor))
        return total

    def _load(self, buffer: Allocation, at: Index) -> Any:
        return self.crew.load(buffer, self.index(at))


class Lanes(Crew):
    """Each lane has its `own` buffers."""

    def __init__(self, outer: Crew, width: int, own: Collection[Allocation]) -> None:
        super().__init__(outer.w, outer.name, outer.memory, None)
        self.shape = (width,) * (width > 1)
        self._width, self._arrays, self._numbers_of = width, {}, {}
        for buffer in own:
            if buffer.span == 1:
                self._numbers_of[buffer] = self.w.var(tiles.zeros(self.shape, buffer.dtype))
                self._numbers_of[buffer].suggest_name(buffer.name)
            else:
                self._arrays[buffer] = outer.memory.interleaved(buffer, width)

    def _place(self, buffer: Allocation, at: Tile) -> tuple[Any, tuple[Any, ...]]:
        if buffer in self._arrays:
            return self._arrays[buffer], (at, tiles.arange(self._width) if self.shape else 0)
        return self.memory.flat(buffer), (at,)

    def load(self, buffer: Allocation, at: Tile) -> Any:
        if (
            register := self._numbers_of.get(
                buffer, None if buffer in self._arrays else self.memory.registers.get(buffer)
            )
        ) is not None:
            return register[...]
        tensor, place = self._place(buffer, at)
        return tensor.load(place, as_tile(place[-1]).shape)

    def _store(self, frame: _Frame, stores: Sequence[Write]) -> None:
        """Everything is computed before anything is written."""
        made = [
            (x.buffer, frame.index(x.address), tiles.broadcast_to(frame.value(x.value), self.shape)) for x in stores
        ]
        for buffer, at, value in made:
            if buffer in self._numbers_of:
                self._numbers_of[buffer].set(value)
            else:
                tensor, (*outer, last) = self._place(buffer, at)
                tensor.store(value, (*outer, tiles.broadcast_to(last, self.shape)))

    @contextlib.contextmanager
    def loop(self, count: Size | None) -> Iterator[Any]:
        """The counter is the same for all the lanes that are still in the loop."""
        w, most = self.w, None if count is None else by_lane(count)
        with w.loop(2**62 if most is None else most.max() if most.shape else most) as counter:
            if most is not None and most.shape:
                with w.if_(counter >= most):
                    w.break_()
            yield counter

    def _steps(self, frame: _Frame, over: Sequence[LoopVar]) -> Iterator[Any]:
        short = [var for var in over if isinstance(var.size, int) and var.size <= _MOST_UNROLLED][-2:]
        with contextlib.ExitStack() as stack:
            at = {var: stack.enter_context(self.loop(var.size)) for var in over if var not in short}
            for steps in itertools.product(*(range(var.size) for var in short)):
                yield frame.inner(at | dict(zip(short, steps, strict=True)))

    def frame(self, node: GraphNode) -> _Frame:
        return _Frame(Body(self.w, self.memory, Nest((), (), ())), {}, crew=self)

    def _copy_turned(self, nest: Nest, frame: _Frame) -> bool:
        """Copies each lane's row to or from its own array in square tiles, if that is what the nest does."""
        if not self.shape or not is_copy(nest):
            return False
        (var,), (store,), w = nest.rows, nest.stores, self.w
        source, target = (store.value.arg, store.value.indices[0]), (store.buffer, store.address)
        (own, _), (shared, at) = (target, source) if (loads := store.buffer in self._arrays) else (source, target)
        side = min(self._width, max(w.target.line_bytes // own.dtype.itemsize, 1), _MOST_TURNED)
        if own not in self._arrays or shared in self._arrays or not prefer(var.size - side):
            return False
        if (
            not by_lane(at.constant).shape
            or by_lane(var.size).shape
            or (source if not loads else target)[1].constant != 0
        ):
            return False
        flat, starts = self.memory.flat(shared), by_lane(at.constant)
        with w.loop(0, as_tile(var.size), side) as step:
            first = tiles.minimum(step, var.size - side)  # The last tile steps back.
            for lane in range(0, self._width, side):
                rows = [starts[each] + first for each in range(lane, min(lane + side, self._width))]
                if loads:
                    for row in rows:  # The next lanes' rows arrive meanwhile.
                        flat.prefetch(row + (starts[1] - starts[0]) * self._width)
                    self._arrays[own].store(tiles.stack([flat.load(row, side) for row in rows]).T, (first, lane))
                else:
                    turned = self._arrays[own].load((first, lane), (side, len(rows))).T
                    for number, row in enumerate(rows):
                        flat.store(turned[number], row)
        return True

    def run(self, nest: Nest) -> None:
        outside = self.frame(nest.roots[0])
        if self._copy_turned(nest, outside):
            return
        if nest.rows and not nest.levels:
            outside.hoist([each.value for each in nest.stores], (*nest.rows, *nest.sweep))
        for row in self._steps(outside, nest.rows):
            for level in nest.levels:
                row.hoist([each.args[0] for each in level], nest.sweep)
                starts = (graph.identity(each.arg[0], each.dtype).arg for each in level)
                totals = [self.w.var(start) for start in map(functools.partial(tiles.full, self.shape), starts)]
                for frame in self._steps(row, nest.sweep):
                    for each, total in zip(level, totals, strict=True):
                        total.set(ACCUMULATE[each.arg[0]](total[...], frame.value(each.args[0])))
                row.known |= {each: total[...] for each, total in zip(level, totals, strict=True)}
            row.hoist([each.value for each in nest.stores], nest.sweep)
            swept = [each for each in nest.stores if nest.swept(each)]
            for frame in self._steps(row, nest.sweep) if swept else ():
                self._store(frame, swept)
            self._store(row, [each for each in nest.stores if each not in swept])

    def flag(self) -> Any:
        return self.w.var(tiles.zeros(self.shape, bool))

    def trust(self, number: Tile, least: int, most: Size | None) -> None:
        """A lane that is off may have any number."""
