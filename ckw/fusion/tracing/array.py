"""The array that a fused function sees. As in NumPy, views share memory, and a write through one shows in all."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ckw.errors import TraceError
from ckw.fusion import graph
from ckw.fusion.graph import DType, GraphNode, MicroOp, Shape, layouts, shapes
from ckw.fusion.mistakes import ELSEWHERE, BadAttributeError, UnsupportedError, blame, unsupported, users_line
from ckw.fusion.tracing.arraylikes import check_plain
from ckw.fusion.tracing.known import call_numpy
from ckw.fusion.tracing.numbers import Number, as_number, is_number, on_device
from ckw.fusion.tracing.storage import Lens, PartLens, Steps
from ckw.fusion.tracing.storage import Storage as Storage
from ckw.fusion.tracing.trace import active, current
from ckw.ir.sizes import rely_on
from ckw.ir.types import SUPPORTED, find_type

_MAX_LISTED = 1024  # Each becomes a value of its own in the graph.


def _attribute(name: str, getter: Callable[[Any], Any]) -> Any:
    def refuse(self: Any, value: Any) -> None:
        unsupported(f"setting an array's .{name}", "make a new array instead")

    return property(getter, refuse, doc=name)


def _dtype(array: Traced) -> DType:
    dtype = array.storage.dtype
    for view in array.views:
        if type(view) is not Lens:
            dtype = np.finfo(dtype).dtype if type(view) is PartLens else getattr(view, "dtype", dtype)
    return dtype


def _part(getter: Callable[[Any], Any]) -> Any:
    return property(getter, lambda self, value: getter(self).__setitem__(..., value), doc="A view of this part.")


def _missing(name: str) -> BadAttributeError:
    return BadAttributeError(
        f"ndarray.{name} is not supported inside @ckw.fuse; do it outside the fused function", users_line()
    )


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **options: function(self, *args, **options)


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    update = getattr(NDArrayOperatorsMixin, name)
    return lambda self, other: NotImplemented if self.is_scalar else update(self, other)


def _by_value(convert: Callable[..., Any], use: str, remedy: str) -> Callable[..., Any]:
    def method(self: Traced, *args: Any) -> Any:
        if (values := self.known_values()) is None:
            unsupported(f"{use}, which needs a traced array's values,", remedy)
        return convert(values, *args)

    return method


def _to_python(convert: Any) -> Callable[..., Any]:
    remedy = "use NumPy's functions on it, return it and convert the result, or call this through ckw.on_host"
    return _by_value(convert, "making a Python number or index", remedy)


class Traced(NDArrayOperatorsMixin):
    """`sizes` is its shape as handlers use it. `is_scalar` marks what NumPy would give as a scalar, which is fixed."""

    def __init__(
        self, storage: Storage, views: tuple[Lens, ...] = (), writeable: bool = True, is_scalar: bool = False
    ) -> None:
        self.storage, self.views, self.writeable, self.is_scalar = storage, views, writeable, is_scalar
        storage.is_fixed = storage.is_fixed or is_scalar
        self.sizes: Shape = views[-1].shape if views else storage.shape
        self.part = next((each.number for each in views if type(each) is PartLens), None) if views else None

    def _set_shape(self, shape: Any) -> None:
        if self.is_scalar or current().seen.original(self) is not self:
            unsupported("setting the .shape of an array that the function did not make", "use x = x.reshape(...)")
        view = self.reshape(shape)
        if view.storage is not self.storage:
            raise BadAttributeError("this shape cannot be given to the array in place; use .reshape()", users_line())
        rely_on(self.storage.doubts)
        self.views, self.sizes = view.views, view.sizes

    shape: Any = property(lambda self: tuple(map(as_number, self.sizes)), _set_shape)
    size: Any = _attribute("size", lambda self: as_number(shapes.count(self.sizes)))
    nbytes: Any = _attribute("nbytes", lambda self: as_number(shapes.count(self.sizes) * self.itemsize))
    dtype: DType = _attribute("dtype", _dtype)
    itemsize: int = _attribute("itemsize", operator.attrgetter("dtype.itemsize"))
    ndim: int = _attribute("ndim", lambda self: len(self.sizes))
    T: Any = _attribute("T", np.transpose)
    mT: Any = _attribute("mT", np.matrix_transpose)
    real, imag = _part(np.real), _part(np.imag)
    flat: Any = property(lambda self: Flat(self), lambda self, value: Flat(self).__setitem__(slice(None), value))
    flags: Any = _attribute("flags", lambda self: Flags(self))
    device = "cpu"
    strides: Any = _attribute("strides", lambda self: tuple(as_number(x * self.itemsize) for x in self.steps()))

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # So that isinstance(x, np.ndarray) says what it would without the decorator.
        return Traced if self.is_scalar else np.ndarray

    def __deepcopy__(self, memo: object = None) -> Any:
        return self.copy("K")

    def _contents(self) -> GraphNode:
        storage = self.storage
        if storage.trace is not active.get() and current():
            raise TraceError(
                "this array belongs to another call of a fused function; pass it as an argument", users_line()
            )
        return storage.trace.sharing.contents(storage)

    @property
    def node(self) -> GraphNode:
        """Its values as they are now."""
        node = self._contents()
        for view in self.views:
            node = view.of(node)
        return node

    @property
    def in_c_order(self) -> bool:
        """True only if NumPy would have made it C-contiguous in every call."""
        return not (self.views or self.storage.steps or self.storage.guards)

    def steps(self) -> Shape:
        """The strides that NumPy would have given it, in elements. They may need guards, unless asked `tentatively`."""
        rely_on(self.storage.guards)
        shape = self.storage.shape
        steps = self.storage.steps or shapes.c_strides(shape)
        for view in self.views:
            shape, steps = view.shape, view.steps(shape, steps)
        return steps

    def viewed(self, view: Lens, writeable: bool = True) -> Traced:
        if self.is_scalar:
            return array(self.node).viewed(view, writeable) if view.shape or not writeable else self
        return Traced(self.storage, (*self.views, view), self.writeable and writeable)

    def assign(self, value: GraphNode) -> None:
        """`self[...] = value`"""
        rely_on(self.storage.doubts)
        if not self.writeable or self.is_scalar:
            raise ValueError("assignment destination is read-only")
        if self.storage.is_lent:
            unsupported("writing to an array after NumPy has made a view of its values", "take a copy of that view")
        while value.ndim > self.ndim and shapes.is_one(value.shape[0]):
            value = graph.reshape(value, value.shape[1:])
        if not shapes.fits(value.shape, self.sizes):
            given, wanted = shapes.examples(value.shape), shapes.examples(self.sizes)
            raise ValueError(f"could not broadcast input array from shape {given} into shape {wanted}")
        nodes = [self._contents()]
        for view in self.views:
            nodes.append(view.of(nodes[-1]))
        value = graph.broadcast(graph.cast(value, self.dtype), self.sizes)
        if value is not nodes[-1] and 0 not in self.sizes:
            self.storage.write(self.views, nodes[:-1], value)

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.sizes)}>"

    def __format__(self, spec: str) -> str:
        if (values := self.known_values()) is not None:
            return format(values, spec)
        if spec and not current().is_wording:
            unsupported("formatting a traced value", "return it and format the result, or use ckw.on_host")
        return repr(self)

    def known_values(self) -> Any:
        """A copy of them, if they follow from no argument. The trace then holds only while they stay the same."""
        values = current().values(self.node)
        return values if values is None else values[()] if self.is_scalar else values.copy()

    def lend(self, view: Any) -> Any:
        """Notes that a NumPy array stands for part of this one. A write to either would not show in the other."""
        view.flags.writeable, self.storage.is_lent = False, True
        return view

    def _numpy(self, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        try:
            return self.storage.trace.handlers.call(function, args, options)
        except UnsupportedError as error:
            return call_numpy(function, args, options, error)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        try:
            return self.storage.trace.handlers.call_ufunc(ufunc, method, inputs, options)
        except UnsupportedError as error:
            return call_numpy(getattr(ufunc, method), inputs, options, error)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        return self._numpy(function, args, options)

    def __getitem__(self, key: Any) -> Any:
        return self._numpy(operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self._numpy(operator.setitem, (self, key, value), {})

    def length(self) -> Any:
        """What `len` gives, but a dynamic size stays so."""
        if not self.sizes:
            raise TypeError("len() of unsized object")
        return as_number(self.sizes[0])

    def __len__(self) -> int:
        return operator.index(self.length())

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        if callable(getattr(np.ndarray, name)) and self.known_values() is not None:
            return lambda *args, **options: call_numpy(
                getattr(np.ndarray, name), (self, *args), options, _missing(name)
            )
        raise _missing(name)

    __bool__ = _by_value(
        bool,
        "a test in `match`, `sorted`, a `key=`, a generator or code that cannot be followed",
        "use `if` in a plain function, or np.where, np.argmax or np.sort",
    )
    __int__, __float__, __complex__, __index__ = map(_to_python, (int, float, complex, operator.index))

    def item(self, *at: Any) -> Any:
        """One of Python's numbers, even if only the device has its value."""
        at = at[0] if len(at) == 1 and type(at[0]) is tuple else at
        with blame("item"):
            if not at and not shapes.is_one(shapes.count(self.sizes)):
                raise ValueError("can only convert an array of size 1 to a Python scalar")
        element = self[at] if len(at) > 1 else self.flat[at[0] if at else 0]
        if (known := element.known_values()) is not None:
            return known.item()
        if self.dtype.kind == "b":
            return on_device(bool, element.node)
        kind = {"i": int, "u": int, "c": complex}.get(self.dtype.kind, float)
        return current().handlers.call(Number, (kind, [element]), {})

    def tolist(self) -> Any:
        if (known := self.known_values()) is not None:
            return known.tolist()
        if shapes.count(shapes.examples(self.sizes)) > _MAX_LISTED:
            unsupported(f"making a list of more than {_MAX_LISTED} traced values", "keep them an array")
        return [each.tolist() for each in self] if self.sizes else self.item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if (values := self.known_values()) is None and (values := current().computed_now(self.node)) is None:
            unsupported(
                "giving a traced array to code that needs its values",
                "call that code through ckw.on_host, or outside the fused function",
            )
        made = np.asarray(values, dtype)
        return self.lend(made) if made is values and not copy and not current().blind else made

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True, **options: Any
    ) -> Any:
        """Beyond NumPy's arguments it takes `saturate` and `rounding`, as a tile's does."""
        with blame("astype"):
            if not np.can_cast(self.dtype, dtype := supported(dtype), casting):
                raise TypeError(f"cannot cast from {self.dtype} to {dtype} according to the rule {casting!r}")
            if unknown := {*options} - {"saturate", "rounding"}:
                raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
            order = letter(self, order)
        if (
            not copy
            and dtype == self.dtype
            and (order == "K" or layouts.is_contiguous(self.sizes, self.steps(), order))
        ):
            return self
        converted = Storage(graph.cast(self.node, dtype, **options), as_copy(self))
        return Traced(converted, is_scalar=self.is_scalar).copy(order)

    def copy(self, order: str = "C") -> Any:
        return self if self.is_scalar else np.copy(self, order)  # type: ignore[call-overload]

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *order: Any) -> Any:
        return np.transpose(self, order[0] if len(order) == 1 and not is_number(order[0]) else order or None)

    def flatten(self, order: Any = "C") -> Any:
        return array(graph.reshape(self.node, (self.node.size,))) if order == "C" else np.ravel(self, order).copy()

    def view(self, *args: Any, **options: Any) -> Any:
        try:
            return self.storage.trace.setting.makers.call(np.ndarray.view, (self, *args), options)
        except UnsupportedError as error:
            return call_numpy(np.ndarray.view, (self, *args), options, error)

    def __reduce_ex__(self, protocol: Any) -> Any:
        unsupported("pickling a traced array", ELSEWHERE)

    def __hash__(self) -> int:
        if not self.is_scalar:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(_by_value(lambda values: values, "making a key of a dict or set", "index an array with it")(self))

    def __rmul__(self, other: Any) -> Any:
        repeats = self.is_scalar and self.dtype.kind in "iu" and isinstance(other, list | tuple | str)
        return other * operator.index(self) if repeats else super().__rmul__(other)

    def __mul__(self, other: Any) -> Any:
        return self.__rmul__(other) if self.is_scalar and type(other) in (list, tuple, str) else super().__mul__(other)

    def __array_namespace__(self, *, api_version: Any = None) -> Any:
        return np

    def is_integer(self) -> Any:
        return np.isfinite(self) & (np.trunc(self) == self)

    def __contains__(self, value: Any) -> Any:
        return (self == value).any()

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: Any = -1, *args: Any, **options: Any) -> None:
        self[...] = np.sort(self, operator.index(axis), *args, **options)

    def partition(self, kth: Any, axis: Any = -1, *args: Any, **options: Any) -> None:
        self[...] = np.partition(self, kth, operator.index(axis), *args, **options)

    def __pow__(self, exponent: Any) -> Any:
        # NumPy's operator squares for a Python 2, and the square of a bool is an int8, unlike its power.
        squares = self.dtype == bool and type(exponent) is int and exponent == 2
        return np.square(self) if squares else np.power(self, exponent)

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        return np.clip(self, min, max, out)

    def compress(self, condition: Any, axis: Any = None, out: Any = None) -> Any:
        return np.compress(condition, self, axis, out)

    def conjugate(self) -> Any:
        return np.conjugate(self) if self.dtype.kind == "c" else self

    conj, __copy__, __round__ = conjugate, __deepcopy__, _method(np.round)


