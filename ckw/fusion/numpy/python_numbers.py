"""Python's own arithmetic, on numbers that only the device has: counters, carried numbers, and `int` of an element.

An int is an int64 there and a float a float64. What would raise in Python, or leave 64 bits, is checked as it happens.
"""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, INT64, MapFunction, extents
from ckw.fusion.graph.indices import as_index
from ckw.fusion.mistakes import BadDivisionError, BadNumberError, BadValueError, BigNumberError, OtherTypeError
from ckw.fusion.tracing.array import Traced, node_of, result, supported
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import Number, as_number, as_size, is_on_device, is_size, on_device, static
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size, prefer
from ckw.writer import api as tiles

_KINDS: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float, "V": float, "c": complex}
_PYTHON = (bool, int, float, complex)
_ARITHMETIC: dict[Any, Any] = {
    operator.add: np.add, operator.sub: np.subtract, operator.mul: np.multiply, operator.truediv: np.divide,
    operator.floordiv: np.floor_divide, operator.mod: np.remainder, operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or, operator.xor: np.bitwise_xor, operator.lshift: np.left_shift,
    operator.rshift: np.right_shift, operator.neg: np.negative, operator.pos: np.positive, operator.abs: np.absolute,
    abs: np.absolute, operator.invert: np.invert,
}  # fmt: skip
_COMPARISONS: dict[Any, Any] = {
    operator.lt: np.less, operator.le: np.less_equal, operator.gt: np.greater, operator.ge: np.greater_equal,
    operator.eq: np.equal, operator.ne: np.not_equal,
}  # fmt: skip
_RENAMED = {"pow": "power", "phase": "angle", "atan2": "arctan2"} | {
    f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
}
_MAY_RAISE = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh asin acos acosh atanh fmod pow"
_NEVER_RAISE = "tanh atan atan2 asinh fabs copysign cbrt hypot degrees radians isnan isinf isfinite phase"
# A carried int would need more rounds than any loop has, to overflow by steps of this size.
_SMALL_STEP = 2**20


def _scalar(value: Any, kind: type) -> Any:
    return result(node_of(value, supported(kind)))


def _number(scalar: Any) -> Any:
    kind = _KINDS[scalar.dtype.kind]
    return on_device(kind, node_of(scalar, supported(kind)))


def _kind(value: Any) -> type:
    return value.__class__ if value.__class__ in _PYTHON else _KINDS[value.dtype.kind]


def _raise_if(wrong: Any, kind: Any, message: str) -> None:
    is_traced = type(wrong) is Traced or is_on_device(wrong)
    current().raise_if(node_of(wrong if is_traced else bool(wrong), BOOL), kind, message)


def _compared(function: Any, gap: Size) -> Any:
    """`function(gap, 0)`"""
    facts = {
        operator.lt: [-1 - gap], operator.le: [-gap], operator.gt: [gap - 1], operator.ge: [gap],
    }.get(function, [gap, -gap])  # fmt: skip
    open_ = [each for each in facts if not prefer(each)]
    if not open_ or any(prefer(-1 - each) for each in open_):
        return bool(open_) == (function is operator.ne)
    node = graph.test((), map(as_index, open_))
    return on_device(bool, graph.negate(node) if function is operator.ne else node)


def _of_sizes(function: Any, operands: Sequence[Any]) -> Any:
    """The result, if it is a size again or a test of one. Else None."""
    if not all(map(is_size, operands)):
        return None
    a, b = (*map(as_size, operands), 0)[:2]
    if function in _COMPARISONS:
        return _compared(function, a - b)
    if function in (abs, operator.abs):
        return as_number(current().flow.larger(a, -a))
    if function is operator.pow and isinstance(b, int) and 0 <= b <= 2:
        function, (a, b) = operator.mul, ((1, 1), (a, 1), (a, a))[b]
    divides = function in (operator.floordiv, operator.mod) and prefer(b - 1)
    if divides or function in (operator.add, operator.sub, operator.mul, operator.neg, operator.pos):
        size = function(a, b) if len(operands) > 1 else -a if function is operator.neg else a
        return as_number(size) if extents.is_modest(size) else None
    return None


