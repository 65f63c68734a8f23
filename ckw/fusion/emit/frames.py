"""Evaluates a nest's scalar nodes on tiles.

Loads are not masked: a lane past the end of a loop or under a false condition reads some other element of the same
array, or nothing, and its result is never kept. Only stores know the loops' ends.
"""

from __future__ import annotations

import functools
import operator
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.emit.memory import Memory
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.indices import Data, Div, Index, LoopVar, as_index
from ckw.fusion.graph.prices import own_cost
from ckw.fusion.lowering.nests import Allocation, Nest, Place, Write
from ckw.fusion.lowering.schedule import MAX_INTERLEAVED, transposed
from ckw.ir import build
from ckw.ir.node import LOADED
from ckw.ir.sizes import Size, Symbolic, prefer
from ckw.writer import api as tiles
from ckw.writer.api import KernelWriter, Tile
from ckw.writer.operands import as_index as as_coordinate
from ckw.writer.operands import as_tile, elementwise

_MAX_NESTING = 8
_SHORTS_IN_REGISTER = 32
# Work that takes longer than a branch that is guessed wrong.
_WORTH_SKIPPING = 40


def _patches(node: GraphNode) -> bool:
    """Whether a SELECT may replace just a small part. Such ones come in long chains, whose blocks must not nest."""
    return node.arg is None or bool(node.arg <= 1 / 8)


def _is_shift(node: GraphNode) -> bool:
    """Whether it divides integers by a constant, which takes little more than that."""
    divides = node.op is MicroOp.MAP and node.arg.name in ("floor_divide", "remainder")
    return divides and node.dtype.kind in "iu" and node.args[1].op is MicroOp.CONST


def _ways(step: Size) -> int:
    """How many runs with this step may be loaded or stored together, and their lanes dealt out."""
    return step if isinstance(step, int) and 1 < step <= MAX_INTERLEAVED else 1


def interleaving(at: Index, step: Size) -> tuple[int, int]:
    """Those ways, and which of them a run from this address is."""
    ways = _ways(step)
    return ways, phase if isinstance(phase := at.constant % ways, int) else 0


def _scaled(value: Any, factor: Size) -> Any:
    """A product of several sizes may look vast to the writer, which would then let it wrap and prove nothing of it."""
    if isinstance(factor, Symbolic) and isinstance(value, Tile) and not any(row.flags & LOADED for row in value.rows):
        return elementwise(build.mul, value, as_tile(factor))
    return value * factor


def _if_positive(value: Any, height: Size) -> Any:
    return tiles.where(as_tile(value) > 0, as_tile(height), 0)


def _divides(at: Index, var: LoopVar) -> bool:
    return any(isinstance(atom, Div) and var in atom.inner.vars for atom in at.atoms())


@dataclass
class Body:
    """What all the frames of one stage share. `streamed` are the buffers to write past the caches.

    Those in `streamed_from` are so only in the rows for which that index, their place in a cache line, is 0. A nest
    that runs `in_order` has no grid of its own: it is inside a serial stage.
    """

    w: KernelWriter
    memory: Memory
    nest: Nest
    streamed: Sequence[Allocation] = ()
    streamed_from: Mapping[Allocation, Index] = field(default_factory=dict)
    in_order: bool = False

    @functools.cached_property
    def uses(self) -> Counter[GraphNode]:
        return Counter([*self.nest.roots, *(each for node in self.nest.nodes for each in node.args)])

    def is_dear(self, side: GraphNode, across: LoopVar) -> bool:
        """Whether much work along this variable serves only one side of a SELECT."""
        met: Counter[GraphNode] = Counter()
        pending, cost = [side], 0
        while pending and cost < _WORTH_SKIPPING:
            met[each := pending.pop()] += 1
            if met[each] == self.uses[each] and across in each.vars and each.op is not MicroOp.FOLD:
                pending += each.args
                cost += 1 if _is_shift(each) else own_cost(each)
        return cost >= _WORTH_SKIPPING


