"""Activations, normalisations and `cast`. Fusion makes each one kernel, so a definition is all that they need."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ckw.errors import ArgumentError
from ckw.fusion.api import apply, operator
from ckw.fusion.numpy.special import logistic
from ckw.ir.types import computed_dtype
from ckw.ops import checks
from ckw.ops.checks import Array, described
from ckw.writer import api as ckw


def _wide(x: Array) -> Array:
    """A float input in the dtype to compute in, so that a 16-bit float is rounded only once."""
    checks.floating(x=x)
    return x.astype(computed_dtype(x.dtype))


def _real(name: str, value: Any) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or math.isnan(value):
        raise ArgumentError(f"{name}={value!r} is not a number")
    return float(value)


@operator(inputs=("x",))
def relu(x: Array) -> Array:
    """`max(x, 0)`. NaN passes through, and the gradient at 0 is 0.

    >>> relu(np.float32([-1, 2]))
    array([0., 2.], dtype=float32)
    """
    checks.given(x=x)
    return np.where(x <= 0, x.dtype.type(0), x)


@operator(inputs=("x",))
def bounded_relu(x: Array, upper: float = 6, lower: float = 0) -> Array:
    """`x` clamped between `lower` and `upper`. With its defaults it is ReLU6.

    >>> bounded_relu(np.float32([-3, 0.5, 9]), 1, -1)
    array([-1. ,  0.5,  1. ], dtype=float32)
    """
    checks.floating(x=x)
    top, bottom = _real("upper", upper), _real("lower", lower)
    if bottom > top:
        raise ArgumentError(f"lower={lower} is above upper={upper}")
    return np.where(x <= bottom, bottom, np.where(x >= top, top, x))


@operator(inputs=("x",))
def relu6(x: Array) -> Array:
    """`x` clamped between 0 and 6.

    >>> relu6(np.float32([-1, 7]))
    array([0., 6.], dtype=float32)
    """
    return bounded_relu(x)


@operator(inputs=("x", "slope"))
def leaky_relu(x: Array, slope: Array = 0.01) -> Array:
    """`x` where it is positive, and `slope * x` elsewhere. `slope` is a number, or has one for each channel.

    >>> leaky_relu(np.float32([-2, 2]), 0.25)
    array([-0.5,  2. ], dtype=float32)
    """
    wide, slope = _wide(x), checks.as_array(slope)
    checks.real(slope=slope)
    if slope.ndim and not checks.same(checks.shape(slope), checks.shape(x)[-1:]):
        raise ArgumentError(f"'slope' is {described(slope)} and 'x' is {described(x)}; it must match x's last axis")
    return np.where(wide > 0, wide, wide * slope.astype(wide.dtype)).astype(x.dtype)


@operator(inputs=("x",))
def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`.

    >>> sigmoid(np.float32([0, 1000]))
    array([0.5, 1. ], dtype=float32)
    """
    return logistic(_wide(x)).astype(x.dtype)


@operator(inputs=("x",))
def tanh(x: Array) -> Array:
    """The hyperbolic tangent.

    >>> tanh(np.float32([0, 100]))
    array([0., 1.], dtype=float32)
    """
    return np.tanh(_wide(x)).astype(x.dtype)


@operator(inputs=("x",))
def gelu(x: Array, approximate: bool = False) -> Array:
    """`x` times the normal distribution's integral up to `x`, or with `approximate`, its usual form with tanh.

    >>> gelu(np.float32([0, 50]))
    array([ 0., 50.], dtype=float32)
    """
    wide = _wide(x)
    if checks.flag("approximate", approximate):
        # (1 + tanh(u)) / 2 is the logistic function of 2u, which keeps its precision where x is negative.
        bounded = np.clip(wide, -100, 100)
        share = logistic(bounded * (math.sqrt(8 / math.pi) + math.sqrt(8 / math.pi) * 0.044715 * bounded * bounded))
    else:
        share = 0.5 + 0.5 * apply(ckw.erf, wide * math.sqrt(0.5))
    return (wide * share).astype(x.dtype)


@operator(inputs=("x",))
def softmax(x: Array, axis: int | tuple[int, ...] | None = -1) -> Array:
    """`exp(x)`, scaled to sum to 1 along `axis`, several axes, or with None, all.

    >>> softmax(np.float32([1000, 1000, -np.inf]))
    array([0.5, 0.5, 0. ], dtype=float32)
    """
    wide = _wide(x)
    try:
        np.lib.array_utils.normalize_axis_tuple(() if axis is None else axis, x.ndim)
    except (ValueError, TypeError):
        raise ArgumentError(f"axis={axis!r} is not an axis of 'x', {described(x)}") from None
    if checks.is_empty(x):
        return x
    powers = np.exp(wide - wide.max(axis=axis, keepdims=True))
    return (powers * (1 / powers.sum(axis=axis, keepdims=True))).astype(x.dtype)


@operator(inputs=("x", "weight", "bias"))
def layer_norm(x: Array, weight: Array = None, bias: Array = None, eps: float = 1e-5) -> Array:
    """Normalises `x` to mean 0 and variance 1, then multiplies by `weight` and adds `bias`, where they are given.

    It covers the last axis, or as many last axes as `weight` and `bias` have.

    >>> layer_norm(np.float32([[1, 3]]), np.float32([2, 2]), np.float32([10, 10]), eps=0)
    array([[ 8., 12.]], dtype=float32)
    """
    wide = _wide(x)
    checks.optional(weight=weight, bias=bias)
    rank = max(1, *(0 if each is None else each.ndim for each in (weight, bias)))
    for name, each in (("weight", weight), ("bias", bias)):
        if each is not None and not checks.same(checks.shape(each), checks.shape(x)[-rank:]):
            raise ArgumentError(f"'{name}' is {described(each)} and 'x' is {described(x)}; it must match x's last axes")
    if not x.ndim or _real("eps", eps) < 0:
        raise ArgumentError(f"'x' is {described(x)} and eps={eps}; it needs an axis, and eps must not be negative")
    if checks.is_empty(x):
        return x
    axes = tuple(range(-rank, 0))
    # Measured from one of the values, the mean's rounding is small beside their spread, even if that is 0.
    shifted = wide - wide[(..., *[slice(1)] * rank)]
    centred = shifted - shifted.mean(axis=axes, keepdims=True)
    result = centred * (1 / np.sqrt((centred * centred).mean(axis=axes, keepdims=True) + float(eps)))
    result = result if weight is None else result * weight.astype(wide.dtype)
    return (result if bias is None else result + bias.astype(wide.dtype)).astype(x.dtype)


@operator(inputs=("x",))
def cast(x: Array, dtype: DTypeLike, saturate: bool = False) -> Array:
    """`x.astype(dtype)`. `saturate` clamps to the dtype's range, and turns NaN into an integer 0.

    >>> cast(np.float32([-5, 1.9, 300]), np.uint8, saturate=True)
    array([  0,   1, 255], dtype=uint8)
    """
    checks.given(x=x)
    return x.astype(checks.dtype_of("dtype", dtype), saturate=checks.flag("saturate", saturate))
