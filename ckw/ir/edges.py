"""Separates the interior from the edges, so that most accesses need no bounds check.

A block is duplicated under the condition that all its accesses are inside, and a loop is cut where they start and stop
being inside. Edge copies are not divided again, so the code grows by a small factor. The simplifier must follow:
it removes the checks from the interior copies and gives each copy its own symbols.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ckw.ir import build, poly
from ckw.ir.facts import slack
from ckw.ir.node import IN_TILE, ZERO, Node, index, postorder
from ckw.ir.ops import Op
from ckw.ir.poly import Poly
from ckw.ir.statements import (
    Assume,
    Barrier,
    Block,
    Forever,
    If,
    Load,
    Loop,
    Raw,
    Statement,
    Store,
    breaks,
    defined,
    walk,
)  # fmt: skip

# A loop this short, such as one over a filter's taps, is tested once from outside and not cut.
_SHORT_LOOP = 16
_MAX_CONDITIONS = 16

# The tightest constant for each distinct non-constant part of a condition.
_Conditions = dict[frozenset[tuple[poly.Monomial, int]], Poly]


def split_edges(block: Block) -> Block:
    """Returns `block` itself if there is nothing to gain."""
    if not any(isinstance(each, Load | Store) and each.access.interior.flags for each in walk(block)):
        return block
    return _version(block, {})


def _wishes(block: Block) -> Iterator[Poly]:
    """The polynomials that the block's unconditional accesses would like to be >= 0."""
    for statement in block:
        if isinstance(statement, Load | Store):
            tests = build.conjuncts(statement.access.interior)
            yield from (slack(test) for test in tests if test.op in (Op.LT, Op.LE))
        elif isinstance(statement, Forever):
            yield from _wishes(statement.body)
        elif isinstance(statement, Loop):
            for wish in _wishes(statement.body):
                yield _at_worst(wish, statement)


def _slope(wish: Poly, counter: Node) -> tuple[int | None, Poly]:
    factor, rest = poly.divide(wish, (counter,))
    return poly.as_constant(factor), rest


def _at_worst(wish: Poly, loop: Loop) -> Poly:
    """For a short loop, the wish at the iteration where it is hardest to meet."""
    span = poly.as_constant(poly.combine(loop.stop.poly, loop.start.poly, -1))
    slope, rest = _slope(wish, loop.symbol)
    if not slope or span is None or loop.step.op is not Op.CONST or span > _SHORT_LOOP * loop.step.arg:
        return wish
    last = (span - 1) // loop.step.arg * loop.step.arg
    worst = poly.combine(rest, poly.shift(loop.start.poly, 0 if slope > 0 else last), slope)
    # If only the shapes decide, it may fail for every work-item, and cutting the loop is the safer bet.
    return worst if _symbols(worst) else wish


def _symbols(terms: Poly) -> set[Node]:
    return {node for node in postorder(poly.atoms(terms)) if node.op is Op.SYMBOL}


def _tightest(wishes: Iterable[Poly], granted: _Conditions) -> _Conditions:
    found: _Conditions = {}
    for wish in wishes:
        key = frozenset((term, value) for term, value in wish.items() if term)
        best = found.get(key, granted.get(key))
        if key and (best is None or wish.get((), 0) < best.get((), 0)):
            found[key] = wish
    return found


def _test(conditions: Iterable[Poly]) -> Node:
    tests = []
    for wish in conditions:
        low = build.from_poly({term: -value for term, value in wish.items() if term and value < 0})
        high = build.from_poly({term: value for term, value in wish.items() if not term or value > 0})
        tests.append(build.less_equal(low, high))
    return build.all_of(tests)


def _may_copy(block: Block) -> bool:
    """Next to a loop over a large tile, a few checks cost nothing."""
    return not any(
        isinstance(each, Barrier | Raw) or (isinstance(each, Loop) and each.symbol.flags & IN_TILE)
        for each in walk(block)
    )


def _worth_copying(block: Block) -> bool:
    return any(
        isinstance(each, Loop | Forever)
        or (isinstance(each, Load | Store) and each.access.lanes > 1 and each.access.interior.flags)
        for each in block
    )


def _version(block: Block, granted: _Conditions, enter: bool = True) -> Block:
    conditions: _Conditions = {}
    if _worth_copying(block) and _may_copy(block):
        inner = set(map(defined, walk(block)))
        wishes = _tightest(_wishes(block), granted)
        usable = [key for key, wish in wishes.items() if inner.isdisjoint(_symbols(wish))]
        conditions = {key: wishes[key] for key in usable[:_MAX_CONDITIONS]}
    granted = granted | conditions
    interior = tuple(new for statement in block for new in _descend(statement, granted, enter))
    return (If(_test(conditions.values()), interior, block),) if conditions else interior


def _descend(statement: Statement, granted: _Conditions, enter: bool) -> Block:
    match statement:
        case If(condition, then, otherwise):
            return (If(condition, _version(then, granted), _version(otherwise, granted)),)
        case Forever(body):
            return (Forever(_version(body, granted)),)
        case Loop() if enter:  # Its tests may need values that the enclosing block loads.
            return _version((statement,), granted, enter=False)
        case Loop():
            return _cut(statement, granted)
    return (statement,)


def _cut(loop: Loop, granted: _Conditions) -> Block:
    inner = set(map(defined, walk((loop,))))
    first, end = loop.start, loop.stop
    conditions: _Conditions = {}
    if _may_copy(loop.body) and not breaks(loop.body):
        for key, wish in _tightest(_wishes(loop.body), granted).items():
            slope, rest = _slope(wish, loop.symbol)
            if not slope or not inner.isdisjoint(_symbols(rest)) or len(conditions) == _MAX_CONDITIONS:
                continue
            conditions[key] = wish
            if _tightest([_at_worst(wish, loop)], granted) or _at_worst(wish, loop) is wish:
                if slope > 0:
                    first = build.maximum(first, build.ceildiv(build.from_poly(poly.scale(rest, -1)), index(slope)))
                else:
                    end = build.minimum(end, build.floordiv(build.from_poly(poly.shift(rest, -slope)), index(-slope)))
    body = _version(loop.body, granted | conditions)
    if not conditions:
        return (replace(loop, body=body),)

    def next_iteration(start: Node, at_least: Node) -> Node:
        steps = build.ceildiv(build.maximum(build.sub(at_least, start), ZERO), loop.step)
        return build.add(start, build.mul(steps, loop.step))

    middle = next_iteration(loop.start, first)
    head = replace(loop, stop=build.minimum(first, loop.stop), unroll=None)
    interior = replace(loop, start=middle, stop=end, body=(Assume(_test(conditions.values())), *body))
    tail = replace(loop, start=next_iteration(middle, end), unroll=None)
    return (*((head,) if first is not loop.start else ()), interior, *((tail,) if end is not loop.stop else ()))
