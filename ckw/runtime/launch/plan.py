"""The cold call, which takes any arrays: it says what is wrong with them, and copies those that need it.

A plan has everything about it that does not change between calls with the same dtypes, shapes and strides.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ckw.cl.kernel import Entry, Kernel
from ckw.errors import ArgumentError
from ckw.ir.arguments import TensorInfo
from ckw.runtime.device import driver
from ckw.runtime.launch import advisories, ahead
from ckw.runtime.launch.call import Call
from ckw.runtime.launch.recipe import WorkGroup, enqueue
from ckw.runtime.launch.refusals import LaunchRefusedError, RefusalError, can_run_twice
from ckw.runtime.values import overlap
from ckw.runtime.values.constants import Constant, constant_cache
from ckw.runtime.values.staging import Staging
from ckw.writer.writer import KernelWriter

if TYPE_CHECKING:
    from ckw.runtime.device.context import Context


class Prepared:
    """A built recipe, for the calls whose steering numbers are these."""

    def __init__(self, call: Call, numbers: Sequence[Any], work_group: WorkGroup) -> None:
        self.steered_by = exactly(numbers, call.steering)
        self.kernel, values = call.settle(numbers)
        self.recipe = call.recipe_for(self.kernel, values, work_group)
        builds = call.context.stats.builds
        self.commands = self.recipe.build(call.context)
        self.helpers = ahead.count_workers(call.context, self.recipe) if call.context.stats.builds != builds else 0
        self.fixed = self.recipe.fixed_on(call.context)
        self.uncached = [command for command in self.commands if not command.step.cached]
        self.program = call.context, self.recipe.source
        self._constants, nodes = call.cached_from(self.kernel)
        self._facts = tuple([repr(values[each]) if each.type.is_inexact else values[each] for each in nodes])

    def entries_before(self, started: int) -> list[Entry]:
        """Those that may have run, if so many commands have started. Cached ones write no argument."""
        names = {each.step.stage for each in self.uncached[:started]}
        pairs = zip(self.kernel.program.stages, self.kernel.entries, strict=True)
        return [entry for stage, entry in pairs if stage.name in names]

    def cache_key(self, values: Sequence[Any]) -> tuple[object, ...] | None:
        """What the results of the cached stages follow from, if there are any."""
        serials = tuple([values[position].serial for position in self._constants])
        return (serials, self._facts, self.program) if serials else None


def exactly(numbers: Sequence[Any], which: Sequence[int]) -> tuple[Any, ...]:
    """Some of the numbers, in a form that tells -0.0 from 0.0 and in which NaN equals itself."""
    return tuple([number if type(number) is int else repr(number) for number in map(numbers.__getitem__, which)])


class Plan:
    """Making one checks the arguments and builds the kernel, and writes nothing."""

    def __init__(self, context: Context, kernel: Kernel, values: Sequence[Any], work_group: WorkGroup = None) -> None:
        self.context, self.kernel, self._work_group = context, kernel, work_group
        self.call = call = Call(context, kernel, values)
        target = kernel.target
        self.path = "nvidia" if target.nvidia else "subgroups" if target.subgroups else target.path
        self.advisories = tuple(advisories.about_arguments(context, call.bindings))
        self.prepared = Prepared(call, call.numbers(values), work_group)
        self._wide: Plan | None = None  # For arrays that are not aligned, which a signature does not show.

    def where_they_lie(self, values: Sequence[Any]) -> Plan:
        """This plan, or one that does not count on these arrays being aligned."""
        if all(each.repacked or overlap.is_aligned(self.context, values[each.position]) for each in self.call.aligned):
            return self
        self._wide = self._wide or Plan(self.context, self.kernel.wide, values, self._work_group)
        return self._wide

    def run(self, values: Sequence[Any]) -> None:
        """`values` must have the signature of those that the plan was made for."""
        context, bindings = self.context, self.call.bindings
        if (plan := self.where_they_lie(values)) is not self:
            return plan.run(values)
        placed, foreign = list(values), []
        for binding in bindings:
            value = values[binding.position]
            if type(value) is Constant:
                placed[binding.position] = value.on(context)
            elif not binding.on_host:
                # An offset is not part of a signature, so one that the kernel cannot take is noticed call by call.
                if value.offset and not binding.argument.info.dynamic_offset and not binding.repacked:
                    return Plan(context, self.kernel, values, self._work_group).run(values)
                if value.queue is not context.queue:
                    foreign.append(admit(context, binding.name, value))
        numbers, prepared = self.call.numbers(values), self.prepared
        if exactly(numbers, self.call.steering) != prepared.steered_by:
            prepared = self.prepared = Prepared(self.call, numbers, self._work_group)
        snapshots, same = overlap.separate(context, bindings, placed, self.kernel.program.in_place)
        staging = Staging(context, functools.partial(copy_on_device, context))
        try:
            for binding in bindings:
                if (position := binding.position) not in same:
                    placed[position] = staging.stage(binding, placed[position], position in snapshots)
            for position, output in same.items():
                placed[position] = placed[output]
            if snapshots:  # A copy starts at its lowest element.
                moved = [placed[at] if at in snapshots else value for at, value in enumerate(values)]
                numbers = self.call.numbers(moved)
                if exactly(numbers, self.call.steering) != prepared.steered_by:
                    prepared = Prepared(self.call, numbers, self._work_group)
            notes = self._enqueue(prepared, values, [placed[binding.position] for binding in bindings], numbers)
        except BaseException as error:
            staging.wait()
            if isinstance(error, LaunchRefusedError):
                error.may_repeat = can_run_twice(prepared.entries_before(error.started), bool(snapshots or same))
            raise
        staging.finish()
        if foreign:
            context.hold(foreign)
        copied = [advisories.about_overlap(each.name) for each in bindings if each.position in snapshots]
        context.advisories, context.last_path = (*self.advisories, *copied, *notes), self.path
        return None

    def _enqueue(self, prepared: Prepared, values: Sequence[Any], arrays: list[Any], numbers: list[Any]) -> list[str]:
        """Returns its advisories."""
        context, recipe = self.context, prepared.recipe
        kept = constant_cache.get(key) if (key := prepared.cache_key(values)) else None
        scratch = list(kept or ())
        scratch += map(context.pool.allocate, recipe.scratch_bytes[len(scratch) :])
        slots = [*(array.base_data for array in arrays), *numbers, *prepared.fixed, *scratch]
        waits = [event for array in arrays for event in array.events]
        event = enqueue(context, prepared.commands if kept is None else prepared.uncached, slots, waits)
        if prepared.helpers and event is not None:
            ahead.help_with(context, recipe, prepared.commands, slots, prepared.helpers, event)
            prepared.helpers = 0
        size = sum(recipe.scratch_bytes[: recipe.kept])
        refused = key and kept is None and not constant_cache.put(key, scratch[: recipe.kept], size)
        if event is not None:
            for array in arrays:  # Inputs too: another queue must not overwrite one that is being read.
                array.events[:] = (event,)
        return [advisories.about_constants(size)] if refused else []


def admit(context: Context, name: str, array: Any) -> Any:
    """Takes an array that belongs to another queue."""
    if array.context != context.cl_context:
        raise ArgumentError(
            f"'{name}' belongs to another OpenCL context; make it with ckw.to_device, "
            "or call the kernel inside `with ckw.Context(queue=your_queue):`"
        )
    for event in array.events:  # A queue may wait only for events that have been flushed.
        if (queue := event.command_queue) is not None:
            queue.flush()
    return array


@functools.lru_cache(maxsize=64)
def _copy_kernel(dtype: Any, rank: int) -> Kernel:
    w = KernelWriter("copy")
    source, target = (
        w.tensor(name, TensorInfo(dtype, [f"axis{axis}" for axis in range(rank)], strided=True))
        for name in ("source", "target")
    )
    at = w.grid(*source.shape) if rank else ()
    target.store(source.load(at), at)
    return w.emit()


def _as_bytes(array: Any) -> Any:
    place = {"data": array.base_data, "offset": array.offset, "strides": (*array.strides, 1), "events": array.events}
    return driver.Array(array.queue or array.context, (*array.shape, array.dtype.itemsize), "uint8", **place)


def copy_on_device(context: Context, source: Any, target: Any) -> None:
    """Copies between device arrays of any strides, which pyopencl does not."""
    if source.dtype.names:
        source, target = map(_as_bytes, (source, target))
    try:
        Plan(context, _copy_kernel(source.dtype, len(source.shape)), (source, target)).run((source, target))
    except RefusalError as refusal:  # It is no fault of the kernel that the copy is for.
        raise refusal.final(*refusal.args) from None
