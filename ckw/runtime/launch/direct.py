"""The warm call: straight-line Python, generated for a plan whose arguments the device can use where they lie.

Interpreting a plan costs several times what the launch does. The generated function checks that a call is like the
plan's, and returns False with nothing done if it has any doubt, which leaves every hard case to `Plan.run`.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ckw.cl.alignment import BOUNDARY
from ckw.runtime.device import driver
from ckw.runtime.device.waiting import Waiter
from ckw.runtime.launch.recipe import launch_error
from ckw.runtime.values import foreign, overlap
from ckw.runtime.values.arguments import OFFSET_BITS
from ckw.runtime.values.constants import Constant, constant_cache
from ckw.runtime.values.staging import span_of

if TYPE_CHECKING:
    from ckw.runtime.launch.plan import Plan, Prepared

Direct = Callable[[Sequence[Any]], bool]


def never(values: Sequence[Any]) -> bool:
    return False


@functools.lru_cache(maxsize=256)
def _compile(text: str) -> Callable[..., Direct]:
    """Plans that differ only in shapes, sizes and kernels have one text."""
    namespace: dict[str, Any] = {}
    exec(compile(text, "<ckw call>", "exec"), namespace)
    return namespace["make"]  # type: ignore[no-any-return]


class _Writer:
    """Only integers and its own names go into the text. Every other value is passed by `name`."""

    def __init__(self, plan: Plan, prepared: Prepared) -> None:
        self.plan, self.prepared, self.context = plan, prepared, plan.context
        self.lines: list[str] = []
        self.values: list[Any] = []
        self._names: dict[int, str] = {}

    def name(self, value: Any) -> str:
        """Each name costs a little on every call, so those that are the same in every plan are shared."""
        shared = isinstance(value, type) or value is self.context.queue
        if not shared or id(value) not in self._names:
            self._names[id(value)] = f"c{len(self.values)}"
            self.values.append(value)
        return self._names[id(value)]

    def give_up(self, *conditions: str) -> None:
        self.lines.append(f"if {' or '.join(conditions)}: return False")

    def check_signature(self, values: Sequence[Any]) -> None:
        self.give_up(f"len(values) != {len(values)}")
        self.lines.append(f"[{', '.join(f'a{at}' for at in range(len(values)))}] = values")
        for at, value in enumerate(values):
            kind = type(value)
            fields = {
                np.ndarray: ("dtype", "shape", "strides"),
                driver.Array: ("dtype", "shape", "strides"),
                Constant: ("dtype", "shape"),
            }.get(kind, ())
            tests = [f"a{at}.{field} != {self.name(getattr(value, field))}" for field in fields]
            if fields:  # Equal dtypes are nearly always one object, and comparing them takes longer.
                tests[0] = f"(a{at}.dtype is not {self._names[id(value.dtype)]} and {tests[0]})"
            if kind is np.ndarray:
                tests.append(f"a{at}.flags.num != {self.name(value.flags.num)}")
            elif kind is driver.Array:
                tests.append(f"a{at}.queue is not {self.name(self.context.queue)}")
            elif kind is int:
                tests.append(f"a{at}.bit_length() != {self.name(value.bit_length())}")
            self.give_up(f"type(a{at}) is not {self.name(kind)}", *tests)

    def memory(self, values: Sequence[Any]) -> tuple[list[int], list[int]]:
        """Sets m0, m1 and so on, by position. Returns the positions of the host's and the device's arrays."""
        cl, on_host, on_device = driver.cl, [], []
        for binding in self.plan.call.bindings:
            at, value = binding.position, values[binding.position]
            if type(value) is Constant:
                self.lines.append(f"m{at} = a{at}.buffers.get({self.name(self.context.cl_context)})")
                self.give_up(f"m{at} is None")
            elif binding.on_host:
                on_host.append(at)
                flags = cl.mem_flags.USE_HOST_PTR | (
                    cl.mem_flags.READ_WRITE if binding.written else cl.mem_flags.READ_ONLY
                )
                span = f"a{at}" if value.flags.forc else f"{self.name(span_of)}(a{at}, {self.name(binding.view)})"
                make = f"{self.name(cl.Buffer)}({self.name(self.context.cl_context)}, {self.name(flags)}, 0, {span})"
                self.lines.append(f"m{at} = {make}")
            else:
                on_device.append(at)
                self.lines += [f"m{at} = a{at}.base_data", f"o{at} = a{at}.offset", f"e{at} = a{at}.events"]
                self._offset(at, value, binding.argument.info.dynamic_offset, binding in self.plan.call.aligned)
        return on_host, on_device

    def _offset(self, at: int, array: Any, dynamic: bool, aligned: bool) -> None:
        """Turns it from bytes to elements."""
        size, band = array.dtype.itemsize, array.offset >> OFFSET_BITS
        unlike = f"o{at} >> {OFFSET_BITS} != {band} or o{at} % {BOUNDARY if aligned else size}" if dynamic else "True"
        self.lines += [f"if {'True' if band else f'o{at}'}:", f"    if {unlike}: return False", f"    o{at} //= {size}"]

    def check_places(self, values: Sequence[Any], on_host: list[int], on_device: list[int]) -> None:
        bindings = {each.position: each for each in self.plan.call.bindings if each.position in (*on_host, *on_device)}
        aligned = [each.position for each in self.plan.call.aligned]
        for at in (at for at in on_host if at in aligned):
            self.give_up(f"a{at}.ctypes.data % {BOUNDARY}")
        for at in on_device if len(bindings) > 1 or aligned else ():
            pooled = f"type(m{at}) is {self.name(driver.cl.tools.PooledBuffer)}"
            self.lines.append(f"r{at} = m{at}.int_ptr if {pooled} else {self.name(overlap.root)}(m{at})[0]")
            self.give_up(f"not r{at}")  # It lies in the host's memory.
        for at, first in bindings.items():
            for other, second in bindings.items():
                if not first.written or first.on_host != second.on_host or (second.written and other >= at):
                    continue
                if first.on_host:
                    own = values[at].flags.owndata and values[other].flags.owndata
                    near = f"a{at} is a{other}" if own else f"{self.name(np.may_share_memory)}(a{at}, a{other})"
                else:
                    near = f"r{at} == r{other}"
                safe = (second.argument.buffer, first.argument.buffer) in self.plan.kernel.program.in_place
                self.give_up(f"a{at} is not a{other} and {near}" if safe and not second.written else near)

    def numbers(self, values: Sequence[Any]) -> list[str]:
        call, names = self.plan.call, []
        for at, node in enumerate(call.live):
            position = node.arg.argument
            if node.arg.kind == "offset":
                self.lines.append(f"n{at} = o{position}")
            elif type(values[position]) is float and node.type.kind == "f":
                self.lines.append(f"n{at} = a{position}")
            else:
                self.lines.append(f"n{at} = {self.name(call.reader(at))}(a{position})")
            names.append(f"n{at}")
        for at, steered in zip(call.steering, self.prepared.steered_by, strict=True):
            self.give_up(f"{self._exactly(at)} != {self.name(steered)}")
        return names

    def _exactly(self, at: int) -> str:
        return f"repr(n{at})" if self.plan.call.live[at].type.kind == "f" else f"n{at}"

    def scratch(self) -> list[str]:
        prepared, recipe = self.prepared, self.prepared.recipe
        kept = recipe.kept if prepared.cache_constants else 0
        if kept:
            serials = "".join(f"a{position}.serial, " for position in prepared.cache_constants)
            numbers = "".join(f"{self._exactly(at)}, " for at in prepared.cache_numbers)
            key = f"({serials}), ({numbers}), {self.name(prepared.cache_key)}"
            self.lines.append(f"kept = {self.name(constant_cache.get)}(({key}))")
            self.give_up("kept is None")
        for at, size in enumerate(recipe.scratch_bytes):
            made = f"kept[{at}]" if at < kept else f"{self.name(self.context.pool.allocate)}({self.name(size)})"
            self.lines.append(f"s{at} = {made}")
        return [f"s{at}" for at in range(len(recipe.scratch_bytes))]

    def launch(self, slots: list[str], on_host: list[int], on_device: list[int]) -> None:
        name, lines, commands = self.name, self.lines, self.prepared.uncached
        context, queue, lock = name(self.context), name(self.context.queue), name(self.context.launching)
        # The queue is in order, so naming its own latest event in a wait list only costs time.
        events = [f"e{at}" for at in on_device]
        settled = " and ".join(f"{each} == latest" for each in events) or "True"
        lines += [f"latest = {context}.latest", f"waits = None if {settled} else {' + '.join(events) or None}"]
        lines += [f"start = {name(time.perf_counter)}()"] if on_host else []
        lines += [f"{lock}.acquire()", "try:"]
        for at, command in enumerate(commands):
            kernel, sizes = command.function.kernel, f"{name(command.global_size)}, {name(command.local_size)}"
            lines.append(f"    {name(kernel.set_args)}({', '.join(slots[slot] for slot in command.step.slots)})")
            enqueue = name(driver.cl.enqueue_nd_range_kernel)
            lines.append(f"    event = {enqueue}({queue}, {name(kernel)}, {sizes}, None, {'None' if at else 'waits'})")
        lines += [f"    {context}.stats.launches += {len(commands)}"]
        lines += [f"except {name(driver.cl.Error)} as error:", f"    {queue}.finish()"]
        lines += [f"    raise {name(launch_error)}({context}, {name(self.plan.kernel.name)}, error) from None"]
        lines += ["finally:", f"    {lock}.release()"]
        if events:
            lines.append(f"{context}.latest = {''.join(f'{each}[:] = ' for each in events)}[event]")
        lines.append(f"{context}.advisories = {name(self.plan.advisories)}")
        lines.append(f"{context}.last_path = {name(self.plan.path)}")
        if on_host:
            lines.append(f"{name(Waiter().wait)}(event, start)")
        elif self.context.uses_host_memory:
            lines.append(f"{context}.waiter = {name(Waiter())}")


def generate(plan: Plan, prepared: Prepared, values: Sequence[Any]) -> Direct:
    """For calls like this one, which has just run."""
    context, bindings = plan.context, plan.call.bindings
    if not prepared.uncached or any(
        each.repacked or each.is_image or not each.view.size or (each.on_host and not context.uses_host_memory)
        for each in bindings
    ):
        return never
    writer = _Writer(plan, prepared)
    writer.check_signature(values)
    on_host, on_device = writer.memory(values)
    writer.check_places(values, on_host, on_device)
    slots = [f"m{binding.position}" for binding in bindings] + writer.numbers(values)
    slots += [*map(writer.name, prepared.recipe.fixed), *writer.scratch()]
    written = [each.position for each in bindings if each.written and each.on_host]
    writer.lines += [f"{writer.name(foreign.report_write)}(a{at})" for at in written if not values[at].flags.owndata]
    start = len(writer.lines)
    writer.launch(slots, on_host, on_device)
    if on_host:  # Even on an interrupt, the caller must not get its memory back while a kernel is using it.
        guarded = [f"    {line}" for line in writer.lines[start:]]
        finish = f"    {writer.name(context.queue.finish)}()"
        writer.lines[start:] = ["try:", *guarded, "except BaseException:", finish, "    raise"]
    parameters = ", ".join(f"c{at}" for at in range(len(writer.values)))
    body = "".join(f"        {line}\n" for line in [*writer.lines, "return True"])
    return _compile(f"def make({parameters}):\n    def call(values):\n{body}    return call\n")(*writer.values)
