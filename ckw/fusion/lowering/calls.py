"""Gives each operator's call in a graph its implementation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckw.errors import ArgumentError
from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, Shape, layouts
from ckw.fusion.graph.calls import Implementation, OperatorCall
from ckw.fusion.graph.indices import address, axis_vars
from ckw.fusion.graph.shapes import c_strides
from ckw.fusion.lowering.candidates import Operand, Rehearse, Serving, candidates
from ckw.fusion.lowering.nests import Place
from ckw.fusion.lowering.schedule import Choose
from ckw.ir.sizes import Size, rely_on
from ckw.writer.api import Target

# For each node, whether the inputs behind it are constants: True, False, both or neither.
Origins = dict[GraphNode, set[bool]]


@dataclass(frozen=True, eq=False)
class SettledCall:
    """The `arg` of a CALL that is settled. Its operands are then just the inputs."""

    label: str
    call: OperatorCall
    implementation: Implementation
    options: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"Choice(label={self.label!r}, call={self.call!r})"  # Stored tuning results depend on this text.


def view_of(
    node: GraphNode, strides: Mapping[GraphNode, Shape], places: Mapping[GraphNode, Place] | None = None
) -> tuple[GraphNode, Shape, Size]:
    """The array in memory that this one is a view of, and its strides and offset there, once it has its place."""
    chain = []
    while node.op is MicroOp.REINDEX and layouts.viewed(strides[node.args[0]], node.shape, node.indices) is not None:
        chain.append(node)
        node = node.args[0]
    steps = strides[node] if node.op is MicroOp.INPUT else layouts.dense(node.shape, strides[node])
    steps = steps if places is None else places[node].strides
    offset: Size = 0
    for each in reversed(chain):
        at = address(each.indices, steps, offset)
        usual = zip(axis_vars(each.shape), c_strides(each.shape), strict=True)
        steps = tuple(at.terms.get(var, 0) if var.size not in (0, 1) else step for var, step in usual)
        offset = at.constant
    return node, steps, offset


def choice_name(label: str) -> str:
    """That of the choice among a call's implementations."""
    return "_".join(filter(None, (label, "implementation")))


def _is_constant(array: GraphNode, origins: Origins) -> bool:
    for node in graph.postorder([array], origins):
        own = {node.arg.constant} if node.op is MicroOp.INPUT else set()
        origins[node] = own.union(*(origins[each] for each in node.args))
    return bool(array.shape) and origins[array] == {True}


@dataclass
class Settled:
    """`chosen` has the candidates for each call, and the one that runs."""

    roots: list[GraphNode]
    chosen: list[tuple[OperatorCall, list[str], str]]


def settle(roots: Sequence[GraphNode], target: Target, choose: Choose, rehearse: Rehearse, workspace: float) -> Settled:
    """Gives each call its implementation, or puts its definition in its place."""
    calls = {node: at for at, node in enumerate(each for each in graph.postorder(roots) if each.op is MicroOp.CALL)}
    origins: Origins = {}
    strides: dict[GraphNode, Shape] = {}
    plans: dict[GraphNode, tuple[SettledCall | None, Sequence[GraphNode]]] = {}
    chosen = []

    def operand(node: GraphNode, steps: Any, constant: bool) -> Operand:
        shape: Any = node.shape
        return Operand(shape, steps, node.dtype, constant, target)

    def ranked(node: GraphNode, inputs: Sequence[GraphNode]) -> Serving:
        layouts.infer(inputs, strides)
        seen = [operand(each, view_of(each, strides)[1], _is_constant(each, origins)) for each in inputs]
        return candidates(node.arg, inputs, [*seen, operand(node, c_strides(node.shape), False)], rehearse, workspace)

    def operands(node: GraphNode) -> Sequence[GraphNode]:
        if node.op is not MicroOp.CALL:
            return node.args
        call: OperatorCall = node.arg
        label = f"{call.name}{calls[node]}" if len(calls) > 1 else ""
        inputs = node.args[1:]
        found = ranked(node, inputs)
        if len(found.guards) == 1 or call.forced not in (None, *found.guards):  # One may yet serve copies in C order.
            scattered = [view_of(each, strides)[1] != c_strides(each.shape) for each in inputs]
            inputs = tuple(graph.copy(each) if apart else each for each, apart in zip(inputs, scattered, strict=True))
            found = ranked(node, inputs)
        names = [*found.guards]
        name = call.forced or choose(choice_name(label), *names)
        if name not in names:
            shapes = ", ".join(f"{each.dtype}{list(each.shape)}" for each in inputs)
            raise ArgumentError(
                f"implementation={name!r} of {call.name} does not serve {shapes} here; these do: {', '.join(names)}"
            )
        rely_on(found.guards[name])
        chosen.append((call, names, name))
        written = next((each for each in call.implementations if each.name == name), None)
        plans[node] = (SettledCall(label, call, written, found.options), inputs) if written else (None, node.args[:1])
        return plans[node][1]

    new: dict[GraphNode, GraphNode] = {}
    for node in graph.postorder(roots, (), operands):
        if node.op is MicroOp.CALL:
            choice, args = plans[node]
            new[node] = (
                graph.make(MicroOp.CALL, node.dtype, node.shape, [new[x] for x in args], choice)
                if choice
                else graph.copy(new[args[0]])
            )
        else:
            new[node] = graph.rebuild(node, new)
    return Settled([new[root] for root in roots], chosen)
