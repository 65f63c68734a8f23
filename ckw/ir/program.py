"""A whole traced kernel."""

from __future__ import annotations

from dataclasses import dataclass

from ckw.errors import Location
from ckw.ir.arguments import Argument
from ckw.ir.node import Node
from ckw.ir.statements import Block, Buffer


@dataclass(frozen=True)
class Axis:
    """An id that runs from 0 to `count`, which the host can compute."""

    symbol: Node
    count: Node


@dataclass(frozen=True)
class Stage:
    """One launch. It has a `grid`, or `groups` of `items`: at most three axes each, the last varying fastest."""

    name: str
    body: Block
    grid: tuple[Axis, ...] = ()
    groups: tuple[Axis, ...] = ()
    items: tuple[Axis, ...] = ()

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.grid + self.groups + self.items


@dataclass(frozen=True)
class Requirement:
    condition: Node
    message: str
    location: Location


@dataclass(frozen=True)
class Program:
    """`in_place` has the (input, output) pairs that may be the very same array with no copy.

    With `contract`, any product of floats may fuse with a sum. Without it, only a MULADD may.
    """

    name: str
    arguments: tuple[Argument, ...]
    stages: tuple[Stage, ...]
    requirements: tuple[Requirement, ...] = ()
    in_place: frozenset[tuple[Buffer, Buffer]] = frozenset()
    contract: bool = False
