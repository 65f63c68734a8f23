"""Errors of ours for what other code says when it meets a stand-in, which would mean nothing to the user."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from ckw.errors import ArgumentError, Error, Location
from ckw.fusion.mistakes import ELSEWHERE, UnsupportedError, is_users, unsupported
from ckw.fusion.tracing.array import Traced
from ckw.runtime.guards.objects import describe
from ckw.runtime.guards.purity import module_of

_CONFUSIONS = (TypeError, ValueError, AttributeError)


def _users_place(error: BaseException) -> Location | None:
    """The last line of the user's that it passed through."""
    link, found = error.__traceback__, None
    while link is not None:
        if is_users(link.tb_frame):
            found = Location(link.tb_frame.f_code, link.tb_lasti, link.tb_lineno)
        link = link.tb_next
    return found


@contextlib.contextmanager
def in_library(function: Any, has_traced: Callable[[], bool]) -> Iterator[None]:
    """For a call of another library. If it has traced values, then they are why it fails."""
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
        public = re.sub(r"\._[a-z]\w*(?=\.)", "", describe(function))
        unsupported(f"giving traced values to {public}", ELSEWHERE)


@contextlib.contextmanager
def in_function() -> Iterator[None]:
    """For the whole of a fused function."""
    try:
        yield
    except ArgumentError as error:
        if (place := _users_place(error)) is not None and 'File "' not in str(error):
            error.args = (f"{error}\n{place}",)
        raise
    except _CONFUSIONS as error:
        if isinstance(error, Error):
            raise
        if isinstance(error.__cause__, UnsupportedError):  # NumPy rewords what a conversion to a number raises.
            raise error.__cause__ from None
        if not any(word in str(error) for word in ("'Traced'", "type Traced", "got Traced", "a traced array")):
            raise
        reason = f"this needs a traced array's values, which Python cannot have inside @ckw.fuse; {ELSEWHERE}"
        raise UnsupportedError(reason, _users_place(error)) from error