def _check_overflow(function: Any, a: Any, b: Any, found: Any) -> None:
    (low, high), other = extents.of(a.node), extents.of(b.node)
    reach = max(-low, high), max(-other[0], other[1])
    if function in (operator.add, operator.sub):
        wrong = ((a ^ found) & ((b if function is operator.add else ~b) ^ found)) < 0
        is_safe = sum(reach) < 2**63 or (min(reach) <= _SMALL_STEP and max(reach) == extents.ANY[1] + 1)
    elif function is operator.lshift:
        wrong, is_safe = (found >> b) != a, reach[1] < 63 and reach[0] << reach[1] < 2**63
    else:
        wrong = abs(function(a.astype(np.float32), b.astype(np.float32))) >= 2.0**63
        is_safe = (function is operator.mul or reach[1] < 64) and function(*reach) < 2**63
    if not is_safe:
        _raise_if(wrong, BigNumberError, "a Python int that the device computes has outgrown 64 bits; use np.uint64")


def _arithmetic(function: Any, *operands: Any) -> Any:
    kinds = [*map(_kind, operands)]
    kind = type(function(*[each(1) for each in kinds]))  # Python judges the types.
    common = max(*kinds, kind, key=_PYTHON.index)
    scalars = [_scalar(each, common) for each in operands]
    found, last = (_ARITHMETIC.get(function) or _COMPARISONS[function])(*scalars), operands[-1]
    if function in (operator.truediv, operator.floordiv, operator.mod) and not extents.is_positive(scalars[1].node):
        _raise_if(last == 0, BadDivisionError, "division by zero")
    if function in (operator.lshift, operator.rshift) and extents.of(scalars[1].node)[0] < 0:
        _raise_if(scalars[1] < 0, BadValueError, "negative shift count")
    if kind is int and function in (operator.add, operator.sub, operator.mul, operator.lshift):
        _check_overflow(function, scalars[0], scalars[1], found)
    return _number(found)


def _power(base: Any, exponent: Any) -> Any:
    kinds = _kind(base), _kind(exponent)
    is_whole = kinds[1] in (bool, int)
    if is_whole and kinds[0] in (bool, int) and (is_on_device(is_negative := exponent < 0) or not is_negative):
        a, b = _scalar(base, int), _scalar(exponent, int)
        _raise_if(is_negative, OtherTypeError, "an int to a traced negative power; make it a float")
        found = result(graph.apply(MapFunction(np.power), INT64, a.node, b.node))
        _check_overflow(operator.pow, a, b, found)
        return _number(found)
    kind = complex if complex in kinds else float
    a, b = _scalar(base, kind), _scalar(exponent, kind)
    if kind is float and not is_whole and not extents.is_positive(a.node, or_zero=True):
        _raise_if((a < 0) & (b != np.floor(b)), OtherTypeError, "a negative float to a fractional power is complex")
    if kind is float and not extents.is_positive(a.node) and not extents.is_positive(b.node, or_zero=True):
        _raise_if((a == 0) & (b < 0), BadDivisionError, "0.0 cannot be raised to a negative power")
    return _number(a**b)


def _whole(rounding: Callable[..., Any], value: Any) -> Any:
    if (kind := _kind(value)) is complex:
        raise TypeError("a complex number cannot be made an int")
    if value.__class__ is int:
        return value
    if kind is not float:
        if getattr(value, "dtype", None) == np.uint64:
            _raise_if(value >= 2**63, BigNumberError, "a Python int that the device computes has outgrown 64 bits")
        return _number(_scalar(value, int))
    x = value if type(value) is Traced else _scalar(value, float)
    _raise_if(x != x, BadValueError, "cannot convert float NaN to integer")
    _raise_if(abs(x.astype(np.float32)) >= 2.0**63, BigNumberError, "cannot convert this float to an int of 64 bits")
    return _number(rounding(x).astype(np.int64))


def _round(value: Any, digits: Any = None) -> Any:
    if digits is None:
        return _whole(np.rint, value)
    if type(value) is not Traced:  # Python rounds the decimal digits, and NumPy a product.
        return round(static(value), digits)
    return np.round(value, digits)


