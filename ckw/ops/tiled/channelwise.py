"""Windows that treat each channel by itself: depthwise convolution and pooling. Vectors run along the channels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
_MOST_PREFETCHES = 32


def _tile(w: KernelWriter, out: Any, dtype: np.dtype[Any]) -> tuple[int, int]:
    """How many neighbouring pixels, and how many channels, are computed at once."""
    _, _, width, channels = map(example, out.shape)
    lanes = w.target.vector_width(dtype)
    most = 8 if w.target.path == "cpu" else 4
    pixels = w.choice("PIXELS", even_piece(width, most), 1, 2, 4, 8)
    # A narrow result has too few pixels to fill a CPU's registers, and to use up the cache lines between them.
    vectors = power_of_two_below(min(most // pixels, channels // lanes)) if w.target.path == "cpu" and width <= 4 else 1
    return pixels, capped(out.dim(3), lanes * vectors)


@contextmanager
def places(w: KernelWriter, out: Any, pixels: int, lanes: int) -> Iterator[tuple[Index, Index, Index, Index]]:
    """A stage that visits the start of each tile of the result, in the order of memory."""
    images, height, width, channels = out.shape
    with w.stage("windows"):
        if w.target.path == "cpu" and example(images * height) >= 2 * w.target.compute_units:
            image, i = w.grid(images, height)
            with w.loop(0, width, pixels) as j, w.loop(0, channels, lanes) as channel:
                yield image, i, j, channel
        else:
            vectors = ckw.cdiv(channels, lanes)
            image, i, across = w.grid(images, height, ckw.cdiv(width, pixels) * vectors)
            yield image, i, across // vectors * pixels, across % vectors * lanes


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
    pixels: int,
    load: Callable[[Index, Index], ckw.Tile],
    add: Callable[[Index, Index, ckw.Tile], None],
) -> None:
    """Calls `add(p, q, tile)` for each tap, with the vectors under it for `pixels` results from (i, j) onwards."""

    def row_of_taps(p: Index, first: Index, count: int) -> None:
        row, left = window.source(0, i, p), window.source(1, j, first)
        at = functools.cache(lambda offset: load(row, left + offset))
        for q in range(count):
            offsets = [pixel * window.stride[1] + q * window.dilation[1] for pixel in range(pixels)]
            add(p, first + q, ckw.stack(map(at, offsets)))

    with w.loop(window.size[0], unroll=window.size[0] <= 3) as p:
        if window.size[1] <= _UNROLLED_WIDTH:
            row_of_taps(p, 0, window.size[1])
        else:
            with w.loop(window.size[1]) as q:
                row_of_taps(p, q, 1)


def depthwise(w: KernelWriter, x: Tensor, weights: Tensor, bias: Bias, out: Any, window: Window, groups: int) -> None:
    """It also serves groups of a few channels, for which a vector of results spans several groups."""
    dtype, depth, each = computed_dtype(out.dtype), int(weights.dim(3)), int(weights.dim(0) // groups)
    pixels, lanes = _tile(w, out, dtype)
    taps = registers.pack(w, filters(weights), lanes, dtype)
    with places(w, out, pixels, lanes) as (image, i, j, channel):

        def load(row: Index, column: Index) -> ckw.Tile:
            if lanes % each and each % lanes:  # Where groups begin differs from one vector to the next.
                sources = ckw.minimum((channel + ckw.arange(lanes)) // each, groups - 1) * depth + c
                return x.load((image, row, column, sources), lanes).astype(dtype)
            inputs = x.load((image, row, column, channel // each * depth + c), ckw.cdiv(lanes, each) * depth)
            return inputs.astype(dtype)[np.arange(lanes) // each * depth]

        def add(p: Index, q: Index, tile: ckw.Tile) -> None:
            tap = taps.load((0, channel // lanes, (p * window.size[1] + q) * depth + c, 0), lanes)
            acc.set(multiply_add(acc, tile, tap))

        acc = w.var(with_bias(ckw.zeros((pixels, lanes), dtype), bias, channel))
        _prefetch(w, x, window, (image, i, j, channel // each * depth), pixels)
        with w.loop(depth) as c:
            _slide(w, window, i, j, pixels, load, add)
        out.store(acc, (image, i, j, channel))


def lowest(dtype: np.dtype[Any]) -> Any:
    """What never wins a maximum."""
    return -np.inf if kind_of(dtype) == "f" else False if dtype.kind == "b" else np.iinfo(dtype).min


def taps_inside(window: Window, axis: int, position: Any, size: int) -> Any:
    """How many taps of an undilated window lie inside the image. It works on arrays and on tiles."""
    first = window.source(axis, position, 0)
    return np.minimum(first + window.size[axis], size) - np.maximum(first, 0)


def pool(w: KernelWriter, x: Tensor, *, out: Any, kind: str, window: Window, exclude_padding: bool) -> None:
    dtype = computed_dtype(out.dtype)
    pixels, lanes = _tile(w, out, dtype)
    pixels = min(pixels, max(1, 16 // window.stride[1]))  # Windows that lie far apart share nothing.
    fill = lowest(dtype) if kind == "max" else 0
    with places(w, out, pixels, lanes) as (image, i, j, channel):

        def load(row: Index, column: Index) -> ckw.Tile:
            vector = x.load((image, row, column, channel), lanes, fill=fill).astype(dtype)
            return vector * vector if kind == "l2" else vector

        def add(p: Index, q: Index, tile: ckw.Tile) -> None:
            acc.set(ckw.maximum(acc, tile) if kind == "max" else acc + tile)

        acc = w.var(ckw.full((pixels, lanes), fill, dtype))
        _prefetch(w, x, window, (image, i, j, channel), pixels)
        _slide(w, window, i, j, pixels, load, add)
        result: ckw.Tile = acc
        if kind != "max":
            count: Any = window.size[0] * window.size[1]
            if exclude_padding and window.padded:
                columns = j + ckw.arange(pixels).reshape(pixels, 1)
                count = (taps_inside(window, 0, i, x.dim(1)) * taps_inside(window, 1, columns, x.dim(2))).astype(dtype)
            result = ckw.sqrt(acc / count) if kind == "l2" else acc / count
        out.store(result, (image, i, j, channel))
