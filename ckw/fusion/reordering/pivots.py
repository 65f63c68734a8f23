"""Widens a loop in three pieces, if only one iteration writes what the others read, as with a pivot's row or column."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ckw.fusion.graph.indices import as_index
from ckw.fusion.graph.steps import Block, Let, Repeat, Step
from ckw.fusion.reordering.accesses import accesses
from ckw.fusion.reordering.dependence import named_in
from ckw.fusion.reordering.site import Site, attempt
from ckw.fusion.reordering.spelling import mentions
from ckw.fusion.reordering.widening import widened
from ckw.ir.sizes import Size, symbolic

_MOST_STEPS, _MOST_TRIED = 4, 2


def _pivots(loop: Repeat) -> Iterator[Size]:
    """The iterations at which a write that moves with the counter passes a read that does not."""
    touched, varying = [*accesses(loop.body)], named_in((loop,))
    pairs = ((a, b) for a in touched if a.writes for b in touched if b.variable is a.variable and not b.writes)
    for moving, fixed in (pair for a, b in pairs for pair in zip(a.at or (), b.at or (), strict=False)):
        pivot = fixed - moving + symbolic(loop.counter)
        if not pivot.terms and not mentions([pivot, fixed], varying):
            yield pivot.constant


def _in_pieces(loop: Repeat, bounds: list[Size], site: Site) -> Block:
    made: list[Step] = []
    for start, stop in itertools.pairwise(bounds):
        counter = site.supply.symbol("piece")
        body = (Let(loop.counter, as_index(start + symbolic(counter))), *loop.body)
        made += widened(Repeat(counter, stop - start, body), site)
    return tuple(made)


def widened_in_pieces(loop: Step, site: Site) -> Block:
    """Whole, if that can be done."""
    if (whole := attempt(widened, loop, site)) is not None:
        return whole
    if isinstance(loop, Repeat) and loop.count is not None and len(loop.body) <= _MOST_STEPS:
        with site.inside(loop):
            pivots = [*dict.fromkeys(_pivots(loop))]
        inside = [x for x in pivots if site.proves(as_index(x)) and site.proves(as_index(loop.count - 1 - x))]
        for pivot in inside[:_MOST_TRIED]:
            if made := attempt(_in_pieces, loop, [0, pivot, pivot + 1, loop.count], site):
                return made
    return (loop,)
