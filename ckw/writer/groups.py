"""Reductions and shuffles across a group's work-items: through local memory, or the hardware's where a path has it."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ckw.cl.target import Target
from ckw.errors import Location, TraceError
from ckw.ir.arguments import element_type
from ckw.ir.statements import Intrinsic, Pointer, Value
from ckw.ir.types import F32, F64, I32, U32, Type
from ckw.writer import promotion, rows
from ckw.writer.arrays import concatenate, lacks_dtype, stack, zeros
from ckw.writer.layout import flatten
from ckw.writer.operands import as_index, as_tile, elementwise, guess
from ckw.writer.tensor import Tensor
from ckw.writer.tile import Tile, TileLike
from ckw.writer.ufunc import cast, settle
from ckw.writer.variable import Var
from ckw.writer.workitems import WorkItems

WARP = 32
_LARGEST_SUBGROUP = 64
# A wide tile is exchanged in pieces, to leave local memory for the author.
_EXCHANGE_BYTES = 8192
_GPU_FAN_IN = 8


def _combine(kind: str, a: Tile, b: Tile) -> Tile:
    return elementwise(rows.combiner(kind), a, b)


class Groups(WorkItems):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._exchanges: dict[tuple[Type, int, int], Tensor] = {}

    def _group(self, what: str) -> tuple[Tile, int]:
        """This work-item's number in its group, and the group's size."""
        self._meet(what)
        axes = self._recorder.stage.axes.get("items")
        if axes is None:
            raise TraceError(f"{what} needs the group's size; call w.items first")
        item = flatten([axis.symbol for axis in axes], [axis.count for axis in axes])
        return Tile([item], ()), math.prod(axis.count.arg for axis in axes)

    def _intrinsic(
        self,
        helper: str,
        type: Type,
        *arguments: Tile | Pointer,
        lanes: int = 1,
        uniform: bool = False,
        variant: str = "",
    ) -> None:
        parts = [
            each.storage[0]
            if isinstance(each, Var)
            else Value(each.row(0), each.width)
            if isinstance(each, Tile)
            else each
            for each in arguments
        ]
        self._recorder.emit(Intrinsic(tuple(parts), Location.here(), helper, type, lanes, uniform, variant))

    def _exchange(self, value: Tile, count: int) -> Tensor:
        key = element_type(value.dtype), count, value.width
        if key not in self._exchanges:
            self._exchanges[key] = self._array("local", "exchange", key[0], key[1:])
        return self._exchanges[key]

    def _pieces(self, value: Tile, count: int) -> list[Tile]:
        flat = value.reshape(-1)
        width = max(1, _EXCHANGE_BYTES // (count * flat.type.size))
        return [flat[at : at + width] for at in range(0, flat.size, width)]

    def _has_warps(self, count: int, team: int) -> bool:
        """Whether each team is whole warps, or lies within one."""
        return (
            bool(self.target.nvidia) and (count % WARP == 0 or count < WARP) and (team % WARP == 0 or WARP % team == 0)
        )

    def _in_one_width(self, operation: Callable[[Tile], Tile], tile: TileLike) -> Tile:
        """Barriers and local memory stay even if nothing uses them, so a guessed float cannot be exchanged in both."""
        value = as_tile(tile)
        if not lacks_dtype(value):
            return operation(value)
        in_float64 = F64 in self._recorder.floats
        result = operation(settle(value, value.type.with_part(F64 if in_float64 else F32), guessed=False))
        if not result.type.is_inexact:
            return result
        if in_float64:
            return guess(result)
        wide = Tile([self._recorder.losses.widen(row) for row in result.rows], result.shape)
        return Tile(result.rows, result.shape, wide=wide)

    def shuffle(self, tile: TileLike, source: TileLike, team: int | None = None) -> Tile:
        """The tile that work-item `source` of this one's team has. `source` may differ between them, and wraps.

        A team is a run of `team` work-items in the order of their ids; by default it is the whole group.
        """
        return self._in_one_width(lambda value: self._shuffle(value, source, team), tile)

    def _shuffle(self, value: Tile, source: TileLike, team: int | None) -> Tile:
        item, count = self._group("w.shuffle")
        team = team_size(team, count)
        value = cast(value, value.type)
        other = item // team * team + as_index(source, "a shuffle's source").reshape(()) % team
        if self._has_warps(count, team) and team <= WARP:
            return self._warp_shuffle(value, other % WARP, count)
        if not self.target.subgroup_shuffle or count > _LARGEST_SUBGROUP:
            return self._local_shuffle(value, item, other, count)
        fits, result = self.var(0, np.int32), self.var(value)
        self._intrinsic("is_one_sub_group", I32, fits, cast(item, I32), uniform=True)
        with self.if_(fits != 0):
            result.set(self._by_words("sub_group_shuffle", value, cast(other, I32)))
        with self.else_():
            result.set(self._local_shuffle(value, item, other, count))
        return result.copy()

    def _local_shuffle(self, value: Tile, item: Tile, other: Tile, count: int) -> Tile:
        pieces = []
        for piece in self._pieces(value, count):
            shared = self._exchange(piece, count)
            shared.store(piece, (item, 0))
            self.barrier()
            pieces.append(shared.load((other, 0), piece.width))
            self.barrier()
        return cast(concatenate(pieces).reshape(value.shape), value.type)

    def _warp_shuffle(self, value: Tile, lane: TileLike, count: int, uniform: bool = False) -> Tile:
        members = as_tile(np.uint32(2 ** min(count, WARP) - 1))
        return self._by_words("shuffle", value, cast(as_tile(lane), I32), members, uniform=uniform)

    def _by_words(self, helper: str, value: Tile, *arguments: Tile, uniform: bool = False) -> Tile:
        """The instructions move 32 bits, so narrower elements are widened and wider ones halved."""
        bits = value.reshape(-1).view(f"u{min(value.type.size, 4)}")
        moved = [self.var(word, np.uint32) for word in bits]
        for word in moved:
            self._intrinsic(helper, U32, word, *arguments, uniform=uniform)
        return cast(stack(moved).astype(bits.dtype).view(value.dtype).reshape(value.shape), value.type)

    def group_reduce(self, kind: str, tile: TileLike, team: int | None = None) -> Tile:
        """The "sum", "prod", "max", "min", "any" or "all" of each element over the group, for every work-item.

        With `team`, each run of that many work-items is reduced on its own.
        """
        if kind not in rows.REDUCTIONS:
            raise TraceError(f"{kind!r} is not a reduction; use one of {', '.join(map(repr, rows.REDUCTIONS))}")
        return self._in_one_width(lambda value: self._group_reduce(kind, value, team), tile)

    def _group_reduce(self, kind: str, value: Tile, team: int | None) -> Tile:
        item, count = self._group("w.group_reduce")
        team = team_size(team, count)
        type = promotion.accumulator(kind, value.type)
        value = cast(value, type.computed)
        if team > 1:
            pieces = [self._reduce(kind, piece, item, count, team) for piece in self._pieces(value, count)]
            value = concatenate(pieces).reshape(value.shape)
        return cast(value, type)

    def _reduce(self, kind: str, value: Tile, item: Tile, count: int, team: int) -> Tile:
        if self._has_warps(count, team):
            for distance in range(min(team, WARP).bit_length() - 1):
                value = _combine(kind, value, self._warp_shuffle(value, (item % WARP) ^ (1 << distance), count))
            if team <= WARP:  # A last shuffle tells the barrier check what is plain here: that all have one value.
                return self._warp_shuffle(value, 0, count, uniform=True) if team == count else value
            shared = self._exchange(value, count // WARP)
            shared.store(value, (item // WARP, 0), where=item % WARP == 0)
            return self._finish(kind, shared, item, team, team // WARP)
        shared = self._exchange(value, count)
        if self.target.subgroups and team == count and kind != "prod" and value.type.kind != "c":
            place = self.var(zeros(4, np.int32))
            self._intrinsic("sub_groups", I32, place, lanes=4)
            shared.store(self._subgroup_reduce(kind, value), (place[0], 0), where=place[1] == 0)
            return self._finish(kind, shared, item, team, place[2])
        shared.store(value, (item, 0))
        return self._finish(kind, shared, item, team, team)

    def _subgroup_reduce(self, kind: str, value: Tile) -> Tile:
        helper = "sum" if kind == "sum" else "max" if kind in ("max", "any") else "min"
        totals = [self.var(lane, np.int32 if value.type.size < 4 else value.dtype) for lane in value]
        for total in totals:
            self._intrinsic(f"sub_group_{helper}", total.type, total)
        return cast(stack(totals), value.type)

    def _finish(self, kind: str, shared: Tensor, item: Tile, team: int, partials: int | Tile) -> Tile:
        """Combines the `partials` rows that each team has in `shared`."""
        rank, width = item % team, shared.dim(1)
        first = item // team * partials
        self.barrier()
        while not isinstance(partials, int) or partials > 1:
            # On a CPU a barrier costs far more than one work-item's loop.
            left = -(-partials // _GPU_FAN_IN) if isinstance(partials, int) and self.target.path != "cpu" else 1
            with self.if_(rank < left):
                total = self.var(shared.load((first + rank, 0), width))
                with self.loop(rank + left, partials, left) as other:
                    total.set(_combine(kind, total, shared.load((first + other, 0), width)))
                shared.store(total, (first + rank, 0))
            self.barrier()
            partials = left
        result = shared.load((first, 0), width)
        self.barrier()
        return result


def team_size(team: int | None, count: int) -> int:
    if team is not None and (not isinstance(team, int) or team < 1 or count % team):
        raise TraceError(
            f"team={team!r} does not divide the group; give a Python int that is a factor of its {count} items"
        )
    return team or count
