"""A plan is everything about a launch that does not change between calls with the same dtypes, shapes and strides."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckw.cl.kernel import Kernel
from ckw.errors import ArgumentError, DeviceError
from ckw.ir.arguments import ScalarArgument, TensorInfo
from ckw.ir.node import Node, const, postorder
from ckw.ir.ops import Op
from ckw.ir.types import F16, F32, F64, INDEX
from ckw.runtime import advisories, commands, driver, overlap
from ckw.runtime.arguments import OFFSET_BITS, as_passed, check_count, check_tensor, scalar_converter
from ckw.runtime.commands import Command, WorkGroup
from ckw.runtime.staging import Binding, Staging, bind
from ckw.writer.writer import KernelWriter

if TYPE_CHECKING:
    from ckw.runtime.context import Context

_OWN_EVENTS = 64


@dataclass(frozen=True)
class _Prepared:
    """Each command picks its parameters from one list: the tensors' memory, the numbers, `fixed`, then the scratch."""

    steered_by: object
    kernel: Kernel
    commands: list[tuple[Command, Callable[[list[Any]], Sequence[Any]]]]
    fixed: list[Any]
    scratch_bytes: list[int]


class Plan:
    """Making one checks the arguments and builds the kernel, and writes nothing."""

    def __init__(self, context: Context, kernel: Kernel, values: Sequence[Any], work_group: WorkGroup = None) -> None:
        self.context, self.kernel, self._work_group = context, kernel, work_group
        declared = kernel.program.arguments
        check_count(kernel.name, declared, values)
        used = {each.source for each in kernel.parameters}
        written = {buffer for entry in kernel.entries for buffer in entry.writes}
        axes: dict[str, tuple[str, int]] = {}
        tensors: dict[int, Binding] = {}
        self._converters = {}
        for position, (argument, value) in enumerate(zip(declared, values, strict=True)):
            if isinstance(argument, ScalarArgument):
                self._converters[position] = scalar_converter(argument)
                self._converters[position](value)
            else:
                check_tensor(argument, value, axes)
                tensors[position] = bind(context, position, argument, value, argument.buffer in written)
        self.bindings = [binding for binding in tensors.values() if binding.argument.buffer in used]
        self._positions = [binding.position for binding in self.bindings]
        on_device = [binding for binding in self.bindings if not binding.on_host]
        self._on_device = [binding.position for binding in on_device]
        outputs = [at for at, binding in enumerate(on_device) if binding.written]
        self._pairs = [(output, other) for output in outputs for other in range(len(on_device)) if other != output]
        self._resident = not any(each.on_host or each.repacked or each.is_image for each in self.bindings)
        # An offset is not part of a call's signature, so one that the kernel cannot take is noticed call by call.
        self._unshifted = [
            each.position for each in on_device if not each.argument.info.dynamic_offset and not each.repacked
        ]
        self._advisories = tuple(advisories.about_arguments(context, self.bindings))
        self._path = kernel.target.path
        self._sort_numbers(tensors, values)
        self._prepared = self._prepare([read(values[position]) for read, position in self._readers])

    @property
    def commands(self) -> list[Command]:
        return [command for command, _ in self._prepared.commands]

    def _sort_numbers(self, tensors: dict[int, Binding], values: Sequence[Any]) -> None:
        """Dimensions and strides are fixed. Scalars and offsets are read on each call, and a few of those steer."""
        passed = [each.source for each in self.kernel.parameters if isinstance(each.source, Node)]
        steering = [*commands.steering(self.kernel), *(node for node in passed if _direct(node) is None)]
        self._known: dict[Node, Any] = {}
        self._largest: dict[Node, int] = {}
        self._live: list[Node] = []
        self._readers: list[tuple[Callable[[Any], Any], int]] = []
        for node in postorder([*steering, *passed]):
            if node.op is not Op.PARAM:
                continue
            position, value = node.arg.argument, values[node.arg.argument]
            if node.arg.kind in ("dim", "stride"):
                view = tensors[position].view
                self._known[node] = (view.shape if node.arg.kind == "dim" else view.strides)[node.arg.axis]
            elif node.arg.kind == "value":
                self._live.append(node)
                self._readers.append((self._converters[position], position))
                self._largest[node] = 2 ** value.bit_length() if type(value) is int else INDEX.hi
            elif tensors[position].on_host or tensors[position].repacked:
                self._known[node] = tensors[position].view.lead
            else:
                size = value.dtype.itemsize
                self._live.append(node)
                self._readers.append((functools.partial(_offset, size), position))
                self._largest[node] = ((value.offset >> OFFSET_BITS) + 1 << OFFSET_BITS) // size
        steers = set(postorder(steering))
        self._steering = [at for at, node in enumerate(self._live) if node in steers]

    def _steered_by(self, numbers: list[Any]) -> object:
        return [
            number if number else repr(number) for number in map(numbers.__getitem__, self._steering)
        ]  # -0.0 is not 0.0

    def _prepare(self, numbers: list[Any]) -> _Prepared:
        values = self._known | {
            node: const(node.type, number).arg for node, number in zip(self._live, numbers, strict=True)
        }
        commands.check(self.context, self.kernel, values)
        kernel = commands.narrowest(self.kernel, values, self._largest)
        slots: dict[object, int] = {binding.argument.buffer: at for at, binding in enumerate(self.bindings)}
        slots |= {node: at for at, node in enumerate(self._live, len(slots))}
        first_fixed = len(slots)
        fixed: list[Any] = []
        for node in (each.source for each in kernel.parameters if isinstance(each.source, Node)):
            if _direct(node) in self._live:
                slots[node] = slots[_direct(node)]
            else:
                commands.compute([node], values)
                slots[node] = first_fixed + len(fixed)
                fixed.append(as_passed(node.type, values[node]))
        scratch = commands.scratch_buffers(kernel)
        slots |= {buffer: at for at, buffer in enumerate(scratch, first_fixed + len(fixed))}
        return _Prepared(
            self._steered_by(numbers),
            kernel,
            [
                (command, _picker([slots[each.source] for each in command.entry.parameters]))
                for command in commands.commands(self.context, kernel, values, self._work_group)
            ],
            fixed,
            [max(1, values[buffer.size] * buffer.type.size) for buffer in scratch if buffer.size],
        )

    def run(self, values: Sequence[Any]) -> None:
        """`values` must have the signature of those that the plan was made for. This is the hot path of every call."""
        context = self.context
        context.advisories, context.last_path = self._advisories, self._path
        for position in self._unshifted:
            if values[position].offset:
                return Plan(context, self.kernel, values, self._work_group).run(values)
        memory: list[Any] = []
        queue, apart, foreign = context.queue, self._resident, False
        for position in self._on_device:
            array = values[position]
            if array.queue is not queue:
                foreign = self._admit(position, array)
            memory.append(array.base_data)
        for output, other in self._pairs:
            if memory[output] is memory[other]:
                apart = False
        if apart:
            self._enqueue(values, memory)
        else:
            self._run_staged(values)
        if foreign:  # A queue may wait only for events that have been flushed.
            queue.flush()
        return None

    def _admit(self, position: int, array: Any) -> bool:
        """Takes an array that belongs to another queue."""
        if array.context != self.context.cl_context:
            raise ArgumentError(
                f"'{self.kernel.program.arguments[position].name}' belongs to another OpenCL context; make it with "
                "ckw.to_device, or call the kernel inside `with ckw.Context(queue=your_queue):`"
            )
        if array.events and array.queue is not None:
            array.queue.flush()
        return True

    def _run_staged(self, values: Sequence[Any]) -> None:
        context = self.context
        snapshots, same = overlap.separate(context, self.bindings, values, self.kernel.program.in_place)
        staging = Staging(context, functools.partial(copy_on_device, context))
        placed = list(values)
        try:
            for binding in self.bindings:
                if binding.position not in same:
                    placed[binding.position] = staging.stage(
                        binding, values[binding.position], binding.position in snapshots
                    )
            for position, output in same.items():
                placed[position] = placed[output]
            self._enqueue(placed, [placed[position].base_data for position in self._positions])
        except BaseException:
            staging.wait()
            raise
        staging.finish()
        copied = (
            [advisories.about_overlap(each.name) for each in self.bindings if each.position in snapshots]
            if snapshots
            else ()
        )
        context.advisories, context.last_path = (*self._advisories, *copied), self._path

    def _enqueue(self, arrays: Sequence[Any], slots: list[Any]) -> None:
        context, prepared = self.context, self._prepared
        for read, position in self._readers:
            slots.append(read(arrays[position]))
        if self._steering and self._steered_by(numbers := slots[len(self._positions) :]) != prepared.steered_by:
            prepared = self._prepared = self._prepare(numbers)
        slots += prepared.fixed
        for size in prepared.scratch_bytes:
            slots.append(context.pool.allocate(size))
        waits: list[Any] = []
        own, event = context.own_events, None
        for position in self._positions:
            for earlier in arrays[position].events:
                if id(earlier) not in own:
                    waits.append(earlier)
        try:
            for command, pick in prepared.commands:
                function = command.function
                with function.lock:
                    event = function.kernel(
                        context.queue, command.global_size, command.local_size, *pick(slots), wait_for=waits or None
                    )
                context.stats.launches += 1
        except driver.cl.Error as error:
            raise DeviceError(f"{context.device.name} could not launch '{self.kernel.name}': {error}") from None
        if event is not None:
            if len(own) > _OWN_EVENTS:
                own.clear()
            own[id(event)] = event
            for position in self._positions:  # Inputs too: another queue must not overwrite one that is being read.
                arrays[position].events[:] = (event,)

    @functools.cached_property
    def estimated_seconds(self) -> float:
        """A rough guess at the device's time, at a statement for each core every nanosecond."""
        work = sum(math.prod(each.global_size) * each.entry.work for each in self.commands)
        return work * 1e-9 / self.context.target.compute_units / (1 if self.context.is_cpu else 32)


