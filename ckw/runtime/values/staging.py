"""Brings a call's arrays into device memory in the layout that the kernel expects, and brings the results back."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ckw.errors import ArgumentError
from ckw.ir.arguments import TensorArgument
from ckw.runtime.device import driver
from ckw.runtime.values import foreign, images
from ckw.runtime.values.arguments import View, c_strides
from ckw.runtime.values.constants import Constant

if TYPE_CHECKING:
    from ckw.runtime.device.context import Context

# Copies one device array into another of the same shape and dtype.
DeviceCopy = Callable[[Any, Any], None]


@dataclass(frozen=True)
class Binding:
    """One tensor of a call. `view` is the layout that the kernel sees, which is that of a copy if `repacked`."""

    position: int
    argument: TensorArgument
    view: View
    on_host: bool
    repacked: bool
    written: bool

    @property
    def name(self) -> str:
        return self.argument.name

    @property
    def is_image(self) -> bool:
        return self.argument.buffer.space == "image"


@dataclass(slots=True)
class Resident:
    """Device memory, with the attributes of a `pyopencl.array.Array` that a launch uses. `offset` is in bytes."""

    base_data: Any
    offset: int = 0
    events: list[Any] = field(default_factory=list)


def bind(context: Context, position: int, argument: TensorArgument, value: Any, written: bool) -> Binding:
    name, info, on_host = argument.name, argument.info, isinstance(value, np.ndarray)
    view = View.of(value)
    if view is None and not on_host:
        raise ArgumentError(
            f"'{name}' is a device array that is byte-swapped or not aligned to its elements; pass an aligned one"
        )
    if written and (isinstance(value, Constant) or (on_host and not value.flags.writeable)):
        raise ArgumentError(
            f"'{name}' is written by the kernel, but is read-only or could only be copied; pass a writable array"
        )
    if written and view is not None and view.overlaps_itself:
        raise ArgumentError(
            f"'{name}' is written by the kernel, but its elements overlap, as a broadcast's do; pass a copy"
        )

    def accepts(layout: View) -> bool:
        declared = info.strides or c_strides(layout.shape)
        triples = zip(declared, layout.strides, layout.shape, strict=True)
        return not layout.size or all(want in (None, have) or count == 1 for want, have, count in triples)

    packed = View.packed(value.shape)
    shifted = view is not None and not info.dynamic_offset and (view.lead > 0 or (not on_host and value.offset != 0))
    repacked = view is None or shifted or not accepts(view)
    if repacked and not accepts(packed):
        raise ArgumentError(f"'{name}' must have strides {info.strides}, in elements, but has {view and view.strides}")
    view = packed if repacked or view is None else view
    context.pool.check(view.span * info.dtype.itemsize, f"'{name}'")
    return Binding(position, argument, view, on_host, repacked, written)


def span_of(array: NDArray[Any], view: View) -> NDArray[Any]:
    """The memory from an array's lowest element to its highest, as a flat array."""
    if view.contiguous:
        return array
    lowest = array[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in view.strides)]
    return as_strided(lowest, (view.span,), (array.itemsize,))


def address_of(span: NDArray[Any]) -> Any:
    """Contiguous memory, as the argument for a device that takes addresses."""
    if span.flags.writeable:
        return driver.cl.SVM(span)
    first = ctypes.c_char.from_address(span.ctypes.data)  # pyopencl refuses memory that is read-only.
    vars(first)["owner"] = span
    return driver.cl.SVM(first)


def laid_out(flat: NDArray[Any], view: View) -> NDArray[Any]:
    return as_strided(flat.reshape(-1)[view.lead :], view.shape, [stride * flat.itemsize for stride in view.strides])


