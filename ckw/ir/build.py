"""Constructors for nodes. Each folds constants and applies the rewrite rules before it makes anything.

The result may be a scalar where a vector was asked for, when all its lanes are equal.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ckw.ir.evaluate import apply, constant_lanes
from ckw.ir.node import FALSE, TRUE, ZERO, Node, const, index, iota, table_for, unwrap
from ckw.ir.ops import ARITHMETIC, ARRAYS, COMPARISONS, Op
from ckw.ir.poly import Poly
from ckw.ir.types import BF16, BOOL, C64, F32, F64, I32, I64, INDEX, U32, Type

Rule = Callable[[Node], Node | None]
RULES: dict[Op, list[Rule]] = defaultdict(list)


def rule(*ops: Op) -> Callable[[Rule], Rule]:
    """Registers a rewrite: it gets a candidate node and returns a simpler equal one, or None."""

    def register(function: Rule) -> Rule:
        for op in ops:
            RULES[op].append(function)
        return function

    return register


def make(op: Op, type: Type, args: tuple[Node, ...], arg: Any = None, lanes: int = 0) -> Node:
    lanes = lanes or max([operand.lanes for operand in args])
    table, key = table_for(args), (op, type, lanes, args, arg)
    node: Node | None = table.get(key)
    if node is None:
        fresh = Node(op, type, lanes, args, arg)
        node = _simplest(fresh)
        if fresh.flags or node is fresh:  # An entry that led to a lasting constant, such as 0, would never go.
            table[key] = node
    return node


def _simplest(node: Node) -> Node:
    is_complex = (node.type.kind == "c" or node.args[0].type.kind == "c") and node.op not in (Op.ELEMENT, *ARRAYS)
    if not node.flags and not is_complex and (folded := _fold(node)) is not None:
        return folded
    if node.lo == node.hi:
        return const(node.type, node.lo)
    for rewrite in RULES[Op.COMPLEX if is_complex else node.op]:
        if (simpler := rewrite(node)) is not None:
            return simpler
    return node


def _fold(node: Node) -> Node | None:
    if node.op is Op.SHUFFLE:
        return None
    if node.lanes > 1 and node.op in ARITHMETIC and node.type is INDEX and _is_ramp(node.poly):
        return None  # A ramp stays arithmetic, which is how contiguous accesses are recognised.
    if node.lanes == 1 and node.op not in (Op.REGROUP, Op.ACROSS):
        values = [apply(node.op, node.type, node.args, node.arg, [operand.arg for operand in node.args])]
    else:
        values = constant_lanes(node, node.lanes)
    return constants(node.type, values)


def _is_ramp(terms: Poly) -> bool:
    return all(not monomial or (len(monomial) == 1 and monomial[0].op is Op.IOTA) for monomial in terms)


def constants(type: Type, values: Sequence[Any]) -> Node:
    if type is INDEX and len(values) > 1:
        step = values[1] - values[0]
        if all(value == values[0] + lane * step for lane, value in enumerate(values)):
            return add(mul(iota(len(values)), index(step)), index(values[0]))
    return gather([(const(type, value), 0) for value in values])


def gather(lanes: Sequence[tuple[Node, int]]) -> Node:
    """A vector of the given (node, lane) pairs. A scalar supplies any lane."""
    sources: dict[Node, int] = {}
    picks = tuple([(sources.setdefault(node, len(sources)), lane if node.lanes > 1 else 0) for node, lane in lanes])
    first = lanes[0][0]
    if len(sources) == 1:
        if first.lanes == 1 or (first.lanes == len(picks) and all(at == lane for at, (_, lane) in enumerate(picks))):
            return first
        if len(set(picks)) == 1:
            picks = picks[:1]
    return make(Op.SHUFFLE, first.type, tuple(sources), picks, len(picks))


def take(node: Node, lanes: Iterable[int]) -> Node:
    return node if node.lanes == 1 else gather([(node, lane) for lane in lanes])


def pack(scalars: Iterable[Node]) -> Node:
    return gather([(scalar, 0) for scalar in scalars])


def rebuild(node: Node, args: tuple[Node, ...]) -> Node:
    """The same operation on other operands."""
    if node.op is Op.SHUFFLE:
        return gather([(args[operand], lane) for operand, lane in node.arg])
    if node.op is Op.REGROUP:
        return regroup(args[0], node.arg, node.type)
    return make(node.op, node.type, args, node.arg, node.lanes if node.op is Op.ACROSS else 0)


def regroup(node: Node, lanes: int, type: Type) -> Node:
    """The bytes of `lanes` lanes of `node`, read as lanes of `type`."""
    return make(Op.REGROUP, type, (node,), lanes, lanes * node.type.size // type.size)


def binary(op: Op, a: Node, b: Node) -> Node:
    return make(op, BOOL if op in COMPARISONS else a.type, (a, b))


add = functools.partial(binary, Op.ADD)
sub = functools.partial(binary, Op.SUB)
mul = functools.partial(binary, Op.MUL)
floordiv = functools.partial(binary, Op.FLOORDIV)
mod = functools.partial(binary, Op.MOD)
minimum = functools.partial(binary, Op.MIN)
maximum = functools.partial(binary, Op.MAX)
less = functools.partial(binary, Op.LT)
less_equal = functools.partial(binary, Op.LE)
equal = functools.partial(binary, Op.EQ)


def ceildiv(a: Node, b: Node) -> Node:
    """For a positive `b`."""
    return floordiv(add(a, add(b, index(-1))), b)


def invert(a: Node) -> Node:
    return make(Op.NOT, a.type, (a,))


def select(condition: Node, a: Node, b: Node) -> Node:
    return make(Op.SELECT, a.type, (condition, a, b))


def all_of(conditions: Iterable[Node]) -> Node:
    total = TRUE
    for condition in conditions:
        if condition is FALSE:
            return FALSE
        if condition is not TRUE:
            total = condition if total is TRUE else binary(Op.AND, total, condition)
    return total


def conjuncts(condition: Node) -> list[Node]:
    """The distinct conditions whose `all_of` is this one."""
    found: dict[Node, None] = {}
    stack = [condition]
    while stack:
        node = unwrap(stack.pop())
        if node not in found:
            found[node] = None
            if node.op is Op.AND:
                stack += node.args[::-1]
    return [node for node in found if node.op is not Op.AND and node is not TRUE]


def pair(real: Node, imag: Node) -> Node:
    return make(Op.COMPLEX, C64.with_part(real.type), (real, imag))


def parts(node: Node) -> tuple[Node, ...]:
    """The real one and the imaginary one, which is 0 unless the node is complex."""
    if node.type.kind != "c":
        return node, const(node.type, 0)
    return node.args if node.op is Op.COMPLEX else tuple(make(Op.PART, node.type.part, (node,), at) for at in (0, 1))


def cast(node: Node, type: Type, arg: str | None = None) -> Node:
    """NumPy's `astype`."""
    source = node.type
    if source is type:
        return node
    if type.kind == "c":
        return pair(*(cast(each, type.part) for each in parts(node)))
    if source.kind == "c" and type is not BOOL:
        return cast(parts(node)[0], type)
    if (source.is_narrow or type.is_narrow) and F32 not in (source, type) and source is not F64:
        return cast(cast(_to_odd(node) if type is BF16 and source.is_integer else node, F32), type)
    if type is BOOL:
        return binary(Op.NE, node, const(source, 0))
    if source.kind == "f" and type.is_integer and (type.size < 4 or type is U32):
        # Going through a wider type wraps as NumPy does, and keeps the result in range whatever the float was.
        return cast(cast(node, I64 if type is U32 else I32), type)
    return make(Op.CAST, type, (node,), arg)


def _to_odd(integer: Node) -> Node:
    """One that float32 holds, and that rounds to the same bfloat16: its last bit stands for all that were dropped."""
    node = cast(integer, I64) if integer.type is INDEX and I64.lo <= integer.lo <= I64.hi else integer
    type, result = node.type, node
    for digits in (each for each in (24, 38, 52) if type is not INDEX and max(-node.lo, node.hi) > 2**each):
        low = const(type, 2 ** (digits - 10) - 1)
        odd = binary(Op.AND, binary(Op.OR, node, add(binary(Op.AND, node, low), low)), invert(low))
        small = [less_equal(const(type, max(-(2**digits), type.lo)), node), less(node, const(type, 2**digits))]
        result = select(all_of(small), result, odd)
    return result


def from_poly(terms: Poly) -> Node:
    total = ZERO
    for monomial, coefficient in sorted(terms.items(), key=lambda term: (not term[0], term[1] < 0)):
        term = functools.reduce(mul, (*monomial, index(abs(coefficient))))
        total = add(total, term) if coefficient > 0 else sub(total, term)
    return total
