"""The warm call of a kernel: straight-line Python that works out a launch's numbers and enqueues its stages.

It serves arrays of any sizes that are in the layouts that the kernel declares, which its caller has checked, and that
the device can use where they lie. With any doubt it returns None, having done nothing, and leaves the call to a `Plan`.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ckw.cl.alignment import BOUNDARY
from ckw.cl.kernel import Entry, local_sizes, merged, supplied
from ckw.cl.narrow import NARROW_LIMIT, WIDE_LIMIT, Magnitude
from ckw.ir.node import Node
from ckw.ir.statements import Buffer
from ckw.runtime.device import driver
from ckw.runtime.device.waiting import Waiter
from ckw.runtime.launch import geometry
from ckw.runtime.launch.numbers import Numbers
from ckw.runtime.launch.plan import Plan
from ckw.runtime.launch.recipe import Command, handle
from ckw.runtime.launch.refusals import can_run_twice, launch_error
from ckw.runtime.script import Script, listed
from ckw.runtime.values import foreign, overlap
from ckw.runtime.values.constants import Constant, constant_cache
from ckw.runtime.values.staging import Binding, address_of, span_of

Warm = Callable[[Sequence[Any]], bool | None]


def never(values: Sequence[Any]) -> None:
    return None


def generate(plan: Plan, values: Sequence[Any], new: Collection[int] = (), notes: Sequence[str] = ()) -> Warm | None:
    """For calls like one that the plan has just run. The arrays at the `new` positions overlap nothing.

    `notes` are advisories besides the plan's own.
    """
    context, bindings, prepared = plan.context, plan.call.bindings, plan.prepared
    if not prepared.uncached or len(prepared.commands) < len(plan.kernel.entries):
        return None
    if any(
        x.repacked or x.is_image or not x.view.size or (x.on_host and not context.uses_host_memory) for x in bindings
    ):
        return None
    return CallWriter(plan, values, new).function((*plan.advisories, *notes))


class CallWriter:
    def __init__(self, plan: Plan, values: Sequence[Any], new: Collection[int]) -> None:
        self.plan, self.context, self.kernel, self.values, self.new = (
            plan,
            plan.context,
            plan.prepared.kernel,
            values,
            new,
        )
        self.script = Script()
        self.bindings = {
            each.position: each for each in plan.call.bindings if type(values[each.position]) is not Constant
        }
        self.on_host = [at for at, each in self.bindings.items() if each.on_host]
        self.on_device = [at for at, each in self.bindings.items() if not each.on_host]
        self.numbers = Numbers(self.script, self.kernel.program.arguments, values)
        self.memory: dict[Buffer, str] = {}

    def function(self, advisories: Sequence[str]) -> Warm:
        script, kernel = self.script, self.kernel
        self.check_numbers()
        for binding in self.plan.call.bindings:
            self.memory[binding.argument.buffer] = self._memory(binding)
        self._check_places()
        stages = list(zip(kernel.entries, self.plan.prepared.commands, strict=True))
        self.scratch([entry for entry, command in stages if command.step.cached])
        launches = [self._launch(*each) for each in stages if not each[1].step.cached]
        script.attempt()
        self._enqueue(launches, advisories)
        script.lines.append("return True")
        return script.function("values")

    def check_numbers(self) -> None:
        """The function's first lines."""
        script, kernel = self.script, self.kernel
        script.lines.append(f"[{', '.join(f'a{at}' for at in range(len(self.values)))}] = values")
        script.give_up(*(f"not {self.numbers.value(each.condition)}" for each in kernel.program.requirements))
        self._check_magnitude(kernel.size_check, NARROW_LIMIT)
        self._check_magnitude(kernel.overflow_check, WIDE_LIMIT)

    def _check_magnitude(self, bound: Magnitude, limit: int) -> None:
        terms = [
            [str(factor), *(f"abs({self.numbers.value(atom)})" for atom in term)] for term, factor in bound.items()
        ]
        if any(bound):
            self.script.give_up(f"{' + '.join(map(' * '.join, terms))} >= {limit}")

    def _memory(self, binding: Binding) -> str:
        script, cl, at, info = self.script, driver.cl, binding.position, binding.argument.info
        if at not in self.bindings:
            memory = script.let(f"a{at}.buffers.get({script.name(self.context.cl_context)})")
            script.give_up(f"{memory} is None")
            return memory
        fixed = info.strides is None or (not info.has_dynamic_axes and None not in info.strides)
        if binding.written and not fixed:
            script.give_up(f"{self.numbers.view(at)}.overlaps_itself")
        if not binding.on_host:
            unit = BOUNDARY if binding.argument.buffer in self.kernel.aligned else info.dtype.itemsize
            script.give_up(
                f"a{at}.queue is not {script.name(self.context.queue)}",
                f"a{at}.offset{f' % {unit}' * info.dynamic_offset}",
            )
            return script.let(f"a{at}.base_data")
        if binding.argument.alignment > info.dtype.alignment:
            script.give_up(f"a{at}.ctypes.data % {binding.argument.alignment}")
        if info.strides is None or (fixed and self.values[at].flags.forc):
            span = f"a{at}"
        else:
            span = script.call(span_of, f"a{at}", script.name(binding.view) if fixed else self.numbers.view(at))
        if self.context.takes_addresses:
            return script.let(script.call(cl.SVM if self.values[at].flags.writeable else address_of, span))
        flags = cl.mem_flags.USE_HOST_PTR | (cl.mem_flags.READ_WRITE if binding.written else cl.mem_flags.READ_ONLY)
        return script.let(
            script.call(cl.Buffer, script.name(self.context.cl_context), script.name(int(flags)), "0", span)
        )

    def _check_places(self) -> None:
        script, aligned = (
            self.script,
            [at for at, x in self.bindings.items() if x.argument.buffer in self.kernel.aligned],
        )
        script.give_up(*(f"a{at}.ctypes.data % {BOUNDARY}" for at in self.on_host if at in aligned))
        script.give_up(
            *(
                f"{self.numbers.offset(at)} * a{at}.itemsize % {BOUNDARY}"
                for at in self.on_host
                if at in aligned and self.bindings[at].argument.info.dynamic_offset
            )
        )
        old = {at: each for at, each in self.bindings.items() if at not in self.new}
        overlaps = len(old) > 1 and any(each.written for each in old.values())
        roots = {}
        for at in (at for at in self.on_device if at in old and (overlaps or at in aligned)):
            memory, pooled = self.memory[old[at].argument.buffer], script.name(driver.cl.tools.PooledBuffer)
            roots[at] = script.let(
                f"{memory}.int_ptr if type({memory}) is {pooled} else {script.call(overlap.root, memory)}[0]"
            )
            script.give_up(f"not {roots[at]}")  # It lies in the host's memory.
        start = len(script.lines)
        for at, first in old.items():
            for other, second in old.items():
                if not first.written or first.on_host != second.on_host or (second.written and other >= at):
                    continue
                if first.on_host:
                    shares = script.call(np.may_share_memory, f"a{at}", f"a{other}")
                    near = f"(a{at} is a{other} if a{at}.base is None is a{other}.base else {shares})"
                else:
                    near = f"{roots[at]} == {roots[other]}"
                safe = (second.argument.buffer, first.argument.buffer) in self.kernel.program.in_place
                script.give_up(f"a{at} is not a{other} and {near}" if safe and not second.written else near)
        if len(script.lines) - start > 2 * len(old):  # Far more pairs than arrays.
            written, others = (listed(f"a{at}" for at in old if old[at].written == each) for each in (True, False))
            script.indent(start)
            script.lines.insert(start, f"if not {script.call(overlap.surely_alone, written, others)}:")

    def scratch(self, cached: Sequence[Entry]) -> None:
        script, call, kept = self.script, self.plan.call, 0
        buffers = call.scratch(self.kernel)
        if cached:
            positions, nodes = call.cached_from(self.kernel)
            facts = (f"repr({self.numbers.value(x)})" if x.type.is_inexact else self.numbers.value(x) for x in nodes)
            key = listed(f"a{at}.serial" for at in positions), listed(facts), script.name(self.plan.prepared.program)
            found, kept = script.let(script.call(constant_cache.get, listed(key))), self.plan.prepared.recipe.kept
            script.give_up(f"{found} is None")
            self.memory |= {buffer: f"{found}[{at}]" for at, buffer in enumerate(buffers[:kept])}
        for buffer in buffers[kept:]:
            size = f"{self.numbers.value(buffer.size) if buffer.size else 0} * {buffer.type.size} or 1"
            self.memory[buffer] = script.let(script.call(self.context.pool.allocate, size))

    def _launch(self, entry: Entry, command: Command) -> tuple[Any, str, Sequence[str]]:
        """The driver's kernel, its arguments, and the parts of its `NDRange`."""
        self.script.give_up(*(f"{self.numbers.value(each)} <= 0" for each in entry.counts if each.flags))
        return command.function.kernel, self.arguments(entry), self.nd_range(entry, command)

    def arguments(self, entry: Entry) -> str:
        sources = [each.source for each in entry.parameters]
        arguments = [self.numbers.passed(each) if isinstance(each, Node) else self.memory[each] for each in sources]
        return ", ".join(merged(arguments, self._supplied()))

    def nd_range(self, entry: Entry, command: Command) -> list[str]:
        script = self.script
        if not any(command.step.dynamic):
            return [*map(script.name, command.nd_range)]
        sizes = geometry.for_any_counts(self.context, command.step, command.limits)
        found = script.let(script.call(sizes, *map(self.numbers.value, entry.counts)))
        return [f"{found}[{at}]" for at in range(len(command.nd_range))]

    def _supplied(self) -> dict[int, str]:
        script, cl, sizes = self.script, driver.cl, [self.numbers.value(each) for each in local_sizes(self.kernel)]
        if any(each.flags for each in local_sizes(self.kernel)):
            script.give_up(f"{' + '.join(sizes)} > {self.context.target.local_bytes}")
        return {
            position: script.let(script.call(cl.LocalMemory, f"{self.numbers.value(each.value)} or 1"))
            if isinstance(each.value, Node)
            else script.name(handle(self.context, each.value))
            for position, each in supplied(self.kernel).items()
        }

    def _enqueue(self, launches: Sequence[tuple[Any, str, Sequence[str]]], advisories: Sequence[str]) -> None:
        script, lines, name = self.script, self.script.lines, self.script.name
        context, queue, lock = name(self.context), name(self.context.queue), name(self.context.launching)
        for at in (at for at in self.on_host if self.bindings[at].written and at not in self.new):
            lines.append(f"if a{at}.base is not None: {script.call(foreign.report_write, f'a{at}')}")
        start = len(lines)
        # The queue is in order, so naming its own latest event in a wait list only costs time.
        events = [script.let(f"a{at}.events") for at in self.on_device]
        waited = [each for each, at in zip(events, self.on_device, strict=True) if at not in self.new]
        settled = " and ".join(f"{each} == latest" for each in waited) or "True"
        lines += [f"latest = {context}.latest", f"waits = None if {settled} else {' + '.join(waited) or None}"]
        lines += [f"start = {script.call(time.perf_counter)}"] if self.on_host and self.context.waits_idle else []
        lines += [f"{lock}.acquire()", "try:"]
        for at, (kernel, arguments, (whole, group, function)) in enumerate(launches):
            enqueue = f"{function}({queue}, {name(kernel)}, {whole}, {group}, None, {'None' if at else 'waits'})"
            lines += [f"    {script.call(kernel.set_args, arguments)}", f"    event = {enqueue}"]
        lines += [f"    {context}.stats.launches += {len(launches)}"]
        lines += [f"except {name(driver.cl.Error)} as error:", f"    {queue}.finish()"]
        repeats = can_run_twice(self.kernel.entries, bool(self.kernel.program.in_place))
        progress = listed(sizes[1] for _, _, sizes in launches), name(len(launches)), name(repeats)
        lines += [
            f"    raise {script.call(launch_error, context, name(self.kernel.name), 'error', *progress)} from None"
        ]
        lines += ["finally:", f"    {lock}.release()"]
        if events:
            lines.append(f"{context}.latest = {''.join(f'{each}[:] = ' for each in events)}[event]")
        lines.append(f"{context}.advisories, {context}.last_path = {name(advisories)}, {name(self.plan.path)}")
        if self.on_host:  # Even on an interrupt, the caller must not get its memory back while a kernel is using it.
            lines.append(script.call(Waiter().wait, "event", "start") if self.context.waits_idle else "event.wait()")
            script.enclose(start, "except BaseException:", f"    {queue}.finish()", "    raise")
        elif self.context.waits_idle:
            lines.append(f"{context}.waiter = {name(Waiter())}")
