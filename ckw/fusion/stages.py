"""Writes the stage of one scheduled nest, in the shape that suits the target's path."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.frames import Body, Frame
from ckw.fusion.graph import COMBINE, Node, Op
from ckw.fusion.index import Var
from ckw.fusion.memory import Memory
from ckw.fusion.nests import Nest
from ckw.fusion.partition import own_cost
from ckw.fusion.schedule import Schedule, lanes, transposed
from ckw.writer import api as tiles
from ckw.writer.api import KernelWriter, cdiv, round_up

# The frames that together cover a row's sweep, each with the lanes that count, or None for all.
Sweep = Callable[[], Iterator[tuple[Frame, Any]]]

_STREAM_FROM = 2**23
_MAX_KEPT_BYTES = 2**16
_WORTH_KEEPING = 8
_MAX_REGISTER_STEPS = 8


def write_stage(w: KernelWriter, memory: Memory, plan: Schedule) -> None:
    nest, gpu = plan.nest, w.target.path == "gpu"
    body = Body(w, memory, nest)
    large = [x for x in nest.writes if x not in nest.reads and x.span * x.dtype.itemsize >= _STREAM_FROM]
    if large and not gpu and w.choice(f"{plan.name}_stream", True, False):
        body.streamed = large
    with w.stage(plan.name):
        if plan.along:
            (_group_for_each_row if gpu else _item_for_each_row)(body, plan)
        elif not (gpu and plan.down and not nest.sweep and _through_local_memory(body, plan)):
            _across_rows(body, plan)


def _ids(declare: Callable[..., Any], counts: dict[Var, int]) -> dict[Var, Any]:
    """Where each work-item or group starts, if it takes `counts[var]` steps of each loop."""
    ids = declare(*[cdiv(var.size, count) for var, count in counts.items()] or [1])
    return {var: each * counts[var] for var, each in zip(counts, ids if len(counts) > 1 else [ids], strict=False)}


@contextlib.contextmanager
def _loops(w: KernelWriter, over: Iterable[Var]) -> Iterator[dict[Var, Any]]:
    with contextlib.ExitStack() as stack:
        yield {var: stack.enter_context(w.loop(var.size)) for var in over}


def _weight(nest: Nest) -> int:
    return sum(map(own_cost, nest.nodes))


def _width(w: KernelWriter, plan: Schedule, default: int, *others: int) -> int:
    """The tunable number of elements in a tile's row, which need not be much more than there are."""
    assert plan.vector is not None
    most = round_up(plan.vector.size, min(others))
    return w.choice(f"{plan.name}_width", *(min(each, most) for each in (default, *others)))


def _rows(
    row: Frame, sweep: Sweep, finish: Callable[[str, Any], Any], shape: tuple[int, ...], writer: Any = None
) -> None:
    """Reduces a row level by level, and then stores. `finish` turns accumulators of this shape into results."""
    w, nest = row.body.w, row.body.nest
    for level in nest.levels:
        row.hoist([each.args[0] for each in level], nest.sweep)
        starts = [graph.identity(each.arg[0], each.dtype).arg for each in level]
        totals = [w.var(tiles.full(shape, start)) for start in starts]
        for frame, valid in sweep():
            part: Any = (..., slice(frame.width)) if shape else ...
            for each, total, start in zip(level, totals, starts, strict=True):
                value = frame.value(each.args[0])
                value = value if valid is None else tiles.where(valid, value, start)
                total[part] = COMBINE[each.arg[0]](total[part], value)
        for each, total in zip(level, totals, strict=True):
            row.known[each] = finish(each.arg[0], total).astype(each.dtype)
    row.hoist([each.value for each in nest.stores], nest.sweep)
    if swept := [each for each in nest.stores if nest.swept(each)]:
        for frame, valid in sweep():
            frame.store(swept, valid if isinstance(valid, np.ndarray) else None)
    if writer is not None and not {*nest.reads}.isdisjoint(nest.writes):
        w.barrier()
    row.store([each for each in nest.stores if each not in swept], writer)


