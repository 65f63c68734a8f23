"""Sends a product of arrays that were widened from 8-bit integers or bfloat16 to the kernels for those."""

from __future__ import annotations

import math

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.tracing.array import array
from ckw.ir.sizes import magnitude, proven
from ckw.ir.types import BF16, find_type, kind_of
from ckw.ops.checks import Array
from ckw.ops.products import EXACT_DEPTH, matmul, qmatmul

_BYTES = (np.int8, np.uint8)
# With a shorter side than this, packing words takes longer than it saves.
_LEAST_SIDE = 16


def _before_widening(node: GraphNode) -> GraphNode:
    """The same values in the dtype that they were last widened from."""
    if node.op is MicroOp.REINDEX:
        return graph.reindex(_before_widening(node.args[0]), node.shape, node.indices, node.arg)
    return node.args[0] if graph.is_cast(node) and np.can_cast(node.args[0].dtype, node.dtype) else node


@matmul.shortcut
def _narrow(a: Array, b: Array) -> Array | None:
    if a.ndim < 2 or b.ndim < 2:
        return None
    rows = math.prod(a.sizes[:-1]) if b.ndim == 2 else a.sizes[-2]
    if min(map(magnitude, (rows, *b.sizes[-2:]))) < _LEAST_SIDE:
        return None
    x, y = (each if each.dtype in _BYTES else array(_before_widening(each.node)) for each in (a, b))
    if a.dtype == b.dtype == np.float32 and find_type(x.dtype) is find_type(y.dtype) is BF16:
        return matmul(x, y)
    if x.dtype not in _BYTES or y.dtype not in _BYTES:
        return None
    dtype = np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[2]
    wraps = dtype.kind in "iu" and dtype.itemsize <= 4  # The low bits of an int32 sum are right at any depth.
    fits = kind_of(dtype) in "iuf" and proven(EXACT_DEPTH - a.sizes[-1])
    return qmatmul(x, y).astype(dtype) if wraps or fits else None
