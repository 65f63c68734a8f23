"""The cost model of a chain: how large its tiles are, so that they fit the cache and little is computed twice."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckw.fusion.graph import Shape
from ckw.fusion.graph.indices import LoopVar
from ckw.fusion.graph.shapes import count, is_static
from ckw.fusion.lowering.chains.cuts import Cut, Windows
from ckw.fusion.lowering.nests import Allocation, Nest, typical
from ckw.fusion.lowering.schedule import MAX_INTERLEAVED
from ckw.ir.sizes import prefer
from ckw.writer.api import Target, cdiv

# What a core's windows may take of its second-level cache, and of its first if they are not rings.
_RING_BYTES, _BLOCK_BYTES = 2**19, 2**15
_GROUP_BYTES = 2**15
_GROUP_ELEMENTS = 2048
_LEAST_RUN = 512
# How many times over an element may be computed, on average.
_MOST_WORK = {"gpu": 2.0}
_MOST_WORK_ELSEWHERE = 1.5


def line_var(nest: Nest) -> LoopVar:
    """The innermost variable that is long enough for vectors."""
    return next((var for var in nest.rows[::-1] if typical(var.size) > MAX_INTERLEAVED), nest.rows[-1])


@dataclass(frozen=True)
class Tiling:
    """A tile has so many steps of each cut in `blocks`, and is whole in other directions. It may `slide` along one."""

    nests: Sequence[Nest]
    windows: Windows
    blocks: dict[Cut, int]
    slide: Cut | None = None

    def shape(self, buffer: Allocation) -> Shape:
        """That of a window."""
        own = {cut.axes[buffer]: cut.held[buffer].length(steps) for cut, steps in self.blocks.items()}
        own |= {self.slide.axes[buffer]: self.slide.depths[buffer]} if self.slide else {}
        return tuple(own.get(axis, size) for axis, size in enumerate(self.windows[buffer].place.shape))

    def extents(self, nest: Nest) -> Shape:
        """The iterations of each of a nest's loops, in a tile that does not slide."""
        own = {cut.variables[nest]: cut.needed[nest].length(steps) for cut, steps in self.blocks.items()}
        return tuple(own.get(var, var.size) for var in nest.rows)

    @property
    def bytes(self) -> int:
        return sum(typical(count(self.shape(each))) * each.dtype.itemsize for each in self.windows)

    @property
    def tiles(self) -> int:
        return math.prod(cdiv(typical(cut.steps), steps) for cut, steps in self.blocks.items())

    @property
    def work(self) -> float:
        def times(nest: Nest) -> float:
            spans = ((cut.needed[nest], steps) for cut, steps in self.blocks.items())
            return math.prod(span.length(steps) / (span.rate * steps) for span, steps in spans)

        return sum(map(times, self.nests)) / len(self.nests)

    def halved(self, cut: Cut) -> Tiling:
        steps = self.blocks.get(cut, typical(cut.steps))
        return replace(self, blocks=self.blocks | {cut: cdiv(steps, 2)})


def _on_a_core(whole: Tiling, cuts: Sequence[Cut], target: Target, room: float) -> Tiling | None:
    """Rows are kept whole for as long as can be, since memory is then read in order."""
    last = whole.nests[-1]
    outer = [cut for cut in cuts if last.rows.index(cut.variables[last]) < last.rows.index(line_var(last))]
    outer = [cut for cut in outer if all(cut.variables[nest] != line_var(nest) for nest in whole.nests)]
    lines = [cut for cut in cuts if cut.variables[last] == line_var(last)]
    slide = next((cut for cut in outer if cut.halo and typical(cut.steps) > 2 * cut.halo), None)
    tiling = replace(whole, blocks={cut: 1 for cut in outer if not cut.halo}, slide=slide)
    most = room * (_RING_BYTES if slide else _BLOCK_BYTES)
    for cut in (*outer, *lines):
        least = max(4 * cut.halo, _LEAST_RUN if cut in lines else 1)
        while cut is not slide and tiling.blocks.get(cut, typical(cut.steps)) >= 2 * least:
            if tiling.bytes <= most and (slide or tiling.tiles >= 2 * target.compute_units):
                break
            tiling = tiling.halved(cut)
    return tiling if (slide or tiling.blocks) and tiling.bytes <= 2 * max(room, 1) * _RING_BYTES else None


def _in_a_group(whole: Tiling, cuts: Sequence[Cut], target: Target, room: float) -> Tiling | None:
    last = whole.nests[-1]
    place = last.rows.index(line_var(last))
    tiling = replace(whole, blocks={})
    for cut in cuts:
        own = last.rows.index(cut.variables[last])
        steps = (
            1 if own < place and not cut.halo else min(_GROUP_ELEMENTS, typical(cut.steps) // (1 + bool(cut.period)))
        )
        tiling.blocks[cut] = steps if own > place else 1 << steps.bit_length() - 1
    if not all(is_static(tiling.extents(nest)) for nest in whole.nests):
        return None
    if not all(is_static(tiling.shape(each)) for each in whole.windows):
        return None

    def length(cut: Cut) -> float:
        """Neighbours in memory stay together the longest."""
        return tiling.blocks[cut] / (4 if cut.variables[last] == line_var(last) else 1)

    most = min(target.local_bytes, room * _GROUP_BYTES)
    while tiling.bytes > most or typical(count(tiling.extents(last))) > room * _GROUP_ELEMENTS:
        if not (divisible := [cut for cut, steps in tiling.blocks.items() if steps > 1]):
            return None
        tiling = tiling.halved(max(divisible, key=length))
    return tiling


def tiling_of(
    nests: Sequence[Nest], windows: Windows, cuts: Sequence[Cut], target: Target, room: float = 1
) -> Tiling | None:
    """None if tiles do not pay. They may take so many times the usual `room`."""
    found = (_in_a_group if target.path == "gpu" else _on_a_core)(Tiling(nests, windows, {}), cuts, target, room)
    if found is None or found.work > _MOST_WORK.get(target.path, _MOST_WORK_ELSEWHERE):
        return None
    wrapped = ((cut.period, x.length(steps)) for cut, steps in found.blocks.items() for x in cut.held.values())
    return found if all(period is None or prefer(period - length) for period, length in wrapped) else None
