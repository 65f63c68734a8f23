"""Convolutions in one to three dimensions. Each turns its operands channels-last, which moves no data.

A result turned back keeps that layout through the layers that follow, so the next convolution finds what it wants.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ckw import ops
from ckw.fusion.api import reindex, vjp
from ckw.fusion.graph import DType
from ckw.torch.table.entries import Array, Entry, Table, filled, of_floats, wide

aten = torch.ops.aten


def for_each_axis(values: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """One value stands for all."""
    given = [values] if isinstance(values, int) else values
    return tuple(map(int, given)) * (rank // len(given))


@dataclass(frozen=True)
class _Convolution:
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def _planar(self, x: Array, w: Array, bias: Array) -> Array:
        """Over the last two dimensions."""
        stride, padding = (1, *self.stride)[-2:], (0, *self.padding)[-2:]
        return ops.conv2d(
            x, w, bias, stride=stride, padding=padding, dilation=(1, *self.dilation)[-2:], groups=self.groups
        )

    def _spatial(self, x: Array, w: Array, bias: Array) -> Array:
        """The planes are images, and those under the filter are further channels of each group."""
        (images, depth, *plane, channels), (taps, *_, each) = x.shape, w.shape[1:]
        stride, padding, dilation = self.stride[0], self.padding[0], self.dilation[0]
        planes = (depth + 2 * padding - dilation * (taps - 1) - 1) // stride + 1

        def source(n: Any, d: Any, i: Any, j: Any, group: Any, tap: Any, c: Any) -> Any:
            return n, d * stride + tap * dilation - padding, i, j, group * each + c

        stacked = reindex(x, (images, planes, *plane, self.groups, taps, each), source)
        filters = np.moveaxis(w, 1, 3).reshape(w.shape[0], *w.shape[2:4], taps * each)
        found = self._planar(stacked.reshape(images * planes, *plane, taps * channels), filters, bias)
        return found.reshape(images, planes, *found.shape[1:])

    def __call__(self, x: Array, w: Array, bias: Array = None) -> Array:
        x, w = np.moveaxis(x, 1, -1), np.moveaxis(w, 1, -1)
        if x.ndim == 3:
            return np.moveaxis(self._planar(x[:, None], w[:, None], bias)[:, 0], -1, 1)
        return np.moveaxis((self._planar if x.ndim == 4 else self._spatial)(x, w, bias), -1, 1)

    def cropped(self, images: Array, w: Array, like: Array) -> Array:
        """Without the results that a transposed convolution's extra padding adds."""
        return self(images, w)[tuple(map(slice, like.shape))]

    def transposed(self, x: Array, w: Array, extra: Sequence[int]) -> Array:
        """The gradient for the images that would give `x`."""
        axes = zip(x.shape[2:], w.shape[2:], self.stride, self.padding, self.dilation, extra, strict=True)
        sizes = [(size - 1) * step - 2 * pad + gap * (taps - 1) + more + 1 for size, taps, step, pad, gap, more in axes]
        images = filled((x.shape[0], w.shape[1] * self.groups, *sizes), 0, x.dtype)
        return vjp(lambda images: self.cropped(images, w, x), images)[1](x)[0]


def _convolution(_: DType, x: Array, w: Array, bias: Array, *options: Any) -> Array:
    *window, transposed, extra, groups = options
    stride, padding, dilation, extra = (for_each_axis(each, x.ndim - 2) for each in (*window, extra))
    convolve = _Convolution(stride, padding, dilation, int(groups))
    if not transposed:
        return convolve(x, w, bias)
    found = convolve.transposed(wide(x), wide(w), extra)
    return found if bias is None else found + wide(bias)[(..., *[None] * (x.ndim - 2))]


def _backward(dtype: DType, g: Array, x: Array, w: Array, _: Any, *options: Any) -> tuple[Any, ...]:
    *window, transposed, _extra, groups, _wanted = options
    stride, padding, dilation = (for_each_axis(each, x.ndim - 2) for each in window)
    convolve = _Convolution(stride, padding, dilation, int(groups))

    def of_x() -> Array:
        return convolve.cropped(g, w, x) if transposed else vjp(lambda x: convolve(x, w), x)[1](g)[0]

    def of_w() -> Array:
        if transposed:
            return vjp(lambda w: convolve.cropped(g, w, x), w)[1](x)[0]
        return vjp(lambda w: convolve(x, w), w)[1](g)[0]

    return of_x, of_w, lambda: wide(g).sum(axis=(0, *range(2, g.ndim)))


def _has_channels(x: Any, *others: Any) -> bool:
    return of_floats(x) and all(each.shape[1] != 0 for each in (x, *others[:1]))


TABLE: Table = {
    aten.convolution.default: Entry(_convolution, _has_channels),
    aten.convolution_backward.default: Entry(_backward, _has_channels),
}
