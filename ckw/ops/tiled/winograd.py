"""Winograd's convolution for 3x3 filters, which trades most of the multiplications for additions.

A square of `side` by `side` results comes from `(side + 2)²` matrix products, between the filters and the image each
evaluated as a polynomial at the points 0, ±p for each p of `_POINTS`, and infinity.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.ops.tiled import blocks, registers
from ckw.ops.tiled.convolution import Bias, filters, with_bias
from ckw.ops.tiled.product import Index, Matrices, Product, even_piece, unravel
from ckw.ops.tiled.window import Window
from ckw.writer import api as ckw
from ckw.writer.api import KernelWriter, Tensor

# Points on either side of 1, at about the same ratio, round several times less than the customary 1 and 2.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}
# The most that a work-item keeps of transformed images, and of products.
_PRIVATE_BYTES = 600 * 2**10
# Filters up to this size stay in the cache that the cores share.
_SHARED_CACHE_BYTES = 12 * 2**20
_DTYPE = np.dtype(np.float32)

Line = Sequence[ckw.Tile]


def _weighted(factors: Iterable[float], values: Line) -> ckw.Tile:
    terms = sorted(zip(map(float, factors), values, strict=True), key=lambda term: term[0] != 1)
    return functools.reduce(operator.add, [value if factor == 1 else factor * value for factor, value in terms])


def _image_line(points: Sequence[float], d: Line) -> list[ckw.Tile]:
    squares = [point**2 for point in points]
    whole, result = np.poly(squares)[::-1], []
    for point in points:
        others = np.atleast_1d(np.poly([square for square in squares if square != point**2]))[::-1]
        even, odd = _weighted(others, d[2::2]), _weighted(others, d[1:-1:2])
        result += [even + point * odd, even - point * odd]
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
        return (self.side + 2) ** 2

    @property
    def squares(self) -> tuple[int, int, int]:
        images, height, width, _ = self.out.shape
        return images, ckw.cdiv(height, self.side), ckw.cdiv(width, self.side)

    @property
    def lanes(self) -> int:
        return self.w.target.vector_width(_DTYPE)

    def transform_filters(self, width: int) -> Tensor:
        """A stage that gives panels of shape (panel, point, channel, width)."""
        (count, _, _, channels), lanes = self.weights.shape, min(self.lanes, width)
        plain = registers.pack(self.w, filters(self.weights), width, _DTYPE)
        panels = self.w.scratch(_DTYPE, (ckw.cdiv(count, width), self.points, channels, width), name="filters")
        with self.w.stage("filters"):
            panel, channel, j = self.w.grid(panels.dim(0), channels, ckw.cdiv(width, lanes))
            taps = [plain.load((0, panel, tap * channels + channel, j * lanes), lanes) for tap in range(9)]
            for point, value in enumerate(_both_ways(_filter_line, self.side, taps)):
                panels.store(value, (panel, point, channel, j * lanes))
        return panels

    def transform_image(self, square: Index, channel: Index, into: Tensor, row: Index) -> None:
        """One vector of channels of one square, into a tensor of shape (row, point, channel)."""
        image, i, j = unravel(square, self.squares)
        top, left = self.window.source(0, i * self.side, 0), self.window.source(1, j * self.side, 0)
        pixels = [
            self.x.load((image, top + p, left + q, channel), self.lanes).astype(_DTYPE)
            for p, q in itertools.product(range(self.side + 2), repeat=2)
        ]
        for point, value in enumerate(_both_ways(_image_line, self.side, pixels)):
            into.store(value, (row, point, channel))

    def transform_images(self) -> Tensor:
        """A stage that transforms every square."""
        count, channels = math.prod(self.squares), self.x.dim(3)
        images = self.w.scratch(_DTYPE, (count, self.points, ckw.round_up(channels, self.lanes)), name="images")
        with self.w.stage("images"):
            square, c = self.w.grid(count, ckw.cdiv(channels, self.lanes))
            self.transform_image(square, c * self.lanes, images, square)
        return images

    def finish(self, square: Index, channel: Index, products: Line) -> None:
        """Stores one vector of channels of one square."""
        w, side, lanes = self.w, self.side, self.lanes
        image, i, j = unravel(square, self.squares)
        results = ckw.stack(_both_ways(_result_line, side, products))
        kept = w.private(_DTYPE, (side * side, lanes), name="results")
        kept.store(results, (0, 0))
        # The transforms would turn an infinity into NaN, and spread it to pixels whose window does not hold it.
        with w.if_(~ckw.isfinite(results.sum())), w.loop(side * side * lanes) as number:
            p, q, lane = unravel(number, (side, side, lanes))
            kept.store(self._directly(image, i * side + p, j * side + q, channel + lane), (p * side + q, lane))
        with w.loop(side) as p:
            row = with_bias(kept.load((p * side, 0), (side, lanes)), self.bias, channel)
            self.out.store(row, (image, i * side + p, j * side, channel))

    def _directly(self, image: Index, i: Index, j: Index, channel: Index) -> ckw.Tile:
        lanes = self.lanes
        total, vectors = self.w.var(ckw.zeros(lanes, _DTYPE)), ckw.cdiv(self.x.dim(3), lanes)
        with self.w.loop(9 * vectors) as number:
            p, q, c = unravel(number, (3, 3, vectors))
            pixel = self.x.load((image, self.window.source(0, i, p), self.window.source(1, j, q), c * lanes), lanes)
            total += pixel.astype(_DTYPE) * self.weights.load((channel, p, q, c * lanes), lanes).astype(_DTYPE)
        return total.sum()


def _element(tensor: Tensor, *at: Index) -> ckw.Tile:
    return tensor.load(at)


def _share(tiles: int, panels: int, most: int, cores: int) -> tuple[int, int]:
    """The tiles and panels for each work-item that end soonest."""

    def cost(piece: tuple[int, int]) -> float:
        MT, NP = piece
        rounds = ckw.cdiv(ckw.cdiv(tiles, MT) * ckw.cdiv(panels, NP), cores)
        # Fetching a panel costs about half of using it once, and transforming squares a sixth.
        return float(rounds * (MT * NP + NP / 2 + MT / 6))

    return min(itertools.product(range(1, min(most, tiles) + 1), range(1, panels + 1)), key=cost)


def _in_registers(conv: _Convolution) -> None:
    """A work-item takes a few squares through all their products and on to the result, within its own cache."""
    w, points, lanes = conv.w, conv.points, conv.lanes
    count, channels, outputs = math.prod(conv.squares), conv.x.dim(3), conv.out.dim(3)
    MR, NR = registers.tile_shape(w, _DTYPE, count, outputs)
    filters = conv.transform_filters(NR)
    tiles, panels, cores = ckw.cdiv(count, MR), filters.dim(0), w.target.compute_units
    depth = ckw.round_up(channels, lanes)

    def tiles_in(width: int) -> int:
        return int(_PRIVATE_BYTES // (points * MR * width * _DTYPE.itemsize))

    # An item transforms its own squares if it has room for enough of them to be worth reading all the filters.
    enough = min(tiles, 2 if filters.size * _DTYPE.itemsize <= _SHARED_CACHE_BYTES else 6)
    FUSED = w.choice("FUSED", tiles_in(depth + NR) >= enough, False, True)
    room = tiles_in(depth + NR if FUSED else NR)
    most = w.choice("MT", max(1, min(room, max(enough, room // 2 if FUSED else room))), 1, 2, 4, 8)
    MT, NP = _share(tiles, panels, most, cores) if FUSED else (even_piece(tiles, most), 1)
    shared = None if FUSED else conv.transform_images()
    with w.stage("multiply"):
        strip, block = w.groups(ckw.cdiv(panels, NP), ckw.cdiv(tiles, MT))
        w.items(1)
        first = block * MT * MR
        here = ckw.minimum(MT * MR, count - first)
        images = shared or w.private(_DTYPE, (MT * MR, points, depth), name="images")
        products = w.private(_DTYPE, (MT * MR, points, NR), name="products")
        if FUSED:
            with w.loop(here) as row, w.loop(0, channels, lanes) as channel:
                conv.transform_image(first + row, channel, images, row)
        with w.loop(ckw.minimum(NP, panels - strip * NP)) as number:
            panel = strip * NP + number
            with w.loop(points) as point, w.loop(ckw.minimum(MT, tiles - block * MT)) as i:
                rows = [row - (first if FUSED else 0) for row in registers.tile_rows(first + i * MR, MR, count)]
                left = [functools.partial(_element, images, row, point) for row in rows]
                acc = w.var(ckw.zeros((MR, NR), _DTYPE))

                def right(k: Index) -> ckw.Tile:
                    registers.prefetch_next(w, filters, (panel, point, 0, 0), channels, i, MT, k)
                    return filters.load((panel, point, k, 0), NR)

                registers.accumulate(w, acc, channels, left, right)
                products.store(acc, (i * MR, point, 0), axes=(0, 2))
            with w.loop(here) as row, w.loop(0, ckw.minimum(NR, outputs - panel * NR), lanes) as j:
                conv.finish(first + row, panel * NR + j, list(products.load((row, 0, j), (points, lanes))))


def _in_blocks(conv: _Convolution) -> None:
    """The transforms are stages of their own, on either side of one batched product."""
    w, points, lanes = conv.w, conv.points, conv.lanes
    count, outputs = math.prod(conv.squares), conv.out.dim(3)
    width = ckw.round_up(outputs, lanes)
    right, images = Matrices.of(conv.transform_filters(width)), conv.transform_images()
    products = w.scratch(_DTYPE, (count, points, width), name="products")

    def read(point: Index, row: Index, k: Index, shape: tuple[int, int], flipped: bool) -> ckw.Tile:
        tile = images.load((row, point, k), shape, axes=(0, 2))
        return tile.T if flipped else tile

    def store(point: Index, row: Index, column: Index, tile: ckw.Tile) -> None:
        products.store(tile, (row, point, column), axes=(0, 2))

    blocks.multiply(w, Product(Matrices(read, points, count, right.rows, _DTYPE), right, points, _DTYPE, store))
    with w.stage("results"):
        square, j = w.grid(count, width // lanes)
        conv.finish(square, j * lanes, list(products.load((square, 0, j * lanes), (points, lanes))))


def winograd(
    w: KernelWriter, x: Tensor, weights: Tensor, bias: Bias, out: Any, window: Window, groups: int, side: int
) -> None:
    conv = _Convolution(w, x, weights, bias, out, window, side)
    (_in_registers if w.target.path == "cpu" else _in_blocks)(conv)
