"""The writer's work-items: the grid or groups they form, their own memory, and barriers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast, overload

import numpy as np
from numpy.typing import DTypeLike

from ckw.errors import Location, TraceError
from ckw.ir import build
from ckw.ir.arguments import element_type
from ckw.ir.node import VARYING, ZERO, Node, index, symbol
from ckw.ir.program import Axis
from ckw.ir.statements import Assume, Barrier, Buffer, Space
from ckw.ir.types import BOOL, INDEX, U8, Type
from ckw.ir.validate import DIVERGENT_BARRIER
from ckw.writer.control import Statements
from ckw.writer.layout import Layout, product, unflatten
from ckw.writer.operands import host_index
from ckw.writer.region import within
from ckw.writer.tensor import Tensor
from ckw.writer.tile import Tile, TileLike

_DEFAULT_NAMES = {"grid": "id", "groups": "group", "items": "item"}


def stored_as(type: Type) -> Type:
    return U8 if type is BOOL else type


class _Ids(Protocol):
    """Takes a size for each axis, or a shape, and gives a coordinate for each: one tile, or a tuple of them."""

    @overload
    def __call__(self, count: int | np.integer[Any] | Tile, /) -> Tile: ...
    @overload
    def __call__(self, rows: TileLike, columns: TileLike, /) -> tuple[Tile, Tile]: ...
    @overload
    def __call__(self, planes: TileLike, rows: TileLike, columns: TileLike, /) -> tuple[Tile, Tile, Tile]: ...
    @overload
    def __call__(self, a: TileLike, b: TileLike, c: TileLike, d: TileLike, /) -> tuple[Tile, Tile, Tile, Tile]: ...
    @overload
    def __call__(self, *counts: TileLike) -> Any: ...


def _gives_ids(method: Callable[..., Any]) -> _Ids:
    return cast(_Ids, method)


class WorkItems(Statements):
    @_gives_ids
    def grid(self, *counts: TileLike) -> Any:
        """One work-item for each point of a grid; returns its coordinates. ckw chooses the work-group size."""
        return self._ids("grid", [host_index(count, "a grid's size") for count in _unpacked(counts)])

    @_gives_ids
    def groups(self, *counts: TileLike) -> Any:
        """A grid of work-groups, for kernels whose work-items cooperate; returns this group's coordinates."""
        return self._ids("groups", [host_index(count, "a number of groups") for count in _unpacked(counts)])

    @_gives_ids
    def items(self, *sizes: int) -> Any:
        """The work-items of each group; returns this one's coordinates."""
        counts = static_sizes(_unpacked(sizes), 1, "a work-group")
        # Last axes of one item are left out. With one, and barriers, PoCL 7 may run an item more than the group has.
        rank = max((at + 1 for at, count in enumerate(counts) if count.arg > 1), default=len(counts))
        ids = self._ids("items", counts[:rank])
        zeros = [Tile([ZERO], ())] * (len(counts) - rank)
        return (*(ids if rank > 1 else [ids]), *zeros) if zeros else ids

    def _ids(self, kind: str, counts: list[Node]) -> Any:
        stage = self._recorder.stage
        if kind in stage.axes or ("grid" in {kind, *stage.axes} and stage.axes):
            raise TraceError(
                "a stage has one w.grid, or one w.groups and one w.items; start another with `with w.stage(name)`"
            )
        if self._recorder.frames[-1].kind != "stage":
            raise TraceError(f"w.{kind} is inside a loop or conditional; call it before them")
        counts = [build.maximum(x, ZERO) if len(counts) > 3 or not x.flags else x for x in counts]  # Below 0 is empty.
        merged = counts[:-2] if len(counts) > 3 else []  # OpenCL has three axes, so the leading ones share one.
        axes = tuple(
            Axis(
                symbol(
                    INDEX, f"{_DEFAULT_NAMES[kind]}{number}", 1, (0, max(count.hi - 1, 0)), VARYING * (kind != "groups")
                ),
                count,
            )
            for number, count in enumerate([product(merged), *counts[-2:]] if merged else counts)
        )
        ids = [axis.symbol for axis in axes]
        if merged:
            ids[:1] = unflatten(ids[0], merged)
            self._recorder.emit(
                Assume(build.all_of(test for pair in zip(ids, merged, strict=False) for test in within(*pair)))
            )
        stage.axes[kind], stage.ids[kind], stage.counts[kind] = axes, tuple(ids), tuple(counts)
        self._recorder.emit()  # Tiles that are made from now on must fit this group.
        tiles = tuple(Tile([each], ()) for each in ids)
        return tiles[0] if len(tiles) == 1 else tiles

    def local(self, dtype: DTypeLike, shape: Sequence[int] | int, name: str = "shared") -> Tensor:
        """A tensor that the work-items of a group share. It is undefined until written."""
        self._needs_groups("w.local")
        return self._array("local", name, element_type(dtype), shape)

    def private(self, dtype: DTypeLike, shape: Sequence[int] | int, name: str = "own") -> Tensor:
        """A tensor of this work-item's own, which unlike a tile takes traced indices. It is undefined until written."""
        return self._array("private", name, element_type(dtype), shape)

    def _array(self, space: Space, name: str, type: Type, shape: Sequence[int] | int) -> Tensor:
        sizes = static_sizes(shape, 0, f"a {space} tensor")
        return Tensor(
            self._recorder, Buffer(name, stored_as(type), space, size=product(sizes)), type, Layout(tuple(sizes))
        )

    def _needs_groups(self, what: str) -> None:
        if "grid" in self._recorder.stage.axes:
            raise TraceError(f"{what} needs work-groups of a known size; use w.groups and w.items instead of w.grid")

    def barrier(self) -> None:
        """Waits for the whole group. Afterwards each work-item sees what the others wrote before it."""
        self._meet("w.barrier", waits=True)

    def _meet(self, what: str, waits: bool = False) -> None:
        """Marks a place that all work-items of the group must reach."""
        self._needs_groups(what)
        if any(frame.varying for frame in self._recorder.frames):
            raise TraceError(DIVERGENT_BARRIER)
        self._recorder.emit(Barrier(Location.here(), waits))


def _unpacked(sizes: tuple[Any, ...]) -> Sequence[Any]:
    """Sizes may also come as one shape."""
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


def static_sizes(shape: Any, least: int, what: str) -> list[Node]:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    if not all(hasattr(size, "__index__") and size.__index__() >= least for size in sizes):
        raise TraceError(f"{what} cannot have shape {tuple(sizes)}; give Python ints of {least} or more")
    return [index(size.__index__()) for size in sizes]
