"""Rewrites that hold everywhere. They run as nodes are made, in the order written here."""

from __future__ import annotations

import math

import numpy as np

from ckw.ir import build, poly
from ckw.ir.build import add, binary, from_poly, gather, make, mul, rule, sub
from ckw.ir.evaluate import constant_lanes
from ckw.ir.node import FALSE, TRUE, ZERO, Node, const, index
from ckw.ir.ops import COMPARISONS, Op
from ckw.ir.types import BOOL, INDEX

_MAX_PUSH_DEPTH = 40
_MACHINE_LANES = 16
_MOVES_LANES = (Op.SHUFFLE, Op.REGROUP, Op.ACROSS)


def _is(node: Node, value: float) -> bool:
    return node.op is Op.CONST and node.arg == value


def _offset(node: Node) -> tuple[Node, int]:
    """An index as (base, constant)."""
    if node.op is Op.CONST:
        return ZERO, node.arg
    if node.op is Op.ADD and node.args[1].op is Op.CONST:
        return node.args[0], node.args[1].arg
    return node, 0


@rule(Op.ADD, Op.MUL, Op.AND, Op.OR, Op.XOR, Op.MIN, Op.MAX, Op.EQ, Op.NE)
def constant_goes_right(node: Node) -> Node | None:
    a, b = node.args
    return binary(node.op, b, a) if a.op is Op.CONST and b.op is not Op.CONST else None


@rule(Op.ADD, Op.SUB, Op.OR, Op.XOR, Op.SHL, Op.SHR)
def zero_changes_nothing(node: Node) -> Node | None:
    a, b = node.args
    if not _is(b, 0):
        return None
    turns_negative_zero_positive = node.type.kind == "f" and (math.copysign(1, b.arg) > 0) == (node.op is Op.ADD)
    return None if turns_negative_zero_positive else a


@rule(Op.MUL, Op.DIV, Op.FLOORDIV)
def one_changes_nothing(node: Node) -> Node | None:
    return node.args[0] if _is(node.args[1], 1) else None


@rule(Op.FLOORDIV)
def dividing_by_minus_one_negates(node: Node) -> Node | None:
    return mul(*node.args) if _is(node.args[1], -1) else None


@rule(Op.ADD, Op.SUB)
def a_negation_turns_the_sign(node: Node) -> Node | None:
    a, b = node.args
    return binary(Op.SUB if node.op is Op.ADD else Op.ADD, a, b.args[0]) if b.op is Op.NEG else None


@rule(Op.DIV)
def exact_reciprocal(node: Node) -> Node | None:
    a, b = node.args
    if b.op is Op.CONST and abs(math.frexp(b.arg)[0]) == 0.5 and 2.0**-100 < abs(b.arg) < 2.0**100:
        return mul(a, const(node.type, 1 / b.arg))
    return None


@rule(Op.NEG, Op.NOT)
def twice_is_never(node: Node) -> Node | None:
    return node.args[0].args[0] if node.args[0].op is node.op else None


@rule(Op.AND, Op.OR, Op.MIN, Op.MAX, Op.XOR, Op.SUB, *COMPARISONS)
def same_operands(node: Node) -> Node | None:
    a, b = node.args
    if a is not b:
        return None
    if node.op in (Op.AND, Op.OR, Op.MIN, Op.MAX):
        return a
    return None if a.type.kind == "f" else const(node.type, node.op in (Op.LE, Op.EQ))


@rule(Op.AND, Op.OR, Op.XOR)
def all_bits_set(node: Node) -> Node | None:
    a, b = node.args
    if not _is(b, -1 if node.type.kind == "i" else node.type.hi):
        return None
    return build.invert(a) if node.op is Op.XOR else a if node.op is Op.AND else b


@rule(Op.NOT)
def opposite_comparison(node: Node) -> Node | None:
    test = node.args[0]
    if test.op in (Op.EQ, Op.NE):
        return binary(Op.NE if test.op is Op.EQ else Op.EQ, *test.args)
    if test.op in COMPARISONS and test.args[0].type.kind != "f":
        return binary(Op.LE if test.op is Op.LT else Op.LT, test.args[1], test.args[0])
    return None


