"""Values for local symbols, from the middle of their ranges, for heuristics to read."""

from __future__ import annotations

from ckw.fusion.graph import steps
from ckw.fusion.graph.indices import Div, Index, Mod, Ramp
from ckw.fusion.graph.steps import Block, External, Let, Repeat
from ckw.fusion.jit.driving.costs import TYPICAL_COUNT
from ckw.ir import sizes
from ckw.ir.sizes import Size, Symbol

_UNKNOWN = 1024


def typical_sizes(block: Block) -> dict[Symbol, int]:
    """At the current examples of the other symbols."""
    found: dict[Symbol, int] = {}

    def size(each: Size) -> int:
        value: int = sizes.evaluate(each, sizes.current().examples | found)
        return value

    def index(each: Index) -> int:
        total = size(each.constant)
        for atom, factor in each.terms.items():
            assert isinstance(atom, Ramp | Div | Mod)
            inner = index(atom.inner)
            part = max(inner, 0) if isinstance(atom, Ramp) else divmod(inner, size(atom.by) or 1)[isinstance(atom, Mod)]
            total += part * size(factor)
        return total

    for step in steps.walk(block):
        match step:
            case Repeat(counter, count):
                found[counter] = max((TYPICAL_COUNT if count is None else size(count)) // 2, 0)
            case Let(symbol, value, most):
                middle = _UNKNOWN if most is None else (size(most) + 1) // 2
                found[symbol] = max(middle if value.data else index(value), symbol.lo)
            case External(names=names):
                found |= dict.fromkeys(names, _UNKNOWN)
    return found
