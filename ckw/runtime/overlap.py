"""Arguments that share memory. The result is always as if the inputs had been copied first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.runtime.staging import Binding

if TYPE_CHECKING:
    from ckw.runtime.context import Context


def _addresses(value: Any) -> Any:
    """A NumPy array at the value's addresses. For a device array they are made up, and it must never be read."""
    if isinstance(value, np.ndarray):
        return value
    interface = {
        "data": (2**50 + value.offset, True),
        "shape": value.shape,
        "strides": value.strides,
        "typestr": value.dtype.str,
    }
    return np.asarray(type("Addresses", (), {"__array_interface__": {**interface, "version": 3}})())


def near(a: Any, b: Any) -> bool:
    """Whether two arrays lie in the same memory. They may still interleave."""
    if isinstance(a, np.ndarray):
        return isinstance(b, np.ndarray) and np.may_share_memory(a, b)
    return not isinstance(b, np.ndarray) and a.base_data is b.base_data


def overlap(a: Any, b: Any) -> bool:
    try:
        return bool(np.shares_memory(_addresses(a), _addresses(b), max_work=10_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def identical(a: Any, b: Any) -> bool:
    return bool(_addresses(a).__array_interface__["data"][0] == _addresses(b).__array_interface__["data"][0]) and (
        (a.shape, a.strides, a.dtype) == (b.shape, b.strides, b.dtype)
    )


def separate(
    context: Context, bindings: Sequence[Binding], values: Sequence[Any], in_place: frozenset[Any]
) -> tuple[set[int], dict[int, int]]:
    """The positions to snapshot, and for each input that is safely the same array as an output, that output's."""
    snapshots: set[int] = set()
    same: dict[int, int] = {}
    # OpenCL leaves overlapping host buffers undefined, even if they are only read.
    wary = context.shares_host_memory and not context.uses_host_memory
    for first in bindings:
        for other in bindings if first.written or (wary and first.on_host) else ():
            a, b = values[first.position], values[other.position]
            if other is first or not near(a, b):
                continue
            if first.written and overlap(a, b):
                if other.written:
                    raise ArgumentError(
                        f"'{first.name}' and '{other.name}' are both written and overlap; pass separate arrays"
                    )
                direct = not any(each.is_image or each.repacked for each in (first, other))
                if direct and (other.argument.buffer, first.argument.buffer) in in_place and identical(a, b):
                    same[other.position] = first.position
                else:
                    snapshots.add(other.position)
            elif wary and other.on_host and (first.written or not other.written) and first.position not in snapshots:
                snapshots.add(other.position)
    return snapshots, same
