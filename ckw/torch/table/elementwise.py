"""Operators on each element. Operands are cast to the result's dtype, and 16-bit floats are computed in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ckw import ops
from ckw.fusion.api import apply
from ckw.fusion.graph import DType
from ckw.fusion.mistakes import BadDivisionError, BadValueError
from ckw.fusion.numpy import special
from ckw.fusion.tracing.array import Traced
from ckw.fusion.tracing.trace import current
from ckw.ir.types import kind_of
from ckw.torch.table.entries import Array, Entry, Table, cast, filled, wide
from ckw.torch.tensors import DTYPES
from ckw.writer import api as tiles

aten, prims = torch.ops.aten, torch.ops.prims

_TORCH_DTYPES = {dtype: theirs for theirs, dtype in DTYPES.items()}


def _promoted(function: Callable[..., Any]) -> Entry:
    return Entry(lambda dtype, *operands: function(*(wide(each, dtype) for each in operands)))


def _with_options(function: Callable[..., Any]) -> Entry:
    return Entry(lambda dtype, x, *args, **options: function(wide(x, dtype), *args, **options))


def _comparison(function: Callable[..., Any]) -> Entry:
    def like(value: Any) -> Any:
        if type(value) is not Traced:
            return value.__class__(0)
        return torch.empty([1] * min(value.ndim, 1), dtype=_TORCH_DTYPES[value.dtype], device="cpu")

    def compare(_: DType, a: Any, b: Any) -> Array:
        common = DTYPES[torch.result_type(like(a), like(b))]
        return function(cast(a, common), cast(b, common))

    return Entry(compare)


def _scaled(function: Callable[..., Any]) -> Entry:
    def compute(dtype: DType, a: Any, b: Any, alpha: Any = 1) -> Array:
        return function(wide(a, dtype), times(wide(b, dtype), alpha))

    return Entry(compute)


def times(x: Array, factor: Any) -> Array:
    return x if type(factor) in (int, float) and factor == 1 else x * cast(factor, x.dtype)


def _checked(a: Array, b: Array) -> Array:
    """A divisor."""
    if kind_of(b.dtype) != "f":
        is_zero: Array = np.broadcast_arrays(a, b == 0)[1]
        current().raise_if(is_zero.any().node, BadDivisionError, "integer division by zero")
    return b


def _divide(dtype: DType, a: Any, b: Any, rounding_mode: str | None = None) -> Array:
    a, b = wide(a, dtype), wide(b, dtype)
    if rounding_mode == "floor":
        return a // _checked(a, b)
    if kind_of(dtype) != "f":
        return (a - np.fmod(a, _checked(a, b))) // b
    return np.trunc(cast(a / b, dtype)) if rounding_mode else a / b


def _power(dtype: DType, base: Any, exponent: Any) -> Array:
    base, power = wide(base, dtype), wide(exponent, dtype)
    if dtype.kind == "b":
        return base | ~power
    if dtype.kind == "i":  # A fraction is rounded towards zero.
        return np.where((power < 0) & (abs(base) != 1), 0, base ** np.where(power < 0, power & 1, power))
    if type(exponent) is float and abs(exponent) == 0.5:
        return np.sqrt(base) if exponent > 0 else 1 / np.sqrt(base)
    return base**power


def _clamp(dtype: DType, x: Array, min: Any = None, max: Any = None) -> Array:
    x = wide(x, dtype)
    x = x if min is None else np.maximum(x, wide(min, dtype))
    return x if max is None else np.minimum(x, wide(max, dtype))


def _round(x: Array, decimals: int = 0) -> Array:
    return np.round(x, decimals) if kind_of(x.dtype) == "f" else x


def _whole(function: Callable[..., Any]) -> Entry:
    return _promoted(lambda x: function(x) if kind_of(x.dtype) == "f" else x)


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return np.where(x > 0, times(x, scale), times(np.expm1(times(x, input_scale)), alpha * scale))


def _assert(_: None, x: Array, message: str = "an assertion failed") -> None:
    current().raise_if((x == 0).any().node, BadValueError, message)


_AS_NUMPY = (
    "abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or "
    "bitwise_right_shift bitwise_xor copysign cos cosh exp exp2 expm1 fmax fmin gcd hypot log log10 log1p log2 "
    "logaddexp logaddexp2 logical_and logical_not logical_or logical_xor maximum minimum reciprocal "
    "sin sinh sqrt tan tanh"
)
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}

TABLE: Table = {
    **{getattr(aten, name): _promoted(getattr(np, name)) for name in _AS_NUMPY.split()},
    **{getattr(aten, name): _comparison(each) for name, each in (_COMPARISONS | {"ge": np.greater_equal}).items()},
    **{getattr(aten, name): _whole(getattr(np, name)) for name in ("ceil", "floor", "trunc")},
    **{getattr(aten, x): Entry(lambda _, a, name=x: getattr(np, name)(wide(a))) for x in ("isinf", "isnan", "signbit")},
    **{getattr(aten, x): _promoted(functools.partial(apply, getattr(tiles, x))) for x in ("erf", "erfc")},
    aten.add: _scaled(np.add),
    aten.sub: _scaled(np.subtract),
    aten.mul: _promoted(np.multiply),
    **dict.fromkeys((aten.div, aten.true_divide), Entry(_divide)),
    aten.fmod: _promoted(lambda a, b: np.fmod(a, _checked(a, b))),
    aten.remainder: _promoted(lambda a, b: a % _checked(a, b)),
    aten.pow: Entry(_power),
    aten.__lshift__: _promoted(np.left_shift),
    aten.__rshift__: _promoted(np.right_shift),
    aten.neg: _promoted(np.negative),
    aten.rsqrt: _promoted(lambda x: 1 / np.sqrt(x)),
    aten.sign: _promoted(lambda x: x if x.dtype == bool else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)),
    aten.round: _with_options(_round),
    aten.digamma: _promoted(special.digamma),
    aten.lgamma: _promoted(lambda x: np.where(np.isinf(x), np.inf, special.gammaln(x))),
    aten.clamp: Entry(_clamp),
    aten.where.self: Entry(lambda dtype, test, a, b: np.where(test, cast(a, dtype), cast(b, dtype))),
    aten.relu: _promoted(ops.relu),
    aten.sigmoid: _promoted(ops.sigmoid),
    aten.gelu: _with_options(lambda x, approximate="none": ops.gelu(x, approximate == "tanh")),
    aten.elu: _with_options(_elu),
    aten.hardtanh: Entry(lambda dtype, x, low=-1, high=1: _clamp(dtype, x, low, high)),
    aten.leaky_relu: _with_options(lambda x, slope=0.01: ops.leaky_relu(x, cast(slope, x.dtype))),
    **dict.fromkeys((aten.clone, aten._to_copy, aten.lift_fresh_copy), Entry(lambda _, x: x)),
    prims.convert_element_type: Entry(lambda _, x, dtype: x),
    aten.copy.default: Entry(lambda dtype, x, source, *_: filled(x.shape, source, dtype)),
    aten._assert_async: Entry(_assert),
}
