"""An operator's implementations, and the choice among them for each call in a graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckw.errors import ArgumentError, Error
from ckw.fusion import graph
from ckw.fusion.graph import DType, Node, Op, Shape, layouts
from ckw.fusion.graph.indices import address, axis_vars
from ckw.fusion.graph.shapes import c_strides, is_static
from ckw.fusion.lowering.nests import Buffer, Invocation, Nest, Place, call_nest
from ckw.fusion.lowering.schedule import Choose
from ckw.ir.dimension import dimension
from ckw.ir.sizes import (
    Assumptions,
    NeedsSizeError,
    Size,
    Symbolic,
    current,
    example,
    implied,
    proven,
    rely_on,
    tentatively,
)
from ckw.writer.api import Target

DEFINITION = "definition"
Guards = tuple[Symbolic, ...]
# Writes a call into a kernel that is thrown away.
Rehearse = Callable[[Nest, Target], None]
# Where a rehearsal's arrays start, which leaves room for negative strides.
_FAR = 2**46
# For each node, whether the inputs behind it are constants: True, False, both or neither.
Origins = dict[Node, set[bool]]


def _call_users(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    return function(*args, **options)


@dataclass(frozen=True)
class Operand:
    """What an implementation knows of an input or the output before it is chosen. Strides are in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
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
    takes_empty: bool = False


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
    required: frozenset[Symbolic] = frozenset()  # The guards on described sizes that hold once it has been defined.

    def __repr__(self) -> str:
        return f"{self.name}{self.kinds}{self.forced}"

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """One for each input, given one for each that is not None."""
        remaining = iter(values)
        return [None if kind == "none" else next(remaining) for kind in self.kinds]


@dataclass(frozen=True, eq=False)
class Choice:
    """The `arg` of a CALL that is settled. Its operands are then just the inputs."""

    label: str
    call: Call
    implementation: Implementation = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)


def view_of(node: Node, strides: Mapping[Node, Shape]) -> tuple[Node, Shape, Size]:
    """The array in memory that this one is a view of, and its strides and offset there."""
    chain = []
    while node.op is Op.REINDEX and layouts.viewed(strides[node.args[0]], node.shape, node.indices) is not None:
        chain.append(node)
        node = node.args[0]
    steps = strides[node] if node.op is Op.INPUT else layouts.dense(node.shape, strides[node])
    offset: Size = 0
    for each in reversed(chain):
        at = address(each.indices, steps, offset)
        usual = zip(axis_vars(each.shape), c_strides(each.shape), strict=True)
        steps, offset = (
            tuple(at.terms.get(var, 0) if var.size not in (0, 1) else step for var, step in usual),
            at.constant,
        )
    return node, steps, offset


def _seen(operand: Operand, convert: Callable[[Any], Any]) -> Operand:
    return replace(operand, shape=tuple(map(convert, operand.shape)), strides=tuple(map(convert, operand.strides)))


class _Questions:
    """Puts a call to its operator's functions, with each size converted."""

    def __init__(self, call: Call, operands: Sequence[Operand], convert: Callable[[Any], Any]) -> None:
        *inputs, self._out = (_seen(each, convert) for each in operands)
        self._inputs = call.spread(inputs)
        self.options = _call_users(call.normalise, *self._inputs, **call.options) if call.normalise else call.options

    def ask(self, question: Any) -> Any:
        return _call_users(question, *self._inputs, out=self._out, **self.options) if callable(question) else question


def _stays_filled(size: Size, out: Operand) -> bool:
    """Whether an input's axis can be empty only if the result is."""
    return proven(size - 1) or any(proven(size - each) or each % size == 0 for each in out.shape)


def _rehearsal(
    call: Call, chosen: Implementation, inputs: Sequence[Node], operands: Sequence[Operand], options: Any
) -> Nest:
    def place(slot: int, operand: Operand) -> Place:
        return Place(Buffer("x", operand.dtype, 0, slot), operand.shape, operand.strides, _FAR)

    given: list[Place | Node | None] = []
    for slot, (kind, each, operand) in enumerate(
        zip(call.kinds, call.spread(inputs), call.spread(operands), strict=True)
    ):
        is_parameter = kind == "number" and each.op is not Op.CONST
        given.append(
            place(slot, operand)
            if kind == "array"
            else graph.make(Op.SCALAR, each.dtype, (), arg=slot)
            if is_parameter
            else each
        )
    out = operands[-1]
    return call_nest(Invocation("", chosen, tuple(given), options, out.shape, out.dtype), place(len(given), out))


def _needs_nothing(work: Callable[[], Any], call: Call, operands: Sequence[Operand]) -> bool:
    """Whether it says yes, and asks no more of described sizes than has been required already."""
    granted: set[Size] = {*call.required, *(size for each in operands for size in each.shape)}
    with Assumptions(current().examples, described=True) as own:
        try:
            return bool(work()) and implied(own.guards, granted)
        except NeedsSizeError:
            return False
        except Error:
            if implied(own.guards, granted):
                raise
            return False


