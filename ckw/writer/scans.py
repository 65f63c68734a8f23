"""Running totals across a group's work-items."""

from __future__ import annotations

from typing import Any

from ckw.errors import TraceError
from ckw.ir.types import I64, INDEX, Type
from ckw.writer import promotion, rows
from ckw.writer.arithmetic import minimum, where
from ckw.writer.arrays import concatenate, full
from ckw.writer.groups import WARP, Groups, team_size
from ckw.writer.operands import elementwise
from ckw.writer.tile import Tile, TileLike
from ckw.writer.ufunc import cast


def _neutral(kind: str, type: Type) -> Any:
    return {"sum": 0, "any": 0, "prod": 1, "all": 1, "max": type.lo, "min": type.hi}[kind]


class Scans(Groups):
    def group_scan(self, kind: str, tile: TileLike, exclusive: bool = False, team: int | None = None) -> Tile:
        """Each element's "sum", "prod", "max", "min", "any" or "all" over the work-items up to this one.

        An `exclusive` scan leaves this one out, and gives the first what changes nothing, such as 0 for a sum. With
        `team`, each run of that many work-items starts afresh.
        """
        if kind not in rows.REDUCTIONS:
            raise TraceError(f"{kind!r} is not a scan; use one of {', '.join(map(repr, rows.REDUCTIONS))}")
        return self._in_one_width(lambda value: self._group_scan(kind, value, exclusive, team), tile)

    def _group_scan(self, kind: str, value: Tile, exclusive: bool, team: int | None) -> Tile:
        item, count = self._group("w.group_scan")
        team = team_size(team, count)
        type = promotion.accumulator(kind, I64 if value.type is INDEX else value.type)
        scan = self._scan_by_warps if self._has_warps(count, team) else self._scan_in_memory
        pieces = [
            scan(kind, piece, exclusive, item, count, team) for piece in self._pieces(cast(value, type.computed), count)
        ]
        return cast(concatenate(pieces).reshape(value.shape), type)

    def _scan_in_memory(self, kind: str, value: Tile, exclusive: bool, item: Tile, count: int, team: int) -> Tile:
        shared, rank, combine = self._exchange(value, count), item % team, rows.combiner(kind)
        shared.store(value, (item, 0))
        self.barrier()
        if self.target.path == "cpu":  # A barrier costs far more than one work-item's loop.
            with self.if_(rank == 0):
                total = self.var(shared.load((item, 0), value.width))
                with self.loop(item + 1, item + team) as other:
                    total.set(elementwise(combine, total, shared.load((other, 0), value.width)))
                    shared.store(total, (other, 0))
            self.barrier()
        else:
            value = shared.load((item, 0), value.width)
            for distance in (2**power for power in range((team - 1).bit_length())):
                before = shared.load((item - distance, 0), value.width, where=rank >= distance)
                value = where(rank >= distance, elementwise(combine, before, value), value)
                self.barrier()
                shared.store(value, (item, 0))
                self.barrier()
        start = _neutral(kind, value.type)
        result = shared.load((item - int(exclusive), 0), value.width, where=rank >= int(exclusive), fill=start)
        self.barrier()
        return result

    def _scan_by_warps(self, kind: str, value: Tile, exclusive: bool, item: Tile, count: int, team: int) -> Tile:
        lane, rank, combine = item % WARP, item % min(team, WARP), rows.combiner(kind)

        def back(tile: Tile, distance: int) -> Tile:
            return self._warp_shuffle(tile, lane - minimum(rank, distance), count)

        for distance in (2**power for power in range(min(team, WARP).bit_length() - 1)):
            value = where(rank >= distance, elementwise(combine, back(value, distance), value), value)
        start = full(value.shape, _neutral(kind, value.type), value.dtype)
        result = self.var(where(rank > 0, back(value, 1), start) if exclusive else value)
        if team > WARP:
            totals = self._exchange(value, count // WARP)
            totals.store(value, (item // WARP, 0), where=lane == WARP - 1)
            self.barrier()
            with self.loop(item // team * (team // WARP), item // WARP) as warp:
                result.set(elementwise(combine, totals.load((warp, 0), value.width), result))
            self.barrier()
        return result.copy()
