"""A crew of several work-items, which all follow the same loops and branches, and all keep every scalar."""

from __future__ import annotations

from collections.abc import Iterable

from ckw.fusion import graph
from ckw.fusion.emit.crews import Crew
from ckw.fusion.emit.frames import LoopFrame
from ckw.fusion.emit.own_memory import OwnMemory
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.lowering.code import Swap
from ckw.fusion.lowering.nests import Allocation
from ckw.writer.api import KernelWriter, Tensor


class Together(Crew):
    """They wait only where one may need what another has touched."""

    def __init__(self, w: KernelWriter, name: str, memory: OwnMemory, status: Tensor | None) -> None:
        super().__init__(w, name, memory, status)
        # Since the last barrier: (buffer, whether it was written, whether by the leader alone).
        self._touched: set[tuple[Allocation, bool, bool]] = set()

    def _barrier(self) -> None:
        raise NotImplementedError

    def touch(self, reads: Iterable[Allocation], writes: Iterable[Allocation], is_alone: bool) -> None:
        """Comes before the work that reads and writes these."""
        pairs = [*((each, False) for each in reads), *((each, True) for each in writes)]
        new = {(buffer, written, is_alone) for buffer, written in pairs if buffer not in self.memory.registers}
        if any(a[0] is b[0] and (a[1] or b[1]) and not (a[2] and b[2]) for a in new for b in self._touched):
            self.meet()
        self._touched |= new

    def meet(self) -> None:
        if self._touched:
            self._barrier()
            self._touched = set()

    def frame(self, node: GraphNode) -> LoopFrame:
        self.touch((each.arg for each in graph.postorder([node]) if each.op is MicroOp.LOAD), (), False)
        return super().frame(node)

    def swap(self, swap: Swap) -> None:
        self.meet()
        super().swap(swap)

    def fail(self, number: int) -> None:
        self._barrier()  # Each has read the status by now.
        super().fail(number)

    def finish(self) -> None:
        if self.memory.lasting:
            self._barrier()
        super().finish()
