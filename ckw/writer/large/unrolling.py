"""Has the driver unroll every loop over some arrays. Their indices are then constants, so registers can hold them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ckw.cl.target import Target
from ckw.ir.formulas import MOST_ELEMENTS, TileArray
from ckw.ir.node import postorder
from ckw.ir.ops import Op
from ckw.ir.statements import (
    Block,
    Forever,
    Loop,
    Statement,
    blocks,
    is_over_tile,
    operands,
    reads,
    walk,
    with_blocks,
    writes,
)
from ckw.ir.types import BOOL, INDEX

# Of a larger array, a CPU would keep too little in registers to gain by it.
_MOST_REGISTERS = 96
# Operations in a nest of loops, once it is unrolled.
_LONGEST = 1024
_OPERATIONS_IN_A_CALL = 16


def _trips(statement: Statement) -> int:
    return int(-(-statement.stop.arg // statement.step.arg)) if isinstance(statement, Loop) else 1


def _length(statement: Statement) -> int:
    values = [node for node in postorder(operands(statement)) if node.args and node.type not in (INDEX, BOOL)]
    own = 1 + sum(_OPERATIONS_IN_A_CALL if node.op is Op.CALL else 1 for node in values)
    return own + _trips(statement) * sum(_length(each) for block in blocks(statement) for each in block)


def _nests(block: Block, depth: int = 0) -> Iterator[tuple[Statement, int]]:
    """The outermost loops over tiles, each with the number of the author's loops around it."""
    for statement in block:
        if is_over_tile(statement):
            yield statement, depth
        else:
            for inner in blocks(statement):
                yield from _nests(inner, depth + isinstance(statement, Loop | Forever))


def _suits_registers(array: TileArray, is_carried: bool, target: Target) -> bool:
    """A CPU's arrays are in its caches, so only one that a loop keeps updating gains. A GPU's are in slow memory."""
    if target.path == "gpu":
        return array.length <= MOST_ELEMENTS
    return is_carried and array.bytes <= _MOST_REGISTERS * target.vector_bytes


def unroll_for_registers(body: Block, target: Target) -> Block:
    users: dict[TileArray, set[Statement]] = defaultdict(set)
    written_at: dict[object, set[int]] = defaultdict(set)
    for nest, depth in _nests(body):
        for statement in walk((nest,)):
            for place in writes(statement):
                written_at[place].add(depth)
            for array in (each for each in (*reads(statement), *writes(statement)) if isinstance(each, TileArray)):
                users[array].add(nest)
    chosen: set[Statement] = set()
    for array, nests in users.items():
        if _suits_registers(array, len(written_at[array]) > 1, target) and max(map(_length, nests)) <= _LONGEST:
            chosen.update(walk(tuple(nests)))

    def rewritten(statement: Statement) -> Statement:
        new = with_blocks(statement, [tuple(map(rewritten, block)) for block in blocks(statement)])
        return replace(new, unroll=_trips(new)) if isinstance(new, Loop) and statement in chosen else new

    return tuple(map(rewritten, body)) if chosen else body
