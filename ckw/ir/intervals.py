"""The numeric range of an integer or boolean operation, given the ranges of its operands."""

from __future__ import annotations

from collections.abc import Sequence

from ckw.ir.ops import Op
from ckw.ir.types import BOOL, INDEX, Type

Interval = tuple[int, int]


def product(a: Interval, b: Interval) -> Interval:
    corners = (a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1])
    return min(corners), max(corners)


def interval(op: Op, type: Type, operands: Sequence[Interval]) -> Interval:
    """The range of `op` on integer or boolean operands."""
    found = _unwrapped(op, type, operands)
    if found is None:
        return type.lo, type.hi
    lo, hi = found
    if type.lo <= lo and hi <= type.hi:
        return found
    if type is INDEX and lo < type.hi and hi > type.lo and op is not Op.CAST:
        return max(lo, type.lo), min(hi, type.hi)
    return type.lo, type.hi


def _unwrapped(op: Op, type: Type, operands: Sequence[Interval]) -> Interval | None:
    (a_lo, a_hi), (b_lo, b_hi) = operands[0], operands[-1]
    match op:
        case Op.ADD:
            return a_lo + b_lo, a_hi + b_hi
        case Op.MUL:
            return product(operands[0], operands[1])
        case Op.LT:
            return int(a_hi < b_lo), int(a_lo < b_hi)
        case Op.LE:
            return int(a_hi <= b_lo), int(a_lo <= b_hi)
        case Op.SUB:
            return a_lo - b_hi, a_hi - b_lo
        case Op.NEG:
            return -a_hi, -a_lo
        case Op.NAMED | Op.HOISTED | Op.CAST | Op.BITCAST | Op.ELEMENT:
            return a_lo, a_hi
        case Op.SHUFFLE | Op.SELECT | Op.ARRAY:
            values = operands[op is Op.SELECT :]
            return min(lo for lo, _ in values), max(hi for _, hi in values)
        case Op.MIN:
            return min(a_lo, b_lo), min(a_hi, b_hi)
        case Op.MAX:
            return max(a_lo, b_lo), max(a_hi, b_hi)
        case Op.EQ | Op.NE if a_hi < b_lo or b_hi < a_lo:
            return (0, 0) if op is Op.EQ else (1, 1)
        case Op.FLOORDIV if b_lo > 0:
            return min(a_lo // b_lo, a_lo // b_hi), max(a_hi // b_lo, a_hi // b_hi)
        case Op.FLOORDIV if b_lo == 0:
            return min(a_lo, 0), max(a_hi, 0)
        case Op.MOD if b_lo >= 0:
            return 0, min(max(b_hi - 1, 0), a_hi if a_lo >= 0 else b_hi)
        case Op.MOD:
            return b_lo + 1, max(b_hi - 1, 0)
        case Op.AND if a_lo >= 0 or b_lo >= 0:
            return 0, min(hi for lo, hi in operands if lo >= 0)
        case Op.OR | Op.XOR if a_lo >= 0 and b_lo >= 0:
            return 0, (1 << max(a_hi, b_hi).bit_length()) - 1
        case Op.NOT if type is not BOOL and type.kind == "i":
            return ~a_hi, ~a_lo
        case Op.SHR if b_lo >= 0 and b_hi < 8 * type.size:
            return min(a_lo >> b_lo, a_lo >> b_hi), max(a_hi >> b_lo, a_hi >> b_hi)
        case Op.SHL if b_lo >= 0 and b_hi < 8 * type.size:
            return product(operands[0], (1 << b_lo, 1 << b_hi))
    return None
