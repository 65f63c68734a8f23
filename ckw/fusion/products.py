"""NumPy's products. Those that are large matrix products go to the matmul operator, and the rest are sums."""

from __future__ import annotations

import math
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ckw.fusion import graph
from ckw.fusion.array import FUNCTIONS, Traced, array, implements, node_of, result, supported, traced
from ckw.fusion.graph import DType, Node, Op
from ckw.fusion.index import Index, axes
from ckw.fusion.mistakes import unsupported
from ckw.fusion.numbers import static
from ckw.fusion.shaping import stand_in, view_by
from ckw.fusion.trace import current

# The registered operators by name. That of "matmul" serves `@`.
OPERATORS: dict[str, Any] = {}

# With fewer terms than this, a product gains nothing from tiles.
_LEAST_DEPTH = 16

Labels = Sequence[Any]


def _is_expanded(x: Traced) -> bool:
    """Whether it is larger than anything that it comes from, as windows are, and so had better not be stored."""
    return all(each.size < x.size for each in graph.postorder([x.node]) if each.op in (Op.INPUT, Op.CALL))


def _as_matmul(operands: Sequence[Traced], labels: Sequence[Labels], output: Labels, dtype: DType) -> Node | None:
    if len(operands) != 2 or "matmul" not in OPERATORS or current().defining or any(map(_is_expanded, operands)):
        return None
    left, right = (dict(zip(names, x.shape, strict=True)) for names, x in zip(labels, operands, strict=True))
    sizes, shared = left | right, [name for name in left if name in right]
    batch, depth = ([name for name in shared if (name in output) == kept] for kept in (True, False))
    rows, columns = ([name for name in side if name not in shared] for side in (left, right))
    m, k, n = (math.prod(sizes[name] for name in group) for group in (rows, depth, columns))
    plain = len(left) + len(right) == sum(map(len, labels)) and all(left[name] == right[name] for name in shared)
    if not (plain and rows and columns) or len(batch + rows + columns) != len(output) or k < _LEAST_DEPTH:
        return None
    orders = (batch + rows + depth, batch + depth + columns)
    a, b = (
        x.astype(dtype).transpose([[*names].index(name) for name in order]).reshape(*(sizes[x] for x in batch), *matrix)
        for x, names, order, matrix in zip(operands, labels, orders, ((m, k), (k, n)), strict=True)
    )
    order = batch + rows + columns
    return node_of((a @ b).reshape([sizes[name] for name in order]).transpose([order.index(name) for name in output]))


def contract(operands: Sequence[Traced], labels: Sequence[Labels], output: Labels, dtype: Any = None) -> Node:
    """Reindex, multiply, sum. An axis of size 1 broadcasts."""
    sizes: dict[Any, int] = {}
    for x, names in zip(operands, labels, strict=True):
        for name, size in zip(names, x.shape, strict=True):
            if size != 1 and sizes.get(name, 1) not in (1, size):
                raise ValueError(
                    f"shapes {', '.join(str(each.shape) for each in operands)} do not fit: {sizes[name]} is not {size}"
                )
            sizes[name] = size if size != 1 else sizes.get(name, 1)
    order = [*output, *(name for name in sizes if name not in output)]
    shape = tuple(sizes[name] for name in order)
    at = dict(zip(order, axes(shape), strict=True))
    final = supported(np.result_type(*(x.dtype for x in operands)) if dtype is None else dtype)
    if (product := _as_matmul(operands, labels, output, final)) is not None:
        return product
    factors = [
        graph.reindex(
            graph.cast(node_of(x, final), graph.accumulator(final)),
            shape,
            [at[name] if size != 1 else Index() for name, size in zip(names, x.shape, strict=True)],
        )
        for x, names in zip(operands, labels, strict=True)
    ]
    return graph.cast(graph.reduce("sum", graph.combine("prod", factors), range(len(output), len(order))), final)


