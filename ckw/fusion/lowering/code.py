"""What a serial stage runs: nests, inside the loops and branches of the steps that they come from."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.steps import Leave, Scope, Step
from ckw.fusion.lowering.nests import Allocation, Nest
from ckw.ir.sizes import Symbol


@dataclass(frozen=True, eq=False)
class Control:
    """A step that is no `Assign`. `value` is its condition or, for a `Let`, an INDEX, as a scalar expression.

    An independent loop has a set of the buffers that each iteration needs its `own` copy of.
    """

    step: Step
    value: GraphNode | None = None
    blocks: tuple[Code, ...] = ()
    own: frozenset[Allocation] | None = None

    @functools.cached_property
    def reads(self) -> list[Allocation]:
        """Not counting its blocks."""
        return [x.arg for x in graph.postorder([self.value] if self.value else []) if x.op is MicroOp.LOAD]

    @property
    def writes(self) -> list[Allocation]:
        return []


class Shared(Control):
    """An independent loop whose iterations the members of a team divide among them."""


@dataclass(frozen=True, eq=False)
class Parts(Shared):
    """One whose iterations are the parts of a nest, each with this `length` for one of its loops."""

    length: Symbol | None = None


@dataclass(frozen=True, eq=False)
class Swap:
    """Two buffers change places, so that each holds what the other did."""

    first: Allocation
    second: Allocation

    @property
    def reads(self) -> list[Allocation]:
        return [self.first, self.second]

    writes = reads


Item = Nest | Control | Swap
Code = tuple[Item, ...]


def items(code: Iterable[Item]) -> Iterator[Item]:
    """Every one, at every depth."""
    for item in code:
        yield item
        for inner in item.blocks if isinstance(item, Control) else ():
            yield from items(inner)


def left_scopes(code: Code) -> set[int]:
    """The labels of the scopes round this code that it may leave."""
    steps = [item.step for item in items(code) if isinstance(item, Control)]
    return {x.label for x in steps if isinstance(x, Leave)} - {x.label for x in steps if isinstance(x, Scope)}
