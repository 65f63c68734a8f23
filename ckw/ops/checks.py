"""Checks of operators' arguments. Each error names the argument and shows the shapes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion.api import Operand, apply
from ckw.fusion.graph import shapes
from ckw.ir.dimension import dimension
from ckw.ir.sizes import example, plain, proven
from ckw.ir.types import SUPPORTED, find_type, kind_of
from ckw.ops.tiled.extents import always
from ckw.ops.tiled.window import Pair, Window
from ckw.writer import api as ckw

# An array as a definition sees it: traced, or for `serves` and `priority`, only described.
Array = Any


def shape(array: Array) -> tuple[int, ...]:
    """Its sizes as implementations see them, so that a definition and its options can share their arithmetic."""
    return array.shape if isinstance(array, Operand) else tuple(map(dimension, array.sizes))


def same(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether these sizes are equal, where anything else is an error."""
    return shapes.same(tuple(map(plain, a)), tuple(map(plain, b)))


def is_empty(array: Array) -> bool:
    """In every call."""
    return any(always(size, 0) for size in shape(array))


def described(array: Array) -> str:
    return f"{np.dtype(array.dtype)}{list(map(example, shape(array)))}"


def one_of(name: str, value: Any, known: Sequence[Any]) -> None:
    if not any(type(value) is type(each) and value == each for each in known):
        raise ArgumentError(f"{name}={value!r} is not known; use one of {', '.join(map(repr, known))}")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise ArgumentError(f"{name}={value!r} is not a flag; give True or False")
    return bool(value)


def given(**arrays: Array) -> None:
    for name, array in arrays.items():
        if array is None or isinstance(array, int | float | complex | np.generic):
            raise ArgumentError(f"'{name}' is {array!r}; pass an array")


def as_array(value: Array) -> Array:
    """A number as an array of no axes. It stays a run-time argument, so a new value needs no new kernel."""
    return apply(ckw.array, value) if isinstance(value, int | float | complex | np.generic) else value


def real(**arrays: Array) -> None:
    given(**arrays)
    for name, array in arrays.items():
        if array.dtype.kind == "c":
            raise ArgumentError(f"'{name}' is {described(array)}; expected real numbers")


def optional(**arrays: Array) -> None:
    real(**{name: array for name, array in arrays.items() if array is not None})


def floating(**arrays: Array) -> None:
    given(**arrays)
    for name, array in arrays.items():
        if kind_of(array.dtype) != "f":
            raise ArgumentError(f"'{name}' is {described(array)}; expected float16, bfloat16, float32 or float64")


def images(x: Array) -> None:
    real(x=x)
    if x.ndim != 4:
        raise ArgumentError(f"'x' is {described(x)}; expected images of shape (batch, height, width, channels)")


def dtype_of(name: str, value: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(value)
    except TypeError:
        dtype = np.dtype(object)
    if value is None or not dtype.isnative or find_type(dtype) is None:
        raise ArgumentError(f"{name}={value!r} is not supported; use {SUPPORTED}")
    return dtype


def integer(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ArgumentError(f"{name} has {value!r} where an int of {least} or more is expected")
    return operator.index(value)


def pair(name: str, value: Any, least: int = 1) -> Pair:
    """One int for two, or two ints."""
    both = value if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2:
        raise ArgumentError(f"{name}={value!r} does not fit; give an int, or a pair of them")
    return integer(name, both[0], least), integer(name, both[1], least)


def _same_padding(size: int, bare: Window, axis: int) -> int:
    """Enough for `ceil(size / stride)` results. The odd pixel will go at the end."""
    missing = (-(-size // bare.stride[axis]) - 1) * bare.stride[axis] + bare.extent(axis) - size
    return 0 if proven(plain(-missing)) or missing < 0 else missing


def _padding(padding: Any, x: Array, bare: Window) -> tuple[Pair, Pair]:
    if isinstance(padding, str):
        one_of("padding", padding, ("same", "valid"))
        height, width = (_same_padding(shape(x)[1 + axis], bare, axis) if padding == "same" else 0 for axis in range(2))
        return (height // 2, height - height // 2), (width // 2, width - width // 2)
    sides = padding if isinstance(padding, tuple | list) else (padding, padding)
    if len(sides) == 4:
        sides = sides[:2], sides[2:]
    if len(sides) != 2:
        raise ArgumentError(
            f"padding={padding!r} does not fit; give an int, (height, width), ((top, bottom), (left, right)) or 'same'"
        )
    return pair("padding", sides[0], 0), pair("padding", sides[1], 0)


def window(x: Array, size: Pair, stride: Any, padding: Any, dilation: Any, what: str) -> Window:
    """The window over the images `x`. `what` names the argument that gave its size."""
    bare = Window(size, pair("stride", stride), ((0, 0), (0, 0)), pair("dilation", dilation))
    result = Window(size, bare.stride, _padding(padding, x, bare), bare.dilation)
    if any(count < 1 for count in result.positions(*shape(x)[1:3])):
        raise ArgumentError(
            f"{what} spans {result.extent(0)}x{result.extent(1)} pixels, "
            f"more than 'x', {described(x)}, has with padding {result.padding}"
        )
    return result
