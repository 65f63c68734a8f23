"""Convolution as a matrix product: a row for each pixel of the result, and a step of the depth for each weight."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ckw.ir.sizes import example
from ckw.ir.types import computed_dtype
from ckw.ops.tiled import blocks, cores, registers
from ckw.ops.tiled.extents import always
from ckw.ops.tiled.product import Factors, Index, Product, Shape, distance, run_multiple, unravel
from ckw.ops.tiled.window import Window
from ckw.writer import api as ckw
from ckw.writer.api import KernelWriter, Tensor

# Taps are read as one run only while that is short enough to leave a choice of where a pass ends.
_LONGEST_RUN = 1024
# How many times larger than the images and the result together a padded copy may be.
_MOST_PADDED = 4

Bias = Tensor | None


def with_bias(tile: ckw.Tile, bias: Bias, channel: Index) -> ckw.Tile:
    return tile if bias is None else tile + bias.load(channel, tile.shape[-1]).astype(tile.dtype)


def filters(weights: Tensor, groups: int = 1) -> Factors:
    """For each group, a matrix with a column for each filter. Past its last column come the next group's."""
    whole, each = Factors.of(weights.merge(1, 2, 3)).T, weights.dim(0) // groups
    return whole.moved(lambda group, k, column: (0, k, group * each + column), count=groups, columns=each)


def _tap(x: Tensor, window: Window, groups: int, group: Index, row: Index, k: Index) -> tuple[Any, Any]:
    """The coordinates of step `k` of the window numbered `row`, and whether the window has such a step."""
    images, height, width, channels = x.shape
    image, i, j = unravel(row, (images, *window.positions(height, width)))
    p, q, channel = unravel(k, (*window.size, channels // groups))
    at = image, window.source(0, i, p), window.source(1, j, q), group * (channels // groups) + channel
    return at, p < window.size[0]


def _patches(x: Tensor, window: Window, groups: int) -> Factors:
    """For each group, a matrix with a row for each place of the window."""
    images, height, width, channels = x.shape

    def read(group: Index, row: Index, k: Index, shape: Shape, flipped: bool) -> ckw.Tile:
        # A vector that might cross from one tap to the next is gathered lane by lane.
        steps = k if always(channels // groups % shape[1], 0) else k + ckw.arange(shape[1])
        taps = [_tap(x, window, groups, group, row + offset, steps) for offset in range(shape[0])]
        return ckw.stack([x.load(at, shape[1], where=exists) for at, exists in taps], axis=int(flipped))

    def locate(group: Index, row: Index, k: Index) -> tuple[Tensor, tuple[Index, ...], Any]:
        return x, *_tap(x, window, groups, group, row, k)

    rows, depth = images * math.prod(window.positions(height, width)), math.prod(window.size) * channels // groups
    return Factors(read, groups, rows, depth, x.dtype, multiple=run_multiple(x, 3, channels // groups), locate=locate)


def _as_product(left: Factors, weights: Tensor, bias: Bias, out: Any) -> Product:
    right, pixels = filters(weights, left.count), out.merge(0, 1, 2)

    def store(group: Index, row: Index, column: Index, tile: ckw.Tile) -> None:
        channel = group * right.columns + column
        own = column + ckw.arange(tile.shape[1]) < right.columns if left.count > 1 else None
        pixels.store(with_bias(tile, bias, channel), (row, channel), where=own)

    return Product(left, right, left.count, computed_dtype(out.dtype), store)


def _padded(w: KernelWriter, x: Tensor, window: Window, dtype: np.dtype[Any]) -> Tensor:
    """The images with their padding, contiguous and in `dtype`, so that the inner loop needs no tests."""
    images, height, width, channels = x.shape
    if not window.padded and x.dtype == dtype and distance(x.merge(2, 3), 2) == 1:
        return x
    (top, bottom), (left, right) = window.padding
    padded = w.scratch(dtype, (images, top + height + bottom, left + width + right, channels), name="padded")
    lanes = w.target.vector_width(dtype)
    with w.stage("pad"):
        image, i = w.grid(images, padded.dim(1))
        with w.loop(0, padded.dim(2, 3), lanes) as k:
            padded.merge(2, 3).store(x.merge(2, 3).load((image, i - top, k - left * channels), lanes), (image, i, k))
    return padded


def _tested_runs(x: Tensor, window: Window, groups: int, length: int, dtype: np.dtype[Any]) -> registers.Runs:
    """Each tap as a run, read from the images as they are, for padding that would dwarf them."""

    def read(group: Index, row: Index, run: Index, k: Index) -> ckw.Tile:
        (*pixel, first), _ = _tap(x, window, groups, group, row, run * length)
        return x.load((*pixel, first + k)).astype(dtype)

    return registers.Runs(length, read)


def direct(w: KernelWriter, x: Tensor, weights: Tensor, bias: Bias, out: Any, window: Window, groups: int) -> None:
    """The cpu path. Each row of a register tile reads its own pixel's taps from the padded image."""
    product = _as_product(_patches(x, window, groups), weights, bias, out)
    (images, height, width, channels), (down, across) = x.shape, map(sum, window.padding)
    if example(images * (height + down) * (width + across) * channels) > _MOST_PADDED * example(x.size + out.size):
        return registers.multiply(w, product, "stage", _tested_runs(x, window, groups, weights.dim(3), product.dtype))
    padded, bare = _padded(w, x, window, product.dtype), replace(window, padding=((0, 0), (0, 0)))
    lines, each = padded.merge(2, 3), weights.dim(3)
    joined = groups == 1 and window.dilation[1] == 1 and window.size[1] * example(each) <= _LONGEST_RUN
    length = each * window.size[1] if joined else each

    def read(group: Index, row: Index, run: Index, k: Index) -> ckw.Tile:
        image, i, j = unravel(row, out.shape[:3])
        p, q = (run, 0) if joined else unravel(run, window.size)
        at = image, bare.source(0, i, p), bare.source(1, j, q) * x.dim(3) + group * each + k
        return lines.load(at)

    return registers.multiply(w, product, "stage", registers.Runs(length, read))


def implicit(w: KernelWriter, x: Tensor, weights: Tensor, bias: Bias, out: Any, window: Window, groups: int) -> None:
    """The gpu path. Taps are gathered on their way into local memory."""
    blocks.multiply(w, _as_product(_patches(x, window, groups), weights, bias, out))


def on_cores(w: KernelWriter, x: Tensor, weights: Tensor, bias: Bias, out: Any, window: Window, groups: int) -> None:
    """float16 on tensor cores. If taps are not whole chunks of memory, the matrix of patches is built first."""
    cores.multiply(w, _as_product(_patches(x, window, groups), weights, bias, out))


def pointwise(w: KernelWriter, x: Tensor, weights: Tensor, bias: Bias, *, out: Any, **_: Any) -> None:
    """A 1x1 filter with no stride, padding or groups: the images are the left operand as they are."""
    product = _as_product(Factors.of(x.merge(0, 1, 2)), weights, bias, out)
    if w.target.path == "cpu":
        registers.multiply(w, product, "stage")
    else:
        blocks.multiply(w, product)
