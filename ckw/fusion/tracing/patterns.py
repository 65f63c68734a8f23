"""A NumPy array that the function made, as a graph. Where it is constant over a few boxes, kernels need not read it."""

from __future__ import annotations

import itertools
import math
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ckw.fusion import graph
from ckw.fusion.graph import DType, GraphNode, shapes
from ckw.fusion.graph.indices import axes
from ckw.fusion.tracing.tape import Literal, Tape
from ckw.ir.types import find_type

_MAX_RUNS = 5  # Along one axis: two boundaries, and a box between them.
_MAX_BOXES = 27
_LEAST_SIZE = 4096  # A smaller array costs nothing to read.


class Inputs(Protocol):
    """What is needed of a trace."""

    tape: Tape

    def scalar(self, register: int, dtype: DType) -> GraphNode: ...

    def capture(self, value: Any) -> GraphNode: ...


def _bits(array: NDArray[Any]) -> NDArray[Any]:
    """With a further axis. Equal bits tell -0.0 from 0.0, and are the same for a NaN."""
    return array[..., None].view(f"u{min(array.itemsize, 8)}")


def _cuts(array: NDArray[Any], axis: int) -> list[int] | None:
    """Where each run of equal slices starts, and where the last ends. None if there are many."""
    bits = np.moveaxis(_bits(array), axis, 0)
    for part in (bits[: 4 * _MAX_RUNS], bits):
        starts = np.flatnonzero((part[1:] != part[:-1]).any(tuple(range(1, part.ndim)))) + 1
        if len(starts) >= _MAX_RUNS:
            return None
    return [0, *starts.tolist(), len(bits)]


def _number(trace: Inputs, value: Any) -> GraphNode:
    """Any but the commonest is passed at run time, so that another value needs no other kernel."""
    if value in (0, 1):
        return graph.const(value, value.dtype)
    return trace.scalar(trace.tape.add(Literal(value), value), value.dtype)


def _all_equal(bits: NDArray[Any]) -> bool:
    return bool((bits.min(0) == bits.max(0)).all() if bits[0].any() else not bits.max())


def uniform(trace: Inputs, array: NDArray[Any]) -> GraphNode | None:
    """None unless it is large and has one value throughout."""
    if (
        array.size < _LEAST_SIZE
        or not array.flags.c_contiguous
        or not array.dtype.isnative
        or not find_type(array.dtype)
    ):
        return None
    bits = _bits(flat := array.reshape(-1))
    if (bits[:: len(bits) // 7] != bits[0]).any() or not _all_equal(bits):
        return None
    return graph.broadcast(_number(trace, flat[0]), array.shape)


def triangular(array: NDArray[Any]) -> GraphNode | None:
    """None unless it is a large matrix with one value up to a diagonal and another beyond it, as a causal mask is."""
    is_plain = array.dtype.isnative and find_type(array.dtype) and array.dtype.kind != "c"
    if not is_plain or array.size < _LEAST_SIZE or array.ndim < 2 or array.size != math.prod(array.shape[-2:]):
        return None
    matrix = array.reshape(array.shape[-2:])
    bits = matrix.view(f"u{array.itemsize}")
    low, high = bits[-1, 0], bits[0, -1]
    diagonal = int((bits[0] == low).sum() - 1 - (bits[1:, 0] != low).sum())
    ends = (max(row + diagonal + 1, 0) for row in range(len(bits)))
    if low == high or 1 in bits.shape:
        return None
    if any((line[:end] != low).any() or (line[end:] != high).any() for line, end in zip(bits, ends, strict=True)):
        return None
    at, below, above = axes(array.shape), matrix[-1, 0], matrix[0, -1]
    is_below = graph.test(array.shape, [at[-2] - at[-1] + diagonal])
    return graph.select(is_below, graph.const(below, array.dtype), graph.const(above, array.dtype))


def pieced(trace: Inputs, array: NDArray[Any]) -> GraphNode:
    """The values that an array has now."""
    if (node := uniform(trace, array) or triangular(array)) is not None:
        return node
    if not array.size or (array.size < _LEAST_SIZE and not _bits(array).any()):
        return graph.const(0, array.dtype, array.shape)
    if array.size < _LEAST_SIZE:
        return trace.capture(array)
    return _boxes(trace, array, array.shape, _MAX_BOXES)


def _boxes(trace: Inputs, part: NDArray[Any], shape: tuple[int, ...], most: int) -> GraphNode:
    """`part` broadcast to the shape, in at most so many pieces."""
    if part.size == 1:
        return graph.broadcast(_number(trace, part.flat[0]), shape)
    found = [(cuts, axis) for axis, size in enumerate(part.shape) if size > 1 and (cuts := _cuts(part, axis))]
    cuts, axis = min(found, key=lambda each: len(each[0]), default=([], 0))
    if not cuts or len(cuts) - 1 > most:
        return graph.broadcast(trace.capture(part), shape)
    node = None
    for start, stop in itertools.pairwise(cuts):
        run = part[(*[slice(None)] * axis, slice(start, start + 1))]
        piece = _boxes(trace, run, shape, most // (len(cuts) - 1))
        inside = graph.test(shape, [axes(shape)[axis] - start])
        node = piece if node is None else graph.select(inside, piece, node, shapes.share(stop - start, stop))
    assert node is not None
    return node
