"""The observer of a fused function, as it runs that function's loops and branches."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CellType
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, GraphNode, shapes
from ckw.fusion.mistakes import BadValueError, UnsupportedError, unsupported, users_line
from ckw.fusion.tracing.array import Traced, node_of
from ckw.fusion.tracing.flow import branches, counted, joins
from ckw.fusion.tracing.flow.counted import Counted
from ckw.fusion.tracing.flow.kept import Loop
from ckw.fusion.tracing.flow.loops import Loops
from ckw.fusion.tracing.flow.paths import Paths
from ckw.fusion.tracing.flow.state import Cell, Contents, cells
from ckw.fusion.tracing.numbers import as_number, as_size, is_on_device, is_size, on_device
from ckw.fusion.tracing.trace import Setting
from ckw.fusion.tracing.watching import Watcher
from ckw.ir.sizes import UndecidedError
from ckw.runtime.guards import purity
from ckw.runtime.guards.control import Body, Jump, Variables
from ckw.runtime.guards.models import REPORTING
from ckw.runtime.guards.outline import Outliner
from ckw.runtime.guards.rewrite import Pattern

_FEW = 4  # A traced index may pick among this many items of any kind.
_LONG = 16  # Python's own `sum`, `min` and `max` go through an array of no more than this item by item.


class Controller(Watcher):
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
        return found or self.call(function, *(_plain(each) for each in args), **keywords)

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

    # Builtins that loop or branch

    def gathered(self, function: Any, source: Any, pattern: Pattern, test: Body, term: Body, at_once: bool) -> Any:
        known = counted.counted(source) if any(function is each for each in (sum, min, max, any, all)) else None
        is_short = known and isinstance(known.count, int) and known.count <= _LONG and not self.flow.is_tentative
        if known is None or (is_short and function in (any, all)):  # These then need no early exit.
            return super().gathered(function, _plain(source), pattern, test, term, at_once)
        total, is_empty = (
            Cell("total", CellType(function is all if function is not sum else 0)),
            Cell("empty", CellType(True)),
        )

        def add(parts: list[Any]) -> Jump | None:
            value, before = term(*parts), total.get()
            if function is sum:
                total.set(self.operate("add", before, value))
            elif function in (min, max):
                total.set(self.choose(is_empty.get(), lambda: value, lambda: self._extreme(function, before, value)))
                is_empty.set(False)
            else:
                total.set(found := self.either(function is any, before, lambda: self.condition(value)))
                is_over = not at_once and (found if function is any else self.negate(found))
                return self.branch(is_over, lambda: Jump("break", False), lambda: None, ((), (), ()))
            return None

        def body(item: Any) -> Jump | None:
            if isinstance(wanted := self._decided(test(*(parts := self.spread(item, pattern)))), bool):
                return add(parts) if wanted else None
            return self._branch(wanted, lambda: add(parts), lambda: None, state, state)

        state = [total, is_empty] if function in (min, max) else [total]
        self._for(Loop(term.__code__, users_line(), state, state, ()), known, body)
        if function in (min, max):
            self.trace.raise_if(node_of(is_empty.get(), BOOL), BadValueError, f"{function.__name__}() of no items")
        return total.get()

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if function is bool and len(args) == 1:
            return self.condition(args[0])
        if (function is min or function is max) and args and not keywords:
            return self._of_all(function, args)
        if (function is any or function is all) and len(args) == 1:
            return self._any(function is any, args[0])
        if function is sum and len(args) == 1 and _is_long(array := args[0]):
            return array.sum(0, None if array.dtype == BOOL else array.dtype)
        if function is next and self.flow.is_tentative:
            self._refuse("advances an iterator")
        return super().call(function, *args, **keywords)

    def _any(self, is_any: bool, source: Any) -> Any:
        if type(source) is Traced and source.ndim == 1:
            return self.condition(source.any() if is_any else source.all())
        found: Any = not is_any
        for item in self.iterate(source):
            if (found := self.either(is_any, found, functools.partial(self.condition, item))) is is_any:
                break
        return found

    def _of_all(self, function: Any, args: tuple[Any, ...]) -> Any:
        """`min` or `max`. They pass over a NaN, unless it comes first."""
        if len(args) == 1 and _is_long(array := args[0]) and array.ndim == 1:
            if array.dtype.kind != "f":
                return array.min() if function is min else array.max()
            rest = np.where(array == array, array, np.inf if function is min else -np.inf)
            return np.where(array[0] == array[0], rest.min() if function is min else rest.max(), array[0])[()]
        items = self.as_list(args[0]) if len(args) == 1 else list(args)
        if not any(is_on_device(each) or (type(each) is Traced and not self.trace.knows(each.node)) for each in items):
            return super().call(function, items)
        return functools.reduce(functools.partial(self._extreme, function), items)

    def _extreme(self, function: Any, a: Any, b: Any) -> Any:
        if is_size(a) and is_size(b):
            return as_number((self.flow.smaller if function is min else self.flow.larger)(as_size(a), as_size(b)))
        if isinstance(takes := self._decided(self.operate("lt" if function is min else "gt", b, a)), bool):
            return b if takes else a
        sights = [joins.sight(b), joins.sight(a)]
        if isinstance(plan := joins.covering(sights), joins.AnyNumber):
            return joins.picked(plan, sights, takes)
        return self.choose(on_device(bool, takes), lambda: b, lambda: a)

    def within(self, item: Any, container: Any) -> Any:
        if self.is_array(container.__class__) and self.is_unknown(item, array := self.use(container)):
            return self.condition(np.any(array == self.use(item)))
        if not _is_open(item) or type(container) not in (tuple, list, set, frozenset, range):
            return super().within(item, container)
        if type(container) is range and len(container) > _LONG:
            offset = item - container.start
            steps = offset // container.step
            return self._any(False, [offset % container.step == 0, steps >= 0, steps < len(container)])
        return self._any(True, [self.operate("eq", item, each) for each in self.iterate(container)])

    def stored_item(self, owner: Any, key: Any) -> Any:
        if type(owner) not in (tuple, list) or not _is_open(key):
            return super().stored_item(owner, key)
        if (table := counted.table(owner)) is not None:
            return table(key)
        # A loop that only counts through a few items is better unrolled.
        counts = is_size(key) and isinstance(most := self.flow.local.ceiling(as_size(key)), int) and most < _FEW
        if counts or not 0 < len(items := self.as_list(owner)) <= _FEW:
            return super().stored_item(owner, key)
        at = counted.table(list(range(len(items))))(key)  # type: ignore[misc]
        return functools.reduce(
            lambda found, x: self.choose(at == x[0], lambda: x[1], lambda: found), enumerate(items), items[0]
        )

    # What cannot happen a traced number of times

    def _refuse(self, what: str) -> None:
        if self.flow.is_tentative:
            raise UnsupportedError(f"it {what}, inside a loop or a traced branch", users_line())

    def unseen(self, reason: str, *values: Any) -> None:
        self._refuse(reason)
        super().unseen(reason, *values)

    def kept(self, value: Any, place: str) -> Any:
        self._refuse(f"changes '{place}'")
        return super().kept(value, place)

    def writing(self, owner: Any, name: str = "") -> None:
        self._about_to_change(owner)
        super().writing(owner, name)

    def changing(self, owner: Any, name: Any, value: Any) -> Any:
        self._about_to_change(owner)
        return super().changing(owner, name, value)

    def _about_to_change(self, owner: Any) -> None:
        if not self.flow.is_tentative:
            return
        items = owner if isinstance(owner, purity.CONTAINERS) else getattr(owner, "__dict__", None)
        if (
            (path := self.path(owner)) is not None
            or not isinstance(items, purity.CONTAINERS)
            or hasattr(owner, "__slots__")
        ):
            self._refuse(f"changes {f'{path.label!r}' if path and path.label else f'a {type(owner).__name__}'}")
        if not isinstance(items, tuple | frozenset):
            self.paths.touch(Contents(type(owner).__name__, items))

    def rebinding(self, reader: Callable[[], Any]) -> None:
        for cell in cells(None, reader) if self.flow.is_tentative else ():
            if cell.name not in ("__observer__", "__original__"):
                self.paths.touch(cell)

    @contextlib.contextmanager
    def catching(self, has_finally: bool, has_handlers: bool) -> Iterator[None]:
        flow, region = self.flow, self.flow.region
        flow.catching.append((has_finally, has_handlers))
        try:
            yield
        except Exception as error:
            is_ours = isinstance(self.paths.explained(error), UnsupportedError | UndecidedError)
            if flow.region is not region or (is_ours and (flow.is_tentative or self.loops.kept)):
                flow.fatal = error
            raise
        finally:
            flow.catching.pop()

    def caught(self) -> None:
        """The function must not catch what has stopped its tracing."""
        if self.flow.fatal is not None and self.flow.fatal is sys.exception():
            raise self.flow.fatal
        super().caught()

    def worded(self, message: Callable[[], Any]) -> Any:
        before, self.trace.is_wording = self.trace.is_wording, True
        try:
            return message()
        finally:
            self.trace.is_wording = before

    def report(self, function: Any, call: Callable[[], Any]) -> None:
        """What is said while tracing would mislead, if the call may never come this way."""
        if not any(getattr(function, "__func__", function) is each for each in REPORTING):
            call()
        elif not self.flow.is_tentative:
            self.worded(call)


def _plain(value: Any) -> Any:
    return list(value) if type(value) is Counted else value


def _is_open(value: Any) -> bool:
    """Whether it is a number that only the device has."""
    return is_on_device(value) or (type(value) is Traced and value.is_scalar and value.known_values() is None)


def _is_long(value: Any) -> bool:
    return (
        type(value) is Traced and value.ndim > 0 and not (isinstance(value.sizes[0], int) and value.sizes[0] <= _LONG)
    )
