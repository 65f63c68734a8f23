"""Stages for GPUs: neighbouring work-items touch neighbouring memory, 16 bytes each."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ckw.fusion.emit.frames import Body, LoopFrame
from ckw.fusion.emit.stages import across_rows, choose_height, choose_width, nested_loops, run_rows, starts
from ckw.fusion.graph import MicroOp
from ckw.fusion.graph.indices import LoopVar, as_index
from ckw.fusion.lowering.nests import Nest, typical
from ckw.fusion.lowering.schedule import WARP, Schedule, lanes, slope, transposed
from ckw.ir.sizes import example
from ckw.writer import api as tiles
from ckw.writer.api import cdiv

_MAX_REGISTER_STEPS = 8
_MAX_REGISTER_NODES = 1024
_GROUP = 128
# A row at least this long is worth moving in single elements if its vectors are unaligned.
_LEAST_RAGGED = 4 * WARP
# The local memory that a group reduction may take for each work-item.
_EXCHANGE_BYTES = 32


def write_stage(body: Body, plan: Schedule) -> None:
    if plan.along:
        _along_rows(body, plan)
    elif not (plan.down and not plan.nest.sweep and _through_local_memory(body, plan)):
        _across_rows(body, plan)


def _is_aligned(nest: Nest, across: LoopVar, width: int) -> bool:
    """Whether its vectors start on multiples of their width. If not, it is quicker to move single elements."""
    addresses = [*(each.indices[0] for each in nest.loads), *(each.address for each in nest.stores)]
    runs = (at - as_index(across) for at in addresses if at.slope(across) == 1)
    return all(example(each) % width == 0 for at in runs for each in (at.constant, *at.terms.values()))


def _across_rows(body: Body, plan: Schedule) -> None:
    w, nest, across, down = body.w, body.nest, plan.vector, plan.down
    if across is None:
        return across_rows(plan, LoopFrame(body, starts(w.grid, {})))
    natural = lanes(nest, w.target)
    apart = any(abs(slope(each.indices[0], across) or 0) > 4 for each in nest.loads)
    few = bool(nest.sweep) and nest.height < _GROUP * w.target.compute_units
    ragged = typical(across.size) >= _LEAST_RAGGED and not _is_aligned(nest, across, natural)
    width = choose_width(w, plan, 1 if apart or few or ragged else natural, 1, 2, 4, 8, 16)
    height = choose_height(w, plan, 4)
    if not nest.sweep and not down and typical(across.size) >= _LEAST_RAGGED:
        several = min(natural, _MAX_REGISTER_STEPS)
        light = ragged and width == 1 and len(nest.nodes) * several <= _MAX_REGISTER_NODES
        if (count := w.choice(f"{plan.name}_spaced", several if light else 1, 1, 2, 4, 8)) > 1:
            return _spaced(body, across, width, count)
    at = starts(w.grid, {var: width if var == across else height if var == down else 1 for var in nest.rows})
    return across_rows(plan, LoopFrame(body, at, across, width, down, height))


def _spaced(body: Body, across: LoopVar, width: int, count: int) -> None:
    """Each work-item takes several vectors, a warp's worth apart, so that enough loads are under way at once."""
    nest, step = body.nest, WARP * width
    items = cdiv(across.size, step * count) * WARP
    ids = body.w.grid(*(items if var == across else var.size for var in nest.rows))
    at = dict(zip(nest.rows, ids if len(nest.rows) > 1 else [ids], strict=True))
    first = at[across] // WARP * step * count + at[across] % WARP * width
    frames = [LoopFrame(body, at | {across: first + each * step}, across, width) for each in range(count)]
    for frame in frames:
        frame.hoist([each.value for each in nest.stores], ())
    for frame in frames:
        frame.store(nest.stores)


