"""Complex nodes. As it is made, an operation on them turns into operations on their real and imaginary parts.

So a complex node is a COMPLEX of two real ones, or a leaf. `ckw.ir.separate` takes the leaves apart at the end.
"""

from __future__ import annotations

import functools

from ckw.errors import TraceError
from ckw.ir import build
from ckw.ir.build import add, all_of, binary, equal, less, make, mul, pair, parts, rule, select, sub
from ckw.ir.node import Node, const
from ckw.ir.ops import Op

SUFFIXES = ("re", "im")

_either = functools.partial(binary, Op.OR)


@rule(Op.COMPLEX)
def by_parts(node: Node) -> Node | None:
    """The one rule for every node that is complex or has a complex operand."""
    args = node.args
    match node.op:
        case Op.COMPLEX:
            is_constant = all(each.op is Op.CONST for each in args)
            return const(node.type, complex(args[0].arg, args[1].arg)) if is_constant else None
        case Op.PART if args[0].op is Op.COMPLEX:
            return parts(args[0])[int(node.arg)]
        case Op.PART if args[0].op is Op.CONST:
            return const(node.type, args[0].arg.imag if node.arg else args[0].arg.real)
        case Op.PART:
            node.hint = f"{args[0].arg}_{SUFFIXES[node.arg]}" if args[0].op is Op.PARAM else None
            return None
        case Op.ADD | Op.SUB | Op.NEG | Op.SHUFFLE:
            return pair(*(_on_reals(node, operands) for operands in zip(*map(parts, args), strict=True)))
        case Op.NAMED:
            named = zip(parts(args[0]), SUFFIXES, strict=True)
            return pair(*(make(Op.NAMED, each.type, (each,), f"{node.arg}_{suffix}") for each, suffix in named))
        case Op.SELECT:
            return pair(*(select(args[0], *sides) for sides in zip(parts(args[1]), parts(args[2]), strict=True)))
        case Op.MUL:
            (a, b), (c, d) = map(parts, args)
            return pair(sub(mul(a, c), mul(b, d)), add(mul(a, d), mul(b, c)))
        case Op.MULADD:
            (a, b), (c, d), (real, imag) = map(parts, args)
            minus_b = make(Op.NEG, b.type, (b,))
            return pair(_fused(minus_b, d, _fused(a, c, real)), _fused(b, c, _fused(a, d, imag)))
        case Op.EQ | Op.NE:
            same = all_of(map(equal, *map(parts, args)))
            return same if node.op is Op.EQ else build.invert(same)
        case Op.LT | Op.LE:
            return _ordered(node.op, *args)
        case Op.MIN | Op.MAX:
            first, second = args if node.op is Op.MIN else args[::-1]
            return select(_either(binary(Op.NE, args[0], args[0]), _ordered(Op.LE, first, second)), *args)
    raise TraceError("this operation is not defined for complex numbers; apply it to .real and .imag")


def _on_reals(node: Node, operands: tuple[Node, ...]) -> Node:
    return build.rebuild(node, operands) if node.op is Op.SHUFFLE else make(node.op, node.type.part, operands)


def _fused(a: Node, b: Node, c: Node) -> Node:
    return make(Op.MULADD, a.type, (a, b, c))


def _ordered(op: Op, first: Node, second: Node) -> Node:
    """As in NumPy: by the real parts and then the imaginary, and false with a NaN anywhere."""
    (a, b), (c, d) = parts(first), parts(second)
    return _either(all_of([less(a, c), equal(b, b), equal(d, d)]), all_of([equal(a, c), binary(op, b, d)]))


def interleaved(node: Node, lanes: int) -> Node:
    """So many complex lanes as they lie in memory."""
    both = parts(node)
    return build.gather([(each, lane) for lane in range(lanes) for each in both])


def paired(node: Node, lanes: int) -> Node:
    """The inverse of `interleaved`."""
    return pair(*(build.take(node, range(first, 2 * lanes, 2)) for first in (0, 1)))