def _across_rows(body: Body, plan: Schedule) -> None:
    """Each lane is a row of its own, so nothing is reduced across lanes."""
    w, nest, across, down = body.w, body.nest, plan.vector, plan.down
    natural, width, height = lanes(nest, w.target), 1, 1
    if across is not None and w.target.path == "gpu":
        apart = nest.atomic or any(abs(each.indices[0].slope(across) or 0) > 4 for each in nest.loads)
        width = _width(w, plan, 1 if apart else natural, 1, 2, 4, 8, 16)
    elif across is not None:
        vectors = (
            1
            if nest.atomic or (down and not nest.sweep) or len(nest.stores) > 2
            else 4
            if _weight(nest) <= 8
            else 2
            if _weight(nest) <= 48
            else 1
        )
        width = _width(w, plan, vectors * natural, natural, 2 * natural, 4 * natural, 8 * natural)
    if down is not None:
        default = 4 if nest.sweep else natural
        height = w.choice(f"{plan.name}_height", *(min(each, down.size) for each in (default, 2, 4, 8, 16, 32)))
    at = _ids(w.grid, {var: width if var == across else height if var == down else 1 for var in nest.rows})
    row = Frame(body, at, across, width, down, height)

    def sweep() -> Iterator[tuple[Frame, Any]]:
        with _loops(w, nest.sweep) as steps:
            yield row.inner(steps), None

    _rows(row, sweep, lambda kind, total: total[...], row.shape)


def _worth_keeping(nest: Nest) -> list[list[Node]]:
    """For each pass over a row, the dear values that a later pass wants again."""

    def within_pass(node: Node) -> Sequence[Node]:
        return [each for each in node.args if not each.vars.isdisjoint(nest.sweep)]

    roots = [[each.args[0] for each in level] for level in nest.levels]
    roots.append([each.value for each in nest.stores if nest.swept(each)])
    kept: list[list[Node]] = [[] for _ in roots]
    first: dict[Node, int] = {}
    room = _MAX_KEPT_BYTES if len(nest.sweep) == 1 else 0
    for number, wanted in enumerate(roots):
        fresh = graph.postorder(wanted, first, within_pass)
        for node in dict.fromkeys([*wanted, *(each for user in fresh for each in user.args)]):
            dear = sum(map(own_cost, graph.postorder([node], (), within_pass))) >= _WORTH_KEEPING
            size = nest.length * node.dtype.itemsize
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