@rule(Op.SELECT)
def known_choice(node: Node) -> Node | None:
    condition, a, b = node.args
    if condition.op is Op.CONST or a is b:
        return b if condition is FALSE else a
    if not condition.flags:
        return gather([(a if chosen else b, lane) for lane, chosen in enumerate(constant_lanes(condition, node.lanes))])
    if condition.op is Op.NOT:
        return build.select(condition.args[0], b, a)
    if a is TRUE:
        return binary(Op.OR, condition, b)
    return binary(Op.AND, condition, a) if b is FALSE else None


@rule(Op.MIN, Op.MAX)
def ordered_operands(node: Node) -> Node | None:
    a, b = node.args
    if node.type.kind == "f":
        return a if _is(b, math.inf if node.op is Op.MIN else -math.inf) else None
    lo, hi = poly.bounds(poly.combine(a.poly, b.poly, -1), {}) if node.type is INDEX else (a.lo - b.hi, a.hi - b.lo)
    if hi <= 0 or lo >= 0:
        return a if (hi <= 0) == (node.op is Op.MIN) else b
    return None


@rule(Op.CAST)
def cast_of_a_lossless_cast(node: Node) -> Node | None:
    inner = node.args[0]
    if inner.op is not Op.CAST or node.arg:
        return None
    value = inner.args[0]
    if value.type.kind == "f":
        lossless = np.can_cast(value.type.dtype, inner.type.dtype) and (
            not value.type.is_narrow or node.type is value.type
        )
    else:
        lossless = inner.type.is_integer and inner.type.lo <= value.lo and value.hi <= inner.type.hi
    return build.cast(value, node.type) if lossless else None


@rule(Op.BITCAST)
def bitcast_of_a_bitcast(node: Node) -> Node | None:
    value = node.args[0]
    if value.type is node.type:
        return value
    return make(Op.BITCAST, node.type, value.args) if value.op is Op.BITCAST else None


# Indices. They keep the author's shape, except that constants move outwards and terms that cancel go.


@rule(Op.ADD, Op.SUB)
def constants_move_out_of_sums(node: Node) -> Node | None:
    if node.type is not INDEX:
        return None
    (a, left), (b, right) = _offset(node.args[0]), _offset(node.args[1])
    if node.op is Op.ADD and b is ZERO:
        return add(a, index(left + right)) if left else None
    if a is ZERO and node.op is Op.SUB:
        if right:
            return sub(index(left - right), b)
        return None if left else make(Op.NEG, INDEX, (b,))
    if not left and not right:
        return None
    return add(binary(node.op, a, b), index(left + right if node.op is Op.ADD else left - right))


@rule(Op.ADD, Op.SUB)
def like_terms_merge(node: Node) -> Node | None:
    a, b = node.args
    if node.type is INDEX and (node,) not in node.poly and any(term and term in a.poly for term in b.poly):
        return from_poly(node.poly)
    return None


@rule(Op.ADD)
def quotient_meets_remainder(node: Node) -> Node | None:
    """a // c * c + a % c is a."""
    for term, factor in node.args[1].poly.items():
        if len(term) == 1 and term[0].op is Op.MOD and term[0].args[1].op is Op.CONST:
            value, divisor = term[0].args
            quotient = build.floordiv(value, divisor)
            if divisor.arg and node.poly.get((quotient,)) == factor * divisor.arg and node.poly.get(term) == factor:
                rest = poly.combine(node.poly, {term: 1, (quotient,): divisor.arg}, -factor)
                return add(from_poly(rest), mul(value, index(factor)))
    return None


@rule(Op.MUL)
def constants_move_out_of_products(node: Node) -> Node | None:
    a, b = node.args
    if node.type is not INDEX or b.op is not Op.CONST:
        return None
    if a.op is Op.MUL and a.args[1].op is Op.CONST:
        return mul(a.args[0], index(a.args[1].arg * b.arg))
    if b.arg == -1:
        return make(Op.NEG, INDEX, (a,))
    base, constant = _offset(a)
    return add(mul(base, b), index(constant * b.arg)) if constant else None