def choice_name(label: str) -> str:
    """That of the choice among a call's implementations."""
    return "_".join(filter(None, (label, "implementation")))


def _is_constant(array: Node, origins: Origins) -> bool:
    for node in graph.postorder([array], origins):
        own = {node.arg.constant} if node.op is Op.INPUT else set()
        origins[node] = own.union(*(origins[each] for each in node.args))
    return bool(array.shape) and origins[array] == {True}


def _ranked(
    node: Node,
    inputs: Sequence[Node],
    strides: dict[Node, Shape],
    origins: Origins,
    target: Target,
    limit: float,
    rehearse: Rehearse,
) -> tuple[dict[str, Guards], Mapping[str, Any]]:
    """The implementations that serve, the default first, each with its guards, and the options as they get them."""
    call: Call = node.arg
    layouts.infer(inputs, strides)

    def operand(each: Node, steps: Any, constant: bool) -> Operand:
        shape: Any = each.shape
        return Operand(shape, steps, each.dtype, constant, target)

    operands = [operand(each, view_of(each, strides)[1], _is_constant(each, origins)) for each in inputs]
    operands.append(operand(node, c_strides(node.shape), False))
    static = all(is_static((*each.shape, *each.strides)) for each in operands)

    def agrees(each: Implementation, exact: _Questions) -> bool:
        return bool(exact.ask(each.serves or True) and (limit == math.inf or exact.ask(each.workspace or 0) <= limit))

    def suits_all_sizes(each: Implementation) -> bool:
        exact = _Questions(call, operands, dimension)
        filled = each.takes_empty or all(_stays_filled(size, operands[-1]) for x in operands for size in x.shape)
        if serves := filled and agrees(each, exact):
            rehearse(_rehearsal(call, each, inputs, operands, exact.options), target)
        return serves

    serving = [
        each
        for each in call.implementations
        if (each.paths is None or not {*each.paths}.isdisjoint(target.paths))
        and (each.dtypes is None or inputs[0].dtype in each.dtypes)
    ]
    if not static and current().described:
        serving = [each for each in serving if _needs_nothing(functools.partial(suits_all_sizes, each), call, operands)]
    if not serving:
        return {DEFINITION: ()}, call.options
    exact = _Questions(call, operands, dimension)
    rough = exact if static else _Questions(call, operands, example)
    ranks: dict[str, tuple[float, Guards]] = {}
    for candidate in serving:
        serves, guards = tentatively(functools.partial(agrees, candidate, exact))
        if serves:
            ranks[candidate.name] = rough.ask(candidate.priority), guards
        else:  # So that it is asked again when it may say yes.
            rely_on(guards)
    ranks[DEFINITION] = 0, ()
    return {name: ranks[name][1] for name in sorted(ranks, key=lambda name: -ranks[name][0])}, exact.options


@dataclass
class Settled:
    """`chosen` has the candidates for each call, and the one that runs."""

    roots: list[Node]
    chosen: list[tuple[Call, list[str], str]]


def settle(roots: Sequence[Node], target: Target, choose: Choose, rehearse: Rehearse, workspace: float) -> Settled:
    """Gives each call its implementation, or puts its definition in its place."""
    calls = {node: at for at, node in enumerate(each for each in graph.postorder(roots) if each.op is Op.CALL)}
    origins: Origins = {}
    strides: dict[Node, Shape] = {}
    plans: dict[Node, tuple[Choice | None, Sequence[Node]]] = {}
    chosen = []

    def operands(node: Node) -> Sequence[Node]:
        if node.op is not Op.CALL:
            return node.args
        call: Call = node.arg
        label = f"{call.name}{calls[node]}" if len(calls) > 1 else ""
        inputs = node.args[1:]
        names, options = _ranked(node, inputs, strides, origins, target, workspace, rehearse)
        if len(names) == 1 or call.forced not in (None, *names):  # One may yet serve copies in C order.
            scattered = [view_of(each, strides)[1] != c_strides(each.shape) for each in inputs]
            inputs = tuple(graph.copy(each) if apart else each for each, apart in zip(inputs, scattered, strict=True))
            names, options = _ranked(node, inputs, strides, origins, target, workspace, rehearse)
        name = call.forced or choose(choice_name(label), *names)
        if name not in names:
            shapes = ", ".join(f"{each.dtype}{list(each.shape)}" for each in inputs)
            raise ArgumentError(
                f"implementation={name!r} of {call.name} does not serve {shapes} here; these do: {', '.join(names)}"
            )
        rely_on(names[name])
        chosen.append((call, [*names], name))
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
