"""Values for local symbols, from the middle of their ranges, for heuristics to read."""

from __future__ import annotations

from ckw.fusion.graph import steps
from ckw.fusion.graph.steps import Block, External, Let, Repeat
from ckw.fusion.jit.driving.costs import TYPICAL_COUNT
from ckw.fusion.lowering.ranges import value_of
from ckw.ir import sizes
from ckw.ir.sizes import Size, Symbol

_UNKNOWN = 1024


def typical_sizes(block: Block) -> dict[Symbol, int]:
    """At the current examples of the other symbols."""
    found: dict[Symbol, int] = {}

    def size(each: Size) -> int:
        value: int = sizes.evaluate(each, sizes.current().examples | found)
        return value

    for step in steps.walk(block):
        match step:
            case Repeat(counter, count):
                found[counter] = max((TYPICAL_COUNT if count is None else size(count)) // 2, 0)
            case Let(symbol, value, most):
                middle = _UNKNOWN if most is None else (size(most) + 1) // 2
                found[symbol] = max(middle if value.data else value_of(value, size), symbol.lo)
            case External(names=names):
                found |= dict.fromkeys(names, _UNKNOWN)
    return found