class Flags:
    """Those of an array's `.flags` that do not depend on where its memory is."""

    def __init__(self, array: Traced) -> None:
        vars(self)["_array"] = array

    def __getattr__(self, name: str) -> bool:
        array: Traced = vars(self)["_array"]
        if name in ("writeable", "w"):
            return array.writeable
        if name == "fnc":
            return self.f and not self.c
        if name not in ("c", "f", "contiguous", "c_contiguous", "f_contiguous"):
            raise _missing(f"flags.{name}")
        return layouts.is_contiguous(array.sizes, array.steps(), name[0].upper())

    def __getitem__(self, name: str) -> bool:
        return self.__getattr__(name.lower())

    def __setattr__(self, name: str, value: Any) -> None:
        unsupported("setting a traced array's flags")


class Flat:
    """An array's `.flat`."""

    def __init__(self, base: Traced) -> None:
        self.base = base

    def copy(self) -> Any:
        return self.base.flatten()

    def __getitem__(self, key: Any) -> Any:
        return self.copy()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        """As in NumPy, too few values are repeated."""
        base = self.base
        flat, new = base.viewed(Lens((shapes.count(base.sizes),))), array(node_of(value, base.dtype))
        if shapes.count(new.sizes) == 1:
            flat[key] = new.reshape(())
        elif 0 not in new.sizes:
            flat[key] = np.resize(new, flat[key].shape)

    def __len__(self) -> int:
        return operator.index(self.base.size)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.copy().__array__(dtype)


