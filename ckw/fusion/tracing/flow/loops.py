"""Decides how each loop is traced: kept as a loop, or unrolled by running it in Python."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ckw.errors import TraceError
from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, steps
from ckw.fusion.graph.indices import as_index
from ckw.fusion.mistakes import UnsupportedError
from ckw.fusion.tracing.draft.regions import Region, flattened
from ckw.fusion.tracing.flow import branches
from ckw.fusion.tracing.flow.counted import Counted
from ckw.fusion.tracing.flow.kept import Keeping, Loop, UnsettledError
from ckw.fusion.tracing.flow.paths import FINISHED, Paths
from ckw.fusion.tracing.trace import Trace
from ckw.ir.sizes import Size, example, holds, is_local
from ckw.runtime.guards import purity
from ckw.runtime.guards.control import Jump

# Work is counted in operations on arrays. A write to a part of one is 16, and a loop that is kept is 400.
MAX_UNROLLED = 20_000
_SHORT, _LIGHT = 16, 400  # A loop of this many rounds, with this much work in all, is unrolled to fuse its rounds.
_TINY, _TINY_NESTED = 3, 9  # And one of this many in any case, if that makes no more than so many copies.
_MAX_PEELED = 2
# Python is left to run a loop that needs nothing from the call, for this many rounds on arrays this small.
_ROUNDS_IN_PYTHON, _SMALL = 2000, 1024

Round = Callable[[], Jump | None]


class Loops:
    """Each method gives the jump that ends a loop. That of its own end is a "break" with whether it `FINISHED`."""

    def __init__(self, trace: Trace, paths: Paths, unrolled: frozenset[object]) -> None:
        self._trace, self._flow, self._paths, self._unrolled = trace, trace.flow, paths, unrolled
        self._heavy: set[object] = set()
        self._obstacles: dict[object, Exception] = {}  # Why each of these could not be kept.
        self._copies = 1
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
        try:
            jump = Keeping(self._paths, loop, count, run).run(lambda x, y: always or not self._is_idle(x, y, count))
        except Exception as error:
            self._flow.fatal = None
            return self._paths.explained(error, UnsettledError)
        self.kept |= {loop.key} if jump else set()
        return jump

    def _is_idle(self, region: Region, carried: list[GraphNode], count: Size | None) -> bool:
        """Whether it does little, and needs no array of the call's."""
        assert region.repeating is not None
        if self._flow.is_tentative or not isinstance(count, int | None):
            return False
        entries = dict(region.repeating.entries.values())
        inside = list(steps.walk(flattened(region.steps)))
        counts = [example(x.count) for x in inside if isinstance(x, steps.Repeat) and x.count is not None]
        found = graph.postorder([*carried, *(node for each in inside for node in steps.graphs(each))])
        arrays = [each for each in found if each.shape]
        if (count or 1) * math.prod(counts) > _ROUNDS_IN_PYTHON or any(example(x.size) > _SMALL for x in arrays):
            return False
        outer = [entries.get(x, x) for x in found if x.op is MicroOp.INPUT and x.arg.slot > region.first_slot]
        outer += entries.values()
        return all(map(self._trace.is_own, outer)) and not (entries and any(x.op is MicroOp.SCALAR for x in found))

    def unroll(self, loop: Loop, rounds: Iterable[Round], count: int | None, why: Exception | None) -> Jump | None:
        start = self._flow.operations
        for done, run in enumerate(rounds, 1):
            if jump := run():
                return jump
            spent = self._flow.operations - start
            if spent > MAX_UNROLLED or (count and done > 1 and spent * count > 2 * MAX_UNROLLED * done):
                reason = (
                    why.reason if isinstance(why, TraceError) else why or "it does not go through a range or an array"
                )
                place = f"\n{str(why).removeprefix(why.reason).lstrip(chr(10))}" if isinstance(why, TraceError) else ""
                raise UnsupportedError(
                    f"this loop has too many rounds to be unrolled, and cannot be kept as a loop: {reason}{place}\n"
                    "The loop is here:",
                    loop.line,
                )
        return FINISHED

    def over_items(self, loop: Loop, items: Iterable[Any], body: Any, why: Exception | None = None) -> Jump | None:
        rounds = (lambda item=item: self._round(loop, body, item) for item in items)
        return self.unroll(loop, rounds, None, why)

    def over(self, loop: Loop, source: Counted, body: Any) -> Jump | None:
        """`for`"""
        count = source.count
        if not is_local(count) and not holds(count - 1):
            return FINISHED
        if not isinstance(count, int) or count > _SHORT or self._obstacle(loop):
            return self._from(loop, source, body, 0, 0)
        copies, start, first = self._copies, self._flow.operations, 0
        is_tiny = count == 1 or (count <= _TINY and copies * count <= _TINY_NESTED)
        try:
            self._copies *= count
            while first < count and (is_tiny or first == count - 1 or loop.key not in self._heavy):
                if jump := self._round(loop, body, source.item(first)):
                    return jump
                first += 1
                if not is_tiny and (self._flow.operations - start) * count > _LIGHT * first:
                    self._heavy.add(loop.key)
        finally:
            self._copies = copies
        return self._from(loop, source, body, first, 0) if first < count else FINISHED

    def _from(self, loop: Loop, source: Counted, body: Any, first: int, peeled: int) -> Jump | None:
        """The rounds from this one on."""
        count = source.count - first
        found = self._obstacle(loop) or self._keep(
            loop, count, lambda at: self._round(loop, body, source.item(at + first)), False
        )
        if isinstance(found, Jump):
            return found

        def peel() -> Jump | None:
            if jump := self._round(loop, body, source.item(first)):
                return jump
            is_over = not is_local(count) and not holds(count - 2)
            return FINISHED if is_over else self._from(loop, source, body, first + 1, peeled + 1)

        if isinstance(found, UnsettledError) and peeled < _MAX_PEELED:
            return self._if(graph.test((), [as_index(count - 1)]) if is_local(count) else True, peel, loop)
        if is_local(count):
            raise found
        last = int(source.count)
        rounds = (lambda at=at: self._round(loop, body, source.item(at)) for at in range(first, last))
        jump = self.unroll(loop, rounds, last - first, found)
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
        return self.unroll(loop, self._while_known(loop, test, body, found), None, found)

    def _while_known(self, loop: Loop, test: Callable[[], Any], body: Any, why: Exception | None) -> Iterator[Round]:
        """The rounds of a `while` whose first test has held, for as long as Python can tell the next."""
        for done in itertools.count(1):
            yield lambda: self._round(loop, body)
            if why is None and done >= _ROUNDS_IN_PYTHON:
                yield lambda: self.while_(loop, test, body, _MAX_PEELED + 1)
            if (condition := test()) is False:
                return
            if condition is not True:
                yield lambda: self._if(condition, lambda: self._start(loop, test, body, False, 0), loop)
