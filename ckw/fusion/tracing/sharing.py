"""Arrays of one call that share memory. As in NumPy, a read of one sees what has been written through another.

A kernel reads its inputs as they were before the call, so those writes are laid over them in the graph. That is right
only for arrays that lie as they did while tracing, which each later call checks.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ckw.errors import ArgumentError
from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, shapes
from ckw.fusion.graph.indices import Index, address, axes
from ckw.fusion.mistakes import unsupported
from ckw.ir.sizes import Symbolic, rely_on
from ckw.runtime.values import overlap
from ckw.runtime.values.arguments import View


class Contents(Protocol):
    """What `Sharing` needs of an array's storage."""

    written: dict[Any, None]
    doubts: tuple[Symbolic, ...]

    @property
    def node(self) -> GraphNode: ...


@dataclass(frozen=True, eq=False)
class Member:
    """A captured array, or the call's array number `argument`. `value` is the one that the trace saw."""

    name: str
    value: Any
    argument: int | None = None


@dataclass(frozen=True)
class _Hazard:
    """A read that follows a write. The array read starts `distance` bytes after the other, if they overlap."""

    written: Member
    read: Member
    distance: int | None


class Sharing:
    """Follows the reads and writes of one trace."""

    def __init__(self) -> None:
        self._members: dict[Contents, Member] = {}
        self._written: dict[Contents, Member] = {}
        self._hazards: dict[Member, list[_Hazard]] = {}  # By the array read, with one for each of the first written.
        self._in_place: set[Contents] = set()  # Those that steps write.

    def add(self, storage: Contents, member: Member) -> None:
        self._members[storage] = member

    def wrote(self, storage: Contents, in_place: bool = False) -> None:
        if storage in self._members:
            self._in_place |= {storage} if in_place else set()
            self._written[storage] = self._members[storage]
            rely_on(doubt for each in self._members for doubt in each.doubts)

    def contents(self, storage: Contents) -> GraphNode:
        """What a read finds there now. Two written arrays that overlap are refused at the launch."""
        if storage in self._written or storage not in self._members:
            return storage.node
        return self.read(self._members[storage], storage.node)

    def read(self, member: Member, node: GraphNode) -> GraphNode:
        """An array's first values, with the writes that have reached its memory since."""
        for storage, hazard in zip(self._written, self._follow(member), strict=True):
            if hazard.distance is not None:
                node = _overlaid(node, storage.node, hazard, hazard.distance)
        return node

    def finish(self) -> Placement | None:
        """What later calls must check, if anything."""
        written = {*self._written.values()}
        hazards = [each for member, found in self._hazards.items() if member not in written for each in found]
        for one in (member for storage, member in self._written.items() if storage in self._in_place):
            for other in (each for each in self._members.values() if each is not one):
                hazards.append(_Hazard(one, other, None))
                if overlap.distance(one.value, other.value) is not None:
                    unsupported(
                        f"a loop that writes '{one.name}', which shares memory with '{other.name}',", "pass a copy"
                    )
        self._members, self._written, self._in_place = (
            {},
            {},
            set(),
        )  # Their storages refer back to the trace, and would keep arrays alive.
        return Placement(hazards) if hazards else None

    def _follow(self, member: Member) -> list[_Hazard]:
        known = self._hazards.setdefault(member, [])
        for each in [*self._written.values()][len(known) :]:
            known.append(_Hazard(each, member, overlap.distance(each.value, member.value)))
        return known


class Placement:
    """How the arrays of some hazards lay. It keeps none of a call's arrays alive."""

    def __init__(self, hazards: Sequence[_Hazard]) -> None:
        written = {each: at for at, each in enumerate(dict.fromkeys(x.written for x in hazards))}
        read = {each: at for at, each in enumerate(dict.fromkeys(x.read for x in hazards))}
        self._written, self._read = _finder(written), _finder(read)
        self._lies = [(written[x.written], read[x.read], _lie(x.written.value, x.read.value)) for x in hazards]
        self.shared = [(x.written.name, x.read.name) for x in hazards if x.distance is not None]

    def holds(self, values: Sequence[Any]) -> bool:
        """Whether a call's arrays lie in the same way."""
        written, read = self._written(values), self._read(values)
        if overlap.surely_apart(written, read):
            return not self.shared
        return all(_lie(written[a], read[b]) == lie for a, b, lie in self._lies)

    def check_apart(self) -> None:
        """For a kernel that will be given other arrays than these."""
        for written, read in self.shared:
            raise ArgumentError(f"'{written}' and '{read}' share memory, which an export forbids; pass separate arrays")


def _lie(first: Any, second: Any) -> object:
    """All that a trace takes from how two arrays overlap. If they are one array, that is the same for any size."""
    if (distance := overlap.distance(first, second)) is None:
        return None
    views = View.of(first), View.of(second)
    return (distance, *views) if distance or views[0] != views[1] or None in views else "one array"


def _finder(members: Iterable[Member]) -> Callable[[Sequence[Any]], list[Any]]:
    """A function from a call's values to these arrays."""
    places = [(each.argument, each.value if each.argument is None else None) for each in members]
    return lambda values: [captured if at is None else values[at] for at, captured in places]


def _overlaid(old: GraphNode, new: GraphNode, hazard: _Hazard, distance: int) -> GraphNode:
    """The array read, whose values were `old`, now that the written one holds `new`. A partial overlap fixes sizes."""
    written, read = hazard.written, hazard.read
    steps, rest = divmod(distance, read.value.dtype.itemsize)
    target, source = View.of(written.value), View.of(read.value)
    if target and source and not rest and written.value.dtype == read.value.dtype:
        if target == source and not steps and shapes.same(new.shape, old.shape):
            return graph.conform(new, old.shape)
        shape = old.shape
        old, new = (graph.conform(each, tuple(map(operator.index, each.shape))) for each in (old, new))
        if found := locate(address(axes(source.shape), source.strides, steps), target):
            coordinates, tests = found
            written_there = graph.reindex(new, old.shape, coordinates)
            return graph.conform(graph.select(graph.test(old.shape, tests), written_there, old), shape)
    raise ArgumentError(
        f"'{read.name}' is read after '{written.name}' is written, and they share memory in a way that cannot be "
        "followed; pass a copy of one"
    )


def locate(at: Index, view: View) -> tuple[list[Index], list[Index]] | None:
    """The coordinates of the element `at` after a view's first, and indices that are negative if it has none there.

    None if the view's axes interleave.
    """
    coordinates, rest, tests = [Index()] * len(view.shape), at + view.lead, []
    span = view.span
    for axis in sorted(range(len(view.shape)), key=lambda axis: -abs(view.strides[axis])):
        if last := view.shape[axis] - 1:
            step = abs(view.strides[axis])
            span -= last * step
            if span > step:
                return None
            digit, rest = rest // step, rest % step
            coordinates[axis] = digit if view.strides[axis] > 0 else last - digit
            tests += [digit, last - digit]
    return coordinates, [*tests, rest, -rest]
