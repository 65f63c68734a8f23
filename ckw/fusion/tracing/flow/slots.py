"""The variables that paths assign before they meet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ckw.fusion import graph
from ckw.fusion.graph import INT64, Shape
from ckw.fusion.graph.indices import Data, as_index, axes
from ckw.fusion.graph.steps import Let
from ckw.fusion.tracing.array import node_of
from ckw.fusion.tracing.draft.regions import Gap, Mark, Region
from ckw.fusion.tracing.flow import joins
from ckw.fusion.tracing.flow.joins import AnyArray, AnyNumber, Sight
from ckw.fusion.tracing.flow.state import UNBOUND
from ckw.fusion.tracing.numbers import as_number
from ckw.fusion.tracing.storage import Lens
from ckw.fusion.tracing.trace import current
from ckw.ir import sizes
from ckw.ir.sizes import Size

_USUAL = 64  # What heuristics take a length with no bound to be.


def lengths_on_paths(plan: AnyNumber | AnyArray, sights: Sequence[Sight]) -> dict[int, tuple[Size | None, ...]]:
    """For each axis whose length differs."""
    axes = [axis for axis, size in enumerate(getattr(plan, "shape", ())) if size is None]
    shapes = [None if each.value is UNBOUND else joins.node_at(plan, each).shape for each in sights] if axes else []
    return {axis: tuple(None if each is None else each[axis] for each in shapes) for axis in axes}


def bound(lengths: Sequence[Size | None]) -> Size | None:
    """One that holds outside the paths, and that none of these exceeds."""
    flow, known = current().flow, [each for each in lengths if each is not None]
    rivals = [each if flow.in_scope(each) else flow.local.ceiling(each) for each in known]
    return next((x for x in rivals if x is not None and all(sizes.prefer(x - each) for each in known)), None)


class Length:
    """That of some axes, which are equally long on every path."""

    def __init__(self, most: Size | None) -> None:
        flow = current().flow
        self.symbol = flow.symbol("n", 0, most, _USUAL if most is None else (sizes.example(most) + 1) // 2)
        self.most, self._variable = most, flow.variable(INT64, ())
        self._done: set[Gap | Region] = set()

    def fill(self, gap: Gap, size: Size) -> None:
        if gap not in self._done:
            self._done.add(gap)
            current().flow.store(gap.steps, self._variable, node_of(as_number(size), INT64))

    def arrive(self, origin: object) -> None:
        if (flow := current().flow).region not in self._done:
            self._done.add(flow.region)
            flow.add(
                Mark(version := flow.version(self._variable)), Let(self.symbol, as_index(Data(version)), self.most)
            )
            flow.origins |= {self.symbol: origin} if origin else {}
            flow.scopes[self.symbol] = flow.region


class Slot:
    """For one number or array of a plan, with the `lengths` of the axes that differ.

    If only the first does, and has a bound, the array is the start of a variable that keeps its shape.
    """

    def __init__(self, plan: AnyNumber | AnyArray, lengths: Mapping[int, Length]) -> None:
        self.plan, self._lengths = plan, lengths
        wanted = enumerate(getattr(plan, "shape", ()))
        shape = tuple(sizes.symbolic(lengths[axis].symbol) if size is None else size for axis, size in wanted)
        room = lengths[0].most if [*lengths] == [0] else None
        whole = shape if room is None or sizes.is_local(room) else (room, *shape[1:])
        self._shape, self._is_part, self._variable = shape, whole != shape, current().flow.variable(plan.dtype, whole)

    def fill(self, gap: Gap, seen: Sight) -> None:
        if seen.value is UNBOUND:
            return
        flow = current().flow
        with flow.diverted(gap.steps):
            node = joins.node_at(self.plan, seen)
            shape: Shape = tuple(node.shape[x] if x in self._lengths else y for x, y in enumerate(self._shape))
            flow.store(gap.steps, self._variable, graph.conform(node, shape), axes(shape) if self._is_part else None)
            for axis, length in self._lengths.items():
                length.fill(gap, node.shape[axis])

    def arrive(self, origin: object = None) -> Any:
        """Its value, from here on. It comes out of the loop `origin`, if any."""
        flow = current().flow
        for length in self._lengths.values():
            length.arrive(origin)
        flow.add(Mark(version := flow.version(self._variable)))
        flow.origins |= {version: origin} if origin else {}
        value = joins.value_of(self.plan, version)
        if isinstance(self.plan, AnyArray):
            value.storage.home, value.storage.is_in_memory = self._variable, True
        return value.viewed(Lens(self._shape, axes(self._shape))) if self._is_part else value