@implements(np.einsum)
def _einsum(subscripts: Any, *arrays: Any, out: Any = None, dtype: Any = None, optimize: Any = False) -> Traced:
    if not isinstance(subscripts, str):
        unsupported("np.einsum with lists of axes", "give the subscripts as a string")
    operands = [traced(each) for each in arrays]
    np.einsum(subscripts, *(np.ones((1,) * x.ndim) for x in operands))  # NumPy judges the subscripts.
    inputs, arrow, wanted = subscripts.replace(" ", "").partition("->")

    def spelled(term: str, rank: int) -> list[Any]:
        before, dots, after = term.partition("...")
        return [*before, *(range(len(before + after) - rank, 0) if dots else ()), *after]

    labels = [spelled(term, x.ndim) for term, x in zip(inputs.split(","), operands, strict=True)]
    counts = Counter(name for names in labels for name in names)
    wanted = wanted if arrow else "..." + "".join(x for x in sorted(string.ascii_letters) if counts[x] == 1)
    rank = len(wanted.replace(".", "")) + sum(isinstance(name, int) for name in counts)
    output = spelled(wanted, rank)
    if optimize and len(operands) > 2:
        dtype = np.result_type(*(x.dtype for x in operands)) if dtype is None else dtype
        for group in np.einsum_path(subscripts, *(stand_in(x.shape) for x in operands), optimize=optimize)[0][1:-1]:
            taken = [operands.pop(at) for at in sorted(group, reverse=True)]
            names = [labels.pop(at) for at in sorted(group, reverse=True)]
            kept = [
                x for x in counts if any(x in each for each in names) and any(x in each for each in (output, *labels))
            ]
            operands.append(array(contract(taken, names, kept, dtype)))
            labels.append(kept)
    return result(contract(operands, labels, output, dtype), out)


@implements(np.matmul)
def _matmul(a: Any, b: Any, out: Any = None, dtype: Any = None) -> Traced:
    a, b = traced(a), traced(b)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"shapes {a.shape} and {b.shape} do not fit (n?,k),(k,m?)->(n?,m?)")
    batch = range(-len(np.broadcast_shapes(a.shape[:-2], b.shape[:-2])), 0)
    final = supported(np.result_type(a.dtype, b.dtype) if dtype is None else dtype)
    if "matmul" in OPERATORS and "matmul" not in current().defining:
        return result(OPERATORS["matmul"](a.astype(final), b.astype(final)).node, out)
    left, right = [*range(2 - a.ndim, 0), "n", "k"][-a.ndim :], [*range(2 - b.ndim, 0), *"km"[: b.ndim]]
    return result(contract([a, b], [left, right], [*batch, *"n" * (a.ndim > 1), *"m" * (b.ndim > 1)], final), out)


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Traced:
    a, b, axes = traced(a), traced(b), static(axes)
    pairs = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int) else axes
    left, right = (normalize_axis_tuple(each, x.ndim) for each, x in zip(pairs, (a, b), strict=True))
    if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
        raise ValueError(f"shapes {a.shape} and {b.shape} are not aligned on axes {left} and {right}")
    labels = [left[right.index(axis)] if axis in right else a.ndim + axis for axis in range(b.ndim)]
    return array(contract([a, b], [range(a.ndim), labels], [x for x in (*range(a.ndim), *labels) if x not in left]))


@implements(np.dot)
def _dot(a: Any, b: Any, out: Any = None) -> Traced:
    a, b = traced(a), traced(b)
    if not a.shape or not b.shape:
        return result((a * b).node, out)
    return _matmul(a, b, out) if b.ndim <= 2 else result(_tensordot(a, b, ([-1], [-2])).node, out)


@implements(np.outer)
def _outer(a: Any, b: Any, out: Any = None) -> Any:
    return np.multiply(traced(a).reshape(-1, 1), traced(b).reshape(-1), out)


FUNCTIONS |= {
    np.inner: lambda a, b: result(_tensordot(a, b, ([-1], [-1])).node),
    np.vdot: lambda a, b: _dot(traced(a).ravel(), traced(b).ravel()),
}


@implements(np.vecdot)
def _vecdot(a: Any, b: Any, axis: int = -1) -> Traced:
    return _einsum("...k,...k", *(view_by(np.moveaxis, each, axis, -1) for each in (a, b)))
