"""The writer's tensors behind a program's buffers. Temporaries that are never alive together share scratch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckw.fusion.graph import DType
from ckw.fusion.graph.indices import Index, Var
from ckw.fusion.lowering.nests import Buffer, Nest, Place
from ckw.writer.api import KernelWriter, Tensor


def share_scratch(nests: Sequence[Nest]) -> list[list[Buffer]]:
    """Groups of temporaries that can take turns in one block.

    What follows from constants alone keeps its block, so that the runtime can cache it.
    """
    last_use = {buffer: at for at, nest in enumerate(nests) for buffer in nest.reads + nest.writes}
    blocks: list[list[Buffer]] = []
    free: dict[DType, list[list[Buffer]]] = {}
    home: dict[Buffer, list[Buffer]] = {}
    lasting: set[Buffer] = set()
    for at, nest in enumerate(nests):
        if nest.reads and all(each.constant or each in lasting for each in nest.reads):
            lasting.update(nest.writes)
        for buffer in nest.writes:
            if buffer.slot is None and buffer not in home:
                spare = [] if buffer in lasting else free.setdefault(buffer.dtype, [])
                spare.sort(key=lambda block, size=buffer.span: -abs(max(each.span for each in block) - size))  # type: ignore[misc]
                if not spare:
                    blocks.append([])
                home[buffer] = spare.pop() if spare else blocks[-1]
                home[buffer].append(buffer)
        for buffer in dict.fromkeys(nest.reads + nest.writes):
            if buffer in home and last_use[buffer] == at and buffer not in lasting:
                free[buffer.dtype].append(home[buffer])
    return blocks


class Memory:
    """`arguments` are the kernel's tensors and then its `scalars`."""

    def __init__(
        self, w: KernelWriter, tensors: Sequence[Tensor], scalars: Sequence[Any], blocks: list[list[Buffer]]
    ) -> None:
        self.scalars, self._tensors = scalars, tensors
        self._scratch: dict[Buffer, Tensor] = {}
        for block in blocks:
            scratch = w.scratch(block[0].dtype, max(each.span for each in block), name=block[0].name)
            self._scratch |= dict.fromkeys(block, scratch)

    def tensor(self, place: Place) -> Tensor:
        buffer = place.buffer
        whole = self._scratch[buffer] if buffer.slot is None else self._tensors[buffer.slot]
        layout = whole.shape, tuple(map(whole.stride, range(whole.ndim))), buffer.lead
        if layout == (place.shape, place.strides, place.offset):
            return whole
        return whole.as_strided(place.shape, place.strides, place.offset - buffer.lead)

    def flat(self, buffer: Buffer) -> Tensor:
        return self.tensor(Place(buffer, (buffer.span,), (1,)))

    def over(self, buffer: Buffer, at: Index, variables: Sequence[Var]) -> Tensor:
        """A view with one axis for each variable of a linear address."""
        shape, strides = tuple(var.size for var in variables), tuple(at.terms.get(var, 0) for var in variables)
        return self.tensor(Place(buffer, shape, strides, at.constant))
