"""Where a tile lies in a tensor: its coordinates, and what happens to those that fall outside."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.cl.split import lane_stride
from ckw.errors import TraceError
from ckw.ir import build, formulas
from ckw.ir.build import add, less, less_equal, mul, sub
from ckw.ir.node import ONE, TRUE, ZERO, Node, index, iota
from ckw.ir.types import INDEX, Type
from ckw.writer.aliasing import Box
from ckw.writer.large.tile import from_formula
from ckw.writer.operands import as_index, broadcast_shapes, formula_as, rows_as, scalar_node
from ckw.writer.tile import Shape, Tile, TileLike


def within(coordinate: Node, size: Node) -> list[Node]:
    return [less_equal(ZERO, coordinate), less(coordinate, size)]


def _reflect(coordinate: Node, size: Node) -> Node:
    period = mul(build.maximum(sub(size, ONE), ZERO), index(2))
    phase = build.mod(coordinate, period)
    return build.select(build.all_of(within(coordinate, size)), coordinate, build.minimum(phase, sub(period, phase)))


_EDGES: dict[str, Callable[[Node, Node], Node] | None] = {
    "fill": None,
    "clamp": lambda coordinate, size: build.minimum(build.maximum(coordinate, ZERO), sub(size, ONE)),
    "reflect": _reflect,
    "wrap": build.mod,
}


@dataclass(frozen=True)
class Row:
    """The coordinates of one row of a tile. They are inside the tensor wherever `mask` holds."""

    coordinates: list[Node]
    mask: Node
    interior: Node


@dataclass(frozen=True)
class Region:
    shape: Shape
    rows: list[Row]
    box: Box | None
    is_large: bool = False  # It then has one row, of formulas.

    def values(self, tile: Tile, type: Type) -> tuple[Node, ...]:
        """A node for each of its rows."""
        return _values(tile, type, self.shape, self.is_large)

    def tile(self, rows: Sequence[Node]) -> Tile:
        return from_formula(rows[0], self.shape) if self.is_large else Tile(rows, self.shape)

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1


def _values(tile: Tile, type: Type, shape: Shape, is_large: bool) -> tuple[Node, ...]:
    return (formula_as(tile, type, shape),) if is_large else rows_as(tile, type, shape)


def _spanned(name: str, rank: int, shape: Shape, axes: Any) -> list[int | None]:
    """The tensor's axis for each axis of the tile."""
    if axes is None:
        return [axis if axis >= 0 else None for axis in range(rank - len(shape), rank)]
    try:
        spanned = np.lib.array_utils.normalize_axis_tuple(axes, rank)
    except (ValueError, TypeError):
        spanned = None
    if spanned is None or len(spanned) != len(shape):
        raise TraceError(
            f"axes={axes} does not fit; "
            f"name one distinct axis of '{name}', which has {rank}, for each axis of the {shape} tile"
        )
    return list(spanned)


def region(
    name: str,
    sizes: Sequence[Node],
    at: TileLike,
    shape: Shape,
    axes: Any,
    step: Any,
    edge: str = "fill",
    loops: Callable[[Shape, list[Tile]], bool] = lambda shape, starts: False,
) -> Region:
    """`loops` says whether a tile of that shape, at those coordinates, is to be a large one."""
    if edge not in _EDGES:
        raise TraceError(f"edge={edge!r} is not known; use one of {', '.join(map(repr, _EDGES))}")
    starts = [as_index(each, "a coordinate") for each in (at if isinstance(at, tuple | list) else (at,))]
    if len(starts) != len(sizes):
        raise TraceError(
            f"'{name}' has {len(sizes)} axes but got {len(starts)} coordinates; give a tuple with one for each"
        )
    inferred = not shape
    shape = shape or broadcast_shapes(*(start.shape for start in starts))
    spanned = _spanned(name, len(sizes), shape, axes)
    steps = step if isinstance(step, tuple | list) else (step,) * len(shape)
    if len(steps) != len(shape):
        raise TraceError(f"step={step} does not fit a tile of shape {shape}; give one int, or one for each of its axes")
    strides = [scalar_node(as_index(each, "a step"), "a step") for each in steps]
    ramps = {axis: position for position, axis in enumerate(spanned) if axis is not None and not starts[axis].shape}
    if inferred and axes is None and any(shape[position] > 1 for position in ramps.values()):
        raise TraceError(
            f"it is unclear which axes of '{name}' these coordinate tiles span; "
            "say so with axes=, or give the tile's shape"
        )
    if any(axis is None and size > 1 for axis, size in zip(spanned, shape, strict=True)) and not any(
        x.shape for x in starts
    ):
        raise TraceError(f"a tile of shape {shape} has more axes than '{name}'; reshape the tile")

    width, is_large = shape[-1] if shape else 1, bool(shape) and loops(shape, starts)
    columns = []
    for axis, start in enumerate(starts):
        column = _values(start, INDEX, shape, is_large)
        if is_large and axis in ramps:
            column = (add(column[0], mul(formulas.coordinates(shape)[ramps[axis] - len(shape)], strides[ramps[axis]])),)
        elif ramps.get(axis) == len(shape) - 1:
            column = (add(column[0], mul(iota(width), strides[-1])),) * len(column)
        elif axis in ramps:
            column = tuple(add(row, mul(strides[0], index(number))) for number, row in enumerate(column))
        columns.append(column)
    rows = [_row(coordinates, sizes, _EDGES[edge]) for coordinates in zip(*columns, strict=True)] or [
        Row([], TRUE, TRUE)
    ]
    dense = edge == "fill" and all(stride is ONE for stride in strides) and not any(start.shape for start in starts)
    return Region(shape, rows, _box(columns, ramps, shape) if dense else None, is_large)


def _box(columns: list[tuple[Node, ...]], ramps: dict[int, int], shape: Shape) -> Box:
    return tuple(
        (build.take(formulas.moved(column[0], ZERO, ZERO), [0]), shape[ramps[axis]] if axis in ramps else 1)
        for axis, column in enumerate(columns)
    )


def _row(coordinates: Sequence[Node], sizes: Sequence[Node], bring_inside: Callable[[Node, Node], Node] | None) -> Row:
    shared, each, interior = [], [], []
    for coordinate, size in zip(coordinates, sizes, strict=True):
        if bring_inside is not None:
            shared.append(less(ZERO, size))
        elif coordinate.lanes == 1:
            shared += within(coordinate, size)
        else:
            each += within(coordinate, size)
        if (stride := lane_stride(coordinate)) is not None:
            first = build.take(coordinate, [0])
            low, high = (first, add(first, index(stride * (coordinate.lanes - 1))))[:: -1 if stride < 0 else 1]
            interior += [less_equal(ZERO, low), less(high, size)]
    moved = list(coordinates) if bring_inside is None else list(map(bring_inside, coordinates, sizes))
    return Row(moved, build.all_of(shared + each), build.all_of(interior))
