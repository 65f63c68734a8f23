"""Complex tiles: how to make them and take them apart, and what NumPy's functions do to them.

Infinities, NaN and the sides of branch cuts are as in NumPy, which mostly follows C. No step overflows before the
result does.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ckw.errors import TraceError
from ckw.ir import build
from ckw.ir.types import F32, F64
from ckw.writer import math as m
from ckw.writer.arithmetic import absolute, maximum, minimum, static_value, where
from ckw.writer.operands import as_tile, elementwise, in_both_widths
from ckw.writer.tile import FUNCTIONS, Tile, TileLike
from ckw.writer.ufunc import ON_COMPLEX, like_operands, promote, widened

# NumPy multiplies out whole powers below this.
_MAX_WHOLE_POWER = 100


def complex(real: TileLike, imag: TileLike) -> Tile:
    """The complex tile with these parts. Unlike `real + 1j * imag`, it does no arithmetic, so infinities stay apart."""
    operands = [as_tile(real), as_tile(imag)]
    if any(each.type.kind == "c" for each in operands):
        raise TraceError("the parts of a complex number must be real; take their .real or .imag first")
    floats = [*map(widened, promote(np.hypot, operands))]
    return like_operands(in_both_widths(lambda *parts: elementwise(build.pair, *parts), floats), operands)


def real(z: TileLike) -> Tile:
    """`numpy.real`."""
    return as_tile(z).real


def imag(z: TileLike) -> Tile:
    """`numpy.imag`."""
    return as_tile(z).imag


def angle(z: TileLike, deg: bool = False) -> Tile:
    """`numpy.angle`."""
    radians = m.arctan2(imag(z), real(z))
    return radians * (180 / math.pi) if deg else radians


def _swapped(function: Callable[[Tile], Tile]) -> Callable[[Tile], Tile]:
    """A trigonometric function from the hyperbolic one."""

    def turned(z: Tile) -> Tile:
        result = function(complex(z.imag, z.real))
        return complex(result.imag, result.real)

    return turned


def _scaled(z: Tile, factor: Any) -> Tile:
    return complex(z.real * factor, z.imag * factor)


def _divide(a: Tile, b: Tile) -> Tile:
    """Smith's method. A divisor that is mostly imaginary is first given a quarter turn, and so is the dividend."""
    flat = absolute(b.real) >= absolute(b.imag)
    a, b = (where(flat, each, complex(each.imag, -each.real)) for each in (a, b))
    ratio = b.imag / b.real
    quotient = _scaled(complex(a.real + a.imag * ratio, a.imag - a.real * ratio), 1 / (b.real + b.imag * ratio))
    return where(b == 0, _scaled(a, math.inf), quotient)


def _reciprocal(z: Tile) -> Tile:
    flat = absolute(z.imag) <= absolute(z.real)
    large, small = where(flat, z.real, z.imag), where(flat, z.imag, z.real)
    ratio = small / large
    size = large + small * ratio
    return complex(where(flat, 1, ratio) / size, -where(flat, ratio, 1) / size)


def _sign(z: Tile) -> Tile:
    x, y, size = z.real, z.imag, absolute(z)
    along_x = where(m.isinf(y), builtins.complex(math.nan, math.nan), complex(m.sign(x), 0))
    infinite = where(m.isinf(x), along_x, complex(0, where(y > 0, 1, y.dtype.type(-1))))
    return where(size == 0, 0, where(m.isinf(size), infinite, complex(x / size, y / size)))


def _in_range(z: Tile) -> tuple[Tile, Tile]:
    """The number times a power of 4 that keeps its size clear of overflow and subnormals, and the power's root."""
    info, size = z.type.part.finfo, maximum(absolute(z.real), absolute(z.imag))
    one = info.dtype.type(1)
    root = where(size > float(info.max) / 4, 0.5, where(size < 4 * float(info.tiny), 2.0**info.nmant, one))
    return _scaled(z, root * root), root


def _sqrt(z: Tile) -> Tile:
    near, root = _in_range(z)
    large = m.sqrt((absolute(near.real) + absolute(near)) * 0.5) / root
    small = where(large == 0, 0, absolute(z.imag) / (2 * large))
    right = z.real >= 0
    result = complex(where(right, large, small), m.copysign(where(right, small, large), z.imag))
    return where(m.isinf(z.imag), complex(math.inf, z.imag), result)


