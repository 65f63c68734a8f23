"""Writes to parts of an argument that an operator goes on to read, as with a model's cache of keys.

A write makes a graph for the whole array, which other work fuses with. An operator needs its operands in memory,
though, and would get a copy of it all. As scatters, the same writes happen in place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.indices import Index
from ckw.fusion.graph.scatters import scatter
from ckw.ir.sizes import magnitude

# A smaller array is copied in about the time of the launch that this would add.
_LEAST_ELEMENTS = 2**12


class Patch(NamedTuple):
    """An array as it was `before`, with `values` put `at` places that all differ."""

    before: GraphNode
    values: GraphNode
    at: tuple[Index, ...]


def operands(roots: Sequence[GraphNode]) -> set[GraphNode]:
    """The arrays that operators read, themselves or through views."""
    given = [each for node in graph.postorder(roots) if node.op is MicroOp.CALL for each in node.args[1:]]
    return {*graph.postorder(given, (), lambda node: node.args[:1] if node.op is MicroOp.REINDEX else ())}


def as_scatters(
    source: GraphNode, contents: GraphNode, patches: Mapping[GraphNode, Patch], read: set[GraphNode]
) -> dict[GraphNode, GraphNode]:
    """An equal scatter for each stage on the way from an input to its last contents, or none if that would not pay."""
    stages = {}
    while contents in patches and contents not in stages:
        stages[contents], contents = patches[contents], patches[contents].before
    written, size = sum(magnitude(each.values.size) for each in stages.values()), magnitude(source.size)
    if contents is not source or read.isdisjoint(stages) or size < _LEAST_ELEMENTS or written >= size:
        return {}
    return {node: scatter(*patch) for node, patch in stages.items()}
