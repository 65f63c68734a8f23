"""The writer's tensors behind a program's buffers. Temporaries that are never alive together share scratch."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from ckw.fusion.graph import DType
from ckw.fusion.lowering.nests import Allocation, Place, typical
from ckw.ir.sizes import Size, proven, symbols
from ckw.writer import api as tiles
from ckw.writer.api import KernelWriter, Tensor
from ckw.writer.operands import as_tile
from ckw.writer.trusted import window


def _fit(buffer: Allocation, block: list[Allocation]) -> int:
    return -abs(max(typical(each.span) for each in block) - typical(buffer.span))


class Work(Protocol):
    """That of one stage."""

    @property
    def reads(self) -> list[Allocation]: ...
    @property
    def writes(self) -> list[Allocation]: ...


def share_scratch(nests: Sequence[Work]) -> list[list[Allocation]]:
    """Groups of temporaries that can take turns in one block.

    What follows from constants alone keeps its block, so that the runtime can cache it.
    """
    last_use = {buffer: at for at, nest in enumerate(nests) for buffer in nest.reads + nest.writes}
    blocks: list[list[Allocation]] = []
    free: dict[DType, list[list[Allocation]]] = {}
    home: dict[Allocation, list[Allocation]] = {}
    lasting: set[Allocation] = set()
    for at, nest in enumerate(nests):
        if nest.reads and all(each.constant or each in lasting for each in nest.reads):
            lasting.update(nest.writes)
        for buffer in nest.writes + nest.reads:  # A variable may be read though it was never written.
            if buffer.slot is None and buffer not in home:
                spare = [] if buffer in lasting else free.setdefault(buffer.dtype, [])
                spare.sort(key=functools.partial(_fit, buffer))
                if not spare:
                    blocks.append([])
                home[buffer] = spare.pop() if spare else blocks[-1]
                home[buffer].append(buffer)
        for buffer in dict.fromkeys(nest.reads + nest.writes):
            if buffer in home and last_use[buffer] == at and buffer not in lasting:
                free[buffer.dtype].append(home[buffer])
    return blocks


def _largest(sizes: Sequence[Size]) -> Any:
    rivals = [size for size in dict.fromkeys(sizes) if not any(x != size and proven(x - size) for x in sizes)]
    return functools.reduce(tiles.maximum, rivals)


def _forms(numbers: Iterable[Any]) -> list[object]:
    """They are equal for a size and for the tile that it becomes."""
    return [as_tile(each).row(0).poly for each in numbers]


class Memory:
    """A buffer is one of the kernel's `tensors`, or `scratch`, or inside a serial stage, one of its `registers`."""

    def __init__(
        self, w: KernelWriter, tensors: Sequence[Tensor], scalars: Sequence[Any], blocks: list[list[Allocation]]
    ) -> None:
        self.scalars, self.tensors = scalars, tensors
        self.registers: dict[Allocation, Any] = {}
        self.scratch: dict[Allocation, Tensor] = {}
        self._views: dict[Place, Tensor] = {}
        for block in blocks:
            scratch = w.scratch(block[0].dtype, _largest([each.span for each in block]), name=block[0].name)
            self.scratch |= dict.fromkeys(block, scratch)

    def whole(self, buffer: Allocation) -> Tensor:
        return self.scratch[buffer] if buffer in self.scratch or buffer.slot is None else self.tensors[buffer.slot]

    def tensor(self, place: Place, shift: Any = None) -> Tensor:
        """With a `shift`, which only the device may know, it starts so much further on and is not checked."""
        if shift is not None:
            return window(
                self.whole(place.buffer), place.shape, place.strides, shift + (place.offset - place.buffer.lead)
            )
        if place not in self._views:
            self._views[place] = self._view(place)
        return self._views[place]

    def _view(self, place: Place) -> Tensor:
        buffer, shape = place.buffer, list(place.shape)
        whole = self.whole(buffer)
        own = (*whole.shape, *map(whole.stride, range(whole.ndim)), buffer.lead)
        if _forms(own) == _forms((*shape, *place.strides, place.offset)):
            return whole
        if shape == [buffer.span] and not whole.contiguous and any(each.lo < 1 for each in symbols(shape)):
            shape = [tiles.minimum(whole.size, 1) * buffer.span]  # An empty array spans nothing, whatever its strides.
        return whole.as_strided(shape, place.strides, place.offset - buffer.lead)

    def flat(self, buffer: Allocation) -> Tensor:
        return self.tensor(Place(buffer, (buffer.span,), (1,)))