def _log_size(z: Tile) -> Tile:
    """Near the unit circle, the rounding of a size would be most of its logarithm."""
    x, y = absolute(z.real), absolute(z.imag)
    large, small = maximum(x, y), minimum(x, y)
    near, root = _in_range(z)
    shift = where(root < 1, math.log(4), where(root > 1, -z.type.part.finfo.nmant * math.log(4), root * 0))
    close = 0.5 * m.log1p((large - 1) * (large + 1) + small * small)
    return where((large > 0.7) & (large < 1.5), close, m.log(absolute(near)) + shift)


def _log(z: Tile) -> Tile:
    return complex(_log_size(z), angle(z))


def _overflows(x: Tile) -> Tile:
    """Whether e^x is nearly too large to hold."""
    return x > math.log(x.type.finfo.max) - 1


def _times_exp(x: Tile, z: Tile, factor: float = 1) -> Tile:
    """`e^x z factor`, which may be finite where `e^x` is not."""
    step = m.exp(where(_overflows(x), x * 0.25, x))
    once = _scaled(z, step * factor)
    return where(_overflows(x), _scaled(_scaled(_scaled(once, step), step), step), once)


def _turn(y: Tile) -> Tile:
    return complex(m.cos(y), m.sin(y))


def _exp(z: Tile) -> Tile:
    x, y = z.real, z.imag
    result = _times_exp(x, _turn(y))
    no_direction = where(x > 0, complex(x, math.nan), 0)
    return where(m.isinf(x) & ~m.isfinite(y), no_direction, complex(result.real, where(y == 0, y, result.imag)))


def _expm1(z: Tile) -> Tile:
    half = m.sin(z.imag * 0.5)
    return complex(m.expm1(z.real) * m.cos(z.imag) - 2 * half * half, m.exp(z.real) * m.sin(z.imag))


def _hyperbolic(z: Tile, is_sine: bool) -> Tile:
    x, y, turn = z.real, z.imag, _turn(z.imag)
    side = m.copysign(1, x)
    factors, signs = ((m.sinh(x), m.cosh(x)), (side, 1)) if is_sine else ((m.cosh(x), m.sinh(x)), (1, side))
    far = _times_exp(absolute(x), complex(turn.real * signs[0], turn.imag * signs[1]), 0.5)
    result = where(_overflows(absolute(x)), far, complex(factors[0] * turn.real, factors[1] * turn.imag))
    endless = ~m.isfinite(y)
    on_axis = endless & (x == 0)
    return complex(
        where(endless & m.isinf(x), math.inf, where(on_axis, x, result.real) if is_sine else result.real),
        where(y == 0, y * signs[1], result.imag if is_sine else where(on_axis, 0, result.imag)),
    )


def _tanh(z: Tile) -> Tile:
    """Kahan's formula. Far from the imaginary axis, its squares would overflow."""
    x, y = z.real, z.imag
    tangent, sine = m.tan(y), m.sinh(x)
    secant2 = 1 + tangent * tangent
    size = 1 + secant2 * sine * sine
    near = complex(secant2 * m.sqrt(1 + sine * sine) * sine / size, tangent / size)
    far = complex(m.copysign(1, x), 4 * tangent / secant2 * m.exp(-2 * absolute(x)))
    result = where(((absolute(x) > {F32: 10, F64: 22}[x.type]) & m.isfinite(y)) | m.isinf(x), far, near)
    return complex(
        where(x == 0, x, result.real),
        where((y == 0) | (m.isinf(x) & ~m.isfinite(y)), 0 * m.copysign(1, y), result.imag),
    )


def _is_huge(z: Tile) -> Any:
    """Whether 1 is nothing beside it."""
    limit = 1 / float(z.type.part.finfo.eps)
    return (absolute(z.real) > limit) | (absolute(z.imag) > limit)


def _arcsinh(z: Tile) -> Tile:
    """Kahan's formulas for the inverses get the cuts right by way of the square root's."""
    x, y = z.real, z.imag
    a, b = _sqrt(complex(1 + y, -x)), _sqrt(complex(1 - y, x))
    near = complex(m.arcsinh(a.real * b.imag - b.real * a.imag), m.arctan2(y, a.real * b.real - a.imag * b.imag))
    result = where(_is_huge(z), complex(m.copysign(_log_size(z) + math.log(2), x), m.arctan2(y, absolute(x))), near)
    return complex(result.real, where(y == 0, y, result.imag))


