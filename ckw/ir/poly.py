"""Polynomials with integer coefficients: the form in which indices and sizes are analysed.

A polynomial maps each monomial (a sorted tuple of atoms, empty for the constant) to a non-zero coefficient. In the IR
an atom is any index node that is not itself a sum or a product, and in a size it is a symbol or a quotient. Atoms sort
by their `serial`. Polynomials are never changed once made.
"""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, TypeVar

from ckw.ir.intervals import Interval, product

if TYPE_CHECKING:
    from ckw.ir.node import Node

A = TypeVar("A")
Terms = dict[tuple[A, ...], int]
Monomial = tuple["Node", ...]
Poly = Terms["Node"]

age = attrgetter("serial")


def combine(a: Terms[A], b: Terms[A], factor: int = 1) -> Terms[A]:
    """a + factor * b."""
    total = a.copy()
    for monomial, coefficient in b.items():
        if summed := total.get(monomial, 0) + factor * coefficient:
            total[monomial] = summed
        else:
            total.pop(monomial, None)
    return total


def shift(a: Terms[A], amount: int) -> Terms[A]:
    return combine(a, {(): amount})


def scale(a: Terms[A], factor: int) -> Terms[A]:
    return {monomial: coefficient * factor for monomial, coefficient in a.items()} if factor else {}


def multiply(a: Terms[A], b: Terms[A]) -> Terms[A]:
    total: Terms[A] = {}
    for right, factor in b.items():
        term = {tuple(sorted(left + right, key=age)): value for left, value in a.items()} if right else a
        total = combine(total, term, factor)
    return total


def as_constant(a: Terms[A]) -> int | None:
    return a.get((), 0) if len(a) == (() in a) else None


def atoms(a: Terms[A]) -> list[A]:
    return list({atom: None for monomial in a for atom in monomial})


def divide(a: Terms[A], monomial: tuple[A, ...], coefficient: int = 1) -> tuple[Terms[A], Terms[A]]:
    """(q, r) with a = q * coefficient * monomial + r, where r keeps the terms that are not multiples."""
    quotient: Terms[A] = {}
    rest: Terms[A] = {}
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


def substitute(a: Terms[A], atom: A, value: Terms[A]) -> Terms[A]:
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
