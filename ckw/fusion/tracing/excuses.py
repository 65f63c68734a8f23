"""Errors of ours for what other code says when it meets a stand-in, which would mean nothing to the user."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ckw.errors import ArgumentError, Error
from ckw.fusion.mistakes import ELSEWHERE, UnsupportedError, is_users, line_of, unsupported
from ckw.fusion.tracing.array import Traced
from ckw.ir.sizes import UndecidedError
from ckw.runtime.guards.objects import describe
from ckw.runtime.guards.purity import module_of

_CONFUSIONS = (TypeError, ValueError, AttributeError)


def _refuse(function: Any) -> NoReturn:
    public = re.sub(r"\._[a-z]\w*(?=\.)", "", describe(function))
    unsupported(f"giving traced values to {public}", ELSEWHERE)


@contextlib.contextmanager
def in_library(function: Any, has_traced: Callable[[], bool]) -> Iterator[None]:
    """For a call of another library. If it has traced values, then they are why it fails."""
    if isinstance(function, type) and module_of(function).startswith("pandas") and has_traced():
        _refuse(function)  # It would take a stand-in for an array, and fail somewhere else.
    try:
        yield
    except (UnsupportedError, *_CONFUSIONS) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, Error):
            asked = any(frame.f_globals.get("__name__") == Traced.__module__ for frame in frames)
            is_confused = asked and isinstance(error, UnsupportedError)
        else:
            is_confused = has_traced()
        is_ours = module_of(function).startswith("ckw.")
        if not is_confused or is_ours or any(map(is_users, frames)):
            raise
        _refuse(function)


@contextlib.contextmanager
def in_function() -> Iterator[None]:
    """For the whole of a fused function."""
    try:
        yield
    except UndecidedError:
        raise
    except ArgumentError as error:
        if 'File "' not in str(error) and any(is_users(each) for each, _ in traceback.walk_tb(error.__traceback__)):
            error.args = (f"{error}\n{line_of(error)}",)
        raise
    except _CONFUSIONS as error:
        if isinstance(error, Error):
            raise
        if isinstance(error.__cause__, UnsupportedError):  # NumPy rewords what a conversion to a number raises.
            raise error.__cause__ from None
        if not any(word in str(error) for word in ("'Traced'", "type Traced", "got Traced", "a traced array")):
            raise
        reason = f"this needs a traced array's values, which Python cannot have inside @ckw.fuse; {ELSEWHERE}"
        raise UnsupportedError(reason, line_of(error)) from error
