"""The numbers that the host works out for a launch, spelled in a warm call's Python."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckw.ir.arguments import Argument, ScalarArgument
from ckw.ir.evaluate import evaluate
from ckw.ir.node import Node, const, postorder
from ckw.ir.ops import ALIASES, Op
from ckw.ir.types import BOOL, F32, F64, INDEX
from ckw.runtime.script import Script
from ckw.runtime.values.arguments import View, scalar_converter

_EXACT = {Op.ADD: "{} + {}", Op.SUB: "{} - {}", Op.MUL: "{} * {}", Op.NEG: "-{}"}
_ON_INTEGERS = {
    **_EXACT,
    # Python raises for a divisor of 0, and the call is then left to a plan.
    Op.FLOORDIV: "{} // {}",
    Op.MOD: "{} % {}",
    Op.MIN: "min({}, {})",
    Op.MAX: "max({}, {})",
    Op.LT: "{} < {}",
    Op.LE: "{} <= {}",
    Op.EQ: "{} == {}",
    Op.NE: "{} != {}",
    Op.SELECT: "{1} if {0} else {2}",
}
_FORMS = {INDEX: _ON_INTEGERS, BOOL: {Op.AND: "{} & {}", Op.OR: "{} | {}", Op.NOT: "not {}"}, F64: _EXACT}


def _form(node: Node) -> str | None:
    """Python's own spelling of an operation, if that means the same."""
    if node.lanes > 1 or not node.args or any(each.lanes > 1 for each in node.args):
        return None
    if node.op is Op.PART:
        return "{}.imag" if node.arg else "{}.real"
    if node.op is Op.SELECT and node.type.is_integer:
        return _ON_INTEGERS[Op.SELECT]
    return "{}" if node.op in ALIASES else _FORMS.get(node.args[-1].type, {}).get(node.op)


class _Interpreted:
    """Works out a node from its `parameters`. That is slow, and a loop's launches mostly repeat their numbers."""

    def __init__(self, node: Node) -> None:
        self._node, self.parameters = node, [each for each in postorder([node]) if each.op is Op.PARAM]
        self._last: tuple[bytes, Any] = b"", None

    def __call__(self, *values: Any) -> Any:
        bits, (last, result) = pickle.dumps(values), self._last  # Equality would take 0.0 for -0.0.
        if bits != last:
            known = {each: const(each.type, value).arg for each, value in zip(self.parameters, values, strict=True)}
            result = evaluate([self._node], known)[self._node]
            self._last = bits, result
        return result


class Numbers:
    """The arguments are in the variables a0, a1 and so on, and are of the same types as `values`."""

    def __init__(self, script: Script, arguments: Sequence[Argument], values: Sequence[Any]) -> None:
        self._script, self._arguments, self._values = script, arguments, values
        self._variables: dict[Node, str] = {}
        self._parameters: dict[Node, str] = {}
        self._views: dict[int, str] = {}

    def view(self, at: int) -> str:
        if at not in self._views:
            self._views[at] = self._script.let(self._script.call(View.of, f"a{at}"))
        return self._views[at]

    def offset(self, at: int) -> str:
        array = self._values[at]
        return f"{self.view(at)}.lead" if isinstance(array, np.ndarray) else f"a{at}.offset // {array.dtype.itemsize}"

    def value(self, root: Node) -> str:
        script = self._script
        for node in postorder([root], self._variables, lambda node: node.args if _form(node) else ()):
            if node.op is Op.CONST:
                self._variables[node] = script.name(node.arg)
            elif node.op is Op.PARAM and node.type.computed is not F32:
                self._variables[node] = self._parameter(node)
            elif form := _form(node):
                self._variables[node] = script.let(form.format(*map(self._variables.get, node.args)))
            else:
                interpret = _Interpreted(node)
                self._variables[node] = script.let(script.call(interpret, *map(self._parameter, interpret.parameters)))
        return self._variables[root]

    def _parameter(self, node: Node) -> str:
        """A float is not yet rounded to its type."""
        if node not in self._parameters:
            self._parameters[node] = self._read(node)
        return self._parameters[node]

    def _read(self, node: Node) -> str:
        script, at, axis = self._script, node.arg.argument, node.arg.axis
        if isinstance(argument := self._arguments[at], ScalarArgument):
            if node.type.kind == "f" and isinstance(self._values[at], float | np.floating):
                return f"a{at}" if type(self._values[at]) is float else script.let(f"float(a{at})")
            return script.let(script.call(scalar_converter(argument), f"a{at}"))
        if node.arg.kind == "dim":
            return script.let(f"a{at}.shape[{axis}]")
        return script.let(f"{self.view(at)}.strides[{axis}]" if node.arg.kind == "stride" else self.offset(at))

    def passed(self, node: Node) -> str:
        """As pyopencl packs it, which rounds a float32 itself."""
        if node.type.is_narrow:
            return self._script.let(self._script.call(node.type.bits, self.value(node)))
        if node.type is F32 and node.op is Op.PARAM:
            return self._parameter(node)
        return self.value(
            node.args[0] if node.type is F32 and node.op is Op.CAST and node.args[0].type is F64 else node
        )
