"""Separates the interior from the edges, so that most accesses need no bounds check.

A block is duplicated under the condition that all its accesses are inside, and a loop is cut where they start and stop
being inside. Unless it asks to be, no loop is written more than twice: edge copies are not divided again, nor is a
block around a loop that is cut. The simplifier must follow: it removes the checks from the interior copies and gives
each copy its own symbols.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ckw.ir import build, poly
from ckw.ir.facts import slack
from ckw.ir.node import ONE, ZERO, Node, index, postorder, symbol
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
    blocks,
    breaks,
    defined,
    is_over_tile,
    walk,
)  # fmt: skip
from ckw.ir.types import INDEX

# A loop this short, such as one over a filter's taps, is tested once from outside and not cut.
_SHORT_LOOP = 16
_MAX_CONDITIONS = 16

# The tightest constant for each distinct non-constant part of a condition.
_Conditions = dict[frozenset[tuple[poly.Monomial, int]], Poly]


def split_edges(block: Block) -> Block:
    """Returns `block` itself if there is nothing to gain."""
    if not any(isinstance(each, Load | Store) and each.access.interior.flags for each in walk(block)):
        return block
    return _Splitter().version(block, {})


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
    """A loop over a large tile is written once: it tests each vector, and next to it a few checks cost nothing."""
    return not any(isinstance(each, Barrier | Raw) or is_over_tile(each) for each in walk(block))


def _worth_copying(block: Block) -> bool:
    return any(
        isinstance(each, Loop | Forever)
        or (isinstance(each, Load | Store) and each.access.lanes > 1 and each.access.interior.flags)
        for each in block
    )


def _has_loop(block: Block) -> bool:
    return any(isinstance(statement, Loop | Forever) for statement in walk(block))


def _copies_loops(old: Block, new: Block) -> bool:
    """Those that ask to be peeled do not count, nor does what is in them."""

    def count(block: Block) -> int:
        return sum(
            isinstance(each, Loop | Forever) + sum(map(count, blocks(each)))
            for each in block
            if not (isinstance(each, Loop) and each.peel)
        )

    return count(new) > count(old)


def _usable(block: Block, granted: _Conditions) -> _Conditions:
    """The block's wishes that can be tested before it."""
    inner = set(map(defined, walk(block)))
    wishes = _tightest(_wishes(block), granted)
    usable = [key for key, wish in wishes.items() if inner.isdisjoint(_symbols(wish))]
    return {key: wishes[key] for key in usable[:_MAX_CONDITIONS]}


class _Splitter:
    def __init__(self) -> None:
        self._divided: set[Block] = set()  # Those that have a loop twice, whatever is granted to them.

    def version(self, block: Block, granted: _Conditions, enter: bool = True) -> Block:
        def descend(conditions: _Conditions, part: Block = block) -> Block:
            return tuple(new for statement in part for new in self._descend(statement, conditions, enter))

        conditions = _usable(block, granted) if _worth_copying(block) and _may_copy(block) else {}
        if conditions and block not in self._divided:
            interior = descend(granted | conditions)
            if not _copies_loops(block, interior):
                return (If(_test(conditions.values()), interior, block),)
            self._divided.add(block)
        end = max((at + 1 for at, statement in enumerate(block) if _has_loop((statement,))), default=0)
        if conditions and 0 < end < len(block):  # Only the rest may go under a test, as it uses what comes before.
            return (*descend(granted, block[:end]), *self.version(block[end:], granted))
        return descend(granted)

    def _descend(self, statement: Statement, granted: _Conditions, enter: bool) -> Block:
        match statement:
            case If(condition, then, otherwise):
                return (If(condition, self.version(then, granted), self.version(otherwise, granted)),)
            case Forever(body):
                return (Forever(self.version(body, granted)),)
            case Loop() if enter:  # Its tests may need values that the enclosing block loads.
                return self.version((statement,), granted, enter=False)
            case Loop():
                return self._cut(statement, granted)
        return (statement,)

    def _cut(self, loop: Loop, granted: _Conditions) -> Block:
        first, end, conditions = _interior(loop, granted)
        is_cut = first is not loop.start or end is not loop.stop
        fixed = _usable((loop,), granted | conditions) if is_cut and not loop.peel else {}
        body = None if is_cut and loop.body in self._divided else self.version(loop.body, granted | conditions | fixed)
        if body is None or (is_cut and _copies_loops(loop.body, body)):
            self._divided.add(loop.body)
            return (replace(loop, body=self.version(loop.body, granted)),)
        if conditions:
            body = (Assume(_test((conditions | fixed).values())), *body)
        if not is_cut:
            return (replace(loop, body=body),)
        middle = _next_iteration(loop, loop.start, first)
        end = build.select(_test(fixed.values()), end, loop.start)
        interior = replace(loop, start=middle, stop=end, body=body)
        return _around(interior, loop, first, _next_iteration(loop, middle, end))


def _interior(loop: Loop, granted: _Conditions) -> tuple[Node, Node, _Conditions]:
    """The range of a loop's counter in which the wishes that depend on it are met, and those wishes."""
    inner = set(map(defined, walk((loop,))))
    first, end = loop.start, loop.stop
    conditions: _Conditions = {}
    if _may_copy((loop,)) and not breaks(loop.body):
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
    return first, end, conditions


def _next_iteration(loop: Loop, start: Node, at_least: Node) -> Node:
    steps = build.ceildiv(build.maximum(build.sub(at_least, start), ZERO), loop.step)
    return build.add(start, build.mul(steps, loop.step))


def _around(interior: Loop, loop: Loop, first: Node, rest: Node) -> Block:
    """The interior, with one copy of the loop for what comes before `first` and what comes from `rest` on."""
    head = replace(loop, stop=build.minimum(first, loop.stop), unroll=None)
    tail = replace(loop, start=rest, unroll=None)
    if first is loop.start:
        return interior, tail
    if interior.stop is loop.stop:
        return head, interior
    if loop.peel:
        return head, interior, tail
    side = symbol(INDEX, "side", within=(0, 1))
    is_head = build.less(side, ONE)
    inside = Assume(build.all_of([build.less_equal(loop.start, loop.symbol), build.less(loop.symbol, loop.stop)]))
    start, stop = (build.select(is_head, *each) for each in ((head.start, tail.start), (head.stop, tail.stop)))
    edge = replace(tail, start=start, stop=stop, body=(inside, *loop.body))
    return (Loop(side, ZERO, index(2), ONE, (edge, If(is_head, (interior,)))),)
