"""Mathematical functions. One that OpenCL has is one row of the table at the end."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from ckw.errors import TraceError
from ckw.ir import build
from ckw.ir.types import BF16, F16, I32, SIGNED, U8, UNSIGNED
from ckw.writer.arithmetic import absolute, clip, maximum, where
from ckw.writer.operands import as_tile, elementwise, in_both_widths
from ckw.writer.tile import FUNCTIONS, Tile, TileLike
from ckw.writer.ufunc import TileFunction, builtin, cast, define, native

_MAX_DECIMALS = 308


def _bits(x: Tile) -> Tile:
    return x.view(SIGNED[x.type.size].dtype)


def _magnitude(x: Tile) -> Any:
    """As an unsigned integer, which holds that of the least signed one."""
    return absolute(x).astype(UNSIGNED[x.type.size].dtype)


def _sign(x: Tile) -> Tile:
    return where(x > 0, 1, where(x < 0, 0 - cast(as_tile(1), x.type), absolute(x)))


def _gcd(a: Tile, b: Tile) -> Tile:
    return cast(builtin("gcd", np.gcd)(_magnitude(a), _magnitude(b)), a.type)


def _lcm(a: Tile, b: Tile) -> Tile:
    return cast(_magnitude(a) // _gcd(a, b).astype(UNSIGNED[a.type.size].dtype) * _magnitude(b), a.type)


def _log_add_exp(base: float) -> TileFunction:
    def implementation(a: Tile, b: Tile) -> Any:
        gap = where(a == b, 0, -absolute(a - b))  # Equal infinities have no difference.
        return maximum(a, b) + log1p(exp(gap) if base == math.e else exp2(gap)) * (1 / math.log(base))

    return implementation


def _next_after(x: Tile, towards: Tile) -> Tile:
    step = where((x < towards) == (x > 0), 1, -1).astype(SIGNED[x.type.size].dtype)
    least = copysign(x.type.finfo.smallest_subnormal, towards)
    moved = where(x == 0, least, (_bits(x) + step).view(x.dtype))
    return where(isnan(x) | isnan(towards), math.nan, where(x == towards, x if x.type is F16 else towards, moved))


def _spacing(x: Tile) -> Tile:
    far = cast(as_tile(math.inf), x.type)
    # NumPy's float16 version always measures upwards; the others measure away from zero, bfloat16's even at -0.
    towards = far if x.type is F16 else copysign(far, x) if x.type is BF16 else where(x < 0, -far, far)
    return where(isinf(x), math.nan, _next_after(x, towards) - x)


def _modf(x: Tile) -> tuple[Tile, Tile]:
    return copysign(where(isinf(x), 0, x - trunc(x)), x), trunc(x)


def _frexp(x: Tile) -> tuple[Tile, Tile]:
    info = x.type.finfo
    tiny = absolute(x) < info.tiny
    bits = _bits(where(tiny, x * 2.0**info.nmant, x))
    field = (bits >> info.nmant) & (2 * info.maxexp - 1)
    ordinary = isfinite(x) & (x != 0)
    fraction = (bits - ((field - (info.maxexp - 2)) << info.nmant)).view(x.dtype)
    exponent = cast(field, I32) - (info.maxexp - 2) - cast(tiny, I32) * info.nmant
    return where(ordinary, fraction, x), where(ordinary, exponent, 0)


def _ldexp(x: Tile, exponent: Tile) -> Tile:
    """Scales the fraction in two steps, of which only the second can round."""
    info = x.type.finfo
    fraction, own = _frexp(x)
    total = clip(own + cast(clip(exponent, -(2**14), 2**14), I32), 2 * info.minexp, 2 * info.maxexp - 2)
    for part in (total // 2, total - total // 2):
        fraction = fraction * (cast(part + (info.maxexp - 1), SIGNED[x.type.size]) << info.nmant).view(x.dtype)
    return fraction


def round(x: TileLike, decimals: int = 0) -> Tile:
    """`numpy.round`: ties go to the even digit. `decimals` is a Python int, and may be negative for floats."""
    tile = as_tile(x)
    if not hasattr(decimals, "__index__") or abs(places := operator.index(decimals)) > _MAX_DECIMALS:
        raise TraceError(f"cannot round to {decimals!r} decimals; give an int from -{_MAX_DECIMALS} to {_MAX_DECIMALS}")
    if tile.type.kind == "c":
        parts = [round(tile.real, places), round(tile.imag, places)]
        rounded: Tile = in_both_widths(functools.partial(elementwise, build.pair), parts)
        return rounded
    if tile.type.kind != "f":
        if places < 0:
            raise TraceError(f"cannot round {tile.dtype} to {places} decimals; use // and *, or convert with .astype()")
        return tile
    if places == 0:
        return rint(tile)
    scale = 10.0 ** abs(places)
    return rint(tile * scale) / scale if places > 0 else rint(tile / scale) * scale


FUNCTIONS[np.round] = FUNCTIONS[np.around] = round


square = define(np.square, lambda x: x * x)
reciprocal = define(np.reciprocal, lambda x: 1 / x if x.type.kind == "f" else where(_magnitude(x) == 1, x, 0))
conjugate = conj = define(np.conjugate, lambda x: x)
sign = define(np.sign, _sign)
heaviside = define(np.heaviside, lambda x, middle: where(x == 0, middle, where(x < 0, 0, _sign(x))))
fmax = define(np.fmax, lambda a, b: where((a >= b) | (b != b), a, b))
fmin = define(np.fmin, lambda a, b: where((a <= b) | (b != b), a, b))
isnan = define(np.isnan, lambda x: x != x)
isinf = define(np.isinf, lambda x: absolute(x) == math.inf if x.type.kind == "f" else x != x)
isfinite = define(np.isfinite, lambda x: absolute(x) < math.inf if x.type.kind == "f" else x == x)
signbit = define(np.signbit, lambda x: _bits(x) < 0)
nextafter = define(np.nextafter, _next_after, in_float32=False)
spacing = define(np.spacing, _spacing, in_float32=False)
modf = define(np.modf, _modf)
frexp = define(np.frexp, _frexp)
ldexp = define(np.ldexp, _ldexp)
gcd = define(np.gcd, _gcd)
lcm = define(np.lcm, _lcm)
bitwise_count = define(np.bitwise_count, lambda x: cast(builtin("popcount", np.bitwise_count)(_magnitude(x)), U8))
logaddexp = define(np.logaddexp, _log_add_exp(math.e))
logaddexp2 = define(np.logaddexp2, _log_add_exp(2))
degrees = define(np.degrees, lambda x: x * (180 / math.pi))
rad2deg = define(np.rad2deg, degrees)
radians = define(np.radians, lambda x: x * (math.pi / 180))
deg2rad = define(np.deg2rad, radians)

erf = define(np.exp, builtin("erf", math.erf), name="erf")
erfc = define(np.exp, builtin("erfc", math.erfc), name="erfc")
rsqrt = define(np.sqrt, builtin("rsqrt", lambda x: 1 / np.sqrt(x)), name="rsqrt")

fabs = native(np.fabs)
copysign = native(np.copysign)
rint = native(np.rint)
floor = native(np.floor)
ceil = native(np.ceil)
trunc = native(np.trunc)
sqrt = native(np.sqrt)
cbrt = native(np.cbrt)
hypot = native(np.hypot)
exp = native(np.exp)
exp2 = native(np.exp2)
expm1 = native(np.expm1)
log = native(np.log)
log2 = native(np.log2)
log10 = native(np.log10)
log1p = native(np.log1p)
sin = native(np.sin)
cos = native(np.cos)
tan = native(np.tan)
sinh = native(np.sinh)
cosh = native(np.cosh)
tanh = native(np.tanh)
arcsin = asin = native(np.arcsin, "asin")
arccos = acos = native(np.arccos, "acos")
arctan = atan = native(np.arctan, "atan")
arctan2 = atan2 = native(np.arctan2, "atan2")
arcsinh = asinh = native(np.arcsinh, "asinh")
arccosh = acosh = native(np.arccosh, "acosh")
arctanh = atanh = native(np.arctanh, "atanh")
