"""An operator's implementations, and the choice among them for each call in a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckw.errors import ArgumentError
from ckw.fusion import graph
from ckw.fusion.graph import DType, Node, Op, Shape, layouts
from ckw.fusion.graph.indices import address, axis_vars
from ckw.fusion.lowering.schedule import Choose
from ckw.runtime.values.arguments import c_strides
from ckw.writer.api import Target

DEFINITION = "definition"


@dataclass(frozen=True)
class Operand:
    """What an implementation knows of an input or the output before it is chosen. Strides are in elements."""

    shape: Shape
    strides: Shape
    dtype: DType
    constant: bool
    target: Target

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Implementation:
    name: str
    write: Callable[..., Any]
    paths: Collection[str] | None = None
    dtypes: Collection[DType] | None = None
    serves: Callable[..., bool] | None = None
    workspace: Callable[..., int] | None = None
    priority: float | Callable[..., float] = 0


@dataclass(frozen=True)
class Call:
    """The `arg` of a CALL. `kinds` says of each input whether it is an "array", a "number" or "none"."""

    name: str
    implementations: tuple[Implementation, ...]
    kinds: tuple[str, ...]
    key: object  # Equal for equal options of one operator.
    options: Mapping[str, Any] = field(compare=False)
    forced: str | None = None
    normalise: Callable[..., Mapping[str, Any]] | None = None
    gradient: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return f"{self.name}{self.kinds}{self.forced}"

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """One for each input, given one for each that is not None."""
        remaining = iter(values)
        return [None if kind == "none" else next(remaining) for kind in self.kinds]


@dataclass(frozen=True)
class Choice:
    """The `arg` of a CALL that is settled. Its operands are then just the inputs."""

    label: str
    call: Call
    implementation: Implementation = field(repr=False)
    options: Mapping[str, Any] = field(repr=False, compare=False)


def view_of(node: Node, strides: Mapping[Node, Shape]) -> tuple[Node, Shape, int]:
    """The array in memory that this one is a view of, and its strides and offset there."""
    chain = []
    while node.op is Op.REINDEX and layouts.viewed(strides[node.args[0]], node.shape, node.indices) is not None:
        chain.append(node)
        node = node.args[0]
    steps, offset = strides[node] if node.op is Op.INPUT else layouts.dense(node.shape, strides[node]), 0
    for each in reversed(chain):
        at = address(each.indices, steps, offset)
        usual = zip(axis_vars(each.shape), c_strides(each.shape), strict=True)
        steps, offset = tuple(at.terms.get(var, 0) if var.size > 1 else step for var, step in usual), at.constant
    return node, steps, offset


def _ranked(
    node: Node, inputs: Sequence[Node], strides: dict[Node, Shape], target: Target, limit: float
) -> tuple[list[str], Mapping[str, Any]]:
    """The implementations that serve, the default first, and the options in the form that they get."""
    call: Call = node.arg
    layouts.infer(inputs, strides)
    operands = []
    for each in inputs:
        leaves = [leaf for leaf in graph.postorder([each]) if leaf.op is Op.INPUT] if each.shape else []
        constant = bool(leaves) and all(leaf.arg.constant for leaf in leaves)
        operands.append(Operand(each.shape, view_of(each, strides)[1], each.dtype, constant, target))
    out = Operand(node.shape, c_strides(node.shape), node.dtype, False, target)
    options = call.normalise(*call.spread(operands), **call.options) if call.normalise else call.options

    def ask(question: Any) -> Any:
        return question(*call.spread(operands), out=out, **options) if callable(question) else question

    ranks = {
        each.name: ask(each.priority)
        for each in call.implementations
        if (each.paths is None or not {*each.paths}.isdisjoint(target.paths))
        and (each.dtypes is None or inputs[0].dtype in each.dtypes)
        and ask(each.serves or True)
        and ask(each.workspace or 0) <= limit
    } | {DEFINITION: 0}
    return sorted(ranks, key=lambda name: -ranks[name]), options


@dataclass
class Settled:
    """`chosen` has the candidates for each call, and the one that runs."""

    roots: list[Node]
    chosen: list[tuple[Call, list[str], str]]


def settle(roots: Sequence[Node], target: Target, choose: Choose, workspace: float = math.inf) -> Settled:
    """Gives each call its implementation, or puts its definition in its place."""
    calls = [node for node in graph.postorder(roots) if node.op is Op.CALL]
    strides: dict[Node, Shape] = {}
    plans: dict[Node, tuple[Choice | None, Sequence[Node]]] = {}
    chosen = []

    def operands(node: Node) -> Sequence[Node]:
        if node.op is not Op.CALL:
            return node.args
        call: Call = node.arg
        label = f"{call.name}{calls.index(node)}" if len(calls) > 1 else ""
        inputs = node.args[1:]
        names, options = _ranked(node, inputs, strides, target, workspace)
        if names == [DEFINITION] or call.forced not in (None, *names):  # One may yet serve copies in C order.
            scattered = [view_of(each, strides)[1] != c_strides(each.shape) for each in inputs]
            inputs = tuple(graph.copy(each) if apart else each for each, apart in zip(inputs, scattered, strict=True))
            names, options = _ranked(node, inputs, strides, target, workspace)
        name = call.forced or choose("_".join(filter(None, (label, "implementation"))), *names)
        if name not in names:
            shapes = ", ".join(f"{each.dtype}{list(each.shape)}" for each in inputs)
            raise ArgumentError(
                f"implementation={name!r} of {call.name} does not serve {shapes} here; these do: {', '.join(names)}"
            )
        chosen.append((call, names, name))
        found = next((each for each in call.implementations if each.name == name), None)
        plans[node] = (Choice(label, call, found, options), inputs) if found else (None, node.args[:1])
        return plans[node][1]

    new: dict[Node, Node] = {}
    for node in graph.postorder(roots, (), operands):
        if node.op is Op.CALL:
            choice, args = plans[node]
            new[node] = (
                graph.make(Op.CALL, node.dtype, node.shape, [new[x] for x in args], choice)
                if choice
                else graph.copy(new[args[0]])
            )
        else:
            new[node] = graph.rebuild(node, new)
    return Settled([new[root] for root in roots], chosen)
