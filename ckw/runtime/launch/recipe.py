"""A call reduced to source text and plain numbers, which another process can build and run as well as this one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckw.errors import BuildError
from ckw.ir.handles import Sampler
from ckw.runtime.device import driver
from ckw.runtime.device.build import BuiltFunction
from ckw.runtime.launch import geometry, prototype
from ckw.runtime.launch.geometry import Step
from ckw.runtime.launch.refusals import GroupRefusedError, SourceRefusedError, launch_error

if TYPE_CHECKING:
    from ckw.runtime.device.context import Context

# One size for every stage with a grid, or a size (or None, for the default) for each stage by name.
WorkGroup = int | Sequence[int] | Mapping[str, Any] | None


@dataclass(frozen=True)
class LocalBytes:
    count: int


def handle(context: Context, described: LocalBytes | Sampler) -> Any:
    cl = driver.cl
    if isinstance(described, LocalBytes):
        return cl.LocalMemory(max(described.count, 1))
    addressing = getattr(cl.addressing_mode, described.addressing.upper())
    filter = getattr(cl.filter_mode, described.filter.upper())
    return cl.Sampler(context.cl_context, bool(described.normalized), addressing, filter)


def first_of_each_function(steps: Iterable[Step]) -> dict[str, Step]:
    """By the function's name, among the steps that run on every call."""
    found: dict[str, Step] = {}
    for step in steps:
        if not step.cached:
            found.setdefault(step.name, step)
    return found


@dataclass(frozen=True)
class Command:
    """A step that has been built. `group` is in NumPy order."""

    step: Step
    function: BuiltFunction
    group: tuple[int, ...]
    limits: geometry.Limits
    nd_range: geometry.NDRange


@dataclass(frozen=True)
class Recipe:
    """Steps pick their parameters from one list of slots: the tensors' memory, the numbers, `fixed`, the scratch."""

    name: str
    source: str
    options: tuple[str, ...]
    steps: tuple[Step, ...]
    fixed: tuple[Any, ...]
    scratch_bytes: tuple[int, ...]
    kept: int  # The first so many scratch buffers hold the results of cached steps.
    declared: tuple[prototype.Declared, ...]

    def fixed_on(self, context: Context) -> list[Any]:
        """`fixed`, with the driver's own objects for those that stand for one."""
        return [handle(context, each) if isinstance(each, LocalBytes | Sampler) else each for each in self.fixed]

    def build(self, context: Context) -> list[Command]:
        try:
            functions = [
                context.build(self.name, self.source, self.options).function(x.name, x.types) for x in self.steps
            ]
            for function in functions:
                prototype.check(function, self.declared)
        except BuildError as error:
            raise SourceRefusedError(*error.args) from None
        pairs, commands = list(zip(self.steps, functions, strict=True)), []
        _check_built(pairs)
        for step, function in pairs:
            allowed = geometry.limits(context, step, function.max_items)
            group = geometry.group_for(context, step, allowed)
            commands.append(Command(step, function, group, allowed, geometry.nd_range(context, step, group)))
        return commands


def _check_built(pairs: Iterable[tuple[Step, BuiltFunction]]) -> None:
    """A function that takes many registers may allow fewer work-items than the device does."""
    if beyond := [(built.max_items, step) for step, built in pairs if math.prod(step.items or ()) > built.max_items]:
        most, step = min(beyond, key=lambda pair: pair[0])
        refusal = GroupRefusedError(f"'{step.name}' has work-groups of {step.items}; as built, it allows {most} items")
        refusal.max_items = most
        raise refusal


def enqueue(context: Context, commands: Iterable[Command], slots: Sequence[Any], waits: Sequence[Any] = ()) -> Any:
    """Returns the last command's event, if there is one."""
    event = None
    with context.launching:
        for at, command in enumerate(commands):
            kernel, (global_size, local_size, start) = command.function.kernel, command.nd_range
            try:
                kernel.set_args(*[slots[slot] for slot in command.step.slots])
                event = start(context.queue, kernel, global_size, local_size, None, waits or None)
            except driver.cl.Error as error:
                started = at + command.nd_range.is_cut
                raise launch_error(context, command.step.name, error, [local_size], started, not started) from None
            context.stats.launches += 1
    return event
