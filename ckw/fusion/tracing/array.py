"""The array that a fused function sees. As in NumPy, views share memory, and a write through one shows in all."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ckw.errors import TraceError
from ckw.fusion import graph
from ckw.fusion.graph import DType, Node, Op, Shape, layouts
from ckw.fusion.graph.indices import Index, address, axes, axis_vars
from ckw.fusion.graph.inverse import preimage
from ckw.fusion.mistakes import BadAttributeError, blame, unsupported, users_line
from ckw.fusion.tracing.arraylikes import check_plain
from ckw.fusion.tracing.numbers import Number, is_number
from ckw.fusion.tracing.trace import current
from ckw.ir.types import BY_DTYPE
from ckw.runtime.values.arguments import c_strides

F = TypeVar("F", bound=Callable[..., Any])

Box = tuple[range, ...]

_MAX_BOXES = 16
# Writing elements that lie closer than this is no quicker than writing the gaps too.
_LEAST_STEP = 8
_LAUNCH_ELEMENTS = 2**15

# What each NumPy function does to traced arrays. The other modules fill it.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}


def implements(*functions: Any) -> Callable[[F], F]:
    def register(handler: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, handler))
        return handler

    return register


@dataclass(frozen=True)
class View:
    shape: Shape
    coordinates: tuple[Index, ...]
    reshapes: bool = False

    def of(self, node: Node) -> Node:
        return graph.reshape(node, self.shape) if self.reshapes else graph.reindex(node, self.shape, self.coordinates)

    def steps(self, parent: Shape) -> Shape:
        position = address(self.coordinates, parent)
        return tuple(position.terms.get(var, 0) for var in axis_vars(self.shape))

    def put(self, parent: Node, value: Node) -> Node:
        """The parent, with this view of it replaced."""
        if self.reshapes:
            return graph.reshape(value, parent.shape)
        found = preimage(parent.shape, self.shape, self.coordinates)
        if found.shape != parent.shape:
            unsupported("writing through a view whose elements overlap", "write to a copy")
        written = graph.reindex(value, parent.shape, found.coordinates)
        return graph.select(graph.test(parent.shape, found.tests), written, parent, value.size / parent.size)


def _reach(at: Index, size: int) -> range:
    """A range that has every value of a coordinate."""
    step = math.gcd(*at.terms.values())
    return (
        range(at.lo, at.hi + 1, step)
        if at.linear and step >= _LEAST_STEP
        else range(max(at.lo, 0), min(at.hi + 1, size))
    )


def _round_all(sides: Sequence[range]) -> range:
    start = min(each.start for each in sides)
    step = math.gcd(*(each.start - start for each in sides), *(each.step for each in sides if len(each) > 1))
    return range(start, max(each.stop for each in sides), step if step >= _LEAST_STEP else 1)


class Storage:
    """The contents of one block of memory. `written` has a box round each assignment.

    `steps` are the strides that NumPy would give it, in C order by default. They decide which reshapes are views, and
    not how the kernel stores it.
    """

    def __init__(self, node: Node, steps: Shape | None = None) -> None:
        self.node, self.steps, self.trace = node, steps or c_strides(node.shape), current()
        self.written: dict[Box, None] = {}

    def boxes(self) -> list[Box]:
        """What to write back: one box round everything, unless a few small ones are far less, as boundaries are."""
        whole = tuple(map(_round_all, zip(*self.written, strict=True)))
        apart = sum(4 * math.prod(map(len, box)) + _LAUNCH_ELEMENTS for box in self.written)
        return list(self.written) if len(self.written) <= _MAX_BOXES and apart < math.prod(map(len, whole)) else [whole]


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **options: function(self, *args, **options)


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    update = getattr(NDArrayOperatorsMixin, name)
    return lambda self, other: NotImplemented if self.is_scalar else update(self, other)


def _no_value(use: str, remedy: str) -> Callable[..., NoReturn]:
    return lambda self, *args, **options: unsupported(f"{use}, which needs a traced array's values,", remedy)


class Traced(NDArrayOperatorsMixin):
    """`is_scalar` marks what NumPy would give as a scalar, which cannot be changed."""

    def __init__(
        self, storage: Storage, views: tuple[View, ...] = (), writeable: bool = True, is_scalar: bool = False
    ) -> None:
        self.storage, self.views, self.writeable, self.is_scalar = storage, views, writeable, is_scalar
        self.shape: Shape = views[-1].shape if views else storage.node.shape
        self.dtype: DType = storage.node.dtype
        self.ndim, self.size, self.itemsize = len(self.shape), math.prod(self.shape), self.dtype.itemsize
        self.nbytes = self.size * self.itemsize

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # So that isinstance(x, np.ndarray) says what it would without the decorator.
        return Traced if self.is_scalar else np.ndarray

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name in ("real", "imag", "flat", "strides", "T"):
            unsupported(f"setting an array's .{name}", "make a new array instead")
        vars(self)[name] = value

    def __deepcopy__(self, memo: object = None) -> Any:
        return self.copy("K")

    def _chain(self) -> list[Node]:
        if self.storage.trace is not current():
            raise TraceError(
                "this array belongs to another call of a fused function; pass it as an argument", users_line()
            )
        nodes = [self.storage.trace.sharing.contents(self.storage)]
        for view in self.views:
            nodes.append(view.of(nodes[-1]))
        return nodes

    @property
    def node(self) -> Node:
        """Its values as they are now."""
        return self._chain()[-1]

    def steps(self) -> Shape:
        """The strides that NumPy would have given it, in elements."""
        return functools.reduce(lambda steps, view: view.steps(steps), self.views, self.storage.steps)

    def viewed(self, view: View, writeable: bool = True) -> Traced:
        if self.is_scalar:
            return array(self.node).viewed(view, writeable) if view.shape or not writeable else self
        return Traced(self.storage, (*self.views, view), self.writeable and writeable)

    def assign(self, value: Node) -> None:
        """`self[...] = value`"""
        if not self.writeable or self.is_scalar:
            raise ValueError("assignment destination is read-only")
        while value.ndim > self.ndim and value.shape[0] == 1:
            value = graph.reshape(value, value.shape[1:])
        if np.broadcast_shapes(value.shape, self.shape) != self.shape:
            raise ValueError(f"could not broadcast input array from shape {value.shape} into shape {self.shape}")
        *parents, now = self._chain()
        value = graph.broadcast(graph.cast(value, self.dtype), self.shape)
        if value is now or not self.size:
            return
        at = axes(self.shape)
        for parent, view in zip(parents[::-1], self.views[::-1], strict=True):
            value = view.put(parent, value)
            at = tuple(each.substitute(dict(zip(axis_vars(view.shape), at, strict=True))) for each in view.coordinates)
        self.storage.written[tuple(map(_reach, at, value.shape))] = None
        self.storage.node = value
        self.storage.trace.sharing.wrote(self.storage)

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return call_ufunc(ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        name = f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)
        if (handler := FUNCTIONS.get(function)) is None:
            unsupported(name)
        return dispatch(name, handler, *args, **options)

    def __getitem__(self, key: Any) -> Any:
        return dispatch("indexing", FUNCTIONS[operator.getitem], self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        dispatch("assignment", FUNCTIONS[operator.setitem], self, key, value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        raise BadAttributeError(
            f"ndarray.{name} is not supported inside @ckw.fuse; do it outside the fused function", users_line()
        )

    __bool__ = _no_value("branching", "use np.where, and &, | and ~ for and, or and not")
    __int__ = __float__ = __index__ = __complex__ = item = tolist = _no_value(
        "making a Python number or index", "keep it an array: use .astype(), NumPy's functions, or np.take"
    )
    __array__ = _no_value(
        "np.asarray, np.array, np.ascontiguousarray, or putting it into a NumPy array",
        "use it as it is, or x.copy(), x.astype() or np.stack, and start new arrays with np.zeros_like(x, shape=...)",
    )

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True, **options: Any
    ) -> Any:
        """Beyond NumPy's arguments it takes `saturate` and `rounding`, as a tile's does."""
        with blame("astype"):
            if not np.can_cast(self.dtype, dtype := supported(dtype), casting):
                raise TypeError(f"cannot cast from {self.dtype} to {dtype} according to the rule {casting!r}")
            if unknown := {*options} - {"saturate", "rounding"}:
                raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
            order = layouts.resolved(self.shape, steps := self.steps(), order)
        if not copy and dtype == self.dtype and (order == "K" or layouts.is_contiguous(self.shape, steps, order)):
            return self
        converted = Storage(graph.cast(self.node, dtype, **options), layouts.copied(self.shape, steps))
        return Traced(converted, is_scalar=self.is_scalar).copy(order)

    def copy(self, order: str = "C") -> Any:
        return self if self.is_scalar else np.copy(self, order)  # type: ignore[call-overload]

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *order: Any) -> Any:
        return np.transpose(self, order[0] if len(order) == 1 and not is_number(order[0]) else order or None)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order).copy()

    def fill(self, value: Any) -> None:
        self[...] = value

    def __pow__(self, exponent: Any) -> Any:
        # NumPy's operator squares for a Python 2, and the square of a bool is an int8, unlike its power.
        squares = self.dtype == bool and type(exponent) is int and exponent == 2
        return np.square(self) if squares else np.power(self, exponent)

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        return np.clip(self, min, max, out)

    def conjugate(self) -> Any:
        return self

    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))
    real, imag = property(_method(np.real)), property(_method(np.imag))
    conj, __copy__, __round__ = conjugate, __deepcopy__, _method(np.round)


for _name in (
    *("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all", "dot", "round", "trace"),
    *("swapaxes", "squeeze", "ravel", "take", "repeat", "diagonal"),
):
    setattr(Traced, _name, _method(getattr(np, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(Traced, f"__i{_name}__", _in_place(f"__i{_name}__"))


def dispatch(name: str, handler: Callable[..., Any], *args: Any, **options: Any) -> Any:
    with blame(name):
        try:
            return handler(*args, **options)
        except TypeError:
            try:
                inspect.signature(handler).bind(*args, **options)
            except TypeError as error:
                unsupported(f"{name} with these arguments ({error})")
            raise


def call_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    name = f"np.{ufunc.__name__}{'' if method == '__call__' else f'.{method}'}"
    if method == "__call__" and ufunc in FUNCTIONS:
        return dispatch(name, FUNCTIONS[ufunc], *inputs, **options)
    if (handler := FUNCTIONS.get((np.ufunc, method))) is None:
        unsupported(name)
    return dispatch(name, handler, ufunc, *inputs, **options)


def supported(dtype: Any) -> DType:
    native = np.dtype(dtype).newbyteorder("=")
    if native not in BY_DTYPE:
        unsupported(f"dtype {np.dtype(dtype)}", "use bool, an integer, float16, float32 or float64")
    return BY_DTYPE[native].dtype


def array(node: Node, steps: Shape | None = None) -> Traced:
    """A new array."""
    return Traced(Storage(node, steps))


def following(shape: Shape, *operands: Any) -> Shape:
    """The strides that NumPy gives a result, to whose shape these operands broadcast."""
    models = [
        (0,) * (len(shape) - x.ndim) + tuple(step * (size > 1) for step, size in zip(x.steps(), x.shape, strict=True))
        for x in operands
        if isinstance(x, Traced) and x.ndim > 1
    ]
    return layouts.dense(shape, *models)


def result(node: Node, out: Any = None, steps: Shape | None = None) -> Traced:
    """What a ufunc or a reduction returns."""
    if isinstance(out, tuple):
        (out,) = out
    if out is None:
        return Traced(Storage(node, steps), is_scalar=not node.shape)
    if not isinstance(out, Traced):
        unsupported("writing into a NumPy array", "make it with np.zeros_like(x, shape=...), or pass it as an argument")
    out.assign(node)
    return out


def weak(value: Any) -> bool:
    """Whether it is a Python int or float, which takes its dtype from the other operand."""
    return value.__class__ in (int, float)


def node_of(value: Any, dtype: DType | None = None) -> Node:
    """Any operand as a node, cast to `dtype` if there is one."""
    if isinstance(value, Traced):
        node = value.node
    elif is_number(value):
        own = (
            dtype
            if dtype is not None and weak(value)
            else supported(np.asarray(value.value if type(value) is Number else value).dtype)
        )
        node = current().scalar(value.register, own) if type(value) is Number else graph.const(value, own)
    elif isinstance(value, list | tuple) and _holds_traced(value):
        node = node_of(FUNCTIONS[np.stack](value))
    else:
        check_plain(value, "operand")
        if not hasattr(value, "dtype") and not hasattr(value, "__dlpack__"):
            supported((value := np.asarray(value)).dtype)
        node = current().capture(value)
    return node if dtype is None else graph.cast(node, dtype)


def _holds_traced(value: Any) -> bool:
    return any(map(_holds_traced, value)) if isinstance(value, list | tuple) else type(value) in (Traced, Number)


def traced(value: Any) -> Traced:
    if isinstance(value, Traced):
        return value
    node = node_of(value)
    return Traced(Storage(node, node.arg.strides if node.op is Op.INPUT else None), writeable=False)
