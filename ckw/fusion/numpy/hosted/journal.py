"""The answers that functions on the host have given in one call of a fused function.

A call may run its first steps more than once, as it learns what those functions return. Each function still runs once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from ckw.errors import ArgumentError
from ckw.fusion.numpy.hosted.signatures import Answer

T = TypeVar("T")

_MOST_BYTES, _BYTES_EACH = 2**27, 2**9


class Journal:
    def __init__(self) -> None:
        self._entries: list[tuple[object, Answer]] = []
        self._next = self._bytes = 0
        self._is_whole = True
        self.surprises: set[object] = set()
        self.heard: set[object] = set()  # The sites whose signatures have been learnt in this call.
        self.trusts = True  # Whether a trace may use what earlier calls have learnt.
        self.trusted: str | None = None  # A function for which it has.
        self.is_always_traced = False  # Whether the fused function is known to be traced on every call.
        self.doubt: str | None = None  # What its latest trace has done that must not happen twice.

    def rewind(self) -> None:
        """The steps are about to run from the start."""
        if not self._is_whole:
            raise ArgumentError(
                "a function on the host has returned something of a new form, too late to trace this call again; "
                "nothing has been written, and the next call will know the form"
            )
        self._next = 0

    def recall(self, site: object) -> Answer | None:
        """The next answer from this place in the program. A run of fewer steps may pass others by."""
        for at in range(self._next, len(self._entries)):
            if self._entries[at][0] == site:
                self._next = at + 1
                return self._entries[at][1]
        return None

    def note(self, site: object, answer: Answer) -> None:
        self._bytes += _BYTES_EACH + sum(each.nbytes for each in answer.arrays)
        if self._entries and self._bytes > _MOST_BYTES:
            self._is_whole = False
        else:
            self._entries.append((site, answer))
        self._next = len(self._entries)


class Surprise(BaseException):
    """A function has returned what the trace did not expect. The call has written nothing, and can be traced again."""

    def __init__(self, name: str, journal: Journal) -> None:
        super().__init__(name)
        self.name, self.journal = name, journal


active: ContextVar[Journal | None] = ContextVar("journal", default=None)


@contextlib.contextmanager
def using(journal: Journal | None) -> Iterator[None]:
    token = active.set(journal)
    try:
        yield
    finally:
        active.reset(token)


@contextlib.contextmanager
def kept() -> Iterator[Journal]:
    """The current one, or else a new one for this block."""
    with using(found := active.get() or Journal()):
        yield found


def again(surprise: Surprise, call: Callable[[], T]) -> T:
    """Repeats the call, which must trace its function anew, until nothing surprises it."""
    while True:
        if (doubt := surprise.journal.doubt) is not None:
            raise ArgumentError(
                f"{surprise.name} has returned something of a new form, and the call cannot be traced again, because "
                f"it {doubt}; do that outside the fused function, or on the host"
            ) from None
        try:
            with using(surprise.journal):
                return call()
        except Surprise as later:
            surprise = later


def calmly(call: Callable[[], T]) -> T:
    """Makes a call that traces its function anew each time, until nothing surprises it."""
    try:
        with kept():
            return call()
    except Surprise as surprise:
        return again(surprise, call)
