"""Runs an implementation, such as a scan's or a sort's, inside a serial stage: each of its grids becomes loops."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ckw.fusion.emit.epilogue import Prefixed
from ckw.fusion.emit.own_memory import OwnMemory
from ckw.fusion.emit.sized import sized
from ckw.fusion.lowering.blocks import ONE_CORE
from ckw.ir.sizes import plain
from ckw.writer.api import KernelWriter, Tensor


class Inlined(Prefixed):
    """The writer, for a CPU with one core."""

    def __init__(self, w: KernelWriter, prefix: str, memory: OwnMemory) -> None:
        super().__init__(w, prefix, math.inf)
        self.target = replace(w.target, paths=ONE_CORE.paths, compute_units=1)
        self._memory, self._loops = memory, contextlib.ExitStack()

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        with self._loops:
            yield

    def grid(self, *counts: Any) -> Any:
        ids = [self._loops.enter_context(self._w.loop(count)) for count in counts]
        return ids if len(ids) > 1 else ids[0]

    groups = grid

    def items(self, count: int) -> int:
        assert count == 1
        return 0

    def scratch(self, dtype: Any, shape: Any, name: str = "scratch") -> Tensor:
        lengths = tuple(map(plain, shape if isinstance(shape, tuple | list) else (shape,)))
        place = self._memory.temporary(name, np.dtype(dtype), lengths)
        return sized(self._memory.tensor(place), lengths, place.strides)
