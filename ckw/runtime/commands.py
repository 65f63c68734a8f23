"""What to enqueue for a kernel, given the numbers of one call: requirements checked, widths chosen, sizes computed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckw.cl.kernel import Entry, Kernel
from ckw.cl.narrow import fits
from ckw.errors import ArgumentError, LimitError, RequirementError
from ckw.ir.evaluate import evaluate
from ckw.ir.node import Node, postorder
from ckw.ir.ops import Op
from ckw.ir.statements import Buffer
from ckw.runtime import geometry
from ckw.runtime.build import Function

if TYPE_CHECKING:
    from ckw.runtime.context import Context

# One size for every stage with a grid, or a size (or None, for the default) for each stage by name.
WorkGroup = int | Sequence[int] | Mapping[str, Any] | None

_FEATURES = {"float64": "float64", "int64_atomics": "64-bit atomics", "images": "images"}
_MAX_ITEMS = 2**62


@dataclass(frozen=True)
class Command:
    """One launch. `group` is in NumPy order, and the two sizes are in OpenCL's."""

    stage: str
    entry: Entry
    function: Function
    counts: tuple[int, ...]
    group: tuple[int, ...]
    limits: geometry.Limits
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]


def scratch_buffers(kernel: Kernel) -> list[Buffer]:
    return [
        each.source for each in kernel.parameters if isinstance(each.source, Buffer) and each.source.argument is None
    ]


def steering(kernel: Kernel) -> list[Node]:
    """The host's expressions that decide whether and how the kernel is launched."""
    sizes = [buffer.size for buffer in scratch_buffers(kernel) if buffer.size is not None]
    counts = [count for entry in kernel.entries for count in entry.counts]
    return [*(each.condition for each in kernel.program.requirements), *counts, *sizes]


def _spell(roots: Sequence[Node], values: Mapping[Node, Any]) -> str:
    return ", ".join(f"{node.arg} = {values[node]}" for node in postorder(roots) if node.op is Op.PARAM)


def compute(nodes: Sequence[Node], values: dict[Node, Any]) -> None:
    for node in nodes:
        try:
            evaluate([node], values)
        except OverflowError as error:
            raise ArgumentError(
                f"with {_spell([node], values)}, the integer {error}, the dtype it is combined with"
            ) from None


def check(context: Context, kernel: Kernel, values: dict[Node, Any]) -> None:
    """Everything that can be refused without a build."""
    if missing := [
        words for name, words in _FEATURES.items() if name in kernel.features and not getattr(context.target, name)
    ]:
        raise LimitError(f"'{kernel.name}' uses {missing[0]}, which {context.device.name} does not have")
    for requirement in kernel.program.requirements:
        compute([requirement.condition], values)
        if not values[requirement.condition]:
            raise RequirementError(
                f"{requirement.message} (got {_spell([requirement.condition], values)})", requirement.location
            )
    compute(steering(kernel), values)
    for buffer in scratch_buffers(kernel):
        context.pool.check(
            values[buffer.size] * buffer.type.size if buffer.size else 0, f"scratch tensor '{buffer.name}'"
        )
    for entry in kernel.entries:
        geometry.limits(context, entry, context.target.max_items)
        counts = [max(values[count], 0) for count in entry.counts]
        if math.prod(counts) > _MAX_ITEMS:
            raise LimitError(f"'{entry.name}' would have a grid of {tuple(counts)}, more than {_MAX_ITEMS} work-items")
        size = sum(8 if isinstance(each.source, Buffer) else each.dtype.itemsize for each in entry.parameters)
        if size > context.device.max_parameter_size and not context.uses_host_memory:
            raise LimitError(
                f"'{entry.name}' has {size} bytes of parameters; the device allows {context.device.max_parameter_size}"
            )


def narrowest(kernel: Kernel, values: dict[Node, Any], largest: Mapping[Node, int]) -> Kernel:
    """`largest` bounds the numbers that may change from call to call without another look."""
    compute([atom for term in kernel.size_check for atom in term], values)
    return kernel if fits(kernel.size_check, {**values, **largest}) else kernel.wide


def commands(context: Context, kernel: Kernel, values: Mapping[Node, Any], work_group: WorkGroup) -> list[Command]:
    """Stages with nothing to do are left out."""
    stages = [stage.name for stage in kernel.program.stages]
    tunable = [name for name, entry in zip(stages, kernel.entries, strict=True) if entry.items is None and entry.counts]
    wishes = work_group if isinstance(work_group, Mapping) else dict.fromkeys(tunable, work_group)
    if work_group is not None and (not wishes or not set(wishes) <= set(tunable)):
        raise ArgumentError(f"work_group applies to stages with a w.grid, and those of '{kernel.name}' are {tunable}")
    found = []
    for stage, entry in zip(stages, kernel.entries, strict=True):
        counts = tuple(values[count] for count in entry.counts)
        if min(counts, default=1) <= 0:
            continue
        types = [None if isinstance(each.source, Buffer) else each.dtype for each in entry.parameters]
        function = context.build(kernel.entries[0].name, kernel.source).function(entry.name, types)
        allowed = geometry.limits(context, entry, function.max_items)
        if entry.items is not None:
            group = entry.items
        elif wishes.get(stage) is None:
            group = geometry.default_group(context, entry, counts, allowed)
        else:
            group = geometry.checked_group(entry, wishes[stage], allowed)
        found.append(Command(stage, entry, function, counts, group, allowed, *geometry.nd_range(entry, counts, group)))
    return found
