"""The rows of memory that a sliding chain is about to need. They can arrive while its heaviest nest computes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ckw.fusion.emit.chains.windows import Layout
from ckw.fusion.graph.indices import Index, LoopVar, as_index
from ckw.fusion.lowering.chains.cuts import Cut
from ckw.fusion.lowering.chains.margins import margin, piece
from ckw.fusion.lowering.chains.tilings import line_var
from ckw.fusion.lowering.nests import Allocation, Nest, typical
from ckw.fusion.lowering.schedule import MAX_INTERLEAVED
from ckw.ir.sizes import example

_LEAST_BYTES = 2**21
_MOST_RUNS = 12
_MOST_PLANES = 4
# Rows that are no further apart belong to one stencil, whose last row alone is new.
_NEAR = 16


@dataclass(frozen=True)
class Run:
    """It moves on by `step` elements for each iteration of a line."""

    buffer: Allocation
    start: Index
    step: int


def _runs(layout: Layout, slide: Cut, nest: Nest) -> Iterator[Run]:
    down, across, span = slide.variables[nest], line_var(nest), slide.needed[nest]
    inside, width = nest, margin(nest, down)
    for var in (down, across):
        inside = piece(inside, var, margin(nest, var), var.size - margin(nest, var))
    own = {var.name: var for var in inside.rows}
    row = (as_index(layout.origins[slide]) - layout.warm_up + 1) * span.rate + span.hi - width
    fixed = {cut.variables[nest]: as_index(layout.origins[cut]) for cut, x in layout.tiling.blocks.items() if x == 1}
    found: list[tuple[Allocation, Index]] = []
    for node in (*inside.loads, *(store.target for store in inside.stores)):
        if node.arg not in layout.places and node.arg.typical_bytes >= _LEAST_BYTES and node.indices[0].linear:
            found.append((node.arg, node.indices[0]))
    leading: list[tuple[Allocation, Index]] = []
    for buffer, at in sorted(found, key=lambda each: -example(each[1].constant)):
        step, pitch = (at.terms.get(own.get(var.name, var), 0) for var in (across, down))
        others: list[LoopVar] = [x for x in inside.rows if x.name not in (down.name, across.name) and x not in fixed]
        planes = [var for var in others if example(at.terms.get(var, 0)) > MAX_INTERLEAVED]
        if not isinstance(step, int) or not 0 < step <= MAX_INTERLEAVED or example(pitch) <= 0:
            continue
        if any(x is buffer and example(y.constant - at.constant) < _NEAR * example(pitch) for x, y in leading):
            continue
        leading.append((buffer, at))
        start = fixed | dict.fromkeys([*others, own[across.name]], Index()) | {own[down.name]: row}
        if all(typical(var.size) <= _MOST_PLANES for var in planes):
            for plane in itertools.product(*(map(as_index, range(typical(var.size))) for var in planes)):
                yield Run(buffer, at.substitute(start | dict(zip(planes, plane, strict=True))), step)


def next_rows(layout: Layout, host: Nest) -> list[Run]:
    """The `host`'s own accesses are spread over its time already."""
    if (slide := layout.tiling.slide) is None or max(layout.tiling.blocks.values(), default=1) > 1:
        return []
    return [run for nest in layout.tiling.nests if nest is not host for run in _runs(layout, slide, nest)][:_MOST_RUNS]
