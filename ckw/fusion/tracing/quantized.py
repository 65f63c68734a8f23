"""A quantized matrix is traced as its values, which the trace remembers the packed form of."""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.indices import axes
from ckw.fusion.tracing.array import Traced, array
from ckw.fusion.tracing.trace import current
from ckw.runtime.values.quantized import Quantized


@dataclass(frozen=True)
class PackedForm:
    codes: Traced
    scales: Traced
    layout: tuple[int, ...]
    flipped: bool


def values_of(matrix: Quantized, codes: Traced, scales: Traced) -> Traced:
    """The stand-in for a matrix, given those for its parts."""
    codes.storage.is_fixed = scales.storage.is_fixed = True
    trace, node = current(), matrix.packing.values(codes, scales).node
    trace.packed[node] = PackedForm(codes, scales, astuple(matrix.packing), False)
    whole = array(graph.reindex(node, matrix.shape, axes(matrix.shape)[::-1]) if matrix.flipped else node)
    trace.flow.unstored.update(graph.postorder([node]))
    whole.storage.region, whole.storage.is_fixed, whole.writeable = trace.flow.root, True, False
    return whole


def _is_whole(node: GraphNode, order: int) -> bool:
    """Whether it is a matrix's view of all of another, with the axes in this order."""
    if node.op is not MicroOp.REINDEX or node.ndim != 2 or node.indices != axes(node.shape)[::order]:
        return False
    return node.arg == "conform" or node.shape[::order] == node.args[0].shape


def packed_form(x: Traced) -> PackedForm | None:
    """If it has the values of a quantized matrix or of its transpose, in float32 or float64."""
    node, known, flipped = x.node, current().packed, False
    while known and node not in known:
        if _is_whole(node, -1):
            flipped = not flipped
        elif not (_is_whole(node, 1) or (graph.is_cast(node) and node.dtype == np.float64)):
            return None
        node = node.args[0]
    return replace(known[node], flipped=flipped) if known else None
