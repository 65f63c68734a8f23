"""What follows from a kernel and one call's arguments without building anything: checks, layouts and a recipe."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ckw.cl.alignment import BOUNDARY
from ckw.cl.kernel import Handwritten, Kernel, compiler_options, local_sizes, merged, supplied
from ckw.cl.narrow import WIDE_LIMIT, fits
from ckw.errors import ArgumentError, LimitError, RequirementError
from ckw.ir.arguments import ScalarArgument
from ckw.ir.evaluate import evaluate
from ckw.ir.node import Node, const, postorder
from ckw.ir.ops import Op
from ckw.ir.statements import Buffer
from ckw.ir.types import F32, F64, INDEX
from ckw.runtime.device.devices import is_pocl_on_cpu
from ckw.runtime.launch import geometry, prototype
from ckw.runtime.launch.geometry import Step
from ckw.runtime.launch.recipe import LocalBytes, Recipe, WorkGroup
from ckw.runtime.values.arguments import OFFSET_BITS, as_passed, check_count, check_tensor, scalar_converter
from ckw.runtime.values.constants import Constant, cached_stages
from ckw.runtime.values.staging import Binding, bind

if TYPE_CHECKING:
    from ckw.runtime.device.context import Context

_FEATURES = {
    "int64_atomics": "64-bit atomics",
    "subgroups": "the subgroups path",
    "subgroup_shuffle": "sub-group shuffles",
    "wgmma": "wgmma on the nvidia path",
}


class Call:
    """Dimensions and strides are fixed. Scalars and offsets, the `numbers`, are read on each call, and a few steer."""

    def __init__(self, context: Context, kernel: Kernel, values: Sequence[Any]) -> None:
        self.context, self.kernel = context, kernel
        declared = kernel.program.arguments
        check_count(kernel.name, declared, values)
        written = {buffer for entry in kernel.entries for buffer in entry.writes}
        axes: dict[str, tuple[str, int]] = {}
        tensors: dict[int, Binding] = {}
        converters = {}
        for position, (argument, value) in enumerate(zip(declared, values, strict=True)):
            if isinstance(argument, ScalarArgument):
                converters[position] = scalar_converter(argument)
                converters[position](value)
            else:
                check_tensor(argument, value, axes)
                tensors[position] = bind(context, position, argument, value, argument.buffer in written)
        used = {each.source for each in kernel.parameters}
        self.bindings = [binding for binding in tensors.values() if binding.argument.buffer in used]
        self.aligned = [binding for binding in self.bindings if binding.argument.buffer in kernel.aligned]
        constants = [each.argument.buffer for each in self.bindings if type(values[each.position]) is Constant]
        self._cached = cached_stages(kernel.entries, constants) if constants else set()

        passed = [each.source for each in kernel.parameters if isinstance(each.source, Node)]
        steering = [
            *_steering(kernel),
            *(node for node in passed if _direct(node) is None),
            *self.cached_from(kernel)[1],
        ]
        self._known: dict[Node, Any] = {}
        self._largest: dict[Node, int] = {}  # Bounds on the numbers that may change without another look.
        self.live: list[Node] = []
        self._readers: list[tuple[Callable[[Any], Any], int]] = []
        for node in postorder([*steering, *passed]):
            if node.op is not Op.PARAM:
                continue
            position, value = node.arg.argument, values[node.arg.argument]
            if node.arg.kind in ("dim", "stride"):
                view = tensors[position].view
                self._known[node] = (view.shape if node.arg.kind == "dim" else view.strides)[node.arg.axis]
            elif node.arg.kind == "value":
                self.live.append(node)
                self._readers.append((converters[position], position))
                if type(value) is int:
                    self._largest[node] = 2 ** value.bit_length() - 1
                elif node.type is INDEX:  # The signature does not bound it, so each new value gets another look.
                    steering.append(node)
            elif tensors[position].on_host or tensors[position].repacked or type(value) is Constant:
                self._known[node] = tensors[position].view.lead
            else:
                size = value.dtype.itemsize
                self.live.append(node)
                self._readers.append((functools.partial(_offset, size), position))
                self._largest[node] = ((value.offset >> OFFSET_BITS) + 1 << OFFSET_BITS) // size
        steers = set(postorder(steering))
        self.steering = [at for at, node in enumerate(self.live) if node in steers]

    def numbers(self, values: Sequence[Any]) -> list[Any]:
        return [read(values[position]) for read, position in self._readers]

    def scratch(self, kernel: Kernel) -> list[Buffer]:
        """Those that hold the results of cached stages come first."""
        return sorted(_scratch(kernel), key=self._kept(kernel).__contains__, reverse=True)

    def _kept(self, kernel: Kernel) -> set[Buffer]:
        return {buffer for at in self._cached for buffer in kernel.entries[at].writes}

    def cached_from(self, kernel: Kernel) -> tuple[list[int], list[Node]]:
        """The positions of the constants, and the numbers, that the results of the cached stages follow from."""
        entries = [kernel.entries[at] for at in sorted(self._cached)]
        sources = [each.source for entry in entries for each in entry.parameters]
        buffers = [each for each in sources if isinstance(each, Buffer)]
        nodes = [*(each for each in sources if isinstance(each, Node)), *(x for entry in entries for x in entry.counts)]
        nodes += [each.size for each in buffers if each.argument is None and each.size is not None]
        positions = sorted({each.argument for each in buffers if each.argument is not None})
        return positions, [each for each in dict.fromkeys(nodes) if each.flags]

    def recipe(self, numbers: Sequence[Any], work_group: WorkGroup = None) -> Recipe:
        return self.recipe_for(*self.settle(numbers), work_group)

    def settle(self, numbers: Sequence[Any]) -> tuple[Kernel, dict[Node, Any]]:
        """Checks the numbers. Returns the kernel or its wide twin, and the values of the host's expressions."""
        values = self._known | {
            node: number if node.type.kind == "V" else const(node.type, number).arg
            for node, number in zip(self.live, numbers, strict=True)
        }
        _check(self.context, self.kernel, values)
        _compute([atom for term in self.kernel.size_check for atom in term], values)
        usual = fits(self.kernel.size_check, values | self._largest) and not any(
            each.view.lead * each.argument.info.dtype.itemsize % BOUNDARY for each in self.aligned
        )
        kernel = self.kernel if usual else self.kernel.wide
        _compute([atom for term in kernel.overflow_check for atom in term], values)
        if not fits(kernel.overflow_check, values | self._largest, WIDE_LIMIT):
            raise ArgumentError(
                f"with these sizes and scalars, an index of '{kernel.name}' may overflow 64 bits; "
                "for arithmetic that should wrap, convert it with .astype(np.int64) first"
            )
        _compute(self.cached_from(kernel)[1], values)
        return kernel, values

    def recipe_for(self, kernel: Kernel, values: dict[Node, Any], work_group: WorkGroup) -> Recipe:
        """Stages with nothing to do are left out."""
        slots: dict[object, int] = {binding.argument.buffer: at for at, binding in enumerate(self.bindings)}
        slots |= {node: at for at, node in enumerate(self.live, len(slots))}
        first_fixed = len(slots)
        fixed: list[Any] = []
        for node in (each.source for each in kernel.parameters if isinstance(each.source, Node)):
            if (direct := _direct(node)) is not None and direct not in self._known:
                slots[node] = slots[direct]
            else:
                _compute([node], values)
                slots[node] = first_fixed + len(fixed)
                fixed.append(as_passed(node.type, values[node]))
        others = {}
        for position, each in supplied(kernel).items():
            others[position] = first_fixed + len(fixed)
            fixed.append(LocalBytes(values[each.value]) if isinstance(each.value, Node) else each.value)
        kept, scratch = self._kept(kernel), self.scratch(kernel)
        slots |= {buffer: at for at, buffer in enumerate(scratch, first_fixed + len(fixed))}
        wishes = pinned_groups(kernel, work_group)
        steps = [
            Step(
                stage.name,
                entry.name,
                merged(
                    (None if isinstance(x.source, Buffer) else x.dtype for x in entry.parameters), dict.fromkeys(others)
                ),
                merged((slots[each.source] for each in entry.parameters), others),
                tuple(values[count] for count in entry.counts),
                entry.items,
                wishes.get(stage.name),
                entry.work,
                entry.private_bytes,
                entry.local_bytes + sum(values[size] for size in local_sizes(kernel)),
                dynamic=tuple(bool(count.flags) for count in entry.counts),
                cached=at in self._cached,
                padded=not isinstance(kernel, Handwritten) or kernel.padded,
                offsets=entry.offsets,
                max_items=kernel.target.max_items,
            )
            for at, (stage, entry) in enumerate(zip(kernel.program.stages, kernel.entries, strict=True))
        ]
        for step in steps:
            _check_step(self.context, step)
        return Recipe(
            kernel.name,
            kernel.source,
            compiler_options(kernel),
            tuple(step for step in steps if min(step.counts, default=1) > 0),
            tuple(fixed),
            tuple(max(1, _bytes(buffer, values)) for buffer in scratch),
            sum(buffer in kept for buffer in scratch),
            prototype.declared(kernel),
        )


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
    return node if node.op is Op.PARAM and not node.type.is_narrow else None


