"""Who does the work of a serial stage: one work-item, which goes through each nest with loops."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ckw.fusion.emit import cpu, scatters
from ckw.fusion.emit.epilogue import write_call
from ckw.fusion.emit.frames import Body, LoopFrame
from ckw.fusion.emit.inlined import Inlined
from ckw.fusion.emit.own_memory import OwnMemory
from ckw.fusion.graph import GraphNode
from ckw.fusion.graph.indices import Index
from ckw.fusion.lowering.code import Control, Swap
from ckw.fusion.lowering.nests import Allocation, Nest, Write
from ckw.fusion.lowering.schedule import Schedule, schedule_in_order
from ckw.ir.local_sizes import NO_LEAST
from ckw.ir.sizes import Size
from ckw.writer.api import KernelWriter, Tensor
from ckw.writer.operands import as_tile
from ckw.writer.trusted import assume


class Crew:
    """`status` takes the number of a `Check` that fails, plus 1."""

    def __init__(
        self, w: KernelWriter, name: str, memory: OwnMemory, status: Tensor | None, numbers: Iterator[int] | None = None
    ) -> None:
        self.w, self.name, self.memory, self._status = w, name, memory, status
        self.numbers = numbers or itertools.count()  # For the names of its nests.
        self.leads: Any = None  # Whether this work-item is the one to store what all have, if there are several.

    def body(self, nest: Nest) -> Body:
        return Body(self.w, self.memory, nest, in_order=True)

    def schedule(self, nest: Nest) -> Schedule:
        return schedule_in_order(f"{self.name}_{nest.kind}{next(self.numbers)}", nest, self.w.target)

    def run(self, nest: Nest) -> None:
        if nest.call:
            name = f"{self.name}_{next(self.numbers)}"
            write_call(self.w, self.memory, nest, lambda prefix: Inlined(self.w, f"{name}_{prefix}", self.memory))
            return
        plan = self.schedule(nest)
        (scatters.write_in_order if nest.scatters else cpu.write_stage)(self.body(plan.nest), plan)

    def swap(self, swap: Swap) -> None:
        self.memory.swap(swap.first, swap.second)

    def for_loop(self, item: Control) -> Iterator[Crew]:
        """Gives, once, the crew that is to run this loop."""
        yield self

    @contextlib.contextmanager
    def loop(self, count: Size | None) -> Iterator[Any]:
        """Gives the counter."""
        w = self.w
        if count is None:
            iteration = w.var(-1)
            with w.while_(lambda: True):
                iteration += 1
                assume(w, (k := iteration[...]) >= 0)
                yield k
        else:
            with w.loop(as_tile(count)) as k:
                yield k

    def flag(self) -> Any:
        """A variable that starts as False."""
        return self.w.var(False)

    def trust(self, number: Any, least: int, most: Size | None) -> None:
        """Tells the simplifier its range."""
        if most is not None:
            assume(self.w, number <= most)
        if least > NO_LEAST:
            assume(self.w, number >= least)

    def finish(self) -> None:
        self.memory.write_back(self.leads)

    def frame(self, node: GraphNode) -> LoopFrame:
        nowhere = Allocation("value", node.dtype, 1)
        return LoopFrame(self.body(Nest((), (), (Write(nowhere, Index(), node),))), {})

    def value(self, node: GraphNode | None) -> Any:
        """That of a scalar expression, for the whole crew."""
        assert node is not None
        return self.frame(node).value(node)

    def index(self, node: GraphNode) -> Any:
        """The same for an INDEX, before it is given a dtype."""
        return self.frame(node).index(node.indices[0])

    def report(self, number: int) -> None:
        assert self._status is not None
        self._status.store(np.int32(number), 0, where=self.leads)

    def fail(self, number: int) -> None:
        self.report(number + 1)
        self.w.return_()

    def meet(self) -> None:
        """Afterwards, nothing that has been done is in the way of what follows."""

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """For a block that the crew has met before, and after which it is as if it had met again."""
        yield
        self.meet()
