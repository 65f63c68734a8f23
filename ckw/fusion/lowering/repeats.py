"""Finds the nests that differ only in their buffers and numbers, so that they can be written once."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckw.errors import ArgumentError
from ckw.fusion import graph
from ckw.fusion.graph import DType, GraphNode, MicroOp
from ckw.fusion.lowering.chains.gathering import Chain
from ckw.fusion.lowering.nests import Allocation, Nest, Place, load
from ckw.fusion.lowering.schedule import Schedule
from ckw.ir.sizes import Size
from ckw.runtime.values.keys import value_key

# For each buffer, the one that takes its place, and how much lower the addresses are there.
Moves = Mapping[Allocation, tuple[Allocation, Size]]


@dataclass(frozen=True)
class NestForm:
    """Nests with one `key` do the same work. `anchors` has the constant of each buffer's first address.

    Its buffers and `scalars` pair up, in order, with those of any other such nest.
    """

    key: Hashable
    anchors: dict[Allocation, Size]
    scalars: list[int]


_forms: weakref.WeakKeyDictionary[Nest, NestForm] = weakref.WeakKeyDictionary()


def form(nest: Nest) -> NestForm:
    if (found := _forms.get(nest)) is None:
        found = _forms[nest] = _form(nest)
    return found


def _form(nest: Nest) -> NestForm:
    nodes = _nodes(nest)
    operands = [each for each in (nest.call.inputs if nest.call else ()) if isinstance(each, Place)]
    anchors: dict[Allocation, Size] = {}
    for place in operands:
        anchors.setdefault(place.buffer, place.offset)
    for node in (each for each in nodes if each.op is MicroOp.LOAD):
        anchors.setdefault(node.arg, node.indices[0].constant)
    scalars = list(dict.fromkeys(node.arg for node in nodes if node.op is MicroOp.SCALAR))
    moves = {buffer: (_blank(slot, buffer.dtype), at) for slot, (buffer, at) in enumerate(anchors.items())}
    blank = moved(nest, moves, scalars)
    call = blank.call and replace(blank.call, name="", options=_options_key(blank.call.options))
    # Only numbers can be put in order with no guard, and `windows` has to order those that differ.
    # Nor can a window be narrowed where data decides the addresses.
    loose = {x.arg for x in nodes if x.op is MicroOp.LOAD and x.indices[0].data} | {*nest.writes * nest.scatters}
    symbolic = [
        None if type(at) is type(buffer.span) is int and buffer not in loose else (at, buffer.span)
        for buffer, at in anchors.items()
    ]
    return NestForm((blank.rows, blank.sweep, blank.stores, call, *symbolic), anchors, scalars)


@functools.cache
def _blank(slot: int, dtype: DType) -> Allocation:
    return Allocation(f"b{slot}", dtype, 0, slot)


def _options_key(options: Mapping[str, Any]) -> Any:
    try:
        return value_key(options)
    except ArgumentError:  # An operator's `options=` may give anything, and what has no key equals nothing else.
        return object()


def _nodes(nest: Nest) -> list[GraphNode]:
    numbers = [each for each in (nest.call.inputs if nest.call else ()) if isinstance(each, GraphNode)]
    return graph.postorder([*numbers, *nest.roots, *(store.target for store in nest.stores)])


def moved(nest: Nest, moves: Moves, scalars: Sequence[int]) -> Nest:
    """The same work on other buffers, with each of these scalars renumbered by its position among them."""
    new: dict[GraphNode, GraphNode] = {}
    for node in _nodes(nest):
        made = graph.rebuild(node, new)
        if node.op is MicroOp.LOAD:
            buffer, lower = moves[node.arg]
            made = load(buffer, made.indices[0] - lower if lower != 0 else made.indices[0])
        elif node.op in (MicroOp.SCALAR, MicroOp.RESULT):
            made = graph.make(
                node.op, node.dtype, (), arg=scalars.index(node.arg) if node.op is MicroOp.SCALAR else None
            )
        new[node] = made

    def operand(each: Place | GraphNode | None) -> Place | GraphNode | None:
        if not isinstance(each, Place):
            return each and new[each]
        buffer, lower = moves[each.buffer]
        return replace(each, buffer=buffer, offset=each.offset - lower)

    stores = tuple(
        replace(each, buffer=new[each.target].arg, address=new[each.target].indices[0], value=new[each.value])
        for each in nest.stores
    )
    call = nest.call and replace(nest.call, inputs=tuple(map(operand, nest.call.inputs)))
    return Nest(nest.rows, nest.sweep, stores, call)


def windows(forms: Sequence[NestForm]) -> list[list[Place]]:
    """For each buffer of some equal nests, a flat part of it in each nest, in which they all have the same addresses.

    It reaches as far each way as all of them can, so it holds whatever they mean to touch, and nothing beyond a buffer.
    """
    found = []
    for anchors in zip(*(each.anchors.items() for each in forms), strict=True):
        before, after = min({at for _, at in anchors}), min({buffer.span - at for buffer, at in anchors})
        found.append([Place(buffer, (before + after,), (1,), at - before) for buffer, at in anchors])
    return found


def equal_steps(steps: Sequence[Schedule], given: Collection[str]) -> list[list[Schedule]]:
    """The groups of two or more that can be written once. A step with a choice of its own `given` stays apart."""
    owners = {name.rpartition("_")[0] for name in given}

    def has_own(step: Schedule) -> bool:
        if (call := step.nest.call) is None:
            return step.name in owners
        return any(name.startswith(f"{call.name}_{call.implementation.name}_") for name in given)

    outlines: dict[Hashable, list[Schedule]] = {}
    for step in (each for each in steps if not isinstance(each.nest, Chain)):
        outlines.setdefault((_outline(step.nest), step.along, step.down, step.unbounded), []).append(step)
    groups: dict[Hashable, list[Schedule]] = {}
    for outline, alike in outlines.items():
        for step in alike if len(alike) > 1 else ():
            if (group := groups.setdefault((outline, form(step.nest).key), [])) == [] or not has_own(step):
                group.append(step)
    return [group for group in groups.values() if len(group) > 1]


def _outline(nest: Nest) -> Hashable:
    """Quicker than a form, and enough to tell most nests apart."""
    return nest.rows, nest.sweep, len(nest.nodes), nest.call and nest.call.implementation