def _math(name: str, kind: type, *operands: Any) -> Any:
    if name == "log" and len(operands) == 2:
        return _math(name, kind, operands[0]) / _math(name, kind, operands[1])
    if name == "hypot" and len(operands) != 2:
        return functools.reduce(functools.partial(_math, name, kind), operands, 0.0)
    if kind is float and complex in map(_kind, operands):
        raise TypeError("must be real number, not complex")
    scalars = [_scalar(each, kind) for each in operands]
    found = getattr(np, _RENAMED.get(name, name))(*scalars)
    if name == "sqrt" and kind is float:
        if not extents.is_positive(scalars[0].node, or_zero=True):
            _raise_if(scalars[0] < 0, BadValueError, "math domain error")
    elif name in ("sin", "cos", "tan") and kind is float:
        _raise_if(np.isinf(scalars[0]), BadValueError, "math domain error")
    elif name not in _NEVER_RAISE.split() and name != "sqrt":
        grows = name in ("exp", "exp2", "expm1", "sinh", "cosh", "pow")
        wrong = functools.reduce(operator.and_, map(np.isfinite, scalars), ~np.isfinite(found))
        _raise_if(wrong, *((BadNumberError, "math range error") if grows else (BadValueError, "math domain error")))
    return _number(found)


def _of_tiles(function: Callable[..., Any], value: Any) -> Any:
    node = _scalar(value, float).node
    return on_device(float, graph.apply(MapFunction(function), node.dtype, node))


def _complex(real: Any, imag: Any = None) -> Any:
    if imag is None or complex in map(_kind, (real, imag)):
        return _number(_scalar(real, complex) + (0 if imag is None else _scalar(imag, complex) * 1j))
    return on_device(complex, graph.pair(_scalar(real, float).node, _scalar(imag, float).node))


def _is_close(a: Any, b: Any) -> Any:
    a, b = _scalar(a, float), _scalar(b, float)
    return _number((a == b) | (np.isfinite(a - b) & (abs(a - b) <= 1e-9 * np.maximum(abs(a), abs(b)))))


def _float(value: Any) -> Any:
    return _number(_scalar(value, float))


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{each: functools.partial(_arithmetic, each) for each in (*_ARITHMETIC, *_COMPARISONS)},
    **{
        getattr(module, name): functools.partial(_math, name, kind)
        for module, kind in ((math, float), (cmath, complex))
        for name in f"{_MAY_RAISE} {_NEVER_RAISE}".split()
        if hasattr(module, name)
    },
    **{
        function: functools.partial(_whole, rounding)
        for function, rounding in (
            (int, np.trunc),
            (math.trunc, np.trunc),
            (math.floor, np.floor),
            (math.ceil, np.ceil),
        )
    },
    **{
        each: functools.partial(_of_tiles, on_tiles)
        for each, on_tiles in ((math.erf, tiles.erf), (math.erfc, tiles.erfc))
    },
    math.gcd: lambda a, b: _number(np.gcd(_scalar(a, int), _scalar(b, int))),
    np.real: lambda value: _number(np.real(_scalar(value, _kind(value)))),
    np.imag: lambda value: _number(np.imag(_scalar(value, _kind(value)))),
    operator.pow: _power,
    pow: _power,
    round: _round,
    float: _float,
    bool: lambda value: _number(_scalar(value, bool)),
    math.isclose: _is_close,
    complex: _complex,
}


def _compute(function: Any, operands: Sequence[Any]) -> Any:
    """Some of the operands are only on the device. NotImplemented if this is none of Python's functions of numbers."""
    if isinstance(function, np.ufunc):
        return current().handlers.call_ufunc(function, "__call__", operands, {})
    if isinstance(function, type) and issubclass(function, np.generic) and len(operands) == 1:
        return result(node_of(operands[0], supported(function)))
    if function not in _FUNCTIONS:
        return NotImplemented
    is_operator = function in _ARITHMETIC or function in _COMPARISONS or function in (pow, operator.pow)
    if is_operator and any(each.__class__ not in _PYTHON for each in operands):  # NumPy's scalars follow NumPy.
        ufunc: Any = _ARITHMETIC.get(function) or _COMPARISONS.get(function) or np.power
        return ufunc(*(x if x.__class__ in _PYTHON or type(x) is Traced else result(node_of(x)) for x in operands))
    found = _of_sizes(function, operands) if is_operator else None
    return _FUNCTIONS[function](*operands) if found is None else found


TABLE: Table = {Number: _compute}
