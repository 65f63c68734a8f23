"""The micro-ops: immutable nodes, of which equal ones are one object.

A node with a shape is a whole array. Lowering turns those into scalar nodes whose indices name loop variables.
"""

from __future__ import annotations

import functools
import hashlib
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, NamedTuple

import numpy as np

from ckw.fusion.graph import shapes
from ckw.fusion.graph.indices import Data, Index, LoopVar, address, as_index, axes, unflatten
from ckw.fusion.graph.shapes import Shape as Shape
from ckw.ir.node import postorder as postorder
from ckw.ir.sizes import Size, proven
from ckw.ir.types import computed_dtype
from ckw.writer import complexes
from ckw.writer.api import where
from ckw.writer.arithmetic import accumulate

DType = np.dtype[Any]

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
_ZERO = Index()
COMBINE = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
# The same on tiles, as `(total, term)`, for the steps of a reduction.
ACCUMULATE: dict[str, Callable[..., Any]] = {**COMBINE, "sum": accumulate}


class MicroOp(StrEnum):
    INPUT = auto()  # arg: its Input
    SCALAR = auto()  # arg: its position among the numbers that the host passes
    CONST = auto()  # arg: a NumPy scalar
    INDEX = auto()  # The value of its one index.
    TEST = auto()  # Whether all its indices are at least 0.
    MAP = auto()  # Unary or binary. arg: a MapFunction
    SELECT = auto()  # arg: for a concatenation, the share of elements that come from the first side
    # One index for each axis of the source, outside which the result is arbitrary. arg: "reshape", "conform" or None
    REINDEX = auto()
    REDUCE = auto()  # arg: (kind, axes), which are removed
    SCATTER = auto()  # args: values, what they land on, which are wanted. An index for each axis. arg: a Landing
    PACK = auto()  # args: values and a mask, with one axis. The chosen values side by side, as far as they go.
    COPY = auto()  # The same values in C order. arg: a tag that keeps it distinct
    CALL = auto()  # An operator. args: its definition's result, then its inputs. arg: an OperatorCall
    LOAD = auto()  # Scalar. arg: an Allocation; one index, the address
    FOLD = auto()  # Scalar. arg: (kind, variables)
    RESULT = auto()  # Scalar: what an operator's implementation is storing.


# How many operands come before the arrays that the indices read.
_BEFORE_DATA = {MicroOp.REINDEX: 1, MicroOp.SCATTER: 3}


@dataclass(frozen=True)
class Input:
    """An array that the call brings. Its strides are in elements."""

    slot: int
    strides: Shape
    constant: bool = False


class MapFunction(NamedTuple):
    """`on_tiles(*tiles, **options)`, or its result number `output` if it has several."""

    on_tiles: Callable[..., Any]
    options: tuple[tuple[str, Any], ...] = ()
    output: int | None = None

    @property
    def name(self) -> str:
        return getattr(self.on_tiles, "__name__", "function")

    def __repr__(self) -> str:
        return f"{self.name}{self.options or ''}{'' if self.output is None else [self.output]}"


def astype(tile: Any, dtype: DType, **options: Any) -> Any:
    return tile.astype(dtype, **options)


def view(tile: Any, dtype: DType) -> Any:
    return tile.view(dtype)