def _along_rows(body: Body, plan: Schedule) -> None:
    """A team of work-items shares each row. A short row stays in their registers between its passes."""
    w, nest = body.w, body.nest
    *outer, across = nest.sweep
    natural = lanes(nest, w.target)
    wide = typical(across.size) >= 4 * WARP and _is_aligned(nest, across, natural)
    width = choose_width(w, plan, natural if wide else 1, 1, 2, 4, 8)
    vectors = cdiv(typical(across.size), width)
    most = max(min(w.target.max_items, w.target.local_bytes // _EXCHANGE_BYTES), 1)
    fitting = [2**power for power in range(11) if 2**power <= most]
    # A team of one warp needs no barrier, but with few rows a larger one keeps more of the device busy.
    steps = _MAX_REGISTER_STEPS if nest.height >= 64 * w.target.compute_units else 2
    wanted = min(max(cdiv(vectors, steps), min(vectors, WARP)), 256)
    default = next((each for each in fitting if each >= wanted), fitting[-1])
    team = w.choice(f"{plan.name}_team", default, *(each for each in fitting if WARP <= each < 2 * vectors))
    counts = dict.fromkeys(nest.rows, 1)
    teams = max(min(_GROUP, fitting[-1]) // team, 1) if nest.rows and typical(nest.rows[-1].size) >= 16 else 1
    counts |= dict.fromkeys(nest.rows[-1:], teams)
    at = starts(w.groups, counts)
    member, item = w.items(teams, team)
    row = LoopFrame(body, at | {var: at[var] + member for var in nest.rows[-1:]})
    steps = cdiv(across.size, team * width)

    def visit(at: dict[LoopVar, Any], step: Any) -> tuple[LoopFrame, Any]:
        start = (step * team + item) * width
        valid = None if across.size % (team * width) == 0 else start + tiles.arange(width) < across.size
        return row.inner({**at, across: start}, across=across, width=width), valid

    few = isinstance(steps, int) and steps <= _MAX_REGISTER_STEPS * max(4 // width, 1)
    resident = few and not outer and steps * len(nest.nodes) <= _MAX_REGISTER_NODES
    registers = [visit({}, step) for step in range(steps)] if resident else []

    def sweep() -> Iterator[tuple[LoopFrame, Any]]:
        if resident:
            yield from registers
        else:
            with nested_loops(w, outer) as at, w.loop(steps) as step:
                yield visit(at, step)

    def finish(kind: str, total: Any) -> Any:
        return w.group_reduce(kind, total.reduce(kind, None, total.dtype, False), team)

    run_rows(plan, row, sweep, finish, (width,), item == 0)


def _through_local_memory(body: Body, plan: Schedule) -> bool:
    """A group turns a square of each transposed array, so that all accesses coalesce. False if there is no room."""
    w, nest, across, down = body.w, body.nest, plan.vector, plan.down
    assert across is not None and down is not None
    turned = [each for each in nest.nodes if each.op is MicroOp.LOAD and transposed(each.indices[0], across, down)]
    size = sum(each.dtype.itemsize for each in turned)
    sides = [
        side
        for side in (32, 64, 16, 8)
        if side <= w.target.max_items and side * (side + 1) * size <= w.target.local_bytes
    ]
    if not turned or not sides or not {*nest.reads}.isdisjoint(nest.writes):
        return False
    side = w.choice(f"{plan.name}_side", *sides)
    lines = w.choice(f"{plan.name}_lines", *(each for each in (8, 4, 16, 2, 1) if each * side <= w.target.max_items))
    at = starts(w.groups, {var: side if var in (across, down) else 1 for var in nest.rows})
    line, lane = w.items(lines, side)
    # The extra column puts the elements of each column in different banks.
    squares = {each: w.local(each.dtype, (side, side + 1), "square") for each in turned}
    with w.loop(0, side, lines, unroll=True) as step:
        frame = LoopFrame(body, {**at, across: at[across] + step + line, down: at[down] + lane})
        for each, square in squares.items():
            square.store(frame.value(each), (step + line, lane))
    w.barrier()
    with w.loop(0, side, lines, unroll=True) as step:
        frame = LoopFrame(body, {**at, across: at[across] + lane, down: at[down] + step + line})
        frame.known |= {each: square.load((lane, step + line)) for each, square in squares.items()}
        frame.store(nest.stores)
    return True
