"""Finds the loads from a large tile's array that can be written where they are used, with no line of their own."""

from __future__ import annotations

from ckw.ir.formulas import TileArray
from ckw.ir.node import TRUE, postorder
from ckw.ir.statements import Block, Load, Statement, operands, walk, writes


def plain_reads(body: Block) -> set[Statement]:
    """Those in the body of a loop whose array is not written until their last use has been evaluated."""
    found: set[Statement] = set()
    uses = [set(postorder(node for each in walk((statement,)) for node in operands(each))) for statement in body]
    for at, load in reversed(list(enumerate(body))):
        if isinstance(load, Load) and isinstance(load.access.buffer, TileArray) and load.access.mask is TRUE:
            last = max((number for number, used in enumerate(uses) if load.symbol in used), default=at)
            before_last = (each for each in walk(body[at : last + 1]) if each is not body[last])
            if not any(load.access.buffer in writes(each) for each in before_last):
                found.add(load)
                uses[last] |= uses[at]  # Its offset is now evaluated there.
    return found
