"""Windows that treat each channel by itself: depthwise convolution and pooling. Vectors run along the channels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from ckw.ir.powers import power_of_two_below
from ckw.ir.sizes import example
from ckw.ir.types import computed_dtype, kind_of
from ckw.ops.tiled import registers
from ckw.ops.tiled.convolution import Bias, filters, with_bias
from ckw.ops.tiled.extents import capped
from ckw.ops.tiled.product import Index, even_piece, multiply_add
from ckw.ops.tiled.window import Window
from ckw.writer import api as ckw
from ckw.writer.api import KernelWriter, Tensor

# Rows of a window up to this wide are written out, so that neighbouring results share their loads.
_UNROLLED_WIDTH = 7
_UNROLLED_HEIGHT = 3
# The results for each compute unit from which there are enough work-items even if each takes several rows.
_LEAST_FOR_ROWS = 2**15
_MOST_PREFETCHES = 32


@dataclass(frozen=True)
class Patch:
    """How much of the result is computed at once."""

    rows: int
    pixels: int
    lanes: int


def _patch(w: KernelWriter, out: Any, window: Window, dtype: np.dtype[Any]) -> Patch:
    images, height, width, channels = map(example, out.shape)
    lanes = w.target.vector_width(dtype)
    if w.target.path == "cpu":
        pixels = w.choice("PIXELS", even_piece(width, 8), 1, 2, 4, 8)
        # A narrow result has too few pixels to fill the registers, and to use up the cache lines between them.
        vectors = power_of_two_below(min(8 // pixels, channels // lanes)) if width <= 4 else 1
        return Patch(1, pixels, capped(out.dim(3), lanes * vectors))
    lanes = w.choice("LANES", math.gcd(lanes, channels), 1, 2, 4)  # Unaligned vectors are slower than single elements.
    pixels = w.choice("PIXELS", even_piece(width, 2), 1, 2, 4, 8)
    # A GPU's groups share no cache but a distant one, so rows that overlap are best read by one work-item.
    overlap = window.stride[0] < window.size[0] <= _UNROLLED_HEIGHT and window.size[1] <= _UNROLLED_WIDTH
    plenty = images * height * width * channels >= _LEAST_FOR_ROWS * w.target.compute_units
    rows = w.choice("ROWS", even_piece(height, 2 if lanes > 2 else 4) if plenty else 1, 1, 2, 4, 8) if overlap else 1
    return Patch(rows, pixels, lanes)


@contextmanager
def places(w: KernelWriter, out: Any, patch: Patch) -> Iterator[tuple[Index, Index, Index, Index]]:
    """A stage that visits the start of each patch of the result, in the order of memory."""
    (images, height, width, channels), (rows, pixels, lanes) = out.shape, astuple(patch)
    with w.stage("windows"):
        if w.target.path == "cpu" and example(images * height) >= 2 * w.target.compute_units:
            image, i = w.grid(images, height)
            with w.loop(0, width, pixels, peel=True) as j, w.loop(0, channels, lanes) as channel:
                yield image, i, j, channel
        else:
            vectors = ckw.cdiv(channels, lanes)
            image, i, across = w.grid(images, ckw.cdiv(height, rows), ckw.cdiv(width, pixels) * vectors)
            yield image, i * rows, across // vectors * pixels, across % vectors * lanes


def _prefetch(w: KernelWriter, x: Tensor, window: Window, at: tuple[Index, ...], pixels: int) -> None:
    """Asks for the pixels that the tile after next is the first to read, since a CPU does not foresee this order."""
    (image, i, j, channel), (down, across) = at, window.stride
    rows, left = range(max(window.size[0] - down, 0), window.size[0]), window.source(1, j + 2 * pixels, 0)
    if w.target.path == "cpu" and len(rows) * pixels * across <= _MOST_PREFETCHES:
        for p, q in itertools.product(rows, range(pixels * across)):
            x.prefetch((image, window.source(0, i, p), left + q, channel))


def _slide(
    w: KernelWriter,
    window: Window,
    i: Index,
    j: Index,
    patch: Patch,
    load: Callable[[Index, Index], ckw.Tile],
    add: Callable[[int, Index, Index, ckw.Tile], None],
) -> None:
    """Calls `add(row, p, q, tile)` for each tap, with the vectors under it for each row of the patch at (i, j)."""

    def taps(p_first: Index, height: int, q_first: Index, width: int) -> None:
        top, left = window.source(0, i, p_first), window.source(1, j, q_first)
        at = functools.cache(lambda down, across: load(top + down, left + across))
        for row, p, q in np.ndindex(patch.rows, height, width):
            down = row * window.stride[0] + p * window.dilation[0]
            offsets = [pixel * window.stride[1] + q * window.dilation[1] for pixel in range(patch.pixels)]
            add(row, p_first + p, q_first + q, ckw.stack([at(down, across) for across in offsets]))

    if patch.rows > 1:
        return taps(0, window.size[0], 0, window.size[1])
    with w.loop(window.size[0], unroll=window.size[0] <= _UNROLLED_HEIGHT) as p:
        if window.size[1] <= _UNROLLED_WIDTH:
            taps(p, 1, 0, window.size[1])
        else:
            with w.loop(window.size[1]) as q:
                taps(p, 1, q, 1)


def depthwise(w: KernelWriter, x: Tensor, weights: Tensor, bias: Bias, out: Any, window: Window, groups: int) -> None:
    """It also serves groups of a few channels, for which a vector of results spans several groups."""
    dtype, depth, each = computed_dtype(out.dtype), int(weights.dim(3)), int(weights.dim(0) // groups)
    patch = _patch(w, out, window, dtype)
    pixels, lanes = patch.pixels, patch.lanes
    taps = registers.pack(w, filters(weights), lanes, dtype)
    with places(w, out, patch) as (image, i, j, channel):

        def load(row: Index, column: Index) -> ckw.Tile:
            if lanes % each and each % lanes:  # Where groups begin differs from one vector to the next.
                sources = ckw.minimum((channel + ckw.arange(lanes)) // each, groups - 1) * depth + c
                return x.load((image, row, column, sources), lanes).astype(dtype)
            inputs = x.load((image, row, column, channel // each * depth + c), ckw.cdiv(lanes, each) * depth)
            return inputs.astype(dtype)[np.arange(lanes) // each * depth]

        def add(row: int, p: Index, q: Index, tile: ckw.Tile) -> None:
            tap = taps.load((0, channel // lanes, (p * window.size[1] + q) * depth + c, 0), lanes)
            acc[row].set(multiply_add(acc[row], tile, tap))

        acc = [w.var(with_bias(ckw.zeros((pixels, lanes), dtype), bias, channel)) for _ in range(patch.rows)]
        _prefetch(w, x, window, (image, i, j, channel // each * depth), pixels)
        with w.loop(depth) as c:
            _slide(w, window, i, j, patch, load, add)
        for row, total in enumerate(acc):
            out.store(total, (image, i + row, j, channel))


def lowest(dtype: np.dtype[Any]) -> Any:
    """What never wins a maximum."""
    return -np.inf if kind_of(dtype) == "f" else False if dtype.kind == "b" else np.iinfo(dtype).min


def taps_inside(window: Window, axis: int, position: Any, size: int) -> Any:
    """How many taps of an undilated window lie inside the image. It works on arrays and on tiles."""
    first = window.source(axis, position, 0)
    return np.minimum(first + window.size[axis], size) - np.maximum(first, 0)


def pool(w: KernelWriter, x: Tensor, *, out: Any, kind: str, window: Window, exclude_padding: bool) -> None:
    dtype = computed_dtype(out.dtype)
    patch = _patch(w, out, window, dtype)
    patch = replace(patch, pixels=min(patch.pixels, max(1, 16 // window.stride[1])))  # Far windows share nothing.
    pixels, lanes = patch.pixels, patch.lanes
    fill = lowest(dtype) if kind == "max" else 0

    def counts(i: Index, j: Index) -> Any:
        if not exclude_padding or not window.padded:
            return window.size[0] * window.size[1]
        columns = j + ckw.arange(pixels).reshape(pixels, 1)
        return (taps_inside(window, 0, i, x.dim(1)) * taps_inside(window, 1, columns, x.dim(2))).astype(dtype)

    with places(w, out, patch) as (image, i, j, channel):

        def load(row: Index, column: Index) -> ckw.Tile:
            vector = x.load((image, row, column, channel), lanes, fill=fill).astype(dtype)
            return vector * vector if kind == "l2" else vector

        def add(row: int, p: Index, q: Index, tile: ckw.Tile) -> None:
            acc[row].set(ckw.maximum(acc[row], tile) if kind == "max" else acc[row] + tile)

        acc = [w.var(ckw.full((pixels, lanes), fill, dtype)) for _ in range(patch.rows)]
        _prefetch(w, x, window, (image, i, j, channel), pixels)
        _slide(w, window, i, j, patch, load, add)
        for row, total in enumerate(acc):
            result = total if kind == "max" else total / counts(i + row, j)
            out.store(ckw.sqrt(result) if kind == "l2" else result, (image, i + row, j, channel))
