"""Stages for CPUs: wide vectors, no barriers, and memory read in order."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.emit.frames import Body, LoopFrame
from ckw.fusion.emit.stages import across_rows, choose_height, choose_width, nested_loops, run_rows, starts, tiling
from ckw.fusion.graph import ACCUMULATE, GraphNode, MicroOp
from ckw.fusion.graph.indices import Index, LoopVar, as_index
from ckw.fusion.graph.prices import own_cost
from ckw.fusion.lowering.loops import trimmed
from ckw.fusion.lowering.nests import Allocation, Nest, Write, typical
from ckw.fusion.lowering.partition import shares
from ckw.fusion.lowering.ranges import capacity
from ckw.fusion.lowering.schedule import COLUMN_BLOCK, MAX_DYNAMIC_RUN, Schedule, lanes
from ckw.ir.sizes import example, prefer
from ckw.writer import api as tiles
from ckw.writer.api import cdiv, round_up
from ckw.writer.operands import as_tile
from ckw.writer.trusted import assume

# Stores bypass the caches once a stage moves more than those hold.
_STREAM_FROM = 2**25
_LEAST_STREAMED = 16  # Bytes. A store that is less aligned goes through the caches.
_PREFETCH_FROM = 2**21
_MAX_KEPT_BYTES = 2**16
# What the arrays for dynamic rows may take in all, of which a call uses only as much as its rows need.
_MAX_RESERVED_BYTES = 2**18
_WORTH_KEEPING = 8
# A short sum of gathered elements gains nothing from vectors, unless it has more work than this.
_LIGHT_GATHER = 24


def write_stage(body: Body, plan: Schedule) -> None:
    (_along_rows if plan.along else _columns if plan.reduces_columns else _across_rows)(body, plan)


def _weight(nest: Nest) -> int:
    return sum(map(own_cost, nest.nodes))


def _usual_weight(nest: Nest) -> float:
    """That of the average tile, which computes one piece of a concatenation. Finding the piece is overhead."""
    often = dict.fromkeys(nest.nodes, 0.0) | dict.fromkeys(nest.roots, 1.0)
    for node in reversed(nest.nodes):
        for each, share in zip(node.args, shares(node), strict=True):
            often[each] = min(often[each] + often[node] * share, 1)
    work = (node for node in nest.nodes if node.op is not MicroOp.TEST and all(share == 1 for share in shares(node)))
    return sum(own_cost(node) * often[node] for node in work)


def _line(body: Body, buffer: Allocation) -> int:
    """The elements in a cache line."""
    return body.w.target.line_bytes // buffer.dtype.itemsize


def _row_start(body: Body, store: Write, vector: LoopVar) -> Index:
    """Where a run of stores starts within its cache line, in elements."""
    step = store.address.terms.get(vector, 0)
    start = store.address - as_index(vector) * step
    phase = example(start.constant) % max(step, 1) if isinstance(step, int) else 0
    return (start - phase) % _line(body, store.buffer)


def _starts_aligned(body: Body, store: Write, vector: LoopVar, size: int) -> bool:
    """Whether its runs start on a multiple of so many bytes in the example. That is at most a cache line."""
    terms = [(atom, example(factor)) for atom, factor in store.address.terms.items()]
    as_now = replace(store, address=Index(terms, example(store.address.constant)))
    return _row_start(body, as_now, vector) % max(size // store.buffer.dtype.itemsize, 1) == Index()


def _written(nest: Nest, buffer: Allocation) -> int:
    """About how many bytes. An `Assign` may write a small part of a large array."""
    own = (each.address.vars for each in nest.stores if each.buffer is buffer)
    return sum(math.prod(typical(var.size) for var in each) for each in own) * buffer.dtype.itemsize


def _choose_streams(body: Body, plan: Schedule, stores: Sequence[Write]) -> None:
    """`stores` are those that can write whole cache lines. Streaming a part of one costs more than it saves."""
    nest = plan.nest
    moved = sum(each.typical_bytes for each in nest.reads + nest.writes)
    large = [x.buffer for x in stores if x.buffer not in nest.reads and _written(nest, x.buffer) >= moved / 16]
    if (
        large
        and not body.in_order
        and moved >= _STREAM_FROM / 8
        and body.w.choice(f"{plan.name}_stream", moved >= _STREAM_FROM, moved < _STREAM_FROM)
    ):
        body.streamed = large


def _runs(nest: Nest, vector: LoopVar) -> dict[Allocation, list[Index]]:
    """The addresses at which each array too large for the caches is read in order."""
    found: dict[Allocation, list[Index]] = {}
    for each in nest.loads:
        at, buffer = each.indices[0], each.arg
        if at.linear and at.slope(vector) == 1 and buffer.typical_bytes >= _PREFETCH_FROM:
            found.setdefault(buffer, []).append(at)
    return found


def _worth_prefetching(body: Body, plan: Schedule) -> dict[Allocation, list[Index]]:
    runs = _runs(plan.nest, plan.vector) if plan.vector and not body.in_order else {}
    wanted = bool(runs) and body.w.choice(f"{plan.name}_prefetch", True, False)
    return runs if wanted else {}


def _prefetch(frame: LoopFrame, buffer: Allocation, at: Index) -> None:
    for lane in range(0, frame.width, _line(frame.body, buffer)):
        frame.body.memory.flat(buffer).prefetch(frame.index(at + lane, first=True))


def _vectors(body: Body, plan: Schedule, natural: int) -> int:
    """How many vectors wide a tile is: more for light work, whose overheads matter, and fewer where code is dear."""
    nest, vector = plan.nest, plan.vector
    if plan.down and not nest.sweep:
        return max(1, min(_line(body, nest.writes[0]), 16) // natural)
    weight = max(_usual_weight(nest), _weight(nest) / 32)
    bent = [at.steps(vector)[1] for at in (x.indices[0] for x in nest.loads) if vector and at.slope(vector) is None]
    if body.in_order and not nest.sweep:  # A loop's own overhead is small, and rows are often short.
        return 1
    if sum(max(step, 1) for step in bent) > 1 or len(nest.stores) > 2 or weight > 48:
        return 1
    return 2 if bent or weight > 8 else 4


def _vectors_in_register(body: Body, plan: Schedule, natural: int) -> int:
    """Work that is all on bytes and shorts fills one, however heavy it is."""
    nest, vector = plan.nest, plan.vector
    if body.in_order or plan.down or vector is None or any(at.slope(vector) is None for at in nest.indices()):
        return 1
    kinds = {node.dtype for node in nest.nodes if node.vars and node.dtype != graph.BOOL}
    return max(min((body.w.target.vector_width(each, full=True) for each in kinds), default=0) // natural, 1)


def _last_width(nest: Nest, vector: LoopVar, natural: int) -> int:
    """That of the tiles which end a row of any length. Masks are cheap only on neighbours."""
    addresses = [*(each.indices[0] for each in nest.loads), *(each.address for each in nest.stores)]
    return natural if all(at.slope(vector) in (0, 1) for at in addresses) else 1


def _across_rows(body: Body, plan: Schedule) -> None:
    w, nest, across, down = body.w, body.nest, plan.vector, plan.down
    if across is None:
        return across_rows(plan, LoopFrame(body, next(tiling(body, {}))[0]))
    natural = lanes(nest, w.target)
    vectors = max(_vectors(body, plan, natural), _vectors_in_register(body, plan, natural))
    width = choose_width(w, plan, *(each * natural for each in (vectors, 1, 2, 4, 8)))
    height = choose_height(w, plan, 4 if nest.sweep else natural)
    counts = dict.fromkeys(nest.rows, 1) | {across: width}
    if body.in_order:
        # A sum waits for each step, however narrow its tile is.
        least = {across: _last_width(nest, across, width if nest.sweep else min(natural, width))}
        tiled = {var: width if var == across else height for var in nest.rows if var in (across, down)}
        for outer, _ in tiling(body, {var: 1 for var in counts if var not in tiled}):
            line = LoopFrame(body, outer)
            line.hoist([each for each in nest.loads if not each.args], (*tiled, *nest.sweep))
            for at, spans in tiling(body, tiled, least):
                tile = LoopFrame(body, outer | at, across, spans[across], down, spans[down] if down else 1)
                tile.known |= {node: value for node, value in line.known.items() if node.vars.isdisjoint(tiled)}
                across_rows(plan, tile)
        return None
    lined = [x for x in nest.stores if x.address.linear and width % _line(body, x.buffer) == 0]
    shift = Index()
    if down:
        if not nest.sweep:  # Going down, a transposed array is read in order, and each store is a line of its own.
            del counts[down]
            _choose_streams(
                body, plan, [each for each in lined if _starts_aligned(body, each, across, _LEAST_STREAMED)]
            )
        counts[down] = height
    elif lined:
        shift = (
            _row_start(body, lined[0], across)
            if lined[0].address.slope(across) == 1 and typical(across.size) >= 8 * width
            else shift
        )
        _choose_streams(body, plan, [each for each in lined if _row_start(body, each, across) == shift])
    # Each row's tiles may start early, on a cache line of the output.
    shift = shift if body.streamed else Index()
    longer = LoopVar(across.name, across.size + shift.hi)
    at = starts(w.grid, {longer if var == across else var: count for var, count in counts.items()})
    at[across] = at.pop(longer) - LoopFrame(body, at).index(shift)
    frame = LoopFrame(body, at, across, width, down, height)
    # The hardware follows one run through an array, but loses the leading one of a stencil's several.
    stencils = {buffer: runs for buffer, runs in _runs(nest, across).items() if len(runs) > 1 and not nest.sweep}
    if stencils and not down and (ahead := w.choice(f"{plan.name}_prefetch", 4096, 0, 1024, 8192)):
        for buffer, runs in stencils.items():
            _prefetch(frame, buffer, max(runs, key=lambda run: example(run.constant)) + ahead // buffer.dtype.itemsize)
    return across_rows(plan, frame)


def _columns(body: Body, plan: Schedule) -> None:
    """A work-item keeps the results of many columns in an array, so that it reads memory in order, not downwards."""
    w, nest, across = body.w, body.nest, body.nest.rows[-1]
    last, end = nest.sweep[-1], None
    if not isinstance(last.size, int):
        nest, end = trimmed(nest, last, across)
        body = replace(body, nest=nest)
    (folds,) = nest.levels
    width = choose_width(w, plan, *(each * lanes(nest, w.target) for each in (2, 1, 4)))
    together = w.choice(
        f"{plan.name}_together", *(each for each in (4, 2, 1, 8) if each * _weight(nest) <= 64 or each == 1)
    )
    size = typical(across.size)
    blocks = max(cdiv(size * len(folds), COLUMN_BLOCK), cdiv(2 * w.target.compute_units * size, nest.height))
    block = round_up(cdiv(size, blocks), width)
    if body.in_order:
        block = round_up(min(COLUMN_BLOCK // len(folds), typical(capacity(across.size))), width)
    totals = {each: w.private(each.dtype, block, "totals") for each in folds}
    for at, spans in tiling(body, dict.fromkeys(nest.rows, 1) | {across: block}, {across: 0}):
        _block_of_columns(body, at, totals, (together, width, spans[across]), end)


def _block_of_columns(
    body: Body, at: dict[LoopVar, Any], totals: dict[GraphNode, Any], counts: tuple[int, int, int], end: Index | None
) -> None:
    """`counts` are the steps that are taken together, the columns in a tile, and those in the block."""
    w, nest, across, (together, width, block) = body.w, body.nest, body.nest.rows[-1], counts
    *outer, last = nest.sweep
    columns = block if isinstance(across.size, int) else tiles.minimum(block, across.size - at[across])

    def frame(column: Any, steps: dict[LoopVar, Any]) -> LoopFrame:
        return LoopFrame(body, {**at, **steps, across: at[across] + column}, across, width)

    def accumulate(steps: dict[LoopVar, Any], first: Any, count: int) -> None:
        with w.loop(0, columns, width) as column:
            frames = [frame(column, {**steps, last: first + step}) for step in range(count)]
            for each, total in totals.items():
                values = [*(one.value(each.args[0]) for one in frames), total.load(column, width)]
                total.store(functools.reduce(ACCUMULATE[each.arg[0]], values), column)

    with w.loop(0, columns, width) as column:
        for each, total in totals.items():
            total.store(tiles.full(width, graph.identity(each.arg[0], each.dtype).arg), column)
    stop = last.size if end is None else tiles.clip(LoopFrame(body, at).index(end), 0, last.size)
    left = stop % together
    with nested_loops(w, outer) as steps:
        with w.loop(0, stop - left, together) as first:
            accumulate(steps, first, together)
        if not isinstance(left, int):
            with w.loop(stop - left, stop) as first:
                accumulate(steps, first, 1)
        elif left:
            accumulate(steps, stop - left, left)
    with w.loop(0, columns, width) as column:
        done = frame(column, {})
        done.known |= {each: total.load(column, width) for each, total in totals.items()}
        done.store(nest.stores)


def _worth_keeping(nest: Nest) -> list[list[GraphNode]]:
    """For each pass over a row, the dear values that a later pass wants again."""

    def within_pass(node: GraphNode) -> Sequence[GraphNode]:
        return [each for each in node.args if not each.vars.isdisjoint(nest.sweep)]

    roots = [[each.args[0] for each in level] for level in nest.levels]
    roots.append([each.value for each in nest.stores if nest.swept(each)])
    kept: list[list[GraphNode]] = [[] for _ in roots]
    first: dict[GraphNode, int] = {}
    room = _MAX_KEPT_BYTES // nest.length if len(nest.sweep) == 1 else 0  # For each element.
    if not isinstance(nest.exact_length, int):
        bounded = nest.revisits and prefer(MAX_DYNAMIC_RUN - nest.exact_length)
        room = min(room, _MAX_RESERVED_BYTES // MAX_DYNAMIC_RUN) if bounded else 0
    for number, wanted in enumerate(roots):
        fresh = graph.postorder(wanted, first, within_pass)
        for node in dict.fromkeys([*wanted, *(each for user in fresh for each in user.args)]):
            dear = sum(map(own_cost, graph.postorder([node], (), within_pass))) >= _WORTH_KEEPING
            size = node.dtype.itemsize
            if (
                node in first
                and dear
                and size <= room
                and not node.vars.isdisjoint(nest.sweep)
                and node not in kept[first[node]]
            ):
                kept[first[node]].append(node)
                room -= size
        first |= dict.fromkeys(fresh, number)
    return kept


def _along_rows(body: Body, plan: Schedule) -> None:
    """A row stays in the cache between its passes. The last vector steps back to end with it, if it is static."""
    w, nest, down = body.w, body.nest, plan.down
    across = nest.sweep[-1]
    static, natural = isinstance(across.size, int), lanes(nest, w.target)
    natural = min(natural, typical(across.size)) if static else natural
    height = w.choice(f"{plan.name}_height", 4, 1, 2, 8) if down else 1
    vectors = 1 if down else 4 if _weight(nest) <= 32 else 2 if _weight(nest) <= 64 else 1
    most = max(typical(across.size) // natural, 1)
    width = w.choice(f"{plan.name}_width", *(min(each, most) * natural for each in (vectors, 1, 2, 4, 8)))
    is_plain = body.in_order and len(nest.sweep) == 1 and not (static or down or nest.revisits)
    for at, spans in tiling(body, {var: height if var == down else 1 for var in nest.rows}):
        row = LoopFrame(body, at, down, spans[down] if down else 1)
        (_plain_pass if is_plain else _passes)(plan, row, width, min(natural, width) if is_plain else natural)


def _across_lanes(kind: str, total: Any) -> Any:
    if total.dtype == bool:  # Bools have no vectors to halve.
        return total.astype(np.int32).reduce(kind, -1, np.int32, False) != 0
    return total.reduce(kind, -1, total.dtype, False)


def _plain_pass(plan: Schedule, row: LoopFrame, width: int, natural: int) -> None:
    """It ends with single elements. A vector would wait for any that has just been stored, as in a recurrence."""
    w, (across,) = row.body.w, row.body.nest.sweep
    gathers = any(across in node.vars for each in row.body.nest.loads for node in each.args)
    if gathers and _weight(row.body.nest) <= _LIGHT_GATHER and typical(across.size) <= 4 * natural:
        return across_rows(plan, row)
    length = as_tile(across.size)
    ends = {count: length // count * count for count in (width, natural)}

    def sweep() -> Iterator[tuple[LoopFrame, Any]]:
        for count, first in zip(ends, (0, ends[width]), strict=False):
            with w.loop(first, ends[count], count) as start:
                yield row.inner({across: start}, across=across, width=count), None

    def rest() -> Iterator[tuple[LoopFrame, Any]]:
        with w.loop(ends[natural], length) as start:
            yield row.inner({across: start}), None

    return run_rows(plan, row, sweep, _across_lanes, (width,), rest=rest)


def _passes(plan: Schedule, row: LoopFrame, width: int, natural: int) -> None:
    """Over the rows that are the lanes of this frame."""
    body, down, height = row.body, plan.down, row.width
    w, nest = body.w, body.nest
    *outer, across = nest.sweep
    longest = across.size if isinstance(across.size, int) else MAX_DYNAMIC_RUN
    _choose_streams(
        body, plan, [x for x in nest.stores if nest.swept(x) and _starts_aligned(body, x, across, w.target.line_bytes)]
    )
    starts_of = {x.buffer: _row_start(body, x, across) for x in nest.stores if x.buffer in body.streamed}
    body.streamed_from = {buffer: start for buffer, start in starts_of.items() if start != Index()}
    dear_values = _worth_keeping(nest)
    if any(dear_values):  # A guard sees to it, and this tells the simplifier.
        (functools.partial(assume, w) if body.in_order else w.require)(as_tile(across.size) <= longest)
    passes = enumerate(dear_values)
    ahead = _worth_prefetching(body, plan) if nest.revisits and nest.rows else {}
    kept: dict[GraphNode, Any] = {}

    def sweep() -> Iterator[tuple[LoopFrame, Any]]:
        earlier, (number, dear) = dict(kept), next(passes)
        fresh = {node: w.private(node.dtype, longest, "kept") for node in dear}
        kept.update(fresh)

        def visit(at: dict[LoopVar, Any], count: int, valid: Any) -> Iterator[tuple[LoopFrame, Any]]:
            frame = row.inner(at, across=across, width=count, down=down, height=height)
            if down:  # A row's own values were lanes, and here they are rows.
                frame.known |= {
                    node: tile.reshape(-1, 1)
                    for node, tile in row.known.items()
                    if isinstance(node, GraphNode) and tile.shape
                }
            frame.known |= {node: array.load(at[across], frame.shape) for node, array in earlier.items()}
            for buffer, (run, *_) in ahead.items() if not number else ():  # The next row arrives meanwhile.
                _prefetch(frame, buffer, run + run.terms.get(nest.rows[-1], 0))
            yield frame, valid
            for node, array in fresh.items():
                array.store(tiles.broadcast_to(frame.value(node), frame.shape), at[across])

        left = across.size % width
        with nested_loops(w, outer) as steps:
            with w.loop(0, across.size - left, width) as start:
                yield from visit({**steps, across: start}, width, None)
            if not isinstance(left, int):
                with w.loop(across.size - left, across.size, natural) as start:
                    yield from visit({**steps, across: start}, natural, start + tiles.arange(natural) < across.size)
            elif count := round_up(left, natural):
                valid = np.arange(count) >= count - left if count > left else None
                yield from visit({**steps, across: across.size - count}, count, valid)

    run_rows(plan, row, sweep, _across_lanes, (height, width) if height > 1 else (width,))
