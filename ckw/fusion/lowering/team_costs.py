"""What a team gains over one core. Work is counted in additions of 8 bytes, and cores are taken to share no cache."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.indices import LoopVar
from ckw.fusion.graph.prices import own_cost
from ckw.fusion.lowering.code import Code, Item, Parts, Shared, items
from ckw.fusion.lowering.independent import count_of, weighed
from ckw.fusion.lowering.nests import Allocation, Nest, typical
from ckw.ir.sizes import example, symbols

GATHERING = 2**20
_MEETING = 24_000
_SCALAR = 8  # One operation that is no vector's.
# For a cache line to go to another core, in a run and on its own.
_LINE_BYTES, _LINE_IN_RUN, _LONE_LINE = 64, 2**8, 2**11
# More lines than these would not have stayed in a core's own cache anyway.
_MOST_LINES = 2**13


def _elements(variables: Collection[LoopVar]) -> int:
    return math.prod(typical(each.size) for each in variables)


def _nest_work(nest: Nest) -> int:
    if not nest.is_plain:
        return nest.height * nest.length * _SCALAR * (1 + sum(map(own_cost, nest.nodes)))
    folded = [each.args[0] for each in nest.nodes if each.op is MicroOp.FOLD]
    once = sum(_elements(each.vars) for each in (*folded, *(store.target for store in nest.stores)))
    work = once + sum(own_cost(each) * _elements(each.vars) for each in nest.nodes)
    if not (nest.rows or nest.sweep):
        return work * _SCALAR
    return work * max(4, *(each.dtype.itemsize for each in nest.reads + nest.writes)) // 8


def work(code: Code) -> int:
    return sum(times * _nest_work(item) for item, times in weighed(code) if isinstance(item, Nest))


def accesses(nest: Nest) -> list[GraphNode]:
    return [*nest.loads, *(store.target for store in nest.stores)]


def strides(access: GraphNode) -> dict[LoopVar, int]:
    """A step that is not even counts as none."""
    (at,) = access.indices
    return {var: example(at.slope(var) or 0) for var in at.vars}


def crossing(access: GraphNode) -> int:
    """What it takes for all that this touches to come from another core."""
    step = min((abs(each) or _LINE_BYTES for each in strides(access).values()), default=_LINE_BYTES)
    apart = min(step * access.dtype.itemsize, _LINE_BYTES)
    lines = min(_elements(access.vars) * apart, access.arg.typical_bytes) // _LINE_BYTES + 1
    return int(min(lines, _MOST_LINES) * (_LONE_LINE if apart == _LINE_BYTES else _LINE_IN_RUN))


@dataclass(frozen=True)
class _Use:
    """A member touches the same part of a buffer in two uses if they have the same `way`."""

    way: str
    times: int
    crossing: int
    writes: bool


def _way(access: GraphNode, loop: Shared | None) -> str:
    if not isinstance(loop, Parts):
        return "alone" if loop is None else "by iterations"
    cut = [step * typical(var.size) for var, step in strides(access).items() if loop.length in symbols([var.size])]
    if not any(cut):
        return "by all"
    stripes = max(typical(access.arg.span) / abs(cut[0] * count_of(loop)), 1)
    return f"in about {2 ** round(math.log2(stripes))} stripes, {'forwards' if cut[0] > 0 else 'backwards'}"


def _uses(code: Code) -> Iterator[tuple[Allocation, _Use]]:
    inside: dict[Item, Shared] = {x: loop for loop in items(code) if isinstance(loop, Shared) for x in items((loop,))}
    for nest, times in weighed(code):
        if isinstance(nest, Nest):
            loop, found = inside.get(nest), dict[tuple[Allocation, str], _Use]()
            for each in accesses(nest):
                if each.arg.span != 1 and each.arg not in ((loop and loop.own) or ()):
                    way = _way(each, loop)
                    found[each.arg, way] = _Use(way, times, crossing(each), each.arg in nest.writes)
            yield from ((buffer, use) for (buffer, _), use in found.items())


def _traffic(code: Code) -> int:
    """A buffer is at home where it is used most. Other uses fetch what has been written since."""
    uses: dict[Allocation, list[_Use]] = defaultdict(list)
    for buffer, use in _uses(code):
        uses[buffer].append(use)
    total = 0
    for own in uses.values():
        ways: Counter[str] = Counter()
        for each in own:
            ways[each.way] += each.times * each.crossing
        home = max(ways.keys() - {"by all"}, key=lambda way: (ways[way], way), default=None)
        written = sum(each.times * each.crossing for each in own if each.writes)
        total += min(ways.total() - ways[home or ""], written)
    return total


def gain(code: Code, members: int) -> int:
    """For code that has `Shared` loops."""
    meeting = _MEETING * members.bit_length() // 2
    loops = ((item, times) for item, times in weighed(code) if isinstance(item, Shared))
    saved = sum(times * (work((loop,)) * (members - 1) // members - meeting) for loop, times in loops)
    return saved - _traffic(code) - GATHERING
