"""Shares the work of a serial stage among a CPU's cores, which stay in the kernel and meet between its nests.

A large nest becomes a loop over a fixed number of parts, so no result depends on how many cores come.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import replace

from ckw.fusion import graph
from ckw.fusion.graph import INT64, MicroOp
from ckw.fusion.graph.indices import Index, LoopVar, address, as_index, minimum
from ckw.fusion.graph.shapes import c_strides, count
from ckw.fusion.graph.steps import Let, Repeat
from ckw.fusion.lowering import ranges
from ckw.fusion.lowering.assigns import needs_turns
from ckw.fusion.lowering.code import Code, Control, Item, Parts, Shared, Swap, items
from ckw.fusion.lowering.independent import count_of, is_independent, nested, weighed, work_of
from ckw.fusion.lowering.nests import Allocation, Nest, Write, fold, load, typical
from ckw.fusion.lowering.schedule import slope
from ckw.fusion.lowering.stages import Serial
from ckw.ir.sizes import Size, Symbol, symbolic
from ckw.writer.api import Target

# Each member waits for every other, which takes longer as they get more.
MOST_MEMBERS = 32
# Work is counted in additions of 8 bytes. A meeting is priced for cores that share no cache.
_MEETING, _GATHERING = 2**15, 2**20
# What it takes for an element to reach another core.
_CROSSING = 24
# A smaller part is done by the leader, though the data may then have to cross.
_LEAST_PART = 2**12
# The elements of a vector, in whole ones of which the innermost loop is cut.
_LANES = 16


def most_members(target: Target) -> int:
    return min(target.compute_units, MOST_MEMBERS) if target.teams else 1


def _nest_work(nest: Nest) -> int:
    if not (nest.rows or nest.sweep):
        return work_of(nest) * _LANES // 2
    return work_of(nest) * max(4, *(each.dtype.itemsize for each in nest.reads + nest.writes)) // 8


def _work(code: Code) -> int:
    return sum(times * _nest_work(item) for item, times in weighed(code) if isinstance(item, Nest))


def _crossing(loop: Shared, written: Collection[Allocation]) -> int:
    """How many elements it reads backwards, and so from the parts of other members."""
    nests = (item for item, _ in weighed(loop.blocks[0]) if isinstance(item, Nest) and isinstance(loop, Parts))
    return sum(
        nest.height * nest.length * count_of(loop)
        for nest in nests
        for each in nest.loads
        if each.arg in written and any((slope(each.indices[0], var) or 0) < 0 for var in (*nest.rows, *nest.sweep)[:1])
    )


def _gain(code: Code, members: int, written: Collection[Allocation]) -> int:
    """The work by which a team is quicker than one core."""
    gain = -_GATHERING
    for item, times in weighed(code):
        if isinstance(item, Shared):
            with ranges.inside(item.step):
                lost = _MEETING * members.bit_length() // 2 + _CROSSING * _crossing(item, written)
            gain += times * (_work((item,)) * (members - 1) // members - lost)
    return gain


def _let(symbol: Symbol, value: Index, most: Size) -> Control:
    return Control(Let(symbol, value, most), graph.make(MicroOp.INDEX, INT64, (), indices=[value]))


class _Sharer:
    def __init__(self, parts: int) -> None:
        self._parts, self._numbers = parts, itertools.count()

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
        return _work((item,)) >= self._parts * _LEAST_PART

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
        if var := self._long_enough(nest, nest.rows):
            return [self._in_parts(nest, var)[0]]
        if nest.is_plain and not nest.revisits and (var := self._long_enough(nest, nest.sweep)):
            return self._reduced_in_parts(nest, var)
        if nest.rows and typical((var := max(nest.rows, key=lambda x: typical(x.size))).size) >= self._parts:
            return [self._in_parts(nest, var)[0]]
        return [nest]

    def _multiple(self, nest: Nest, var: LoopVar) -> int:
        every = {*nest.rows, *nest.sweep}
        is_along_memory = any(at.slope(var) in (1, -1) and at.vars == every for at in nest.indices())
        return _LANES if is_along_memory and typical(var.size) >= 2 * _LANES * self._parts else 1

    def _long_enough(self, nest: Nest, among: tuple[LoopVar, ...]) -> LoopVar | None:
        """The outermost whose parts are about equal."""
        return next((x for x in among if typical(x.size) >= 8 * self._parts or x.size == self._parts), None)

    def _in_parts(self, nest: Nest, var: LoopVar) -> tuple[Parts, Index]:
        """A loop that does a part of the variable's steps in each iteration, and its counter."""
        number, multiple = next(self._numbers), self._multiple(nest, var)
        part, start, length = (Symbol(f"team{number}_{each}", 0) for each in ("part", "start", "length"))
        usual = (var.size + self._parts * multiple - 1) // (self._parts * multiple) * multiple
        left, own = var.size - symbolic(start), LoopVar(var.name, symbolic(length))
        rows, sweep = ([own if each == var else each for each in among] for among in (nest.rows, nest.sweep))
        body = (
            _let(start, minimum(as_index(symbolic(part) * usual), var.size), var.size),
            _let(length, minimum(as_index(left), usual), left),
            nest.substitute({var: as_index(own) + symbolic(start)}, rows, sweep),
        )
        return Parts(Repeat(part, self._parts, ()), None, (body,), frozenset()), as_index(symbolic(part))

    def _reduced_in_parts(self, nest: Nest, var: LoopVar) -> list[Item]:
        loop, part = self._in_parts(nest, var)
        *lets, own = loop.blocks[0]
        assert isinstance(own, Nest)
        room = tuple(ranges.capacity(each.size) for each in nest.rows)
        row, each_part = address([*map(as_index, nest.rows)], c_strides(room)), LoopVar("part", self._parts)
        stores, finished = [], {}
        for whole, partial in zip(nest.levels[0], own.levels[0], strict=True):
            results = Allocation("parts", whole.dtype, self._parts * count(room))
            stores.append(Write(results, part * count(room) + row, partial))
            finished[whole] = fold(whole.arg[0], [each_part], load(results, as_index(each_part) * count(room) + row))
        first = replace(loop, blocks=((*lets, replace(own, stores=tuple(stores))),))
        return [first, replace(nest.replacing(finished), sweep=(each_part,))]


def with_team(stage: Serial, target: Target) -> Serial:
    """The same stage, unless enough of its work can be shared."""
    if (most := most_members(target)) == 1 or stage.grid is not None:
        return stage
    best, gain = stage, (whole := _work(stage.code)) // 8  # For less, the other cores had better be left free.
    for members in sorted({min(each, most) for each in (2, 4, 8, 16, 32)}) if whole > _GATHERING else ():
        code = _Sharer(members).code(stage.code)
        if (found := _gain(code, members, {*stage.writes})) <= gain:
            break
        best, gain = Serial(code, None, members, whole), found
    return best
