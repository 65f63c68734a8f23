"""Indices, bounds and lengths that change within a call. What their ranges leave open is settled as it runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckw.fusion.graph.indices import as_index, maximum, minimum
from ckw.fusion.mistakes import BadIndexError, BadValueError
from ckw.fusion.tracing.array import array, node_of
from ckw.fusion.tracing.numbers import as_number
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size, prefer


def _inside(at: Size, size: Size, low: int, high: Size) -> Size:
    """`at + size if at < 0 else at`, or the nearer of these bounds."""
    flow = current().flow
    if (node := flow.data(at)) is None:
        counted = as_index(at) + (maximum(as_index(-at), 0) - maximum(as_index(-at - 1), 0)) * size
        return flow.let(maximum(minimum(counted, high), low), low, high)
    given: Any = array(node)
    wrapped = np.where(given < 0, given + as_number(size), given)
    return flow.size(node_of(np.maximum(np.minimum(wrapped, as_number(high)), low)), low, high)


def position(at: Size, size: Size, axis: int) -> Size:
    flow, message = current().flow, f"an index is out of bounds for axis {axis}"
    message += f" with size {size}" * isinstance(size, int)
    if (rises := prefer(at)) or prefer(-1 - at):
        flow.require([size - 1 - at] if rises else [at + size], BadIndexError, message)
        return at if rises else at + size
    flow.require([at + size, size - 1 - at], BadIndexError, message)
    return _inside(at, size, 0, flow.larger(size - 1, 0))


def clamped(at: Size, size: Size, low: Size, high: Size) -> Size:
    """A slice's bound."""
    flow = current().flow
    if prefer(at):
        return flow.smaller(at, high)
    if prefer(-1 - at):
        return flow.larger(at + size, low)
    assert isinstance(low, int)
    return _inside(at, size, low, high)


def positive(size: Size, message: str, least: int = 1) -> Size:
    """The call fails wherever it is less."""
    current().flow.require([size - least], BadValueError, message)
    return current().flow.larger(size, least)
