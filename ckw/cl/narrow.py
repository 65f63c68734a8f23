"""Chooses 32 or 64 bits for each index, and derives the launch-time check that makes 32 right.

Every index gets a bound on its magnitude: a polynomial in the magnitudes of the kernel's parameters. An index is narrow
unless its bound is too large whatever they are. One polynomial covers all the narrow ones; a launch evaluates it, and
takes the wide build of the kernel if it does not fit. A second one covers the wide products: bounds checks
are proven on the promise that indices do not overflow, so a launch in which one might is refused.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ckw.ir import poly
from ckw.ir.node import DEVICE, Node
from ckw.ir.ops import Op
from ckw.ir.program import Bindings
from ckw.ir.types import I32, I64, Type

Magnitude = dict[poly.Monomial, float]

# The margin leaves room for the work-items that pad a grid.
NARROW_LIMIT = 2**31 - 2**16
WIDE_LIMIT = 2**63
_MAX_TERMS = 32
_HUGE: Magnitude = {(): 2.0**64}


def fits(bound: Magnitude, values: Mapping[Node, Any], limit: int = NARROW_LIMIT) -> bool:
    return sum(factor * math.prod(abs(values[atom]) for atom in term) for term, factor in bound.items()) < limit


def of_all(checks: Iterable[tuple[Magnitude, Bindings]]) -> Magnitude:
    """One bound that covers each of these, with its stage's numbers in place of the placeholders."""
    found = []
    for check, bindings in checks:
        total: Magnitude = {}
        for term, factor in check.items():
            atoms = map(bindings.value, term)
            sizes: list[Magnitude] = [{(atom,): 1} if atom.flags else {(): abs(atom.arg)} for atom in atoms]
            total = _sum(total, functools.reduce(_product, [{(): factor}, *sizes]))
        found.append(total)
    return _larger(*found)


def _larger(*bounds: Magnitude) -> Magnitude:
    total: Magnitude = {}
    for bound in bounds:
        for term, factor in bound.items():
            total[term] = max(factor, total.get(term, 0))
    return total


def _sum(a: Magnitude, b: Magnitude) -> Magnitude:
    return {term: a.get(term, 0) + b.get(term, 0) for term in a | b}


def _product(a: Magnitude, b: Magnitude) -> Magnitude:
    total: Magnitude = {}
    for right, factor in b.items():
        total = _sum(total, {tuple(sorted(left + right, key=poly.age)): value * factor for left, value in a.items()})
    return total if max(map(len, total), default=0) <= 8 else _HUGE


def _weight(bound: Magnitude) -> float:
    return sum(bound.values())


class Widths:
    """Nodes are given to it operands first."""

    def __init__(self, wide: bool) -> None:
        self.check: Magnitude = {}
        self.overflow_check: Magnitude = {}
        self._wide = wide
        self._bounds: dict[Node, Magnitude] = {}

    def parameter(self, node: Node) -> Type:
        return self._choose(node, {(node,): 1})

    def work_item(self, node: Node, count: Node) -> Type:
        """The host knows the count, so it can stand in the check whether or not the device computes it."""
        return self._choose(node, {(count,): 1} if count.flags else {(): count.arg})

    def counter(self, node: Node, start: Node, stop: Node, step: Node) -> Type:
        return self._choose(node, _sum(_larger(self._bounds[start], self._bounds[stop]), self._bounds[step]))

    def value(self, node: Node) -> Type:
        numeric: Magnitude = {(): max(-node.lo, node.hi)}
        if I32.lo <= node.lo and node.hi <= I32.hi:
            self._bounds[node] = numeric
            return I32
        return self._choose(node, self._derive(node) or numeric)

    def _choose(self, node: Node, bound: Magnitude) -> Type:
        if len(bound) > _MAX_TERMS or _weight(bound) >= WIDE_LIMIT:
            bound = _HUGE if node.flags & DEVICE or not node.flags or node.lanes > 1 else {(node,): 1}
            self.overflow_check = _larger(self.overflow_check, bound) if any(bound) else self.overflow_check
            self._bounds[node] = bound
            return I64
        self._bounds[node] = bound
        if _weight(bound) >= NARROW_LIMIT or (self._wide and any(bound)):
            if node.op in (Op.MUL, Op.HOISTED) or (node.op is Op.ADD and node.lo >= 0):
                self.overflow_check = _larger(self.overflow_check, bound)
            return I64
        self.check = _larger(self.check, bound)
        return I32

    def _derive(self, node: Node) -> Magnitude | None:
        operands = [self._bounds[operand] for operand in node.args if operand.type is node.type]
        match node.op:
            case Op.ADD | Op.SUB:
                return _sum(*operands)
            case Op.MUL:
                return _product(*operands)
            case Op.FLOORDIV if node.args[1].lo > 0:
                return _sum(_product(operands[0], {(): 1 / node.args[1].lo}), {(): 1})
            case Op.FLOORDIV:
                return operands[0]
            case Op.MOD:
                return operands[1]
            case Op.MIN if node.lo > -(2**16):
                return _larger(min(operands, key=_weight), {(): -node.lo})
            case Op.NEG | Op.NAMED | Op.SHUFFLE | Op.SELECT | Op.MIN | Op.MAX:
                return _larger(*operands)
            case Op.AND | Op.OR | Op.XOR | Op.NOT:
                return _sum(_product(_larger(*operands), {(): 2}), {(): 1})
        return None