def _scratch(kernel: Kernel) -> list[Buffer]:
    sources = (each.source for each in kernel.parameters)
    return [source for source in sources if isinstance(source, Buffer) and source.argument is None]


def _bytes(scratch: Buffer, values: Mapping[Node, Any]) -> int:
    return 0 if scratch.size is None else int(values[scratch.size] * scratch.type.size)


def _steering(kernel: Kernel) -> list[Node]:
    """The host's expressions that decide whether and how the kernel is launched."""
    sizes = [buffer.size for buffer in _scratch(kernel) if buffer.size is not None]
    counts = [count for entry in kernel.entries for count in entry.counts]
    return [*(each.condition for each in kernel.program.requirements), *counts, *sizes, *local_sizes(kernel)]


def _spell(root: Node, values: Mapping[Node, Any]) -> str:
    return ", ".join(f"{node.arg} = {values[node]}" for node in postorder([root]) if node.op is Op.PARAM)


def _compute(nodes: Sequence[Node], values: dict[Node, Any]) -> None:
    for node in nodes:
        try:
            evaluate([node], values)
        except ArithmeticError as error:
            raise ArgumentError(f"with {_spell(node, values)}, {error}") from None


def _check(context: Context, kernel: Kernel, values: dict[Node, Any]) -> None:
    missing = [_FEATURES.get(name, name) for name in sorted(kernel.features) if not getattr(context.target, name)]
    if kernel.target.nvidia > context.target.nvidia:
        missing.append(f"the nvidia path for sm_{kernel.target.nvidia}")
    if missing:
        raise LimitError(
            f"'{kernel.name}' uses {missing[0]}, which this context on {context.device.name} does not have"
        )
    for requirement in kernel.program.requirements:
        _compute([requirement.condition], values)
        if not values[requirement.condition]:
            raise RequirementError(
                f"{requirement.message} (got {_spell(requirement.condition, values)})", requirement.location
            )
    _compute(_steering(kernel), values)
    for buffer in _scratch(kernel):
        context.pool.check(_bytes(buffer, values), f"scratch tensor '{buffer.name}'")


