"""What each operation means, on the host: for constant folding and for the values a launch needs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ckw.ir.node import Node, postorder
from ckw.ir.ops import CHECKED, Op
from ckw.ir.types import BOOL, INDEX, Type

_EXACT: dict[Op, Callable[..., Any]] = {
    Op.NAMED: lambda a: a,
    Op.HOISTED: lambda a: a,
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.FLOORDIV: lambda a, b: a // b if b else 0,
    Op.MOD: lambda a, b: a % b if b else 0,
    Op.MIN: min,
    Op.MAX: max,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.NOT: operator.invert,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.SELECT: lambda condition, a, b: a if condition else b,
}
_ROUNDED: dict[Op, Callable[..., Any]] = {
    **_EXACT,
    Op.MULADD: lambda a, b, c: a * b + c,
    Op.DIV: operator.truediv,
    Op.COMPLEX: complex,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
}


def _wrap(value: int, type: Type) -> int:
    return int(value) if type is INDEX else int((value - type.lo) % (type.hi - type.lo + 1) + type.lo)


def apply(op: Op, type: Type, args: Sequence[Node], arg: Any, values: Sequence[Any]) -> Any:
    """One lane of an elementwise operation whose operands `args` have these Python values."""
    source = args[-1].type
    if op is Op.PART:
        return values[0].imag if arg else values[0].real
    if source.kind != "f":
        if op in _EXACT:
            return _wrap(_EXACT[op](*values), type)
        if op is Op.CALL and source is INDEX:
            return arg.evaluate(*values)
        if op in (Op.SHL, Op.SHR):
            count = values[1] % (8 * type.size)
            return _wrap(values[0] << count if op is Op.SHL else values[0] >> count, type)
        if op is Op.CAST and source is INDEX and type is not BOOL:  # A Python int may be of any size.
            if arg == CHECKED and not type.lo <= values[0] <= type.hi:
                raise OverflowError(f"the integer {values[0]} does not fit in {type}")
            if type.is_integer:
                return _wrap(values[0], type)
            if not source.lo <= values[0] <= source.hi:
                return float(values[0])
    with np.errstate(all="ignore"):
        scalars = [operand.type.dtype.type(value) for operand, value in zip(args, values, strict=True)]
        if op is Op.CAST:
            return scalars[0].astype(type.dtype).item()
        if op is Op.BITCAST:
            return scalars[0].view(type.dtype).item()
        return type.dtype.type((arg.evaluate if op is Op.CALL else _ROUNDED[op])(*scalars)).item()


def evaluate(roots: Iterable[Node], known: dict[Node, Any]) -> dict[Node, Any]:
    """Adds the values of `roots` to `known`, which holds those of the leaves. A vector's value is a tuple."""
    return evaluate_in_order(postorder(roots, known), known)


def evaluate_in_order(order: Iterable[Node], known: dict[Node, Any]) -> dict[Node, Any]:
    for node in order:
        op = node.op
        values = [known[operand] for operand in node.args]
        if op is Op.CONST:
            known[node] = node.arg
        elif op is Op.IOTA:
            known[node] = tuple(range(node.lanes))
        elif op is Op.SHUFFLE or op is Op.REGROUP:
            if op is Op.SHUFFLE:
                picked = tuple(_lane(values[operand], lane) for operand, lane in node.arg)
            else:
                lanes = np.array([_lane(values[0], lane) for lane in range(node.arg)], node.args[0].type.dtype)
                picked = tuple(lanes.view(node.type.dtype).tolist())
            known[node] = picked if node.lanes > 1 else picked[0]
        elif op is Op.ACROSS:
            known[node] = node.arg.evaluate(*([_lane(x, lane) for lane in range(node.arg.lanes)] for x in values))
        elif node.lanes == 1:
            known[node] = apply(op, node.type, node.args, node.arg, values)
        else:
            known[node] = tuple(
                apply(op, node.type, node.args, node.arg, [_lane(value, lane) for value in values])
                for lane in range(node.lanes)
            )
    return known


def constant_lanes(node: Node, lanes: int, known: dict[Node, Any] | None = None) -> list[Any]:
    """The values of a constant, or of what follows from the `known` nodes, broadcast to `lanes`."""
    value = evaluate([node], known or {})[node]
    return [_lane(value, lane) for lane in range(lanes)]


def _lane(value: Any, lane: int) -> Any:
    return value[lane] if isinstance(value, tuple) else value