for _name in (
    *("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all", "dot", "round", "trace"),
    *("swapaxes", "squeeze", "ravel", "take", "put", "repeat", "choose", "diagonal"),
    *("cumsum", "cumprod", "argsort", "argpartition", "searchsorted", "nonzero"),
):
    setattr(Traced, _name, _method(getattr(np, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(Traced, f"__i{_name}__", _in_place(f"__i{_name}__"))


@functools.lru_cache(maxsize=256)
def _supported(dtype: DType) -> DType:
    if (type := find_type(dtype)) is None:
        unsupported(f"dtype {dtype}", f"use {SUPPORTED}")
    return type.dtype


def supported(dtype: Any) -> DType:
    return _supported(np.dtype(dtype))


def array(node: GraphNode, steps: Steps = None) -> Traced:
    """A new array."""
    return Traced(Storage(node, steps))


def letter(x: Traced, order: str | None) -> str:
    """NumPy's `order` for this array as "C", "F" or "K"."""
    return layouts.resolved(x.sizes, x.steps() if order in ("A", "a") else (), order)


def as_copy(x: Traced, order: str = "K", shape: Shape | None = None) -> Steps:
    """The strides that NumPy gives a copy, or an array of another shape that is made like it."""
    if order == "C" or (order != "F" and x.in_c_order) or len(x.sizes if shape is None else shape) < 2:
        return None
    return lambda: layouts.copied(x.sizes if shape is None else shape, x.steps(), letter(x, order))


def following(shape: Shape, *operands: Any) -> Steps:
    """The strides that NumPy gives a result, to whose shape these operands broadcast."""
    for each in operands:
        if type(each) is Traced and len(each.sizes) > 1 and not each.in_c_order:
            arrays = [x for x in operands if type(x) is Traced and x.ndim > 1]
            return lambda: layouts.natural(shape, *((x.sizes, x.steps()) for x in arrays))
    return None


def result(node: GraphNode, out: Any = None, steps: Steps = None) -> Traced:
    """What a ufunc or a reduction returns."""
    if isinstance(out, tuple):
        (out,) = out
    if out is None:
        return Traced(Storage(node, steps), is_scalar=not node.shape)
    if type(out) is np.ndarray and (values := current().computed_now(node)) is not None:
        out[...] = values
        return out  # type: ignore[return-value]
    if type(out) is np.ndarray and (promote := current().as_target):
        out = promote(out)
    if not isinstance(out, Traced):
        unsupported(f"writing traced values into this {type(out).__name__}", "give a plain NumPy array as out=")
    out.assign(node)
    return out


def has_shape(value: Any, shape: Shape) -> bool:
    """Where NumPy would raise if it had not."""
    own = value.sizes if isinstance(value, Traced) else getattr(value, "shape", None)
    return own is not None and shapes.same(own, shape)


def weak(value: Any) -> bool:
    """Whether it is a Python int, float or complex, which takes its dtype from the other operand."""
    return value.__class__ in (int, float, complex)


def node_of(value: Any, dtype: DType | None = None) -> GraphNode:
    """Any operand as a node, cast to `dtype` if there is one."""
    if type(value) is Traced:
        node = value.node
        if dtype is None or dtype is node.dtype:
            return node
    elif is_number(value):
        if value.__class__ is complex and dtype is not None and dtype.kind not in "cb":
            raise TypeError(f"cannot convert a complex number to {dtype}")
        own = (
            dtype
            if dtype is not None and weak(value)
            else supported(np.asarray(value.value if type(value) is Number else value).dtype)
        )
        register = value.register if type(value) is Number else current().changed_constant(value)
        node = graph.const(value, own) if register is None else current().scalar(register, own)
    elif isinstance(value, list | tuple) and _holds_traced(value):
        node = node_of(current().handlers.table[np.stack](value))
    elif type(value) is Flat:
        node = value.copy().node
    elif isinstance(value, type | np.dtype):
        unsupported("a type in place of a number", "pass a number of that type, such as 0.5 or np.float32(0.5)")
    elif (promoted := current().stand_in(value)) is not value:
        node = promoted.node
    else:
        check_plain(value, "operand")
        if not hasattr(value, "dtype") and not hasattr(value, "__dlpack__"):
            supported((value := np.asarray(value)).dtype)
        node = current().capture(value)
    return node if dtype is None else graph.cast(node, dtype)


def _holds_traced(value: Any) -> bool:
    return any(map(_holds_traced, value)) if isinstance(value, list | tuple) else type(value) in (Traced, Number)


def traced(value: Any) -> Traced:
    if isinstance(value, Traced) or type(value := current().stand_in(value)) is Traced:
        return value
    node = node_of(value)
    return Traced(Storage(node, node.arg.strides if node.op is MicroOp.INPUT else None), writeable=False)
