"""Pools in two or three dimensions, computed channels-last."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ckw import ops
from ckw.fusion.api import reindex, vjp
from ckw.fusion.graph import DType, packs
from ckw.fusion.numpy.lengths import as_shape
from ckw.fusion.numpy.makers import counting
from ckw.fusion.tracing.array import array
from ckw.torch.table.convolutions import for_each_axis
from ckw.torch.table.entries import Array, Entry, Table, cast, filled, of_floats, wide

aten = torch.ops.aten


@dataclass(frozen=True)
class _Axis:
    """Where the windows lie along one dimension of `length` pixels."""

    length: Any
    taps: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @functools.cached_property
    def count(self) -> Any:
        room = self.length + 2 * self.padding - self.dilation * (self.taps - 1) - 1
        if not self.ceil_mode:
            return room // self.stride + 1
        count = (room + self.stride - 1) // self.stride + 1
        return count - 1 if (count - 1) * self.stride >= self.length + self.padding else count

    @property
    def sides(self) -> tuple[int, int]:
        """The padding before and after, with what `ceil_mode` adds."""
        beyond = (self.count - 1) * self.stride + self.taps - self.padding - self.length
        return self.padding, max(int(beyond), 0) if self.ceil_mode else self.padding

    def pixel(self, window: Any, tap: Any) -> Any:
        return window * self.stride + tap * self.dilation - self.padding

    def covered(self, with_padding: bool) -> Array:
        """How many pixels each window has."""
        start, margin = self.pixel(counting(as_shape(self.count)), 0), self.padding * with_padding
        return np.minimum(start + self.taps, self.length + margin) - np.maximum(start, -margin)


def _axes(x: Array, rank: int, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> list[_Axis]:
    options = (for_each_axis(each, rank) for each in (size, stride or size, padding, dilation))
    return [_Axis(*each) for each in zip(x.shape[1:-1], *options, [ceil_mode] * rank, strict=True)]


def _windows(x: Array, axes: Sequence[_Axis], fill: Any) -> Array:
    """As (image, *window, tap, channel)."""
    rank, taps = len(axes), [each.taps for each in axes]

    def source(image: Any, *at: Any) -> Any:
        return image, *(each.pixel(at[axis], at[rank + axis]) for axis, each in enumerate(axes)), at[-1]

    return reindex(x, (x.shape[0], *(each.count for each in axes), *taps, x.shape[-1]), source, fill)


def _taps(axes: Sequence[_Axis]) -> tuple[int, ...]:
    return tuple(range(1 + len(axes), 1 + 2 * len(axes)))


def _numbered(x: Array) -> Array:
    """Each pixel's number in its image."""
    return array(packs.numbered((1, *x.sizes[1:-1], 1)))


def _winner(taps: Array, at: Array, top: Array, over: tuple[int, ...]) -> Array:
    """The number of the last NaN, or else of the first of the largest. Padding is numbered -1."""
    wins = (taps == np.expand_dims(top, over)) & (at >= 0)
    return abs(np.where(np.isnan(taps), -at, np.where(wins, at, np.iinfo(at.dtype).max)).min(axis=over))


