"""Sorts. Short lines go through a network, side by side. A long one is cut into such lines, which are then merged."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.fusion.algorithms.keys import CORE_KEYS, Keys, heavy_grid, share
from ckw.fusion.algorithms.lines import are_rows, as_lines, expected
from ckw.fusion.algorithms.merging import Runs, inside
from ckw.fusion.algorithms.network import RADIX, sort_rows
from ckw.ir.powers import power_of_two_above, power_of_two_below
from ckw.ir.sizes import plain, prefer
from ckw.writer import api as ckw

# On a CPU: the longest line for the network alone, the most keys in a run that it makes for merging, and the vectors
# that a work-item merges at once.
NETWORK_LENGTH = 4096
_LEAF = 512
_CPU_VECTORS = 8
# On a GPU: the keys that a group sorts, and those that a work-item merges at once and in all.
_GROUP_KEYS = 2048
_GPU_BLOCK, _GPU_PIECE = 8, 32


class _Columns:
    """A CPU work-item's own `count` vectors of keys, and one more that stands for all beyond them."""

    def __init__(self, keys: Keys, memory: ckw.Tensor, worker: Any, count: Any) -> None:
        self._memory, self._worker, self.unit = memory, worker, keys.lanes
        self.end = inside(count * self.unit, memory.dim(1), self.unit)
        self.put(self.end, ckw.full(self.unit, keys.largest))

    def block(self, first: Any) -> list[Any]:
        start = inside(first, self._memory.dim(1), RADIX * self.unit)
        return [start + row * self.unit for row in range(RADIX)]

    def place(self, at: Any) -> Any:
        return ckw.minimum(at, ckw.array(self.end).astype(at.dtype))

    def get(self, place: Any) -> ckw.Tile:
        return self._memory.load((self._worker, place), self.unit)

    def put(self, place: Any, keys: ckw.Tile) -> None:
        self._memory.store(keys, (self._worker, place))

    def square(self, first: Any) -> ckw.Tile:
        """The vectors from this number on, with a row for each lane."""
        return ckw.stack([self.get(self.place((first + row) * self.unit)) for row in range(self.unit)]).T


@dataclass
class _Shared:
    """The keys of a GPU's team, which are one row of `memory`."""

    keys: Keys
    memory: ckw.Tensor
    row: Any
    end: Any
    unit: int = 1

    def block(self, first: Any) -> list[Any]:
        return [first + row for row in range(RADIX)]

    def place(self, at: Any) -> Any:
        return at

    def get(self, place: Any) -> ckw.Tile:
        return self.memory.load((self.row, place), 1, where=place < self.end, fill=self.keys.largest)

    def put(self, place: Any, keys: ckw.Tile) -> None:
        self.memory.store(keys, (self.row, place), where=place < self.end)


def _block(keys: Keys) -> int:
    """The keys that are merged at once."""
    return _CPU_VECTORS * keys.lanes if keys.w.target.path == "cpu" else _GPU_BLOCK


