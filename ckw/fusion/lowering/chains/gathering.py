"""Gathers the nests that stencils link into chains, or else leaves them to be recomputed or stored."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckw.errors import ArgumentError
from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.indices import as_index
from ckw.fusion.lowering.chains.cuts import Cut, Window, cuts
from ckw.fusion.lowering.chains.producers import Charted, Producers
from ckw.fusion.lowering.chains.tilings import Tiling, line_var, tiling_of
from ckw.fusion.lowering.loops import AxisGroups
from ckw.fusion.lowering.merge import drop_unused, merge
from ckw.fusion.lowering.nests import Allocation, Nest, typical
from ckw.fusion.lowering.schedule import MAX_INTERLEAVED, Choose, slope, vector_var, worth_merging
from ckw.writer.api import Target

Charts = Mapping[Allocation, Charted]

_MOST_TAPS, _MOST_NODES = 128, 1200
_MOST_CHAIN_NODES, _MOST_ARRAYS = 3000, 48
_ATTEMPTS = 3
_WAYS = ("tile", "recompute", "store")


@dataclass(frozen=True, eq=False)
class Chain(Nest):
    """The nests of its `tiling`, which is one of those that its `cuts` allow. Its `stores` are those that last."""

    tiling: Tiling = field(kw_only=True)
    cuts: Sequence[Cut] = field(kw_only=True)

    @functools.cached_property
    def roots(self) -> list[GraphNode]:
        return [node for nest in self.tiling.nests for node in nest.roots]

    @functools.cached_property
    def loads(self) -> list[GraphNode]:
        return [node for node in self.nodes if node.op is MicroOp.LOAD and node.arg not in self.tiling.windows]

    @functools.cached_property
    def writes(self) -> list[Allocation]:
        windows = self.tiling.windows
        own = (
            x for nest in self.tiling.nests for x in nest.writes if x not in windows or windows[x].writer is not nest
        )
        return list(dict.fromkeys(own))

    @property
    def is_plain(self) -> bool:
        return False

    @property
    def kind(self) -> str:
        return "tiles"


def _uncharted(nest: Nest, windows: Collection[Allocation] = ()) -> Nest:
    """With just the addresses in its loads, but for those of the windows."""

    def rule(node: GraphNode) -> GraphNode:
        is_charted = node.op is MicroOp.LOAD and len(node.indices) > 1 and node.arg not in windows
        return graph.make(node.op, node.dtype, (), (), node.arg, node.indices[:1]) if is_charted else node

    if all(len(each.indices) == 1 for each in nest.loads):
        return nest
    new = graph.rewrite([node for store in nest.stores for node in (store.target, store.value)], rule)
    sides = zip(nest.stores, new[::2], new[1::2], strict=True)
    return replace(nest, stores=tuple(replace(x, address=at.indices[0], value=value) for x, at, value in sides))


def _may_join(nest: Nest, target: Target) -> bool:
    """A short sum may, if its terms would have been added one by one anyway."""
    if not nest.levels and all(map(nest.swept, nest.stores)):
        nest = _without_sweep(nest)
    if not nest.is_plain or not nest.rows or nest.revisits or not all(each.address.linear for each in nest.stores):
        return False
    steps = (slope(each.indices[0], line_var(nest)) or 0 for each in nest.loads)
    if max(map(abs, steps), default=0) > MAX_INTERLEAVED:
        return False
    if not nest.levels:
        return True
    is_short = isinstance(nest.exact_length, int) and nest.length <= _MOST_TAPS
    swept = sum(not node.vars.isdisjoint(nest.sweep) for node in nest.nodes)
    return is_short and swept * nest.length <= _MOST_NODES and vector_var(_uncharted(nest), target) in nest.rows


def _without_sweep(nest: Nest) -> Nest:
    def written_out(each: GraphNode) -> GraphNode:
        kind, over = each.arg
        places = itertools.product(*(map(as_index, range(var.size)) for var in over))
        terms = [graph.substitute(each.args, dict(zip(over, at, strict=True)))[0] for at in places]
        return graph.combine(kind, [graph.identity(kind, each.dtype), *terms], graph.ACCUMULATE)

    if not nest.levels:
        return replace(nest, rows=nest.rows + nest.sweep * nest.revisits, sweep=())
    return replace(nest.replacing({each: written_out(each) for level in nest.levels for each in level}), sweep=())


class _Gatherer:
    def __init__(self, nests: Sequence[Nest], charts: Charts, target: Target) -> None:
        self.nests, self._charts, self._target = list(nests), charts, target
        self._writers = Counter(store.buffer for nest in nests for store in nest.stores)

    def groups(self, nests: Sequence[Nest]) -> list[list[Nest]]:
        """Those of two or more, that arrays of about their own size link."""
        linked: AxisGroups[Nest] = AxisGroups()
        writers = {buffer: nest for nest in nests for buffer in nest.writes if buffer in self._charts}
        for nest in nests:
            for buffer in (each for each in nest.reads if each in writers):
                if 1 / 16 <= nest.height * (1 if nest.levels else nest.length) / typical(buffer.span) <= 16:
                    linked.join(nest, writers[buffer])
        return [group for group in linked.split(nests) if len(group) > 1]

    def gather(self, group: Sequence[Nest]) -> None:
        """What cannot be one chain may be several."""
        if (chain := self._chain(group)) is not None:
            self.nests = [chain if each is group[-1] else each for each in self.nests if each not in group[:-1]]
            return
        for half in (group[: len(group) // 2], group[len(group) // 2 :]):
            for smaller in self.groups(half):
                self.gather(smaller)

    def _can_wait(self, group: Sequence[Nest]) -> bool:
        """Whether they can all run where the last one does."""
        reads: set[Allocation] = set()
        writes: set[Allocation] = set()
        for nest in self.nests[self.nests.index(group[0]) : self.nests.index(group[-1])]:
            if nest in group:
                reads.update(nest.reads)
                writes.update(nest.writes)
            elif writes.intersection(nest.reads + nest.writes) or reads.intersection(nest.writes):
                return False
        return True

    def _apart(self, nest: Nest, inside: set[Allocation], wanted: set[Allocation]) -> Iterator[Nest]:
        """One nest for its windows, which has a halo, and one for what lasts, which has none."""
        held = tuple(each for each in nest.stores if each.buffer in inside)
        lasting = tuple(each for each in nest.stores if each.buffer not in inside or each.buffer in wanted)
        if not held or not lasting:
            yield nest
            return
        yield replace(nest, stores=held)
        charts = ((each, self._charts[each.buffer]) for each in held)
        loads = {each.value: chart.load(chart.written_at(each.address) or ()) for each, chart in charts}
        yield replace(nest, stores=lasting).replacing(loads)

    def _chain(self, group: Sequence[Nest]) -> Chain | None:
        stores = [store for nest in group for store in nest.stores]
        inside = {each.buffer for each in stores} & {buffer for nest in group for buffer in nest.reads}
        if not all(each in self._charts and self._writers[each] == 1 for each in inside) or not self._can_wait(group):
            return None
        if any(x.buffer in inside and self._charts[x.buffer].written_at(x.address) is None for x in stores):
            return None
        wanted = {buffer for nest in self.nests if nest not in group for buffer in nest.reads}
        nests, windows = [], {}
        for nest in (_uncharted(_without_sweep(each), inside) for each in group):
            for part in self._apart(nest, inside, wanted):
                nests.append(part)
                for store in (x for x in part.stores if x.buffer in inside and x.buffer not in windows):
                    chart = self._charts[store.buffer]
                    windows[store.buffer] = Window(chart, part, chart.written_at(store.address) or ())
        lasting = tuple(each for each in stores if each.buffer not in inside or each.buffer in wanted)
        arrays = {buffer for nest in nests for buffer in nest.reads + nest.writes} - inside
        scalars = {node for nest in nests for node in nest.nodes if node.op is MicroOp.SCALAR}
        if sum(len(nest.nodes) for nest in nests) > _MOST_CHAIN_NODES or len(arrays) + len(scalars) > _MOST_ARRAYS:
            return None
        found = cuts(nests, windows)
        tiling = tiling_of(nests, windows, found, self._target)
        return Chain((), (), lasting, tiling=tiling, cuts=found) if tiling else None


def _gathered(nests: Sequence[Nest], charts: Charts, target: Target) -> list[Nest]:
    gatherer = _Gatherer(nests, charts, target)
    near = [nest for nest in nests if not charts.keys().isdisjoint(nest.reads + nest.writes)]
    for group in gatherer.groups([nest for nest in near if _may_join(nest, target)]):
        gatherer.gather(group)
    return [nest if isinstance(nest, Chain) else _uncharted(nest) for nest in gatherer.nests]


def _way(choose: Choose) -> str:
    if (way := choose("stencils", *_WAYS)) not in _WAYS:
        raise ArgumentError(f"stencils={way!r} is not a choice; give one of {', '.join(map(repr, _WAYS))}")
    return str(way)


def with_chains(
    lower: Callable[[Producers | None], Sequence[Nest]],
    target: Target,
    choose: Choose,
    wanted: Collection[Allocation] = (),
) -> tuple[list[Nest], int]:
    """The merged nests, and how many there were before. Of the temporaries, only those `wanted` have to last.

    `lower` stores what the producers want. What no chain takes is not wanted again.
    """

    def merged(producers: Producers | None) -> tuple[list[Nest], int]:
        nests = lower(producers)
        return drop_unused(merge(nests, functools.partial(worth_merging, target=target)), wanted), len(nests)

    refused: set[GraphNode] = set()
    for attempt in range(_ATTEMPTS):
        nests, count = merged(producers := Producers(target, refused))
        if not producers.stencils:
            return nests, count
        made = _gathered(nests, producers.places, target)
        chains = [each for each in made if isinstance(each, Chain)]
        if not chains or (way := _way(choose)) == "recompute":
            break
        if way == "store":
            return [*map(_uncharted, nests)], count
        left = {producers.nodes.get(buffer) for nest in made if nest not in chains for buffer in nest.writes}
        if producers.stencils.isdisjoint(left) or attempt == _ATTEMPTS - 1:
            return made, count
        refused |= producers.stencils & left
    return merged(None)
