"""Changes to the nests of a serial stage that spare it passes over memory."""

from __future__ import annotations

from ckw.fusion.graph import GraphNode
from ckw.fusion.lowering.assigns import set_aside
from ckw.fusion.lowering.merge import join
from ckw.fusion.lowering.nests import Nest, typical
from ckw.fusion.lowering.schedule import slope

# A column is worth copying if it is read so many times.
_LEAST_REUSE = 4


def with_columns_packed(nest: Nest, name: str) -> list[Nest]:
    """A column that meets each row of a matrix is first copied to a row, so that both are read in vectors."""
    every = (*nest.rows, *nest.sweep)
    whole = [
        each.indices[0] for each in (*nest.loads, *(x.target for x in nest.stores)) if len(each.vars) == len(every)
    ]
    packs: list[Nest] = []
    packed: dict[GraphNode, GraphNode] = {}
    for each in nest.loads if nest.is_plain and whole else ():
        if len(each.vars) == 1 and abs(slope(each.indices[0], var := next(iter(each.vars))) or 0) > 1:
            is_reused = nest.height * nest.length >= _LEAST_REUSE * typical(var.size)
            if is_reused and all(at.slope(var) == 1 for at in whole):
                pack, packed[each] = set_aside(each, [var], f"{name}column")
                packs.append(pack)
    return [*packs, nest.replacing(packed)] if packs else [nest]


def with_later_sum(first: Nest, later: Nest) -> Nest | None:
    """Both reductions in one pass, if they go over the same array."""
    if not first.levels or not later.levels or not {*first.writes}.isdisjoint(later.reads):
        return None
    both = join(first, later)
    return None if both is None or both.revisits else both
