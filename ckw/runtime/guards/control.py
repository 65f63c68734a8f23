"""What an outlined twin's loops and branches do when nothing about them is traced: just what Python's would."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ckw.runtime.guards.containers import Containers
from ckw.runtime.guards.rewrite import Pattern


@dataclass(frozen=True)
class Jump:
    """How a body ended: by "break", "continue" or "return"."""

    kind: str
    value: Any = None


Body = Callable[..., Jump | None]
# The names that a statement may assign, those of them that a loop carries from round to round, and those read after it.
Variables = tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]


class Control(Containers):
    jump = Jump

    def function(self, body: Body) -> Any:
        return jump.value if (jump := body()) else None

    def rebinding(self, reader: Callable[[], Any]) -> None:
        """The running function may assign the `nonlocal` variables that this one reads."""

    def catching(self, has_finally: bool, has_handlers: bool) -> contextlib.AbstractContextManager[None]:
        """For the block of a `try`."""
        return contextlib.nullcontext()

    def listed(self, items: list[Any]) -> list[Any]:
        """For one that the function's own syntax has just made."""
        return items

    def worded(self, message: Callable[[], Any]) -> Any:
        """Computes what only people will read."""
        return message()

    def report(self, function: Any, call: Callable[[], Any]) -> None:
        """For a statement that may print or log."""
        call()

    def condition(self, value: Any) -> Any:
        return self.truth(value)

    def negate(self, condition: Any) -> Any:
        return not condition

    def branch(self, condition: Any, then: Body, otherwise: Body, names: Variables) -> Jump | None:
        return then() if condition else otherwise()

    def choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return then() if condition else otherwise()

    def either(self, is_or: bool, first: Any, second: Callable[[], Any]) -> Any:
        """`or`, or else `and`."""
        sides = (lambda: first, second) if is_or else (second, lambda: first)
        return self.choose(self.condition(first), *sides)

    def iterable(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        """A call whose result goes only to a loop, or to another such call."""
        return self.call(function, *args, **keywords)

    def loop(self, source: Any, body: Body, otherwise: Body | None, names: Variables) -> Jump | None:
        return _run(map(body, self.iterate(source)), otherwise)

    def repeat(self, test: Callable[[], Any], body: Body, otherwise: Body | None, names: Variables) -> Jump | None:
        """`while`"""
        return _run((body() for _ in iter(test, False)), otherwise)

    def gathered(self, function: Any, source: Any, pattern: Pattern, test: Body, term: Body, at_once: bool) -> Any:
        """`function(term(x) for x in source if test(x))`, or with `at_once`, of such a list, or just that list."""

        def terms() -> Iterator[Any]:
            for item in self.iterate(source):
                if self.truth(test(*(parts := self.spread(item, pattern)))):
                    yield term(*parts)

        if function is None:
            return self.listed(list(terms()))
        return self.call(function, list(terms()) if at_once else terms())

    def spread(self, item: Any, pattern: Pattern) -> list[Any]:
        """The values of a comprehension's variables."""
        parts = [item] if pattern is None else list(self.iterate(item))
        if pattern is not None and len(parts) != len(pattern):
            raise ValueError(f"expected {len(pattern)} values to unpack, but got {len(parts)}")
        return parts


def _run(iterations: Iterable[Jump | None], otherwise: Body | None) -> Jump | None:
    for jump in iterations:
        if jump and jump.kind != "continue":
            return None if jump.kind == "break" else jump
    return otherwise() if otherwise else None
