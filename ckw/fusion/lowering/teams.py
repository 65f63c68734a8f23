"""Shares the work of a serial stage among a CPU's cores, which stay in the kernel and meet between its nests.

A large nest becomes a loop over a fixed number of parts, so no result depends on how many cores come.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from ckw.fusion import graph
from ckw.fusion.graph import INT64, MicroOp
from ckw.fusion.graph.indices import Index, LoopVar, address, as_index, minimum
from ckw.fusion.graph.shapes import c_strides, count
from ckw.fusion.graph.steps import Let, Repeat
from ckw.fusion.lowering import ranges
from ckw.fusion.lowering.assigns import needs_turns
from ckw.fusion.lowering.code import Code, Control, Item, Parts, Shared, Swap, items
from ckw.fusion.lowering.independent import count_of, is_independent, nested
from ckw.fusion.lowering.nests import Allocation, Nest, Write, fold, load, typical
from ckw.fusion.lowering.stages import Serial
from ckw.fusion.lowering.team_costs import GATHERING, accesses, crossing, gain, strides, work
from ckw.ir.sizes import Size, Symbol, proven, symbolic
from ckw.writer.api import Target

# Each member waits for every other, which takes longer as they get more.
MOST_MEMBERS = 32
# A nest with less work for each member is left to the leader.
_LEAST_PART = 2**12
# The fewest steps in a part, for the parts to be about equal.
_LEAST_STEPS = 8
# The elements of a vector, in whole ones of which the innermost loop is cut.
_LANES = 16


def most_members(target: Target) -> int:
    return min(target.compute_units, MOST_MEMBERS) if target.teams else 1


def _let(symbol: Symbol, value: Index, most: Size) -> Control:
    return Control(Let(symbol, value, most), graph.make(MicroOp.INDEX, INT64, (), indices=[value]))


class _Sharer:
    def __init__(self, parts: int, stage: Serial) -> None:
        self._parts, self._written, self._numbers = parts, {*stage.writes}, itertools.count()

    def code(self, code: Code) -> Code:
        made: list[Item] = []
        with ranges.scope():
            for item in code:
                if isinstance(item, Control):
                    made.append(self._control(item))
                    ranges.passed(item.step)
                else:
                    made += self._nest(item) if isinstance(item, Nest) else [item]
        return tuple(made)

    def _is_large(self, item: Item) -> bool:
        """A column that the members write is better not fetched by the leader, however little it does with it."""
        fetched = (x for x in accesses(item) if x.arg in self._written) if isinstance(item, Nest) else ()
        return work((item,)) + max(map(crossing, fetched), default=0) // 8 >= self._parts * _LEAST_PART

    def _control(self, item: Control) -> Control:
        inner = []
        for number, block in enumerate(item.blocks):
            with ranges.inside(item.step, number):
                inner.append(self.code(block))
        if is_independent(item) and self._is_large(item) and not any(isinstance(x, Swap) for x in items((item,))):
            levels = [item, *filter(None, [nested(item)])]
            is_long = typical(count([*map(count_of, levels)])) >= 4 * self._parts
            if is_long or not any(isinstance(each, Shared) for each in items(inner[0])):
                return Shared(item.step, item.value, item.blocks, item.own)
        return replace(item, blocks=tuple(inner))

    def _nest(self, nest: Nest) -> list[Item]:
        if nest.call or not self._is_large(nest) or needs_turns(nest):
            return [nest]
        # The outermost in memory leaves each member with the same part of an array from nest to nest.
        steps = strides(max(accesses(nest), key=lambda each: len(each.vars)))
        among = nest.rows + nest.sweep * (nest.is_plain and bool(nest.levels) and not nest.revisits)
        outermost_first = sorted(among, key=lambda each: -abs(steps.get(each, 0)))
        long = [each for each in outermost_first if typical(each.size) >= _LEAST_STEPS * self._parts]
        var = next(iter(long), max(nest.rows, key=lambda each: typical(each.size), default=None))
        if var is None or typical(var.size) < self._parts:
            return [nest]
        if var in nest.sweep:
            return self._reduced_in_parts(nest, var)
        return [self._in_parts(nest, var, self._new_counter())]

    def _multiple(self, nest: Nest, var: LoopVar) -> int:
        every = {*nest.rows, *nest.sweep}
        is_along_memory = any(at.slope(var) in (1, -1) and at.vars == every for at in nest.indices())
        return _LANES if is_along_memory and typical(var.size) >= 2 * _LANES * self._parts else 1

    def _new_counter(self) -> Symbol:
        return Symbol(f"team{next(self._numbers)}", 0)

    def _in_parts(self, nest: Nest, var: LoopVar, counter: Symbol) -> Parts:
        """A loop that does a part of the variable's steps in each iteration."""
        start, length = (Symbol(f"{counter.name}_{each}", 0) for each in ("start", "length"))
        multiple = self._multiple(nest, var)
        usual = (var.size + self._parts * multiple - 1) // (self._parts * multiple) * multiple
        first, lets = symbolic(counter) * usual, list[Item]()
        if not proven(var.size - (self._parts - 1) * usual):
            first, lets = symbolic(start), [_let(start, minimum(as_index(first), var.size), var.size)]
        left, own = var.size - first, LoopVar(var.name, symbolic(length))
        lets.append(_let(length, minimum(as_index(left), usual), left))
        rows, sweep = ([own if each == var else each for each in among] for among in (nest.rows, nest.sweep))
        body: Code = (*lets, nest.substitute({var: as_index(own) + first}, rows, sweep))
        return Parts(Repeat(counter, self._parts, ()), None, (body,), frozenset(), length)

    def _reduced_in_parts(self, nest: Nest, var: LoopVar) -> list[Item]:
        """Each part has results of its own, which a second nest combines."""
        counter, part = self._new_counter(), LoopVar("part", self._parts)
        room = tuple(ranges.capacity(each.size) for each in nest.rows)
        row = address([*map(as_index, nest.rows)], c_strides(room))
        stores, finished = [], {}
        for each in nest.levels[0]:
            results = Allocation("parts", each.dtype, self._parts * count(room))
            stores.append(Write(results, row + symbolic(counter) * count(room), each))
            finished[each] = fold(each.arg[0], [part], load(results, row + as_index(part) * count(room)))
        partial = self._in_parts(replace(nest, stores=tuple(stores)), var, counter)
        return [partial, replace(nest.replacing(finished), sweep=(part,))]


def with_team(stage: Serial, target: Target) -> Serial:
    """The same stage, unless enough of its work can be shared."""
    if (most := most_members(target)) == 1 or stage.grid is not None:
        return stage
    best, enough = stage, (whole := work(stage.code)) // 8  # For less, the other cores had better be left free.
    for members in sorted({min(each, most) for each in (2, 4, 8, 16, 32)}) if whole > GATHERING else ():
        code = _Sharer(members, stage).code(stage.code)
        if (found := gain(code, members)) <= enough:
            break
        best, enough = Serial(code, None, members, whole), found
    return best
