"""`ckw.apply`. The user's function of tiles is traced at once, so the graph holds what it does and not the function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import DTypeLike

from ckw.errors import TraceError
from ckw.fusion import graph
from ckw.fusion.graph import DType, GraphNode, MapFunction
from ckw.fusion.mistakes import blame, users_line
from ckw.fusion.tracing.array import following, node_of, result, supported
from ckw.fusion.tracing.trace import current
from ckw.ir import build
from ckw.ir import node as ir
from ckw.ir.arguments import element_type
from ckw.ir.structure import structure
from ckw.runtime.guards import observes, purity
from ckw.writer.operands import as_tile, elementwise
from ckw.writer.tile import Tile


class Expression:
    """A function of tiles that computes `root` from `leaves`, lane by lane. Equal ones compare equal."""

    def __init__(self, name: str, leaves: Sequence[ir.Node], root: ir.Node) -> None:
        self.__name__, self._leaves, self._root = name, leaves, root
        self._key = structure((*leaves, root))
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self._key == other._key

    def __call__(self, *tiles: Any) -> Tile:
        return elementwise(self._row, *map(as_tile, tiles))

    def _row(self, *rows: ir.Node) -> ir.Node:
        new = {leaf: build.cast(row, leaf.type) for leaf, row in zip(self._leaves, rows, strict=True)}
        for node in ir.postorder([self._root], new):
            new[node] = build.rebuild(node, tuple(new[each] for each in node.args)) if node.args else node
        return new[self._root]


def _traced(
    function: Callable[..., Any], nodes: Sequence[GraphNode], dtype: DType
) -> tuple[Expression, list[GraphNode]]:
    """Returns the expression's operands too, among which are the call's numbers that it uses."""
    trace = current()
    leaves = [ir.symbol(element_type(each.dtype), "x", flags=ir.LOADED) for each in nodes]
    outer, trace.tile_operands = trace.tile_operands, {}
    try:
        value = as_tile(trace.seen.call(function, *(Tile([leaf], ()) for leaf in leaves))).astype(dtype)
    finally:
        numbers, trace.tile_operands = trace.tile_operands, outer
    if value.size != 1:
        raise TraceError(f"ckw.apply needs one value for each element, but got a tile of {value.shape}", users_line())
    scalars = [trace.scalar(register, leaf.type.dtype) for register, leaf in numbers.items()]
    name = getattr(function, "__name__", "function")
    return Expression(name, [*leaves, *numbers.values()], value.row(0)), [*nodes, *scalars]


@observes
def apply(function: Callable[..., Any], *arrays: Any, dtype: DTypeLike | None = None) -> Any:
    """Inside a fused function, applies an elementwise function of tiles, such as `ckw.erf`, to traced arrays.

    The result has `dtype`, by default that of the first array.

    >>> import ckw, numpy as np
    >>> ckw.fuse(lambda x: apply(ckw.rsqrt, x))(np.float32([4, 16])).round(3)
    array([0.5 , 0.25], dtype=float32)
    """
    with blame("ckw.apply"):
        arrays = tuple(map(current().seen.use, arrays))
        nodes = [node_of(each) for each in arrays]
        final = nodes[0].dtype if dtype is None else supported(current().seen.use(dtype))
        if not (purity.is_pure(function) and purity.is_constant(function)):
            function, nodes = _traced(function, nodes, final)
        node = graph.apply(MapFunction(function), final, *nodes)
        return result(node, steps=following(node.shape, *arrays))
