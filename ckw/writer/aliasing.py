"""Finds the inputs that may be the very same array as an output, with no copy made first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckw.ir import poly
from ckw.ir.node import Node
from ckw.ir.statements import Buffer

# For each axis of the tensor, where a dense tile starts and how far it reaches.
Box = tuple[tuple[Node, int], ...]


@dataclass
class _Use:
    box: Box | None  # None unless every access has the same one.
    last_read: int = -1
    first_write: int | None = None


class Footprints:
    def __init__(self) -> None:
        self._uses: dict[Buffer, _Use] = {}
        self._clock = 0

    def record(self, buffer: Buffer, box: Box | None, writes: bool) -> None:
        self._clock += 1
        use = self._uses.setdefault(buffer, _Use(box))
        if use.box != box:
            use.box = None
        if not writes:
            use.last_read = self._clock
        elif use.first_write is None:
            use.first_write = self._clock

    def in_place(self, ids: Sequence[Node]) -> frozenset[tuple[Buffer, Buffer]]:
        """Each work-item must touch one box, which no other does, and read it before writing it."""
        own = {
            buffer: use for buffer, use in self._uses.items() if buffer.argument is not None and _is_own(use.box, ids)
        }
        return frozenset(
            (source, target)
            for target, written in own.items()
            if written.first_write is not None
            for source, read in own.items()
            if read.first_write is None and read.box == written.box and read.last_read < written.first_write
        )


def _is_own(box: Box | None, ids: Sequence[Node]) -> bool:
    if box is None:
        return False
    moving = [(start.poly, extent) for start, extent in box if poly.as_constant(start.poly) is None]
    ids = [each for each in ids if each.lo != each.hi]
    tiled = [any(terms == poly.scale(each.poly, extent) for terms, extent in moving) for each in ids]
    return all(tiled)
