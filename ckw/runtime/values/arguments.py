"""The values that users pass: what each is, and whether it fits the argument that a kernel declares."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.ir.arguments import Argument, ScalarArgument, TensorArgument
from ckw.ir.records import find_stored_type
from ckw.ir.types import BF16, BOOL, Type
from ckw.runtime.device import driver
from ckw.runtime.values import foreign
from ckw.runtime.values.constants import Constant

_SCALAR_TYPES = frozenset({bool, float, complex, type(None), *(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")})
# Offsets are told apart only by their size in these units, which is enough to choose an index width.
OFFSET_BITS = 24


def is_scalar_type(kind: type) -> bool:
    """Whether it is that of None, or of a number that kernels take as it is. Python's int is treated apart."""
    return kind in _SCALAR_TYPES or (kind.__name__ == BF16.name and kind is BF16.dtype.type)


def signature(values: Sequence[Any]) -> tuple[object, ...] | None:
    """Equal for calls that can share a plan. None if a value must go through `normalise` first."""
    key: list[object] = []
    device_array = driver.Array
    for value in values:
        kind = type(value)
        if kind is device_array:
            key.append((value.dtype, value.shape, value.strides, value.offset >> OFFSET_BITS, None))
        elif kind is np.ndarray:
            key.append((value.dtype, value.shape, value.strides, value.flags.num))
        elif kind is int:
            key.append(value.bit_length())
        elif kind is Constant:
            key.append((value.dtype, value.shape))
        elif is_scalar_type(kind):
            key.append(kind)
        else:
            return None
    return tuple(key)


def normalise(value: Any, name: str) -> Any:
    """A plain NumPy array, device array, constant or number that shares the value's memory, if it has any."""
    kind = type(value)
    if kind is np.ndarray or kind is int or kind is Constant or is_scalar_type(kind):
        return value
    if driver.is_device_array(value):
        if kind is driver.Array:
            return value
        place = {"data": value.base_data, "offset": value.offset, "strides": value.strides, "events": value.events}
        return driver.Array(value.queue or value.context, value.shape, value.dtype, **place)
    if isinstance(value, int | float | complex) and not isinstance(value, np.generic):
        return int(value) if isinstance(value, int) else float(value) if isinstance(value, float) else complex(value)
    array = foreign.host_view(value, name)
    if find_stored_type(array.dtype) is None:
        raise ArgumentError(
            f"'{name}' is a {kind.__name__} of {array.dtype}; expected an array of numbers, or a number"
        )
    return array


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray | Constant) or driver.is_device_array(value)


def is_array_type(kind: type) -> bool:
    """Whether it is exactly one of the three that kernels take."""
    return kind is np.ndarray or kind is Constant or (kind.__module__ == "pyopencl.array" and kind is driver.Array)


def c_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """How an array's elements lie in memory, counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def packed(shape: Sequence[int]) -> View:
        return View(tuple(map(int, shape)), c_strides(shape))

    @staticmethod
    def of(array: Any) -> View | None:
        """None if a kernel cannot address it as it is. An axis that is never stepped along gets C order's stride."""
        size = array.dtype.itemsize
        aligned = array.flags.aligned if isinstance(array, np.ndarray) else array.offset % size == 0
        return View._of(array.shape, array.strides, size, aligned and array.dtype.isnative)

    @staticmethod
    @functools.lru_cache(maxsize=256)  # The arrays of one call are often alike.
    def _of(lengths: tuple[int, ...], in_bytes: tuple[int, ...], size: int, is_usable: bool) -> View | None:
        shape = tuple(map(int, lengths))
        plain = c_strides(shape)
        if 0 in shape:
            return View(shape, plain)
        if not is_usable or any(stride % size for stride, count in zip(in_bytes, shape, strict=True) if count > 1):
            return None
        steps = zip(shape, in_bytes, plain, strict=True)
        return View(shape, tuple(int(stride) // size if count > 1 else usual for count, stride, usual in steps))

    @functools.cached_property
    def contiguous(self) -> bool:
        return self.strides == c_strides(self.shape)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def lead(self) -> int:
        """How far the first element is from the lowest one."""
        return sum((1 - count) * stride for count, stride in zip(self.shape, self.strides, strict=True) if stride < 0)

    @functools.cached_property
    def overlaps_itself(self) -> bool:
        return bool(self.size) and (self.span < self.size or 0 in self.strides)

    @functools.cached_property
    def span(self) -> int:
        """From the lowest element to the highest."""
        return self.size and 1 + sum(
            (count - 1) * abs(stride) for count, stride in zip(self.shape, self.strides, strict=True)
        )


def check_count(kernel: str, declared: Sequence[Argument], values: Sequence[Any]) -> None:
    if len(values) != len(declared):
        names = ", ".join(argument.name for argument in declared)
        raise ArgumentError(f"'{kernel}' takes {len(declared)} arguments ({names}) but got {len(values)}")


def check_tensor(argument: TensorArgument, value: Any, axes: dict[str, tuple[str, int]]) -> None:
    """`axes` collects, for each named axis, the first argument that had it and its size there."""
    name, info = argument.name, argument.info
    if not is_tensor(value):
        raise ArgumentError(f"'{name}' must be an array of {info.dtype} with shape {info.shape}, but got {value!r}")
    if value.dtype.newbyteorder("=") != info.dtype:
        raise ArgumentError(f"'{name}' must have dtype {info.dtype}, but has {value.dtype}")
    if len(value.shape) != len(info.shape):
        raise ArgumentError(
            f"'{name}' must have {len(info.shape)} axes, as in {info.shape}, but has shape {value.shape}"
        )
    for axis, (declared, size) in enumerate(zip(info.shape, value.shape, strict=True)):
        if isinstance(declared, int) and declared != size:
            raise ArgumentError(
                f"axis {axis} of '{name}' must have size {declared}, as in {info.shape}, but the shape is {value.shape}"
            )
        if isinstance(declared, str):
            first, known = axes.setdefault(declared, (name, size))
            if known != size:
                raise ArgumentError(
                    f"axis {axis} of '{name}' is '{declared}', which is {known} in '{first}', but it has size {size}"
                )


def scalar_converter(argument: ScalarArgument) -> Callable[[Any], Any]:
    """Returns the function that checks a value and gives the Python number that the kernel sees."""
    name, type = argument.name, argument.type

    def convert(value: Any) -> Any:
        if type.kind == "V":
            if not isinstance(value, np.ndarray) or value.shape or value.dtype != type.dtype:
                raise ArgumentError(f"'{name}' must be one record of {type.dtype}, or a tuple of its fields")
            return value.copy()
        if isinstance(value, np.ndarray | np.generic) and not value.shape:
            value = value.item()
        if not isinstance(value, (int | float | complex) if type.kind == "c" else (int | float)):
            raise ArgumentError(f"'{name}' must be a number ({type.dtype}), but got {value.__class__.__name__}")
        if type.is_inexact:
            try:
                return complex(value) if type.kind == "c" else float(value)
            except OverflowError:
                raise ArgumentError(f"'{name}' must fit in {type.dtype}, but got {value}") from None
        if not type.lo <= value <= type.hi or value != int(value):
            expected = "True or False" if type is BOOL else f"an integer that fits in {type.dtype}"
            raise ArgumentError(f"'{name}' must be {expected}, but got {value!r}")
        return int(value)

    return convert


def as_passed(type: Type, value: Any) -> Any:
    """A host value in the form that pyopencl packs."""
    return type.bits(value) if type.is_narrow else value
