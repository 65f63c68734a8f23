"""Errors in a fused function. They point at the user's line, and are also of the class that NumPy would raise."""

from __future__ import annotations

import sys
from types import FrameType
from typing import NoReturn

import numpy as np

from ckw.errors import Error, Location, TraceError
from ckw.runtime.guards.purity import is_library

ELSEWHERE = "call it through ckw.on_host, or outside the fused function"


class BadAxisError(TraceError, np.exceptions.AxisError):
    pass


class BadIndexError(TraceError, IndexError):
    pass


class BadValueError(TraceError, ValueError):
    pass


class BadMatrixError(TraceError, np.linalg.LinAlgError):
    pass


class BadTypeError(TraceError, TypeError):
    pass


class BadNumberError(TraceError, OverflowError):
    pass


class BadDivisionError(TraceError, ZeroDivisionError):
    pass


class UnsupportedError(TraceError):
    """NumPy can do it, and a fused function cannot."""


class BeyondDeviceError(TraceError):
    """Python's numbers can do it, and their stand-ins on the device cannot. Unrolling these `loops` may avoid it."""

    loops: frozenset[object] = frozenset()


class BigNumberError(BeyondDeviceError, BadNumberError):
    pass


class OtherTypeError(BeyondDeviceError, BadValueError):
    pass


class BadAttributeError(UnsupportedError, AttributeError):
    pass


MISTAKES = (ValueError, TypeError, IndexError, OverflowError)
_KINDS = (BadAxisError, BadMatrixError, BadIndexError, BadValueError, BadTypeError, BadNumberError)


def is_users(frame: FrameType) -> bool:
    return not is_library(module := frame.f_globals.get("__name__", "")) and module not in ("contextlib", "functools")


def users_line() -> Location:
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_users(frame):
        frame = frame.f_back
    return Location(frame.f_code, frame.f_lasti, frame.f_lineno)


def line_of(error: BaseException) -> Location:
    """The user's line on which it was raised."""
    found, at = None, error.__traceback__
    while at is not None:
        if is_users(at.tb_frame):
            found = Location(at.tb_frame.f_code, at.tb_lasti, at.tb_lineno)
        at = at.tb_next
    return found or users_line()


def unsupported(what: str, remedy: str = "do it outside the fused function") -> NoReturn:
    raise UnsupportedError(f"{what} is not supported inside @ckw.fuse; {remedy}", users_line())


def blamed(what: str, error: Exception) -> Exception:
    """One of `MISTAKES` as an error of ours."""
    if isinstance(error, Error):
        return error
    kind = next(each for each in _KINDS if isinstance(error, each.__bases__[1]))
    return kind(f"{what}: {error}", users_line())


class blame:
    """A `with` block whose mistakes are `blamed`."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, MISTAKES) and not isinstance(error, Error):
            raise blamed(self._what, error) from None
