"""What a stage asks of the device."""

from __future__ import annotations

from collections.abc import Iterable

from ckw.ir import poly
from ckw.ir.ops import Op
from ckw.ir.statements import Assign, Barrier, Block, Buffer, Forever, Load, Loop, blocks, walk

_UNKNOWN_TRIPS = 64


def array_bytes(buffers: Iterable[Buffer], space: str) -> int:
    return sum(each.size.arg * each.type.size for each in buffers if each.space == space and each.size is not None)


def bytes_across_barriers(body: Block) -> int:
    """An estimate: a CPU driver keeps a copy, for every work-item, of each value that is live at a barrier."""
    total = seen = 0
    for statement in walk(body):
        if isinstance(statement, Load):
            seen += statement.symbol.lanes * statement.symbol.type.size
        elif isinstance(statement, Assign) and statement.declares:
            seen += statement.variable.lanes * statement.variable.type.size
        elif isinstance(statement, Barrier):
            total = seen
    return total


def work(body: Block) -> int:
    total = 0
    for statement in body:
        trips = _UNKNOWN_TRIPS if isinstance(statement, Loop | Forever) else 1
        if isinstance(statement, Loop) and statement.step.op is Op.CONST:
            span = poly.as_constant(poly.combine(statement.stop.poly, statement.start.poly, -1))
            trips = trips if span is None else -(-span // statement.step.arg)
        total += trips * max((*map(work, blocks(statement)), 1))
    return total
