"""Sizes that change within a call, such as a loop's counter or a count that depends on data.

No guard can speak of one. A question about it is answered only if the answer is the same over its whole range, and the
guard is then on the ends of that range.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Protocol

from ckw.ir import poly, sizes
from ckw.ir.sizes import Quotient, Size, Symbol, Symbolic, proven

NO_LEAST = -(2**62)
_MAX_FLOORS = 32


def split(size: Size, atom: Symbol | Quotient) -> tuple[Size, Size]:
    """(a, b) with size = a * atom + b."""
    factor, rest = poly.divide(size.terms, (atom,)) if isinstance(size, Symbolic) else ({}, {(): size})
    return sizes.from_terms(factor), sizes.from_terms(rest)


class Settler(Protocol):
    def insist(self, gap: Symbolic) -> None:
        """Makes the call fail wherever it is not 0."""

    def larger(self, a: Size, b: Size) -> Size: ...

    def smaller(self, a: Size, b: Size) -> Size: ...


class LocalSizes:
    """`most` has each symbol's upper bound, if it has one, in terms of earlier symbols. Each fact is at least 0.

    The `lasting` facts follow from what the symbols are. While tracing, the `device` settles what they leave open.
    """

    def __init__(self, device: Settler | None = None) -> None:
        self.device = device
        self.lasting: list[Size] = []
        self.most: dict[Symbol, Size | None] = {}
        self.examples: dict[Symbol, int] = {}
        self.facts: list[Size] = []

    def declare(self, symbol: Symbol, most: Size | None, example: int) -> Symbolic:
        self.most[symbol], self.examples[symbol] = most, example
        return sizes.symbolic(symbol)

    def among(self, *values: Size) -> list[Symbol]:
        """The local symbols in these sizes."""
        return [each for each in sizes.symbols(values) if each in self.most]

    @contextlib.contextmanager
    def given(self, facts: Iterable[Size]) -> Iterator[None]:
        before = self.facts
        self.facts = [*before, *(each for each in facts if self.among(each))]
        try:
            yield
        finally:
            self.facts = before

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Without the facts that hold only here."""
        before, self.facts = self.facts, []
        try:
            yield
        finally:
            self.facts = before

    def surely(self, size: Size) -> bool:
        """True only if it is at least 0 over the whole range. That may take a guard."""
        floors = list(itertools.islice(self._floors(size), _MAX_FLOORS))
        if any(map(proven, floors)):
            return True
        return any(sizes.prefer(each) for each in floors)

    def ceiling(self, size: Size) -> Size | None:
        """A size with no local symbol that this one never exceeds, if there is any."""
        if not (found := self.among(size)):
            return size
        assert isinstance(size, Symbolic)
        for atom in poly.atoms(size.terms):
            if isinstance(atom, Quotient) and self.among(atom.numerator, atom.denominator):
                factor, rest = split(size, atom)
                if not isinstance(atom.denominator, int):  # As in the length of `x[::i]`.
                    is_plain = proven(factor) and proven(atom.numerator) and proven(atom.denominator - 1)
                    return self.ceiling(factor * atom.numerator + rest) if is_plain else None
                if not (proven(factor) or proven(-factor)):
                    return None
                sign = 1 if proven(factor) else -1
                far = self.ceiling(atom.numerator * sign)
                return None if far is None else self.ceiling(factor * (far * sign // atom.denominator) + rest)
        symbol = max(found, key=[*self.most].index)
        factor, rest = split(size, symbol)
        end = self.most[symbol] if proven(factor) else symbol.lo if proven(-factor) and symbol.lo > NO_LEAST else None
        return None if end is None else self.ceiling(factor * end + rest)

    def _floors(self, size: Size) -> Iterator[Size]:
        """Sizes with no local symbol. Wherever one of them is at least 0, so is this."""
        if proven(size) or not (found := self.among(size)):
            yield 0 if proven(size) else size
            return
        assert isinstance(size, Symbolic)
        if any(proven(size - each) for each in self.facts):
            yield 0
            return
        divided = (x for x in poly.atoms(size.terms) if isinstance(x, Quotient))
        quotient = next((each for each in divided if self.among(each.numerator, each.denominator)), None)
        latest = max(found, key=[*self.most].index)
        for simpler in self._without_quotient(size, quotient) if quotient else self._without(size, latest):
            yield from self._floors(simpler)

    def _without_quotient(self, size: Size, atom: Quotient) -> Iterator[Size]:
        (factor, rest), by = split(size, atom), atom.denominator
        if factor in (1, -1):
            yield atom.numerator + rest * by if factor == 1 else rest * by + by - 1 - atom.numerator
        elif (rises := proven(factor)) or proven(-factor):
            yield factor * (atom.numerator - (by - 1) * rises) + rest * by

    def _without(self, size: Size, symbol: Symbol) -> Iterator[Size]:
        factor, rest = split(size, symbol)
        if proven(factor) and symbol.lo > NO_LEAST:
            yield factor * symbol.lo + rest
        elif proven(-factor) and (most := self.most[symbol]) is not None:
            yield factor * most + rest
        for fact in (*self.facts, *self.lasting) if isinstance(factor, int) else ():
            own, others = split(fact, symbol)
            is_bound = isinstance(own, int) and own * factor > 0 and symbol not in sizes.symbols([others])
            if is_bound and max(self.among(fact), key=[*self.most].index) == symbol:
                yield rest * abs(own) - others * abs(factor)