def _offset(itemsize: int, array: Any) -> int:
    offset: int = array.offset
    if offset % itemsize:
        raise ArgumentError(
            f"a device array starts {offset} bytes into its buffer, which is not a whole number of elements"
        )
    return offset // itemsize


def _direct(node: Node) -> Node | None:
    """The argument whose Python value can be passed for this parameter as it is, if there is one."""
    if node.op is Op.CAST and node.type is F32 and node.args[0].type is F64:
        node = node.args[0]
    return node if node.op is Op.PARAM and node.type is not F16 else None


def _picker(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return operator.itemgetter(*slots) if len(slots) > 1 else lambda values: [values[slot] for slot in slots]


@functools.lru_cache(maxsize=64)
def _copy_kernel(dtype: Any, rank: int) -> Kernel:
    w = KernelWriter("copy")
    source, target = (
        w.tensor(name, TensorInfo(dtype, [f"axis{axis}" for axis in range(rank)], strided=True))
        for name in ("source", "target")
    )
    at = w.grid(*source.shape)
    target.store(source.load(at), at)
    return w.emit()


def copy_on_device(context: Context, source: Any, target: Any) -> None:
    """Copies between device arrays of any strides, which pyopencl does not."""
    Plan(context, _copy_kernel(source.dtype, len(source.shape)), (source, target)).run((source, target))
