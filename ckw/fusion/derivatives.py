"""The derivatives of elementwise functions. A new one is one row of the table."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ckw.writer import api as tiles

# From the result's gradient, the result and the operands, the gradient of one operand.
Rule = Callable[..., Any]

_LN2, _ERF_SLOPE = math.log(2), 2 / math.sqrt(math.pi)


def length(squares: Any) -> Any:
    """The square root in a norm or a deviation, whose gradient at zero is taken to be zero."""
    return tiles.sqrt(squares)


def _winner(g: Any, y: Any, own: Any, other: Any) -> Any:
    """A tie is shared."""
    return np.where(own == y, np.where(other == y, g * 0.5, g), 0)


def _power_base(g: Any, y: Any, a: Any, b: Any) -> Any:
    return np.where(b == 0, 0, g * b * a ** (b - 1))


def _power_exponent(g: Any, y: Any, a: Any, b: Any) -> Any:
    return np.where(a == 0, 0, g * y * np.log(a))


_EXTREME = (_winner, lambda g, y, a, b: _winner(g, y, b, a))
_SAME = (lambda g, y, x: g,)
_FLAT = (None, None)

_TABLE: dict[tuple[Any, ...], tuple[Rule | None, ...]] = {
    (np.add,): (lambda g, y, a, b: g, lambda g, y, a, b: g),
    (np.subtract,): (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    (np.multiply,): (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    (np.divide,): (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    (np.power, np.float_power): (_power_base, _power_exponent),
    (np.remainder,): (lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b)),
    (np.fmod,): (lambda g, y, a, b: g, lambda g, y, a, b: -g * np.rint((a - y) / b)),
    (np.maximum, np.minimum, np.fmax, np.fmin): _EXTREME,
    (np.hypot,): (lambda g, y, a, b: g * a / y, lambda g, y, a, b: g * b / y),
    (np.arctan2,): (lambda g, y, a, b: g * b / (a * a + b * b), lambda g, y, a, b: -g * a / (a * a + b * b)),
    (np.logaddexp,): (lambda g, y, a, b: g * np.exp(a - y), lambda g, y, a, b: g * np.exp(b - y)),
    (np.logaddexp2,): (lambda g, y, a, b: g * np.exp2(a - y), lambda g, y, a, b: g * np.exp2(b - y)),
    (np.copysign,): (lambda g, y, a, b: g * np.sign(a) * np.sign(y), None),
    (np.ldexp,): (lambda g, y, a, b: np.ldexp(g, b), None),
    (np.heaviside,): (None, lambda g, y, a, b: np.where(a == 0, g, 0)),
    (np.sign, np.floor, np.ceil, np.trunc, np.rint, np.floor_divide): _FLAT,
    (np.positive, np.conjugate): _SAME,
    (np.negative,): (lambda g, y, x: -g,),
    (np.absolute, np.fabs): (lambda g, y, x: g * np.sign(x),),
    (np.square,): (lambda g, y, x: g * 2 * x,),
    (np.reciprocal,): (lambda g, y, x: -g * y * y,),
    (np.sqrt,): (lambda g, y, x: g * 0.5 / y,),
    (length,): (lambda g, y, x: np.where(y == 0, 0, g * 0.5 / y),),
    (tiles.rsqrt,): (lambda g, y, x: g * -0.5 * y * y * y,),
    (np.cbrt,): (lambda g, y, x: g / (3 * y * y),),
    (np.exp,): (lambda g, y, x: g * y,),
    (np.exp2,): (lambda g, y, x: g * y * _LN2,),
    (np.expm1,): (lambda g, y, x: g * np.exp(x),),
    (np.log,): (lambda g, y, x: g / x,),
    (np.log2,): (lambda g, y, x: g / (x * _LN2),),
    (np.log10,): (lambda g, y, x: g / (x * math.log(10)),),
    (np.log1p,): (lambda g, y, x: g / (1 + x),),
    (np.sin,): (lambda g, y, x: g * np.cos(x),),
    (np.cos,): (lambda g, y, x: -g * np.sin(x),),
    (np.tan,): (lambda g, y, x: g * (1 + y * y),),
    (np.arcsin,): (lambda g, y, x: g / np.sqrt((1 - x) * (1 + x)),),
    (np.arccos,): (lambda g, y, x: -g / np.sqrt((1 - x) * (1 + x)),),
    (np.arctan,): (lambda g, y, x: g / (1 + x * x),),
    (np.sinh,): (lambda g, y, x: g * np.cosh(x),),
    (np.cosh,): (lambda g, y, x: g * np.sinh(x),),
    (np.tanh,): (lambda g, y, x: g * (1 - y * y),),
    (np.arcsinh,): (lambda g, y, x: g / np.hypot(x, 1),),
    (np.arccosh,): (lambda g, y, x: g / (np.sqrt(x - 1) * np.sqrt(x + 1)),),
    (np.arctanh,): (lambda g, y, x: g / ((1 - x) * (1 + x)),),
    (np.degrees, np.rad2deg): (lambda g, y, x: np.degrees(g),),
    (np.radians, np.deg2rad): (lambda g, y, x: np.radians(g),),
    (tiles.erf,): (lambda g, y, x: g * _ERF_SLOPE * np.exp(-x * x),),
    (tiles.erfc,): (lambda g, y, x: g * -_ERF_SLOPE * np.exp(-x * x),),
}

# By name, so that a ufunc and the writer's function for it share a row.
DERIVATIVES = {function.__name__: rules for functions, rules in _TABLE.items() for function in functions}
DERIVATIVES["astype"] = _SAME
