"""Chooses how a nest runs: which loop becomes the vector, which are written out, and how long sums are staged."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ckw.fusion import graph
from ckw.fusion.graph import DType, GraphNode, MicroOp
from ckw.fusion.graph.indices import Index, LoopVar, address, as_index
from ckw.fusion.graph.shapes import c_strides, count, is_static
from ckw.fusion.lowering import loops
from ckw.fusion.lowering.nests import Allocation, Nest, Write, fold, load, typical
from ckw.ir.powers import power_of_two_above
from ckw.ir.sizes import Size, current, example, prefer, proven
from ckw.writer.api import Target, cdiv, round_up

# `w.choice`
Choose = Callable[..., Any]

# Up to this stride, whole vectors are loaded or stored and their lanes dealt out.
MAX_INTERLEAVED = 16
_MAX_UNROLLED_NODES = 600
WARP = 32
# The columns whose running results a CPU keeps in its nearest cache.
COLUMN_BLOCK = 4096
# Work this small is not worth a second launch.
_SMALL = 2**15
_MAX_PACKED_SWEEP = 1024
_MAX_PACKS = 4
_MIN_REUSE = 32
_MAX_TILED_NODES = 120
_LONG_RUN = 256
_MAX_ROW = 2**18
# Work that pays for two more launches.
_LEAST_BORDERED = 2**19
# A dynamic row may be this long and yet be summed in one run. There is one limit, so that passing it costs one build.
MAX_DYNAMIC_RUN = 2**14
# The part of a row of any length that each lane sums.
_UNBOUNDED_CHUNK = 2**10


@dataclass(frozen=True)
class Schedule:
    """The vector runs over the nest's last sweep variable if `along`, and else over its last row variable.

    `down` is a second row variable that a tile spans. If it is `unbounded`, a row may have any length.
    """

    name: str
    nest: Nest
    along: bool = False
    down: LoopVar | None = None
    unbounded: bool = False

    @property
    def vector(self) -> LoopVar | None:
        among = self.nest.sweep if self.along else self.nest.rows
        return among[-1] if among else None

    @property
    def reduces_columns(self) -> bool:
        """Whether each step of a reduction reads a long run, far from that of the step before."""
        nest, vector = self.nest, self.vector
        if self.along or self.down or self.unbounded or not nest.levels or nest.revisits or vector is None:
            return False
        steps = [slope(each.indices[0], nest.sweep[-1]) or 0 for each in nest.loads if vector in each.vars]
        run = typical(vector.size)
        return run >= _LONG_RUN and nest.length >= 8 and any(abs(step) >= run for step in steps)


def slope(at: Index, var: LoopVar) -> int | None:
    """`at.slope(var)`, in which a dynamic step counts as a long one."""
    step = at.slope(var)
    return step if isinstance(step, int | None) else max(abs(example(step)), MAX_INTERLEAVED + 1)


def lanes(nest: Nest, target: Target) -> int:
    """The natural vector for the arrays that a nest touches."""
    return max(target.vector_width(each.dtype) for each in nest.reads + nest.writes)


def _accesses(nest: Nest) -> Iterator[tuple[Index, float]]:
    """Each address, with a weight: how often a row uses it, and more for a store."""
    pairs = [(each.indices[0], 1.0) for each in nest.loads] + [(each.address, 1.5) for each in nest.stores]
    return ((at, weight * (1 if at.vars.isdisjoint(nest.sweep) else nest.length)) for at, weight in pairs)


def _step_cost(at: Index, var: LoopVar) -> float:
    if (step := slope(at, var)) is None:
        return 2 if at.steps(var)[1] <= 1 else 12
    step = abs(step)
    return 1 if step <= 1 else 1 + step / 4 if step <= MAX_INTERLEAVED else 10


def vector_var(nest: Nest, target: Target) -> LoopVar | None:
    """The variable whose vectors make a row cheapest."""
    width = WARP if target.path == "gpu" else lanes(nest, target)
    accesses = list(_accesses(nest))

    def cost(var: LoopVar) -> float:
        each = round_up(typical(var.size), width) / typical(var.size) / width
        if var in nest.rows:
            return sum(weight * _step_cost(at, var) * each for at, weight in accesses)
        swept = sum(weight * (_step_cost(at, var) * each if weight > 1.5 else 1) for at, weight in accesses)
        return swept + 4 * sum(map(len, nest.levels))

    return min([*nest.rows, *nest.sweep][::-1], key=cost, default=None)


def _is_bounded(nest: Nest) -> bool:
    return isinstance(nest.exact_length, int) or prefer(MAX_DYNAMIC_RUN - nest.exact_length)


def _scatters_result(nest: Nest) -> bool:
    """Whether an operator would store its vectors lane by lane. A stage of transposed tiles is quicker than that."""
    if not nest.rows or typical(nest.rows[-1].size) < WARP or nest.height <= _SMALL:
        return False
    return any(abs(slope(each.address, nest.rows[-1]) or 0) > MAX_INTERLEAVED for each in nest.stores)


def worth_merging(nest: Nest, target: Target) -> bool:
    """A row that is revisited must stay close, and long ones must be enough to go round."""
    if nest.call:
        return target.path != "cpu" or not _scatters_result(nest)
    if not nest.revisits:
        return True
    if nest.length <= MAX_INTERLEAVED or nest.height * nest.length <= _SMALL:
        return _is_bounded(nest) or not is_static([var.size for var in nest.rows])
    if nest.length > (_MAX_ROW if nest.height >= 2 * target.compute_units else _SMALL):
        return False
    nest = loops.collapse(nest)
    return vector_var(nest, target) in nest.sweep


def worth_merging_in_order(nest: Nest, target: Target) -> bool:
    """Within a serial stage there is no launch to save, but only passes over memory."""
    if not nest.revisits:
        return True
    return bool(nest.rows) and nest.length <= _SMALL and vector_var(nest := loops.collapse(nest), target) in nest.sweep


def _unroll_interleaved(nest: Nest, vector: LoopVar) -> Nest:
    """A short axis that lies between the vector's elements, such as three colours, is written out."""
    for var in [*nest.rows, *nest.sweep][::-1]:
        if not isinstance(var.size, int):
            continue
        steps = [(slope(at, var), slope(at, vector)) for at, _ in _accesses(nest)]
        between = any(own and far and abs(own) * var.size <= abs(far) <= MAX_INTERLEAVED for own, far in steps)
        if between and len(nest.nodes) * var.size <= _MAX_UNROLLED_NODES:
            nest = loops.unroll(nest, var)
    return nest


