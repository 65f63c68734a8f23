"""Images. A tensor that a kernel takes as one is copied in and out, unless it is a `pyopencl.Image` already."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ckw.errors import LimitError
from ckw.ir.handles import Pixels
from ckw.runtime.device import driver
from ckw.runtime.values.arguments import View

if TYPE_CHECKING:
    from ckw.runtime.device.context import Context

ORDERS = {1: "R", 2: "RG", 4: "RGBA"}
# By the dtype's name, and whether it is normalized.
CHANNEL_TYPES = {
    ("float32", False): "FLOAT",
    ("float16", False): "HALF_FLOAT",
    **{(f"int{bits}", False): f"SIGNED_INT{bits}" for bits in (8, 16, 32)},
    **{(f"uint{bits}", False): f"UNSIGNED_INT{bits}" for bits in (8, 16, 32)},
    **{(f"int{bits}", True): f"SNORM_INT{bits}" for bits in (8, 16)},
    **{(f"uint{bits}", True): f"UNORM_INT{bits}" for bits in (8, 16)},
}


def is_image(array: Any) -> bool:
    """Whether a device array only describes an image of the user's."""
    return isinstance(getattr(array, "base_data", None), driver.cl.Image)


def image_format(pixels: Pixels, dtype: np.dtype[Any]) -> Any:
    cl, channel = driver.cl, CHANNEL_TYPES[dtype.name, pixels.normalized]
    return cl.ImageFormat(getattr(cl.channel_order, ORDERS[pixels.channels]), getattr(cl.channel_type, channel))


def as_image(
    context: Context, name: str, pixels: Pixels, dtype: np.dtype[Any], view: View, placed: Any
) -> tuple[Any, Callable[[], None]]:
    """A copy of device memory as an image, and the function that copies it back."""
    cl, size = driver.cl, tuple(max(each, 1) for each in pixels.size(view.shape))
    sides = ("width", "height", "depth")[: pixels.axes]
    largest = tuple(getattr(context.device, f"image{pixels.axes}d_max_{side}") for side in sides)
    if any(map(int.__gt__, size, largest)):
        raise LimitError(f"image '{name}' is {size} pixels, and the device allows {largest}")
    try:
        image = cl.create_image(
            context.cl_context, cl.mem_flags.READ_WRITE, wanted := image_format(pixels, dtype), size
        )
    except cl.Error as error:
        raise LimitError(f"{context.device.name} cannot make image '{name}' as {wanted} ({error})") from None

    def copy(target: Any, source: Any) -> None:
        if view.size:
            area = {"offset": placed.offset, "origin": (0,) * pixels.axes, "region": size}
            placed.events[:] = [cl.enqueue_copy(context.queue, target, source, wait_for=placed.events, **area)]

    copy(image, placed.base_data)
    return image, lambda: copy(placed.base_data, image)


def size_of(image: Any) -> tuple[int, ...]:
    """Width first, with as many sides as it has."""
    return tuple(filter(None, (image.width, image.height, image.depth)))
