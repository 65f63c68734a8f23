"""Views that go by an array's bytes: `.view(dtype)` and `as_strided`."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ckw.fusion import graph
from ckw.fusion.graph import DType, GraphNode, MapFunction, Shape, layouts, shapes
from ckw.fusion.graph.indices import Index, address, axes, axis_vars
from ckw.fusion.mistakes import unsupported
from ckw.fusion.numpy.lengths import as_shape, as_sizes
from ckw.fusion.numpy.makers import counting
from ckw.fusion.tracing.array import Traced, array, result, supported
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.storage import Lens
from ckw.ir.sizes import equal, holds, matches


def _same_size(node: GraphNode, dtype: DType) -> GraphNode:
    return node if node.dtype == dtype else graph.apply(MapFunction(graph.view, (("dtype", dtype),)), dtype, node)


def _reinterpreted(node: GraphNode, dtype: DType) -> GraphNode:
    """The last axis grows or shrinks to hold the same bytes, least first."""
    own, x = node.dtype, array(node)
    if own == dtype or (own.itemsize == dtype.itemsize and "c" not in (own.kind, dtype.kind)):
        return _same_size(node, dtype)
    if not node.shape:
        return graph.reshape(_reinterpreted(graph.reshape(node, (1,)), dtype), ())
    *rows, last = node.shape
    if own.kind == "c":
        return _reinterpreted(graph.reshape(np.stack([x.real, x.imag], -1).node, (*rows, 2 * last)), dtype)  # type: ignore[attr-defined]
    if dtype.kind == "c":
        parts = array(_reinterpreted(node, np.finfo(dtype).dtype))
        return graph.pair(parts[..., ::2].node, parts[..., 1::2].node)
    narrow, wide = (np.dtype(f"u{size}") for size in sorted([own.itemsize, dtype.itemsize]))
    count, width = wide.itemsize // narrow.itemsize, 8 * narrow.itemsize
    if own.itemsize > dtype.itemsize:
        pieces = array(_same_size(node, wide))[..., None] >> (counting((count,)) * width).astype(wide)
        return _same_size(graph.reshape(pieces.astype(narrow).node, (*rows, last * count)), dtype)
    pieces = array(_same_size(node, narrow)).astype(wide).reshape(*rows, last // count, count)
    return _same_size(functools.reduce(np.bitwise_or, [pieces[..., n] << n * width for n in range(count)]).node, dtype)


@dataclass(frozen=True)
class BitsLens(Lens):
    """From an array to the same bytes in another dtype."""

    dtype: DType | None = None

    def of(self, node: GraphNode) -> GraphNode:
        assert self.dtype is not None
        return graph.conform(_reinterpreted(node, self.dtype), self.shape)

    def put(self, parent: GraphNode, value: GraphNode) -> GraphNode:
        return graph.conform(_reinterpreted(value, parent.dtype), parent.shape)

    def within(self, parent: Shape) -> tuple[Index, ...]:
        """If the last axes differ, an element may be anywhere along the parent's."""
        return axes(parent)

    def steps(self, parent: Shape, steps: Shape) -> Shape:
        if self.shape == parent:
            return steps
        return (*(step * self.shape[-1] // parent[-1] for step in steps[:-1]), 1)


def _view(a: Traced, dtype: Any = None, type: Any = None) -> Any:
    if inspect.isclass(dtype) and issubclass(dtype, np.ndarray):
        dtype, type = None, dtype
    if type not in (None, np.ndarray):
        unsupported(f"viewing a traced array as a {type.__name__}", "use the plain array")
    dtype, shape = a.dtype if dtype is None else supported(dtype), a.sizes
    if dtype == a.dtype:
        return a if a.is_scalar else a[...]
    if dtype.itemsize != a.itemsize:
        if not shape or not (equal(shape[-1], 1) or 0 in shape or equal(a.steps()[-1], 1)):
            raise ValueError("To change to a dtype of a different size, the last axis must be contiguous")
        if not matches(shape[-1] * a.itemsize % dtype.itemsize, 0):
            raise ValueError("the last axis must hold a whole number of the new elements")
        shape = (*shape[:-1], shape[-1] * a.itemsize // dtype.itemsize)
    return result(_reinterpreted(a.node, dtype)) if a.is_scalar else a.viewed(BitsLens(shape, dtype=dtype))


def _as_strided(x: Traced, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True) -> Any:
    """It may reach all of the array that `x` is a view of, provided that has no gaps."""
    whole, shape = Traced(x.storage, writeable=x.writeable), x.sizes if shape is None else as_shape(shape)
    given = tuple(x.itemsize * step for step in x.steps()) if strides is None else as_sizes(strides)
    order = layouts.order(own := whole.steps(), abs)
    is_plain = all(type(each) is Lens for each in x.views) and all(equal(step % x.itemsize, 0) for step in given)
    if not is_plain or not layouts.is_contiguous(*([each[at] for at in order] for each in (whole.sizes, own)), "C"):  # type: ignore[arg-type,call-arg]
        unsupported("as_strided of an array with gaps, or with strides of part of an element", "use a copy of it")
    first = [Index()] * x.ndim
    for lens, parent in zip(x.views[::-1], [whole.sizes, *(each.shape for each in x.views)][-2::-1], strict=True):
        first = [at.substitute(dict(zip(axis_vars(lens.shape), first, strict=True))) for at in lens.within(parent)]
    at = address(axes(shape), [step // x.itemsize for step in given]) + address(first, own)
    size = shapes.count(whole.sizes)
    if 0 not in shape and not (holds(at.lo) and holds(size - 1 - at.hi)):
        raise ValueError("these strides reach outside the array")
    return whole.transpose(order).viewed(Lens((size,))).viewed(Lens(shape, (at,)), writeable)


TABLE: Table = {np.ndarray.view: _view, as_strided: _as_strided}
