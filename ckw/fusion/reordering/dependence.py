"""Whether two accesses, in one iteration of a loop or in two, may touch the same element."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence

from ckw.fusion.graph import steps
from ckw.fusion.graph.indices import Atom, Data, Div, Index, LoopVar, Ramp
from ckw.fusion.graph.steps import External, Let, Repeat
from ckw.fusion.reordering.accesses import Access, Fact
from ckw.fusion.reordering.inequalities import Row, impossible
from ckw.ir import poly
from ckw.ir.local_sizes import NO_LEAST
from ckw.ir.sizes import Quotient, Size, Symbol

_MAX_RAMPS = 4


class _System:
    """Constraints on two sides, "a" and "b". Each has its own loop variables, and its own copy of the `varying`."""

    def __init__(self, varying: Collection[Symbol] = ()) -> None:
        self._varying = varying
        self.equal: list[Row] = []
        self.at_least: list[Row] = []
        self._either: list[tuple[Row, Row]] = []  # One of each pair is 0.
        self._unknowns: dict[object, Row] = {}

    def _unknown(self, key: object) -> tuple[Row, bool]:
        """Also whether it is new."""
        if is_new := key not in self._unknowns:
            self._unknowns[key] = {(Symbol(f"?{len(self._unknowns)}", NO_LEAST),): 1}
        return self._unknowns[key], is_new

    def _quotient(self, numerator: Row, by: Row) -> Row:
        row, is_new = self._unknown((frozenset(numerator.items()), frozenset(by.items())))
        if is_new:
            left = poly.combine(numerator, poly.multiply(row, by), -1)
            self.at_least += [left, poly.shift(poly.combine(by, left, -1), -1)]
        return row

    def _symbol(self, symbol: Symbol | Quotient, side: str) -> Row:
        if isinstance(symbol, Quotient):
            return self._quotient(self.size(symbol.numerator, side), self.size(symbol.denominator, side))
        own = Symbol(f"{symbol.name}?{side}", symbol.lo) if symbol in self._varying else symbol
        if own not in self._unknowns:
            self._unknowns[own] = {(own,): 1}
            self.at_least += [poly.shift({(own,): 1}, -own.lo)] * (own.lo > NO_LEAST)
        return self._unknowns[own]

    def size(self, size: Size, side: str) -> Row:
        total: Row = {}
        for atoms, factor in [((), size)] if isinstance(size, int) else size.terms.items():
            term: Row = {(): 1}
            for atom in atoms:
                term = poly.multiply(term, self._symbol(atom, side))
            total = poly.combine(total, term, factor)
        return total

    def _atom(self, atom: Atom, side: str) -> Row:
        if isinstance(atom, Data):  # It may be another element, or have been written, each time that it is read.
            return self._unknown(object())[0]
        if isinstance(atom, LoopVar):
            row, is_new = self._unknown((atom, side))
            self.at_least += [row, poly.combine(self.size(atom.size - 1, side), row, -1)] * is_new
            return row
        inner = self.index(atom.inner, side)
        if isinstance(atom, Ramp):
            row, is_new = self._unknown(frozenset(inner.items()))
            pair = row, poly.combine(row, inner, -1)
            self.at_least += pair * is_new
            self._either += [pair] * is_new
            return row
        by = self.size(atom.by, side)
        whole = self._quotient(inner, by)
        return whole if isinstance(atom, Div) else poly.combine(inner, poly.multiply(whole, by), -1)

    def index(self, index: Index, side: str) -> Row:
        total = self.size(index.constant, side)
        for atom, factor in index.terms.items():
            total = poly.combine(total, poly.multiply(self._atom(atom, side), self.size(factor, side)))
        return total

    def know(self, facts: Iterable[Fact], side: str) -> None:
        for fact in facts:
            if isinstance(fact, Index):
                self.at_least.append(self.index(fact, side))
                continue
            own = self._symbol(fact.symbol if isinstance(fact, Let) else fact.counter, side)
            most = fact.most if isinstance(fact, Let) else None if fact.count is None else fact.count - 1
            if most is not None:
                self.at_least.append(poly.combine(self.size(most, side), own, -1))
            if isinstance(fact, Let) and not fact.value.data:
                self.equal.append(poly.combine(self.index(fact.value, side), own, -1))

    def is_impossible(self) -> bool:
        if impossible(self.equal, self.at_least):
            return True
        cases = itertools.product(*self._either[-_MAX_RAMPS:])
        return bool(self._either) and all(impossible([*self.equal, *case], self.at_least) for case in cases)


def named_in(block: steps.Block) -> set[Symbol]:
    """The local symbols that steps at any depth name."""
    found: set[Symbol] = set()
    for step in steps.walk(block):
        found |= {step.symbol} if isinstance(step, Let) else {step.counter} if isinstance(step, Repeat) else set()
        found |= {*step.names} if isinstance(step, External) else set()
    return found


def holds(facts: Sequence[Fact], claim: Index) -> bool:
    """True only if the claim is at least 0 wherever the facts hold."""
    system = _System()
    system.know([*facts, -1 - claim], "a")
    return system.is_impossible()


def _meet(system: _System, a: Access, b: Access) -> bool:
    system.know(a.facts, "a")
    system.know(b.facts, "b")
    for first, second in zip(a.at or (), b.at or (), strict=False):
        system.equal.append(poly.combine(system.index(first, "a"), system.index(second, "b"), -1))
    return not system.is_impossible()


def overlap(facts: Sequence[Fact], a: Access, b: Access) -> bool:
    """Whether they may touch one element, if each local symbol has one value for both."""
    system = _System()
    system.know(facts, "a")
    return a.variable is b.variable and _meet(system, a, b)


class Iterations:
    """Those of one loop, where these facts hold."""

    def __init__(self, loop: Repeat, facts: Sequence[Fact]) -> None:
        self._loop, self._facts, self._varying = loop, facts, named_in((loop,))

    def conflict(self, first: Sequence[Access], second: Sequence[Access], gap: int = 1, unless_later: Size = 0) -> bool:
        """Whether one of the first and, at least `gap` iterations later, one of the second may touch one element.

        Two reads do not count. Nor does a pair for whose second access the size `unless_later` is larger.
        """
        pairs = ((a, b) for a in first for b in second if a.variable is b.variable and (a.writes or b.writes))
        return any(_meet(self._ordered(gap, unless_later), a, b) for a, b in pairs)

    def _ordered(self, gap: int, time: Size) -> _System:
        system, counter = _System(self._varying), self._loop.counter
        system.know([*self._facts, self._loop], "a")
        system.know([self._loop], "b")
        earlier, later = (system._symbol(counter, side) for side in "ab")
        system.at_least.append(poly.shift(poly.combine(later, earlier, -1), -gap))
        system.at_least.append(poly.combine(system.size(time, "a"), system.size(time, "b"), -1))
        return system
