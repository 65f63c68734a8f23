"""Statements: everything that has an effect or depends on when it runs. Each symbol is defined by one statement."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from ckw.errors import Location
from ckw.ir.node import IN_TILE, TRUE, Node
from ckw.ir.types import Type

Space = Literal["global", "local", "private", "image"]


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory. `argument` is the position of the tensor argument; the others have a `size` in elements.

    Once a complex tensor has been separated, each of its own elements is two `parts`, which are elements of the buffer.
    """

    name: str
    type: Type
    space: Space
    argument: int | None = None
    size: Node | None = None
    alignment: int = 16
    parts: int = 1


@dataclass(eq=False)
class Variable:
    type: Type
    lanes: int
    hint: str | None = None


class Alias(Variable):
    """A variable that is set only where it is declared. The simplifier puts that value in place of its reads."""


@dataclass(frozen=True, eq=False)
class Access:
    """The lanes of `offset` (in elements; for an image, the pixel's x and y) for which `mask` holds.

    `interior` is advice: a scalar condition, usually true, under which the access gets simpler. A `contiguous`
    access has a scalar offset, that of its first lane.
    """

    buffer: Buffer
    offset: Node
    lanes: int
    mask: Node = TRUE
    interior: Node = TRUE
    contiguous: bool = False
    location: Location | None = None


@dataclass(frozen=True, eq=False)
class Load:
    symbol: Node
    access: Access
    fill: Node


@dataclass(frozen=True, eq=False)
class Store:
    access: Access
    value: Node
    stream: bool = False  # Advice to bypass the caches.


@dataclass(frozen=True, eq=False)
class Prefetch:
    buffer: Buffer
    offset: Node

    def map(self, change: Callable[[Node], Node]) -> Prefetch:
        return Prefetch(self.buffer, change(self.offset))


@dataclass(frozen=True, eq=False)
class Atomic:
    """The `value` of a "compare_exchange" has two lanes: what it expects, and what it puts in."""

    symbol: Node
    kind: str
    access: Access
    value: Node


@dataclass(frozen=True, eq=False)
class Read:
    """A snapshot of a variable."""

    symbol: Node
    variable: Variable


@dataclass(frozen=True, eq=False)
class Assign:
    variable: Variable
    value: Node
    declares: bool = False


@dataclass(frozen=True, eq=False)
class If:
    condition: Node
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True, eq=False)
class Loop:
    """Counts up: `step` is positive wherever `start < stop`."""

    symbol: Node
    start: Node
    stop: Node
    step: Node
    body: Block
    unroll: int | None = None
    peel: bool = False  # Advice to give each of its edges a copy of its own.


@dataclass(frozen=True, eq=False)
class Forever:
    body: Block


@dataclass(frozen=True, eq=False)
class Jump:
    kind: Literal["break", "continue", "return"]


@dataclass(frozen=True, eq=False)
class Barrier:
    """All work-items of a group must reach it. Unless it `waits`, that is all it says, and it leaves no code."""

    location: Location
    waits: bool = True


@dataclass(frozen=True, eq=False)
class Assume:
    """A fact for the rest of the block. With a `complaint` it must first be proven, or that is the author's error."""

    condition: Node
    complaint: tuple[str, Location] | None = None


@dataclass(frozen=True, eq=False)
class Comment:
    text: str


@dataclass(frozen=True, eq=False)
class Print:
    """Text and scalars."""

    parts: tuple[str | Node, ...]

    def map(self, change: Callable[[Node], Node]) -> Print:
        return Print(tuple(change(part) if isinstance(part, Node) else part for part in self.parts))


@dataclass(frozen=True)
class Pointer:
    """The address of element `node` of a buffer."""

    buffer: Buffer
    node: Node
    writable: bool


@dataclass(frozen=True)
class Value:
    node: Node
    lanes: int


@dataclass(frozen=True, eq=False)
class Raw:
    """The author's own OpenCL C. It may read and write its variables and whatever its pointers allow."""

    parts: tuple[str | Value | Variable | Pointer, ...]
    location: Location

    def map(self, change: Callable[[Node], Node]) -> Raw:
        parts = (replace(p, node=change(p.node)) if isinstance(p, Value | Pointer) else p for p in self.parts)
        return replace(self, parts=tuple(parts))


