"""NumPy's linear algebra that is made of products and sums."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ckw.fusion.graph import shapes
from ckw.fusion.numpy.makers import TABLE as MAKE
from ckw.fusion.numpy.views import rearranged
from ckw.fusion.tracing.array import result, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import static
from ckw.ir.sizes import magnitude


def _cross(a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = rearranged(np.moveaxis, a, axisa, 0), rearranged(np.moveaxis, b, axisb, 0)
    if not {len(a), len(b)} <= {2, 3}:
        raise ValueError("incompatible dimensions for cross product (dimension must be 2 or 3)")

    def component(i: int, j: int) -> Any:
        """A vector of two has no terms for its third."""
        if i < len(a) and j < len(b):
            return a[i] * b[j] - a[j] * b[i] if j < len(a) and i < len(b) else a[i] * b[j]
        return -(a[j] * b[i])

    if len(a) == len(b) == 2:
        return component(0, 1)[...]
    return np.moveaxis(np.stack([component(1, 2), component(2, 0), component(0, 1)], -1), -1, axisc)


def _cross_of_threes(x1: Any, x2: Any, *, axis: Any = -1) -> Any:
    if not all(traced(each).shape[axis] == 3 for each in (x1, x2)):
        raise ValueError("Both input arrays must be (arrays of) 3-dimensional vectors")
    return _cross(x1, x2, axis=axis)


def _cheapest(matrices: Sequence[Any]) -> Any:
    """Their product, bracketed to take the fewest multiplications."""
    sizes = [magnitude(each) for each in (matrices[0].sizes[0], *(x.sizes[1] for x in matrices))]

    @functools.cache
    def plan(start: int, stop: int) -> tuple[int, int]:
        """The cost, and where to cut."""
        cuts = range(start + 1, stop)
        costs = (plan(start, at)[0] + plan(at, stop)[0] + sizes[start] * sizes[at] * sizes[stop] for at in cuts)
        return min(zip(costs, cuts, strict=True), default=(0, stop))

    def product(start: int, stop: int) -> Any:
        cut = plan(start, stop)[1]
        return matrices[start] if cut == stop else np.dot(product(start, cut), product(cut, stop))

    return product(0, len(matrices))


def _multi_dot(arrays: Any, *, out: Any = None) -> Any:
    parts: list[Any] = [traced(each) for each in arrays]
    if len(parts) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(parts) == 2:
        return np.dot(parts[0], parts[1], out)
    first, last = (0 if each.ndim == 1 else slice(None) for each in (parts[0], parts[-1]))
    parts = [np.atleast_2d(parts[0]), *parts[1:-1], parts[-1][:, None] if last == 0 else parts[-1]]
    if any(each.ndim != 2 for each in parts):
        raise ValueError("all but the first and last arrays must have two axes")
    return result(_cheapest(parts)[first, last].node, out)


def _matrix_power(a: Any, n: Any) -> Any:
    if a.ndim < 2 or not shapes.same(a.sizes[-1:], a.sizes[-2:-1]):
        raise ValueError("Last 2 dimensions of the array must be square")
    if not (n := operator.index(n)):
        return np.broadcast_to(MAKE[np.eye](a.shape[-1], dtype=a.dtype), a.shape).copy()
    square, total = np.linalg.inv(a) if n < 0 else a, None
    for place, bit in enumerate(f"{abs(n):b}"[::-1]):
        square = square @ square if place else square
        if bit == "1":
            total = square if total is None else total @ square
    return total


def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    over = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(static(axis), x.ndim)
    rows = np.moveaxis(x, over, range(-len(over), 0))
    rows = rows.reshape(*rows.shape[: x.ndim - len(over)], math.prod(x.shape[each] for each in over))
    norms = np.linalg.norm(rows, ord, -1)
    return np.expand_dims(norms, over) if keepdims else norms


def _outer(x1: Any, x2: Any) -> Any:
    if traced(x1).ndim != 1 or traced(x2).ndim != 1:
        raise ValueError("Input arrays must be one-dimensional")
    return np.outer(x1, x2)


def _matvec(x1: Any, x2: Any, out: Any = None, **options: Any) -> Any:
    return result(np.matmul(x1, traced(x2)[..., None], **options)[..., 0].node, out)


def _vecmat(x1: Any, x2: Any, out: Any = None, **options: Any) -> Any:
    return result(np.matmul(traced(x1).conj()[..., None, :], x2, **options)[..., 0, :].node, out)


_NEWER = {"matvec": _matvec, "vecmat": _vecmat}  # They came with NumPy 2.2.

TABLE: Table = {
    **{getattr(np, name): handler for name, handler in _NEWER.items() if hasattr(np, name)},
    np.cross: _cross,
    np.linalg.cross: _cross_of_threes,
    np.linalg.multi_dot: _multi_dot,
    np.linalg.matrix_power: _matrix_power,
    np.linalg.vector_norm: _vector_norm,
    np.linalg.matrix_norm: lambda x, *, keepdims=False, ord="fro": np.linalg.norm(x, ord, (-2, -1), keepdims),
    np.linalg.outer: _outer,
    np.linalg.matmul: np.matmul,
    np.linalg.tensordot: np.tensordot,
    np.linalg.vecdot: np.vecdot,
    np.linalg.matrix_transpose: np.matrix_transpose,
    np.linalg.diagonal: lambda x, *, offset=0: x.diagonal(offset, -2, -1),
    np.linalg.trace: lambda x, *, offset=0, dtype=None: x.trace(offset, -2, -1, dtype),
}
