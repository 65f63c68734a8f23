"""Where the elements of a chain's windows lie, and the frames that reach them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckw.fusion import graph
from ckw.fusion.emit.frames import LoopFrame
from ckw.fusion.emit.memory import Memory
from ckw.fusion.graph import GraphNode, MicroOp, layouts
from ckw.fusion.graph.indices import Index, LoopVar, as_index
from ckw.fusion.lowering.chains.cuts import Cut
from ckw.fusion.lowering.chains.margins import margin
from ckw.fusion.lowering.chains.tilings import Tiling, line_var
from ckw.fusion.lowering.nests import Allocation, Nest, Place, Write, load
from ckw.ir.sizes import Size
from ckw.writer import api as tiles
from ckw.writer.api import KernelWriter, Tensor, round_up


def _laid_out(tiling: Tiling, buffer: Allocation, line_bytes: int) -> Place:
    """The interior of each row starts on a cache line, if that has any bytes, and on a whole pixel."""
    window, shape = tiling.windows[buffer], tiling.shape(buffer)
    var, strides = line_var(window.writer), list[Size](shape)
    span: Size = 1
    lead = unit = 0
    for axis in layouts.order(window.place.strides)[::-1]:
        strides[axis], span = span, span * shape[axis]
        if line_bytes and var in window.at[axis].vars and isinstance(pixel := strides[axis], int):
            unit = math.lcm(line_bytes // buffer.dtype.itemsize or 1, pixel)
            lead, span = -margin(window.writer, var) * pixel % unit + unit, round_up(span, unit)
    return Place(Allocation(buffer.name, buffer.dtype, span + 3 * unit), shape, tuple(strides), lead)


class Layout:
    """Each cut has a variable in `origins`: the first step of a tile, or for a slide, its step and `warm_up`."""

    def __init__(self, tiling: Tiling, line_bytes: int) -> None:
        self.tiling, slide = tiling, tiling.slide
        self.warm_up = slide.halo if slide else 0
        every = [*tiling.blocks, *filter(None, [slide])]
        self.origins = {cut: LoopVar(f"tile{at}", cut.steps + self.warm_up + 1) for at, cut in enumerate(every)}
        self.places = {buffer: _laid_out(tiling, buffer, line_bytes) for buffer in tiling.windows}

    def _position(self, cut: Cut, buffer: Allocation, at: Index, wraps: bool) -> Index:
        span, slides = cut.held[buffer], cut is self.tiling.slide
        first = (as_index(self.origins[cut]) - self.warm_up * slides) * span.rate + span.lo
        inside = (at - first) % cut.period if wraps and cut.period is not None else at - first
        return (inside + first) % cut.depths[buffer] if slides else inside

    def _load(self, buffer: Allocation, at: Sequence[Index], interior: Cut | None) -> GraphNode:
        own = list(at)
        for cut in self.origins:
            own[cut.axes[buffer]] = self._position(cut, buffer, at[cut.axes[buffer]], cut is not interior)
        return load(self.places[buffer].buffer, self.places[buffer].address(own))

    def placed(self, nest: Nest, interior: Cut | None = None) -> Nest:
        """With addresses in the windows. They need not wrap in the `interior` of a cut."""

        def rule(node: GraphNode) -> GraphNode:
            is_held = node.op is MicroOp.LOAD and node.arg in self.places
            return self._load(node.arg, node.indices[1:], interior) if is_held else node

        stores = []
        for store, value in zip(nest.stores, graph.rewrite([x.value for x in nest.stores], rule), strict=True):
            window = self.tiling.windows.get(store.buffer)
            own = self._load(store.buffer, window.at, interior) if window and window.writer is nest else store.target
            stores.append(Write(own.arg, own.indices[0], value))
        return replace(nest, stores=tuple(stores))

    def first(self, cut: Cut, nest: Nest, at: Mapping[LoopVar, Any]) -> Any:
        """The first iteration that a nest has in the tile, which may be outside its loop."""
        return at[self.origins[cut]] * cut.needed[nest].rate + cut.needed[nest].lo


class WindowMemory(Memory):
    def __init__(self, w: KernelWriter, outer: Memory, windows: Mapping[Allocation, Tensor]) -> None:
        super().__init__(w, outer.tensors, outer.scalars, [])
        self._outer, self._windows = outer, windows

    def flat(self, buffer: Allocation) -> Tensor:
        return self._windows[buffer] if buffer in self._windows else self._outer.flat(buffer)


@dataclass
class WindowFrame(LoopFrame):
    """All its lanes are inside the loops."""

    def _is_exact(self, buffer: Allocation, at: Index) -> bool:
        return False

    def _put(self, buffer: Allocation, at: Index, value: Any, step: Size) -> None:
        self.body.memory.flat(buffer).store(value, self.index(at, first=True))

    def store(self, stores: Sequence[Write], where: Any = None) -> None:
        values = {(x.buffer, x.address): tiles.broadcast_to(self.value(x.value), self.shape) for x in stores}
        for buffer, at in list(values):
            step = at.terms.get(self.across, 1) if self.across else 1
            if isinstance(step, int) and step > 1 and all((buffer, at + lane) in values for lane in range(step)):
                self._put(buffer, at, self._woven([values.pop((buffer, at + lane)) for lane in range(step)]), 1)
            elif (buffer, at) in values:
                self._put(buffer, at, values.pop((buffer, at)), step)
