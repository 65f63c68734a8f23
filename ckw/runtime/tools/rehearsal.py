"""A call that runs on copies of its arguments, in a context of its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ckw.cl.kernel import Kernel
from ckw.ir.evaluate import evaluate
from ckw.ir.node import Node, const, postorder
from ckw.ir.ops import Op
from ckw.ir.statements import Buffer
from ckw.runtime.device import driver
from ckw.runtime.device.context import Context
from ckw.runtime.launch.call import Call
from ckw.runtime.tuning.choices import Config
from ckw.runtime.tuning.problem import Problem, TrialJob
from ckw.runtime.tuning.worker import Bench, Loaded
from ckw.runtime.values.arguments import View


class Rehearsal:
    """`values` are the arguments that are not None, and `config` pins the kernel. Making one checks them."""

    def __init__(self, current: Context, kernel: Kernel, values: Sequence[Any], config: Config) -> None:
        self.call, self._values, self.config = Call(current, kernel, values), values, config
        self.kernel = self.call.settle(self.call.numbers(values))[0]
        timed = driver.cl.command_queue_properties.PROFILING_ENABLE
        queue = driver.cl.CommandQueue(current.cl_context, current.device, timed)
        self.context = Context(queue=queue, paths=current.target.paths, tuning="off")

    @functools.cached_property
    def problem(self) -> Problem:
        return Problem.of(self.call, self._values)

    @functools.cached_property
    def bench(self) -> Bench:
        return Bench(self.problem, self.context)

    def job(self, call: Call) -> TrialJob:
        return TrialJob.of(call, self._values, self.config.get("work_group"), self.problem.twins)

    def load(self, variant: Kernel | None = None) -> tuple[Loaded, dict[str, Any]]:
        """Builds the kernel, or one with the same arguments, to run on fresh copies. Also gives its scratch by name."""
        call = self.call if variant is None else Call(self.call.context, variant, self._values)
        loaded, scratch = self.bench.load(self.job(call)), call.scratch(call.settle(call.numbers(self._values))[0])
        return loaded, {each.name: slot for each, slot in zip(scratch[::-1], loaded.slots[::-1], strict=False)}

    def numbers(self, nodes: Sequence[Node]) -> list[Any]:
        """The values of expressions that the host can compute, from this or any other trace of the kernel."""
        known = {node: self._parameter(node) for node in postorder(nodes) if node.op is Op.PARAM}
        return [*map(evaluate(nodes, known).__getitem__, nodes)]

    def _parameter(self, node: Node) -> Any:
        component = node.arg
        if component.kind == "value":
            return const(node.type, self._values[component.argument]).arg
        view = self.view(component.argument)
        return (
            view.lead
            if component.kind == "offset"
            else (view.shape if component.kind == "dim" else view.strides)[component.axis]
        )

    def view(self, position: int) -> View:
        """The layout in which the kernel sees an argument."""
        views = (each.view for each in self.call.bindings if each.position == position)
        return next(views, self.problem.copies[position].view)

    def elements(self, buffer: Buffer) -> int:
        """From its lowest to its highest."""
        if buffer.argument is not None:
            return self.view(buffer.argument).span * buffer.parts
        return max(int(self.numbers([buffer.size])[0]), 0) if buffer.size is not None else 0