def _side_by_side(keys: Keys, as_rows: bool) -> None:
    """On a CPU, each lane has a line."""
    w, lanes, count = keys.w, keys.lanes, ckw.round_up(keys.length, RADIX)
    across = ckw.cdiv(keys.outer if as_rows else keys.inner, lanes)
    jobs = across if as_rows else keys.outer * across
    workers = keys.workers(jobs)
    memory = w.scratch(keys.dtype, (workers, (count + 1) * lanes), name="columns")
    with w.stage("lines"):
        columns = _Columns(keys, memory, worker := heavy_grid(w, workers), count)
        with w.loop(*share(worker, workers, jobs)) as job:
            outer, inner = (job * lanes, 0) if as_rows else (job // across, job % across * lanes)
            with w.loop(0, count, lanes if as_rows else 1) as k:
                if as_rows:
                    for row, each in enumerate(keys.load((outer, k, 0), (lanes, lanes), (0, 1)).T):
                        columns.put((k + row) * lanes, each)
                else:
                    columns.put(k * lanes, keys.load((outer, k, inner), lanes, 2))
            sort_rows(w, columns)
            with w.loop(0, keys.length, lanes if as_rows else 1) as k:
                keys.store(
                    columns.square(k) if as_rows else columns.get(k * lanes),
                    (outer, k, inner),
                    (0, 1) if as_rows else 2,
                )


def _put_block(runs: ckw.Tensor, start: Any, at: Any, block: ckw.Tile) -> None:
    runs.store(block, inside(start + at, runs.dim(0), block.size))


def _sort_part(
    keys: Keys,
    line: Any,
    first: Any,
    length: Any,
    columns: Callable[[Any], _Columns],
    runs: ckw.Tensor,
    sides: tuple[Any, Any],
) -> None:
    """A CPU work-item's merge sort, depth first to stay in the caches. It ends on the first of two `sides`."""
    w, lanes, block = keys.w, keys.lanes, _block(keys)
    depth = w.var(np.int64(lanes.bit_length() - 1))
    with w.while_(lambda: _LEAF << depth < length):
        depth += 1
    leaf = ckw.round_up(((length - 1) >> depth) + 1, RADIX)
    pitch, leaves = leaf + block, columns(leaf)

    def start(level: Any, number: Any) -> Any:
        return ckw.where((depth - level) & 1, sides[1], sides[0]) + number * pitch

    with w.loop(0, 1 << depth) as number:
        with w.if_(number % lanes == 0):
            with w.loop(leaf) as row:
                at = number * leaf + row * lanes
                leaves.put(row * lanes, keys.load(keys.at(line, first + at), lanes, where=at < length))
            sort_rows(w, leaves)
            with w.loop(0, pitch, lanes) as k:
                for lane, each in enumerate(leaves.square(k)):
                    _put_block(runs, start(0, number + lane), k, each)
        level = w.var(np.int64(0))
        with w.while_(lambda: (number >> level) & 1 == 1):
            low, size = number + 1 - (2 << level), leaf << level
            pair = Runs(w, runs, (start(level, low), start(level, low + (1 << level))), size, block)
            pair.merge(0, 2 * size + block, 0, functools.partial(_put_block, runs, start(level + 1, low)))
            level += 1


def _in_parts(keys: Keys) -> None:
    """On a CPU, a line is cut into a part for each core, unless there are lines enough."""
    w, lanes, block = keys.w, keys.lanes, _block(keys)
    wanted = power_of_two_above(ckw.cdiv(w.target.compute_units, expected(keys.lines)))
    parts = min(wanted, power_of_two_below(expected(keys.length) // CORE_KEYS))
    length = ckw.round_up(ckw.cdiv(keys.length, parts), block)
    room = length + (2 * length // _LEAF + lanes + 1) * (RADIX + block)
    jobs = keys.lines * parts
    workers = jobs if parts > 1 else keys.workers(jobs)
    runs = w.scratch(keys.dtype, 2 * workers * room + block, name="runs")
    memory = w.scratch(keys.dtype, (workers, (_LEAF + 1) * lanes), name="columns")
    with w.stage("parts"):
        worker = heavy_grid(w, workers)
        columns, sides = functools.partial(_Columns, keys, memory, worker), (worker * room, (workers + worker) * room)
        with w.loop(*((worker, worker + 1) if parts > 1 else share(worker, workers, jobs))) as job:
            _sort_part(keys, job // parts, job % parts * length, length, columns, runs, sides)
            if parts == 1:
                with w.loop(0, keys.length, lanes) as k:
                    keys.store(runs.load(sides[0] + k, lanes), keys.at(job, k))
    _merge_parts(keys, runs, parts, length, room, CORE_KEYS)


def _merge_parts(keys: Keys, runs: ckw.Tensor, parts: int, length: Any, room: Any, piece: int) -> None:
    """Each line has `parts` runs, which are `room` apart in the first half of `runs`. A stage halves their number."""
    w, half = keys.w, keys.lines * parts * room
    for level in range(parts.bit_length() - 1):
        size, is_last = length * 2**level, 2 << level == parts
        total = keys.length if is_last else 2 * size + _block(keys)
        with w.stage(f"merge{level}"):
            line, pair, number = heavy_grid(w, keys.lines, parts >> (level + 1), ckw.cdiv(total, piece))
            place, first = (line * parts + pair * (2 << level)) * room, number * piece
            source, target = place + level % 2 * half, place + (1 - level % 2) * half
            both = Runs(w, runs, (source, source + room * 2**level), size, _block(keys))
            put = functools.partial(_put_result, keys, line) if is_last else functools.partial(_put_block, runs, target)
            both.merge(first, ckw.minimum(first + piece, total), both.split(first), put)


def _put_result(keys: Keys, line: Any, at: Any, block: ckw.Tile) -> None:
    keys.store(block, keys.at(line, at))


def _by_groups(keys: Keys) -> None:
    """On a GPU, a team of work-items sorts each part of a line."""
    w, block = keys.w, _block(keys)
    most = min(_GROUP_KEYS, power_of_two_below(w.target.local_bytes // keys.dtype.itemsize))
    parts = power_of_two_above(ckw.cdiv(expected(keys.length), most))
    length = ckw.round_up(ckw.cdiv(keys.length, parts), block)
    usual, jobs, room = max(power_of_two_above(expected(length)), RADIX), keys.lines * parts, length + block
    items = power_of_two_below(min(w.target.max_items, most // RADIX))
    team = min(items, usual // RADIX)
    teams = min(items // team, most // usual)
    is_local = prefer(usual - plain(length))
    runs = w.scratch(keys.dtype, 2 * jobs * room, name="runs") if parts > 1 else None
    spare = None if is_local else w.scratch(keys.dtype, (ckw.round_up(jobs, teams), length), name="keys")
    with w.stage("parts"):
        group, (own, rank) = w.groups(ckw.cdiv(jobs, teams)), w.items(teams, team)
        job = group * teams + own
        memory, row = (w.local(keys.dtype, (teams, usual), name="keys"), own) if spare is None else (spare, job)
        shared = _Shared(keys, memory, row, length)
        with w.loop(rank, length, team) as k:
            shared.put(k, keys.load(keys.at(job // parts, job % parts * length + k), 1))
        w.barrier()
        sort_rows(w, shared, (rank, team))
        with w.loop(rank, keys.length if runs is None else room, team) as k:
            if runs is None:
                keys.store(shared.get(k), keys.at(job, k))
            else:
                runs.store(shared.get(k), job * room + k, where=job < jobs)
    if runs is not None:
        _merge_parts(keys, runs, parts, length, room, _GPU_PIECE)


def _longest_side_by_side(keys: Keys) -> int:
    """Too few lines leave most lanes idle, while merging fills them from one line."""
    return NETWORK_LENGTH if 2 * expected(keys.lines) > keys.lanes else _block(keys)


def sort(w: ckw.KernelWriter, x: Any, *, out: Any, axis: int) -> None:
    """`np.sort` of real numbers."""
    x = as_lines(x, axis)
    keys = Keys(w, x, as_lines(out, axis))
    if w.target.path != "cpu":
        _by_groups(keys)
    elif expected(keys.length) <= _longest_side_by_side(keys) and prefer(4 * NETWORK_LENGTH - plain(keys.length)):
        _side_by_side(keys, are_rows(x))
    else:
        _in_parts(keys)
