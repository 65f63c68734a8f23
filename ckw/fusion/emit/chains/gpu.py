"""A chain on a GPU: a group fills a tile of each array in turn, with its halo, in local memory."""

from __future__ import annotations

import functools
import operator

from ckw.fusion.emit.chains.windows import Layout, WindowFrame, WindowMemory
from ckw.fusion.emit.frames import Body
from ckw.fusion.emit.memory import Memory
from ckw.fusion.graph.shapes import c_strides, count
from ckw.fusion.lowering.chains.tilings import Tiling
from ckw.fusion.lowering.nests import Allocation, typical
from ckw.writer.api import KernelWriter, cdiv
from ckw.writer.operands import as_tile


def write_chain(w: KernelWriter, name: str, outer: Memory, tiling: Tiling) -> None:
    layout = Layout(tiling, 0)
    ids = w.groups(*(cdiv(cut.steps, steps) for cut, steps in tiling.blocks.items()))
    sides = zip(tiling.blocks.items(), ids if len(tiling.blocks) > 1 else [ids], strict=True)
    origins = {layout.origins[cut]: number * steps for (cut, steps), number in sides}
    items = w.choice(f"{name}_items", *(min(each, w.target.max_items) for each in (256, 128, 512)))
    item, buffers = w.items(items), [place.buffer for place in layout.places.values()]
    memory = WindowMemory(w, outer, {each: w.local(each.dtype, typical(each.span), each.name) for each in buffers})
    fresh: set[Allocation] = set()
    for nest in tiling.nests:
        placed, extents = layout.placed(nest), tiling.extents(nest)
        if not fresh.isdisjoint(placed.reads):
            w.barrier()
            fresh.clear()
        fresh.update(placed.writes)
        with w.loop(0, count(extents), items) as start:
            number, digits = start + item, zip(nest.rows, extents, c_strides(extents), strict=True)
            at, inside = {var: number // stride % size for var, size, stride in digits}, [number < count(extents)]
            for cut in tiling.blocks:
                var, span = cut.variables[nest], cut.needed[nest]
                at[var] += layout.first(cut, nest, origins)
                if cut.period is None or (span.lo, span.hi) == (0, 0):
                    inside += [at[var] >= 0, at[var] < as_tile(var.size)]
                else:
                    at[var] %= as_tile(cut.period)
            with w.if_(functools.reduce(operator.and_, inside)):
                WindowFrame(Body(w, memory, placed), origins | at).store(placed.stores)
