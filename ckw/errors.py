"""Every exception that ckw raises on purpose, and how one finds the author's line."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import os
import sys
from dataclasses import dataclass
from types import CodeType, FrameType

_PACKAGE = os.path.dirname(__file__)
_OWN_FILES = (
    __file__,
    contextlib.__file__,
    *(os.path.join(_PACKAGE, layer, "") for layer in ("ir", "cl", "writer", "runtime")),
)


def author_frame() -> FrameType:
    """The innermost frame that belongs to a kernel's author and not to the writer."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame = frame.f_back
    return frame


@dataclass(frozen=True)
class Location:
    """One instruction of the author's program."""

    code: CodeType
    instruction: int
    line: int

    @staticmethod
    def here() -> Location:
        frame = author_frame()
        return Location(frame.f_code, frame.f_lasti, frame.f_lineno)

    def __str__(self) -> str:
        heading = f'  File "{self.code.co_filename}", line {self.line}'
        text = linecache.getline(self.code.co_filename, self.line).rstrip()
        if not text:
            return heading
        shown = f"{heading}\n    {text.lstrip()}"
        first, last, start, stop = next(itertools.islice(self.code.co_positions(), self.instruction // 2, None))
        if first != last or start is None or stop is None or not text.isascii():
            return shown
        indent = len(text) - len(text.lstrip())
        return f"{shown}\n    {' ' * (start - indent)}{'^' * (stop - start)}"


class Error(Exception):
    """The base of all ckw's exceptions."""


class TraceError(Error):
    """A mistake in a kernel. The message ends with the author's file, line and source text."""

    def __init__(self, reason: str, location: Location | None = None) -> None:
        self.reason = reason
        super().__init__(f"{reason}\n{location or Location.here()}")

    def __reduce__(self) -> tuple[object, ...]:
        # The location is already part of the text, and must not be looked up again in another process.
        return Exception.__new__, (type(self), *self.args), self.__dict__


class RequirementError(TraceError):
    """A `w.require` does not hold."""

    is_final = False  # Part of the call has run, so it must not be tried another way.


class ArgumentError(Error, ValueError):
    """A call's arguments or options do not fit."""


class LimitError(Error):
    """The device lacks a feature, or has too little of a resource."""


class BuildError(Error):
    """The driver rejected the source."""


class DeviceError(Error):
    """There is no usable OpenCL device, or the driver failed."""
