"""Views, and the operators that only rearrange elements."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ckw.fusion.api import reindex
from ckw.fusion.graph import DType
from ckw.fusion.numpy.makers import counting
from ckw.fusion.tracing.array import array
from ckw.torch.table.entries import Array, Entry, Table, along, at_least_1d, axes_of, cast

aten, prims = torch.ops.aten, torch.ops.prims


def _plain(function: Callable[..., Any]) -> Entry:
    return Entry(lambda _, *args, **options: function(*args, **options))


def _slice(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Array:
    return x[along(x, dim, slice(start, None if type(end) is int and end == sys.maxsize else end, step))]


def _select(x: Array, dim: int, index: Any) -> Array:
    return x[along(x, dim, index)]


def _diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return np.diagonal(x, offset, dim1, dim2)


def _expand(x: Array, size: Sequence[Any], implicit: bool = False) -> Array:
    old = [1] * (len(size) - x.ndim) + [*x.shape]
    return np.broadcast_to(
        x, [own if type(new) is int and new < 0 else new for new, own in zip(size, old, strict=True)]
    )


def _squeeze(x: Array, dims: Any = None) -> Array:
    return x if dims in ([], ()) else np.squeeze(x, tuple(axis for axis in axes_of(x, dims) if x.shape[axis] == 1))


def _split(x: Array, sizes: Sequence[Any], dim: int = 0) -> list[Array]:
    return [_slice(x, dim, *bounds) for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _unfold(_: DType, x: Array, dim: int, size: Any, step: Any) -> Array:
    if not x.ndim:
        return x[None][:size]
    return _slice(np.lib.stride_tricks.sliding_window_view(x, size, dim), dim % x.ndim, step=step)


def _broadcast_in_dim(x: Array, shape: Sequence[Any], dims: Sequence[int]) -> Array:
    return np.broadcast_to(np.expand_dims(x, [axis for axis in range(len(shape)) if axis not in dims]), shape)


def _changes_nothing(x: Any, size: Sequence[Any], stride: Sequence[Any], offset: Any = None) -> bool:
    """Any other `as_strided` depends on the memory that PyTorch would have had."""
    if len(size) != x.ndim or not (offset is None or statically_known_true(offset == x.storage_offset())):
        return False
    axes = zip(size, x.shape, stride, x.stride(), strict=True)
    return all(statically_known_true((n == own) & ((n == 1) | (step == its))) for n, own, step, its in axes)


def _cat(dtype: DType, parts: Sequence[Array], dim: int = 0) -> Array:
    real = [each for each in parts if each.sizes != (0,)]  # An empty vector may stand among tensors of any shape.
    return np.concatenate([cast(each, dtype) for each in real], dim) if real else parts[0]


def _pad(dtype: DType, x: Array, pad: Sequence[Any], value: Any = 0) -> Array:
    """Negative widths crop."""
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][::-1]
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    return reindex(x, shape, lambda *at: [i - each[0] for i, each in zip(at, widths, strict=True)], cast(value, dtype))


def _scatter(view: Callable[..., Array]) -> Entry:
    def compute(dtype: DType, x: Array, source: Array, *args: Any, **options: Any) -> Array:
        made = array(x.node)
        view(made, *args, **options)[...] = cast(source, dtype)
        return made

    return Entry(compute)


def _diagonal_scatter(dtype: DType, x: Array, source: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    made: Array = array(x.node)
    at = counting(source.sizes[-1:])
    np.moveaxis(made, (dim1, dim2), (-2, -1))[..., at + max(-offset, 0), at + max(offset, 0)] = cast(source, dtype)
    return made


_reshape = _plain(lambda x, size: x.reshape(tuple(size)))

TABLE: Table = {
    aten.alias: _plain(lambda x: x),
    aten.view.default: _reshape,
    aten._unsafe_view: _reshape,
    aten.permute: _plain(lambda x, dims: x.transpose(tuple(dims))),
    aten.expand: _plain(_expand),
    aten.squeeze: _plain(_squeeze),
    aten.unsqueeze: _plain(np.expand_dims),
    aten.slice.Tensor: _plain(_slice),
    aten.select.int: _plain(_select),
    aten.diagonal.default: _plain(_diagonal),
    aten.split_with_sizes: _plain(_split),
    aten.unfold: Entry(_unfold),
    aten.as_strided: Entry(lambda _, x, *__: x, _changes_nothing),
    prims.broadcast_in_dim: _plain(_broadcast_in_dim),
    aten.cat.default: Entry(_cat),
    aten.flip: Entry(lambda _, x, dims: np.flip(x, axes_of(x, dims)) if dims else x),
    aten.repeat: _plain(np.tile),
    aten.roll: Entry(at_least_1d(lambda _, x, shifts, dims=(): np.roll(x, tuple(shifts), tuple(dims) or None))),
    aten.constant_pad_nd: Entry(_pad),
    aten.slice_scatter: _scatter(_slice),
    aten.select_scatter: _scatter(_select),
    aten.diagonal_scatter: Entry(_diagonal_scatter),
}
