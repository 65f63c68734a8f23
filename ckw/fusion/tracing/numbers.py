"""Stand-ins for a call's numbers and dynamic sizes. Python computes with them on every call, so no kernel does."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import INT64, GraphNode, MicroOp, extents
from ckw.fusion.mistakes import unsupported
from ckw.fusion.tracing.tape import Literal, Measured, OnDevice
from ckw.fusion.tracing.trace import Trace, active, current
from ckw.ir import node as ir
from ckw.ir import sizes
from ckw.ir.local_sizes import NO_LEAST
from ckw.ir.sizes import Size, Symbolic
from ckw.ir.types import F64, INDEX, find_type
from ckw.writer.operands import as_tile

_NUMBERS = (int, float, complex, np.number, np.bool)
_PARTS = {"real": np.real, "imag": np.imag}


def is_number(value: object) -> bool:
    return isinstance(value, _NUMBERS) or (isinstance(value, np.generic) and find_type(value.dtype) is not None)


class Number:
    """Stands for a Python or NumPy scalar. Where Python needs its value, the trace comes to depend on that."""

    __slots__ = ("_register", "trace", "value")

    def __init__(self, trace: Trace, register: int) -> None:
        self.trace, self._register, self.value = trace, register, trace.tape.values[register]

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # So that isinstance(axis, int) says what it would without the decorator.
        return type(self.value)

    @property
    def register(self) -> int:
        """One that unwatched code has kept from an earlier trace is a constant."""
        return self._register if self.trace is current() else current().tape.add(Literal(self.value), self.value)

    @property
    def on_device(self) -> Any:
        """Its entry on the tape, if only the device has its value."""
        return entry if type(entry := self.trace.tape.entries[self._register]) is OnDevice else None

    def fix(self) -> Any:
        if self.on_device:
            if (known := self.trace.values(self.on_device.node)) is None:
                unsupported(
                    "using the value of a counter, or of a number that follows from the data, in Python",
                    "compute with it, or index a NumPy array",
                )
            return type(self.value)(known)
        return self.trace.tape.fix(self._register) if self.trace is active.get() else self.value

    def as_node(self) -> ir.Node:
        """As the writer takes it. In `ckw.apply`, it becomes one more operand of the function of tiles."""
        operands, kind = self.trace.tile_operands, INDEX if type(self.value) is int else F64
        if operands is None or type(self.value) not in (int, float):
            return as_tile(self.fix()).row(0)
        return operands.setdefault(self.register, ir.symbol(kind, "number", flags=ir.LOADED))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in _PARTS:
            return compute(_PARTS[name], [self])
        return getattr(
            self.value if name in ("dtype", "shape", "ndim") or not hasattr(self.value, name) else self.fix(), name
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.fix(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and ufunc.nout == 1 and all(map(is_number, inputs)):
            return compute(ufunc, inputs)
        return self.trace.handlers.call_ufunc(ufunc, method, inputs, options)

    def __bool__(self) -> bool:
        return bool(self.fix() if self.on_device else static(compute(bool, [self])))

    def __int__(self) -> int:
        return int(self.fix() if type(self.value) is int else static(compute(int, [self])))

    def __float__(self) -> float:
        return float(self.fix())

    def __complex__(self) -> complex:
        return complex(self.fix())

    def conjugate(self) -> Any:
        if self.on_device:
            return compute(complex, [self.real, -self.imag]) if self.__class__ is complex else self
        return compute(_conjugate, [self])

    def __index__(self) -> int:
        return operator.index(self.fix())

    def __hash__(self) -> int:
        return hash(self.fix())

    def __repr__(self) -> str:
        return self._placeholder() or repr(self.fix())

    def __str__(self) -> str:
        return self._placeholder() or str(self.fix())

    def __format__(self, spec: str) -> str:
        return self._placeholder() or format(self.fix(), spec)

    def _placeholder(self) -> str:
        return f"<traced {type(self.value).__name__}>" if self.on_device and self.trace.is_wording else ""

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> Any:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        return compute(round, (self,) if digits is None else (self, digits))


def _conjugate(number: Any) -> Any:
    return number.conjugate()


def is_on_device(value: Any) -> bool:
    return type(value) is Number and value.on_device is not None


def is_size(value: Any) -> bool:
    """Whether it is a Python int that is known without looking at any array."""
    is_counted = not is_on_device(value) or value.on_device.size is not None
    return is_counted and value.__class__ is int and (type(value) is not int or abs(value) < 2**48)


def on_device(kind: type, node: GraphNode, size: Size | None = None) -> Any:
    """A Python number of this type, whose value is the node's."""
    if node.op is MicroOp.CONST:
        return kind(node.arg)
    trace = current()
    return Number(trace, trace.tape.add(OnDevice(node, trace.flow.region, size), kind(1)))


