"""Follows an author's Python line by line, to see what each line assigns."""

from __future__ import annotations

import contextlib
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy as np

from ckw import errors

PACKAGE = os.path.join(os.path.dirname(errors.__file__), "")
_LIBRARIES = (PACKAGE, os.path.dirname(np.__file__) + os.sep, "<frozen", "<template")
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_COMPREHENSIONS = ("<genexpr>", "<listcomp>")
_MOST_ITEMS = 16  # Of a list or dict of values.

Tracer = Callable[[FrameType, str, Any], Any]


@dataclass(frozen=True)
class SourceLine:
    """`start` is the first line of its `function`."""

    file: str
    number: int
    function: str = field(default="", compare=False)
    start: int = field(default=0, compare=False)

    @staticmethod
    def of(frame: FrameType) -> SourceLine:
        code = frame.f_code
        return SourceLine(code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name, code.co_firstlineno)


def is_users(code: CodeType) -> bool:
    file = code.co_filename
    if file == "<string>" and code.co_name.startswith("__"):  # A method that a dataclass was given.
        return False
    return not file.startswith(_LIBRARIES) and (not file.startswith(_STANDARD) or "-packages" in file)


class Follower:
    """A subclass says which code and values are of interest, and hears of them."""

    def __init__(self) -> None:
        self.visited: list[SourceLine] = []
        self._open: list[FrameType] = []

    def follows(self, frame: FrameType) -> bool:
        raise NotImplementedError

    def state(self, value: Any) -> object:
        """What differs once the value has changed in place. None for a value of no interest."""
        raise NotImplementedError

    def assigned(self, line: SourceLine, name: str, value: Any) -> None:
        raise NotImplementedError

    def called(self, frame: FrameType) -> Tracer | None:
        """Hears of each call of code that it does not follow, and may trace it."""
        return None

    @property
    def frame(self) -> FrameType | None:
        """The innermost that is followed."""
        return self._open[-1] if self._open else None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._call)
        try:
            yield
        finally:
            sys.settrace(before)

    def _values(self, frame: FrameType) -> dict[str, tuple[Any, object]]:
        found: dict[str, tuple[Any, object]] = {}
        for name, value in frame.f_locals.items():
            parts = {name: value} if name.isidentifier() and name.strip("_") else {}
            if parts and type(value) in (list, tuple, dict) and self.state(value) is None:
                items = value.items() if type(value) is dict else enumerate(value)
                parts = {f"{name}[{key!r}]": each for _, (key, each) in zip(range(_MOST_ITEMS), items, strict=False)}
            found |= {label: (x, state) for label, x in parts.items() if (state := self.state(x)) is not None}
        return found

    def _call(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        if not self.follows(frame):
            return self.called(frame)
        self._open.append(frame)
        known, line = self._values(frame), SourceLine.of(frame)

        def step(frame: FrameType, event: str, argument: Any) -> Tracer:
            nonlocal known, line
            before, known = known, self._values(frame)
            for name, (value, state) in known.items():
                if name not in before or before[name][1] != state:
                    self.assigned(line, name, value)
            if event == "line":
                self.visited.append(line := SourceLine.of(frame))
            elif event == "return":
                is_new = self.state(argument) is not None and all(argument is not each for each, _ in known.values())
                if is_new and frame.f_code.co_name not in _COMPREHENSIONS:
                    self.assigned(line, "result", argument)
                self._open.pop()
            return step

        return step
