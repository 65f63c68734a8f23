"""Decides how scatters and packs run on a target. Each becomes scatters that a stage can do as they stand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, COMBINE, INT64, DType, GraphNode, MapFunction, MicroOp, Shape, packs, shapes
from ckw.fusion.graph.indices import Data, Index, address, as_index, axes, axis_vars, unflatten
from ckw.fusion.graph.packs import counter
from ckw.fusion.graph.scatters import LARGEST, Landing, Manner, both, independent_axes, scatter
from ckw.fusion.lowering.nests import Nest, typical
from ckw.ir.sizes import Size, prefer
from ckw.ir.types import computed_dtype
from ckw.writer.api import Target, cdiv

ATOMICS: dict[Any, str] = {
    np.add: "add",
    np.maximum: "max",
    np.minimum: "min",
    np.bitwise_and: "and",
    np.bitwise_or: "or",
    np.bitwise_xor: "xor",
}
REDUCTIONS = {ufunc: kind for kind, ufunc in COMBINE.items()}
_UNSET = "unset"
# The fewest values that are worth a work-item of a CPU, or a group of a GPU.
_LEAST_CPU_PART, _LEAST_GPU_PART = 2**14, 2**11
_MOST_PARTS = 1024
# A GPU's work-item takes this many values in order sooner than further stages would run.
_FEW = 32
_MANY = 8
_APART_BYTES = 128


@dataclass(frozen=True)
class Lands:
    """Marks the value of a scatter's store. Its operands are what lands, and whether that is wanted."""

    landing: Landing
    __name__ = "scatter"

    def __call__(self, value: Any, wanted: Any) -> Any:
        raise AssertionError("only a scatter's stage can store this")


def landing_of(nest: Nest) -> Landing:
    landing: Landing = nest.stores[0].value.arg.on_tiles.landing
    return landing


def _unset(dtype: DType, shape: Shape) -> GraphNode:
    return graph.copy(graph.const(0, dtype, shape), _UNSET)


def is_unset(node: GraphNode) -> bool:
    """Whether it is memory of which only what is then scattered to will be read."""
    return node.op is MicroOp.COPY and node.arg == _UNSET


def is_pack(node: GraphNode) -> bool:
    return node.op is MicroOp.SCATTER and node.arg.manner is Manner.PACKED


