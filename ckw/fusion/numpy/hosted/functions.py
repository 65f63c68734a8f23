"""The functions of `External`s on the host. Each takes the operands' arrays, and returns one for each result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.errors import ArgumentError
from ckw.fusion.numpy.hosted import journal, signatures, templates
from ckw.fusion.numpy.hosted.journal import Journal, Surprise
from ckw.fusion.numpy.hosted.signatures import Answer, Signature
from ckw.fusion.numpy.hosted.templates import Template
from ckw.fusion.tracing.trace import outside_the_trace
from ckw.runtime.caches import Cache

# What has been learnt, by a `HostCall`'s `site`, and by its `case`.
known: Cache[object, Signature] = Cache(1024)


def _differ(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return (a.shape, a.dtype) != (b.shape, b.dtype) or a.tobytes() != b.tobytes()


@dataclass(frozen=True)
class LibraryCall:
    """Of a function that writes and keeps nothing. The template is of the function, its arguments and its keywords."""

    name: str
    call: Template
    takes_out: bool = False

    def into(self, operand: NDArray[Any], out: NDArray[Any]) -> None:
        """For one that `takes_out`, which has one operand and one result."""
        function, args, keywords = templates.fill(self.call, templates.from_arrays([operand]))
        if (returned := function(*args, **keywords, out=out)) is not out:  # NumPy's `ifft2` ignores its `out`.
            out[...] = returned

    def __call__(self, *operands: NDArray[Any]) -> Sequence[Any]:
        function, args, keywords = templates.fill(self.call, templates.from_arrays(operands))
        returned = function(*args, **keywords)
        return returned if isinstance(returned, tuple) else (returned,)


@dataclass(frozen=True)
class HostCall:
    """Of any function. Without an `expected` signature, it is there only to find one.

    `site` is its place in the program, whatever the numbers and lengths there, and `case` has those that are constants.
    `arrays` has the positions of the operands that are not numbers.
    """

    name: str
    call: Template
    site: object
    case: object
    arrays: tuple[int, ...]
    has_effects: bool
    is_ignored: bool  # Nothing looks at what it returns.
    expected: Signature | None = None

    def __call__(self, *operands: NDArray[Any]) -> Sequence[Any]:
        kept = journal.active.get() or Journal()
        given, arrays = self.answer(kept, operands), [operands[at] for at in self.arrays]
        if (expected := self.expected) is None or not expected.allows(given, arrays):
            self.learn(kept, given, operands, self.case in kept.surprises)
            kept.surprises.add(self.case)
            raise Surprise(self.name, kept)
        written = dict(zip(given.written, given.arrays[len(expected.dtypes) :], strict=True))
        return [*given.arrays[: len(expected.dtypes)], *(written.get(at, arrays[at]) for at in expected.written)]

    def answer(self, kept: Journal, operands: Sequence[NDArray[Any]]) -> Answer:
        if not self.has_effects:
            return self.run(operands)
        if (found := kept.recall(self.site)) is None:
            kept.note(self.site, found := self.run(operands))
        return found

    def run(self, operands: Sequence[NDArray[Any]]) -> Answer:
        """The function gets copies, which it may keep or write to."""
        copies, made = [*map(np.copy, operands)], list[Any]()
        function, args, keywords = templates.fill(self.call, templates.from_arrays(copies), made)
        before = templates.contents(made)
        with journal.using(None):
            returned = outside_the_trace(function, *args, **keywords)
        if templates.contents(made) != before:
            raise ArgumentError(
                f"{self.name} has changed a list, dict or variable of the fused function, which cannot follow that; "
                "have it return the new value"
            )
        written = {own: copies[at] for own, at in enumerate(self.arrays) if _differ(copies[at], operands[at])}
        return signatures.answer(self.name, None if self.is_ignored else returned, written)

    def learn(
        self, kept: Journal, given: Answer, operands: Sequence[NDArray[Any]], is_again: bool = False
    ) -> Signature:
        """If it `is_again` in one call, one trace has to serve both this answer and the earlier."""
        found = signatures.signature(given, [operands[at] for at in self.arrays])
        earlier, general = known.get(self.case) or self.expected, known.get(self.site)
        joined = earlier and earlier.joined(found, is_again)
        if joined is None and is_again:
            raise ArgumentError(
                f"{self.name} has returned values of two forms in one loop; "
                "have it return the same number of arrays, with the same number of axes, every time"
            )
        kept.heard.add(self.site)
        known.put(self.site, (general and general.joined(found, False)) or found)
        return known.put(self.case, joined or found)
