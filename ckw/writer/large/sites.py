"""Places in a stage's body: where a value can be computed, and whether memory changes between two of them."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ckw.ir.node import Node, postorder
from ckw.ir.statements import Block, Buffer, Forever, Loop, Statement, blocks, defined, synchronises, writes

Pairs = frozenset[tuple[Buffer, Buffer]]


@dataclass(eq=False)
class Nest:
    """A block. `times` has the number of each of its statements in program order, and then that of its end."""

    parent: Site | None
    repeats: bool
    depth: int
    times: list[int] = field(default_factory=list)


class Site(NamedTuple):
    """Just before a statement."""

    nest: Nest
    at: int

    @property
    def time(self) -> int:
        return self.nest.times[self.at]

    @property
    def next(self) -> Site:
        return Site(self.nest, self.at + 1)

    @property
    def outer(self) -> Site:
        assert self.nest.parent is not None
        return self.nest.parent

    def before_loops(self, depth: int) -> Site:
        """Ahead of the loops around it, as far out as a block at that depth."""
        site = best = self
        while site.nest.depth > depth:
            best, site = site.outer if site.nest.repeats else best, site.outer
        return best


def earliest(a: Site, b: Site) -> Site:
    """The last place from which both are reached."""
    while a.nest is not b.nest:
        a, b = (a.outer, b) if a.nest.depth >= b.nest.depth else (a, b.outer)
    return a if a.at <= b.at else b


def _memory(buffer: Buffer) -> object:
    """Views of an argument may have buffers of their own."""
    return buffer if buffer.argument is None else buffer.argument


class Sites:
    """`in_place` has the inputs and outputs that may be one array."""

    def __init__(self, body: Block, in_place: Pairs) -> None:
        self.of: dict[Statement, Site] = {}
        self._depths: dict[Node, int] = {}
        self._writes: dict[object, list[int]] = defaultdict(list)
        self._meetings: list[int] = []
        self._in_place, self._clock = in_place, itertools.count()
        self._survey(body, Nest(None, False, 0))

    def _survey(self, block: Block, nest: Nest) -> None:
        for at, statement in enumerate(block):
            nest.times.append(time := next(self._clock))
            site = self.of[statement] = Site(nest, at)
            for place in (each for each in writes(statement) if isinstance(each, Buffer)):
                for buffer in (place, *(source for source, target in self._in_place if target is place)):
                    self._writes[_memory(buffer)].append(time)
            if synchronises(statement):
                self._meetings.append(time)
            if (symbol := defined(statement)) is not None:
                self._depths[symbol] = nest.depth + isinstance(statement, Loop)
            for inner in blocks(statement):
                self._survey(inner, Nest(site, isinstance(statement, Loop | Forever), nest.depth + 1))
        nest.times.append(next(self._clock))

    def hoisted(self, root: Node, site: Site) -> Site:
        """Out of the loops in which the value does not change."""
        depths = self._depths
        for node in postorder([root], depths):
            depths[node] = max((depths[each] for each in node.args), default=0)
        return site.before_loops(depths[root])

    def changes(self, buffer: Buffer, start: Site, end: Site) -> bool:
        """Whether memory may be written after one place and before another, which is only reached through it."""
        outside = end.before_loops(start.nest.depth)
        until = end.time if outside == end else outside.next.time
        written = self._writes[_memory(buffer)]
        meetings = self._meetings if written and buffer.space != "private" else []
        return any(bisect.bisect(times, start.time) < bisect.bisect_left(times, until) for times in (written, meetings))

    def overlap(self, source: Buffer, target: Buffer) -> bool:
        return _memory(source) == _memory(target) or (source, target) in self._in_place