def compute(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """A pure function of numbers, which each later call works out afresh."""
    if (trace := active.get()) is None:
        return function(*map(static, operands))
    if any(map(is_on_device, operands)):
        if (found := trace.handlers.call(Number, (function, operands), {})) is not NotImplemented:
            return found
        operands = [static(each) if is_on_device(each) else each for each in operands]
    tape = trace.tape
    register = tape.compute(function, [x.register if type(x) is Number else tape.add(Literal(x), x) for x in operands])
    if getattr(function, "function", function) in _CHANGE_TYPE:  # It may be wrapped, to take a list.
        tape.fix(tape.compute(type, [register]))
    return Number(trace, register)


# The type of their result depends on their operands' values: 2 ** -1 is a float.
_CHANGE_TYPE = (operator.pow, pow, min, max)


def _binary(function: Callable[..., Any], reflected: bool) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        if is_number(other):
            return compute(function, (other, self) if reflected else (self, other))
        if hasattr(other, "__array_ufunc__"):
            return NotImplemented
        return function(other, self.fix()) if reflected else function(self.fix(), other)

    return method


def _unary(function: Callable[..., Any]) -> Callable[[Number], Any]:
    return lambda self: compute(function, (self,))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(Number, f"__{_name}__", _binary(getattr(operator, f"__{_name}__"), False))
    setattr(Number, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Number, f"__{_name}__", _binary(getattr(operator, _name), False))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Number, f"__{_name}__", _unary(getattr(operator, _name)))
for _name in ("trunc", "floor", "ceil"):
    setattr(Number, f"__{_name}__", _unary(getattr(math, _name)))


def static(value: Any) -> Any:
    """An option with the numbers in it fixed."""
    if type(value) is Number:
        return value.fix()
    return type(value)(map(static, value)) if type(value) in (tuple, list) else value


def _only_on_device(value: Any) -> GraphNode | None:
    """The node of an integer whose value Python cannot have."""
    if is_on_device(value):
        node = value.on_device.node
    elif hasattr(type(value), "known_values") and not value.sizes:
        node = value.node
    else:
        return None
    return node if node.dtype.kind in "iu" and current().values(node) is None else None


def as_size(value: Any) -> Size:
    """Any integer as a length or an offset."""
    if (node := _only_on_device(value)) is not None:
        if type(value) is Number and value.on_device.size is not None:
            return value.on_device.size  # type: ignore[no-any-return]
        return current().flow.size(node, 0 if extents.of(node)[0] >= 0 else NO_LEAST)
    if type(value) is Number and not value.on_device:
        return current().tape.size(value.register)
    if isinstance(value, Symbolic):
        size: Size = sizes.plain(value)
        return size
    trace, value = current(), operator.index(value)
    register = trace.changed_constant(value)
    return value if register is None else trace.tape.size(register)


def as_number(size: Size) -> Any:
    """A size as the function sees it, and as an operand of arithmetic on arrays."""
    if not isinstance(size, Symbolic):
        return size
    if sizes.is_local(size):
        return on_device(int, graph.make(MicroOp.INDEX, INT64, (), indices=[current().flow.value(size)]), size)
    trace = current()
    return Number(trace, trace.tape.add(Measured(size), sizes.example(size)))
