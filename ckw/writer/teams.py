"""Work-groups of a CPU that wait for each other inside a stage. It is for a generator of kernels, not for an author.

OpenCL does not promise that two groups ever run at the same time. So only those that have started are *members*, and
they must do the work of the others too. Each is a thread, which the system will go on running.
"""

from __future__ import annotations

import numpy as np

from ckw.errors import Location
from ckw.ir.statements import Intrinsic, Pointer, Value
from ckw.ir.types import I32
from ckw.writer.operands import as_index, as_tile
from ckw.writer.tile import Tile, TileLike
from ckw.writer.ufunc import cast
from ckw.writer.variable import Var
from ckw.writer.writer import KernelWriter

_PITCH = 32  # Between the counts of two members. A processor fetches cache lines in pairs.


class Roll:
    """Declares a stage, which must come before the one that has the team. The target must have `teams`."""

    member: Tile
    members: Tile

    def __init__(self, w: KernelWriter, name: str, most: int) -> None:
        self._w, self.most = w, most
        self._counts = w.scratch(np.int32, _PITCH * (1 + most), "roll")
        with w.stage(name):
            w.grid(1)
            self._counts.store(np.zeros(2, np.int32), 0)
            with w.loop(most) as member:
                self._counts.store(np.int32(0), _PITCH * (1 + member))

    def _call(self, helper: str, start: int, *numbers: TileLike) -> None:
        pointer = Pointer(self._counts.buffer, as_index(start, "a place").row(0), True)
        parts = (x.storage[0] if isinstance(x, Var) else Value(cast(as_tile(x), I32).row(0), 1) for x in numbers)
        self._w._recorder.emit(Intrinsic((pointer, *parts), Location.here(), helper, I32, 1, folder="teams"))

    def join(self, patience: int) -> None:
        """Starts the stage. A group that has not come after so many polls, of about 0.2 us each, has nothing to do."""
        w = self._w
        w.groups(self.most)
        w.items(1)
        member, members = w.var(np.int32(0)), w.var(np.int32(0))
        self._call("join", 0, self.most, patience, member, members)
        with w.if_(member >= members):
            w.return_()
        # This changes nothing, but shows their ranges.
        self.member = as_index(np.clip(member[...], 0, self.most - 1), "a member")
        self.members = as_index(np.clip(members[...], 1, self.most), "a count")

    def meet(self) -> None:
        """Waits for every member, and sees all that they have written."""
        self._call("meet", _PITCH, _PITCH, self.member, self.members)
