"""Reductions, scans and sorts, and the layers that are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ckw import ops
from ckw.fusion.graph import DType
from ckw.torch.table.entries import Array, Entry, Table, along, at_least_1d, axes_of, cast, filled, wide

aten, prims = torch.ops.aten, torch.ops.prims


def _reduction(function: Callable[..., Any]) -> Entry:
    return Entry(lambda dtype, x, dim=None, keepdim=False: function(wide(x, dtype), axes_of(x, dim), keepdims=keepdim))


def _any(dtype: DType, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
    return np.any(x != 0, () if dim in ([], ()) else axes_of(x, dim), keepdims=keepdim)


def _position(function: Callable[..., Any]) -> Callable[..., Array]:
    return at_least_1d(lambda _, x, dim=None, keepdim=False: function(wide(x), dim, keepdims=keepdim))


def _with_position(extreme: Callable[..., Any], position: Callable[..., Any]) -> Entry:
    def compute(dtype: DType, *args: Any) -> Any:
        return _reduction(extreme).compute(dtype, *args), lambda: _position(position)(dtype, *args)

    return Entry(compute)


def _var_mean(dtype: DType, x: Array, dim: Any = None, correction: Any = 1, keepdim: bool = False) -> tuple[Any, Any]:
    x, axes = wide(x), axes_of(x, dim)
    # Measured from one of the values, the mean's rounding is small beside their spread.
    first = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    origin = filled((), 0, x.dtype) if 0 in x.sizes else np.where(np.isfinite(first), first, 0)
    offset = (x - origin).mean(axes, keepdims=True)
    centred = x - origin - offset
    freedom = np.maximum(cast(math.prod(x.shape[axis] for axis in axes) - correction, x.dtype), 0)
    found = (centred * centred).sum(axes, keepdims=True) / freedom, origin + offset
    return found if keepdim else (np.squeeze(found[0], axes), np.squeeze(found[1], axes))


def _scan(function: Callable[..., Any]) -> Entry:
    return Entry(at_least_1d(lambda dtype, x, dim: function(wide(x, dtype), dim)))


def _sort(_: DType, x: Array, dim: int = -1, descending: bool = False, stable: bool = True) -> tuple[Array, Array]:
    """Equal elements keep their order either way."""
    x = wide(x)
    order = x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x, dim), dim), dim) if descending else np.argsort(x, dim)
    return np.take_along_axis(x, order, dim), order


def _topk(dtype: DType, x: Array, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Array]:
    return [each[along(x, dim, slice(k))] for each in _sort(dtype, x, dim, largest)]


def _batch_norm(_: DType, x: Array, weight: Array, bias: Array, mean: Array, variance: Array, *options: Any) -> Any:
    """With running statistics. What is worked out for each channel is kept, if the weights are constants."""
    dtype, (_momentum, eps) = wide(x).dtype, options
    scale = 1 / np.sqrt(cast(variance, dtype) + eps) * (1 if weight is None else cast(weight, dtype))
    shift = (0 if bias is None else cast(bias, dtype)) - cast(mean, dtype) * scale
    spread = (..., *[None] * (x.ndim - 2))
    return wide(x) * scale[spread] + shift[spread], filled([0], 0, dtype), filled([0], 0, dtype)


TABLE: Table = {
    **dict.fromkeys((aten.sum.dim_IntList, prims.sum), _reduction(np.sum)),
    **dict.fromkeys((aten.prod.default, aten.prod.dim_int), _reduction(np.prod)),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _reduction(np.mean)),
    **dict.fromkeys((aten.amax, aten.max.default), _reduction(np.max)),
    **dict.fromkeys((aten.amin, aten.min.default), _reduction(np.min)),
    aten.any: Entry(_any),
    aten.argmax: Entry(_position(np.argmax)),
    aten.argmin: Entry(_position(np.argmin)),
    aten.max.dim: _with_position(np.max, np.argmax),
    aten.min.dim: _with_position(np.min, np.argmin),
    aten.var_mean.correction: Entry(_var_mean),
    aten.var.correction: Entry(lambda *args, **options: _var_mean(*args, **options)[0]),
    aten.cumsum.default: _scan(np.cumsum),
    aten.cumprod.default: _scan(np.cumprod),
    aten.sort: Entry(at_least_1d(_sort)),
    aten.topk: Entry(at_least_1d(_topk)),
    aten._softmax: Entry(lambda dtype, x, dim, half_to_float: ops.softmax(cast(x, dtype), axes_of(x, dim))),
    aten._native_batch_norm_legit_no_training: Entry(_batch_norm),
}
