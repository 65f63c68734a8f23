"""Straight-line Python that is generated for a warm call. Interpreting the same steps costs more than a launch does."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from ckw.ir import sizes
from ckw.ir.sizes import Size, Symbol


class Script:
    """The body of a function that returns None, having done nothing, unless its checks all hold.

    Only integers and names of its own go into the text. Every other value is passed by `name`.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.symbols: dict[Symbol, str] = {}  # The variable that holds each.
        self._values: dict[int, tuple[str, Any]] = {}
        self._numbers = itertools.count()

    def name(self, value: Any) -> str:
        if value is None or type(value) is bool or (type(value) is int and abs(value) < 2**64):
            return f"({value})"
        if id(value) not in self._values:
            self._values[id(value)] = f"c{len(self._values)}", value
        return self._values[id(value)][0]

    def let(self, expression: str) -> str:
        """Returns a new variable that holds its value."""
        variable = f"v{next(self._numbers)}"
        self.lines.append(f"{variable} = {expression}")
        return variable

    def give_up(self, *conditions: str) -> None:
        """If any holds."""
        if conditions:
            self.lines.append(f"if {' or '.join(conditions)}: return None")

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.name(function)}({', '.join(arguments)})"

    def size(self, size: Size) -> str:
        operations = ("({} + {})".format, "({} * {})".format, "({} // {})".format)
        return str(sizes.evaluate(size, self.symbols, self.name, *operations))

    def require(self, guards: Iterable[Size]) -> None:
        """That each is at least 0."""
        self.give_up(*(f"{self.size(each)} < 0" for each in guards))

    def attempt(self) -> None:
        """Makes an exception in any of the lines so far a reason to give up."""
        self.enclose(0, "except Exception:", "    return None")

    def enclose(self, start: int, *handlers: str) -> None:
        """Puts the lines from `start` on into a `try`."""
        self.indent(start)
        self.lines[start:] = ["try:", *self.lines[start:], *handlers]

    def indent(self, start: int) -> None:
        """Makes a block of the lines from `start` on."""
        self.lines[start:] = [f"    {line}" for line in self.lines[start:] or ["pass"]]

    def function(self, *parameters: str) -> Callable[..., Any]:
        body = "".join(f"    {line}\n" for line in self.lines)
        namespace = dict(self._values.values())
        exec(compile(f"def call({', '.join(parameters)}):\n{body}", "<ckw call>", "exec"), namespace)
        function: Callable[..., Any] = namespace.pop("call")
        return function


def listed(expressions: Iterable[str]) -> str:
    """As a tuple."""
    return f"({''.join(f'{each}, ' for each in expressions)})"
