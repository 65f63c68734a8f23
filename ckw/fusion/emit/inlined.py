"""Runs an implementation, such as a scan's or a sort's, inside a serial stage: each of its grids becomes loops."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from ckw.fusion.emit.epilogue import Prefixed
from ckw.fusion.emit.own_memory import OwnMemory
from ckw.fusion.emit.sized import sized
from ckw.fusion.graph.shapes import c_strides
from ckw.fusion.lowering.schedule import one_core
from ckw.writer.api import KernelWriter, Tensor


class Inlined(Prefixed):
    """The writer, as a device with one core."""

    def __init__(self, w: KernelWriter, prefix: str, memory: OwnMemory) -> None:
        super().__init__(w, prefix, math.inf)
        self.target, self._memory, self._loops = one_core(w.target), memory, contextlib.ExitStack()

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        with self._loops:
            yield

    def grid(self, *counts: Any) -> Any:
        ids = [self._loops.enter_context(self._w.loop(count)) for count in counts]
        return ids if len(ids) > 1 else ids[0]

    def scratch(self, dtype: Any, shape: Any, name: str = "scratch") -> Tensor:
        lengths = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        return sized(self._memory.temporary(name, dtype, lengths), lengths)