def _parts(values: Size, target: Target) -> int:
    each_unit, least = (16, _LEAST_GPU_PART) if target.path == "gpu" else (4, _LEAST_CPU_PART)
    return max(min(target.compute_units * each_unit, _MOST_PARTS, typical(values) // least), 1)


class _Cut:
    """One axis of a shape, cut into parts that are numbered along a new first axis."""

    def __init__(self, shape: Shape, axis: int, parts: int, multiple: int) -> None:
        length = (shape[axis] + parts * multiple - 1) // (parts * multiple) * multiple
        self.shape = (parts, *shape[:axis], length, *shape[axis + 1 :])
        self.part, *self.at = axes(self.shape)
        self.at[axis] += self.part * length
        self.inside = graph.test(self.shape, [shape[axis] - 1 - self.at[axis]])
        self._vars = dict(zip(axis_vars(shape), self.at, strict=True))

    def array(self, node: GraphNode) -> GraphNode:
        return graph.reindex(node, self.shape, self.at) if node.shape else node

    def index(self, index: Index) -> Index:
        return index.substitute(self._vars | {Data(each): as_index(Data(self.array(each))) for each in index.data})


def _packed(node: GraphNode, parts: int) -> GraphNode:
    """Each part is packed on its own, from the count of those before it."""
    values, mask = node.args
    cut = _Cut(mask.shape, 0, parts, 64 if parts > 1 else 1)
    wanted, start = both(cut.array(mask), cut.inside), Index()
    if parts > 1:
        counted = counter(mask.size)
        counts = graph.cast(graph.reduce("sum", graph.cast(wanted, counted), [1]), INT64)
        own, other = axes(pairs := (parts, parts))
        before = graph.select(
            graph.test(pairs, [own - other - 1]), graph.broadcast(counts, pairs), graph.const(0, INT64)
        )
        start = as_index(Data(graph.reindex(graph.reduce("sum", before, [1]), cut.shape, [cut.part])))
    return scatter(_unset(node.dtype, node.shape), cut.array(values), [start], Landing(None, Manner.PACKED), wanted)


def _in_tables(node: GraphNode, axis: int, parts: int, target: Target) -> GraphNode:
    """Each part of the values is combined into a table of its own, and then the tables are reduced."""
    values, base, wanted = node.args[:3]
    kind, cut = REDUCTIONS[node.arg.combine], _Cut(values.shape, axis, parts, 1)
    gap = cdiv(_APART_BYTES, typical(shapes.count(node.shape[1:])) * node.dtype.itemsize)  # No cache line is shared.
    empty = graph.broadcast(graph.identity(kind, node.dtype), (parts, node.shape[0] + gap, *node.shape[1:]))
    at = [cut.part, *map(cut.index, node.indices)]
    tables = scatter(empty, cut.array(values), at, node.arg, both(cut.array(wanted), cut.inside))
    used = (parts, *node.shape)
    tables = graph.reindex(_at_once(tables, target) if target.path == "gpu" else tables, used, axes(used))
    return graph.combine(kind, [base, graph.reduce(kind, tables, [0])])


def _last_wins(node: GraphNode, colliding: Sequence[int]) -> GraphNode:
    """Each place first learns which is the last value to land there."""
    values, base, wanted = node.args[:3]
    sizes = tuple(values.shape[axis] for axis in colliding)
    dtype = counter(shapes.count(sizes))
    position = address([axes(values.shape)[axis] for axis in colliding], shapes.c_strides(sizes))
    number = graph.make(MicroOp.INDEX, dtype, values.shape, indices=[position])
    last, at_once = graph.const(0, dtype, node.shape), Landing(None, Manner.AT_ONCE)
    if typical(node.size) > 4 * typical(values.size):
        last = scatter(_unset(dtype, node.shape), graph.const(0, dtype, values.shape), node.indices, at_once, wanted)
    last = scatter(last, number, node.indices, LARGEST._replace(manner=Manner.AT_ONCE), wanted)
    wins = graph.apply(MapFunction(np.equal), BOOL, graph.reindex(last, values.shape, node.indices), number)
    return scatter(base, values, node.indices, at_once, both(wanted, wins))


def _by_winners(node: GraphNode, target: Target) -> GraphNode:
    """Many values replace few elements. Only their numbers are scattered, and each element then fetches its own."""
    values, base, wanted = node.args[:3]
    dtype = counter(values.size)
    number = graph.cast(packs.numbered(values.shape), dtype)
    last = spread_out(scatter(graph.const(-1, dtype, node.shape), number, node.indices, LARGEST, wanted), target)
    is_hit = graph.apply(MapFunction(np.greater_equal), BOOL, last, graph.const(0, dtype))
    return graph.select(is_hit, graph.reindex(values, node.shape, unflatten(as_index(Data(last)), values.shape)), base)


def _has_atomics(node: GraphNode, target: Target) -> bool:
    dtype, combine = node.dtype, node.arg.combine
    size = dtype.itemsize // (1 + (dtype.kind == "c"))
    fits = size == 4 or (size == 8 and target.int64_atomics)
    return fits and node.args[0].dtype == dtype and (combine is np.add or (combine in ATOMICS and dtype.kind != "c"))


def _at_once(node: GraphNode, target: Target) -> GraphNode:
    """For a GPU: a work-item for each value, wherever the result allows that."""
    (values, base, wanted), combine = node.args[:3], node.arg.combine
    colliding = _colliding(node)
    if typical(shapes.count([values.shape[axis] for axis in colliding])) <= _FEW:
        return node
    is_uniform = values.op is MicroOp.REINDEX and not values.indices
    if combine is None and not is_uniform:
        return _last_wins(node, colliding)
    if combine is None or _has_atomics(node, target):
        return scatter(base, values, node.indices, Landing(combine, Manner.AT_ONCE), wanted)
    is_narrow = node.dtype.kind in "biu" and node.dtype.itemsize < 4 and values.dtype == node.dtype
    if is_narrow and combine in ATOMICS and typical(node.size) <= 256 * typical(values.size):
        base, values = (graph.cast(each, np.dtype(np.int32)) for each in (base, values))
        return graph.cast(scatter(base, values, node.indices, Landing(combine, Manner.AT_ONCE), wanted), node.dtype)
    return node


def _colliding(node: GraphNode) -> list[int]:
    independent = independent_axes(node)
    return [axis for axis in range(node.args[0].ndim) if axis not in independent]


def in_one_part(node: GraphNode) -> GraphNode:
    """A rewrite rule for what one work-item will do."""
    return _packed(node, 1) if node.op is MicroOp.PACK else node


def spread_out(node: GraphNode, target: Target) -> GraphNode:
    """A rewrite rule that gives a scatter or a pack the form in which many work-items can share it."""
    if node.op is MicroOp.PACK:
        return _packed(node, _parts(node.args[1].size, target))
    if node.op is not MicroOp.SCATTER or node.arg.manner is not Manner.IN_ORDER or not (colliding := _colliding(node)):
        return node
    values, combine = node.args[0], node.arg.combine
    axis = max(colliding, key=lambda axis: typical(values.shape[axis]))
    fitting = min(typical(values.size) // (2 * typical(node.size)), typical(values.shape[axis]))
    if (parts := min(_parts(values.size, target), fitting)) > 1 and node.shape:
        if combine is None and fitting >= _MANY and len(colliding) == values.ndim:
            return _by_winners(node, target)
        reduces = combine in REDUCTIONS and values.dtype == computed_dtype(node.dtype) == node.dtype
        if reduces and prefer(4 * values.size + 2**16 - parts * node.size):
            return _in_tables(node, axis, parts, target)
    return _at_once(node, target) if target.path == "gpu" else node
