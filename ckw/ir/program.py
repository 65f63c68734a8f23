"""A whole traced kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ckw.errors import Location
from ckw.ir import build
from ckw.ir.arguments import Argument
from ckw.ir.node import Node, postorder
from ckw.ir.statements import Block, Buffer


@dataclass(frozen=True)
class Axis:
    """An id that runs from 0 to `count`, which the host can compute."""

    symbol: Node
    count: Node


@dataclass(frozen=True, eq=False)
class Bindings:
    """What one stage has for the placeholders in a body that it shares. By default it has its body to itself.

    `body` is one object for all that share it, and they all meet the `requirements`, which are over the placeholders.
    """

    body: object = field(default_factory=object)
    requirements: tuple[Requirement, ...] = ()
    buffers: Mapping[Buffer, Buffer] = field(default_factory=dict)
    numbers: Mapping[Node, Node] = field(default_factory=dict)

    def __bool__(self) -> bool:
        """Whether there are any placeholders."""
        return bool(self.buffers or self.numbers)

    def buffer(self, buffer: Buffer) -> Buffer:
        return self.buffers.get(buffer, buffer)

    def value(self, root: Node) -> Node:
        """An expression, with this stage's numbers in place of the placeholders."""
        new = dict(self.numbers)
        for node in postorder([root], new) if new else ():
            args = tuple(new[each] for each in node.args)
            new[node] = node if args == node.args else build.rebuild(node, args)
        return new.get(root, root)


@dataclass(frozen=True)
class Stage:
    """One launch. It has a `grid`, or `groups` of `items`: at most three axes each, the last varying fastest."""

    name: str
    body: Block
    grid: tuple[Axis, ...] = ()
    groups: tuple[Axis, ...] = ()
    items: tuple[Axis, ...] = ()
    bindings: Bindings = field(default_factory=Bindings)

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
