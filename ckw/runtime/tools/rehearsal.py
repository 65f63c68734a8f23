"""A call that runs on copies of its arguments, in a context of its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ckw.cl.kernel import Kernel
from ckw.ir.evaluate import evaluate
from ckw.ir.node import Node
from ckw.ir.statements import Buffer
from ckw.runtime.device import driver
from ckw.runtime.device.context import Context
from ckw.runtime.launch.call import Call
from ckw.runtime.launch.recipe import WorkGroup
from ckw.runtime.tuning.problem import Problem, TrialJob
from ckw.runtime.tuning.worker import Bench, Loaded


class Rehearsal:
    """`values` are the arguments that are not None. Making one raises whatever is wrong with them."""

    def __init__(self, current: Context, kernel: Kernel, values: Sequence[Any], work_group: WorkGroup) -> None:
        self.call, self._values, self._work_group = Call(current, kernel, values), values, work_group
        self.kernel, self._known = self.call.settle(self.call.numbers(values))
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
        return TrialJob.of(call, self._values, self._work_group, self.problem.twins)

    def load(self, variant: Kernel | None = None) -> tuple[Loaded, dict[Buffer, Any]]:
        """Builds the kernel, or one with the same arguments, to run on fresh copies. Also gives its scratch memory."""
        call = self.call if variant is None else Call(self.call.context, variant, self._values)
        loaded, scratch = self.bench.load(self.job(call)), call.scratch(call.settle(call.numbers(self._values))[0])
        return loaded, dict(zip(scratch[::-1], loaded.slots[::-1], strict=False))

    def numbers(self, nodes: Sequence[Node]) -> list[Any]:
        """The values of expressions that the host can compute."""
        return [*map(evaluate(nodes, self._known).__getitem__, nodes)]