def _max(
    x: Array, rank: int, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> Any:
    axes = _axes(x, rank, size, stride, padding, dilation, ceil)
    if rank == 2 and all(each.dilation == 1 for each in axes):
        options = {"stride": tuple(each.stride for each in axes), "padding": tuple(each.sides for each in axes)}
        top = ops.pool2d(x, "max", tuple(each.taps for each in axes), **options)
    else:
        top = _windows(x, axes, -np.inf).max(axis=_taps(axes))
    return top, lambda: _winner(_windows(x, axes, -np.inf), _windows(_numbered(x), axes, -1), top, _taps(axes))


def _max_backward(g: Array, x: Array, rank: int, *options: Any) -> Array:
    axes, winner = _axes(x, rank, *options[:-1]), options[-1]
    chosen = _windows(_numbered(x), axes, -1) == np.expand_dims(winner, _taps(axes))
    shares = np.where(chosen, np.expand_dims(wide(g), _taps(axes)), 0)
    return vjp(lambda x: _windows(x, axes, 0), filled(x.shape, 0, shares.dtype))[1](shares)[0]


def _mean(
    x: Array,
    rank: int,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Array:
    axes = _axes(x, rank, size, stride, padding, 1, ceil)
    total = _windows(wide(x), axes, 0).sum(axis=_taps(axes))
    if divisor or not (ceil or (any(each.padding for each in axes) and not count_include_pad)):
        return total / (divisor or math.prod(each.taps for each in axes))
    counts = (each.covered(count_include_pad)[(..., *[None] * (rank - axis))] for axis, each in enumerate(axes))
    return total / cast(math.prod(counts), total.dtype)


def _spans(x: Array, axis: int, count: int, fill: Any) -> tuple[Array, Array]:
    """An adaptive pool's windows along one axis, with their taps along the next, and how many taps each has.

    Window `i` goes from `i * length / count` rounded down, to the next one's start rounded up.
    """
    length = int(x.shape[axis])

    def width(i: Any) -> Any:
        return -(-(i + 1) * length // max(count, 1)) - i * length // max(count, 1)

    def source(*at: Any) -> Any:
        return *at[:axis], at[axis] * length // max(count, 1) + at[axis + 1], *at[axis + 2 :]

    taps = reindex(x, (*x.shape[:axis], count, max(map(width, range(count)), default=1), *x.shape[axis + 1 :]), source)
    widths = width(counting((count,)))[(..., *[None] * (x.ndim - 1 - axis))]
    return np.where(counting(taps.sizes, axis + 1) < widths[..., None], taps, fill), widths


def _adaptive_mean(x: Array, rank: int, size: Sequence[int]) -> Array:
    x = wide(x)
    for axis, count in enumerate(for_each_axis(size, rank), 1):
        taps, widths = _spans(x, axis, count, 0)
        x = taps.sum(axis=axis + 1) / cast(widths, x.dtype)
    return x


def _adaptive_max(x: Array, rank: int, size: Sequence[int]) -> Any:
    taps, at = x, _numbered(x)
    for axis, count in enumerate(for_each_axis(size, rank)):
        taps, at = _spans(taps, 1 + 2 * axis, count, -np.inf)[0], _spans(at, 1 + 2 * axis, count, -1)[0]
    over = tuple(range(2, 2 + 2 * rank, 2))
    return (top := taps.max(axis=over)), lambda: _winner(taps, at, top, over)


def _adaptive_max_backward(g: Array, x: Array, rank: int, winner: Array) -> Array:
    total = filled((x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]), 0, wide(g).dtype)
    np.add.at(total, (counting(g.sizes, 0), winner, counting(g.sizes, rank + 1)), wide(g))
    return total.reshape(x.shape)


def _gradient(pool: Callable[..., Array]) -> Callable[..., Array]:
    return lambda g, x, *options: vjp(lambda x: pool(x, *options), wide(x))[1](wide(g))[0]


def _adaptive_backward(g: Array, x: Array, rank: int) -> Array:
    return _gradient(_adaptive_mean)(g, x, rank, g.shape[1:-1])


def _channels_last(pool: Callable[..., Any], rank: int, tensors: int = 1) -> Entry:
    """The pool takes so many tensors, then the rank, and then its other arguments. One image counts as a batch."""

    def compute(_: DType, *args: Any) -> Any:
        is_batch = args[0].ndim == rank + 2

        def turned(x: Any) -> Any:
            return np.moveaxis(x if is_batch else x[None], 1, -1) if isinstance(x, np.ndarray) else x

        def back(x: Array) -> Array:
            return np.moveaxis(x, -1, 1) if is_batch else np.moveaxis(x[0], -1, 0)

        found = pool(*map(turned, args[:tensors]), rank, *map(turned, args[tensors:]))
        return (back(found[0]), lambda: back(found[1]())) if isinstance(found, tuple) else back(found)

    return Entry(compute, of_floats)


_POOLS: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": _max,
    "max_pool{}d_with_indices_backward": _max_backward,
    "adaptive_max_pool{}d": _adaptive_max,
    "adaptive_max_pool{}d_backward": _adaptive_max_backward,
    "avg_pool{}d": _mean,
    "avg_pool{}d_backward": _gradient(_mean),
    "_adaptive_avg_pool{}d": _adaptive_mean,
    "_adaptive_avg_pool{}d_backward": _adaptive_backward,
}

TABLE: Table = {
    getattr(aten, name.format(rank)): _channels_last(pool, rank, 1 + name.endswith("backward"))
    for rank in (2, 3)
    for name, pool in _POOLS.items()
}
