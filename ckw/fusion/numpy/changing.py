"""Indices, bounds and lengths that change within a call. What their ranges leave open is settled as it runs."""

from __future__ import annotations

from ckw.fusion.graph.indices import Index, as_index, maximum, minimum
from ckw.fusion.mistakes import BadIndexError, BadValueError
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size, prefer


def _from_start(at: Size, size: Size) -> Index:
    """`at + size if at < 0 else at`"""
    return as_index(at) + (maximum(as_index(-at), 0) - maximum(as_index(-at - 1), 0)) * size


def position(at: Size, size: Size, axis: int) -> Size:
    flow, message = current().flow, f"an index is out of bounds for axis {axis}"
    message += f" with size {size}" * isinstance(size, int)
    if (rises := prefer(at)) or prefer(-1 - at):
        flow.require([size - 1 - at] if rises else [at + size], BadIndexError, message)
        return at if rises else at + size
    flow.require([at + size, size - 1 - at], BadIndexError, message)
    return flow.let(maximum(minimum(_from_start(at, size), size - 1), 0), 0, flow.larger(size - 1, 0))


def clamped(at: Size, size: Size, low: Size, high: Size) -> Size:
    """A slice's bound."""
    flow = current().flow
    if prefer(at):
        return flow.smaller(at, high)
    if prefer(-1 - at):
        return flow.larger(at + size, low)
    assert isinstance(low, int)
    return flow.let(maximum(minimum(_from_start(at, size), high), low), low, high)


def positive(size: Size, message: str, least: int = 1) -> Size:
    """The call fails wherever it is less."""
    current().flow.require([size - least], BadValueError, message)
    return current().flow.larger(size, least)