def transposed(at: Index, vector: LoopVar, down: LoopVar) -> bool:
    return at.linear and at.slope(down) in (1, -1) and abs(slope(at, vector) or 0) > 1


def _down(nest: Nest, vector: LoopVar) -> LoopVar | None:
    """The variable to tile with: one that a far-strided access is contiguous in, or in a sum, one that shares loads."""
    others = [var for var in nest.rows[::-1] if var != vector and typical(var.size) >= 4]
    if len(nest.nodes) > _MAX_TILED_NODES:
        return None
    if nest.sweep:
        vectors = [
            each.indices[0] for each in nest.loads if vector in each.vars and not each.vars.isdisjoint(nest.sweep)
        ]
        return next((var for var in others if not nest.revisits and any(var not in at.vars for at in vectors)), None)
    far = [at for at, _ in _accesses(nest) if abs(slope(at, vector) or 0) > MAX_INTERLEAVED // 2]
    return next((var for var in others if any(transposed(at, vector, var) for at in far)), None)


def _chunk(plan: Schedule, target: Target) -> int:
    """How much of a row one work-item, or one group, should reduce. Short runs also keep float sums accurate."""
    nest, units = plan.nest, target.compute_units
    if nest.height * nest.length <= _SMALL:
        return nest.length
    if target.path == "gpu":
        parts = cdiv(16 * units, nest.height) if plan.along else cdiv(2048 * units, nest.height)
        least, most = (2**12, 2**19) if plan.along else (32, 2**12)
        chunk = min(max(power_of_two_above(cdiv(nest.length, parts)), least), most)
        chunk = chunk if nest.length >= 4 * chunk else nest.length
    elif plan.along:
        chunk = 2**14 if nest.height < 8 * units or nest.length > 2**16 else nest.length
    elif plan.reduces_columns:
        chunk = min(max(nest.length * cdiv(nest.height, COLUMN_BLOCK) // (8 * units), 16), 512)
    else:
        chunk = min(max(2**14 // nest.height, 64), 512)
    # The partial results must stay far smaller than what is read, however much that is broadcast.
    most_parts = max(sum(typical(each.span) for each in nest.reads) // (8 * nest.height), 2**16 // nest.height, 1)
    return int(max(chunk, cdiv(nest.length, most_parts)))


def _fits_chunk(variables: list[LoopVar], chunk: int) -> bool:
    """A dynamic count may then outgrow the chunk, though not by far."""
    size = count([var.size for var in variables])
    return typical(size) <= chunk and prefer(max(16 * typical(size), _LONG_RUN) - size)


def _cut(size: Size, most: int, multiple: int) -> tuple[Size, Size]:
    """How many even parts of about `most` steps to make, and the steps in each."""
    if not isinstance(size, int):
        last = size - 1 if proven(size - 1) else size
        return (parts := last // most + 1), (last // parts // multiple + 1) * multiple
    step = min(round_up(cdiv(size, cdiv(size, most)), multiple), size)
    return cdiv(size, step), step


def split_sweep(plan: Schedule, chunk: int) -> tuple[Nest, Nest]:
    """A nest that reduces parts of about `chunk` elements, and one that finishes from those."""
    nest = plan.nest
    inner: list[LoopVar] = []
    outer = list(nest.sweep)
    while len(outer) > 1 and _fits_chunk([*inner, outer[-1]], chunk):
        inner.insert(0, outer.pop())
    cut = outer.pop()
    most = chunk // math.prod(typical(var.size) for var in inner)
    pieces, step = _cut(cut.size, most, 1 if inner else 64 if plan.along else 4)
    part, rest = LoopVar(f"{cut}p", pieces), LoopVar(f"{cut}r", step)
    position = as_index(part) * step + as_index(rest)
    parts = [var for var in (*outer, part) if var.size != 1]
    sweep = [var for var in (rest, *inner) if var.size != 1]
    rows = [*nest.rows, *parts] if plan.along else [*parts, *nest.rows]
    sizes = tuple(var.size for var in rows)
    place, results = address([as_index(var) for var in rows], c_strides(sizes)), count(sizes)

    (folds,) = nest.levels
    by_dtype: dict[DType, list[GraphNode]] = {}
    for each in folds:
        by_dtype.setdefault(each.dtype, []).append(each)
    stores, finished = [], {}
    for dtype, group in by_dtype.items():
        buffer = Allocation(f"{plan.name}_parts_{dtype}", dtype, results * len(group))
        for number, each in enumerate(group):
            kind, (body,) = each.arg[0], graph.substitute(each.args, {cut: position})
            body = graph.select(graph.test((), [cut.size - 1 - position]), body, graph.identity(kind, dtype))
            stores.append(Write(buffer, place + number * results, fold(kind, sweep, body)))
            finished[each] = fold(kind, parts, load(buffer, stores[-1].address))
    return Nest(tuple(rows), tuple(sweep), tuple(stores)), replace(nest.replacing(finished), sweep=tuple(parts))


def pack_operands(name: str, nest: Nest) -> list[Nest]:
    """Where a sum reads a small array many times against the grain of its result, a turned copy is made first.

    Whole vectors of results then grow side by side, as in a matrix product, and no lanes are added across.
    """
    vector = nest.rows[-1] if nest.rows else None
    if vector is None or typical(vector.size) < WARP:
        return [nest]
    if not nest.levels or nest.revisits or nest.length > _MAX_PACKED_SWEEP:
        return [nest]
    packs: list[Nest] = []
    replaced = {}
    for each in nest.loads:
        at, others = each.indices[0], [var for var in (*nest.rows[:-1], *nest.sweep) if var in each.vars]
        if at.slope(vector) in (0, 1) or each.vars.isdisjoint(nest.sweep):
            continue
        sizes = tuple(var.size for var in (*others, vector))
        size = typical(count(sizes))
        if not at.linear or size > typical(each.arg.span) or nest.height * nest.length < max(_MIN_REUSE * size, 2**20):
            return [nest]
        buffer = Allocation(f"{name}_packed{len(packs)}", each.dtype, count(sizes))
        place = address([as_index(var) for var in (*others, vector)], c_strides(sizes))
        packs.append(Nest((*others, vector), (), (Write(buffer, place, each),)))
        replaced[each] = load(buffer, place)
    return [*packs, nest.replacing(replaced)] if len(packs) <= _MAX_PACKS else [nest]


def _bends(nest: Nest, name: str) -> bool:
    """Whether a test, a clamp or a wrap depends on the row variable of this name."""
    var = next(each for each in nest.rows if each.name == name)
    tests = (at for node in nest.nodes if node.op is MicroOp.TEST for at in node.indices)
    return any(var in at.vars for at in tests) or any(at.slope(var) is None for at in nest.indices())


def split_border(nest: Nest) -> list[Nest]:
    """Sets a thin border along the innermost long axis apart, if what is left then reads plain runs of memory."""
    short = list(itertools.takewhile(lambda var: typical(var.size) < MAX_INTERLEAVED, nest.rows[::-1]))
    if nest.height * nest.length < _LEAST_BORDERED or len(short) == len(nest.rows):
        return [nest]
    var = nest.rows[-1 - len(short)]
    gathers = sum(each.indices[0].slope(var) is None for each in nest.loads)
    narrow = math.prod(typical(each.size) for each in short) < MAX_INTERLEAVED
    if narrow and (short or gathers > 1) and _bends(nest, var.name):
        for margin in (each for each in (1, 2, 4, 8, 16, 32) if 16 * each <= typical(var.size)):
            inside = loops.part(nest, var, margin, var.size - margin)
            if not _bends(inside, var.name) and prefer(var.size - 2 * margin):
                return [inside, loops.part(nest, var, 0, margin), loops.part(nest, var, var.size - margin, var.size)]
    return [nest]


def _last(among: tuple[LoopVar, ...], *chosen: LoopVar | None) -> tuple[LoopVar, ...]:
    return (*(var for var in among if var not in chosen), *(var for var in chosen if var and var in among))


def _arrange(name: str, nest: Nest, target: Target) -> Schedule:
    nest = loops.collapse(nest if nest.levels or nest.revisits else replace(nest, sweep=()))
    if (vector := vector_var(nest, target)) is None:
        return Schedule(name, nest)
    nest = _unroll_interleaved(nest, vector)
    down = _down(nest, vector)
    nest = nest.substitute({}, _last(nest.rows, down, vector), _last(nest.sweep, vector))
    return Schedule(name, nest, vector in nest.sweep, down)


def schedule_in_order(name: str, nest: Nest, target: Target) -> Schedule:
    """For a nest inside a serial stage, where a sum of any length is one pass."""
    if nest.scatters:
        return Schedule(name, loops.collapse(nest))
    plan = _arrange(name, nest, target)
    rough = any(each.dtype.char in "fF" for level in plan.nest.levels for each in level)
    return replace(plan, unbounded=rough and not prefer(MAX_DYNAMIC_RUN - plan.nest.exact_length))


def schedule(name: str, nest: Nest, target: Target, choose: Choose) -> list[Schedule]:
    """One for each launch."""
    if not nest.is_plain:
        return [Schedule(name, loops.collapse(nest) if nest.scatters else nest)]
    pieces = split_border(nest) if target.path == "cpu" and not nest.revisits else [nest]
    if len(pieces) > 1 and choose(f"{name}_border", True, False):
        named = zip((name, f"{name}_first", f"{name}_last"), pieces, strict=True)
        return [step for title, piece in named for step in _staged(title, piece, target, choose)]
    return _staged(name, nest, target, choose)


def _has_many_rows(plan: Schedule) -> bool:
    """Whether dynamic rows are likely to keep the device busy, as those of a matrix or of all pairs are."""
    nest = plan.nest
    repeats = nest.height * nest.length > sum(typical(each.span) for each in nest.reads)
    return not is_static([var.size for var in nest.rows]) and (plan.along or repeats)


def _chosen_chunk(plan: Schedule, target: Target, choose: Choose, first: bool) -> int | None:
    """None if rows are reduced whole. A few rows of any length are cut, if this is their `first` stage."""
    nest = plan.nest
    if not nest.levels or nest.revisits:
        return None
    if not isinstance(nest.exact_length, int) and _has_many_rows(plan) and current().described:
        return None
    if 2 * (chunk := _chunk(plan, target)) <= nest.length:
        options = (chunk, chunk // 4, chunk // 2, chunk * 2, chunk * 4)
        return int(choose(f"{plan.name}_chunk", *(each for each in options if 2 <= each <= nest.length // 2)))
    if not first or _has_many_rows(plan) or _is_bounded(nest):
        return None
    return MAX_DYNAMIC_RUN if plan.along else _UNBOUNDED_CHUNK


def _staged(name: str, nest: Nest, target: Target, choose: Choose, first: bool = True) -> list[Schedule]:
    *packs, nest = pack_operands(name, nest)
    packing = [_arrange(f"{name}_pack{number}", each, target) for number, each in enumerate(packs)]
    plan = _arrange(name, nest, target)
    if (chunk := _chosen_chunk(plan, target, choose, first)) is None:
        return [*packing, replace(plan, unbounded=bool(plan.nest.levels) and not _is_bounded(plan.nest))]
    partial, final = split_sweep(plan, chunk)
    rest = _staged(f"{name}_rest", final, target, choose, first=False)
    return [*packing, _arrange(f"{name}_parts", partial, target), *rest]
