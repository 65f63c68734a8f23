"""The memory behind traced arrays: what it holds, how views see it, and which parts have been written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckw.errors import TraceError
from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, Shape, layouts, shapes
from ckw.fusion.graph.indices import Index, axes, axis_vars
from ckw.fusion.graph.inverse import preimage
from ckw.fusion.mistakes import UnsupportedError, unsupported, users_line
from ckw.fusion.tracing.patches import Patch
from ckw.fusion.tracing.trace import current
from ckw.ir import sizes
from ckw.ir.sizes import Size, Symbolic, UndecidedError, magnitude, proven

# The strides that NumPy would give a new array, a function that works them out, or None for C order.
Steps = Shape | Callable[[], Shape] | None

_MAX_BOXES = 16
# Writing elements that lie closer than this is no quicker than writing the gaps too.
_LEAST_STEP = 8
_LAUNCH_ELEMENTS = 2**15
_ENTANGLED = (
    "this writes to an array that, after a loop or a traced branch, may or may not be another one that is still in "
    "use, as after a swap under an `if`; give it memory of its own with .copy(), or assign to its [...] in place of "
    "its name"
)


@dataclass(frozen=True)
class Lens:
    """One step from an array to a view of it. Without `coordinates` it is a reshape."""

    shape: Shape
    coordinates: tuple[Index, ...] | None = None

    def of(self, node: GraphNode) -> GraphNode:
        if self.coordinates is None:
            return graph.reshape(node, self.shape)
        return graph.reindex(node, self.shape, self.coordinates)

    @property
    def may_overlap(self) -> bool:
        return any(len(each.vars) > 1 for each in self.coordinates or ())

    def within(self, parent: Shape) -> tuple[Index, ...]:
        """Where each element is in the parent."""
        return graph.reshape_coordinates(parent, self.shape) if self.coordinates is None else self.coordinates

    def steps(self, parent: Shape, steps: Shape) -> Shape:
        """The view's strides, given the parent's."""
        if self.coordinates is None:
            return layouts.reshaped(parent, steps, self.shape) or ()
        found: dict[Any, Size] = dict.fromkeys(axis_vars(self.shape), 0)
        for at, step in zip(self.coordinates, steps, strict=True):
            for var in at.vars:
                found[var] += at.terms[var] * step
        return tuple(found.values())

    def put(self, parent: GraphNode, value: GraphNode) -> GraphNode:
        """The parent, with this view of it replaced."""
        if self.coordinates is None:
            return graph.reshape(value, parent.shape)
        found = preimage(parent.shape, self.shape, self.coordinates)
        if not all(sizes.equal(size, 1) for size in found.shape[parent.ndim :]):
            unsupported("writing through a view whose elements overlap", "write to a copy")
        single = dict.fromkeys(axis_vars(found.shape)[parent.ndim :], Index())
        at, tests = ([x.substitute(single) if single else x for x in each] for each in (found.coordinates, found.tests))
        written = graph.reindex(value, parent.shape, at)
        return graph.select(graph.test(parent.shape, tests), written, parent, shapes.share(value.size, parent.size))


@dataclass(frozen=True)
class PartLens(Lens):
    """From a complex array to its real parts, or if `number` is 1, its imaginary ones."""

    number: int = 0

    def of(self, node: GraphNode) -> GraphNode:
        return graph.part(node, self.number)

    def within(self, parent: Shape) -> tuple[Index, ...]:
        return axes(parent)

    def steps(self, parent: Shape, steps: Shape) -> Shape:
        return tuple(2 * step for step in steps)

    def put(self, parent: GraphNode, value: GraphNode) -> GraphNode:
        return graph.pair(*(value if each == self.number else graph.part(parent, each) for each in (0, 1)))


@dataclass(frozen=True)
class Side:
    """`count` positions along one axis."""

    start: Size
    count: Size
    step: Size = 1

    @property
    def last(self) -> Size:
        return self.start + (self.count - 1) * self.step


Box = tuple[Side, ...]


def _between(first: Size, last: Size, step: Size, size: Size) -> Side:
    """Some gaps are filled, and a side that may be empty is taken to be the whole axis."""
    if magnitude(step) < _LEAST_STEP or first == last or (last - first) % step != 0:
        step = 1
    count = (last - first) // step + 1
    if isinstance(count, Symbolic) and sizes.current().described and not proven(count):
        return Side(0, size)
    return Side(first, count, step)


def _reach(at: Index, size: Size) -> Side:
    """Has every value of a coordinate."""
    if any(map(sizes.is_local, at.sizes())) or any(sizes.is_local(var.size) for var in at.vars):
        return Side(0, size)
    if at.linear:
        return _between(at.lo, at.hi, functools.reduce(sizes.gcd, at.terms.values(), 0), size)
    return _between(at.lo if proven(at.lo) else 0, at.hi if proven(size - 1 - at.hi) else size - 1, 1, size)


def _round_all(sides: Sequence[Side], size: Size) -> Side:
    first = next((a.start for a in sides if all(proven(b.start - a.start) for b in sides)), 0)
    last = next((a.last for a in sides if all(proven(a.last - b.last) for b in sides)), size - 1)
    gaps = [each.start - first for each in sides] + [each.step for each in sides if each.count != 1]
    if not shapes.is_static(gaps):
        return sides[0] if len({*sides}) == 1 else _between(first, last, 1, size)
    return _between(first, last, functools.reduce(sizes.gcd, gaps), size)


def _volume(box: Box) -> int:
    return magnitude(shapes.count([side.count for side in box]))


class Storage:
    """The contents of one block of memory. `written` has a box round each assignment.

    `steps` decide which reshapes are views, and not how the kernel stores it. They seldom matter, so the `guards` that
    they need are recorded only if they are used. So are the `doubts`, which say that each reshape of it is a view or a
    copy as it was here: only a write can tell.
    """

    guards: tuple[Symbolic, ...] = ()
    doubts: tuple[Symbolic, ...] = ()
    is_lent = False
    is_fixed = False  # Nothing can write it, so loops need no versions of it. It is a scalar's or a quantized matrix's.
    home: GraphNode | None = None  # Its input or variable.
    is_in_memory = False  # Steps have written its home, and so must all later writes.
    twins: frozenset[Storage] = frozenset()  # Those that NumPy might have in the same memory. See `flow.joins`.

    def __init__(self, node: GraphNode, steps: Steps = None) -> None:
        if callable(steps):
            try:
                steps, self.guards = sizes.tentatively(steps)
            except UndecidedError:  # They would differ only while a length that changes within the call is 1.
                steps = None
        self.steps = steps if steps and steps != shapes.c_strides(node.shape) else None
        self.trace, self.shape, self.dtype = current(), node.shape, node.dtype
        self.held: GraphNode | TraceError = node  # In its own region.
        self.region = self.trace.flow.region
        self.written: dict[Box, None] = {}
        self.patches: dict[GraphNode, Patch] = {}  # By the contents that each gave.
        self.trace.flow.operations += 1

    @property
    def node(self) -> GraphNode:
        return self.trace.flow.read(self)

    @property
    def is_input(self) -> bool:
        return self.home is not None and self.home.arg.slot >= 0

    def rehouse(self, source: GraphNode) -> None:
        """From now on it is this input of the call."""
        self.home, self.region, self.is_in_memory = source, self.trace.flow.root, False
        self.held, self.written = graph.conform(source, self.shape), {}

    def entangle(self, others: Iterable[Storage]) -> None:
        for other in others:
            self.twins, other.twins = self.twins | {other}, other.twins | {self}

    def write(self, views: Sequence[Lens], parents: Sequence[GraphNode], value: GraphNode) -> None:
        """Through a chain of views, each of which looks at one of `parents`."""
        flow, at = self.trace.flow, axes(value.shape)
        in_place = flow.writes_in_place(self)
        parents, views, given = [*parents], [*views], value
        while in_place and any(type(each) not in (Lens, PartLens) for each in views):  # Its elements are others.
            at = axes((value := views.pop().put(parents.pop(), value)).shape)
        for parent, view in zip(parents[::-1], views[::-1], strict=True):
            if not in_place:
                value = view.put(parent, value)
            elif isinstance(view, PartLens):
                value = view.put(graph.reindex(parent, value.shape, at), value)
            elif view.may_overlap:
                view.put(parent, view.of(parent))
            values = dict(zip(axis_vars(view.shape), at, strict=True))
            at = tuple(each.substitute(values) for each in view.within(parent.shape))
        if in_place:
            flow.write(self, value, None if (at, value.shape) == (axes(self.shape), self.shape) else at)
        else:
            self.written[tuple(map(_reach, at, value.shape))] = None
            flow.operations += 1 + 15 * bool(views)
            if views and self.is_input and all(type(each) is Lens for each in views):
                self.patches.setdefault(value, Patch(parents[0], given, at))
            self.held = value
        self.trace.sharing.wrote(self, in_place)
        for twin in (each for each in self.twins if each.region.actual.is_open):
            error = UnsupportedError(_ENTANGLED, users_line())
            if twin.is_input and not flow.is_tentative:  # The call's end would need it.
                raise error
            flow.put(twin, error)

    def changes(self, contents: GraphNode) -> Iterator[tuple[GraphNode, Box, tuple[Index, ...]]]:
        """The part of these contents in each box that has been written, and its coordinates."""
        for box in self.boxes() if self.written else ():
            shape = tuple(side.count for side in box)
            at = tuple(each * side.step + side.start for each, side in zip(axes(shape), box, strict=True))
            yield graph.reindex(contents, shape, at), box, at

    def count_all_as_written(self) -> None:
        self.written = {tuple(Side(0, size) for size in self.shape): None}

    def boxes(self) -> list[Box]:
        """What to write back: one box round everything, unless a few small ones are far less, as boundaries are."""
        whole = tuple(map(_round_all, zip(*self.written, strict=True), self.shape))
        apart = sum(4 * _volume(box) + _LAUNCH_ELEMENTS for box in self.written)
        return list(self.written) if len(self.written) <= _MAX_BOXES and apart < _volume(whole) else [whole]
