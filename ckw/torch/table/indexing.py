"""Gathers and scatters. A negative index is out of range wherever PyTorch takes it to be."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ckw.fusion import graph
from ckw.fusion.graph import INT64, DType
from ckw.fusion.numpy.makers import counting
from ckw.fusion.tracing.array import Traced, array
from ckw.ir.types import kind_of
from ckw.torch.table.entries import Array, Entry, Table, along, at_least_1d, cast, filled, wide

aten = torch.ops.aten

_REDUCTIONS = {
    "sum": ("sum", np.add),
    "mean": ("sum", np.add),
    "prod": ("prod", np.multiply),
    "amax": ("max", np.maximum),
    "amin": ("min", np.minimum),
}


def _unwrapped(index: Array, length: Any) -> Array:
    """With negative ones out of range."""
    return np.where(index < 0, cast(length, INT64), cast(index, INT64))


def _index_select(_: DType, x: Array, dim: int, index: Array) -> Array:
    return x[along(x, dim, _unwrapped(index, x.shape[dim]))]


def _places(x: Array, dim: int, index: Array) -> tuple[Array, ...]:
    """Those that `gather` reads and `scatter` writes."""
    own = [counting(index.sizes, axis) for axis in range(index.ndim)]
    own[dim] = _unwrapped(index, x.shape[dim])
    return tuple(own)


def _gather(dtype: DType, x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    return filled(index.shape, 0, dtype) if 0 in index.sizes else x[_places(x, dim, index)]


def _scatter(
    dtype: DType, x: Array, dim: int, index: Array, source: Any, reduce: str | None = None, include_self: bool = True
) -> Array:
    if 0 in index.sizes:
        return x
    made, at = array(wide(x).node), _places(x, dim, index)
    values = wide(source[tuple(map(slice, index.shape))] if type(source) is Traced else source, dtype)
    if reduce is None:
        made[at] = values
        return made
    kind, ufunc = _REDUCTIONS[{"add": "sum", "multiply": "prod"}.get(reduce, reduce)]
    if not include_self:
        made[at] = array(graph.identity(kind, made.dtype))
    ufunc.at(made, at, values)
    if reduce != "mean":
        return made
    counts = filled(x.shape, include_self, made.dtype)
    np.add.at(counts, at, 1)
    return made / np.maximum(counts, 1) if kind_of(dtype) == "f" else made // np.maximum(counts, 1)


def _key(indices: Sequence[Array]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else each for each in indices)


def _by_integers(x: Any, indices: Sequence[Any], *_: Any, **__: Any) -> bool:
    return all(each is None or each.dtype not in (torch.bool, torch.uint8) for each in indices)


def _by_integers_or_one_mask(x: Any, indices: Sequence[Any], values: Any, *_: Any) -> bool:
    given = [each for each in indices if each is not None]
    is_filled = len(given) == 1 and given[0].dtype is torch.bool and statically_known_true(values.numel() == 1)
    return is_filled or _by_integers(x, indices)


def _put(dtype: DType, x: Array, indices: Sequence[Array], values: Array, accumulate: bool = False) -> Array:
    made, values = array(wide(x).node), wide(values, dtype)
    for axis, mask in enumerate(indices):
        if mask is not None and mask.dtype == bool:
            chosen = mask[(..., *[None] * (x.ndim - axis - mask.ndim))]
            return np.where(chosen, made + values.reshape(()) if accumulate else values.reshape(()), made)
    if accumulate:
        np.add.at(made, _key(indices), values)
    else:
        made[_key(indices)] = values
    return made


def _masked_scatter(_: DType, x: Array, mask: Array, source: Array) -> Array:
    x, mask = np.broadcast_arrays(x, mask)
    taken = np.where(mask, np.cumsum(mask).reshape(x.shape), 0)
    return np.where(mask, np.concatenate([filled([1], 0, x.dtype), source.ravel()])[taken], x)


def _search(_: DType, table: Array, x: Any, out_int32: bool = False, right: bool = False, side: str = "left") -> Array:
    return np.searchsorted(wide(table), wide(x), "right" if right or side == "right" else "left")


def _in_one_table(table: Any, x: Any, sorter: Any = None, **_: Any) -> bool:
    return bool(table.ndim == 1 and table.dtype is x.dtype and sorter is None)


TABLE: Table = {
    aten.embedding: Entry(lambda dtype, table, index, *_: _index_select(dtype, table, 0, index)),
    aten.index_select.default: Entry(at_least_1d(_index_select)),
    aten.gather.default: Entry(at_least_1d(_gather)),
    aten.index.Tensor: Entry(lambda _, x, indices: x[_key(indices)], _by_integers),
    aten.index_put.default: Entry(_put, _by_integers_or_one_mask),
    aten.scatter: Entry(at_least_1d(_scatter)),
    aten.scatter_reduce.two: Entry(at_least_1d(_scatter)),
    aten.scatter_add.default: Entry(at_least_1d(functools.partial(_scatter, reduce="sum"))),
    aten.masked_scatter.default: Entry(_masked_scatter),
    aten.searchsorted.Tensor: Entry(_search, _in_one_table),
    aten.bucketize.Tensor: Entry(
        lambda dtype, x, table, **options: _search(dtype, table, x, **options),
        lambda x, table, **_: _in_one_table(table, x),
    ),
}
