"""What scans and sorts share: their axis, their kernels' place in the graph, and elements picked along an axis."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from ckw.fusion import graph
from ckw.fusion.graph import INT64, DType, GraphNode, MicroOp, Shape, layouts, shapes
from ckw.fusion.graph.calls import Implementation, OperatorCall
from ckw.fusion.graph.indices import Data, Index, as_index, axes
from ckw.fusion.tracing.array import Traced, array, traced
from ckw.fusion.tracing.numbers import static
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import plain, requirements


def with_axis(a: Any, axis: Any) -> tuple[Traced, int]:
    """The array, flattened if the axis is None, and the axis counted from 0."""
    x = traced(a)
    return (x.ravel(), 0) if axis is None else (x, normalize_axis_index(operator.index(static(axis)), x.ndim))


def positions(shape: Shape, axis: int, dtype: DType = INT64) -> Traced:
    """Each element's own along an axis."""
    if 0 in shape or shape[axis] == 1:
        return array(graph.const(0, dtype, shape))
    return array(graph.make(MicroOp.INDEX, dtype, shape, indices=[axes(shape)[axis]]))


def picked(x: Traced, at: Any, axis: int) -> Traced:
    """`np.take_along_axis`, for positions that are known to be inside."""
    shape = (*x.sizes[:axis], at.sizes[axis], *x.sizes[axis + 1 :])
    coordinates = [*axes(shape)]
    coordinates[axis] = as_index(Data(graph.broadcast(at.node, shape)))
    return array(graph.reindex(x.node, shape, coordinates))


def all_pairs(x: Traced, axis: int) -> tuple[Traced, Traced]:
    """With a new last axis as long as this one: each element, and all those of its line."""
    shape = (*x.sizes, x.sizes[axis])
    *own, other = axes(shape)
    others = [*own[:axis], other, *own[axis + 1 :]]
    return array(graph.reindex(x.node, shape, own)), array(graph.reindex(x.node, shape, others))


def _turned(node: GraphNode, order: Sequence[int]) -> GraphNode:
    """Its axes in this order, between two of length 1."""
    shape = (1, *(node.shape[axis] for axis in order), 1)
    return graph.reindex(node, shape, [axes(shape)[1 + order.index(axis)] for axis in range(node.ndim)])


def _is_packed(x: Any, *_: Any, **__: Any) -> bool:
    return tuple(map(plain, x.strides)) == shapes.c_strides(tuple(map(plain, x.shape)))


@dataclass(frozen=True)
class Algorithm:
    """Work along an axis, as an operator. Each of these takes the arrays, and then `axis` and further options.

    The definition serves where the kernel does not. If it is only a last resort, there is a `meaning` in NumPy.
    """

    kernel: Callable[..., None]
    definition: Callable[..., Traced]
    meaning: Callable[..., Any] | None = None
    gradient: Callable[..., Any] | None = None
    paths: tuple[str, ...] | None = None

    @functools.cached_property
    def _kernel(self) -> Implementation:
        """Made once, so that two traces of one function give equal graphs."""
        name = self.kernel.__name__
        return Implementation(name, self.kernel, self.paths, serves=_is_packed, priority=1, takes_empty=True)

    def call(self, operands: Sequence[GraphNode], **options: Any) -> GraphNode:
        """The kernel gets the first operand in C order."""
        node, name = self.definition(*map(array, operands), **options).node, self.kernel.__name__
        if any(0 in each.shape for each in operands):
            return node
        rules: dict[str, Any] = {"gradient": self.gradient, "meaning": self.meaning, "required": requirements()}
        rules["by_lines"] = "axis" in options
        call = OperatorCall(name, (self._kernel,), ("array",) * len(operands), tuple(options.items()), options, **rules)
        return graph.make(MicroOp.CALL, node.dtype, node.shape, (node, *operands), call)

    def __call__(self, x: Traced, axis: int, *others: Traced, last: bool = False, **options: Any) -> Traced:
        """The arrays are taken as the first lies in memory, unless the axis is to be `last`."""
        order = layouts.order(layouts.dense(x.sizes, current().strides(x.node)))
        order = sorted(order, key=lambda each: last and each == axis)
        node = self.call([_turned(each.node, order) for each in (x, *others)], axis=1 + order.index(axis), **options)
        shape = tuple(node.shape[1 + order.index(each)] for each in range(x.ndim))
        return array(graph.reindex(node, shape, [Index(), *(axes(shape)[each] for each in order), Index()]))
