"""The numbers that a fused function is called with. Python computes with them on every call, so no kernel does."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckw.runtime.values.keys import value_key

_ANYTHING = object()


class Tape:
    """Host arithmetic as a list of steps, each of which adds one register. The call's numbers come first."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.steps: list[tuple[Callable[..., Any], tuple[int, ...], object]] = []

    def record(self, function: Callable[..., Any], operands: Sequence[Any], fixed: bool = False) -> Number:
        """With `fixed`, the trace holds only for calls in which this step has the same result."""
        numbers = [x if type(x) is Number else self._add(lambda x=x: x, (), x, False) for x in operands]
        return self._add(function, numbers, function(*(each.value for each in numbers)), fixed)

    def _add(self, function: Callable[..., Any], operands: Sequence[Number], value: Any, fixed: bool) -> Number:
        self.steps.append(
            (function, tuple(each.register for each in operands), value_key(value) if fixed else _ANYTHING)
        )
        return Number(self, self._count + len(self.steps) - 1, value)

    def run(self, registers: list[Any]) -> bool:
        """Fills in the remaining registers. False if the trace does not hold for these numbers."""
        for function, operands, expected in self.steps:
            registers.append(function(*[registers[each] for each in operands]))
            if expected is not _ANYTHING and value_key(registers[-1]) != expected:
                return False
        return True


def is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number | np.bool)


def _same(value: Any) -> Any:
    return value


class Number:
    """Stands for a Python or NumPy scalar. Where Python needs its value, the trace comes to depend on that."""

    def __init__(self, tape: Tape, register: int, value: Any) -> None:
        self.tape, self.register, self.value = tape, register, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # So that isinstance(axis, int) says what it would without the decorator.
        return type(self.value)

    def fix(self, function: Callable[..., Any] = _same) -> Any:
        return self.tape.record(function, [self], fixed=True).value

    def compute(self, function: Callable[..., Any], operands: Sequence[Any]) -> Number:
        result = self.tape.record(function, operands)
        if function is operator.pow:  # 2 ** -1 is a float.
            result.fix(type)
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(
            self.value if name in ("dtype", "shape", "ndim") or not hasattr(self.value, name) else self.fix(), name
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.fix(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and ufunc.nout == 1 and all(map(is_number, inputs)):
            return self.compute(ufunc, inputs)
        return FALLBACK[0](ufunc, method, *inputs, **options)

    def __hash__(self) -> int:
        return hash(self.fix())

    def __repr__(self) -> str:
        return repr(self.fix())

    def __format__(self, spec: str) -> str:
        return format(self.fix(), spec)

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> Any:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Number:
        return self.compute(round, (self, digits))


# The ufuncs of traced arrays, which a number and a captured array need too.
FALLBACK: list[Callable[..., Any]] = []


def _binary(function: Callable[..., Any], reflected: bool) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        if is_number(other):
            return self.compute(function, (other, self) if reflected else (self, other))
        if hasattr(other, "__array_ufunc__"):
            return NotImplemented
        return function(other, self.fix()) if reflected else function(self.fix(), other)

    return method


def _unary(function: Callable[..., Any], fixes: bool) -> Callable[[Number], Any]:
    return lambda self: self.fix(function) if fixes else self.compute(function, (self,))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(Number, f"__{_name}__", _binary(getattr(operator, f"__{_name}__"), False))
    setattr(Number, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Number, f"__{_name}__", _binary(getattr(operator, _name), False))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Number, f"__{_name}__", _unary(getattr(operator, _name), False))
for _name in ("trunc", "floor", "ceil"):
    setattr(Number, f"__{_name}__", _unary(getattr(math, _name), False))
for _function in (bool, int, float, operator.index):
    setattr(Number, f"__{_function.__name__}__", _unary(_function, True))


def static(value: Any) -> Any:
    """An option with the numbers in it fixed."""
    if type(value) is Number:
        return value.fix()
    return type(value)(map(static, value)) if type(value) in (tuple, list) else value
