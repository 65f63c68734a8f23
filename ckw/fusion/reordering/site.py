"""Goes through steps from the inside out, knowing at each what holds there and what is read afterwards."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ckw.fusion import graph
from ckw.fusion.graph import DType, GraphNode, Input, MicroOp, Shape, liveness, shapes, steps
from ckw.fusion.graph.computation import Computation
from ckw.fusion.graph.indices import Index
from ckw.fusion.graph.liveness import Exits, Live, variables_in
from ckw.fusion.graph.steps import Block, Let, Repeat, Step
from ckw.fusion.lowering import ranges
from ckw.fusion.reordering.accesses import Fact, facts_inside, read, written
from ckw.fusion.reordering.dependence import holds, named_in
from ckw.fusion.reordering.spelling import CannotError
from ckw.ir import sizes
from ckw.ir.sizes import Symbol, UndecidedError

T = TypeVar("T")

# A new temporary may have this many elements, and so many more for each that the computation has already.
_FREE_ELEMENTS, _GROWTH = 2**21, 2


class Supply:
    """New variables, symbols and labels for one computation."""

    def __init__(self, work: Computation) -> None:
        existing = (*work.inputs, *work.variables)
        self._slots = itertools.count(min([0, *(each.arg.slot for each in existing)]) - 1, -1)
        self.symbols = work.symbols  # The call's own.
        self._names = {each.name for each in (*work.symbols, *named_in(work.steps))}
        labels = [each.label for each in steps.walk(work.steps) if isinstance(each, steps.Scope)]
        self.label = itertools.count(max(labels, default=0) + 1).__next__
        fixed = [x.size for x in (*existing, *work.results) if {*sizes.symbols(x.shape)} <= {*work.symbols}]
        self._room = _FREE_ELEMENTS + _GROWTH * sum(fixed)

    def variable(self, dtype: DType, shape: Shape) -> GraphNode:
        return graph.make(MicroOp.INPUT, dtype, shape, arg=Input(next(self._slots), shapes.c_strides(shape)))

    def symbol(self, stem: str, least: int = 0) -> Symbol:
        name = next(each for number in itertools.count() if (each := f"{stem}{number}") not in self._names)
        self._names.add(name)
        return Symbol(name, least)

    def has_room(self, shape: Shape) -> bool:
        """Whether a new temporary of this shape is in proportion."""
        return sizes.prefer(self._room - shapes.count([*map(ranges.capacity, shape)]))


@dataclass(frozen=True)
class Site:
    """Where a step is. What is `live` may be read after it."""

    supply: Supply
    facts: tuple[Fact, ...]
    live: Live
    exits: Exits

    def proves(self, claim: Index, *more: Fact) -> bool:
        """That it is at least 0."""
        return sizes.proven(claim.lo) or holds((*self.facts, *more), claim)

    def private(self, loop: Repeat) -> Live:
        """The variables that each iteration writes before it reads them, and that are dead after the loop."""
        return written(loop.body) - liveness.before(loop, self.live, self.exits)

    @contextlib.contextmanager
    def inside(self, step: Step, number: int = 0) -> Iterator[Site]:
        """Gives the site of its block with this number, as a whole."""
        with ranges.inside(step, number):
            facts = (*self.facts, *facts_inside(step)[number])
            yield Site(self.supply, facts, *liveness.at_end_of_blocks(step, self.live, self.exits))

    def along(self, block: Block) -> Iterator[tuple[Step, Site]]:
        """Each step of the block whose site this is, with its own."""
        facts = self.facts
        for step, live in zip(block, liveness.along(block, self.live, self.exits)[1:], strict=True):
            yield step, replace(self, facts=facts, live=live)
            ranges.passed(step)
            facts += (step,) if isinstance(step, Let) else ()


# What takes the place of a step, or of a block.
Rule = Callable[[Step, Site], Block]
Pass = Callable[[Block, Site], Block]


def with_inner(step: Step, site: Site, change: Pass) -> Step:
    """With each of its blocks changed."""
    made = []
    for number, block in enumerate(steps.blocks(step)):
        with site.inside(step, number) as inner:
            made.append(change(block, inner))
    return steps.with_blocks(step, made)


def inside_out(rule: Rule) -> Pass:
    """Applies a rule to every step, after its own blocks. A step stays if the rule does not apply."""

    def change(block: Block, site: Site) -> Block:
        made: list[Step] = []
        for step, here in site.along(block):
            step = with_inner(step, here, change)
            made += (step,) if (found := attempt(rule, step, here)) is None else found
        return tuple(made)

    return change


def attempt(rewrite: Callable[..., T], *args: Any) -> T | None:
    """None if it does not apply."""
    try:
        return rewrite(*args)
    except (CannotError, UndecidedError, ranges.UnboundedError):
        return None


def rewritten(work: Computation, *passes: Pass) -> Computation:
    """The call's sizes must be the current ones."""
    final = variables_in([*work.results, *(each.values for each in work.updates)])
    block, site = work.steps, Site(Supply(work), (), final.union(work.inputs), {})
    for change in passes:
        with ranges.scope():
            block = change(block, site)
    used = (final | written(block) | read(block)).difference(work.inputs)
    return replace(work, steps=block, variables=tuple(sorted(used, key=lambda each: -each.arg.slot)))
