"""Work-group sizes, and the global sizes that follow from them. Everything here is in NumPy order."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ckw.cl import pieces
from ckw.errors import LimitError
from ckw.ir.powers import power_of_two_above, power_of_two_below
from ckw.runtime.device import driver

if TYPE_CHECKING:
    from ckw.runtime.device.context import Context

# A CPU driver keeps a whole group's private memory on one thread's stack, which may be as small as 2 MiB.
PRIVATE_BYTES = 2**20
# On a CPU: enough statements in a group to hide the cost of starting it.
_CPU_GROUP_WORK = 1024
_CPU_GROUPS_PER_CORE = 1024
# A stage with work for so many such groups gives every core one.
_SHARED_FROM = 8
_GPU_ITEMS = 256
MAX_ITEMS = 2**62


@dataclass(frozen=True)
class Step:
    """One stage. `counts` is its grid, or its groups if it has `items`; `group` is the size asked for, if any."""

    stage: str
    name: str
    types: tuple[np.dtype[Any] | None, ...]  # None for memory.
    slots: tuple[int, ...]
    counts: tuple[int, ...]
    items: tuple[int, ...] | None
    group: tuple[int, ...] | None
    work: int
    private_bytes: int
    local_bytes: int
    dynamic: tuple[bool, ...]  # For each count, whether it may be another in the next call.
    cached: bool  # Its results follow from constants, so it need not run again.
    padded: bool
    offsets: pieces.Offsets
    max_items: int  # Of the target that it was written for, which bounds the group that ckw chooses.


@dataclass(frozen=True)
class Limits:
    items: int
    per_axis: tuple[int, ...]
    device_items: int  # More than `items`, if private memory is what limits those.

    def allow(self, sizes: Sequence[int]) -> bool:
        return math.prod(sizes) <= self.items and all(map(int.__le__, sizes[::-1], self.per_axis[::-1]))


class NDRange(NamedTuple):
    """OpenCL's sizes, which list the fastest axis first, and what to call in place of `enqueue_nd_range_kernel`."""

    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    enqueue: Callable[..., Any]

    @property
    def is_cut(self) -> bool:
        return isinstance(self.enqueue, functools.partial)


