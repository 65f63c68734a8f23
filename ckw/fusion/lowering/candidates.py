"""Asks an operator's implementations which of them serve a call, and how well."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckw.errors import Error
from ckw.fusion import graph
from ckw.fusion.graph import DType, GraphNode, MicroOp
from ckw.fusion.graph.calls import DEFINITION, Implementation, OperatorCall
from ckw.fusion.graph.shapes import is_static
from ckw.fusion.lowering.nests import Allocation, Invocation, Nest, Place, call_nest
from ckw.ir import sizes
from ckw.ir.dimension import dimension
from ckw.ir.sizes import Size, Symbolic, proven
from ckw.runtime.guards import observed
from ckw.writer.api import Target

# Writes a call into a kernel that is thrown away.
Rehearse = Callable[[Nest, Target], None]
# Where a rehearsal's arrays start, which leaves room for negative strides.
_FAR = 2**46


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


@dataclass(frozen=True)
class Serving:
    """`guards` has those that serve, the default first, with what each needs. They get these `options`."""

    guards: dict[str, tuple[Symbolic, ...]]
    options: Mapping[str, Any]


def _seen(operand: Operand, convert: Callable[[Any], Any]) -> Operand:
    return replace(operand, shape=tuple(map(convert, operand.shape)), strides=tuple(map(convert, operand.strides)))


class _Questions:
    """Puts a call to its operator's functions, with each size converted."""

    def __init__(self, call: OperatorCall, operands: Sequence[Operand], convert: Callable[[Any], Any]) -> None:
        *inputs, self._out = (_seen(each, convert) for each in operands)
        self._inputs = call.spread(inputs)
        self.options = observed(call.normalise)(*self._inputs, **call.options) if call.normalise else call.options

    def ask(self, question: Any) -> Any:
        return observed(question)(*self._inputs, out=self._out, **self.options) if callable(question) else question

    def serves(self, each: Implementation, workspace: float) -> bool:
        fits = workspace == math.inf or not each.workspace
        return bool(self.ask(each.serves or True) and (fits or self.ask(each.workspace) <= workspace))


def _rough(size: Size) -> int:
    """Its example. An empty array reaches no implementation."""
    return size if isinstance(size, int) else sizes.example(size) or 1


def _stays_filled(size: Size, out: Operand) -> bool:
    """Whether an input's axis can be empty only if the result is."""
    return proven(size - 1) or any(proven(size - each) or each % size == 0 for each in out.shape)


def _rehearsal(
    call: OperatorCall, chosen: Implementation, inputs: Sequence[GraphNode], operands: Sequence[Operand]
) -> Nest:
    def place(slot: int, operand: Operand) -> Place:
        return Place(Allocation("x", operand.dtype, 0, slot), operand.shape, operand.strides, _FAR)

    def given(slot: int, kind: str, node: GraphNode, operand: Operand) -> Place | GraphNode | None:
        if kind == "number" and node.op is not MicroOp.CONST:
            return graph.make(MicroOp.SCALAR, node.dtype, (), arg=slot)
        return place(slot, operand) if kind == "array" else node

    count, out, options = len(call.kinds), operands[-1], _Questions(call, operands, dimension).options
    arguments = tuple(map(given, range(count), call.kinds, call.spread(inputs), call.spread(operands)))
    return call_nest(Invocation("", chosen, arguments, options, out.shape, out.dtype), place(count, out))


def _needs_nothing(work: Callable[[], bool], granted: set[Size]) -> bool:
    """Whether it says yes, and asks no more of described sizes than is granted."""
    with sizes.Assumptions(sizes.current().examples, described=True) as own:
        try:
            return work() and sizes.implied(own.guards, granted)
        except sizes.NeedsSizeError:
            return False
        except Error:
            if sizes.implied(own.guards, granted):
                raise
            return False


def candidates(
    call: OperatorCall, inputs: Sequence[GraphNode], operands: Sequence[Operand], rehearse: Rehearse, workspace: float
) -> Serving:
    """There is an operand for each input, and then one for the result."""
    out, lengths = operands[-1], [size for each in operands for size in each.shape]
    static = all(is_static((*each.shape, *each.strides)) for each in operands)

    def suits_all_sizes(each: Implementation) -> bool:
        filled = each.takes_empty or all(_stays_filled(size, out) for size in lengths)
        if serves := filled and _Questions(call, operands, dimension).serves(each, workspace):
            rehearse(_rehearsal(call, each, inputs, operands), out.target)
        return serves

    possible = [
        each
        for each in call.implementations
        if (each.paths is None or not {*each.paths}.isdisjoint(out.target.paths))
        and (each.dtypes is None or inputs[0].dtype in each.dtypes)
    ]
    if not static and sizes.current().described:
        granted: set[Size] = {*call.required, *lengths}
        possible = [each for each in possible if _needs_nothing(functools.partial(suits_all_sizes, each), granted)]
    if not possible:
        return Serving({DEFINITION: ()}, call.options)
    exact = _Questions(call, operands, dimension)
    rough = exact if static else _Questions(call, operands, _rough)
    ranks, needs = {}, {}
    for each in possible:
        serves, guards = sizes.tentatively(functools.partial(exact.serves, each, workspace))
        if serves:
            ranks[each.name], needs[each.name] = rough.ask(each.priority), guards
        else:  # So that it is asked again when it may say yes.
            sizes.rely_on(guards)
    if not ranks or call.meaning is None:
        ranks[DEFINITION], needs[DEFINITION] = 0, ()
    return Serving({name: needs[name] for name in sorted(ranks, key=lambda name: -ranks[name])}, exact.options)
