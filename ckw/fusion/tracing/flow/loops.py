"""Decides how each loop is traced: kept as a loop, or unrolled by running it in Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import CellType
from typing import Any

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode
from ckw.fusion.graph.indices import as_index
from ckw.fusion.mistakes import UnsupportedError, unsupported
from ckw.fusion.tracing.array import node_of
from ckw.fusion.tracing.flow import branches, unrolling
from ckw.fusion.tracing.flow.counted import Counted
from ckw.fusion.tracing.flow.kept import Keeping, Loop, Pass, ReturnsError, UnsettledError
from ckw.fusion.tracing.flow.paths import FINISHED, GONE, ONE_FORM, Paths, is_the_programs
from ckw.fusion.tracing.flow.state import Cell, Lost, Maybe
from ckw.fusion.tracing.trace import Trace
from ckw.ir.sizes import Size, holds, is_local
from ckw.runtime.guards import purity
from ckw.runtime.guards.control import Jump

_MAX_PEELED = 2

Round = Callable[[], Jump | None]


class Loops:
    """Each method gives the jump that ends a loop. That of its own end is a "break" with whether it `FINISHED`."""

    def __init__(self, trace: Trace, paths: Paths, unrolled: frozenset[object]) -> None:
        self._trace, self._flow, self._paths, self._unrolled = trace, trace.flow, paths, unrolled
        self._most_unrolled: dict[object, int] = {}  # The rounds that each may have, to be unrolled for speed.
        self._obstacles: dict[object, Exception] = {}  # Why each of these could not be kept.
        self._idle: set[object] = set()  # The running loop that is left to Python, along with those inside it.
        self.kept: set[object] = set()

    def _round(self, loop: Loop, body: Callable[..., Jump | None], *item: Any) -> Jump | None:
        """One run of the body, in which `continue` is its end."""
        jump = self._paths.towards("continue", loop.cells, lambda: body(*item))
        return None if jump and jump.kind == "continue" else jump

    def _obstacle(self, loop: Loop) -> Exception | None:
        if loop.key in self._unrolled:
            return UnsupportedError("Python needs a value that comes out of it", loop.line)
        if any(
            purity.is_iterator(type(each.get())) for each in loop.seen if each.key not in {x.key for x in loop.cells}
        ):
            return UnsupportedError("it may advance an iterator", loop.line)
        if (reason := self._trace.why_unrolled) is not None:
            return UnsupportedError(reason, loop.line)
        return self._obstacles.get(loop.key)

    def _keep(self, loop: Loop, count: Size | None, run: Callable[[Size], Jump | None], always: bool) -> Any:
        """Its jump, or the error that stands in the way, or None if it is better left to Python."""

        def is_worthwhile(done: Pass, carried: list[GraphNode]) -> bool:
            most = self._most_unrolled[loop.key, self._flow.is_tentative] = unrolling.most_rounds(
                done.region, done.work
            )
            is_short = isinstance(count, int) and count <= most
            is_idle = not always and unrolling.is_idle(done.region, carried, count)
            self._idle |= {loop.key} if is_idle and count is not None else set()
            return always or not (is_short or is_idle)

        if self._idle and isinstance(count, int) and count <= unrolling.ROUNDS_IN_PYTHON:
            return None
        if isinstance(count, int) and count <= self._most_unrolled.get((loop.key, self._flow.is_tentative), 1):
            return None
        try:
            jump = Keeping(self._paths, loop, count, run).run(is_worthwhile)
        except ReturnsError:
            result = Cell("result", CellType(None))
            loop = replace(loop, cells=[*loop.cells, result], live=[*loop.live, result], result=result)
            found = self._keep(loop, count, run, True)
            return self._returning(found, result.get()) if isinstance(found, Jump) and found is not GONE else found
        except Exception as error:
            self._flow.fatal = None
            return self._paths.explained(error, UnsettledError)
        self.kept |= {loop.key} if jump else set()
        return jump

    def _returning(self, ending: Jump, result: Any) -> Jump | None:
        """After a loop that has left `(value,)` as its result if it was to return, and else None."""
        if type(result) is Lost:
            unsupported(f"a result that is {result.reason}", ONE_FORM)
        if type(result) is not Maybe:
            return ending if result is None else Jump("return", result[0])
        goes_on = graph.negate(node_of(result.present, graph.BOOL))
        return branches.branch(self._paths, goes_on, lambda: ending, lambda: Jump("return", result.value[0]), (), ())

    def _unroll(self, loop: Loop, rounds: Iterable[Round], count: int | None, why: Exception | None) -> Jump | None:
        start = self._flow.operations
        for done, run in enumerate(rounds, 1):
            if jump := run():
                return jump
            unrolling.check_limit(self._flow.operations - start, done, count, why, loop.line)
        return FINISHED

    def over_items(self, loop: Loop, items: Iterable[Any], body: Any) -> Jump | None:
        rounds = (lambda item=item: self._round(loop, body, item) for item in items)
        return self._unroll(loop, rounds, None, None)

    def over(self, loop: Loop, source: Counted, body: Any, first: int = 0) -> Jump | None:
        """`for`, from this round on."""
        count = source.count - first
        if not is_local(count) and not holds(count - 1):
            return FINISHED
        found = self._obstacle(loop) or self._keep(
            loop, count, lambda at: self._round(loop, body, source.item(at + first)), False
        )
        if isinstance(found, Jump):
            return found

        def peel() -> Jump | None:
            return self._round(loop, body, source.item(first)) or self.over(loop, source, body, first + 1)

        # The program's own error comes only in the calls that have a round.
        may_pass = is_local(count) and is_the_programs(found)
        if (may_pass or isinstance(found, UnsettledError)) and first < _MAX_PEELED:
            return self._if(graph.test((), [as_index(count - 1)]) if is_local(count) else True, peel, loop)
        if is_local(count):
            raise found
        last = int(source.count)
        rounds = (lambda at=at: self._round(loop, body, source.item(at)) for at in range(first, last))
        try:
            jump = self._unroll(loop, rounds, last - first, found)
        finally:
            self._idle.discard(loop.key)
        if found and not isinstance(found, UnsettledError):  # It was this loop's own fault, and not an outer one's.
            self._obstacles[loop.key] = found
        return jump

    def _if(self, condition: bool | GraphNode, run: Round, loop: Loop) -> Jump | None:
        if isinstance(condition, bool):
            return run() if condition else FINISHED
        return branches.branch(self._paths, condition, run, lambda: FINISHED, loop.cells, [*loop.carried, *loop.live])

    def while_(self, loop: Loop, test: Callable[[], bool | GraphNode], body: Any, peeled: int = 0) -> Jump | None:
        """It is a first test, and then rounds that each end with the next."""
        condition = test()
        return self._if(condition, lambda: self._start(loop, test, body, condition is True, peeled), loop)

    def _start(self, loop: Loop, test: Callable[[], Any], body: Any, is_known: bool, peeled: int) -> Jump | None:
        def round_and_test(_: Size) -> Jump | None:
            return self._round(loop, body) or self._if(test(), lambda: None, loop)

        found = self._obstacle(loop) or self._keep(loop, None, round_and_test, not is_known or peeled > _MAX_PEELED)
        if isinstance(found, Jump):
            return found
        if isinstance(found, UnsettledError) and peeled < _MAX_PEELED:
            return self._round(loop, body) or self.while_(loop, test, body, peeled + 1)
        if not is_known:
            raise found
        return self._unroll(loop, self._while_known(loop, test, body, found), None, found)

    def _while_known(self, loop: Loop, test: Callable[[], Any], body: Any, why: Exception | None) -> Iterator[Round]:
        """The rounds of a `while` whose first test has held, for as long as Python can tell the next."""
        for done in itertools.count(1):
            yield lambda: self._round(loop, body)
            if why is None and done >= unrolling.ROUNDS_IN_PYTHON:
                yield lambda: self.while_(loop, test, body, _MAX_PEELED + 1)
            if (condition := test()) is False:
                return
            if condition is not True:
                yield lambda: self._if(condition, lambda: self._start(loop, test, body, False, 0), loop)
