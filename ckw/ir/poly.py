"""Polynomials with integer coefficients: the form in which indices are analysed.

A polynomial maps each monomial (a sorted tuple of atoms, empty for the constant) to a non-zero coefficient. An atom is
any index node that is not itself a sum or a product. Polynomials are never changed once made.
"""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter
from typing import TYPE_CHECKING

from ckw.ir.intervals import Interval, product

if TYPE_CHECKING:
    from ckw.ir.node import Node

Monomial = tuple["Node", ...]
Poly = dict[Monomial, int]

age = attrgetter("serial")


def combine(a: Poly, b: Poly, factor: int = 1) -> Poly:
    """a + factor * b."""
    total = a.copy()
    for monomial, coefficient in b.items():
        if summed := total.get(monomial, 0) + factor * coefficient:
            total[monomial] = summed
        else:
            total.pop(monomial, None)
    return total


def shift(a: Poly, amount: int) -> Poly:
    return combine(a, {(): amount})


def scale(a: Poly, factor: int) -> Poly:
    return {monomial: coefficient * factor for monomial, coefficient in a.items()} if factor else {}


def multiply(a: Poly, b: Poly) -> Poly:
    total: Poly = {}
    for right, factor in b.items():
        term = {tuple(sorted(left + right, key=age)): value for left, value in a.items()} if right else a
        total = combine(total, term, factor)
    return total


def as_constant(a: Poly) -> int | None:
    return a.get((), 0) if len(a) == (() in a) else None


def atoms(a: Poly) -> list[Node]:
    return list({atom: None for monomial in a for atom in monomial})


def divide(a: Poly, monomial: Monomial, coefficient: int = 1) -> tuple[Poly, Poly]:
    """(q, r) with a = q * coefficient * monomial + r, where r keeps the terms that are not multiples."""
    quotient: Poly = {}
    rest: Poly = {}
    for term, value in a.items():
        left = list(term)
        for atom in monomial:
            if atom in left:
                left.remove(atom)
        if value % coefficient == 0 and len(left) + len(monomial) == len(term):
            quotient[tuple(left)] = value // coefficient
        else:
            rest[term] = value
    return quotient, rest


def substitute(a: Poly, atom: Node, value: Poly) -> Poly:
    factor, rest = divide(a, (atom,))
    return combine(rest, multiply(substitute(factor, atom, value), value)) if factor else a


def bounds(a: Poly, known: Mapping[Node, Interval]) -> Interval:
    """The numeric range, where `known` overrides the ranges of some atoms."""
    lo = hi = 0
    for monomial, coefficient in a.items():
        term = (coefficient, coefficient)
        for atom in monomial:
            term = product(term, known.get(atom) or (atom.lo, atom.hi))
        lo += term[0]
        hi += term[1]
    return lo, hi