def limits(context: Context, step: Step, max_items: int) -> Limits:
    """What a work-group may be. `max_items` is the built kernel's limit, or before the build, the device's."""
    if step.local_bytes > context.target.local_bytes:
        raise LimitError(
            f"'{step.name}' needs {step.local_bytes} bytes of local memory; the device has {context.target.local_bytes}"
        )
    items = math.prod(step.items or ())
    if step.private_bytes * (items if context.is_cpu else 1) > PRIVATE_BYTES:
        raise LimitError(
            f"'{step.name}' keeps {step.private_bytes} private bytes in each of {items} work-items, and a group may "
            f"have {PRIVATE_BYTES}; use fewer items, smaller tiles, or w.scratch"
        )
    most = min(max_items, PRIVATE_BYTES // max(step.private_bytes, 1)) if context.is_cpu else max_items
    allowed = Limits(most, tuple(context.device.max_work_item_sizes[:3][::-1]), max_items)
    if step.items and not allowed.allow(step.items):
        raise LimitError(
            f"'{step.name}' has work-groups of {step.items}; "
            f"the device allows {allowed.items} items, and {allowed.per_axis} along the axes"
        )
    return allowed


def _rough(step: Step, counts: Sequence[int]) -> tuple[int, ...]:
    """Counts that change from call to call are rounded down to a power of 8, so that few group sizes serve them all."""
    pairs = zip(counts, step.dynamic, strict=True)
    return tuple([1 << (n.bit_length() - 1) // 3 * 3 if dynamic and step.padded else n for n, dynamic in pairs])


def default_group(context: Context, step: Step, allowed: Limits) -> tuple[int, ...]:
    counts, allowed = _rough(step, step.counts), replace(allowed, items=min(allowed.items, step.max_items))
    total, cores = math.prod(counts), context.target.compute_units
    if context.is_cpu:
        # The work of a loop over data is a guess, which may be far too high. With items to spare, do not rely on it.
        wanted = max(_CPU_GROUP_WORK / max(step.work, 1), min(8, total / (cores * _CPU_GROUPS_PER_CORE)))
        if total >= _SHARED_FROM * wanted:
            wanted = min(wanted, total / cores)
        # PoCL compiles again for every group size, so there are only a few to choose from.
        left = min(8 ** int(math.log(max(wanted, 1), 8) + 0.01), power_of_two_below(allowed.items))
    else:
        left = power_of_two_below(min(_GPU_ITEMS, allowed.items, max(32, total / cores)))
    sizes: list[int] = []
    for count, most in zip(counts[::-1], allowed.per_axis[::-1], strict=False):
        size = min(left, power_of_two_below(most), power_of_two_above(count))
        spare = count // (2 if context.is_cpu else 4) if step.padded else 0  # Padding idles lanes only on a GPU.
        while size > 1 and -count % size > spare:
            size //= 2
        sizes.insert(0, size)
        left //= size
    return tuple(sizes)


def other_groups(step: Step, allowed: Limits, is_cpu: bool) -> list[tuple[int, ...]]:
    """The sizes worth trying: a few totals, each laid along one axis or spread over the last two."""
    totals = (1, 4, 16, 64, 256, 1024) if is_cpu else (32, 64, 128, 256, 512, 1024)
    rank, found = len(step.counts), []
    most = [
        min(power_of_two_below(limit), power_of_two_above(count) if step.padded else count & -count)
        for count, limit in zip(step.counts, allowed.per_axis[-rank:], strict=True)
    ]
    for total in (min(total, power_of_two_below(allowed.items)) for total in totals):
        square = power_of_two_below(math.sqrt(2 * total))
        for axis, first in [*((axis, total) for axis in range(rank)), (rank - 1, square), (rank - 1, 4 * square)]:
            sizes = [1] * rank
            sizes[axis] = min(first, total, most[axis])
            for other in reversed(range(rank)):
                sizes[other] = min(most[other], sizes[other] * total // math.prod(sizes))
            found.append(tuple(sizes))
    return list(dict.fromkeys(found))


def check_group(step: Step, sizes: tuple[int, ...], allowed: Limits) -> None:
    if not replace(allowed, items=allowed.device_items).allow(sizes):
        raise LimitError(
            f"work_group={sizes} is too large; "
            f"'{step.name}' may have {allowed.device_items} items, and {allowed.per_axis} along the axes"
        )
    if not step.padded and any(map(int.__mod__, step.counts, sizes)):
        raise LimitError(f"work_group={sizes} does not divide the grid of '{step.name}', {step.counts}")


def group_for(context: Context, step: Step, allowed: Limits) -> tuple[int, ...]:
    if step.items is not None:
        return step.items
    if step.group is None:
        return default_group(context, step, allowed)
    check_group(step, step.group, allowed)
    # No result of a grid depends on its groups, so private memory that is short need not stop it.
    return step.group if allowed.allow(step.group) else default_group(context, step, allowed)


def for_any_counts(context: Context, step: Step, allowed: Limits) -> Callable[..., NDRange]:
    """A function from a step's counts to its `nd_range`."""

    @functools.lru_cache(maxsize=256)
    def group(counts: tuple[int, ...]) -> tuple[int, ...]:
        return group_for(context, replace(step, counts=counts), allowed)

    # A loop may come to thousands of counts in one call, and to the same ones in the next.
    @functools.lru_cache(maxsize=4096)
    def sizes(*counts: int) -> NDRange:
        if math.prod(counts) > MAX_ITEMS:
            raise LimitError("the grid is too large")
        return nd_range(context, step, group(_rough(step, counts)), counts)

    return sizes


def nd_range(context: Context, step: Step, group: Sequence[int], counts: Sequence[int] | None = None) -> NDRange:
    counts = step.counts if counts is None else counts
    rank = max(len(counts), len(group), 1)
    counts, group = ((*sizes[::-1], 1, 1, 1)[:rank] for sizes in (counts, group))
    pairs = zip(counts, group, strict=True)
    whole = tuple((-(-count // size) if step.items is None else count) * size for count, size in pairs)
    if context.target.short_ids and pieces.is_too_large(whole, group):
        if step.offsets is not None:
            return NDRange(whole, group, functools.partial(_in_pieces, step.offsets))
        if max(whole) > pieces.MAX_ITEMS:  # Too many groups are for the driver to refuse, but ids would wrap unseen.
            raise LimitError(
                f"'{step.name}' has {max(whole)} work-items along one axis, and a GPU numbers {pieces.MAX_ITEMS}; "
                "ckw cannot cut the launch of C that asks for its own ids, so have each work-item loop"
            )
    return NDRange(whole, group, driver.cl.enqueue_nd_range_kernel)


def _in_pieces(
    offsets: pieces.Offsets, queue: Any, kernel: Any, whole: Sequence[int], group: Sequence[int], _: None, waits: Any
) -> Any:
    for size, offset in pieces.pieces(whole, group, offsets):
        event, waits = driver.cl.enqueue_nd_range_kernel(queue, kernel, size, group, offset, waits), None
    return event