class Staging:
    """The transfers of one call. `finish` completes them once the kernel has been enqueued."""

    def __init__(self, context: Context, copy: DeviceCopy) -> None:
        self._context, self._copy = context, copy
        self._afterwards: list[Callable[[], object]] = []
        self._held: list[Any] = []  # Host memory that the device may use until the queue has finished.

    def stage(self, binding: Binding, value: Any, snapshot: bool) -> Any:
        """With `snapshot`, the kernel reads a copy, because an output overlaps this input."""
        if binding.is_image and images.is_image(value):
            if snapshot:
                raise ArgumentError(f"image '{binding.name}' is also written as another argument; pass two images")
            return value
        if not binding.view.size:
            placed = Resident(None)
        elif binding.on_host:
            placed = self._upload(binding, value, snapshot)
        elif binding.repacked:
            placed = self._context.pool.empty_device(value.shape, value.dtype)
            self._copy(value, placed)
            if binding.written:
                self._afterwards.append(functools.partial(self._copy, placed, value))
        else:
            placed = self._duplicate(binding, value) if snapshot else value
        return self._as_image(binding, placed) if binding.is_image else placed

    def _upload(self, binding: Binding, array: NDArray[Any], snapshot: bool) -> Resident:
        cl, context, view = driver.cl, self._context, binding.view
        if binding.written:
            foreign.report_write(array)
        if binding.repacked:
            original, array = array, context.pool.empty_host(view.shape, binding.argument.info.dtype)
            array[...] = original
            if binding.written:
                self._afterwards.append(functools.partial(np.copyto, original, array))
        span = span_of(array, view)
        in_place = context.shares_host_memory and not snapshot and not span.ctypes.data % binding.argument.alignment
        if binding.written and view.span > view.size and not context.uses_host_memory:
            in_place = False  # The driver may keep a copy and write all of it back, over whatever lies in the gaps.
        if in_place and context.takes_addresses and not binding.is_image:
            buffer = address_of(span)
        elif in_place and not context.takes_addresses:
            access = cl.mem_flags.READ_WRITE if binding.written else cl.mem_flags.READ_ONLY
            buffer = cl.Buffer(context.cl_context, access | cl.mem_flags.USE_HOST_PTR, 0, span)
            if binding.written and not context.uses_host_memory:
                self._afterwards.append(functools.partial(self._map, buffer, span))
        else:
            buffer = context.pool.allocate(span.nbytes)
            cl.enqueue_copy(context.queue, buffer, span)
            if binding.written:
                self._afterwards.append(functools.partial(self._download, buffer, array, view))
        self._held.append(buffer)
        return Resident(buffer, view.lead * array.itemsize)

    def _map(self, buffer: Any, span: NDArray[Any]) -> None:
        cl, queue = driver.cl, self._context.queue
        mapped, _ = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, (span.nbytes,), np.uint8)
        mapped.base.release(queue).wait()

    def _download(self, buffer: Any, array: NDArray[Any], view: View) -> None:
        """The gaps in a view may be another output's, so they are left alone."""
        dense = view.span == view.size
        flat = span_of(array, view) if dense else np.empty(view.span, array.dtype)
        driver.cl.enqueue_copy(self._context.queue, flat, buffer)
        if not dense:
            array[...] = laid_out(flat, view)

    def _duplicate(self, binding: Binding, array: Any) -> Resident:
        lead, size = (count * array.dtype.itemsize for count in (binding.view.lead, binding.view.span))
        buffer = self._context.pool.allocate(size)
        event = driver.cl.enqueue_copy(
            self._context.queue,
            buffer,
            array.base_data,
            byte_count=size,
            src_offset=array.offset - lead,
            wait_for=array.events,
        )
        return Resident(buffer, lead, [event])

    def _as_image(self, binding: Binding, placed: Any) -> Resident:
        pixels, dtype = binding.argument.pixels, binding.argument.info.dtype
        image, write_back = images.as_image(self._context, binding.name, pixels, dtype, binding.view, placed)
        if binding.written:
            self._afterwards += [self.wait, write_back]  # They run last to first.
        return Resident(image)

    def wait(self) -> None:
        if self._held:
            self._context.queue.finish()

    def finish(self) -> None:
        self.wait()
        for step in reversed(self._afterwards):
            step()