@dataclass(frozen=True, eq=False)
class Intrinsic(Raw):
    """A call of the helper for some instruction of a device. Its parts are the arguments; variables go by address.

    It is `uniform` if it leaves its variables the same in all work-items of the group.
    """

    helper: str
    type: Type
    lanes: int
    uniform: bool = False
    variant: str = ""  # Which form of the instruction, as its template knows them.
    folder: str = "gpu"  # That of its template.


Statement = (
    Load
    | Store
    | Prefetch
    | Atomic
    | Read
    | Assign
    | If
    | Loop
    | Forever
    | Jump
    | Barrier
    | Assume
    | Comment
    | Print
    | Raw
)
Block = tuple[Statement, ...]
Place = Buffer | Variable


def operands(statement: Statement) -> tuple[Node, ...]:
    """The expressions that the statement itself evaluates."""
    match statement:
        case Load(_, access, value) | Store(access, value) | Atomic(_, _, access, value):
            return access.offset, access.mask, value
        case Assign(_, value) | If(value) | Assume(value) | Prefetch(_, value):
            return (value,)
        case Loop(_, start, stop, step):
            return start, stop, step
        case Print(items):
            return tuple(item for item in items if isinstance(item, Node))
        case Raw(parts):
            return tuple(part.node for part in parts if isinstance(part, Value | Pointer))
    return ()


def advice(statement: Statement) -> tuple[Node, ...]:
    """The expressions that it holds only for the optimiser."""
    return (statement.access.interior,) if isinstance(statement, Load | Store | Atomic) else ()


def blocks(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, If):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, Loop | Forever) else ()


def with_blocks(statement: Statement, new: Sequence[Block]) -> Statement:
    """The statement with these in place of its `blocks`."""
    if isinstance(statement, If):
        return replace(statement, then=new[0], otherwise=new[1])
    return replace(statement, body=new[0]) if isinstance(statement, Loop | Forever) else statement


def walk(block: Block) -> Iterator[Statement]:
    """Every statement, nested ones included, in program order."""
    stack = list(block[::-1])
    while stack:
        statement = stack.pop()
        yield statement
        for inner in blocks(statement)[::-1]:
            stack += inner[::-1]


def defined(statement: Statement) -> Node | None:
    return statement.symbol if isinstance(statement, Load | Atomic | Read | Loop) else None


def reads(statement: Statement) -> tuple[Place, ...]:
    match statement:
        case Load(_, access) | Atomic(_, _, access):
            return (access.buffer,)
        case Read(_, variable):
            return (variable,)
        case Raw(parts):
            return tuple(p.buffer if isinstance(p, Pointer) else p for p in parts if isinstance(p, Pointer | Variable))
    return ()


def writes(statement: Statement) -> tuple[Place, ...]:
    match statement:
        case Store(access) | Atomic(_, _, access):
            return (access.buffer,)
        case Assign(variable):
            return (variable,)
        case Raw(parts):
            buffers = [part.buffer for part in parts if isinstance(part, Pointer) and part.writable]
            return (*buffers, *(part for part in parts if isinstance(part, Variable)))
    return ()


def is_over_tile(statement: Statement) -> bool:
    return isinstance(statement, Loop) and bool(statement.symbol.flags & IN_TILE)


def synchronises(statement: Statement) -> bool:
    """Whether the writes of other work-items may become visible here."""
    return isinstance(statement, Barrier | Raw | Atomic)


def breaks(body: Block, kinds: tuple[str, ...] = ("break",)) -> bool:
    """Whether a loop with this body has a `break` of its own, or a jump of another of these kinds."""
    return any(
        statement.kind in kinds
        if isinstance(statement, Jump)
        else isinstance(statement, If) and any(breaks(block, kinds) for block in blocks(statement))
        for statement in body
    )


def mapped(part: Any, change: Callable[[Node], Node], place: Callable[[Any], Any] = lambda part: part) -> Any:
    """A block with each expression changed, and then each use of memory placed."""
    if isinstance(part, Node):
        return change(part)
    if isinstance(part, tuple):
        return tuple(mapped(each, change, place) for each in part)
    if not isinstance(part, Statement | Access | Pointer | Value):
        return part
    part = replace(part, **{each.name: mapped(getattr(part, each.name), change, place) for each in fields(part)})
    return place(part) if isinstance(part, Access | Pointer | Prefetch) else part
