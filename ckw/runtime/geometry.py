"""Work-group sizes, and the global sizes that follow from them. Everything here is in NumPy order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckw.cl.kernel import Entry
from ckw.errors import ArgumentError, LimitError

if TYPE_CHECKING:
    from ckw.runtime.context import Context

# A CPU driver keeps a whole group's private memory on one thread's stack, which may be as small as 2 MiB.
_PRIVATE_BYTES = 2**20
# On a CPU: enough statements in a group to hide the cost of starting it.
_CPU_GROUP_WORK = 1024
_GPU_ITEMS = 256


@dataclass(frozen=True)
class Limits:
    items: int
    per_axis: tuple[int, ...]

    def allow(self, sizes: Sequence[int]) -> bool:
        return math.prod(sizes) <= self.items and all(map(int.__le__, sizes[::-1], self.per_axis[::-1]))


def limits(context: Context, entry: Entry, max_items: int) -> Limits:
    """What a work-group may be. `max_items` is the built kernel's limit, or before the build, the device's."""
    if entry.local_bytes > context.target.local_bytes:
        raise LimitError(
            f"'{entry.name}' needs {entry.local_bytes} bytes of local memory; "
            f"the device has {context.target.local_bytes}"
        )
    items = math.prod(entry.items or ())
    if entry.private_bytes * (items if context.is_cpu else 1) > _PRIVATE_BYTES:
        raise LimitError(
            f"'{entry.name}' keeps {entry.private_bytes} private bytes in each of {items} work-items, and a group may "
            "have "
            f"{_PRIVATE_BYTES}; use fewer items, or w.scratch"
        )
    if context.is_cpu:
        max_items = min(max_items, _PRIVATE_BYTES // max(entry.private_bytes, 1))
    allowed = Limits(max_items, tuple(context.device.max_work_item_sizes[:3][::-1]))
    if entry.items and not allowed.allow(entry.items):
        raise LimitError(
            f"'{entry.name}' has work-groups of {entry.items}; "
            f"the device allows {allowed.items} items, and {allowed.per_axis} along the axes"
        )
    return allowed


def _power_of_two_below(value: float) -> int:
    return 1 << (max(int(value), 1).bit_length() - 1)


def default_group(context: Context, entry: Entry, counts: Sequence[int], allowed: Limits) -> tuple[int, ...]:
    total, cores = math.prod(counts), context.target.compute_units
    if context.is_cpu:
        wanted = _CPU_GROUP_WORK / max(entry.work, 1)
        # PoCL compiles again for every group size, so there are only a few to choose from.
        left = min(8 ** int(math.log(max(wanted, 1), 8) + 0.01), _power_of_two_below(allowed.items))
    else:
        left = _power_of_two_below(min(_GPU_ITEMS, allowed.items, max(32, total / cores)))
    sizes: list[int] = []
    for count, most in zip(counts[::-1], allowed.per_axis[::-1], strict=False):
        size = min(left, _power_of_two_below(most), _power_of_two_below(2 * count - 1))
        while size > 1 and -count % size > count // 4:  # Too much of it would be padding.
            size //= 2
        sizes.insert(0, size)
        left //= size
    return tuple(sizes)


def checked_group(entry: Entry, wanted: Any, allowed: Limits) -> tuple[int, ...]:
    sizes = tuple(wanted) if isinstance(wanted, tuple | list) else (*[1] * (len(entry.counts) - 1), wanted)
    if len(sizes) != len(entry.counts) or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ArgumentError(
            f"work_group={wanted!r} does not fit '{entry.name}'; "
            f"give {len(entry.counts)} positive ints, one for each axis of its grid"
        )
    if not allowed.allow(sizes):
        raise LimitError(
            f"work_group={wanted!r} is too large; "
            f"'{entry.name}' may have {allowed.items} items, and {allowed.per_axis} along the axes"
        )
    return sizes


def nd_range(entry: Entry, counts: Sequence[int], group: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """OpenCL's global and local sizes, which list the fastest axis first."""
    rank = max(len(counts), len(group), 1)
    counts, group = ((*sizes[::-1], 1, 1, 1)[:rank] for sizes in (counts, group))
    if entry.items is None:
        return tuple(-(-count // size) * size for count, size in zip(counts, group, strict=True)), group
    return tuple(count * size for count, size in zip(counts, group, strict=True)), group
