"""`ckw.reindex`, of which indexing is a special case."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion import graph
from ckw.fusion.graph import INT64, GraphNode, Shape
from ckw.fusion.graph.indices import Index, as_index, axes, axis_vars
from ckw.fusion.graph.inverse import inside
from ckw.fusion.mistakes import blame
from ckw.fusion.numpy.coordinates import Coordinate, term
from ckw.fusion.numpy.indexing import gather
from ckw.fusion.numpy.lengths import as_shape, size_operand
from ckw.fusion.numpy.views import broadcast_to
from ckw.fusion.tracing.array import Traced, array, node_of, traced
from ckw.fusion.tracing.trace import active


def reindex(x: Any, shape: Sequence[int], function: Callable[..., Any], fill: Any = 0) -> Any:
    """The array of `shape` whose element `(i, j, ...)` is `x[function(i, j, ...)]`, or `fill` if that is outside `x`.

    Coordinates add and subtract, take `*`, `//` and `%` with ints, and `np.minimum`, `np.maximum`, `np.clip` and
    `abs`. The function may also return ints, or integer arrays that broadcast against `shape`. Negative coordinates
    are outside. In a fused function nothing is copied; elsewhere NumPy computes the same result.

    >>> reindex(np.array([1, 2, 3]), (3, 2), lambda i, tap: i + tap - 1)
    array([[0, 1],
           [1, 2],
           [2, 3]])
    """
    tracing = active.get() is not None
    x = traced(x) if tracing else np.asarray(x)
    with blame("ckw.reindex"):
        size: Any = as_shape(shape) if tracing else np.broadcast_shapes(shape)
        found = function(*(map(Coordinate, axes(size)) if tracing else np.indices(size, sparse=True)))
        found = found if isinstance(found, tuple | list) else (found,)
        if len(found) != x.ndim:
            own = x.sizes if tracing else x.shape
            raise ArgumentError(
                f"reindex needs {x.ndim} coordinates for shape {own}, and the function gave {len(found)}"
            )
        return _traced_reindex(x, size, found, fill) if tracing else _numpy_reindex(x, size, found, fill)


def _numpy_reindex(x: Any, shape: tuple[int, ...], coordinates: Sequence[Any], fill: Any) -> Any:
    spread = [np.broadcast_to(each, shape) for each in coordinates]
    wanted = np.ones(shape, bool)
    for at, size in zip(spread, x.shape, strict=True):
        wanted &= (at >= 0) & (at < size)
    values = np.full(shape, fill, x.dtype)
    values[wanted] = x[tuple(at[wanted] for at in spread)]
    return values


def _traced_reindex(x: Traced, shape: Shape, found: Sequence[Any], fill: Any) -> Traced:
    coordinates: list[Index | GraphNode] = []
    tests = []
    for each, size in zip(found, x.sizes, strict=True):
        if (plain := term(each)) is not None:
            index = as_index(plain)
            if not index.vars <= {*axis_vars(shape)}:
                raise ValueError("a coordinate belongs to another reindex")
            coordinates.append(index)
            tests.append(inside((size,), shape, [index]))
        else:
            at: Any = broadcast_to(traced(each).astype(INT64, casting="same_kind"), shape)
            coordinates.append(node_of(at))
            tests.append(node_of((at >= 0) & (at < size_operand(size))))
    node, filler = gather(x, shape, coordinates), node_of(fill, x.dtype)
    if filler.shape:
        raise ValueError(f"fill must be one value, but has shape {filler.shape}")
    for test in tests:
        node = graph.select(test, node, filler)
    return array(node)