@rule(Op.AND)
def low_bits_are_a_remainder(node: Node) -> Node | None:
    a, b = node.args
    if node.type is INDEX and b.op is Op.CONST and 0 < b.arg < 2**62 and b.arg & (b.arg + 1) == 0:
        return build.mod(a, index(b.arg + 1))
    return None


@rule(Op.FLOORDIV, Op.MOD)
def multiples_leave_a_division(node: Node) -> Node | None:
    a, b = node.args
    if node.type is not INDEX or b.op is not Op.CONST or b.arg <= 0:
        return None
    whole, rest = poly.divide(a.poly, (), b.arg)
    lo, hi = poly.bounds(rest, {})
    if lo // b.arg == hi // b.arg:
        if node.op is Op.FLOORDIV:
            return from_poly(poly.shift(whole, lo // b.arg))
        return add(from_poly(rest) if whole else a, index(-(lo // b.arg) * b.arg))
    if poly.as_constant(whole) is None and lo >= 0:
        part = make(node.op, INDEX, (from_poly(rest), b), node.arg)
        return add(from_poly(whole), part) if node.op is Op.FLOORDIV else part
    if node.op is Op.FLOORDIV and a.op is Op.FLOORDIV and a.args[1].op is Op.CONST and a.args[1].arg > 0:
        return build.floordiv(a.args[0], index(a.args[1].arg * b.arg))
    return None


@rule(*COMPARISONS)
def constants_move_across_a_comparison(node: Node) -> Node | None:
    if node.args[0].type is not INDEX:
        return None
    (a, left), (b, right) = _offset(node.args[0]), _offset(node.args[1])
    if a.poly == b.poly:
        return binary(node.op, index(left), index(right)) if node.flags else None
    if a is ZERO:
        return binary(node.op, index(left - right), b) if right else None
    return binary(node.op, a, add(b, index(right - left))) if left else None


# Lanes.


def _picks(node: Node) -> list[tuple[Node, int]]:
    return [(node.args[operand], lane) for operand, lane in node.arg]


@rule(Op.SHUFFLE)
def lanes_of_constants(node: Node) -> Node | None:
    if node.flags or all(operand.op is Op.CONST for operand in node.args):
        return None
    return build.constants(node.type, constant_lanes(node, node.lanes))


@rule(Op.SHUFFLE)
def shuffles_compose(node: Node) -> Node | None:
    """Unless that needs more sources: a machine shuffles two vectors at a time, as the steps of a transpose do."""
    if (
        not any(operand.op is Op.SHUFFLE and operand.lanes > 1 for operand in node.args)
        or node.depth > 4 * _MAX_PUSH_DEPTH
    ):
        return None
    composed = [
        (source.args[source.arg[lane][0]], source.arg[lane][1])
        if source.op is Op.SHUFFLE and source.lanes > 1
        else (source, lane)
        for source, lane in _picks(node)
    ]
    for start in range(0, node.lanes, _MACHINE_LANES):  # A wide row becomes several vectors, and each must gain.
        piece = slice(start, start + _MACHINE_LANES)
        vectors = {source for source, _ in composed[piece] if source.lanes > 1}
        if len(vectors) > max(2, len({operand for operand, _ in node.arg[piece]})):
            return None
    return gather(composed)


@rule(Op.SHUFFLE)
def scalars_return_to_their_vectors(node: Node) -> Node | None:
    if not any(operand.op is Op.SHUFFLE and operand.lanes == 1 for operand in node.args):
        return None
    return gather([_picks(x)[0] if x.op is Op.SHUFFLE and x.lanes == 1 else (x, lane) for x, lane in _picks(node)])


@rule(Op.SHUFFLE)
def lanes_of_index_arithmetic(node: Node) -> Node | None:
    """Computes just the chosen lanes, so that analysis sees scalars and ramps."""
    source = node.args[0]
    if len(node.args) > 1 or not source.args or source.op in _MOVES_LANES or source.depth > _MAX_PUSH_DEPTH:
        return None
    if source.type not in (INDEX, BOOL) or source.args[-1].type not in (INDEX, BOOL):
        return None
    lanes = [lane for _, lane in node.arg]
    return build.rebuild(source, tuple(build.take(operand, lanes) for operand in source.args))
