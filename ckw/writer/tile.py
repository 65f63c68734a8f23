"""Tiles: small immutable values, private to a work-item."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ckw.errors import TraceError
from ckw.ir import build
from ckw.ir.arguments import Component, element_type
from ckw.ir.evaluate import constant_lanes
from ckw.ir.node import DEVICE, SCALAR, Node, postorder
from ckw.ir.ops import Op
from ckw.ir.pairs import SUFFIXES
from ckw.ir.sizes import fix_nodes
from ckw.ir.types import F32, F64, Type
from ckw.writer import conversion, promotion, scope, widths
from ckw.writer import rows as row_algorithms

Shape = tuple[int, ...]
# A tile, a Python or NumPy scalar, or a small constant array or list.
TileLike = Any

MAX_ELEMENTS = 2**16
UFUNCS: dict[np.ufunc, Callable[..., Any]] = {}
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}  # NumPy's other functions that take tiles.


class NotStaticError(TraceError):
    """Python needed the value of a traced number. `components` are those it would take to know it."""

    components: tuple[Component, ...] = ()


# Collects each such error, for a caller that must know of those that the kernel caught.
refusals: ContextVar[list[NotStaticError] | None] = ContextVar("refusals", default=None)


class _NotATensorError(TraceError, AttributeError):
    pass


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[[Tile, TileLike], Tile]:
    def method(self: Tile, other: TileLike) -> Tile:
        result: Tile = UFUNCS[ufunc](other, self) if reflected else UFUNCS[ufunc](self, other)
        return result

    return method


def _rebinding(ufunc: np.ufunc) -> Callable[[Tile, TileLike], Tile]:
    """`t += x` makes a new tile, which the next iteration of a loop on the device would not see."""

    def method(self: Tile, other: TileLike) -> Tile:
        here = scope.current.get()
        if here is not None and here.loop is not (self._scope and self._scope.loop):
            raise TraceError("this tile is from outside the loop, and cannot change; declare it as `v = w.var(...)`")
        return _operator(ufunc)(self, other)

    return method


def _unary(ufunc: np.ufunc) -> Callable[[Tile], Tile]:
    return lambda self: UFUNCS[ufunc](self)


def _function(function: Callable[..., Any]) -> Callable[..., Tile]:
    def method(self: Tile, *args: Any, **options: Any) -> Tile:
        result: Tile = FUNCTIONS[function](self, *args, **options)
        return result

    method.__doc__ = f"`numpy.{function.__name__}` of this tile."
    return method


class Tile:
    """A value of shape `()`, `(w,)` or `(h, w)` that behaves like a NumPy array of that shape.

    Where NumPy would make float64 of integers and Python's floats alone, float32 is a guess. Such a tile is computed in
    both, and `wide` is the one to take if it meets float64. Whichever goes unused leaves no code.
    """

    __slots__ = ("_rows", "_scope", "named", "shape", "type", "weak", "wide")
    recorder: Any = None  # Only a variable has one.

    def __init__(self, rows: Sequence[Node], shape: Shape, weak: bool = False, wide: Tile | None = None) -> None:
        self._rows = tuple(rows)
        self.shape = shape
        self.type: Type = rows[0].type
        self.weak = weak  # It stands for a Python scalar, so it adapts to the other operand's dtype.
        self.named = False
        self.wide = wide
        made_in = scope.current.get()
        # A dimension is valid anywhere, as the Python int that it may fold to is. A scalar only crosses stages.
        self._scope = None if weak and not (made_in and made_in.kind != "stage" and rows[0].flags & SCALAR) else made_in

    @property
    def rows(self) -> tuple[Node, ...]:
        if self._scope is not None:
            self._scope.check()
        return self._rows

    def row(self, number: int) -> Node:
        return self.rows[number]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def in_scope(self) -> bool:
        return self._scope is None or self._scope.open

    def suggest_name(self, name: str) -> None:
        self.named = True
        for number, node in enumerate(self._rows):
            if node.hint is None and node.flags and node.op is not Op.PARAM:
                node.hint = f"{name}{number}" if len(self._rows) > 1 else name
                for part, suffix in zip(node.args if node.op is Op.COMPLEX else (), SUFFIXES, strict=False):
                    part.hint = part.hint or (f"{node.hint}_{suffix}" if part.flags and part.args else None)
        if self.wide is not None:
            self.wide.suggest_name(name)

    def _if_wide(self, function: Callable[[Tile], Tile]) -> Tile | None:
        return None if self.wide is None else function(self.wide)

    def __repr__(self) -> str:
        return f"<Tile {self.dtype}{list(self.shape)}>"

    __add__, __radd__ = _operator(np.add), _operator(np.add, True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, True)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _operator(np.floor_divide, True)
    __mod__, __rmod__ = _operator(np.remainder), _operator(np.remainder, True)
    __divmod__, __rdivmod__ = _operator(np.divmod), _operator(np.divmod, True)
    __pow__, __rpow__ = _operator(np.power), _operator(np.power, True)
    __matmul__, __rmatmul__ = _operator(np.matmul), _operator(np.matmul, True)
    __and__, __rand__ = _operator(np.bitwise_and), _operator(np.bitwise_and, True)
    __or__, __ror__ = _operator(np.bitwise_or), _operator(np.bitwise_or, True)
    __xor__, __rxor__ = _operator(np.bitwise_xor), _operator(np.bitwise_xor, True)
    __lshift__, __rlshift__ = _operator(np.left_shift), _operator(np.left_shift, True)
    __rshift__, __rrshift__ = _operator(np.right_shift), _operator(np.right_shift, True)
    __iadd__, __isub__, __imul__ = _rebinding(np.add), _rebinding(np.subtract), _rebinding(np.multiply)
    __itruediv__, __ifloordiv__, __imod__ = _rebinding(np.divide), _rebinding(np.floor_divide), _rebinding(np.remainder)
    __iand__, __ior__, __ixor__ = _rebinding(np.bitwise_and), _rebinding(np.bitwise_or), _rebinding(np.bitwise_xor)
    __ilshift__, __irshift__ = _rebinding(np.left_shift), _rebinding(np.right_shift)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__ = _operator(np.equal)  # type: ignore[assignment]
    __ne__ = _operator(np.not_equal)  # type: ignore[assignment]
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: TileLike, **options: Any) -> Any:
        if method != "__call__" or options or ufunc not in UFUNCS:
            raise TraceError(
                f"np.{ufunc.__name__} cannot be used on tiles like this; call a ckw function with no options"
            )
        return UFUNCS[ufunc](*inputs)

    def __array_function__(self, function: Callable[..., Any], types: object, args: Any, options: Any) -> Any:
        if function not in FUNCTIONS:
            raise TraceError(
                f"np.{function.__name__} is not defined on tiles; build it from operators and ckw's functions"
            )
        return FUNCTIONS[function](*args, **options)

    def __array__(self, dtype: Any = None, copy: object = None) -> NDArray[Any]:
        if (known := fix_nodes(self.rows)) is None:
            raise self.not_static(
                "a traced value cannot become a NumPy array; use .astype() to convert it, and ckw.array to join several"
            )
        lines = [constant_lanes(row, self.width, known) for row in self.rows]
        return np.array(lines, dtype or self.dtype).reshape(self.shape)

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("load", "store", "atomic", "dim", "stride", "merge"):
            raise _NotATensorError(
                f"'{self.row(0)!r}' is a number or tile, which has no .{name}; pass an array for a tensor"
            )
        raise AttributeError(f"a tile has no attribute '{name}'")

    def __round__(self, decimals: int | None = None) -> Tile:
        rounded: Tile = FUNCTIONS[np.round](self, 0 if decimals is None else decimals)
        return rounded

    def copy(self) -> Tile:
        """The same value. Of a variable, the value that it has now."""
        return self.with_wide(self._if_wide(lambda wide: wide.copy()))

    def with_wide(self, wide: Tile | None) -> Tile:
        return Tile(self.rows, self.shape, self.weak, wide)

    def _static(self, use: str, remedy: str) -> Any:
        node = self.row(0)
        if self.size == 1 and node.op is Op.CONST:
            return node.arg
        if self.size == 1 and (known := fix_nodes([node])):
            return constant_lanes(node, 1, known)[0]
        raise self.not_static(f"this value is only known when the kernel runs, so {use}; {remedy}")

    def not_static(self, message: str) -> NotStaticError:
        error, rows = NotStaticError(message), self.rows
        if not any(row.flags & DEVICE for row in rows):
            error.components = tuple(each.arg for each in postorder(rows) if each.op is Op.PARAM)
        if (refused := refusals.get()) is not None:
            refused.append(error)
        return error

    def __bool__(self) -> bool:
        remedy = "write `with w.if_(...)`, ckw.where, ckw.minimum or ckw.maximum, and &, | and ~ for and, or and not"
        return bool(self._static("Python cannot branch on it", remedy))

    def __index__(self) -> int:
        remedy = (
            "write `with w.loop(...)` for a range, use w.private() for an array with traced indices, or make it static"
        )
        return operator.index(self._static("it cannot be a Python int", remedy))

    def __int__(self) -> int:
        return int(self._static("it cannot be a Python int", "write .astype(np.int32)"))

    def __float__(self) -> float:
        return float(
            self._static("it cannot be a Python float", "use ckw's functions, such as ckw.sqrt, or .astype(np.float32)")
        )

    def __len__(self) -> int:
        if not self.shape:
            raise TraceError(
                "this is one value, not a sequence; w.grid, w.groups and w.items give one value for each axis"
            )
        return self.shape[0]

    def __iter__(self) -> Iterator[Tile]:
        return (self[position] for position in range(len(self)))

    def positions(self) -> NDArray[np.intp]:
        """The number of each element, in this tile's shape. NumPy rearranges these, and `pick` follows."""
        return np.arange(self.size).reshape(self.shape)

    def pick(self, positions: NDArray[np.intp]) -> Tile:
        shape = check_shape(positions.shape)
        row, width = functools.cache(self.row), self.width
        lines = positions.reshape(-1, shape[-1] if shape else 1).tolist()
        rows = [build.gather([(row(at // width), at % width) for at in line]) for line in lines]
        return Tile(rows, shape, wide=self._if_wide(lambda wide: wide.pick(positions)))

    def locate(self, key: Any) -> NDArray[np.intp]:
        parts = key if isinstance(key, tuple) else (key,)
        for part in parts:
            if isinstance(part, Tile) and part.shape and any(row.flags & DEVICE for row in part.rows):
                raise part.not_static(
                    "a tile cannot be indexed by a traced tile; store it in w.private() and load at those positions, "
                    "or for a mask use ckw.where or store_packed"
                )
        try:
            return np.asarray(
                self.positions()[
                    tuple(
                        (np.asarray(x) if x.shape else operator.index(x)) if isinstance(x, Tile) else x for x in parts
                    )
                ]
            )
        except (IndexError, TypeError) as error:
            raise TraceError(
                f"cannot index a tile of shape {self.shape} like this ({error}); use Python ints and slices"
            ) from None

    def __getitem__(self, key: Any) -> Tile:
        return self.pick(self.locate(key))

    def __setitem__(self, key: Any, value: TileLike) -> None:
        raise TraceError("a tile cannot be changed; declare `v = w.var(tile)` and assign to that")

    def reshape(self, *shape: Any) -> Tile:
        wanted = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        try:
            return self.pick(self.positions().reshape([operator.index(size) for size in wanted]))
        except ValueError:
            raise TraceError(
                f"cannot reshape a tile of shape {self.shape} to {tuple(wanted)}; keep its {self.size} elements"
            ) from None

    @property
    def T(self) -> Tile:
        rows = row_algorithms.transpose(self.rows, self.width) if self.ndim == 2 else self.rows
        return Tile(rows, self.shape[::-1], wide=self._if_wide(lambda wide: wide.T))

    def _part(self, number: int) -> Tile:
        rows = [build.parts(row)[number] for row in self.rows]
        return Tile(rows, self.shape, self.weak, self._if_wide(lambda wide: wide._part(number)))

    @property
    def real(self) -> Tile:
        return self._part(0)

    @property
    def imag(self) -> Tile:
        return self._part(1)

    conj = conjugate = _unary(np.conjugate)

    def rows_towards(self, type: Type) -> tuple[Node, ...]:
        """The rows to convert to that type."""
        if self.wide is not None and (type.part is F64 or (not type.is_inexact and widths.in_float64.get())):
            return self.wide.rows
        return self.rows

    def astype(self, dtype: DTypeLike, saturate: bool = False, rounding: str | None = None) -> Tile:
        """Converts as NumPy does. `saturate` clamps to the dtype's range and turns NaN into an integer 0.

        `rounding` is "rint", "trunc", "floor" or "ceil", or OpenCL's "rte", "rtz", "rtn" or "rtp".
        """
        type = element_type(dtype)
        return Tile([conversion.convert(row, type, saturate, rounding) for row in self.rows_towards(type)], self.shape)

    def view(self, dtype: DTypeLike) -> Tile:
        """The same bytes as another dtype. If its size differs, so does the last axis."""
        type = element_type(dtype)
        width, left = divmod(self.width * self.type.size, type.size)
        if left or (not self.shape and type.size != self.type.size):
            raise TraceError(
                f"cannot view {self.dtype}{list(self.shape)} as {type}; the last axis must hold whole elements"
            )
        shape = (*self.shape[:-1], width) if self.shape else ()
        return Tile([conversion.reinterpret(row, self.width, type) for row in self.rows], shape)

    def reduce(self, kind: str, axis: int | Shape | None, dtype: DTypeLike | None, keepdims: bool) -> Tile:
        try:
            axes = np.lib.array_utils.normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        except (ValueError, TypeError):
            raise TraceError(
                f"axis={axis} does not fit a tile of shape {self.shape}; give one of its axes, or None"
            ) from None
        type = promotion.accumulator(kind, self.type) if dtype is None else element_type(dtype)
        shape = tuple(1 if at in axes else size for at, size in enumerate(self.shape) if keepdims or at not in axes)
        result = self._reduced(kind, axes, type, shape)
        if dtype is None and type.part is F32:
            result.wide = self._if_wide(lambda wide: wide.reduce(kind, axis, None, keepdims))
        return result

    def _reduced(self, kind: str, axes: Shape, type: Type, shape: Shape) -> Tile:
        combine = row_algorithms.combiner(kind)
        rows = [build.cast(build.cast(row, type), type.computed) for row in self.rows_towards(type)]
        if self.ndim == 2 and 0 in axes:
            rows = [row_algorithms.reduce_rows(rows, combine)]
        if self.ndim - 1 in axes:
            rows = [row_algorithms.reduce_row(row, self.width, kind) for row in rows]
            rows = rows if len(shape) == 2 else [build.pack(rows)]
        return Tile([build.cast(row, type) for row in rows], shape)

    def sum(self, axis: int | Shape | None = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tile:
        return self.reduce("sum", axis, dtype, keepdims)

    def prod(self, axis: int | Shape | None = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tile:
        return self.reduce("prod", axis, dtype, keepdims)

    def max(self, axis: int | Shape | None = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tile:
        return self.reduce("max", axis, dtype, keepdims)

    def min(self, axis: int | Shape | None = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tile:
        return self.reduce("min", axis, dtype, keepdims)

    def any(self, axis: int | Shape | None = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tile:
        return self.reduce("any", axis, None, keepdims).astype(dtype or bool)

    def all(self, axis: int | Shape | None = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tile:
        return self.reduce("all", axis, None, keepdims).astype(dtype or bool)

    mean, cumsum, cumprod = _function(np.mean), _function(np.cumsum), _function(np.cumprod)
    argmax, argmin, argsort = _function(np.argmax), _function(np.argmin), _function(np.argsort)


def check_shape(shape: Any) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else (shape,)))
    except TypeError:
        raise TraceError(f"{shape!r} is not a tile shape; give Python ints") from None
    if len(sizes) > 2 or min(sizes, default=1) < 1:
        raise TraceError(f"a tile cannot have shape {sizes}; use (), (w,) or (h, w) with sizes of 1 or more")
    if math.prod(sizes) > MAX_ELEMENTS:
        raise TraceError(
            f"a tile of shape {sizes} has more than {MAX_ELEMENTS} elements; go over smaller tiles with w.loop"
        )
    return sizes
