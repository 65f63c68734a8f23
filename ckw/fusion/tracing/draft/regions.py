"""The stretches of a trace that may run any number of times, and the draft of their steps.

In a draft, graphs do not read variables but *versions* of them: one INPUT node for each stretch in which a variable
keeps its contents. So a graph means the same wherever it is used, and `placement` later stores what would be gone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ckw.errors import TraceError
from ckw.fusion.graph import GraphNode
from ckw.fusion.graph.steps import Step, blocks, with_blocks
from ckw.ir.sizes import Size


class Memory(Protocol):
    """What a draft needs of an array's `Storage`."""

    region: Region
    held: GraphNode | TraceError
    home: GraphNode | None
    is_in_memory: bool
    is_fixed: bool
    written: dict[Any, None]

    @property
    def is_input(self) -> bool: ...

    def changes(self, contents: GraphNode) -> Iterator[tuple[GraphNode, Any, Any]]: ...


@dataclass(frozen=True)
class Mark:
    """From here on, this is the version of its variable."""

    version: GraphNode


@dataclass(eq=False)
class Gap:
    """Room for steps that are known only later."""

    steps: list[Any] = field(default_factory=list)


Draft = Step | Mark | Gap


@dataclass(eq=False)
class Repeating:
    """What one pass over a loop's body has done with the arrays from before it.

    Each that it meets gets a version of its own, and `entries` has those with what the array held before the loop.
    Python has used the values of the `assumed` ones, which it does not get of those known to be `changing`.
    """

    count: Size | None
    changing: set[Memory]
    entries: dict[Memory, tuple[GraphNode, GraphNode]] = field(default_factory=dict)
    assumed: set[Memory] = field(default_factory=set)
    is_stale: bool = False  # It may have read an array as a constant that it went on to write.


@dataclass(eq=False)
class Region:
    """A side of a branch, a loop's body, or the whole function.

    `contents` has what arrays from further out hold here, or the error that reading one would be. `touched` has the
    Python state that has been changed here, with its values from before.
    """

    parent: Region | None = None
    repeating: Repeating | None = None
    steps: list[Draft] = field(default_factory=list)
    contents: dict[Memory, GraphNode | TraceError] = field(default_factory=dict)
    written: dict[Memory, None] = field(default_factory=dict)
    touched: dict[Any, Any] = field(default_factory=dict)
    named: dict[object, Any] = field(default_factory=dict)  # The sizes of its `Let`s, and its `Check`s.
    first_slot: int = 0  # The variables and versions that are made in it have lower ones.
    is_open: bool = True
    is_inlined: bool = False  # It has become part of its parent.

    @property
    def actual(self) -> Region:
        region = self
        while region.is_inlined and region.parent:
            region = region.parent
        return region

    def outwards(self) -> list[Region]:
        """Itself, and then those round it."""
        found = [self]
        while parent := found[-1].parent:
            found.append(parent.actual)
        return found


def flattened(draft: Sequence[Any]) -> Any:
    """A block with no gaps."""
    found: list[Any] = []
    for step in draft:
        found += (
            flattened(step.steps) if isinstance(step, Gap) else [with_blocks(step, [*map(flattened, blocks(step))])]
        )
    return tuple(found)
