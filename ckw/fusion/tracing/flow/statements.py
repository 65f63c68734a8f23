"""The observer of a fused function, as it runs that function's `if`, `for` and `while`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, GraphNode, shapes
from ckw.fusion.mistakes import UnsupportedError, unsupported, users_line
from ckw.fusion.tracing.array import Traced, node_of
from ckw.fusion.tracing.flow import branches, counted
from ckw.fusion.tracing.flow.kept import Loop
from ckw.fusion.tracing.flow.lists import growing
from ckw.fusion.tracing.flow.loops import Loops
from ckw.fusion.tracing.flow.paths import Paths
from ckw.fusion.tracing.flow.state import Cell, cells
from ckw.fusion.tracing.numbers import is_on_device, on_device
from ckw.fusion.tracing.trace import Setting
from ckw.fusion.tracing.watching import Watcher
from ckw.runtime.guards.control import Body, Jump, Variables
from ckw.runtime.guards.outline import Outliner


class Statements(Watcher):
    rewriter = Outliner

    def __init__(self, setting: Setting, unrolled: frozenset[object] = frozenset()) -> None:
        super().__init__(setting)
        self.flow = self.trace.flow
        self.paths = Paths(self.flow)
        self.loops = Loops(self.trace, self.paths, unrolled)

    # Conditions

    def _decided(self, value: Any) -> bool | GraphNode:
        if type(value) is bool:
            return value
        if type(value) is Traced and shapes.count(value.sizes) == 1 and value.known_values() is None:
            return graph.reshape(node_of(value, BOOL), ())
        if (grown := growing(value)) is not None:
            return self._decided(grown.length() > 0)
        if is_on_device(value):
            found: Any = value if value.__class__ is bool else value != 0
            return found.on_device.node if is_on_device(found) else bool(found)
        return self.truth(value)

    def condition(self, value: Any) -> Any:
        found = self._decided(value)
        return found if isinstance(found, bool) else on_device(bool, found)

    def negate(self, condition: Any) -> Any:
        found = self._decided(condition)
        return not found if isinstance(found, bool) else on_device(bool, graph.negate(found))

    def branch(self, condition: Any, then: Body, otherwise: Body, names: Variables) -> Jump | None:
        if isinstance(found := self._decided(condition), bool):
            return then() if found else otherwise()
        assigned, live = (cells(each, then, otherwise) for each in (names[0], names[2]))
        return self._branch(found, then, otherwise, assigned, live)

    def _branch(self, condition: GraphNode, then: Body, otherwise: Body, *variables: Sequence[Cell]) -> Jump | None:
        if (reason := self.trace.why_unrolled) is not None:
            unsupported(
                f"branching on a traced value, where {reason},", "use np.where, and &, | and ~ for and, or and not"
            )
        return branches.branch(self.paths, condition, then, otherwise, *variables)

    def choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if isinstance(found := self._decided(condition), bool):
            return then() if found else otherwise()
        jump = self._branch(found, lambda: Jump("value", then()), lambda: Jump("value", otherwise()), (), ())
        return jump and jump.value

    def function(self, body: Body) -> Any:
        jump = self.paths.towards("return", (), lambda: body() or Jump("return"))
        return jump and jump.value

    def blamed_loops(self, error: Exception) -> frozenset[object]:
        """Those that were kept, and that may be why the function cannot be traced. None if it cannot be run again."""
        if self.has_acted or self.effect or not isinstance(error, UnsupportedError):
            return frozenset()
        return frozenset(self.flow.wanted & self.loops.kept or self.loops.kept)

    # Loops

    def iterable(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        found = counted.of_call(function, args, keywords)
        return found or self.call(function, *(counted.plain(each) for each in args), **keywords)

    def _loop(self, names: Variables, *bodies: Any) -> Loop:
        seen = cells(None, *bodies)
        assigned, carried, live = ([each for each in seen if each.name in group] for group in names)
        return Loop(
            bodies[0].__code__,
            users_line(),
            assigned,
            carried,
            [x for x in live if x.name not in names[1]],
            seen,
        )

    def _run(self, loop: Loop, run: Callable[[], Jump | None], otherwise: Body | None) -> Jump | None:
        jump = self.paths.towards("break", [*loop.carried, *loop.live], run)
        if jump is None or jump.kind != "break":
            return jump
        if otherwise is None or (finished := self._decided(jump.value)) is False:
            return None
        if finished is True:
            return otherwise()
        return self._branch(finished, otherwise, lambda: None, loop.cells, [*loop.carried, *loop.live])

    def loop(self, source: Any, body: Body, otherwise: Body | None, names: Variables) -> Jump | None:
        return self._for(self._loop(names, body, otherwise), source, body, otherwise)

    def _for(self, loop: Loop, source: Any, body: Body, otherwise: Body | None = None) -> Jump | None:
        if (known := counted.counted(source)) is None:
            return self._run(loop, lambda: self.loops.over_items(loop, self.iterate(source), body), otherwise)
        return self._run(loop, lambda: self.loops.over(loop, known, body), otherwise)

    def repeat(self, test: Callable[[], Any], body: Body, otherwise: Body | None, names: Variables) -> Jump | None:
        loop = self._loop(names, body, test, otherwise)
        return self._run(loop, lambda: self.loops.while_(loop, lambda: self._decided(test()), body), otherwise)
