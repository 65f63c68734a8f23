"""Runs a reindex backwards: for each element of the source, which elements of the result came from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckw.fusion.graph import nodes as graph
from ckw.fusion.graph import shapes
from ckw.fusion.graph.indices import Index, LoopVar, as_index, axes, axis_vars, divisible_var, within
from ckw.fusion.graph.nodes import GraphNode, Shape
from ckw.fusion.graph.scatters import ADD, scatter
from ckw.ir.sizes import Size, magnitude
from ckw.ir.types import computed_dtype

# Trying this many candidates for each element beats adding atomically, and gives the same bits every time.
_MAX_SEARCH = 16


@dataclass(frozen=True)
class Preimage:
    """`coordinates` and `tests` are over `shape`: the source's axes, then one for each variable that is left free."""

    shape: Shape
    coordinates: list[Index]
    tests: list[Index]
    searched: Size  # How many candidates are tried for an element because an equation could not be solved.


def preimage(source: Shape, shape: Shape, coordinates: Sequence[Index]) -> Preimage:
    """Solves `coordinates = the source's axes` for the result's axes, one variable at a time."""
    free = [var for var in axis_vars(shape, "u") if var.size not in (0, 1)]
    solution = [as_index(var) for var in axis_vars(shape, "u")]
    renamed = dict(zip(axis_vars(shape), solution, strict=True))
    equations = [each.substitute(renamed) - at for each, at in zip(coordinates, axes(source), strict=True)]
    tests: list[Index] = []

    def assign(var: LoopVar, value: Index) -> None:
        free.remove(var)
        for each in (solution, equations, tests):
            each[:] = [index.substitute({var: value}) for index in each]

    while found := divisible_var(equations, free):
        var, low = found
        digits = LoopVar(f"{var}h", var.size // low), LoopVar(f"{var}l", low)
        free += digits
        assign(var, as_index(digits[0]) * low + as_index(digits[1]))
    searched: set[LoopVar] = set()
    while equations:
        equation = equations.pop(0)
        if options := [var for var in free if equation.slope(var) not in (None, 0)]:
            var = max(options, key=lambda var: (not isinstance(var.size, int), magnitude(var.size)))
            factor = equation.terms[var]
            rest = (as_index(var) * factor - equation) * (1 if factor > 0 else -1)
            tests += [-(rest % abs(factor)), rest, (var.size - 1) * abs(factor) - rest]
            assign(var, rest // abs(factor))
        else:
            tests += [equation, -equation]
            searched |= equation.vars
    whole = (*source, *(var.size for var in free))
    final = dict(zip(free, axes(whole)[len(source) :], strict=True))
    return Preimage(
        whole,
        [each.substitute(final) for each in solution],
        [each.substitute(final) for each in tests],
        shapes.count([var.size for var in free if var in searched]),
    )


def transpose(node: GraphNode, values: GraphNode) -> GraphNode:
    """For each element of a reindex's source, the sum of the `values` that it went to."""
    source = node.args[0].shape
    if 0 in node.shape:
        return graph.const(0, values.dtype, source)
    if node.arg == "reshape":
        return graph.reshape(values, source)
    if node.arg == "conform":
        return graph.conform(values, source)
    if not any(index.data for index in node.indices):
        found = preimage(source, node.shape, node.indices)
        if isinstance(found.searched, int) and found.searched <= _MAX_SEARCH:
            picked = graph.reindex(values, found.shape, found.coordinates)
            wanted = graph.select(graph.test(found.shape, found.tests), picked, graph.const(0, values.dtype))
            return graph.reduce("sum", graph.broadcast(wanted, found.shape), range(len(source), len(found.shape)))
    wide = graph.cast(values, computed_dtype(values.dtype))
    wanted = inside(source, node.shape, node.indices)
    return graph.cast(scatter(graph.const(0, wide.dtype, source), wide, node.indices, ADD, wanted), values.dtype)


def inside(source: Shape, shape: Shape, coordinates: Sequence[Index]) -> GraphNode:
    """Which elements of a reindex's result lie inside its source."""
    return graph.test(shape, within(coordinates, source))
