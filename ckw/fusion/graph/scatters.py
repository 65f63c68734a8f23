"""Scatters: an array with values landed on it, one after another, at places that may repeat."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import StrEnum, auto
from typing import Any, NamedTuple

import numpy as np

from ckw.fusion.graph import nodes as graph
from ckw.fusion.graph.indices import Data, Index, LoopVar, as_index, axis_vars, variables
from ckw.fusion.graph.nodes import BOOL, GraphNode, MicroOp

ALWAYS = graph.const(True, BOOL)


class Manner(StrEnum):
    """All but the first are made by lowering."""

    IN_ORDER = auto()  # In the C order of the values.
    AT_ONCE = auto()  # In any order, and atomically if they are combined.
    PACKED = auto()  # The wanted values of each row go side by side from its place.


class Landing(NamedTuple):
    """The `arg` of a SCATTER. A value replaces the element, or `combine` makes the new one in the values' dtype."""

    combine: np.ufunc | None = None
    manner: Manner = Manner.IN_ORDER

    def __repr__(self) -> str:
        return f"{self.combine.__name__ if self.combine else 'replace'} {self.manner}"

    def landed(self, old: Any, value: Any) -> Any:
        """On tiles or on arrays."""
        return value if self.combine is None else self.combine(*(old.astype(value.dtype), value)[: self.combine.nin])


REPLACE, ADD, LARGEST = Landing(), Landing(np.add), Landing(np.maximum)


def scatter(
    base: GraphNode, values: GraphNode, at: Sequence[Index], landing: Landing = REPLACE, wanted: GraphNode = ALWAYS
) -> GraphNode:
    """`at` is over the axes of the values. It is inside the base wherever they are wanted, unless a check fails."""
    if 0 in base.shape or 0 in values.shape or (wanted.op is MicroOp.CONST and not wanted.arg):
        return base
    wanted = graph.broadcast(wanted, values.shape) if wanted.shape else wanted
    return graph.make(MicroOp.SCATTER, base.dtype, base.shape, (values, base, wanted), landing, at)


def coordinate(node: GraphNode) -> Index:
    """An array of integers as an index over its own axes. One that only counts needs no data."""
    if node.op is MicroOp.INDEX and node.dtype == graph.INT64:
        return node.indices[0]
    if node.op is MicroOp.REINDEX and len(node.args) == 1 and not (inner := coordinate(node.args[0])).data:
        return inner.substitute(dict(zip(axis_vars(node.args[0].shape), node.indices, strict=True)))
    return as_index(Data(node))


def independent_axes(node: GraphNode) -> list[int]:
    """Those of the values along which no two land on one element, since a coordinate has them as its lowest digit."""

    def is_digit(var: LoopVar, at: Index) -> bool:
        others = [factor for atom, factor in at.terms.items() if atom != var and (variables(atom) or _varies(atom))]
        return at.terms.get(var) in (1, -1) and all(factor % var.size == 0 for factor in others)

    def is_alone(var: LoopVar, at: Index) -> bool:
        moving = [atom for atom in at.terms if variables(atom) or _varies(atom)]
        return moving == [var] and isinstance(at.terms[var], int)

    found = enumerate(axis_vars(node.args[0].shape))
    return [axis for axis, var in found if any(is_digit(var, at) or is_alone(var, at) for at in node.indices)]


def _varies(atom: Any) -> bool:
    return any(each.shape for each in as_index(atom).data)


def both(a: GraphNode, b: GraphNode) -> GraphNode:
    return b if a is ALWAYS else a if b is ALWAYS else graph.apply(graph.MapFunction(np.logical_and), BOOL, a, b)


def _only_if(condition: GraphNode, node: GraphNode) -> GraphNode:
    values, base, wanted = node.args[:3]
    return scatter(base, values, node.indices, node.arg, both(wanted, condition))


def chain(node: GraphNode) -> tuple[GraphNode, list[GraphNode]]:
    """The array that a run of scatters starts from, and they in their order."""
    found = []
    while node.op is MicroOp.SCATTER:
        found.append(node)
        node = node.args[1]
    return node, found[::-1]


def unless_failed(
    failed: GraphNode, results: Sequence[GraphNode], updates: Mapping[GraphNode, GraphNode]
) -> tuple[list[GraphNode], list[GraphNode]]:
    """The results, and new contents for some inputs that are their old ones if a check has `failed`.

    Scatters into an input are switched off rather than undone, so that they can still be done in place.
    """
    checked, passed = {*graph.postorder([failed])}, graph.apply(graph.MapFunction(np.logical_not), BOOL, failed)
    runs = {old: run for old, new in updates.items() for base, run in [chain(new)] if base is old}
    runs = {old: run for old, run in runs.items() if run and checked.isdisjoint(run)}
    switched = {node for run in runs.values() for node in run}
    now: dict[GraphNode, GraphNode] = {}
    for node in graph.postorder([*results, *updates.values()]) if runs else ():
        now[node] = _only_if(passed, graph.rebuild(node, now)) if node in switched else graph.rebuild(node, now)
    contents = [
        now[new] if old in runs else graph.select(failed, old, now.get(new, new)) for old, new in updates.items()
    ]
    return [now.get(each, each) for each in results], contents