def _arccos(z: Tile) -> Tile:
    x, y = z.real, z.imag
    a, b = _sqrt(complex(1 - x, -y)), _sqrt(complex(1 + x, y))
    near = complex(2 * m.arctan2(a.real, b.real), m.arcsinh(b.real * a.imag - b.imag * a.real))
    result = where(_is_huge(z), complex(m.arctan2(absolute(y), x), m.copysign(_log_size(z) + math.log(2), -y)), near)
    return complex(where(x == 0, math.pi / 2, result.real), result.imag)


def _arccosh(z: Tile) -> Tile:
    turned = _arccos(z)
    return complex(absolute(turned.imag), m.copysign(turned.real, z.imag))


def _arctanh(z: Tile) -> Tile:
    x, y = absolute(z.real), absolute(z.imag)
    size = absolute(_scaled(z, 0.5))
    far = where(m.isinf(size), 0, x / 4 / size / size)
    at_pole = (math.log(2) - m.log(y)) * 0.5
    near = where((x == 1) & (y < z.type.part.finfo.eps), at_pole, m.log1p(4 * x / ((1 - x) * (1 - x) + y * y)) * 0.25)
    turn = m.arctan2(2 * y, (1 - x) * (1 + x) - y * y) * 0.5
    return complex(
        m.copysign(where(x == 0, 0, where(_is_huge(z), far, near)), z.real),
        m.copysign(where(_is_huge(z) & (~m.isnan(z) | m.isinf(y)), math.pi / 2, turn), z.imag),
    )


def _whole_power(base: Tile, count: Tile) -> Tile:
    """To the magnitude of `count`. As in NumPy, the first three powers have no factor of 1, which spoils infinities."""
    total: Any = 1
    square = base
    for bit in range(_MAX_WHOLE_POWER.bit_length()):
        total = where((absolute(count) >> bit) & 1, square * total, total)
        square = square * square
    return where(count == 1, base, where(count == 2, base * base, where(count == 3, base * (base * base), total)))


def _power(base: Tile, exponent: Tile) -> Tile:
    if (value := static_value(exponent)) in (0.5, -1):  # NumPy's `**` does the same.
        return _sqrt(base) if value == 0.5 else _reciprocal(base)
    x = exponent.real
    is_whole = (exponent.imag == 0) & (m.floor(x) == x) & (absolute(x) < _MAX_WHOLE_POWER)
    count = where(is_whole, x, 0).astype(np.int32)
    whole = _whole_power(base, count)
    result = where(is_whole, where(count < 0, 1 / whole, whole), _exp(exponent * _log(base)))
    of_zero = where(x > 0, 0, complex(x * math.nan, math.nan))
    return where(exponent == 0, 1, where(base == 0, of_zero, result))


FUNCTIONS.update({np.real: real, np.imag: imag, np.angle: angle})
# None stands for the implementation that real tiles have.
ON_COMPLEX.update(dict.fromkeys(("add", "subtract", "multiply", "negative", "positive", "square", "isnan")))
ON_COMPLEX.update(dict.fromkeys(("maximum", "minimum", "fmax", "fmin")))
ON_COMPLEX.update(
    absolute=lambda z: m.hypot(z.real, z.imag),
    conjugate=lambda z: complex(z.real, -z.imag),
    divide=_divide,
    reciprocal=_reciprocal,
    sign=_sign,
    rint=lambda z: complex(m.rint(z.real), m.rint(z.imag)),
    isinf=lambda z: m.isinf(z.real) | m.isinf(z.imag),
    isfinite=lambda z: m.isfinite(z.real) & m.isfinite(z.imag),
    sqrt=_sqrt,
    rsqrt=lambda z: 1 / _sqrt(z),
    power=_power,
    float_power=_power,
    exp=_exp,
    exp2=lambda z: _exp(_scaled(z, math.log(2))),
    expm1=_expm1,
    log=_log,
    log2=lambda z: _scaled(_log(z), 1 / math.log(2)),
    log10=lambda z: _scaled(_log(z), 1 / math.log(10)),
    log1p=lambda z: _log(complex(z.real + 1, z.imag)),
    sinh=lambda z: _hyperbolic(z, True),
    cosh=lambda z: _hyperbolic(z, False),
    tanh=_tanh,
    sin=_swapped(m.sinh),
    cos=lambda z: m.cosh(complex(-z.imag, z.real)),
    tan=_swapped(_tanh),
    arcsinh=_arcsinh,
    arccosh=_arccosh,
    arctanh=_arctanh,
    arcsin=_swapped(_arcsinh),
    arccos=_arccos,
    arctan=_swapped(_arctanh),
)
