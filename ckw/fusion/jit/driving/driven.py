"""The code for a computation that has steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckw.fusion.graph.computation import Computation
from ckw.fusion.jit.compile import Compiled
from ckw.fusion.jit.driving import uses, writing
from ckw.fusion.jit.driving.cutting import cut
from ckw.fusion.jit.driving.launcher import Launcher
from ckw.fusion.jit.driving.tree import Cut
from ckw.fusion.jit.driving.variables import form_of
from ckw.fusion.jit.program import Pipeline
from ckw.fusion.jit.registry import REGISTRY
from ckw.fusion.reordering.passes import reordered
from ckw.ir.arguments import TensorArgument, stored_type
from ckw.ir.sizes import Assumptions
from ckw.ir.statements import Buffer
from ckw.runtime.api import Context
from ckw.runtime.caches import Cache
from ckw.runtime.launch.session import Session
from ckw.runtime.script import Script

# Where the steps are cut depends on the sizes. It is looked at again for those this much larger or smaller.
_MOST_CHANGE = 4
_MAX_CUTS = 16

_Serves = Callable[[Sequence[Any]], bool | None]


class Program:
    """One way to cut a computation, ready to run in one context."""

    def __init__(self, made: Cut, launcher_for: Callable[[Computation], Launcher]) -> None:
        self.cut, work, written = made, made.work, uses.written(made.tree)
        self._routine = writing.write(made, launcher_for)
        self._written = [each in written for each in work.inputs]
        self._declared = [
            TensorArgument(name, form_of(work, node).info, Buffer(name, stored_type(node.dtype), "global"))
            for name, node in zip(work.names, work.inputs, strict=False)
        ]

    def run(self, current: Context, values: Sequence[Any]) -> list[Any]:
        work, count = self.cut.work, len(self._declared)
        session = Session(current, work.name, work.on_device)
        try:
            arrays = session.admit(self._declared, values[:count], self._written, self.cut.may_fail)
            return session.finish(self._routine(session, [*arrays, *values[count:]]))
        except BaseException:
            session.abandon()
            raise


class Driven:
    def __init__(self, work: Computation, pinned: Mapping[str, Any]) -> None:
        self._work, self._pinned = work, pinned
        self._whole = Compiled(work, pinned)  # The latest that is one kernel.
        self._kernels: Cache[Computation, Compiled] = Cache(_MAX_CUTS)
        self._cuts: Cache[Context, list[tuple[_Serves, Program | Compiled]]] = Cache(16, holds_plans=True)
        self._launchers: Cache[object, Launcher] = Cache(1024, holds_plans=True)

    @property
    def plan(self) -> Pipeline | None:
        return self._whole.plan

    def run(self, current: Context, values: Sequence[Any]) -> list[Any]:
        for serves, code in self._cuts.get(current, ()):
            if serves(values):
                return code.run(current, values)
        serves, code = self._cut(current, values)
        self._cuts.put(current, [*self._cuts.get(current, [])[1 - _MAX_CUTS :], (serves, code)])
        return code.run(current, values)

    def _cut(self, current: Context, values: Sequence[Any]) -> tuple[_Serves, Program | Compiled]:
        work, script = self._work, Script()
        first = len(values) - len(work.symbols)
        with Assumptions(dict(zip(work.symbols, values[first:], strict=True))) as assumptions:
            work = reordered(work, REGISTRY["matmul"]._in_graph)
            made = cut(work, current.target)
        script.symbols = {each: f"values[{at}]" for at, each in enumerate(work.symbols, first)}
        for symbol, value in assumptions.examples.items():
            size = max(abs(value), _MOST_CHANGE)
            least, most = size // _MOST_CHANGE - 1, size * _MOST_CHANGE
            script.give_up(f"not {least} <= abs({script.symbols[symbol]}) <= {most}")
        script.require(assumptions.guards)
        script.lines.append("return True")
        if made is None:
            self._whole = self._kernels.get(work) or self._kernels.put(work, Compiled(work, self._pinned))
            return script.function("values"), self._whole

        def launcher_for(piece: Computation) -> Launcher:
            key = current, replace(piece, names=())
            return self._launchers.get(key) or self._launchers.put(
                key, Launcher(current, piece, self._pinned, made.typical)
            )

        with Assumptions({**assumptions.examples, **made.typical}):
            return script.function("values"), Program(made, launcher_for)