def _item_for_each_row(body: Body, plan: Schedule) -> None:
    """A row stays in the cache between its passes. The last vector steps back to end with the row."""
    w, nest, down = body.w, body.nest, plan.down
    *outer, across = nest.sweep
    natural = min(lanes(nest, w.target), across.size)
    height = w.choice(f"{plan.name}_height", 4, 1, 2, 8) if down else 1
    vectors = 1 if down else 4 if _weight(nest) <= 32 else 2 if _weight(nest) <= 64 else 1
    width = w.choice(
        f"{plan.name}_width", *(min(each, across.size // natural) * natural for each in (vectors, 1, 2, 4, 8))
    )
    at = _ids(w.grid, {var: height if var == down else 1 for var in nest.rows})
    row = Frame(body, at, down, height)
    passes = iter(_worth_keeping(nest))
    kept: dict[Node, Any] = {}

    def sweep() -> Iterator[tuple[Frame, Any]]:
        earlier = dict(kept)
        fresh = {node: w.private(node.dtype, across.size, "kept") for node in next(passes)}
        kept.update(fresh)

        def visit(at: dict[Var, Any], count: int, valid: Any) -> Iterator[tuple[Frame, Any]]:
            frame = row.inner(at, across=across, width=count, down=down, height=height)
            if down:  # A row's own values were lanes, and here they are rows.
                frame.known |= {
                    node: tile.reshape(-1, 1)
                    for node, tile in row.known.items()
                    if isinstance(node, Node) and tile.shape
                }
            frame.known |= {node: array.load(at[across], frame.shape) for node, array in earlier.items()}
            yield frame, valid
            for node, array in fresh.items():
                array.store(tiles.broadcast_to(frame.value(node), frame.shape), at[across])

        left = across.size % width
        with _loops(w, outer) as steps:
            with w.loop(0, across.size - left, width) as start:
                yield from visit({**steps, across: start}, width, None)
            if count := round_up(left, natural):
                valid = np.arange(count) >= count - left if count > left else None
                yield from visit({**steps, across: across.size - count}, count, valid)

    _rows(
        row,
        sweep,
        lambda kind, total: total.reduce(kind, -1, total.dtype, False),
        (height, width) if height > 1 else (width,),
    )


def _group_for_each_row(body: Body, plan: Schedule) -> None:
    """Neighbouring work-items take neighbouring vectors. A short row stays in their registers between its passes."""
    w, nest = body.w, body.nest
    *outer, across = nest.sweep
    width = _width(w, plan, lanes(nest, w.target) if across.size >= 128 else 1, 1, 2, 4, 8)
    vectors = cdiv(across.size, width)
    fitting = [
        2**power for power in range(10, -1, -1) if 2**power <= min(w.target.max_items, w.target.local_bytes // 32 or 1)
    ]
    wanted = min(max(cdiv(vectors, 4), min(vectors, 32)), 256)
    default = min((each for each in fitting if each >= wanted), default=fitting[0])
    items = w.choice(f"{plan.name}_items", default, *(each for each in fitting if 32 <= each < 2 * vectors))
    row = Frame(body, _ids(w.groups, dict.fromkeys(nest.rows, 1)))
    item, steps = w.items(items), cdiv(vectors, items)

    def visit(at: dict[Var, Any], step: Any) -> tuple[Frame, Any]:
        start = (step * items + item) * width
        valid = None if across.size % (items * width) == 0 else start + tiles.arange(width) < across.size
        return row.inner({**at, across: start}, across=across, width=width), valid

    resident = not outer and steps <= _MAX_REGISTER_STEPS and steps * len(nest.nodes) <= 512
    registers = [visit({}, step) for step in range(steps)] if resident else []

    def sweep() -> Iterator[tuple[Frame, Any]]:
        if resident:
            yield from registers
        else:
            with _loops(w, outer) as at, w.loop(steps) as step:
                yield visit(at, step)

    def finish(kind: str, total: Any) -> Any:
        return w.group_reduce(kind, total.reduce(kind, None, total.dtype, False))

    _rows(row, sweep, finish, (width,), item == 0)


def _through_local_memory(body: Body, plan: Schedule) -> bool:
    """A group turns a square of each transposed array, so that all accesses coalesce. False if there is no room."""
    w, nest, across, down = body.w, body.nest, plan.vector, plan.down
    assert across is not None and down is not None
    turned = [each for each in nest.nodes if each.op is Op.LOAD and transposed(each.indices[0], across, down)]
    size = sum(each.dtype.itemsize for each in turned)
    sides = [
        side
        for side in (32, 64, 16, 8)
        if side <= w.target.max_items and side * (side + 1) * size <= w.target.local_bytes
    ]
    if not turned or not sides or not {*nest.reads}.isdisjoint(nest.writes):
        return False
    side = w.choice(f"{plan.name}_side", *sides)
    lines = w.choice(f"{plan.name}_lines", *(each for each in (4, 8, 2, 1) if each * side <= w.target.max_items))
    at = _ids(w.groups, {var: side if var in (across, down) else 1 for var in nest.rows})
    line, lane = w.items(lines, side)
    # The extra column puts the elements of each column in different banks.
    squares = {each: w.local(each.dtype, (side, side + 1), "square") for each in turned}
    with w.loop(0, side, lines, unroll=True) as step:
        frame = Frame(body, {**at, across: at[across] + step + line, down: at[down] + lane})
        for each, square in squares.items():
            square.store(frame.value(each), (step + line, lane))
    w.barrier()
    with w.loop(0, side, lines, unroll=True) as step:
        frame = Frame(body, {**at, across: at[across] + lane, down: at[down] + step + line})
        frame.known |= {each: square.load((lane, step + line)) for each, square in squares.items()}
        frame.store(nest.stores)
    return True
