"""The writer's work-items: the grid or groups they form, their own memory, and how they cooperate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from ckw.cl.target import Target
from ckw.errors import Location, TraceError
from ckw.ir import build
from ckw.ir.arguments import element_type
from ckw.ir.node import VARYING, ZERO, Node, index, symbol
from ckw.ir.program import Axis
from ckw.ir.statements import Assume, Barrier, Buffer, Space
from ckw.ir.types import BOOL, F16, F32, INDEX, U8, Type
from ckw.ir.validate import DIVERGENT_BARRIER
from ckw.writer import promotion, rows
from ckw.writer.arrays import concatenate, own_type
from ckw.writer.control import Statements
from ckw.writer.layout import Layout, flatten, product, unflatten
from ckw.writer.region import within
from ckw.writer.tensor import Tensor
from ckw.writer.tile import Tile, TileLike, as_tile, elementwise, host_index
from ckw.writer.ufunc import cast

_DEFAULT_NAMES = {"grid": "id", "groups": "group", "items": "item"}
# A group reduction of a wide tile goes in pieces, to leave local memory for the author.
_REDUCTION_BYTES = 8192


def stored_as(type: Type) -> Type:
    return U8 if type is BOOL else type


class WorkItems(Statements):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._exchanges: dict[tuple[Type, int, int], Tensor] = {}

    def grid(self, *counts: TileLike) -> Any:
        """One work-item for each point of a grid; returns its coordinates. ckw chooses the work-group size."""
        return self._ids("grid", [host_index(count, "a grid's size") for count in counts])

    def groups(self, *counts: TileLike) -> Any:
        """A grid of work-groups, for kernels whose work-items cooperate; returns this group's coordinates."""
        return self._ids("groups", [host_index(count, "a number of groups") for count in counts])

    def items(self, *sizes: int) -> Any:
        """The work-items of each group; returns this one's coordinates."""
        return self._ids("items", _static_sizes(sizes, 1, "a work-group"))

    def _ids(self, kind: str, counts: list[Node]) -> Any:
        stage = self._recorder.stage
        if kind in stage.axes or ("grid" in {kind, *stage.axes} and stage.axes):
            raise TraceError(
                "a stage has one w.grid, or one w.groups and one w.items; start another with `with w.stage(name)`"
            )
        if self._recorder.frames[-1].kind != "stage":
            raise TraceError(f"w.{kind} is inside a loop or conditional; call it before them")
        if any(not count.flags and count.arg < 0 for count in counts):
            raise TraceError(f"w.{kind} got a negative size; give sizes of 0 or more")
        counts = [build.maximum(count, ZERO) for count in counts] if len(counts) > 3 else counts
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
        stage.axes[kind], stage.ids[kind] = axes, tuple(ids)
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
        sizes = _static_sizes(shape if isinstance(shape, tuple | list) else (shape,), 0, f"a {space} tensor")
        return Tensor(
            self._recorder, Buffer(name, stored_as(type), space, size=product(sizes)), type, Layout(tuple(sizes))
        )

    def _needs_groups(self, what: str) -> None:
        if "grid" in self._recorder.stage.axes:
            raise TraceError(f"{what} needs work-groups of a known size; use w.groups and w.items instead of w.grid")

    def barrier(self) -> None:
        """Waits for the whole group. Afterwards each work-item sees what the others wrote before it."""
        self._needs_groups("w.barrier")
        if any(frame.varying for frame in self._recorder.frames):
            raise TraceError(DIVERGENT_BARRIER)
        self._recorder.emit(Barrier(Location.here()))

    def group_reduce(self, kind: str, tile: TileLike) -> Tile:
        """The "sum", "prod", "max", "min", "any" or "all" of each element over the group, for every work-item."""
        if kind not in rows.REDUCTIONS:
            raise TraceError(f"{kind!r} is not a reduction; use one of {', '.join(map(repr, rows.REDUCTIONS))}")
        self._needs_groups("w.group_reduce")
        axes = self._recorder.stage.axes.get("items")
        if axes is None:
            raise TraceError("w.group_reduce needs the group's size; call w.items first")
        value = as_tile(tile)
        type = promotion.accumulator(kind, own_type(value))
        flat = cast(value, F32 if type is F16 else type).reshape(-1)
        count = math.prod(axis.count.arg for axis in axes)
        item = Tile([flatten([axis.symbol for axis in axes], [axis.count for axis in axes])], ())
        width = max(1, _REDUCTION_BYTES // (count * flat.type.size))
        pieces = [self._reduce_piece(kind, flat[at : at + width], item, count) for at in range(0, flat.size, width)]
        return cast(concatenate(pieces).reshape(value.shape), type)

    def _reduce_piece(self, kind: str, value: Tile, item: Tile, count: int) -> Tile:
        def combine(a: Tile, b: Tile) -> Tile:
            return elementwise(rows.combiner(kind), a, b)

        width, type = value.width, element_type(value.dtype)
        if (type, count, width) not in self._exchanges:
            self._exchanges[type, count, width] = self._array("local", "partial", type, (count, width))
        shared = self._exchanges[type, count, width]
        shared.store(value, (item, 0))
        self.barrier()
        # Each round leaves `left` partial results. On a CPU a barrier costs far more than one work-item's loop.
        fan_in = max(count, 2) if self.target.path == "cpu" else 8
        while count > 1:
            left = -(-count // fan_in)
            with self.if_(item < left):
                total = self.var(shared.load((item, 0), width))
                with self.loop(item + left, count, left) as other:
                    total.set(combine(total, shared.load((other, 0), width)))
                shared.store(total, (item, 0))
            self.barrier()
            count = left
        result = shared.load((0, 0), width)
        self.barrier()
        return result


def _static_sizes(sizes: Sequence[Any], least: int, what: str) -> list[Node]:
    if not all(hasattr(size, "__index__") and size.__index__() >= least for size in sizes):
        raise TraceError(f"{what} cannot have shape {tuple(sizes)}; give Python ints of {least} or more")
    return [index(size.__index__()) for size in sizes]
