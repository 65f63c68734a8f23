"""How a `SourceKernel` describes the parameters of its function, and takes pyopencl's own objects for them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ckw.cl.syntax import widest_vector
from ckw.errors import ArgumentError
from ckw.ir import records
from ckw.ir.arguments import TensorInfo, stored_type
from ckw.ir.handles import Pixels, Sampler
from ckw.runtime.device import driver
from ckw.runtime.device.context import context
from ckw.runtime.values import images
from ckw.runtime.values.arguments import normalise

# Where a vector type may become that of a pointer: at once, or by way of another name.
_POINTEES = re.compile(r"\w+(?=(?:\s|const\b|volatile\b|_*global\b|_*constant\b)*\*)|\btypedef\b[^;]*|#\s*define\b.*")
_PACKING = re.compile(r"__attribute__[^;{]*packed|pragma\W+pack\b", re.IGNORECASE)


@dataclass(frozen=True)
class Local:
    """A `local` pointer parameter of a `SourceKernel`, which calls leave out.

    `size` counts elements. It is an int or a shape, or a function of arguments, choices and constants, as `grid` is.

    >>> Local("float32", lambda TILE: (TILE, TILE + 1)).dtype
    'float32'
    """

    dtype: DTypeLike
    size: Any


@dataclass(frozen=True, init=False)
class ImageInfo(TensorInfo):
    """An image parameter of a `SourceKernel`, as an array.

    An `image2d_t` has the shape (height, width) or (height, width, channels), and an `image3d_t` (depth, height, width,
    channels). There are 1, 2 or 4 channels. The source sees `normalized` 8- or 16-bit integers as floats up to 1.

    >>> ImageInfo("uint8", ("height", "width", 4), normalized=True).pixels.channels
    4
    """

    pixels: Pixels

    def __init__(self, dtype: DTypeLike, shape: Any, normalized: bool = False) -> None:
        super().__init__(dtype, shape)
        channels = self.shape[-1] if len(self.shape) > 2 else 1
        if not 2 <= len(self.shape) <= 4 or not isinstance(channels, int) or channels not in images.ORDERS:
            raise ArgumentError(
                f"an image cannot have shape {self.shape}; give (height, width), (height, width, channels) or "
                "(depth, height, width, channels), with 1, 2 or 4 channels"
            )
        if (self.dtype.name, normalized) not in images.CHANNEL_TYPES:
            known = ", ".join(name for name, each in images.CHANNEL_TYPES if each == bool(normalized))
            raise ArgumentError(f"an image with normalized={normalized} cannot be {self.dtype}; use one of {known}")
        self.__dict__.update(pixels=Pixels(channels, normalized, max(len(self.shape) - 1, 2)))


def is_passed(declared: Any) -> bool:
    """Whether a call brings a value for it."""
    return not isinstance(declared, Local | Sampler)


def check(name: str, declared: Any) -> None:
    if isinstance(declared, TensorInfo):
        if declared.dynamic_offset or None in (declared.strides or ()):
            raise ArgumentError(f"'{name}' is a bare pointer, so it cannot have dynamic strides or an offset")
    elif isinstance(declared, Local):
        stored_type(declared.dtype)
    elif type(declared).__module__.startswith("pyopencl"):
        raise ArgumentError(
            f"'{name}' is declared with a pyopencl {type(declared).__name__}; describe it with ckw.TensorInfo, "
            "ckw.ImageInfo, ckw.Local or ckw.Sampler"
        )
    elif is_passed(declared):
        stored = stored_type(declared)
        if stored.kind == "b" or stored.is_narrow or any(declared is each for each in (int, float, complex)):
            raise ArgumentError(f"'{name}' must have the dtype of its C parameter, such as int32 or float32")


def check_padding(name: str, declared: Any, source: str) -> None:
    """NumPy packs a record unless it is told otherwise, and C pads a struct unless it is told otherwise."""
    if isinstance(declared, Sampler) or _PACKING.search(source):
        return
    if records.is_packed(stored_type(declared.dtype if isinstance(declared, TensorInfo | Local) else declared).dtype):
        raise ArgumentError(
            f"the dtype of '{name}' lacks the padding that OpenCL C puts in a struct; "
            "get it from pyopencl.tools.match_dtype_to_c_struct, or declare the struct __attribute__((packed))"
        )


def pointer_alignment(source: str) -> int:
    """What a source may assume of its pointers. OpenCL aligns a buffer for any vector, and NumPy does not."""
    return widest_vector(" ".join(_POINTEES.findall(source)))


def convert(name: str, declared: Any, value: Any, written: bool) -> Any:
    """The value as `normalise` gives it. A buffer or an image becomes a device array of the same memory."""
    if isinstance(declared, TensorInfo):
        if type(value).__module__.startswith("pyopencl") and isinstance(value, driver.cl.MemoryObjectHolder):
            if written and value.flags & driver.cl.mem_flags.READ_ONLY:
                raise ArgumentError(f"'{name}' is written by the kernel, but was made READ_ONLY; pass writable memory")
            return _described(name, declared, value)
    elif _is_row(value) and (dtype := stored_type(declared).dtype).names:
        spare = (0,) * (len(value) == 3 and "padding0" in dtype.names)
        try:
            return np.array((*value, *spare), dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise ArgumentError(f"'{name}' must have a value for each field of {dtype} ({error})") from None
    return normalise(value, name)


def _is_row(value: Any) -> bool:
    return isinstance(value, tuple | list) or (type(value) is np.ndarray and value.ndim == 1 and not value.dtype.names)


def _described(name: str, info: TensorInfo, memory: Any) -> Any:
    current = context()
    if memory.context != current.cl_context:
        raise ArgumentError(
            f"'{name}' belongs to another OpenCL context; make it on ckw.context().cl_context, "
            "or call the kernel inside `with ckw.Context(queue=your_queue):`"
        )
    is_image = isinstance(memory, driver.cl.Image)
    shape = _shape_of_image(name, info, memory) if is_image else _shape_of_buffer(name, info, memory.size)
    return driver.Array(current.queue, shape, info.dtype, data=memory)


def _shape_of_image(name: str, info: TensorInfo, image: Any) -> tuple[int, ...]:
    if not isinstance(info, ImageInfo):
        raise ArgumentError(f"'{name}' is declared as a pointer, but is an image; declare it with ckw.ImageInfo")
    wanted, size = images.image_format(info.pixels, info.dtype), images.size_of(image)
    if image.format != wanted or len(size) != info.pixels.axes:
        raise ArgumentError(
            f"'{name}' must be a {info.pixels.axes}-D image of {wanted}, but is {size} of {image.format}"
        )
    return (*size[::-1], info.pixels.channels)[: len(info.shape)]


def _shape_of_buffer(name: str, info: TensorInfo, size: int) -> tuple[int, ...]:
    """A dynamic axis takes all that the buffer holds."""
    static = [each for each in info.shape if isinstance(each, int)]
    if len(info.shape) - len(static) > 1 or info.strides is not None:
        raise ArgumentError(
            f"'{name}' is a buffer, whose size does not tell the shape {info.shape}; declare it in C order with "
            "at most one dynamic axis, or pass pyopencl.array.Array(queue, shape, dtype, data=buffer)"
        )
    unit = math.prod(static) * info.dtype.itemsize
    if size < unit:
        raise ArgumentError(f"'{name}' has {size} bytes, too few for {info.dtype} of shape {info.shape}")
    return tuple(each if isinstance(each, int) else size // max(unit, 1) for each in info.shape)
