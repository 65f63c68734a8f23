"""Operators that make tensors, random ones too. Each random operator gets a seed that PyTorch's generator drew."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ckw import random
from ckw.fusion.api import apply
from ckw.fusion.graph import BOOL, INT64, DType, packs
from ckw.fusion.mistakes import BadValueError
from ckw.fusion.numpy.lengths import as_shape
from ckw.fusion.numpy.makers import counting
from ckw.fusion.tracing.array import Traced, array
from ckw.fusion.tracing.numbers import static
from ckw.fusion.tracing.trace import current
from ckw.ir.arguments import element_type
from ckw.ir.types import computed_dtype, kind_of
from ckw.torch.table.entries import Array, Entry, Table, cast, filled, wide

aten, prims = torch.ops.aten, torch.ops.prims

_FLOAT32 = np.dtype(np.float32)


def _iota(_: DType, length: Any, start: Any, step: Any) -> Array:
    return counting(as_shape(length)) * cast(step, INT64) + cast(start, INT64)


def _arange(dtype: DType, start: Any, end: Any, step: Any = 1) -> Array:
    if all(isinstance(each, int) for each in (start, end, step)):
        return _iota(dtype, -((start - end) // step), start, step)
    exact = torch.float64 if kind_of(dtype) == "f" else torch.int64
    return torch.arange(*static((start, end, step)), dtype=exact, device="cpu").numpy().astype(dtype)


def _drawn(stream: Callable[..., Any], shape: Sequence[Any], dtype: DType, seed: Array) -> Array:
    position = array(packs.numbered(as_shape(tuple(shape))))
    return apply(functools.partial(stream, dtype=computed_dtype(dtype)), seed, position, dtype=computed_dtype(dtype))


def _uniform(dtype: DType, shape: Sequence[Any], seed: Array) -> Array:
    """A 16-bit float is rounded down, since 1 is never drawn."""
    steps, found = 2.0 ** (element_type(dtype).finfo.nmant + 1), _drawn(random.uniform, shape, dtype, seed)
    return found if found.dtype == dtype else np.floor(found * steps) / steps


def _normal(dtype: DType, shape: Sequence[Any], seed: Array) -> Array:
    return _drawn(random.normal, shape, dtype, seed)


def _between(dtype: DType, x: Array, low: Any = 0.0, high: Any = 1.0, *, seed: Array) -> Array:
    found = cast(_uniform(dtype, x.shape, seed) * (high - low) + low, dtype)
    return np.where(found >= cast(high, dtype), cast(low, dtype), found)  # Rounding may have reached it.


def _around(dtype: DType, x: Array, mean: Any = 0.0, std: Any = 1.0, *, seed: Array) -> Array:
    return _normal(dtype, x.shape, seed) * std + mean


def _bernoulli(_: DType, x: Array, p: Any = None, *, seed: Array) -> Array:
    chance = wide(x) if p is None else wide(p) if type(p) is Traced else cast(p, _FLOAT32)
    current().raise_if((~((chance >= 0) & (chance <= 1))).any().node, BadValueError, "a probability is outside [0, 1]")
    return _uniform(chance.dtype, x.shape, seed) < chance


def _dropout(dtype: DType, x: Array, p: Any, train: bool | None, *, seed: Array) -> tuple[Array, Array]:
    if train is False:
        return x, filled(x.shape, True, BOOL)
    kept = _uniform(_FLOAT32, x.shape, seed) >= cast(p, _FLOAT32)
    return wide(x) * (cast(kept, computed_dtype(dtype)) * wide(0.0 if p == 1 else 1 / (1 - p), dtype)), kept


def _like(compute: Callable[..., Array]) -> Callable[..., Array]:
    return lambda dtype, x, *args, **options: compute(dtype, x.shape, *args, **options)


def _full(dtype: DType, size: Sequence[Any], value: Any) -> Array:
    return filled(size, value, dtype)


_empty = Entry(lambda dtype, size, *_: filled(size, 0, dtype))

TABLE: Table = {
    aten.full.default: Entry(_full),
    aten.full_like: Entry(_like(_full)),
    aten.fill.Tensor: Entry(_like(_full)),
    aten.scalar_tensor: Entry(lambda dtype, value: cast(value, dtype)),
    **dict.fromkeys(
        (aten.empty.memory_format, aten.empty_strided, aten.empty_permuted, aten._efficientzerotensor), _empty
    ),
    aten.new_empty_strided: Entry(lambda dtype, x, size, stride: filled(size, 0, dtype)),
    aten.arange.start_step: Entry(_arange),
    prims.iota: Entry(_iota),
    aten.rand.default: Entry(_uniform, is_random=True),
    aten.rand_like.default: Entry(_like(_uniform), is_random=True),
    aten.randn.default: Entry(_normal, is_random=True),
    aten.randn_like.default: Entry(_like(_normal), is_random=True),
    aten.uniform.default: Entry(_between, is_random=True),
    aten.normal_functional.default: Entry(_around, is_random=True),
    aten.bernoulli: Entry(_bernoulli, is_random=True),
    aten.native_dropout: Entry(_dropout, is_random=True),
}
