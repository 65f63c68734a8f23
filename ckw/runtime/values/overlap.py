"""Where arguments lie. If they share memory, the result is always as if the inputs had been copied first."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from ckw.cl.alignment import BOUNDARY
from ckw.errors import ArgumentError
from ckw.runtime.device import driver
from ckw.runtime.values.arguments import is_tensor
from ckw.runtime.values.constants import Constant
from ckw.runtime.values.staging import Binding

if TYPE_CHECKING:
    from ckw.runtime.device.context import Context


def root(memory: Any) -> tuple[int, int]:
    """The allocation that device memory is part of, or 0 for the host's address space, and where in it it starts."""
    if not isinstance(memory, driver.cl.MemoryObjectHolder):
        return 0, 0 if memory is None else memory.svm_ptr
    parent = memory.associated_memobject
    if memory.flags & driver.cl.mem_flags.USE_HOST_PTR:
        return 0, memory.get_host_array((1,), np.uint8).ctypes.data
    return (memory.int_ptr, 0) if parent is None else (parent.int_ptr, memory.offset)


def is_aligned(context: Context, value: Any) -> bool:
    """Whether the device will find an array's buffer, and its first element, on a boundary."""
    if isinstance(value, np.ndarray):
        return not context.shares_host_memory or not value.ctypes.data % BOUNDARY
    return type(value) is Constant or not (value.offset % BOUNDARY or root(value.base_data)[1] % BOUNDARY)


def _addresses(value: Any) -> tuple[int, Any]:
    """An address space, and a NumPy array at the value's addresses in it. A device array's must never be read."""
    if isinstance(value, np.ndarray):
        return 0, value
    space, start = root(value.base_data)
    interface = {
        "data": ((2**50 if space or not start else 0) + start + value.offset, True),
        "shape": value.shape,
        "strides": value.strides,
        "typestr": value.dtype.str,
        "version": 3,
    }
    return space, np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlap(a: Any, b: Any) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=10_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _identical(a: Any, b: Any) -> bool:
    return bool((a.ctypes.data, a.shape, a.strides, a.dtype) == (b.ctypes.data, b.shape, b.strides, b.dtype))


def distance(first: Any, second: Any) -> int | None:
    """How many bytes after one array's start another starts, or None unless they overlap."""
    if not all(is_tensor(each) and type(each) is not Constant for each in (first, second)):
        return None
    (space, a), (other_space, b) = _addresses(first), _addresses(second)
    return b.ctypes.data - a.ctypes.data if space == other_space and _overlap(a, b) else None


def aliasing(values: Sequence[Any]) -> tuple[tuple[int, int, int], ...]:
    """For each pair of arrays that overlap: their positions, and their distance."""
    pairs = itertools.combinations(enumerate(values), 2)
    return tuple((i, j, found) for (i, a), (j, b) in pairs if (found := distance(a, b)) is not None)


def _allocation(value: Any) -> int | None:
    """A number for the allocation that an array lies in, or None if it is not plain to see."""
    while type(value) is np.ndarray or type(value) is memoryview:
        if type(value) is memoryview:
            value = value.obj
        elif value.base is not None:
            value = value.base
        else:
            return id(value) if value.flags.owndata else None
    if type(value) in (Constant, bytes, bytearray):
        return id(value)
    pooled = driver.is_device_array(value) and type(value.base_data) is driver.cl.tools.PooledBuffer
    return value.base_data.int_ptr if pooled else None


def surely_apart(these: Sequence[Any], those: Sequence[Any]) -> bool:
    """A quick proof, where there is one, that no array of one list overlaps any of the other."""
    first, second = {*map(_allocation, these)}, {*map(_allocation, those)}
    return None not in first and None not in second and first.isdisjoint(second)


def surely_alone(written: Sequence[Any], others: Sequence[Any]) -> bool:
    """The same, and that the written ones do not overlap each other."""
    return len({*map(_allocation, written)}) == len(written) and surely_apart(written, others)


def separate(
    context: Context, bindings: Sequence[Binding], values: Sequence[Any], in_place: frozenset[Any]
) -> tuple[set[int], dict[int, int]]:
    """The positions to snapshot, and for each input that is safely the same array as an output, that output's."""
    snapshots: set[int] = set()
    same: dict[int, int] = {}
    # OpenCL leaves overlapping host buffers undefined, even if they are only read.
    wary = context.shares_host_memory and not context.uses_host_memory
    addresses = {each.position: _addresses(values[each.position]) for each in bindings}
    for first in bindings:
        for other in bindings if first.written or (wary and first.on_host) else ():
            (space, a), (other_space, b) = addresses[first.position], addresses[other.position]
            if other is first or space != other_space or not np.may_share_memory(a, b):
                continue
            if first.written and _overlap(a, b):
                if other.written:
                    raise ArgumentError(
                        f"'{first.name}' and '{other.name}' are both written and overlap; pass separate arrays"
                    )
                direct = not any(each.is_image or each.repacked for each in (first, other))
                # The input will be given the output's memory, so its offset has to mean the same there.
                direct &= getattr(values[first.position], "offset", None) == getattr(
                    values[other.position], "offset", None
                )
                if direct and (other.argument.buffer, first.argument.buffer) in in_place and _identical(a, b):
                    same[other.position] = first.position
                else:
                    snapshots.add(other.position)
            elif wary and other.on_host and (first.written or not other.written) and first.position not in snapshots:
                snapshots.add(other.position)
    return snapshots, same
