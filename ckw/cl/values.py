"""The C expression for each node of a stage, and the parameters that those come to need."""

from __future__ import annotations

from ckw.cl.code import UNARY, Expr
from ckw.cl.expressions import Speller, constant
from ckw.cl.narrow import Widths
from ckw.cl.syntax import type_name
from ckw.ir.node import DEVICE, IN_TILE, Node
from ckw.ir.ops import CHECKED, Op
from ckw.ir.types import BOOL, F64, I32, I64, INDEX, U8, Type

# Up to this depth, a place in a large tile reads better than a name for it would.
_SHORT_INDEX = 6


def is_parameter(node: Node) -> bool:
    """Whether the host computes this value.

    Besides declared parameters that covers whatever leaves float64 on the host's side, so that a Python float brings no
    double into the source, and conversions of Python ints, which the host checks.
    """
    if not node.flags or node.flags & DEVICE or node.lanes > 1:
        return False
    if node.op in (Op.PARAM, Op.HOISTED, Op.PART):
        return True
    return (node.op is Op.CAST and node.arg == CHECKED) or (node.type is not F64 and node.args[0].type is F64)


def storage(type: Type, lanes: int) -> Type:
    """The C type of a variable."""
    return I64 if type is INDEX else I32 if type is BOOL and lanes > 1 else type


class Values:
    def __init__(self, speller: Speller, widths: Widths) -> None:
        self._speller, self._widths = speller, widths
        self._exprs: dict[Node, Expr] = {}
        self.parameters: dict[Node, Expr] = {}
        self.types: set[Type] = set()

    def define(self, symbol: Node, type: Type | None = None) -> Expr:
        if type is None:
            type = self._widths.value(symbol) if symbol.type is INDEX else storage(symbol.type, symbol.lanes)
        self.types.add(type)
        leaf = self._exprs[symbol] = Expr(type, symbol.lanes, hint=symbol.hint, stem=symbol.arg, trivial=True)
        return leaf

    def stand_for(self, symbol: Node, read: Expr) -> None:
        """In place of a definition: the read is made where the symbol is used."""
        read.trivial, read.stem, read.traps = False, symbol.arg, True
        self._exprs[symbol] = read

    def __call__(self, root: Node) -> Expr:
        exprs, stack = self._exprs, [root]
        while stack:
            node = stack[-1]
            if node in exprs:
                stack.pop()
            elif is_parameter(node):
                exprs[stack.pop()] = self._parameter(node)
            elif waiting := [operand for operand in node.args[::-1] if operand not in exprs]:
                stack += waiting
            else:
                exprs[stack.pop()] = self._spell(node)
        return exprs[root]

    def _parameter(self, node: Node) -> Expr:
        type = self._widths.parameter(node) if node.type is INDEX else U8 if node.type is BOOL else node.type
        self.types.add(type)
        leaf = self.parameters[node] = Expr(type, 1, trivial=True)
        return Expr(BOOL, 1, "(bool){0}", (leaf,), UNARY, trivial=True) if node.type is BOOL else leaf

    def _spell(self, node: Node) -> Expr:
        type = self._widths.value(node) if node.type is INDEX else node.type
        if node.op is Op.CONST:
            return constant(type, (node.arg - type.lo) % 2**64 + type.lo if node.type is INDEX else node.arg)
        args = [self._exprs[operand] for operand in node.args]
        if node.op is Op.IOTA:
            numbers = ", ".join(map(str, range(node.lanes)))
            expr = Expr(type, node.lanes, f"({type_name(type, node.lanes)})({numbers})", level=UNARY, hint="lane")
        else:
            expr = self._speller.operation(node, type, args)
        if expr.args and expr not in args:
            expr.hint = expr.hint or (None if expr.trivial else node.hint)
            expr.stem = "index" if node.type is INDEX else "test" if node.type is BOOL else "t"
            if node.type is INDEX and node.flags & IN_TILE and node.lanes == 1 and node.depth <= _SHORT_INDEX:
                expr.trivial = not expr.traps
            expr.traps = expr.traps or any(arg.traps for arg in args)
        self.types.add(expr.type)
        return expr