@dataclass
class LoopFrame:
    """A tile of the loops: it starts `at` their values, and spans `width` of `across` and `height` of `down`."""

    body: Body
    at: Mapping[LoopVar, Any]
    across: LoopVar | None = None
    width: int = 1
    down: LoopVar | None = None
    height: int = 1
    known: ChainMap[Any, Any] = field(default_factory=ChainMap)  # One map for each block that it is inside.

    def __post_init__(self) -> None:
        self.across, self.down = (
            self.across if self.width > 1 or self.height > 1 else None,
            self.down if self.height > 1 else None,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.height, self.width) if self.down else (self.width,) if self.across else ()

    def inner(self, at: Mapping[LoopVar, Any] | None = None, **changes: Any) -> LoopFrame:
        """The frame of a block inside this one."""
        return replace(self, at={**self.at, **(at or {})}, known=self.known.new_child(), **changes)

    def hoist(self, roots: Iterable[GraphNode], moving: Sequence[LoopVar]) -> None:
        """Evaluates here whatever the roots need that does not depend on these variables."""
        for node in graph.postorder(roots, self.known, lambda node: () if node.vars.isdisjoint(moving) else node.args):
            if node.vars.isdisjoint(moving):
                self.value(node)

    def value(self, root: GraphNode) -> Any:
        for node in graph.postorder([root], self.known, self._needs):
            self.known[node] = self._compute(node)
        return self.known[root]

    def _branches(self, node: GraphNode) -> bool:
        """Whether whole tiles can skip one side of a SELECT."""
        if node.op is not MicroOp.SELECT or len(self.known.maps) > _MAX_NESTING:
            return False
        if node.arg is None:
            return self._is_masked_work(node)
        if node.args[0].op is not MicroOp.TEST:
            return False
        slopes = (each.slope(var) for each in node.args[0].indices for var in (self.across, self.down) if var)
        return all(isinstance(each, int) for each in slopes)

    def _is_masked_work(self, node: GraphNode) -> bool:
        """As in `x[mask] = f(x[mask])`, where a tile of a CPU often has no element that is wanted."""
        body = self.body
        if self.across is None or body.nest.call or body.w.target.path != "cpu":
            return False
        return node.args[0].op is not MicroOp.TEST and body.is_dear(node.args[1], self.across)

    def _needs(self, node: GraphNode) -> Sequence[GraphNode]:
        """Before a branch come the values that its sides share with anything else."""
        if not self._branches(node):
            return node.args
        shared = [node.args[0], *node.args[2:] * _patches(node)]
        for side in node.args[1 : 3 - _patches(node)]:
            met: Counter[GraphNode] = Counter()
            pending = [side]
            while pending:
                met[each := pending.pop()] += 1
                if met[each] == self.body.uses[each] and each not in self.known:
                    pending += each.args
            shared += [each for each, count in met.items() if count < self.body.uses[each]]
        return shared

    def _compute(self, node: GraphNode) -> Any:
        match node.op:
            case MicroOp.CONST:
                return tiles.full((), node.arg)
            case MicroOp.SCALAR:
                return self.body.memory.scalars[node.arg]
            case MicroOp.INDEX:
                return tiles.array(self.index(node.indices[0])).astype(node.dtype)
            case MicroOp.TEST:
                return functools.reduce(operator.and_, [self.index(each) >= 0 for each in node.indices])
            case MicroOp.LOAD:
                return self._load(node.arg, node.indices[0])
        if self._branches(node):
            return self._branch(node)
        return graph.on_tiles(node, [self.known[each] for each in node.args])

    def _branch(self, node: GraphNode) -> Tile:
        w, (condition, *sides) = self.body.w, node.args
        spans = [(var, count - 1) for var, count in ((self.across, self.width), (self.down, self.height)) if var]

        def holds(end: Any) -> Any:
            reach = [x + sum(end(x.terms.get(var, 0) * far, 0) for var, far in spans) for x in condition.indices]
            return functools.reduce(operator.and_, [self.index(each, first=True) >= 0 for each in reach])

        shape = () if node.vars.isdisjoint(dict(spans)) else self.shape
        if _patches(node):
            joined = w.var(tiles.broadcast_to(self.known[sides[1]], shape))
            with w.if_(as_tile(self.known[condition]).any() if node.arg is None else holds(max)):
                frame = self.inner()
                joined.set(tiles.where(frame.value(condition), frame.value(sides[0]), joined))
            return joined[...]
        joined = w.var(tiles.zeros(shape, node.dtype))
        with w.if_(holds(max)):
            joined.set(self.inner().value(sides[0]))
        with w.if_(tiles.logical_not(holds(min))):
            joined.set(tiles.where(self.known[condition], joined, self.inner().value(sides[1])))
        return joined[...]

    def index(self, index: Index, first: bool = False) -> Any:
        """Its value in each lane, or in just the first."""

        def leaf(atom: LoopVar | Data) -> Any:
            if isinstance(atom, Data):
                return self.value(atom.node)
            if first or atom not in (self.across, self.down):
                return self.at[atom]
            steps = tiles.arange(self.width) if atom == self.across else tiles.arange(self.height).reshape(-1, 1)
            return self.at[atom] + steps

        value = index.evaluate(leaf, tiles.maximum, _scaled, _if_positive)
        return as_tile(value) if isinstance(value, Symbolic) else value

    def _load(self, buffer: Allocation, at: Index) -> Any:
        across, down = (var if var in at.vars else None for var in (self.across, self.down))
        if buffer in self.body.memory.registers:
            return self.body.memory.registers[buffer][...]
        if self._is_exact(buffer, at):
            return self._load_exactly(buffer, at)
        flat = self.body.memory.flat(buffer)
        if not across and not down:
            return flat.load(self.index(at))
        if any(var and at.slope(var) is None for var in (across, down)):
            return self._gather(buffer, at)
        if not down:
            return self._run(buffer, at, at.terms[across], self.width) if across else None
        if across and transposed(at, across, down):
            columns = [
                self._run(buffer, at + at.terms[across] * lane, at.terms[down], self.height)
                for lane in range(self.width)
            ]
            return tiles.stack(columns).T
        rows = [at + at.terms[down] * row for row in range(self.height)]
        return tiles.stack(
            [self._run(buffer, row, at.terms[across] if across else 0, self.width if across else 1) for row in rows]
        )

    def _is_exact(self, buffer: Allocation, at: Index) -> bool:
        """Whether to load just the lanes that the loops have.

        Stray ones would race with the stores to their array. In a serial stage they would be all that needs a check.
        """
        nest = self.body.nest
        if not at.affine or not (self.body.in_order or buffer in nest.writes):
            return False
        if any(store.buffer is buffer and store.address == at for store in nest.stores):
            return True
        ways = _ways(at.terms.get(self.across, 1)) if self.across and buffer not in nest.writes else 1
        if ways > 1 and isinstance(phase := at.constant % ways, int) and self._interleaved(buffer, at - phase, ways):
            return False
        return not at.data and prefer(at.lo) and prefer(buffer.span - 1 - at.hi)

    def _load_updated(self, buffer: Allocation, at: Index) -> Any:
        """A run whose gaps are written too, as in `points[:, :] += ...`, is loaded with those. Else this is None."""
        ways = _ways(at.terms.get(self.across, 1)) if self.across and not self.down else 1
        stored = {each.address for each in self.body.nest.stores if each.buffer is buffer}
        for phase in range(ways if ways > 1 else 0):
            if all(at - phase + lane in stored for lane in range(ways)):
                if (whole := (buffer, at - phase, ways * self.width)) not in self.known:
                    view, start, axes = self._exactly(buffer, at - phase, ways)
                    self.known[whole] = self._to_shuffle(view.load(start, ways * self.width, axes=axes))
                return self.known[whole][phase::ways].astype(buffer.dtype)
        return None

    def _load_exactly(self, buffer: Allocation, at: Index) -> Any:
        if (dealt := self._load_updated(buffer, at)) is not None:
            return dealt
        view, start, axes = self._exactly(buffer, at)
        shape = tuple(size for var, size in ((self.down, self.height), (self.across, self.width)) if var in at.vars)
        if self.across and self.down and transposed(at, self.across, self.down):
            return view.load(start, shape[::-1], axes=axes[::-1]).T
        tile = view.load(start, shape, axes=axes or None)
        return tile.reshape(-1, 1) if self.down in at.vars and self.across not in at.vars else tile

    def _run(self, buffer: Allocation, at: Index, step: Size, count: int) -> Any:
        ways, phase = interleaving(at, step)
        whole = (buffer, at - phase, ways * count)
        if ways > 1 and self._interleaved(buffer, at - phase, ways):
            if whole not in self.known:
                self.known[whole] = self._to_shuffle(self._stretch(buffer, at - phase, ways * count, 1))
            return self.known[whole][phase::ways].astype(buffer.dtype)
        return self._stretch(buffer, at, count, 1 if step == 0 else step)

    def _to_shuffle(self, tile: Tile) -> Tile:
        """AVX-512 moves shorts anywhere in two registers at once, and bytes only in many steps."""
        widens = "avx512" in self.body.w.target.x86 and tile.dtype.char in "bB" and self.width >= _SHORTS_IN_REGISTER
        return tile.astype(f"{tile.dtype.kind}2") if widens else tile

    def _woven(self, ways: Sequence[Tile]) -> Tile:
        """Their elements in turn."""
        lanes = np.arange(len(ways) * self.width).reshape(len(ways), -1).T.ravel()
        return tiles.concatenate([*map(self._to_shuffle, ways)], -1)[..., lanes].astype(ways[0].dtype)

    def _stretch(self, buffer: Allocation, at: Index, count: int, step: Size) -> Any:
        return self.body.memory.flat(buffer).load(self.index(at, first=True), count, step=step)

    def _interleaved(self, buffer: Allocation, at: Index, step: int) -> bool:
        """Whether enough of the elements between those of a run are wanted, to load them all."""
        gaps = [x.indices[0] - at for x in self.body.nest.loads if x.arg is buffer]
        return 2 * sum(not gap.terms and gap.constant in range(step) for gap in gaps) > step

    def _gather(self, buffer: Allocation, at: Index) -> Any:
        w, flat, places = self.body.w, self.body.memory.flat(buffer), self.index(at)
        if self.down or self.across is None or at.steps(self.across)[1] > 1 or _divides(at, self.across):
            return flat.load((places,), places.shape)
        # A clamped, mirrored or wrapped coordinate is a plain run nearly everywhere.
        first, last = (
            self.inner({self.across: self.at[self.across] + lane}, width=1).index(at) for lane in (0, self.width - 1)
        )
        gathered = w.var(tiles.zeros(self.width, buffer.dtype))
        with w.if_(last - first == self.width - 1):
            gathered.set(flat.load(first, self.width))
        with w.else_():
            gathered.set(flat.load((places,), places.shape))
        return gathered[...]

    def _exactly(self, buffer: Allocation, at: Index, ways: int = 1) -> tuple[Any, list[Any], tuple[int, ...]]:
        """A view that ends where the loops do, this tile's start in it, and the axes that the tile spans.

        With several `ways`, the last of those also covers the elements between the vector's.
        """
        order = [var for var in at.terms if isinstance(var, LoopVar)]
        start = [self.at[var] for var in order]
        axes = tuple(order.index(var) for var in (self.down, self.across) if var in order)
        if ways > 1:
            narrow, wide = order[axes[-1]], LoopVar("wide", order[axes[-1]].size * ways)
            order[axes[-1]], start[axes[-1]] = wide, start[axes[-1]] * ways
            at = at - as_index(narrow) * ways + as_index(wide)
        rest = Index((atom, factor) for atom, factor in at.terms.items() if not isinstance(atom, LoopVar))
        shift = as_coordinate(self.index(rest), "an offset") if rest.terms else None
        return self.body.memory.tensor(Place.over(buffer, at, order), shift), start, axes

    def store(self, stores: Sequence[Write], where: Any = None) -> None:
        """Everything is computed before anything is written, as an argument may be updated in place."""
        values = {(x.buffer, x.address): tiles.broadcast_to(self.value(x.value), self.shape) for x in stores}
        for store in stores:
            buffer, at = store.buffer, store.address
            if buffer in self.body.memory.registers:
                self.body.memory.registers[buffer].set(values[buffer, at])
            elif not at.affine:
                place = tiles.broadcast_to(self.index(at), self.shape)
                inside = [self.index(as_index(var)) < var.size for var in self.body.nest.rows]
                wanted = functools.reduce(operator.and_, inside)
                self.body.memory.flat(buffer).store(values[buffer, at], (place,), where=wanted)
            elif (buffer, at) in values:
                step = _ways(at.terms.get(self.across, 1)) if self.across else 1
                whole = all((buffer, at + lane) in values for lane in range(step))
                self._write(
                    buffer, at, [values.pop((buffer, at + lane)) for lane in range(step if whole else 1)], where
                )

    def _write(self, buffer: Allocation, at: Index, ways: Sequence[Tile], where: Any) -> None:
        view, start, axes = self._exactly(buffer, at, len(ways))
        value = ways[0]
        if len(ways) > 1:
            value = self._woven(ways)
            where = None if where is None else tiles.array(where)[np.arange(self.width).repeat(len(ways))]
        elif self.across and self.down and transposed(at, self.across, self.down):
            value, axes = value.T, axes[::-1]
        store, body = functools.partial(view.store, value, start, axes=axes or None, where=where), self.body
        if buffer in body.streamed_from:
            with body.w.if_(self.index(body.streamed_from[buffer], first=True) == 0):
                store(stream=True)
            with body.w.else_():
                store()
        else:
            store(stream=buffer in body.streamed)
