"""Changes to one nest's loops that leave its results as they are."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.indices import Div, Index, LoopVar, Mod, Ramp, as_index, divisible_var
from ckw.fusion.graph.shapes import count
from ckw.fusion.lowering.nests import Nest, Write, fold
from ckw.ir.sizes import Size

T = TypeVar("T", bound=Hashable)


class AxisGroups(Generic[T]):
    """Union-find."""

    def __init__(self) -> None:
        self._parent: dict[T, T] = {}

    def find(self, item: T) -> T:
        while (parent := self._parent.get(item, item)) != item:
            self._parent[item] = self._parent.get(parent, parent)
            item = parent
        return item

    def join(self, a: T, b: T) -> None:
        self._parent[self.find(a)] = self.find(b)

    def split(self, items: Iterable[T]) -> list[list[T]]:
        groups: dict[T, list[T]] = {}
        for item in items:
            groups.setdefault(self.find(item), []).append(item)
        return list(groups.values())


def _swap(among: Sequence[LoopVar], old: LoopVar, new: Sequence[LoopVar]) -> list[LoopVar]:
    return [each for var in among for each in (new if var == old else [var])]


def remove_divisions(nest: Nest) -> Nest:
    """Splits a variable into two digits wherever a reshape would otherwise divide it."""
    while found := divisible_var(nest.indices(), [*nest.rows, *nest.sweep]):
        var, low = found
        digits = LoopVar(f"{var}h", var.size // low), LoopVar(f"{var}l", low)
        value = as_index(digits[0]) * low + as_index(digits[1])
        nest = nest.substitute({var: value}, _swap(nest.rows, var, digits), _swap(nest.sweep, var, digits))
    return nest


def collapse(nest: Nest) -> Nest:
    """Makes one loop of those that every access steps through as if they were one."""
    sums = {*nest.indices()}
    sums |= {atom.inner for index in tuple(sums) for atom in index.atoms() if isinstance(atom, Div | Mod | Ramp)}
    groups: AxisGroups[LoopVar] = AxisGroups()
    for outer, inner in (*itertools.pairwise(nest.rows), *itertools.pairwise(nest.sweep)):
        if all(each.terms.get(outer, 0) == each.terms.get(inner, 0) * inner.size for each in sums):
            groups.join(outer, inner)
    values: dict[LoopVar, Index] = {}
    joined: list[list[LoopVar]] = [[], []]
    for old, new in zip((nest.rows, nest.sweep), joined, strict=True):
        for run in groups.split(old):
            new.append(LoopVar(run[-1].name, count([var.size for var in run])))
            values |= dict.fromkeys(run, Index()) | {run[-1]: as_index(new[-1])}
    return nest if sum(map(len, joined)) == len(values) else nest.substitute(values, *joined)


def part(nest: Nest, var: LoopVar, start: Size, stop: Size) -> Nest:
    """Just these steps of one row variable."""
    new = LoopVar(var.name, stop - start)
    return nest.substitute({var: as_index(new) + start}, _swap(nest.rows, var, [new] * (new.size != 1)), nest.sweep)


def trimmed(nest: Nest, var: LoopVar, vector: LoopVar) -> tuple[Nest, Index | None]:
    """If every fold ignores the steps of `var` from some point on, the nest without that test, and that point."""
    bodies = {}
    for each in (each for level in nest.levels for each in level):
        body = each.args[0]
        if body.op is not MicroOp.SELECT or body.args[2] is not graph.identity(each.arg[0], each.dtype):
            return nest, None
        bodies[body] = body.args[1]
    test, *others = {body.args[0] for body in bodies}
    if others or test.op is not MicroOp.TEST or len(test.indices) > 1 or test.indices[0].slope(var) != -1:
        return nest, None
    end = test.indices[0] + as_index(var) + 1
    return (nest.replacing(bodies), end) if end.linear and end.vars <= {*nest.rows} - {vector} else (nest, None)


def unroll(nest: Nest, var: LoopVar) -> Nest:
    """Writes out every step of one loop, whose size must be static."""
    sweep = _swap(nest.sweep, var, ())

    def copies(node: GraphNode) -> list[GraphNode]:
        return [graph.substitute([node], {var: as_index(step)})[0] for step in range(var.size)]

    def inside_folds(node: GraphNode) -> GraphNode:
        if node.op is MicroOp.FOLD and var in node.arg[1]:
            return fold(node.arg[0], sweep, graph.combine(node.arg[0], copies(node.args[0]), graph.ACCUMULATE))
        return node

    stores: list[Write] = []
    for store, value in zip(
        nest.stores, graph.rewrite([each.value for each in nest.stores], inside_folds), strict=True
    ):
        if var in store.address.vars:
            pairs = zip(copies(store.target), copies(value), strict=True)
            stores += [replace(store, address=target.indices[0], value=each) for target, each in pairs]
        else:
            stores.append(replace(store, value=value))
    return Nest(tuple(_swap(nest.rows, var, ())), tuple(sweep), tuple(stores))
