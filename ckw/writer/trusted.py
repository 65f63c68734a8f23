"""For a generator of kernels that has its own proofs. Nothing here is checked, so it is not for a kernel's author."""

from __future__ import annotations

from collections.abc import Sequence

from ckw.ir import build
from ckw.ir.statements import Assume
from ckw.writer.control import Statements
from ckw.writer.layout import Layout
from ckw.writer.operands import as_index, as_tile
from ckw.writer.tensor import Tensor
from ckw.writer.tile import TileLike


def window(whole: Tensor, shape: Sequence[TileLike], strides: Sequence[TileLike], offset: TileLike) -> Tensor:
    """Like `as_strided`, but its numbers may be the device's own, and nothing keeps it inside the tensor."""
    sizes, steps, (start,) = (
        tuple(as_index(each, "a window's size, stride or offset").row(0) for each in numbers)
        for numbers in (shape, strides, [offset])
    )
    view = Tensor(
        whole._recorder, whole.buffer, whole._type, Layout(sizes, steps, build.add(whole.layout.offset, start))
    )
    view._is_view = True
    return view


def assume(w: Statements, condition: TileLike) -> None:
    """A fact for the simplifier, for the rest of the block."""
    w._recorder.emit(Assume(as_tile(condition).row(0)))