class GraphNode:
    __slots__ = ("__weakref__", "_digest", "arg", "args", "dtype", "indices", "op", "shape", "vars")

    def __init__(
        self, op: MicroOp, dtype: DType, shape: Shape, args: tuple[GraphNode, ...], arg: Any, indices: tuple[Index, ...]
    ) -> None:
        self.op, self.dtype, self.shape, self.args, self.arg, self.indices = op, dtype, shape, args, arg, indices
        self._digest = ""
        free = [each.vars for each in args] + [each.vars for each in indices] if not shape else []
        self.vars: frozenset[LoopVar] = frozenset().union(*free).difference(arg[1] if op is MicroOp.FOLD else ())

    @property
    def digest(self) -> str:
        """The same in every process."""
        if not self._digest:
            for node in postorder([self], children=lambda node: [each for each in node.args if not each._digest]):
                operands = [each._digest for each in node.args]
                text = f"{node.op}{node.dtype.char}{node.shape}{node.arg!r}{node.indices}{operands}"
                node._digest = hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
        return self._digest

    @property
    def size(self) -> Size:
        return shapes.count(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


_interned: weakref.WeakValueDictionary[object, GraphNode] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def make(
    op: MicroOp,
    dtype: DType,
    shape: Shape,
    args: Sequence[GraphNode] = (),
    arg: Any = None,
    indices: Sequence[Index] = (),
) -> GraphNode:
    """The arrays that the indices read become further operands."""
    if indices:
        args = (*args, *dict.fromkeys(node for index in indices for node in index.data))
    parts = (op, dtype, shape, tuple(args), arg, tuple(indices))
    key = (dtype, arg.tobytes()) if op is MicroOp.CONST else parts
    if (node := _interned.get(key)) is None:
        with _lock:
            node = _interned.setdefault(key, GraphNode(*parts))
    return node


def rebuild(
    node: GraphNode,
    new: Mapping[GraphNode, GraphNode],
    values: Mapping[Any, Index] | None = None,
    shape: Shape | None = None,
) -> GraphNode:
    """The node with other operands, with values for some of its variables, and perhaps in another shape."""
    args, shape = [new.get(each, each) for each in node.args], shape or node.shape
    if (*args, shape) == (*node.args, node.shape) and not (values and node.indices):
        return node
    if node.op is MicroOp.SELECT:
        return select(args[0], args[1], args[2], node.arg)
    if not node.indices:
        return make(node.op, node.dtype, shape, args, node.arg)
    data = {Data(old): as_index(Data(now)) for old, now in zip(node.args, args, strict=True)}
    indices = [each.substitute({**data, **(values or {})}) for each in node.indices]
    if node.op is MicroOp.TEST:
        return test(shape, indices)
    return make(node.op, node.dtype, shape, args[: _BEFORE_DATA.get(node.op, 0)], node.arg, indices)


def rewrite(roots: Sequence[GraphNode], rule: Callable[[GraphNode], GraphNode]) -> list[GraphNode]:
    """Applies a rule to every node, after its operands."""
    new: dict[GraphNode, GraphNode] = {}
    for node in postorder(roots):
        new[node] = rule(rebuild(node, new))
    return [new[root] for root in roots]


def substitute(roots: Sequence[GraphNode], values: Mapping[LoopVar, Index]) -> list[GraphNode]:
    """Gives values to free variables of scalar nodes."""
    new: dict[GraphNode, GraphNode] = {}
    for node in postorder(roots, children=lambda node: [x for x in node.args if not x.vars.isdisjoint(values)]):
        new[node] = node if node.vars.isdisjoint(values) else rebuild(node, new, values)
    return [new[root] for root in roots]


def const(value: Any, dtype: DType, shape: Shape = ()) -> GraphNode:
    return broadcast(make(MicroOp.CONST, dtype, (), arg=dtype.type(value)), shape)


def identity(kind: str, dtype: DType) -> GraphNode:
    """What leaves a reduction unchanged."""
    if kind in ("sum", "prod"):
        return const(kind == "prod", dtype)
    if dtype.kind in "iu":
        return const(np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max, dtype)
    far = -math.inf if kind == "max" else math.inf
    return const(kind == "min" if dtype == BOOL else complex(far, far) if dtype.kind == "c" else far, dtype)


def test(shape: Shape, indices: Iterable[Index]) -> GraphNode:
    """Checks that the ranges decide are dropped here, so every substitution drops those that it makes needless."""
    open_ = [*dict.fromkeys(each for each in indices if not proven(each.lo))]
    if not open_ or any(proven(-1 - each.hi) for each in open_):
        return const(not open_, BOOL)
    return make(MicroOp.TEST, BOOL, shape, indices=open_)


def _aligned(args: Sequence[GraphNode]) -> tuple[Shape, Sequence[GraphNode]]:
    """Operands have one shape, except that scalars stay as they are."""
    shape: Shape = ()
    for each in args:
        if each.shape and shape and each.shape != shape:
            shape = shapes.common(*[each.shape for each in args])
            return shape, [broadcast(each, shape) if each.shape else each for each in args]
        shape = each.shape or shape
    return shape, args


def apply(function: MapFunction, dtype: DType, *args: GraphNode) -> GraphNode:
    shape, operands = _aligned(args)
    return make(MicroOp.MAP, dtype, shape, operands, function) if 0 not in shape else const(0, dtype, shape)


def combine(kind: str, nodes: Sequence[GraphNode], steps: Mapping[str, Any] = COMBINE) -> GraphNode:
    return functools.reduce(lambda a, b: apply(MapFunction(steps[kind]), a.dtype, a, b), nodes)


def cast(node: GraphNode, dtype: DType, **options: Any) -> GraphNode:
    if node.dtype == dtype:
        return node
    if node.dtype.kind == "c" and dtype.kind not in "cb":
        warnings.warn("Casting complex values to real discards the imaginary part", np.exceptions.ComplexWarning, 2)
        return cast(part(node, 0), dtype, **options)
    if node.op is MicroOp.CONST and not options:
        with np.errstate(all="ignore"):
            return const(node.arg.astype(dtype), dtype)
    return apply(MapFunction(astype, (("dtype", dtype), *options.items())), dtype, node)


def is_cast(node: GraphNode) -> bool:
    """Whether it is a plain `astype` of its operand."""
    return node.op is MicroOp.MAP and node.arg == MapFunction(astype, (("dtype", node.dtype),))


def pair(real: GraphNode, imag: GraphNode) -> GraphNode:
    """The complex array with these parts, which have one dtype."""
    return apply(MapFunction(complexes.complex), np.result_type(real.dtype, 1j), real, imag)


def part(node: GraphNode, number: int) -> GraphNode:
    """The real part of a complex array, or with 1, the imaginary."""
    if node.op is MicroOp.MAP and node.arg.on_tiles is complexes.complex:
        return broadcast(node.args[number], node.shape)
    return apply(MapFunction(complexes.imag if number else complexes.real), np.finfo(node.dtype).dtype, node)


def select(condition: GraphNode, a: GraphNode, b: GraphNode, share: float | None = None) -> GraphNode:
    shape, operands = _aligned((condition, a, b))
    if condition.op is MicroOp.CONST or 0 in shape:
        return broadcast(a if condition.op is MicroOp.CONST and condition.arg else b, shape)
    return make(MicroOp.SELECT, a.dtype, shape, operands, share)


def negate(condition: GraphNode) -> GraphNode:
    """Of one bool. A test stays a test where it can."""
    if condition.op is MicroOp.CONST:
        return const(not condition.arg, BOOL)
    if condition.op is MicroOp.TEST and len(condition.indices) == 1:
        return test((), [-1 - condition.indices[0]])
    if condition.op is MicroOp.MAP and condition.arg.on_tiles is np.logical_not and condition.args[0].dtype == BOOL:
        return condition.args[0]
    return apply(MapFunction(np.logical_not), BOOL, condition)


def both(a: GraphNode, b: GraphNode) -> GraphNode:
    """Of two bools."""
    if a.op is b.op is MicroOp.TEST:
        return test((), [*a.indices, *b.indices])
    if b.op is MicroOp.CONST:
        return a if b.arg else b
    return apply(MapFunction(np.logical_and), BOOL, a, b)


def either(condition: GraphNode, a: GraphNode, b: GraphNode) -> GraphNode:
    """`a if condition else b`, for one bool."""
    if a.dtype == BOOL and not a.shape:
        if b is condition or b is const(False, BOOL):
            return both(condition, a)
        if a is condition or a is const(True, BOOL):
            return apply(MapFunction(np.logical_or), BOOL, condition, b)
    return select(condition, a, b)


def on_tiles(node: GraphNode, tiles: Sequence[Any]) -> Any:
    """The value of a MAP or SELECT, given those of its operands."""
    if node.op is MicroOp.SELECT:
        return where(*tiles)
    result = node.arg.on_tiles(*tiles, **dict(node.arg.options))
    return (result if node.arg.output is None else result[node.arg.output]).astype(node.dtype)


def reindex(node: GraphNode, shape: Shape, coordinates: Sequence[Index], tag: str | None = None) -> GraphNode:
    if shape == node.shape and tuple(coordinates) == axes(shape):
        return node
    if node.shape and (0 in shape or 0 in node.shape):
        return const(0, node.dtype, shape)
    if node.op is MicroOp.REINDEX and not node.indices:
        return broadcast(node.args[0], shape)
    return make(MicroOp.REINDEX, node.dtype, shape, (node,), tag, coordinates)


def broadcast_coordinates(source: Shape, shape: Shape) -> list[Index]:
    lead = len(shape) - len(source)
    repeated = map(shapes.stretches, source, shape[lead:])
    return [_ZERO if repeats else at for at, repeats in zip(axes(shape)[lead:], repeated, strict=True)]


@functools.lru_cache(maxsize=1024)
def _plain_broadcast(source: Shape, shape: Shape) -> tuple[Index, ...] | None:
    """The coordinates, if they need no guards."""
    plain = all(size in (1, target) for size, target in zip(source, shape[len(shape) - len(source) :], strict=True))
    return tuple(broadcast_coordinates(source, shape)) if plain else None


def conform(node: GraphNode, shape: Shape) -> GraphNode:
    """The same array, in a shape that guards have made equal to its own."""
    return node if node.shape == shape else reindex(node, shape, axes(shape), "conform")


def broadcast(node: GraphNode, shape: Shape) -> GraphNode:
    if node.shape == shape:
        return node
    if (coordinates := _plain_broadcast(node.shape, shape)) is not None:
        return reindex(node, shape, coordinates)
    pairs = zip(node.shape, shape[len(shape) - len(node.shape) :], strict=True)
    return broadcast(conform(node, tuple(1 if shapes.stretches(*pair) else pair[1] for pair in pairs)), shape)


@functools.lru_cache(maxsize=1024)
def reshape_coordinates(source: Shape, shape: Shape) -> tuple[Index, ...]:
    if 0 in shape:
        return (_ZERO,) * len(source)
    at, first, last = axes(shape), 0, 0
    if shapes.count(source) != shapes.count(shape):  # Only a guard makes them equal, so divisions would not cancel.
        rank = min(len(source), len(shape)) - 1
        first = next((axis for axis in range(rank) if source[axis] != shape[axis]), max(rank, 0))
        last = next((axis for axis in range(rank - first) if source[~axis] != shape[~axis]), max(rank - first, 0))
    middle = slice(first, len(shape) - last)
    position = address(at[middle], shapes.c_strides(shape[middle]))
    return (*at[:first], *unflatten(position, source[first : len(source) - last]), *at[middle.stop :])


def reshape(node: GraphNode, shape: Shape) -> GraphNode:
    return node if node.shape == shape else reindex(node, shape, reshape_coordinates(node.shape, shape), "reshape")


def reduce(kind: str, node: GraphNode, over: Iterable[int]) -> GraphNode:
    """A 16-bit float accumulates in float32."""
    over = tuple(sorted(over))
    shape = tuple(size for axis, size in enumerate(node.shape) if axis not in over)
    if 0 in node.shape:
        return broadcast(identity(kind, node.dtype), shape)
    if all(node.shape[axis] == 1 for axis in over):
        return reshape(node, shape)
    wide = cast(node, computed_dtype(node.dtype))
    return cast(make(MicroOp.REDUCE, wide.dtype, shape, (wide,), (kind, over)), node.dtype)


def kept(node: GraphNode) -> list[int]:
    """The axes of a reduction's source that are also its own."""
    return [axis for axis in range(node.args[0].ndim) if axis not in node.arg[1]]


def copy(node: GraphNode, tag: object = None) -> GraphNode:
    return make(MicroOp.COPY, node.dtype, node.shape, (node,), tag)
