"""Tests `abs(z) < 2` with no square root, which is most of the time that an escape-time iteration takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, GraphNode, MapFunction, MicroOp
from ckw.fusion.graph.steps import Block, Step
from ckw.fusion.reordering.site import Site
from ckw.fusion.reordering.spelling import mapped

# For each comparison, whether a radius equal to the limit counts as inside, and whether it holds inside.
_SIDES: dict[object, tuple[bool, bool]] = {
    np.less: (False, True),
    np.less_equal: (True, True),
    np.greater: (True, False),
    np.greater_equal: (False, False),
}
# Between these, no square that matters leaves the range of float32.
_LEAST, _MOST = 2.0**-30, 2.0**30


def _largest_square(limit: Any, inclusive: bool) -> Any:
    """The largest number whose rounded root is inside."""
    square = limit * limit * limit.dtype.type(1 + 8 * np.finfo(limit.dtype).eps)
    while np.sqrt(square) > limit or (np.sqrt(square) == limit and not inclusive):
        square = np.nextafter(square, limit.dtype.type(0))
    return square


def _without_root(node: GraphNode) -> GraphNode:
    if node.op is not MicroOp.MAP or node.arg.on_tiles not in _SIDES:
        return node
    (radius, limit), (inclusive, holds_inside) = node.args, _SIDES[node.arg.on_tiles]
    if radius.op is not MicroOp.MAP or radius.arg.on_tiles is not np.absolute or radius.args[0].dtype.kind != "c":
        return node
    if limit.op is not MicroOp.CONST or limit.dtype != radius.dtype or not _LEAST <= limit.arg <= _MOST:
        return node
    parts = [graph.part(radius.args[0], number) for number in (0, 1)]
    square = graph.combine("sum", [graph.combine("prod", [each, each]) for each in parts])
    most = graph.const(_largest_square(limit.arg, inclusive), limit.dtype)
    if holds_inside:
        return graph.apply(MapFunction(np.less_equal), BOOL, square, most)
    infinite = [graph.apply(MapFunction(np.isinf), BOOL, each) for each in parts]  # The other part may be NaN.
    return graph.combine("max", [graph.apply(MapFunction(np.greater), BOOL, square, most), *infinite])


def without_roots(step: Step, site: Site) -> Block:
    return (mapped(step, lambda root: graph.rewrite([root], _without_root)[0]),)
