"""The observer of a fused function. It refuses what cannot happen a traced number of times, before it does."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ckw.fusion.mistakes import UnsupportedError, unsupported, users_line
from ckw.fusion.tracing.array import Traced
from ckw.fusion.tracing.flow import unrolling
from ckw.fusion.tracing.flow.lists import growing
from ckw.fusion.tracing.flow.optional import Optionals
from ckw.fusion.tracing.flow.state import Contents, cells
from ckw.ir.sizes import UndecidedError
from ckw.runtime.guards import purity
from ckw.runtime.guards.models import REPORTING
from ckw.runtime.guards.rewrite import Pattern


class Controller(Optionals):
    def _refuse(self, what: str) -> None:
        if self.flow.is_tentative:
            raise UnsupportedError(f"it {what}, inside a loop or a traced branch", users_line())

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if function is next:
            self._refuse("advances an iterator")
        return super().call(function, *args, **keywords)

    def iterate(self, value: Any, pattern: Pattern = None) -> Iterable[Any]:
        """Generators, `map` and most comprehensions are unrolled, and have a loop's limit."""
        items = super().iterate(value, pattern)
        return unrolling.limited(items, users_line()) if type(value) in (range, Traced, np.ndarray) else items

    def _replace_within(self, value: Any, swap: Callable[[Any], Any], done: set[int]) -> Any:
        self._keep_whole(value)
        return super()._replace_within(value, swap, done)

    def _keep_whole(self, value: Any) -> None:
        if growing(value):
            unsupported("doing this to a list that a loop or a traced branch has appended to", "take np.array of it")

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
        self._keep_whole(owner)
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
