"""Running an emitted kernel, and making device arrays and constants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.cl.kernel import Kernel
from ckw.errors import ArgumentError
from ckw.ir.records import find_stored_type
from ckw.runtime.device import driver
from ckw.runtime.device.context import Context, context, existing_context
from ckw.runtime.launch import advisories
from ckw.runtime.launch.executable import executable
from ckw.runtime.launch.plan import copy_on_device
from ckw.runtime.launch.recipe import WorkGroup
from ckw.runtime.values import foreign
from ckw.runtime.values.arguments import View, check_count, is_tensor, normalise, signature
from ckw.runtime.values.constants import Constant
from ckw.runtime.values.staging import laid_out, span_of


def launch(kernel: Kernel, *arguments: Any, work_group: WorkGroup = None) -> None:
    """Runs a kernel from `KernelWriter.emit` on the current context, with its arguments in the order declared.

    NumPy arrays are complete on return, while device arrays are asynchronous. `work_group` overrides the size that ckw
    would choose for a grid: one size for each axis, or a dict of those by stage name.
    """
    if not isinstance(kernel, Kernel):
        raise ArgumentError(f"ckw.launch takes what KernelWriter.emit() returns, but got {type(kernel).__name__}")
    current = context()
    values: Sequence[Any] = arguments
    if signature(values) is None:
        check_count(kernel.name, kernel.program.arguments, values)
        values = [
            normalise(value, declared.name) for value, declared in zip(values, kernel.program.arguments, strict=True)
        ]
    builds = current.stats.builds
    executable(current, kernel, values, work_group).run(values)
    advisories.note_builds(current, builds, kernel.name)


def _numeric(value: Any) -> Any:
    array = value if is_tensor(value) else np.asarray(value)
    if find_stored_type(array.dtype) is None:
        raise ArgumentError(f"expected an array of numbers, but got one of {array.dtype}")
    return array


def to_device(array: Any) -> Any:
    """A copy of the array on the current context's device, as a C-contiguous `pyopencl.array.Array`.

    A device array is returned as it is.

    >>> to_device([1, 2]).get()
    array([1, 2])
    """
    current = context()
    value = normalise(array, "array")
    if driver.is_device_array(value):
        return value
    host = np.asarray(_numeric(value))
    result = current.pool.empty_device(host.shape, host.dtype.newbyteorder("="))
    if host.size:
        driver.cl.enqueue_copy(current.queue, result.base_data, np.asarray(host, result.dtype, order="C"))
    return result


def to_host(value: Any) -> NDArray[Any]:
    """A C-contiguous copy of any array, in native byte order."""
    if not driver.is_device_array(value):
        array = np.asarray(normalise(value, "array") if foreign.is_pytorchs(value) else value)
        return np.array(array, array.dtype.newbyteorder("="), order="C")
    current = context()
    packed = current.pool.empty_device(value.shape, value.dtype)
    copy_on_device(current, value, packed)
    host: NDArray[Any] = packed.get()
    return host


def duplicate(current: Context, array: Any) -> Any:
    """A copy of the same kind, with the same strides if a kernel can address those."""
    if (view := View.of(array)) is None or not view.size:
        return array.copy() if view is None else array
    if isinstance(array, np.ndarray):
        return laid_out(span_of(array, view).copy(), view)
    size = array.dtype.itemsize
    place = {"data": current.pool.allocate(view.span * size), "offset": view.lead * size, "strides": array.strides}
    copy_on_device(current, array, copy := driver.Array(current.queue, array.shape, array.dtype, **place))
    return copy


def constant(array: Any) -> Constant:
    """An immutable snapshot of an array, accepted wherever an array is read.

    What a stage computes from constants alone, such as packed weights, is kept in `ckw.constant_cache`.

    >>> weights = np.ones(2)
    >>> fixed = constant(weights)
    >>> weights[0] = 5
    >>> np.asarray(fixed)
    array([1., 1.])
    """
    value = normalise(array, "array")
    if isinstance(value, Constant):
        return value
    value = _numeric(value)
    if (current := existing_context()) is not None:
        current.pool.check(value.nbytes, "a constant")
    return Constant(to_host(value), not driver.is_device_array(value))
