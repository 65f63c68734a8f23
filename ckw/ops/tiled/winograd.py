"""Winograd's convolution for 3x3 filters, which trades most of the multiplications for additions.

A square of `side` by `side` results comes from `(side + 2)²` matrix products, between the filters and the image each
evaluated as a polynomial at the points 0, ±p for each p of `_POINTS`, and infinity.

That rounds in proportion to the largest pixel under the square times the largest tap, which may dwarf all that one
result is made of. Two more products tell: one sums those largest terms over the channels, and the other sums what the
faintest window allows. A square that fails this test is computed again, directly.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckw.ir.sizes import example, prefer
from ckw.ops.tiled import blocks, registers
from ckw.ops.tiled.convolution import Bias, filters, with_bias
from ckw.ops.tiled.extents import is_static
from ckw.ops.tiled.product import Factors, Index, Product, Shape, even_piece, multiply_add, unravel
from ckw.ops.tiled.window import Window
from ckw.writer import api as ckw
from ckw.writer.api import KernelWriter, Tensor

# Points on either side of 1, at about the same ratio, round several times less than the customary 1 and 2.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}
# The most that a work-item keeps of transformed images, and of products.
_PRIVATE_BYTES = 600 * 2**10
# Filters up to this size stay in the cache that the cores share.
_SHARED_CACHE_BYTES = 12 * 2**20
# What is rounded may be this many times a window's pixels by the least tap, and by the mean of all taps but the
# largest. The first bounds the error for any data, and the second lowers it unless pixels meet only the least taps.
# A larger square needs more room on ordinary data, as its windows have less in common.
_LENIENCE = {2: (64, 12), 4: (192, 26)}
_DTYPE = np.dtype(np.float32)
# A work-item has room for this many dynamic channels. There is one limit, so that passing it costs one build.
_MOST_CHANNELS = 128
# The width of panels for a dynamic number of filters.
_PANEL = 64

Line = Sequence[ckw.Tile]


def products_for(side: int) -> int:
    """How many products a square takes, with the two that test its rounding."""
    return (side + 2) ** 2 + 2


def _weighted(factors: Iterable[float], values: Line) -> ckw.Tile:
    (factor, value), *rest = sorted(zip(map(float, factors), values, strict=True), key=lambda term: term[0] != 1)
    total = value if factor == 1 else value * factor
    for factor, value in rest:
        total = total + value if factor == 1 else multiply_add(total, value, ckw.full((), factor, _DTYPE))
    return total


def _image_line(points: Sequence[float], d: Line) -> list[ckw.Tile]:
    squares = [point**2 for point in points]
    whole, result = np.poly(squares)[::-1], []
    for point in points:
        others = np.atleast_1d(np.poly([square for square in squares if square != point**2]))[::-1]
        even, odd = _weighted(others, d[2::2]), _weighted(others, d[1:-1:2])
        result += [_weighted((1, sign * point), (even, odd)) for sign in (1, -1)]
    return [_weighted(whole, d[0::2]), *result, _weighted(whole, d[1::2])]


def _filter_line(points: Sequence[float], g: Line) -> list[ckw.Tile]:
    finite = [0.0, *(sign * point for point in points for sign in (1, -1))]
    scales = [math.prod(point - other for other in finite if other != point) for point in finite]
    rest = [
        _weighted([point**power / scale for power in range(3)], g) for point, scale in zip(finite, scales, strict=True)
    ]
    return [g[0] * (1 / scales[0]), *rest[1:], g[2]]


def _result_line(points: Sequence[float], m: Line) -> list[ckw.Tile]:
    pairs = list(zip(m[1:-1:2], m[2:-1:2], strict=True))
    sides = [plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]
    result = [_weighted([point**power for point in points], sides[power % 2]) for power in range(len(m) - 2)]
    return [m[0] + result[0], *result[1:-1], result[-1] + m[-1]]


def _both_ways(line: Callable[[Sequence[float], Line], list[ckw.Tile]], side: int, values: Line) -> list[ckw.Tile]:
    """Transforms a square, given row by row, along its rows and then down its columns."""
    size = math.isqrt(len(values))
    rows = [line(_POINTS[side], values[start : start + size]) for start in range(0, len(values), size)]
    columns = [line(_POINTS[side], column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


def _extreme(pick: Callable[[ckw.Tile, ckw.Tile], ckw.Tile], values: Line) -> ckw.Tile:
    """Of floats with no sign, whose bits are in their order. Integers need no care for NaN, and halves no waiting."""
    if len(values) == 1:
        return values[0]
    halves = values[: len(values) // 2], values[len(values) // 2 :]
    return pick(*(_extreme(pick, half).view(np.int32) for half in halves)).view(_DTYPE)


_largest, _least = functools.partial(_extreme, ckw.maximum), functools.partial(_extreme, ckw.minimum)


def _threes(line: Line) -> list[ckw.Tile]:
    """The sums of three neighbours, in a line of even length."""
    middles = [(at, line[at + 1] + line[at + 2]) for at in range(0, len(line) - 2, 2)]
    return [middle + line[end] for at, middle in middles for end in (at, at + 3)]


def _image_sizes(pixels: Line, rows: Index, columns: Index) -> list[ckw.Tile]:
    """A square's largest pixel, and the least sum of a window's. Only so many rows and columns of windows exist."""

    def least(sums: Line, count: Index) -> ckw.Tile:
        return _least([sums[0], *(ckw.where(at < count, sums[at], math.inf) for at in range(1, len(sums)))])

    sizes, width = [abs(each) for each in pixels], math.isqrt(len(pixels))
    across = [_threes(sizes[start : start + width]) for start in range(0, len(sizes), width)]
    return [_largest(sizes), least([least(_threes(column), rows) for column in zip(*across, strict=True)], columns)]


def _filter_sizes(taps: Line, side: int) -> list[ckw.Tile]:
    """What multiplies the `_image_sizes`."""
    sizes, (times_least, times_mean) = [abs(each) for each in taps], _LENIENCE[side]
    largest = _largest(sizes)
    mean = (functools.reduce(operator.add, sizes) - largest) * (1 / (len(sizes) - 1))
    return [largest, _least([_least(sizes) * times_least, mean * times_mean])]


@dataclass(frozen=True)
class _Convolution:
    w: KernelWriter
    x: Tensor
    weights: Tensor
    bias: Bias
    out: Any
    window: Window
    side: int

    @property
    def points(self) -> int:
        return products_for(self.side)

    @property
    def squares(self) -> tuple[int, int, int]:
        images, height, width, _ = self.out.shape
        return images, ckw.cdiv(height, self.side), ckw.cdiv(width, self.side)

    @property
    def lanes(self) -> int:
        return self.w.target.vector_width(_DTYPE)

    def transform_filters(self, width: int) -> tuple[Tensor, Tensor]:
        """Stages that pack them as (1, panel, tap and channel, width), and give (panel, point, channel, width)."""
        (count, _, _, channels), lanes = self.weights.shape, min(self.lanes, width)
        plain = registers.pack(self.w, filters(self.weights), width, _DTYPE)
        panels = self.w.scratch(_DTYPE, (ckw.cdiv(count, width), self.points, channels, width), name="filters")
        with self.w.stage("filters"):
            panel, channel, j = self.w.grid(panels.dim(0), channels, ckw.cdiv(width, lanes))
            taps = [plain.load((0, panel, tap * channels + channel, j * lanes), lanes) for tap in range(9)]
            for point, value in enumerate(
                [*_both_ways(_filter_line, self.side, taps), *_filter_sizes(taps, self.side)]
            ):
                panels.store(value, (panel, point, channel, j * lanes))
        return plain, panels

    def _pixel(self, square: Index, p: Index, q: Index, channel: Index) -> ckw.Tile:
        image, i, j = unravel(square, self.squares)
        at = image, self.window.source(0, i * self.side, p), self.window.source(1, j * self.side, q), channel
        return self.x.load(at, self.lanes).astype(_DTYPE)

    def transform_image(self, square: Index, channel: Index, into: Tensor, row: Index) -> None:
        """One vector of channels of one square, into a tensor of shape (row, point, channel)."""
        side, (_, *place) = self.side, unravel(square, self.squares)
        pixels = [self._pixel(square, p, q, channel) for p, q in itertools.product(range(side + 2), repeat=2)]
        rows, columns = (size - at * side for size, at in zip(self.out.shape[1:3], place, strict=True))
        for point, value in enumerate([*_both_ways(_image_line, side, pixels), *_image_sizes(pixels, rows, columns)]):
            into.store(value, (row, point, channel))

    def transform_images(self) -> Tensor:
        """A stage that transforms every square."""
        count, channels = math.prod(self.squares), self.x.dim(3)
        images = self.w.scratch(_DTYPE, (count, self.points, ckw.round_up(channels, self.lanes)), name="images")
        with self.w.stage("images"):
            square, c = self.w.grid(count, ckw.cdiv(channels, self.lanes))
            self.transform_image(square, c * self.lanes, images, square)
        return images

    def finish(self, plain: Tensor, square: Index, channel: Index, products: Line) -> None:
        """Stores one vector of channels of one square."""
        w, side, lanes = self.w, self.side, self.lanes
        image, i, j = unravel(square, self.squares)
        *transformed, rounded, allowed = products
        results = ckw.stack(_both_ways(_result_line, side, transformed))
        kept = w.private(_DTYPE, (side * side, lanes), name="results")
        kept.store(results, (0, 0))
        # The transforms would also turn an infinity into NaN, and spread it to pixels whose window does not hold it.
        with w.if_(~(ckw.isfinite(results.sum(0)) & (rounded - allowed <= 0)).all()):
            kept.store(self._directly(plain, square, channel), (0, 0))
        with w.loop(side) as p:
            row = with_bias(kept.load((p * side, 0), (side, lanes)), self.bias, channel)
            self.out.store(row, (image, i * side + p, j * side, channel))

    def _directly(self, plain: Tensor, square: Index, output: Index) -> ckw.Tile:
        """One vector of a square's results, each from its own window."""
        w, side, lanes, channels, width = self.w, self.side, self.lanes, self.x.dim(3), plain.dim(3)
        pixels = w.private(_DTYPE, (side + 2, side + 2, lanes), name="pixels")
        sums = w.var(ckw.zeros((side * side, lanes), _DTYPE))
        with w.loop(0, channels, lanes) as first:
            with w.loop(side + 2) as p, w.loop(side + 2) as q:
                pixels.store(self._pixel(square, p, q, first), (p, q, 0))
            with w.loop(3) as p, w.loop(3) as q, w.loop(ckw.minimum(lanes, channels - first)) as c:
                taps = plain.load((0, output // width, (p * 3 + q) * channels + first + c, output % width), lanes)
                for at, (i, j) in enumerate(itertools.product(range(side), repeat=2)):
                    sums[at] = multiply_add(sums[at], pixels.load((i + p, j + q, c)), taps)
        return sums


def _element(tensor: Tensor, *at: Index) -> ckw.Tile:
    return tensor.load(at)


def _share(tiles: int, panels: int, most: int, cores: int) -> tuple[int, int]:
    """The tiles and panels for each work-item that end soonest, and leave no core idle if there are enough."""

    def cost(piece: tuple[int, int]) -> tuple[int, float]:
        MT, NP = piece
        items = ckw.cdiv(tiles, MT) * ckw.cdiv(panels, NP)
        # Fetching a panel costs about half of using it once, and transforming squares a sixth.
        return max(cores - items, 0), ckw.cdiv(items, cores) * (MT * NP + NP / 2 + MT / 6)

    return min(itertools.product(range(1, min(most, tiles) + 1), range(1, panels + 1)), key=cost)


def _in_registers(conv: _Convolution) -> None:
    """A work-item takes a few squares through all their products and on to the result, within its own cache."""
    w, points, lanes = conv.w, conv.points, conv.lanes
    count, channels, outputs = math.prod(conv.squares), conv.x.dim(3), conv.out.dim(3)
    MR, NR = registers.tile_shape(w, _DTYPE, (count, channels, outputs), least=w.target.compute_units)
    plain, filters = conv.transform_filters(NR)
    tiles, panels, cores = ckw.cdiv(count, MR), filters.dim(0), w.target.compute_units
    depth = ckw.round_up(channels, lanes) if is_static(channels) else _MOST_CHANNELS
    usual_tiles, usual_panels = example(tiles), example(panels)

    def tiles_in(width: int) -> int:
        return int(_PRIVATE_BYTES // (points * MR * width * _DTYPE.itemsize))

    # An item transforms its own squares if it has room for enough of them to be worth reading all the filters.
    enough = min(usual_tiles, 2 if example(filters.size) * _DTYPE.itemsize <= _SHARED_CACHE_BYTES else 6)
    FUSED = w.choice("FUSED", tiles_in(depth + NR) >= enough, False, True) and prefer(depth - channels)
    if FUSED:  # A guard sees to it, and this tells the simplifier.
        w.require(ckw.array(channels) <= depth)
    room = tiles_in(depth + NR if FUSED else NR)
    most = w.choice("MT", max(1, min(room, max(enough, room // 2 if FUSED else room))), 1, 2, 4, 8)
    MT, NP = _share(usual_tiles, usual_panels, most, cores) if FUSED else (even_piece(usual_tiles, most), 1)
    if FUSED and not is_static(panels):  # Each strip transforms the squares again, so they stay as few.
        NP = ckw.maximum(ckw.cdiv(panels, ckw.cdiv(usual_panels, NP)), 1)
    shared = None if FUSED else conv.transform_images()
    with w.stage("multiply"):
        strip, block = w.groups(ckw.cdiv(panels, NP), ckw.cdiv(tiles, MT))
        w.items(1)
        first = block * MT * MR
        here = ckw.minimum(MT * MR, count - first)
        images = shared or w.private(_DTYPE, (MT * MR, points, depth), name="images")
        products = w.private(_DTYPE, (MT * MR, points, NR), name="products")
        whole = FUSED and not is_static(count)  # Rows of zeros fill the last tile, so its addresses are plain too.
        if FUSED:
            with w.loop(ckw.round_up(here, MR) if whole else here) as row, w.loop(0, channels, lanes) as channel:
                conv.transform_image(first + row, channel, images, row)
        with w.loop(ckw.minimum(NP, panels - strip * NP)) as number:
            panel = strip * NP + number
            with w.loop(points) as point, w.loop(ckw.minimum(MT, tiles - block * MT)) as i:
                rows = [row - (first if FUSED else 0) for row in registers.tile_rows(first + i * MR, MR, count)]
                rows = [i * MR + row for row in range(MR)] if whole else rows
                left = [functools.partial(_element, images, row, point) for row in rows]
                acc = w.var(ckw.zeros((MR, NR), _DTYPE))

                def right(k: Index) -> ckw.Tile:
                    registers.prefetch_next(w, filters, (panel, point, 0, 0), channels, i, MT, k)
                    return filters.load((panel, point, k, 0), NR)

                registers.accumulate(w, acc, channels, left, right, columns=registers.columns_from(panel * NR, outputs))
                products.store(acc, (i * MR, point, 0), axes=(0, 2))
            with w.loop(here) as row, w.loop(0, ckw.minimum(NR, outputs - panel * NR), lanes) as j:
                conv.finish(plain, first + row, panel * NR + j, list(products.load((row, 0, j), (points, lanes))))


def _from_panels(panels: Tensor, point: Index, k: Index, column: Index, shape: Shape, flipped: bool) -> ckw.Tile:
    tile = panels.load((column // _PANEL, point, k, column % _PANEL), shape)
    return tile.T if flipped else tile


def _in_blocks(conv: _Convolution) -> None:
    """The transforms are stages of their own, on either side of one batched product."""
    w, points, lanes = conv.w, conv.points, conv.lanes
    count, outputs = math.prod(conv.squares), conv.out.dim(3)
    width = ckw.round_up(outputs, lanes)
    plain, filters = conv.transform_filters(width if is_static(width) else _PANEL)
    right, images = Factors.of(filters), conv.transform_images()
    if not is_static(width):
        right = replace(right, read=functools.partial(_from_panels, filters), count=points, columns=width)
    products = w.scratch(_DTYPE, (count, points, width), name="products")

    def read(point: Index, row: Index, k: Index, shape: Shape, flipped: bool) -> ckw.Tile:
        tile = images.load((row, point, k), shape, axes=(0, 2))
        return tile.T if flipped else tile

    def store(point: Index, row: Index, column: Index, tile: ckw.Tile) -> None:
        products.store(tile, (row, point, column), axes=(0, 2))

    blocks.multiply(w, Product(Factors(read, points, count, right.rows, _DTYPE), right, points, _DTYPE, store))
    with w.stage("results"):
        square, j = w.grid(count, width // lanes)
        conv.finish(plain, square, j * lanes, list(products.load((square, 0, j * lanes), (points, lanes))))


def winograd(
    w: KernelWriter, x: Tensor, weights: Tensor, bias: Bias, out: Any, window: Window, groups: int, side: int
) -> None:
    conv = _Convolution(w, x, weights, bias, out, window, side)
    (_in_registers if w.target.path == "cpu" else _in_blocks)(conv)