def _check_step(context: Context, step: Step) -> None:
    allowed = geometry.limits(context, step, context.target.max_items)
    if step.group is not None:
        geometry.check_group(step, step.group, allowed)
    if math.prod(max(count, 0) for count in step.counts) > geometry.MAX_ITEMS:
        raise LimitError(f"'{step.name}' would have a grid of {step.counts}, more than {geometry.MAX_ITEMS} work-items")
    size = sum(8 if dtype is None else dtype.itemsize for dtype in step.types)
    if size > context.device.max_parameter_size and not is_pocl_on_cpu(context.device):  # It has no real limit.
        raise LimitError(
            f"'{step.name}' has {size} bytes of parameters; the device allows {context.device.max_parameter_size}"
        )


def gridded_stages(kernel: Kernel) -> list[str]:
    """Those whose work-group size is free."""
    pairs = zip(kernel.program.stages, kernel.entries, strict=True)
    return [stage.name for stage, entry in pairs if entry.items is None and entry.counts]


def pinned_groups(kernel: Kernel, work_group: WorkGroup) -> dict[str, tuple[int, ...]]:
    """The sizes asked for, by stage name. A lone int is the size along the last axis.

    A stage with no size of its own takes that of the first stage with the same function.
    """
    free = gridded_stages(kernel)
    wishes = work_group if isinstance(work_group, Mapping) else dict.fromkeys(free, work_group)
    if not set(wishes) <= set(free) or (not free and not isinstance(work_group, Mapping | None)):
        raise ArgumentError(f"work_group applies to stages with a w.grid, and those of '{kernel.name}' are {free}")
    found, first = {}, dict[str, str]()
    for stage, entry in zip(kernel.program.stages, kernel.entries, strict=True):
        shared = wishes.get(first.setdefault(entry.name, stage.name))
        if (wish := wishes.get(stage.name, shared)) is not None:
            sizes: tuple[Any, ...] = (
                tuple(wish) if isinstance(wish, tuple | list) else (*[1] * (len(entry.counts) - 1), wish)
            )
            if len(sizes) != len(entry.counts) or not all(
                isinstance(size, int | np.integer) and size > 0 for size in sizes
            ):
                raise ArgumentError(
                    f"work_group={wish!r} does not fit '{entry.name}'; "
                    f"give {len(entry.counts)} positive ints, one for each axis of its grid"
                )
            found[stage.name] = tuple(map(int, sizes))
    return found
