"""A serial stage's memory: scalars in registers, small arrays of its own, and arrays that change places."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, cast

from ckw.fusion.emit.memory import Memory
from ckw.fusion.graph import DType, Shape
from ckw.fusion.lowering.code import Shared, items
from ckw.fusion.lowering.nests import Allocation, Nest, Place
from ckw.fusion.lowering.stages import Serial
from ckw.ir.sizes import Size
from ckw.writer import api as tiles
from ckw.writer.api import KernelWriter, Tensor
from ckw.writer.operands import as_tile
from ckw.writer.trusted import window

_MOST_PRIVATE_BYTES = 1024
_MOST_PRIVATE_ARRAYS = 32


def in_registers(stage: Serial) -> list[Allocation]:
    """The buffers of one element that no vector touches, and that members do not write for each other."""
    nests = [item for item in stage.items if isinstance(item, Nest)]
    accesses = [node for nest in nests for node in (*nest.loads, *(store.target for store in nest.stores))]
    apart = {node.arg for node in accesses if node.vars} | {x for nest in nests if nest.scatters for x in nest.writes}
    apart |= {x for nest in nests if nest.call for x in nest.reads + nest.writes}
    for loop in (each for each in stage.items if isinstance(each, Shared)):
        apart |= {x for item in items((loop,)) for x in item.writes} - (loop.own or set())
    return [x for x in dict.fromkeys(stage.reads + stage.writes) if x.span == 1 and x not in apart]


def _is_small(buffer: Allocation) -> bool:
    return isinstance(buffer.span, int) and 0 < buffer.typical_bytes <= _MOST_PRIVATE_BYTES


def kept_inside(stage: Serial, own: Collection[Allocation], is_alone: bool) -> list[Allocation]:
    """Those of its `own` buffers, which no other stage touches, that need no scratch."""
    registers = [each for each in in_registers(stage) if each in own]
    small = [
        each
        for each in stage.writes
        if is_alone and each in own and each not in (*registers, *stage.swapped) and _is_small(each)
    ]
    return [*registers, *stage.swapped, *small[:_MOST_PRIVATE_ARRAYS]]


def _is_written_first(buffer: Allocation, stage: Serial) -> bool:
    first = next(item for item in stage.items if buffer in item.reads + item.writes)
    return first in stage.code and buffer not in first.reads


class OwnMemory(Memory):
    """Its views are not checked. `inside` are the buffers that the kernel has no memory for."""

    def __init__(self, w: KernelWriter, outer: Memory, stage: Serial, inside: Collection[Allocation]) -> None:
        super().__init__(w, outer.tensors, outer.scalars, [])
        self._w, self._outer, self.scratch = w, outer, dict(outer.scratch)
        self._offsets: dict[Allocation, Any] = {}
        self._pitches: dict[Allocation, Size] = {}
        self._worker: Any = 0
        self._workers, self._own = 1, cast(Collection[Allocation], ())
        for buffer in in_registers(stage):
            is_new = buffer in inside or _is_written_first(buffer, stage)
            start = tiles.zeros((), buffer.dtype) if is_new else outer.flat(buffer).load(0)
            self.registers[buffer] = w.var(start, buffer.dtype)
            self.registers[buffer].suggest_name(buffer.name)
        # The registers that later stages, or the caller, may read.
        self.lasting = [each for each in stage.writes if each in self.registers and each not in inside]
        pools: dict[Hashable, list[Allocation]] = {}
        for buffer in stage.swapped:
            pools.setdefault((buffer.dtype, buffer.span), []).append(buffer)
        for pool in pools.values():
            self._share(pool)
        for buffer in inside:
            if buffer not in self.registers and buffer not in self.scratch:
                self.scratch[buffer] = w.private(buffer.dtype, buffer.span, buffer.name)  # type: ignore[arg-type]

    def _share(self, pool: list[Allocation]) -> None:
        first = pool[0]
        line = max(self._w.target.line_bytes // first.dtype.itemsize, 1)
        pitch = (first.span + line - 1) // line * line
        scratch = self._w.scratch(first.dtype, pitch * len(pool), "swapped")
        for number, buffer in enumerate(pool):
            self.scratch[buffer], self._offsets[buffer] = scratch, self._w.var(pitch * number)
            self._offsets[buffer].suggest_name(buffer.name)

    def divide(self, own: Collection[Allocation], worker: Any, workers: int) -> None:
        """From now on there are several workers, each with its `own` copy of some buffers."""
        self.number_workers(worker, workers)
        self._own = own
        for buffer in self.lasting:
            del self.registers[buffer]
        self.lasting = []

    def number_workers(self, worker: Any, workers: int) -> None:
        """From now on there are several, which all have every register."""
        self._worker, self._workers = worker, workers

    @contextlib.contextmanager
    def for_each_worker(self, own: Sequence[Allocation]) -> Iterator[None]:
        """In this block, each has copies of these buffers for itself."""
        before = self.scratch, self._pitches, self._own
        arrays = [each for each in own if each not in self.registers]
        small = [*filter(_is_small, arrays)][:_MOST_PRIVATE_ARRAYS]
        self.scratch = self.scratch | {x: self._w.private(x.dtype, x.span, x.name) for x in small}  # type: ignore[arg-type]
        self._pitches, self._own = {}, {*arrays} - {*small}
        yield
        self.scratch, self._pitches, self._own = before

    def _part(self, buffer: Allocation, elements: Size) -> tuple[Tensor, Size]:
        """New scratch with room for each worker, and the distance between their parts."""
        line = max(self._w.target.line_bytes // buffer.dtype.itemsize, 1)
        pitch = (elements + line - 1) // line * line
        return self._w.scratch(buffer.dtype, pitch * self._workers, buffer.name), pitch

    def interleaved(self, buffer: Allocation, width: int) -> Tensor:
        """A new array, with a copy of the buffer in each of so many columns."""
        if isinstance(buffer.span, int) and buffer.typical_bytes <= _MOST_PRIVATE_BYTES:
            return self._w.private(buffer.dtype, (buffer.span, width), buffer.name)
        if self._w.target.path == "gpu" and width == 1:  # Neighbouring workers then touch neighbours.
            scratch = self._w.scratch(buffer.dtype, buffer.span * self._workers, buffer.name)
            return window(scratch, (buffer.span, 1), (self._workers, 1), self._worker)
        scratch, pitch = self._part(buffer, buffer.span * width)
        return window(scratch, (buffer.span, width), (width, 1), self._worker * as_tile(pitch))

    def tensor(self, place: Place, shift: Any = None) -> Tensor:
        if (buffer := place.buffer) in self._own and buffer not in self._pitches:
            self.scratch[buffer], self._pitches[buffer] = self._part(buffer, buffer.span)
        start = (
            self._worker * as_tile(self._pitches[buffer]) if buffer in self._pitches else self._offsets.get(buffer, 0)
        )
        return super().tensor(place, start + (0 if shift is None else shift))

    def temporary(self, name: str, dtype: DType, shape: Shape) -> Place:
        """New scratch, of this worker's own."""
        place = Place.new(name, dtype, shape)
        self.scratch[place.buffer], self._pitches[place.buffer] = self._part(place.buffer, place.buffer.span)
        return place

    def swap(self, first: Allocation, second: Allocation) -> None:
        former = self._offsets[first][...]
        self._offsets[first].set(self._offsets[second])
        self._offsets[second].set(former)

    def write_back(self, where: Any) -> None:
        for buffer in self.lasting:
            self._outer.flat(buffer).store(self.registers[buffer], 0, where=where)
