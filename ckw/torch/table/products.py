"""Matrix products, and distances between all pairs of rows."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ckw import ops
from ckw.fusion.graph import DType
from ckw.torch.table.elementwise import times
from ckw.torch.table.entries import Array, Entry, Table, wide

aten = torch.ops.aten


def _add_product(dtype: DType, bias: Array, a: Array, b: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    """With a `beta` of 0, even a NaN in the bias is ignored. A float16 product may fit only once it is scaled."""
    product = times(wide(ops.matmul(a, b) if alpha == 1 else ops.matmul(wide(a), wide(b)), wide(a).dtype), alpha)
    return product if beta == 0 else product + times(wide(bias, dtype), beta)


def _distances(_: DType, a: Array, b: Array, p: float, mode: int | None) -> Array:
    return np.linalg.vector_norm(wide(a)[..., :, None, :] - wide(b)[..., None, :, :], axis=-1, ord=p)


TABLE: Table = {
    **dict.fromkeys((aten.mm.default, aten.bmm.default), Entry(lambda _, a, b: ops.matmul(a, b))),
    **dict.fromkeys((aten.addmm.default, aten.baddbmm.default), Entry(_add_product)),
    aten._cdist_forward.default: Entry(_distances),
    aten._int_mm.default: Entry(lambda _, a, b: ops.qmatmul(a, b)),
}
