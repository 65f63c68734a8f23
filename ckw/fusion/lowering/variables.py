"""Decides where each variable lies as the steps of a computation go by."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckw.fusion.graph import GraphNode, MicroOp, Shape, liveness
from ckw.fusion.graph.liveness import Live
from ckw.fusion.graph.shapes import c_strides, count
from ckw.fusion.graph.steps import Assign, Block, blocks, graphs, targets, walk
from ckw.fusion.lowering import ranges
from ckw.fusion.lowering.assigns import scatters_in_place
from ckw.fusion.lowering.nests import Allocation, Place
from ckw.ir.sizes import Size, is_local, prefer


def _larger(a: Size, b: Size) -> Size:
    return a if prefer(a - b) else b if prefer(b - a) else a + b


def rooms(block: Block, found: dict[GraphNode, Shape]) -> dict[GraphNode, Shape]:
    """Adds, for each variable that the steps write, a shape with no local size that holds all that they put in it."""
    with ranges.scope():
        for step in block:
            if isinstance(step, Assign) and (step.at is None or step.target not in found):
                room = tuple(map(ranges.capacity, (step.values if step.at is None else step.target).shape))
                found[step.target] = tuple(map(_larger, found.get(step.target, room), room))
            for number, inner in enumerate(blocks(step)):
                with ranges.inside(step, number):
                    rooms(inner, found)
            ranges.passed(step)
    return found


@dataclass(eq=False)
class _Version:
    """What a variable holds, from one of the outermost steps that gives it new contents to the next."""

    variable: GraphNode
    place: Place | None = None


class Variables:
    """Each version has memory of its own, which is a result's if it ends as one. A copy can then often be left out.

    `live` is what is live before each step and after the last, and `needless` has the numbers of the copies left out.
    """

    def __init__(
        self,
        steps: Block,
        inputs: Mapping[GraphNode, Place],
        results: Sequence[tuple[GraphNode, Place]],
        updates: Sequence[tuple[GraphNode, Place]],
    ) -> None:
        self._rooms, self._steps = rooms(steps, {}), steps
        self._updated = {node for node, own in inputs.items() if any(own.buffer is x.buffer for _, x in updates)}
        used = liveness.variables_in(node for node, _ in (*results, *updates))
        self.live = liveness.along(steps, used.union(inputs), {})
        touched = (node for step in walk(steps) for node in (*graphs(step), *targets(step)))
        every = sorted(used | liveness.variables_in(touched), key=lambda node: node.digest)
        now = {node: _Version(node) for node in every} | {node: _Version(node, x) for node, x in inputs.items()}
        self._versions, self._count = [now], 0
        self.needless: set[int] = set()
        for number, step in enumerate(steps):
            if isinstance(step, Assign) and liveness.is_whole(step) and step.target not in inputs:
                now = now | self._after(number, step, now, inputs)
            self._versions.append(now)
        for node, place in results:
            if node in now and now[node].place is None and place.strides == node.arg.strides:
                now[node].place = place if self._rooms.get(now[node].variable, node.shape) == node.shape else None

    def _after(
        self, number: int, step: Assign, now: Mapping[GraphNode, _Version], inputs: Mapping[GraphNode, Place]
    ) -> dict[GraphNode, _Version]:
        source, target = step.values, step.target
        if scatters_in_place(step):
            return {}
        if source.op is MicroOp.INPUT and source.dtype == target.dtype:
            rooms = [self._rooms.get(each, each.shape) for each in (source, target)]
            if source.shape == target.shape == rooms[0] == rooms[1] and source.arg.strides == target.arg.strides:
                sharers = {node for node, version in now.items() if version is now[source]} - {target}
                if sharers == {source} and source not in self.live[number + 1] and source not in inputs:
                    self.needless.add(number)
                    return {target: now[source], source: _Version(source)}
                written = {node for later in walk(self._steps[number + 1 :]) for node in targets(later)}
                if (written | self._updated).isdisjoint({target, *sharers}):
                    self.needless.add(number)
                    return {target: now[source]}
        return {target: _Version(target)}

    def places(self, number: int, wanted: Live) -> dict[GraphNode, Place]:
        """Before the step with this number. Those that have no memory yet get it only if they are `wanted`."""
        versions = self._versions[number]
        for node, version in versions.items():
            if version.place is None and node in wanted:
                own = version.variable
                room = self._rooms.get(own) or tuple(0 if is_local(size) else size for size in own.shape)
                strides = own.arg.strides if room == own.shape else c_strides(room)
                buffer = Allocation(f"v{self._count}", own.dtype, count(room))
                version.place, self._count = Place(buffer, own.shape, strides), self._count + 1
        return {node: version.place for node, version in versions.items() if version.place}
