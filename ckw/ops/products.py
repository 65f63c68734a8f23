"""Matrix products: `matmul` and `qmatmul`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ckw.errors import ArgumentError
from ckw.fusion.api import operator
from ckw.fusion.graph import shapes
from ckw.ir.sizes import example, plain
from ckw.ir.types import BF16, computed_dtype, find_type, kind_of
from ckw.ops import checks
from ckw.ops.checks import Array, described
from ckw.ops.tiled import bfloat16, quantised, registers
from ckw.ops.tiled import matmul as tiled

# Up to about this many rows or columns, reading the other operand takes longer than the arithmetic.
_SKINNY = 8
_TINY = 4
_STREAMED_BYTES = 2**21
# So many products of 8-bit differences always fit int32.
EXACT_DEPTH = 2**31 // 255**2


def _check_shapes(a: Array, b: Array) -> None:
    checks.given(a=a, b=b)
    both, left, right = f"'a' is {described(a)} and 'b' is {described(b)}", checks.shape(a), checks.shape(b)
    if not a.ndim or not b.ndim:
        raise ArgumentError(f"{both}; each needs at least one axis")
    if not checks.same(left[-1:], right[-2:][:1]):
        raise ArgumentError(f"{both}; 'a' must have as many columns as 'b' has rows")
    try:
        shapes.common(a.sizes[:-2], b.sizes[:-2])
    except ValueError:
        raise ArgumentError(f"{both}; their leading axes do not broadcast") from None


@operator(inputs=("a", "b"))
def matmul(a: Array, b: Array) -> Array:
    """`a @ b` by NumPy's rules. float16 is summed in float32.

    >>> matmul(np.eye(2, dtype=np.float32), np.float32([3, 4]))
    array([3., 4.], dtype=float32)
    """
    _check_shapes(a, b)
    return a @ b


@matmul.gradient
def _two_products(g: Array, a: Array, b: Array) -> tuple[Array, Array]:
    left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    g = g if b.ndim > 1 else g[..., None]
    g = g if a.ndim > 1 else g[..., None, :]
    of_left = g @ right.mT
    if right.ndim == 2:  # One deep product, where a stack of them would have to be summed.
        left, g = (each.reshape(math.prod(each.shape[:-1]), each.shape[-1]) for each in (left, g))
    of_right = left.mT @ g
    return of_left, of_right if b.ndim > 1 else of_right[..., 0]


def _favourite(a: Array, b: Array) -> str:
    """The implementation that is expected to be fastest, tensor cores aside."""
    depth, lanes = a.shape[-1], a.target.vector_width(a.dtype)
    n = b.shape[-1] if b.ndim > 1 else 1
    m = a.size // depth if b.ndim <= 2 else a.shape[-2] if a.ndim > 1 else 1
    # Too narrow for a register tile and too short for vectors along the depth, or a plain sum.
    if n <= _TINY and (depth < 2 * lanes or m * n == 1):
        return "definition"
    if a.target.path != "cpu":
        return "skinny" if min(m, n) <= _SKINNY and depth >= 2 * lanes else "blocked"
    # A register tile wants a vector's worth of columns. Packing a constant costs only memory, but gains
    # little where a row or two wait for a large one to arrive.
    packs = b.constant and not (m <= 2 and b.size * b.dtype.itemsize >= _STREAMED_BYTES)
    if depth >= 2 * lanes and (2 * n < lanes or n <= _TINY or (m <= min(2 * _SKINNY, n // 4) and not packs)):
        return "skinny"
    return "packed" if b.constant else "tiled"


def _register(name: str, write: Callable[..., None], paths: tuple[str, ...]) -> None:
    def serves(a: Array, b: Array, *, out: Array) -> bool:
        return computed_dtype(out.dtype).itemsize >= 4 and a.target.path in paths

    def priority(a: Array, b: Array, *, out: Array) -> float:
        return 1 if _favourite(a, b) == name else -1

    matmul.implementation(name, serves=serves, priority=priority, takes_empty=True)(write)


_register("tiled", tiled.tiled, ("cpu",))
_register("packed", tiled.packed, ("cpu",))
_register("blocked", tiled.blocked, ("gpu", "portable"))
_register("skinny", tiled.thin, ("cpu", "gpu", "portable"))


def _register_pairs(name: str, packing: registers.Packing, replaces: str) -> None:
    def serves(a: Array, b: Array, *, out: Array) -> bool:
        return bool(a.target.bfloat16_dots and find_type(a.dtype) is find_type(b.dtype) is BF16)

    def priority(a: Array, b: Array, *, out: Array) -> float:
        return 2 if _favourite(a, b) == replaces else -1

    register = matmul.implementation(name, serves=serves, priority=priority, takes_empty=True)
    register(partial(bfloat16.pairs, packing=packing))


_register_pairs("pairs", "item", "tiled")
_register_pairs("packed_pairs", "stage", "packed")


def suits_cores(a: Array, b: Array, *_: Any, **__: Any) -> bool:
    return bool(a.dtype == b.dtype == np.float16)


def cores_priority(a: Array, *_: Any, **__: Any) -> float:
    """Without tensor cores, the accumulator is ordinary code that is not expected to win."""
    return 2.5 if a.target.nvidia >= 80 else -1


matmul.implementation(
    "cores",
    paths=("gpu",),
    serves=suits_cores,
    priority=lambda a, b, out: cores_priority(a) if _favourite(a, b) == "blocked" else -1,
    takes_empty=True,
)(tiled.on_cores)


def _parameter(name: str, value: Array, shape: tuple[int, int], what: str) -> Array:
    """A parameter of the quantisation, as an array. It is a number, or has one value for each row or column."""
    if value is None and name in ("bias", "scale"):
        return None
    value = checks.as_array(value)
    checks.given(**{name: value})
    own, length = checks.shape(value), math.prod(shape)
    fits = checks.same(own, shape) if value.ndim > 1 else shapes.fits(value.sizes, (plain(length),))
    if kind_of(value.dtype) not in ("fiu" if name == "scale" else "iu") or not fits:
        kind = "a number" if name == "scale" else "an integer"
        each = f"each of the {example(length)} {what}"
        raise ArgumentError(f"'{name}' is {described(value)}; expected {kind}, or one for {each}")
    return value


def _suits_int32(a: Array, scale: Array, dtype: DTypeLike) -> bool:
    return quantised.wraps(scale, np.dtype(dtype)) or checks.shape(a)[-1] <= EXACT_DEPTH


@operator(
    inputs=("a", "b", "a_zero", "b_zero", "bias", "scale", "out_zero"),
    options=lambda *_, dtype: {"dtype": np.dtype(dtype)},
)
def qmatmul(
    a: Array,
    b: Array,
    *,
    a_zero: Array = 0,
    b_zero: Array = 0,
    bias: Array = None,
    scale: Array = None,
    out_zero: Array = 0,
    dtype: DTypeLike = np.int32,
) -> Array:
    """`(a - a_zero) @ (b - b_zero) + bias` of int8 or uint8 matrices, exactly, and then requantised.

    That is: times `scale` in float32, rounded to the nearest even, plus `out_zero`, and clamped to `dtype`. A float
    `dtype` is neither rounded nor clamped. `a_zero` may have a value for each row, and the rest one for each column.

    >>> qmatmul(np.uint8([[130, 126]]), np.int8([[50], [-50]]), a_zero=128, scale=0.25, dtype=np.int8)
    array([[50]], dtype=int8)
    """
    _check_shapes(a, b)
    for name, operand in (("a", a), ("b", b)):
        if operand.dtype not in (np.int8, np.uint8):
            raise ArgumentError(f"'{name}' is {described(operand)}; expected int8 or uint8")
    if checks.dtype_of("dtype", dtype).kind in "bc":
        raise ArgumentError(f"dtype={np.dtype(dtype)} is not supported; use an integer or a float")
    left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    a_zero = _parameter("a_zero", a_zero, (checks.shape(left)[-2], 1), "rows of 'a'")
    b_zero, bias, scale, out_zero = (
        _parameter(name, value, (1, checks.shape(right)[-1]), "columns of 'b'")
        for name, value in (("b_zero", b_zero), ("bias", bias), ("scale", scale), ("out_zero", out_zero))
    )
    if _suits_int32(a, scale, dtype):
        left = left.astype(np.int32) - a_zero.astype(np.int32).reshape(-1, 1)
        right = right.astype(np.int32) - b_zero.astype(np.int32)
        total = (left[..., None] * right[..., None, :, :]).sum(axis=-2, dtype=np.int32)
    else:
        parts = [slice(start, start + EXACT_DEPTH) for start in range(0, a.shape[-1], EXACT_DEPTH)]
        zeros = {"a_zero": a_zero, "b_zero": b_zero}
        total = sum(qmatmul(left[..., part], right[..., part, :], **zeros).astype(np.int64) for part in parts)
    result = quantised.requantise(total, bias, scale, out_zero, np.dtype(dtype))
    return result[..., slice(None) if a.ndim > 1 else 0, slice(None) if b.ndim > 1 else 0]


def _in_one_part(
    a: Array, b: Array, a_zero: Array, b_zero: Array, bias: Array, scale: Array, *_: Array, out: Array, dtype: DTypeLike
) -> bool:
    return _suits_int32(a, scale, dtype)


def _register_quantised(name: str, packing: registers.Packing, quads: bool) -> None:
    def priority(a: Array, b: Array, *_: Any, **__: Any) -> float:
        suits = quads == (a.target.byte_dots or a.target.path != "cpu")
        return int(1 + 2 * suits + (b.constant == (packing == "stage")))

    paths = ("cpu",) if packing == "stage" else None
    register = qmatmul.implementation(name, paths=paths, serves=_in_one_part, priority=priority, takes_empty=True)
    register(partial(quantised.multiply, packing=packing, quads=quads))


_register_quantised("pairs", "item", quads=False)
_register_quantised("packed", "stage", quads=False)
_register_quantised("quads", "item", quads=True)
_register_quantised("packed_quads", "stage", quads=True)
