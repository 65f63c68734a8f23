"""Spells the host's expressions in C99, for exported kernels. Integers are int64_t and floats are double."""

from __future__ import annotations

import math

from ckw.cl.syntax import NARROW_NAMES
from ckw.errors import LimitError
from ckw.ir.node import Node, postorder
from ckw.ir.ops import ALIASES, CHECKED, Op
from ckw.ir.types import BOOL, F32, F64, INDEX, U64, Type

_FORMS = {
    Op.ADD: "{0} + {1}", Op.SUB: "{0} - {1}", Op.MUL: "{0} * {1}", Op.DIV: "{0} / {1}", Op.NEG: "-{0}",
    Op.FLOORDIV: "ckw_floor_divide({0}, {1})", Op.MOD: "ckw_remainder({0}, {1})",
    Op.MIN: "{0} < {1} || {0} != {0} ? {0} : {1}", Op.MAX: "{0} > {1} || {0} != {0} ? {0} : {1}",
    Op.AND: "{0} & {1}", Op.OR: "{0} | {1}", Op.XOR: "{0} ^ {1}", Op.NOT: "~{0}",
    Op.SHL: "(uint64_t){0} << ({1} & 63)", Op.SHR: "{0} >> ({1} & 63)",
    Op.LT: "{0} < {1}", Op.LE: "{0} <= {1}", Op.EQ: "{0} == {1}", Op.NE: "{0} != {1}",
    Op.SELECT: "{0} ? {1} : {2}", Op.CAST: "{0}", Op.MULADD: "{0} * {1} + {2}",
}  # fmt: skip
_PYTHON_FORMS = {
    "power": "llround(pow({0}, {1}))",
    "left_shift": "{0} * ((int64_t)1 << {1})",
    "right_shift": "{0} >> {1}",
}
_INTEGER_FORMS = {Op.MIN: "{0} < {1} ? {0} : {1}", Op.MAX: "{0} > {1} ? {0} : {1}"}


def host_type(type: Type) -> str:
    """The type in which a caller gives a number. A narrow float is given as a float."""
    if type.kind == "c":
        return f"cl_{host_type(type.part)}2"
    if type.kind == "f":
        return "double" if type is F64 else "float"
    return "uint8_t" if type is BOOL else f"{type.dtype.name}_t"


def _literal(node: Node) -> str:
    value = node.arg
    if node.type.kind != "f":
        return "INT64_MIN" if value == INDEX.lo else f"({value})" if value < 0 else f"{value}{'u' * (value > INDEX.hi)}"
    return f"({value!r})" if math.isfinite(value) else "NAN" if math.isnan(value) else f"({'-' * (value < 0)}INFINITY)"


class HostCode:
    """Straight-line C: `definitions` has (type, name, value), and `checks` the conditions that a launch needs."""

    def __init__(self, leaves: dict[Node, str]) -> None:
        self._names = dict(leaves)
        self.definitions: list[tuple[str, str, str]] = []
        self.checks: list[tuple[str, str]] = []

    @property
    def types(self) -> set[Type]:
        return {node.type for node in self._names}

    def __call__(self, root: Node) -> str:
        names = self._names
        for node in postorder([root], names):
            if node.op is Op.CONST:
                names[node] = _literal(node)
            elif node.op in ALIASES:
                names[node] = names[node.args[0]]
            else:
                value = self._value(node, [names[operand] for operand in node.args])
                names[node] = f"ckw_{len(self.definitions)}"
                wide = "double" if node.type.kind == "f" else "uint64_t" if node.type is U64 else "int64_t"
                if node.type.kind == "f" and node.op is Op.MUL:  # GCC would fuse it with a sum, whatever pragmas say.
                    wide = f"volatile {wide}"
                self.definitions.append((wide, names[node], value))
        return names[root]

    def _value(self, node: Node, operands: list[str]) -> str:
        type = node.type
        if node.op is Op.CALL and type.kind == "f" and node.lanes == 1:
            text = ("1 / sqrt({0})" if node.arg.name == "rsqrt" else f"{node.arg.name}({', '.join(operands)})").format(
                *operands
            )
        elif node.op is Op.CALL and type is INDEX:
            text = _PYTHON_FORMS[node.arg.name].format(*operands)
        elif node.op is Op.PART:
            text = f"{operands[0]}.s[{node.arg}]"
        elif node.op not in _FORMS or node.lanes > 1:
            raise LimitError(f"{node!r} is computed on the host and has no form in C; pass it as a scalar argument")
        elif node.op is Op.NOT and type is BOOL:
            text = f"!{operands[0]}"
        else:
            text = ({} if type.kind == "f" else _INTEGER_FORMS).get(node.op, _FORMS[node.op]).format(*operands)
        if node.op is Op.CAST and node.arg == CHECKED:
            limits = f"{text} >= 0" if type is U64 else f"{text} == ({host_type(type)}){text}"
            self.checks.append((limits, f"the integer must fit in {type}"))
        if type.computed is F32:
            return f"ckw_round_{NARROW_NAMES[type]}({text})" if type.is_narrow else f"(float)({text})"
        return f"({host_type(type)})({text})" if type.is_integer and type is not INDEX else text
