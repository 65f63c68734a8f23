"""What is known at one place in a program, and proofs from it.

A fact is a polynomial that is >= 0. A proof assumes the opposite of its goal and eliminates one atom at a time,
youngest first, until the numbers contradict each other (Fourier-Motzkin, with integer rounding and a small budget).
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from ckw.ir import build, poly
from ckw.ir.intervals import Interval
from ckw.ir.node import Node, symbol, unwrap
from ckw.ir.ops import COMPARISONS, Op
from ckw.ir.poly import Poly
from ckw.ir.types import INDEX, U64

_BUDGET = 48
_FACTS_PER_ATOM = 8


def slack(test: Node) -> Poly:
    """For an index `<` or `<=`, the polynomial that is >= 0 exactly when it holds."""
    a, b = test.args
    difference = poly.combine(b.poly, a.poly, -1)
    return poly.shift(difference, -1) if test.op is Op.LT else difference


def _opposite(fact: Poly) -> Poly:
    return poly.combine({(): -1}, fact, -1)


def _tighten(fact: Poly) -> Poly:
    """Divides out the common factor, rounding the constant down: 8i <= 15 is i <= 1."""
    factor = math.gcd(*[value for term, value in fact.items() if term])
    return fact if factor <= 1 else {term: value // factor for term, value in fact.items() if value // factor}


def _turn(atom: Node) -> float:
    """Lane numbers go first, so that what is left can be rounded."""
    return atom.serial or math.inf


class Facts:
    def __init__(self, outer: Facts | None = None) -> None:
        self.truths: dict[Node, bool] = dict(outer.truths) if outer else {}
        self.ranges: dict[Node, Interval] = dict(outer.ranges) if outer else {}
        self._inequalities: dict[Node, tuple[Poly, ...]] = dict(outer._inequalities) if outer else {}
        # Divisibility: an atom that is start + step * t, for some whole t, is replaced by that.
        self._definitions: dict[Node, Poly] = dict(outer._definitions) if outer else {}
        self._steps_left = 0

    def assume(self, condition: Node, holds: bool = True) -> None:
        stack = [(condition, holds)]
        while stack:
            test, value = stack.pop()
            test = unwrap(test)
            if test.lanes > 1 or test in self.truths:
                continue
            self.truths[test] = value
            if test.op is Op.NOT:
                stack.append((test.args[0], not value))
            elif test.op is (Op.AND if value else Op.OR):
                stack += [(operand, value) for operand in test.args[::-1]]
            elif test.op in COMPARISONS and test.args[0].type.is_integer and test.args[0].type is not U64:
                a, b = (build.cast(operand, INDEX) for operand in test.args)
                self._assume_comparison(test.op, a, b, value)

    def _assume_comparison(self, op: Op, a: Node, b: Node, holds: bool) -> None:
        difference = poly.combine(b.poly, a.poly, -1)
        if op in (Op.LT, Op.LE):
            fact = poly.shift(difference, -(op is Op.LT))
            self.assume_nonnegative(fact if holds else _opposite(fact))
        elif holds == (op is Op.EQ):
            if a.op is Op.MOD and a.args[1].op is Op.CONST and a.args[1].arg > 0 and b.op is Op.CONST:
                self._assume_congruent(a.args[0], a.args[1].arg, b)
            self.assume_nonnegative(difference)
            self.assume_nonnegative(poly.scale(difference, -1))
        else:
            for side in (difference, poly.scale(difference, -1)):
                if self.nonnegative(side):
                    self.assume_nonnegative(poly.shift(side, -1))

    def _assume_congruent(self, value: Node, modulus: int, remainder: Node) -> None:
        if value.poly == {(value,): 1} and value not in self._definitions:
            lo, hi = self.ranges.get(value) or (value.lo, value.hi)
            self.assume_steps(
                value, remainder, modulus, ((lo - remainder.arg) // modulus, (hi - remainder.arg) // modulus)
            )

    def assume_steps(self, atom: Node, start: Node, step: int, count: Interval) -> None:
        """`atom` is `start` plus a whole number of steps, that number lying in `count`."""
        steps = symbol(INDEX, "steps", within=count)
        steps.serial = atom.serial  # It takes the atom's turn in proofs.
        self._definitions[atom] = poly.combine(self._resolve(start.poly), {(steps,): step})
        known = self._inequalities.pop(atom, ())
        if atom in self.ranges:
            lo, hi = self.ranges[atom]
            known += (poly.shift(atom.poly, -lo), poly.combine({(): hi}, atom.poly, -1))
        for fact in known:
            self.assume_nonnegative(fact)

    def assume_nonnegative(self, fact: Poly) -> None:
        fact = _tighten(self._resolve(fact))
        terms = [(term, value) for term, value in fact.items() if term]
        if len(terms) == 1:
            (term, sign), constant = terms[0], fact.get((), 0)
            if len(term) == 1:
                self._narrow(term[0], *((-constant, INDEX.hi) if sign > 0 else (INDEX.lo, constant)))
                if not term[0].args:
                    return
            elif sign > 0 and constant < 0 and all(atom.lo >= 0 for atom in term):
                for atom in term:  # A positive product of sizes has no zero factor.
                    self._narrow(atom, 1, INDEX.hi)
        for atom in poly.atoms(fact):
            self._inequalities[atom] = (fact, *self._inequalities.get(atom, ()))[:_FACTS_PER_ATOM]

    def _narrow(self, atom: Node, lo: int, hi: int) -> None:
        old_lo, old_hi = self.ranges.get(atom) or (atom.lo, atom.hi)
        if max(lo, old_lo) <= min(hi, old_hi):  # Otherwise the place is unreachable, and anything is true of it.
            self.ranges[atom] = max(lo, old_lo), min(hi, old_hi)

    def _resolve(self, terms: Poly) -> Poly:
        while self._definitions and (defined := [atom for atom in poly.atoms(terms) if atom in self._definitions]):
            terms = poly.substitute(terms, defined[0], self._definitions[defined[0]])
        return terms

    def residue(self, terms: Poly, modulus: int) -> Poly:
        """What is left of the polynomial once known multiples of `modulus` are dropped."""
        return poly.divide(self._resolve(terms), (), modulus)[1]

    def nonnegative(self, terms: Poly) -> bool:
        """True only if the polynomial is proven to be >= 0."""
        self._steps_left = _BUDGET
        return self._refute(_opposite(terms), ())

    def decide(self, test: Node) -> bool | None:
        """The outcome of an index comparison, in every lane, if it is proven."""
        if test.op in (Op.LT, Op.LE):
            fact = slack(test)
            return True if self.nonnegative(fact) else False if self.nonnegative(_opposite(fact)) else None
        difference = poly.combine(test.args[0].poly, test.args[1].poly, -1)
        sides = (difference, poly.scale(difference, -1))
        if all(map(self.nonnegative, sides)):
            return test.op is Op.EQ
        return test.op is Op.NE if any(self.nonnegative(poly.shift(side, -1)) for side in sides) else None

    def _refute(self, claim: Poly, used: tuple[Poly, ...]) -> bool:
        """True if `claim >= 0` is impossible."""
        claim = _tighten(self._resolve(claim))
        lo, hi = poly.bounds(claim, self.ranges)
        self._steps_left -= 1
        if hi < 0 or lo >= 0 or self._steps_left < 0:
            return hi < 0
        atom = max(poly.atoms(claim), key=_turn)
        factor, rest = poly.divide(claim, (atom,))
        sign = self._sign(factor)
        if not sign or any(atom in term for term in factor):
            return False
        for fact in self._facts_about(atom, sign):
            fact_factor, fact_rest = poly.divide(fact, (atom,))
            if self._sign(fact_factor) == -sign and fact not in used:
                combined = poly.combine(poly.multiply(fact_rest, factor), poly.multiply(rest, fact_factor), -1)
                if self._refute(poly.scale(combined, sign), (*used, fact)):
                    return True
        if atom.op in (Op.MIN, Op.MAX, Op.SELECT):
            return all(self._refute(poly.substitute(claim, atom, case.poly), used) for case in atom.args[-2:])
        return False

    def _sign(self, terms: Poly) -> int:
        lo, hi = poly.bounds(terms, self.ranges)
        return 1 if lo >= 0 and hi > 0 else -1 if hi <= 0 and lo < 0 else 0

    def _facts_about(self, atom: Node, sign: int) -> Iterator[Poly]:
        """Facts that may bound `atom` from above (sign 1) or below (sign -1)."""
        yield from self._inequalities.get(atom, ())
        itself: Poly = {(atom,): 1}
        if atom.op in (Op.MIN, Op.MAX):
            for operand in atom.args:
                yield poly.scale(poly.combine(operand.poly, itself, -1), 1 if atom.op is Op.MIN else -1)
        elif atom.op in (Op.FLOORDIV, Op.MOD) and poly.bounds(atom.args[1].poly, self.ranges)[0] > 0:
            a, b = (operand.poly for operand in atom.args)
            remainder = itself if atom.op is Op.MOD else poly.combine(a, poly.multiply(itself, b), -1)
            yield remainder
            yield poly.shift(poly.combine(b, remainder, -1), -1)
            if atom.op is Op.MOD and poly.bounds(a, self.ranges)[0] >= 0:
                yield poly.combine(a, itself, -1)
        lo, hi = self.ranges.get(atom) or (atom.lo, atom.hi)
        yield poly.combine({(): hi}, itself, -1) if sign > 0 else poly.shift(itself, -lo)
