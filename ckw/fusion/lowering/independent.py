"""Chooses how independent loops run: which share a grid, and which has its iterations as the lanes of a vector."""

from __future__ import annotations

from collections.abc import Iterator

from ckw.fusion.graph import MicroOp
from ckw.fusion.graph.prices import own_cost
from ckw.fusion.graph.steps import Let, Repeat
from ckw.fusion.lowering import ranges
from ckw.fusion.lowering.code import Code, Control, Item, Parts, Swap, items
from ckw.fusion.lowering.nests import Allocation, Nest, typical
from ckw.ir.sizes import Size, Symbol, symbols

# A loop or an array that is shorter than this does not fill a vector.
_LEAST_LENGTH = 8
_UNCOUNTED = 32
_SPARSE_WORK = 8  # For each element.


def is_independent(item: Item) -> bool:
    return isinstance(item, Control) and item.own is not None


def is_spread(loop: Control, least: int) -> bool:
    """Whether it is independent, and has the `least` work that pays for a stage of its own."""
    if not is_independent(loop) or count_of(loop) == 1:
        return False
    if is_sparse(loop):  # Its rows may each be as long as an array, but are so only all together.
        return _SPARSE_WORK * max(typical(x.span) for item in items((loop,)) for x in item.reads) > least
    return sum(times * work_of(item) for item, times in weighed((loop,)) if isinstance(item, Nest)) > least


def count_of(loop: Control) -> Size:
    assert isinstance(loop.step, Repeat) and loop.step.count is not None
    return loop.step.count


def named(code: Code) -> set[Symbol]:
    """The local symbols that it names, at any depth."""
    steps = [item.step for item in items(code) if isinstance(item, Control)]
    return {step.symbol if isinstance(step, Let) else step.counter for step in steps if isinstance(step, Let | Repeat)}


def weighed(code: Code, times: int = 1) -> Iterator[tuple[Item, int]]:
    """Each item at every depth, with about how often it runs. Its local sizes are known until the next is taken."""
    with ranges.scope():
        for item in code:
            yield item, times
            if isinstance(item, Control):
                count = item.step.count if isinstance(item.step, Repeat) else 1
                trips = _UNCOUNTED if count is None else typical(count)
                for number, inner in enumerate(item.blocks):
                    with ranges.inside(item.step, number):
                        yield from weighed(inner, times * trips)
                ranges.passed(item.step)


def work_of(nest: Nest) -> int:
    return nest.height * nest.length * (1 + sum(map(own_cost, nest.nodes)))


def is_copy(nest: Nest) -> bool:
    """Whether it only copies one run of memory to another."""
    if len(nest.rows) != 1 or nest.sweep or len(nest.stores) != 1 or nest.stores[0].value.op is not MicroOp.LOAD:
        return False
    return all(at.terms == {nest.rows[0]: 1} for at in (nest.stores[0].address, *nest.stores[0].value.indices))


def is_sparse(loop: Control) -> bool:
    """Whether it gathers along rows whose lengths differ. Those are mostly too short for vectors to gain anything."""
    varying = named(loop.blocks[0])
    nests = [each for each in items(loop.blocks[0]) if isinstance(each, Nest) and (each.rows or each.sweep)]
    is_ragged = all(varying & {*symbols([var.size for var in (*each.rows, *each.sweep)])} for each in nests)
    return is_ragged and any(at.data and at.vars for each in nests for at in each.indices())


def allows_lanes(loop: Control, registers: set[Allocation]) -> bool:
    """The `registers` are the buffers that the stage keeps as one number."""
    inside = [*items(loop.blocks[0])]
    shared = {buffer for item in inside for buffer in item.writes} - (loop.own or set())
    plain = all(item.is_plain if isinstance(item, Nest) else not isinstance(item, Swap) for item in inside)
    return plain and shared.isdisjoint(registers) and not isinstance(loop, Parts)


def suits_lanes(loop: Control) -> bool:
    """Whether it is long, and most of an iteration is work that could fill no vector of its own."""
    if typical(count_of(loop)) < _LEAST_LENGTH:
        return False
    varying, lead = named((loop,)), 0
    for item, times in weighed((loop,)):
        if item is not loop and isinstance(item, Control) and is_independent(item) and suits_lanes(item):
            return False
        if isinstance(item, Nest) and not is_copy(item):
            lengths = [var.size for var in (*item.rows, *item.sweep)]
            is_long = max(map(typical, lengths), default=1) >= _LEAST_LENGTH or varying & {*symbols(lengths)}
            lead += times * work_of(item) * (-1 if is_long else 1)
    return lead > 0


def nested(loop: Control) -> Control | None:
    """The independent loop that ends its body, if it is as long in each iteration and little comes before it."""
    *before, last = loop.blocks[0] or (loop,)
    if last is loop or not isinstance(last, Control) or not is_independent(last):
        return None
    for item in before:
        is_number = isinstance(item, Nest) and not (item.rows or item.sweep) and {*item.writes} <= (loop.own or set())
        if not is_number and not (isinstance(item, Control) and isinstance(item.step, Let)):
            return None
    return None if named((loop,)) & {*symbols([count_of(last)])} else last


def runs_along(loop: Control) -> bool:
    """Whether a loop in its body goes through shared memory in which neighbouring iterations have neighbours."""
    assert isinstance(loop.step, Repeat)
    counter, once = (loop.step.counter,), [item for item in loop.blocks[0] if isinstance(item, Nest) and not item.rows]
    nests = [item for item in items(loop.blocks[0]) if isinstance(item, Nest) and (item not in once or item.sweep)]
    accesses = [node for nest in nests for node in (*nest.nodes, *(store.target for store in nest.stores))]
    starts = [node.indices[0].constant for node in accesses if node.op is MicroOp.LOAD]
    return any(not isinstance(each, int) and each.terms.get(counter) in (1, -1) for each in starts)
