"""A symbolic size that passes for the Python int that operators' implementations are promised."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ckw.ir.sizes import Size, Symbolic, equal, plain


def dimension(size: Size) -> Any:
    return Dimension(size.terms) if isinstance(size, Symbolic) else size


def fixed(value: Any) -> Any:
    """With an int in place of each size, in tuples and lists too."""
    if type(value) in (tuple, list):
        return type(value)(map(fixed, value))
    return operator.index(value) if isinstance(value, Symbolic) else value


def _is_exact(value: object) -> bool:
    return isinstance(value, Symbolic) or type(value) in (int, bool)


class Dimension(Symbolic):
    """Integer arithmetic stays symbolic, comparisons record guards, and every other use fixes its value."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def _arithmetic(self, function: Callable[[Size, Size], Size], a: Any, b: Any) -> Any:
        return dimension(function(plain(a), plain(b)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute '{name}'")
        return getattr(fixed(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(fixed(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:  # type: ignore[override]
        if any(map(_is_tile, inputs)):
            return NotImplemented
        return getattr(ufunc, method)(*fixed(inputs), **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return int, (fixed(self),)

    def __deepcopy__(self, memo: object) -> Dimension:
        return self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __pos__(self) -> Dimension:
        return self


def _is_tile(value: object) -> bool:
    return hasattr(value, "weak")


def _binary(function: Callable[..., Any], exact: Callable[[Any, Any], Any] | None, reflected: bool = False) -> Any:
    """`exact` serves if the other operand is a size too. A tile takes this one as it is."""

    def method(self: Dimension, other: Any, *more: Any) -> Any:
        if exact and _is_exact(other):
            return exact(self, other)
        if _is_tile(other) or (function in (operator.eq, operator.ne) and isinstance(other, str | None)):
            return NotImplemented
        return function(*fixed((other, self) if reflected else (self, other, *more)))

    return method


def _comparison(name: str) -> Any:
    exact, general = getattr(Symbolic, name), _binary(getattr(operator, name), getattr(Symbolic, name))
    return lambda self, other: exact(self, other) if type(other) is float and other == other else general(self, other)


def _fixing(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(fixed(self), *others)


for _name in ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "and", "or", "xor", "lshift", "rshift"):
    _function = pow if _name == "pow" else getattr(operator, f"__{_name}__")
    for _side in ("", "r"):
        _method = f"__{_side}{_name}__"
        setattr(Dimension, _method, _binary(_function, vars(Symbolic).get(_method), bool(_side)))
for _method in ("__lt__", "__le__", "__gt__", "__ge__"):
    setattr(Dimension, _method, _comparison(_method))
Dimension.__eq__ = _binary(operator.eq, equal)  # type: ignore[method-assign]
Dimension.__ne__ = _binary(operator.ne, lambda a, b: not equal(a, b))  # type: ignore[method-assign]
for _function in (hash, int, float, repr, str, format, round, math.trunc, math.floor, math.ceil, operator.invert):
    setattr(Dimension, f"__{_function.__name__}__", _fixing(_function))
