"""NumPy's products. Those that are large matrix products go to the matmul operator, and the rest are sums."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ckw.fusion import graph
from ckw.fusion.graph import DType, GraphNode, MicroOp, Shape, layouts, packs, shapes
from ckw.fusion.graph.indices import Index, axes
from ckw.fusion.mistakes import unsupported
from ckw.fusion.numpy.elementwise import loop_dtypes
from ckw.fusion.numpy.views import rearranged, seen_as, stand_in
from ckw.fusion.tracing.array import Traced, array, has_shape, node_of, result, supported, traced
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.numbers import static
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size, example, is_local, magnitude, matches
from ckw.ir.types import computed_dtype

# With fewer terms than this, a product gains nothing from tiles.
_LEAST_DEPTH = 16
# A smaller matrix stays in the nearest cache, so it costs little to store.
_LEAST_UNSTORED = 2**12

Labels = Sequence[Any]


def _shapes(*arrays: Traced, joint: str = " and ") -> str:
    return joint.join(str(shapes.examples(x.sizes)) for x in arrays)


def _conformed(x: Traced, shape: Shape) -> Traced:
    return x if x.sizes == shape else array(graph.conform(x.node, shape), x.steps)


def _is_expanded(x: Traced) -> bool:
    """Whether it is larger than anything that it comes from, as windows are, and so had better not be stored."""
    size = magnitude(x.node.size)
    return all(
        magnitude(each.size) < size for each in graph.postorder([x.node]) if each.op in (MicroOp.INPUT, MicroOp.CALL)
    )


def _is_used_once(matrix: Traced, other: Traced, depth: Size) -> bool:
    """Whether a large, computed matrix meets a vector, as in `2 * A @ x`. Storing it would take longer than the sum."""
    source = matrix.node
    while source.op in (MicroOp.REINDEX, MicroOp.COPY):
        source = source.args[0]
    if source.op is not MicroOp.MAP or magnitude(source.size) < _LEAST_UNSTORED:
        return False
    varies = any(
        each.op is MicroOp.INPUT and each.shape and not each.arg.constant for each in graph.postorder([source])
    )
    return varies and magnitude(other.node.size) == magnitude(depth) < magnitude(matrix.node.size)


def _is_plain_sum(a: Traced, b: Traced, depth: Size) -> bool:
    return _is_used_once(a, b, depth) or _is_used_once(b, a, depth)


def _as_matmul(operands: Sequence[Traced], labels: Sequence[Labels], output: Labels, dtype: DType) -> GraphNode | None:
    if (
        len(operands) != 2
        or "matmul" not in current().operators
        or current().defining
        or any(map(_is_expanded, operands))
    ):
        return None
    left, right = (dict(zip(names, x.sizes, strict=True)) for names, x in zip(labels, operands, strict=True))
    sizes, shared = left | right, [name for name in left if name in right]
    batch, depth = ([name for name in shared if (name in output) == kept] for kept in (True, False))
    rows, columns = ([name for name in side if name not in shared] for side in (left, right))
    m, k, n = (shapes.count([sizes[name] for name in group]) for group in (rows, depth, columns))
    plain = len(left) + len(right) == sum(map(len, labels)) and all(left[name] == right[name] for name in shared)
    if not (plain and rows and columns) or len(batch + rows + columns) != len(output) or magnitude(k) < _LEAST_DEPTH:
        return None
    if _is_plain_sum(operands[0], operands[1], k):
        return None
    orders = (batch + rows + depth, batch + depth + columns)
    a, b = (
        x.astype(dtype).transpose([[*names].index(name) for name in order]).reshape(*(sizes[x] for x in batch), *matrix)
        for x, names, order, matrix in zip(operands, labels, orders, ((m, k), (k, n)), strict=True)
    )
    order = batch + rows + columns
    product = (a @ b).reshape([sizes[name] for name in order])
    return node_of(product.transpose([order.index(name) for name in output]), dtype)


def _label_sizes(operands: Sequence[Traced], labels: Sequence[Labels]) -> dict[Any, Size]:
    sizes: dict[Any, Size] = {}
    for x, names in zip(operands, labels, strict=True):
        own = dict(zip(names, x.sizes, strict=True))
        if not shapes.same(x.sizes, tuple(own[name] for name in names)):
            raise ValueError(f"the axes of a diagonal must have one size, but the shape is {_shapes(x)}")
        for name, size in own.items():
            try:
                (sizes[name],) = shapes.common((sizes.get(name, 1),), (size,))
            except ValueError:
                mismatch = f"{example(sizes[name])} is not {example(size)}"
                raise ValueError(f"shapes {_shapes(*operands, joint=', ')} do not fit: {mismatch}") from None
    return sizes


def contract(operands: Sequence[Traced], labels: Sequence[Labels], output: Labels, dtype: Any = None) -> GraphNode:
    """Reindex, multiply, sum. An axis of size 1 broadcasts."""
    sizes = _label_sizes(operands, labels)
    operands = [
        _conformed(
            x,
            tuple(
                1 if shapes.stretches(own, sizes[name]) else sizes[name]
                for name, own in zip(names, x.sizes, strict=True)
            ),
        )
        for x, names in zip(operands, labels, strict=True)
    ]
    order = [*output, *(name for name in sizes if name not in output)]
    shape = tuple(sizes[name] for name in order)
    at = dict(zip(order, axes(shape), strict=True))
    final = supported(np.result_type(*(x.dtype for x in operands)) if dtype is None else dtype)
    if (product := _as_matmul(operands, labels, output, final)) is not None:
        return product
    factors = [
        graph.reindex(
            graph.cast(node_of(x, final), computed_dtype(final)),
            shape,
            [at[name] if size != 1 else Index() for name, size in zip(names, x.sizes, strict=True)],
        )
        for x, names in zip(operands, labels, strict=True)
    ]
    return graph.cast(packs.reduce("sum", graph.combine("prod", factors), range(len(output), len(order))), final)


def _steps(operands: Sequence[Traced], labels: Sequence[Labels], loops: Labels, shape: Shape) -> Shape:
    """The strides that NumPy gives the first of `loops`, of this shape, as it orders them all to suit the operands."""
    axes = [[*zip(names, x.sizes, x.steps(), strict=True)] for x, names in zip(operands, labels, strict=True)]
    models = [
        tuple(sum(step for own, size, step in x if own == name and (is_local(size) or size > 1)) for name in loops)
        for x in axes
    ]
    return layouts.dense(shape, layouts.dense((2,) * len(loops), *models, measure=abs)[: len(shape)])


def _einsum(subscripts: Any, *arrays: Any, out: Any = None, dtype: Any = None, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        unsupported("np.einsum with lists of axes", "give the subscripts as a string")
    operands = [traced(each) for each in arrays]
    samples: list[Any] = [x if x is None else np.ones((1,) * x.ndim, x.dtype) for x in (out, *operands)]
    np.einsum(subscripts, *samples[1:], out=samples[0], dtype=dtype)  # NumPy judges the subscripts and the casts.
    inputs, arrow, wanted = subscripts.replace(" ", "").partition("->")

    def spelled(term: str, rank: int) -> list[Any]:
        before, dots, after = term.partition("...")
        return [*before, *(range(len(before + after) - rank, 0) if dots else ()), *after]

    labels = [spelled(term, x.ndim) for term, x in zip(inputs.split(","), operands, strict=True)]
    counts = Counter(name for names in labels for name in names)
    wanted = wanted if arrow else "..." + "".join(x for x in sorted(string.ascii_letters) if counts[x] == 1)
    rank = len(wanted.replace(".", "")) + sum(isinstance(name, int) for name in counts)
    output = spelled(wanted, rank)
    if len(operands) == 1 and out is None and output and len(output) == len(counts):
        shape = tuple(map(_label_sizes(operands, labels).__getitem__, output))
        return seen_as(operands[0], shape, [axes(shape)[output.index(name)] for name in labels[0]])
    dtype = np.result_type(*(x.dtype for x in (*operands, out) if x is not None)) if dtype is None else dtype
    if optimize and len(operands) > 2:
        for group in np.einsum_path(subscripts, *(stand_in(x.sizes) for x in operands), optimize=optimize)[0][1:-1]:
            taken = [operands.pop(at) for at in sorted(group, reverse=True)]
            names = [labels.pop(at) for at in sorted(group, reverse=True)]
            kept = [
                x for x in counts if any(x in each for each in names) and any(x in each for each in (output, *labels))
            ]
            operands.append(array(contract(taken, names, kept, dtype)))
            labels.append(kept)
    node = contract(operands, labels, output, dtype)
    return result(node, out, lambda: _steps(operands, labels, [*dict.fromkeys([*output, *counts])], node.shape))


def _matmul(a: Any, b: Any, out: Any = (None,), dtype: Any = None, casting: str = "same_kind") -> Traced:
    a, b = traced(a), traced(b)
    depth = max(b.ndim - 2, 0)
    if not a.sizes or not b.sizes or not matches(a.sizes[-1], b.sizes[depth]):
        raise ValueError(f"shapes {_shapes(a, b)} do not fit (n?,k),(k,m?)->(n?,m?)")
    batch = range(-len(shapes.common(a.sizes[:-2], b.sizes[:-2])), 0)
    core = [*"n" * (a.ndim > 1), *"m" * (b.ndim > 1)]
    final = loop_dtypes(np.matmul, [a, b], out, dtype, casting)[-1]
    left, right = [*range(2 - a.ndim, 0), "n", "k"][-a.ndim :], [*range(2 - b.ndim, 0), *"km"[: b.ndim]]
    is_packed = len(core) < 2 and packs.unpacked([a.node], a.ndim - 1) and packs.unpacked([b.node], depth)
    is_sum = is_packed or _is_plain_sum(a, b, a.sizes[-1])
    if "matmul" in current().operators and "matmul" not in current().defining and not is_sum:
        fitted = _conformed(b, (*b.sizes[:depth], a.sizes[-1], *b.sizes[depth + 1 :]))
        node = current().operators["matmul"](a.astype(final), fitted.astype(final)).node
    else:
        node = contract([a, b], [left, right], [*batch, *core], final)
    if out[0] is not None and core and not shapes.same(traced(out[0]).sizes[-len(core) :], node.shape[-len(core) :]):
        raise ValueError(f"out has shape {_shapes(traced(out[0]))}, but the product has {shapes.examples(node.shape)}")

    def steps() -> Shape:
        stacked = _steps([a, b], [left, right], batch, node.shape[: len(batch)])
        return layouts.by_order(node.shape, [*layouts.order(stacked, abs), *range(len(batch), node.ndim)])

    return result(node, out, steps if len(batch) > 1 else None)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Traced:
    a, b, axes = traced(a), traced(b), static(axes)
    pairs = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int) else axes
    left, right = (normalize_axis_tuple(each, x.ndim) for each, x in zip(pairs, (a, b), strict=True))
    if not shapes.same([a.sizes[axis] for axis in left], [b.sizes[axis] for axis in right]):
        raise ValueError(f"shapes {_shapes(a, b)} are not aligned on axes {left} and {right}")
    labels = [left[right.index(axis)] if axis in right else a.ndim + axis for axis in range(b.ndim)]
    return array(contract([a, b], [range(a.ndim), labels], [x for x in (*range(a.ndim), *labels) if x not in left]))


def _dot(a: Any, b: Any, out: Any = None) -> Traced:
    a, b = traced(a), traced(b)
    if not a.sizes or not b.sizes:
        product = a * b
    else:
        product = _matmul(a, b) if b.ndim <= 2 else _tensordot(a, b, ([-1], [-2]))
        product = result(node_of(product, supported(np.result_type(a.dtype, b.dtype))))
    if out is not None and not (out.dtype == product.dtype and has_shape(out, product.sizes)):
        wanted, given = (f"{x.dtype}{list(shapes.examples(x.sizes))}" for x in (product, traced(out)))
        raise ValueError(f"out must be {wanted}, but is {given}")
    return result(product.node, out, product.steps)


def _outer(a: Any, b: Any, out: Any = None) -> Any:
    return np.multiply(traced(a).reshape(-1, 1), traced(b).reshape(-1), out)


def _inner(a: Any, b: Any) -> Traced:
    a, b = traced(a), traced(b)
    return result(_tensordot(a, b, ([-1], [-1])).node) if a.sizes and b.sizes else _dot(a, b)


def _vdot(a: Any, b: Any) -> Traced:
    return _dot(traced(a).ravel().conj(), traced(b).ravel())


def _vecdot(
    a: Any,
    b: Any,
    out: Any = (None,),
    axis: int = -1,
    dtype: Any = None,
    casting: str = "same_kind",
    keepdims: bool = False,
) -> Traced:
    a, b = (rearranged(np.moveaxis, each, axis, -1) for each in (a, b))
    if not matches(a.sizes[-1], b.sizes[-1]):
        raise ValueError(
            f"vectors of {example(a.sizes[-1])} and {example(b.sizes[-1])} elements do not fit (n),(n)->()"
        )
    final = loop_dtypes(np.vecdot, [a, b], out, dtype, casting)[-1]
    labels, batch = [range(-x.ndim, 0) for x in (a, b)], range(-max(a.ndim, b.ndim), -1)
    node = contract([a.conj(), b], labels, batch, final)
    product: Any = array(node, lambda: _steps([a, b], labels, batch, node.shape))
    product = np.expand_dims(product, axis) if keepdims else product
    return result(product.node, out, product.steps)


TABLE: Table = {
    np.einsum: _einsum,
    np.matmul: _matmul,
    np.tensordot: _tensordot,
    np.dot: _dot,
    np.outer: _outer,
    np.inner: _inner,
    np.vdot: _vdot,
    np.vecdot: _vecdot,
}
