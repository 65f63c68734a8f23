"""Steps: the part of a computation that happens in order, because it loops, branches or calls the host.

A *variable* is memory that steps write: one of the call's inputs, or a further INPUT node in C order. Wherever a step
has a graph, its INPUT nodes mean what those variables hold as the step begins. No two variables overlap.

Counters and the symbols of `Let`s are *local* sizes. Each is fixed from its step to the end of the enclosing block. A
size that has one in it is never negative where it is a length, but may be 0. No step reaches outside an array, unless
an earlier `Check` has failed or the value is then not selected.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckw.fusion.graph.indices import Data, Index, as_index
from ckw.fusion.graph.nodes import GraphNode, cast, rewrite
from ckw.ir.sizes import Size, Symbol, symbols


@dataclass(frozen=True)
class Assign:
    """`target[at] = values`, as if all the values were computed first.

    `at` has a coordinate for each axis of the target, over the axes of the values, and names no element twice. Any
    `Data` in it is a scalar. Without `at` the target gets new contents. If their shape is not its own, as for an array
    that shrinks, then a `Let` makes it so before the next read.
    """

    target: GraphNode
    values: GraphNode
    at: tuple[Index, ...] | None = None


@dataclass(frozen=True)
class Let:
    """Names an integer, which is at least `symbol.lo` and at most `most`. Any `Data` in it is a scalar."""

    symbol: Symbol
    value: Index
    most: Size | None = None


@dataclass(frozen=True)
class Repeat:
    """Runs the body with `counter` at 0, 1 and so on below `count`, which may be negative, or else until a `Leave`.

    `name` is for people, such as "line 12". If it has a set of `private` variables, even an empty one, its iterations
    are independent: they may run in any order or at once, as long as each has its own copy of those. It then has no
    `Check` or `External` in it, and nothing leaves it. Several iterations may set one shared flag to True.
    """

    counter: Symbol
    count: Size | None
    body: Block
    name: str = ""
    private: frozenset[GraphNode] | None = None


@dataclass(frozen=True)
class Branch:
    """The condition is one bool. If it is a TEST, its indices are facts in the first block."""

    condition: GraphNode
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Scope:
    """A block that can be left early. One round a loop serves `break`, and one that is a loop's body `continue`."""

    label: int
    body: Block


@dataclass(frozen=True)
class Leave:
    """Goes on after the enclosing scope with this label."""

    label: int


@dataclass(frozen=True)
class Check:
    """If `wrong`, which is one bool, the call ends with `FailedError(number)`, and leaves its arguments unchanged."""

    wrong: GraphNode
    number: int


@dataclass(frozen=True)
class External:
    """Work that is not a graph's: a function on the host, or a user's kernel. Equal functions do equal work.

    It reads the operands and gives each of the `results`, which are variables, new contents. Their shapes may have
    local symbols that this step `names`. It is dropped if no result is used, unless it `has_effects`.
    """

    function: Callable[..., Any]
    operands: tuple[GraphNode, ...]
    results: tuple[GraphNode, ...]
    names: tuple[Symbol, ...] = ()
    has_effects: bool = False

    @property
    def name(self) -> str:
        return str(getattr(self.function, "name", "a function"))


Step = Assign | Let | Repeat | Branch | Scope | Leave | Check | External
Block = tuple[Step, ...]


class FailedError(Exception):
    """The `Check` with this number has failed. The front end knows which error that means."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def blocks(step: Step) -> tuple[Block, ...]:
    """Those directly inside it."""
    if isinstance(step, Branch):
        return step.then, step.otherwise
    return (step.body,) if isinstance(step, Repeat | Scope) else ()


def with_blocks(step: Step, inner: Sequence[Block]) -> Step:
    if isinstance(step, Branch):
        return replace(step, then=inner[0], otherwise=inner[1])
    return replace(step, body=inner[0]) if isinstance(step, Repeat | Scope) else step


def walk(block: Block) -> Iterator[Step]:
    """Every step at every depth, in the order of the text."""
    for step in block:
        yield step
        for inner in blocks(step):
            yield from walk(inner)


def graphs(step: Step) -> tuple[GraphNode, ...]:
    """The values that the step itself computes, not counting its blocks."""
    match step:
        case Assign(_, values, at):
            return (values, *(node for index in at or () for node in index.data))
        case Let(_, value):
            return value.data
        case Branch(condition) | Check(condition):
            return (condition,)
        case External(_, operands):
            return operands
    return ()


def targets(step: Step) -> tuple[GraphNode, ...]:
    """The variables that the step itself writes, not counting its blocks."""
    return (step.target,) if isinstance(step, Assign) else step.results if isinstance(step, External) else ()


def with_graphs(step: Step, nodes: Sequence[GraphNode]) -> Step:
    """With these in place of its `graphs`."""
    new = dict(zip(graphs(step), nodes, strict=True))

    def renewed(index: Index) -> Index:
        return index.substitute({Data(each): as_index(Data(new[each])) for each in index.data})

    match step:
        case Assign(target, _, at):
            return replace(step, values=cast(nodes[0], target.dtype), at=at and tuple(map(renewed, at)))
        case Let(_, value):
            return replace(step, value=renewed(value))
        case Branch():
            return replace(step, condition=nodes[0])
        case Check():
            return replace(step, wrong=nodes[0])
        case External():
            return replace(step, operands=tuple(nodes))
    return step


def renamed(block: Block, variables: Mapping[GraphNode, GraphNode]) -> Block:
    """With each of these variables in place of another, all at once."""

    def name(node: GraphNode) -> GraphNode:
        return variables.get(node, node)

    def one(step: Step) -> Step:
        step = with_graphs(step, rewrite(graphs(step), name))
        if isinstance(step, Assign):
            return replace(step, target=name(step.target))
        if isinstance(step, External):
            return replace(step, results=tuple(map(name, step.results)))
        if isinstance(step, Repeat) and step.private:
            step = replace(step, private=frozenset(map(name, step.private)))
        return with_blocks(step, [renamed(each, variables) for each in blocks(step)])

    return tuple(map(one, block))


def sizes_of(step: Step) -> list[Size]:
    """Those that the step itself needs, besides the ones in its graphs."""
    match step:
        case Assign(target, _, at) if at is not None:
            return [*target.shape, *(size for index in at for size in index.sizes())]
        case Let(_, value, most):
            return [*value.sizes(), *[most] * (most is not None)]  # type: ignore[list-item]
        case Repeat(_, count) if count is not None:
            return [count]
        case External(_, _, results, names):
            return [size for each in results for size in each.shape if not {*symbols([size])} & {*names}]
    return []
