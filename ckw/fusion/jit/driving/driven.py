"""The code for a computation that has steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ckw.fusion.graph.computation import Computation
from ckw.fusion.jit.compile import Compiled
from ckw.fusion.jit.driving.cutting import cut, in_best_order, obstacle
from ckw.fusion.jit.driving.launcher import Launcher
from ckw.fusion.jit.driving.parts import Part, is_whole
from ckw.fusion.jit.driving.program import Program
from ckw.fusion.jit.program import Pipeline
from ckw.ir.sizes import Assumptions
from ckw.runtime.api import Context
from ckw.runtime.caches import Cache
from ckw.runtime.script import Script
from ckw.runtime.values.keys import keywords_key

# Where the steps are cut depends on the sizes. It is looked at again for those this much larger or smaller.
_MOST_CHANGE = 4
_MAX_CUTS = 16

_Serves = Callable[[Sequence[Any]], bool | None]
_launchers: Cache[object, Launcher] = Cache(1024, holds_plans=True)


class Driven:
    def __init__(self, work: Computation, pinned: Mapping[str, Any]) -> None:
        self._work, self._pinned = work, pinned
        self._whole = Compiled(work, pinned)  # The latest that is one kernel.
        self._kernels: Cache[Computation, Compiled] = Cache(_MAX_CUTS)
        self._cuts: Cache[Context, list[tuple[_Serves, Program | Compiled]]] = Cache(16, holds_plans=True)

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
            made = cut(work := in_best_order(work), current.target)
            if made and not made.may_fail and is_whole(self._pinned) and not obstacle(work):
                made = None  # The choices are those of the one kernel that `emit` gives.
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

        def launcher_for(part: Part) -> Launcher:
            pinned = part.pinned(self._pinned)
            key = current, part.work, keywords_key(pinned)
            return _launchers.get(key) or _launchers.put(key, Launcher(current, part.work, pinned, made.typical))

        return script.function("values"), Program(made, self._pinned, launcher_for)
