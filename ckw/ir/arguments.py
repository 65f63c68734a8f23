"""What a kernel declares about its arguments."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from ckw.errors import TraceError
from ckw.ir.handles import FlatPixels, Pixels
from ckw.ir.records import find_stored_type
from ckw.ir.statements import Buffer
from ckw.ir.types import BF16, SUPPORTED, Type, find_type

# No real size, stride or offset comes near this, and products of indices get finite ranges from it.
MAX_EXTENT = 2**48


def element_type(dtype: DTypeLike) -> Type:
    try:
        type = BF16 if isinstance(dtype, str) and dtype == BF16.name else find_type(np.dtype(dtype))
    except (TypeError, ValueError):
        type = None
    if type is None:
        raise TraceError(f"{dtype!r} is not a supported dtype; use {SUPPORTED}")
    return type


def stored_type(dtype: DTypeLike) -> Type:
    """As `element_type`, but it may be a record."""
    is_record = isinstance(dtype, np.dtype) and dtype.names
    return (find_stored_type(np.dtype(dtype)) if is_record else None) or element_type(dtype)


def _axis(size: Any) -> int | str | None:
    if size is None or isinstance(size, str):
        return size
    if not hasattr(size, "__index__") or not -1 <= size <= MAX_EXTENT:
        raise TraceError(f"{size!r} is not a dimension; write a size from 0 to 2**48, or a name, None or -1")
    return None if size == -1 else operator.index(size)


@dataclass(frozen=True, init=False)
class TensorInfo:
    """The dtype, shape and layout of a tensor argument.

    A dimension is static if it is an int, and dynamic if it is a name, None or -1. The layout is C order with no
    offset, unless `strided=True` makes strides and offset dynamic, or `strides` spells them out in elements, with
    None for a dynamic one. `dynamic_offset=True` makes just the offset dynamic.

    >>> TensorInfo(np.float32, ("rows", -1, 3)).shape
    ('rows', None, 3)
    """

    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...]
    strides: tuple[int | None, ...] | None
    dynamic_offset: bool

    def __init__(
        self,
        dtype: DTypeLike,
        shape: Sequence[int | str | None] | int | str | None,
        strided: bool = False,
        *,
        strides: Sequence[int | None] | None = None,
        dynamic_offset: bool = False,
    ) -> None:
        axes = tuple(map(_axis, shape if isinstance(shape, tuple | list) else (shape,)))
        if strided:
            strides, dynamic_offset = (None,) * len(axes), True
        if strides is not None and len(strides) != len(axes):
            raise TraceError(
                f"shape {axes} has {len(axes)} axes but strides {strides} has {len(strides)}; give one each"
            )
        self.__dict__.update(
            dtype=stored_type(dtype).dtype,
            shape=axes,
            strides=None if strides is None else tuple(strides),
            dynamic_offset=dynamic_offset,
        )

    @property
    def has_dynamic_axes(self) -> bool:
        return not all(isinstance(size, int) for size in self.shape)


@dataclass(frozen=True)
class TensorArgument:
    name: str
    info: TensorInfo
    buffer: Buffer
    pixels: Pixels = field(default_factory=FlatPixels)  # If it is an image.
    alignment: int = 1  # In bytes. A host array that lacks it is copied.


@dataclass(frozen=True)
class ScalarArgument:
    name: str
    type: Type


Argument = TensorArgument | ScalarArgument


@dataclass(frozen=True)
class Component:
    """The number that a parameter node takes from the argument at a position."""

    name: str
    argument: int
    kind: Literal["dim", "stride", "offset", "value"]
    axis: int = 0

    def __str__(self) -> str:
        return self.name
