"""The kernels of a computation that Python drives, and its tree as text. Nothing here runs any."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckw.fusion.graph import steps
from ckw.fusion.graph.steps import Branch, Check, External, Leave, Let, Repeat
from ckw.fusion.jit import explain
from ckw.fusion.jit.compile import request_for
from ckw.fusion.jit.driving.launcher import at_typical_sizes, on_device
from ckw.fusion.jit.driving.numbers import Host
from ckw.fusion.jit.driving.parts import Part, parts
from ckw.fusion.jit.driving.tree import Cut, Run, Swap, Tree
from ckw.fusion.jit.layout import FusedKernel, lay_out
from ckw.ir.sizes import Assumptions
from ckw.runtime.api import Constant, Context
from ckw.runtime.guards import Observer
from ckw.runtime.jit import configure
from ckw.runtime.jit.configure import Request
from ckw.runtime.launch.session import Held
from ckw.runtime.values.arguments import View
from ckw.writer.api import Target


def request_of(
    current: Context | None, part: Part, values: Sequence[Any], pinned: Mapping[str, Any], workspace: float = math.inf
) -> Request:
    work = part.work
    with Assumptions(dict(zip(work.symbols, values[len(values) - len(work.symbols) :], strict=True))), Observer():
        return request_for(current, work, lay_out(work), values, part.pinned(pinned), workspace)  # type: ignore[arg-type]


class Showing:
    """`values` are the computation's. With a `device`, they are real, and its limits and tuning results apply."""

    def __init__(
        self, made: Cut, values: Sequence[Any], pinned: Mapping[str, Any], target: Target, device: Context | None
    ) -> None:
        self._cut, self._pinned, self._target, self._device = made, pinned, target, device
        self._given = dict(zip(made.work.inputs, values, strict=False))
        self._scalars = values[len(self._given) :][: len(made.work.scalars)]
        with Assumptions(made.examples):
            self._parts = parts(made, pinned)
        self.kernels = {part: self._kernel(part, taken) for part, taken in dict(self._parts.values()).items()}

    def _kernel(self, part: Part, taken: Sequence[Any]) -> FusedKernel:
        device, work = self._device, part.work
        memory = device and device.pool.allocate(1)
        arrays = [
            x if type(x := self._given.get(node)) is Constant else Held(memory, 0, node.dtype, View((), ()))
            for node in taken
        ]
        values = at_typical_sizes(work, {}, [*arrays, *self._scalars, *map(self._cut.examples.get, work.symbols)])
        request = request_of(device, part, on_device(device, values) if device else values, self._pinned)
        kernel = configure.emit(self._target, request, device)[0]
        assert isinstance(kernel, FusedKernel)
        return kernel

    def source(self) -> str:
        return "\n".join(f"// {part.name}, a program of its own\n{x.source}" for part, x in self.kernels.items())

    def text(self) -> str:
        count = len(self.kernels)
        heading = f"{self._cut.work.name}: Python drives {count} part{'s' * (count != 1)}"
        return "\n".join([heading, *self._lines(self._cut.tree, set())])

    def _lines(self, tree: Tree, shown: set[Part]) -> Iterator[str]:
        host = Host(self._cut.work)
        for step in tree:
            read_back = ", read back from the device" * bool(host.reads_back(*steps.graphs(step)) - self._cut.scalars)
            match step:
                case Run():
                    part = self._parts[step][0]
                    whole = "" if part in shown else explain.describe(part.name, self.kernels[part])
                    shown.add(part)
                    first, _, rest = whole.partition("\n")
                    yield from [first or f"{part.name} again", *textwrap.indent(rest, "  ").splitlines()]
                case Swap(pairs):
                    yield f"swap the memory of {len(pairs)} arrays"
                case Let() | Check() if read_back:
                    yield f"{'a size' if isinstance(step, Let) else 'a check'}{read_back}"
                case External():
                    yield f"call {step.name} {getattr(step.function, 'place', 'on the host')}"
                case Leave():
                    yield "leave"
                case Repeat(body=body):
                    yield f"{explain.loop_heading(step)}: repeated launches"
                    yield from self._indented(body, shown)
                case Branch(_, then, otherwise):
                    yield f"if a condition holds{read_back}:"
                    yield from self._indented(then, shown)
                    yield from ["else:", *self._indented(otherwise, shown)] if otherwise else ()
                case _:
                    yield from (line for inner in steps.blocks(step) for line in self._lines(inner, shown))

    def _indented(self, tree: Tree, shown: set[Part]) -> list[str]:
        return [f"  {line}" for line in self._lines(tree, shown)]
