"""Expression nodes. Equal expressions are one object, so common subexpressions need no pass of their own."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from ckw.ir import poly
from ckw.ir.intervals import interval
from ckw.ir.ops import ARRAYS, DECIDABLE, Op
from ckw.ir.poly import Poly
from ckw.ir.types import BOOL, INDEX, Type

# What a node depends on. A node with no flags is a constant.
TRACED = 1  # a parameter or a symbol
DEVICE = 2  # a symbol, so the host cannot compute it
VARYING = 4  # the work-item's own id
UNDECIDED = 8  # an index operation that local facts might settle
LOADED = 16  # memory or a variable, so nothing but its own range bounds it
SCALAR = 32  # a scalar argument
DOWN, ALONG = 64, 128  # the row or the column in a large tile
FREE = DOWN | ALONG
ARRAYED = 256  # the array of a large tile
IN_TILE = 512  # the counter of a loop over a large tile

_MAX_TERMS = 24
_MAX_DEGREE = 8
_NO_POLY: Poly = {}
_serials = itertools.count(3)  # A large tile's coordinates come first.
_constants: weakref.WeakValueDictionary[object, Node] = weakref.WeakValueDictionary()


class Node:
    """A scalar, or a vector with any number of lanes. Make nodes with `ckw.ir.build`.

    Everything is fixed at construction, except `hint`: the name the author knew the value by. `users` interns the nodes
    whose youngest operand this is, so the nodes of one kernel are freed together and never depend on another's.
    """

    __slots__ = (
        "__weakref__", "arg", "args", "depth", "flags", "hi", "hint", "lanes", "lo", "op", "poly", "serial", "type",
        "users",
    )  # fmt: skip

    def __init__(self, op: Op, type: Type, lanes: int, args: tuple[Node, ...] = (), arg: Any = None) -> None:
        self.op, self.type, self.lanes, self.args, self.arg = op, type, lanes, args, arg
        flags = depth = 0
        exact = type.kind not in "fc"
        for operand in args:
            flags |= operand.flags
            depth = max(depth, operand.depth)
            exact = exact and operand.type.kind != "f"
        if flags and op in DECIDABLE and args[0].type is INDEX:
            flags |= UNDECIDED
        self.flags: int = flags & ~FREE | ARRAYED if op in ARRAYS else flags
        self.depth: int = depth + 1
        self.serial: int = next(_serials) if self.flags else 0
        self.hint: str | None = None
        self.users: dict[object, Node] = {}
        self.lo: int
        self.hi: int
        self.lo, self.hi = interval(op, type, [(x.lo, x.hi) for x in args]) if exact and args else (type.lo, type.hi)
        self.poly: Poly = self._expand() if type is INDEX else _NO_POLY

    def _expand(self) -> Poly:
        args = self.args
        match self.op:
            case Op.ADD | Op.SUB:
                terms = poly.combine(args[0].poly, args[1].poly, 1 if self.op is Op.ADD else -1)
            case Op.MUL:
                terms = poly.multiply(args[0].poly, args[1].poly)
                if max(map(len, terms), default=0) > _MAX_DEGREE:
                    return {(self,): 1}
            case Op.NEG:
                return poly.scale(args[0].poly, -1)
            case Op.NAMED | Op.HOISTED:
                return args[0].poly
            case Op.CONST:
                return {(): self.arg} if self.arg else {}
            case _:
                return {(self,): 1}
        return terms if len(terms) <= _MAX_TERMS else {(self,): 1}

    def __repr__(self) -> str:
        if not self.args:
            return str(self.hint or self.arg) if self.op is not Op.IOTA else f"iota{self.lanes}"
        operands = ", ".join(map(repr, self.args)) if self.depth < 8 else "..."
        return f"{self.op.name.lower()}({operands})"


def table_for(args: tuple[Node, ...]) -> Any:
    """Where the nodes with these operands are interned."""
    youngest = max(args, key=poly.age)
    return youngest.users if youngest.flags else _constants


def const(type: Type, value: Any) -> Node:
    """A scalar constant. Floats are rounded to the type; integers must fit already."""
    if type.is_inexact:
        with np.errstate(over="ignore"):
            value = (complex if type.kind == "c" else float)(type.dtype.type(value))
        key: object = (type, np.complex128(value).tobytes())  # Tells 0.0 from -0.0, and lets a NaN equal itself.
    else:
        value = int(value)
        key = (type, value)
    node = _constants.get(key)
    if node is None:
        node = Node(Op.CONST, type, 1, (), value)
        if not type.is_inexact:
            node.lo = node.hi = value
        node = _constants.setdefault(key, node)
    return node


def index(value: int) -> Node:
    return _SMALL[value] if 0 <= value < len(_SMALL) else const(INDEX, value)


def iota(lanes: int) -> Node:
    if lanes == 1:
        return ZERO
    node = _constants.get(lanes)
    if node is None:
        node = Node(Op.IOTA, INDEX, lanes)
        node.lo, node.hi = 0, lanes - 1
        node = _constants.setdefault(lanes, node)
    return node


def leaf(op: Op, type: Type, arg: Any, flags: int, lanes: int = 1, within: tuple[int, int] | None = None) -> Node:
    """A new parameter or symbol, distinct from every other."""
    node = Node(op, type, lanes, (), arg)
    node.flags, node.serial = flags | TRACED, next(_serials)
    if within is not None:
        node.lo, node.hi = within
    return node


def symbol(type: Type, name: str, lanes: int = 1, within: tuple[int, int] | None = None, flags: int = 0) -> Node:
    return leaf(Op.SYMBOL, type, name, flags | DEVICE, lanes, within)


def twin(old: Node, lanes: int | None = None, within: tuple[int, int] | None = None) -> Node:
    """A new symbol that stands in for `old`."""
    new = symbol(old.type, old.arg, lanes or old.lanes, within or (old.lo, old.hi), old.flags)
    new.hint = old.hint
    return new


def unwrap(node: Node) -> Node:
    while node.op is Op.NAMED:
        node = node.args[0]
    return node


class _HasOperands(Protocol):
    @property
    def args(self) -> Sequence[Self]: ...


N = TypeVar("N", bound=_HasOperands)


def postorder(
    roots: Iterable[N], skip: Container[N] = (), children: Callable[[N], Sequence[N]] | None = None
) -> list[N]:
    """Each reachable node once, operands first, not entering those in `skip`. Chains may be of any length."""
    order: list[N] = []
    seen: set[N] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and node not in skip:
            seen.add(node)
            stack.append((node, True))
            for operand in reversed(children(node) if children else node.args):
                stack.append((operand, False))
    return order


_SMALL = [const(INDEX, value) for value in range(65)]
ZERO, ONE = _SMALL[:2]
FALSE, TRUE = const(BOOL, 0), const(BOOL, 1)
