"""What Python drives. It is a block of steps, in which the work on arrays has been gathered into runs.

Its other steps compute nothing on the device. Their graphs are bare variables, or scalars that the `Host` can compute.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ckw.fusion.graph import GraphNode, steps
from ckw.fusion.graph.computation import Computation
from ckw.ir.sizes import Symbol


@dataclass(frozen=True)
class Run(steps.Scope):
    """Steps that become one kernel, which no jump leaves. Nothing outside needs what the `private` variables hold.

    It `has_status` if it has a `Check`, or must do nothing once an earlier one has failed.
    """

    private: frozenset[GraphNode] = frozenset()
    has_status: bool = False


def run_of(*body: steps.Step) -> Run:
    return Run(-1, body)


@dataclass(frozen=True)
class Swap:
    """All at once, the first variable of each pair gets the memory of the second."""

    pairs: tuple[tuple[GraphNode, GraphNode], ...]


# Steps, whose blocks may hold these two as well.
Tree = tuple[Any, ...]


@dataclass(frozen=True)
class Cut:
    """A computation as a tree, which leaves its results in the variables `results`.

    `status` holds 0, or 1 more than the number of the first `Check` that has failed on the device. `typical` has a
    value for each local symbol, and `examples` for the others too. If the call `may_fail` after it has written to an
    input, it has to work on a copy.
    """

    work: Computation
    tree: Tree
    results: tuple[GraphNode, ...]
    scalars: frozenset[GraphNode]  # The variables that are Python's own.
    status: GraphNode | None
    typical: Mapping[Symbol, int]
    examples: Mapping[Symbol, int]
    may_fail: bool


def driven(tree: Tree) -> Iterator[Any]:
    """Its steps at every depth, but not those inside a run."""
    for step in tree:
        yield step
        for inner in () if isinstance(step, Run) else steps.blocks(step):
            yield from driven(inner)
