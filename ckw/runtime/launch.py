"""Running an emitted kernel, and making device arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ckw.cl.kernel import Kernel
from ckw.errors import ArgumentError
from ckw.runtime import advisories, driver
from ckw.runtime.arguments import check_count, normalise, signature
from ckw.runtime.caches import Cache
from ckw.runtime.commands import WorkGroup
from ckw.runtime.context import context
from ckw.runtime.keys import value_key
from ckw.runtime.plan import Plan

_plans: Cache[object, Plan] = Cache(2048)


def launch(kernel: Kernel, *arguments: Any, work_group: WorkGroup = None) -> None:
    """Runs a kernel from `KernelWriter.emit` on the current context, with its arguments in the order declared.

    NumPy arrays are complete on return, while device arrays are asynchronous. `work_group` overrides the size that ckw
    would choose for a grid: one size for each axis, or a dict of those by stage name.
    """
    if not isinstance(kernel, Kernel):
        raise ArgumentError(f"ckw.launch takes what KernelWriter.emit() returns, but got {type(kernel).__name__}")
    current = context()
    values: Sequence[Any] = arguments
    if (shapes := signature(values)) is None:
        check_count(kernel.name, kernel.program.arguments, values)
        values = [
            normalise(value, declared.name) for value, declared in zip(values, kernel.program.arguments, strict=True)
        ]
        shapes = signature(values)
    key = (kernel, current, shapes, work_group and value_key(work_group))
    if (plan := _plans.get(key)) is not None:
        return plan.run(values)
    builds = current.stats.builds
    _plans.put(key, Plan(current, kernel, values, work_group)).run(values)
    if current.stats.builds != builds:
        current.advisories = (*current.advisories, advisories.about_rebuild(kernel.name))
    return None


def to_device(array: Any) -> Any:
    """A copy of the array on the current context's device, as a C-contiguous `pyopencl.array.Array`."""
    current = context()
    value = normalise(array, "array")
    if driver.is_device_array(value):
        return value
    host = np.asarray(value)
    host = np.asarray(host, host.dtype.newbyteorder("="), order="C")
    result = current.pool.empty_device(host.shape, host.dtype)
    result.set(host)
    return result
