"""The `with` block that is being traced, so that a value cannot be used after the block that made it."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass

from ckw.errors import Location, TraceError


@dataclass(eq=False)
class Scope:
    kind: str
    location: Location
    loop: Location | None  # That of the innermost loop around it, or of itself if it is one.
    open: bool = True

    def check(self) -> None:
        if not self.open:
            remedy = (
                "store it in a w.scratch() tensor and load it here"
                if self.kind == "stage"
                else "declare `v = w.var(...)` before the block and update it inside with `v += ...` or `v.set(...)`"
            )
            raise TraceError(
                f"this value is used outside the w.{self.kind} block of line {self.location.line} that made it; "
                f"{remedy}"
            )


current: ContextVar[Scope | None] = ContextVar("scope", default=None)
