"""The derivatives of elementwise functions, each one row of the table, and of a product.

A rule must not overflow, underflow or cancel where the derivative itself is an ordinary number.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ckw.fusion.graph import shapes
from ckw.ir.sizes import Size, Symbolic, prefer
from ckw.writer import api as tiles

# From the result's gradient, the result and the operands, the gradient of one operand.
Rule = Callable[..., Any]

_LN2, _ERF_SLOPE = math.log(2), 2 / math.sqrt(math.pi)
# The product of this many numbers from 0.5 to 1 cannot underflow.
_MANTISSAS = 64
# Scaling by a larger power of two overflows any float.
_MAX_EXPONENT = 4096


def length(squares: Any) -> Any:
    """The square root in a norm or a deviation, whose gradient at zero is taken to be zero."""
    return tiles.sqrt(squares)


def _split(x: Any) -> tuple[Any, Any]:
    """`np.frexp`, with a mantissa that has a gradient."""
    exponent = np.frexp(x)[1]
    return np.ldexp(x, -exponent), exponent.astype(np.int64)


def _rounds(length: Size) -> Iterator[tuple[Size, Size]]:
    """How many blocks of what length to multiply out, again and again, until one number is left."""
    if isinstance(length, Symbolic):
        for _ in range(2 if prefer(_MANTISSAS**3 - length) else 6):
            yield (length := (length + _MANTISSAS - 1) // _MANTISSAS), _MANTISSAS
        yield 1, length
    else:
        while length > 1:
            block = min(length, _MANTISSAS)
            yield (length := -(-length // block)), block


def times_the_others(g: Any, x: Any, over: tuple[int, ...]) -> Any:
    """For each element, `g` times the product of the others along these axes. That of all may be out of range."""

    def among_the_others(found: Any) -> Any:
        return found.sum(over, keepdims=True) - found

    zero, infinite, nan, number = x == 0, np.isinf(x), np.isnan(x), x.dtype.type
    own, own_exponent = _split(np.where(zero | nan, 1, np.where(infinite, np.sign(x), x)))
    exponent = own_exponent.sum(over, keepdims=True)
    rows = np.moveaxis(own, over, range(-len(over), 0)).reshape(shapes.count(exponent.sizes), -1)
    for count, block in _rounds(rows.sizes[1]):
        padded = np.pad(rows, ((0, 0), (0, count * block - rows.sizes[1])), constant_values=1)
        rows, carried = _split(padded.reshape(rows.sizes[0], count, block).prod(-1))
        exponent = exponent + carried.sum(1).reshape(exponent.sizes)
    # A single zero among the others stays a factor, for the sake of second derivatives.
    zeros, count = np.where(zero, x, 0), among_the_others(zero)
    factor = np.where(count == 1, among_the_others(zeros), count == 0)
    factor = factor * np.where(among_the_others(nan), np.nan, np.where(among_the_others(infinite), np.inf, number(1)))
    shift = (exponent - own_exponent).clip(-_MAX_EXPONENT, _MAX_EXPONENT).astype(np.int32)
    return np.ldexp(g * factor * (rows.reshape(exponent.sizes) / own), shift)


def _winner(g: Any, y: Any, own: Any, other: Any) -> Any:
    """A tie is shared."""
    return np.where(own == y, np.where(other == y, g * 0.5, g), 0)


def _power_base(g: Any, y: Any, a: Any, b: Any) -> Any:
    lower = a ** (b - 1)
    rounded_to_even = (a < 0) & (b - (b - 1) != 1)
    return np.where(b == 0, 0, g * b * np.where(rounded_to_even, -lower, lower))


def _power_exponent(g: Any, y: Any, a: Any, b: Any) -> Any:
    return np.where(a == 0, 0, g * y * np.log(a))


def _decay(x: Any) -> Any:
    """`exp(-abs(x))`, but with a slope at 0, so that it can be differentiated again."""
    return np.exp(np.where(x < 0, x, -x))


def _tanh(g: Any, y: Any, x: Any) -> Any:
    small = _decay(2 * x)
    return g * (4 * small / ((1 + small) * (1 + small)))


def _share_of_sum(scale: float, g: Any, y: Any, own: Any, other: Any) -> Any:
    """For `logaddexp`, whose result may be too large to tell its operands apart. Equal infinities are a tie."""
    gap = np.where(np.isinf(own) & (own == other), 0, own - other) * scale
    small = _decay(gap)
    return g * (np.where(gap < 0, small, 1) / (1 + small))


def _direction(own: Any, other: Any) -> tuple[Any, Any, Any]:
    """A point's coordinate over its distance from the origin (0 there), that distance times a scale, and the scale."""
    info, larger = np.finfo(own.dtype), np.maximum(abs(own), abs(other))
    # The distance itself may overflow, or be a subnormal with few digits.
    scale = np.where(larger < info.tiny, 1 / info.eps, np.where(larger > info.max / 2, 0.5, info.dtype.type(1)))
    distance = np.hypot(np.where(larger == 0, 1, own * scale), other * scale)
    return own * scale / distance, distance, scale


def _hypot(g: Any, y: Any, own: Any, other: Any) -> Any:
    return g * _direction(own, other)[0]


def _angle(g: Any, y: Any, own: Any, other: Any) -> Any:
    cosine, distance, scale = _direction(other, own)
    return g * cosine / distance * scale


def _symmetric(rule: Rule) -> tuple[Rule, Rule]:
    return rule, lambda g, y, a, b: rule(g, y, b, a)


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
    (np.maximum, np.minimum, np.fmax, np.fmin): _symmetric(_winner),
    (np.hypot,): _symmetric(_hypot),
    (np.arctan2,): (_angle, lambda g, y, a, b: _angle(-g, y, b, a)),
    (np.logaddexp,): _symmetric(partial(_share_of_sum, 1.0)),
    (np.logaddexp2,): _symmetric(partial(_share_of_sum, _LN2)),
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
    (np.log2,): (lambda g, y, x: g * (1 / _LN2) / x,),
    (np.log10,): (lambda g, y, x: g * math.log10(math.e) / x,),
    (np.log1p,): (lambda g, y, x: g / (1 + x),),
    (np.sin,): (lambda g, y, x: g * np.cos(x),),
    (np.cos,): (lambda g, y, x: -g * np.sin(x),),
    (np.tan,): (lambda g, y, x: g * (1 + y * y),),
    (np.arcsin,): (lambda g, y, x: g / np.sqrt((1 - x) * (1 + x)),),
    (np.arccos,): (lambda g, y, x: -g / np.sqrt((1 - x) * (1 + x)),),
    (np.arctan,): (lambda g, y, x: g / np.hypot(x, 1) / np.hypot(x, 1),),
    (np.sinh,): (lambda g, y, x: g * np.cosh(x),),
    (np.cosh,): (lambda g, y, x: g * np.sinh(x),),
    (np.tanh,): (_tanh,),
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
