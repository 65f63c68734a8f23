"""The gpu path's sweep. A group takes a block of rows, and each *team* in it a few rows, whose keys its items share.

Slabs of the operands, and then the weights, pass through local memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ckw.fusion.algorithms.sweeps import skipping
from ckw.fusion.algorithms.sweeps.folds import Softmax
from ckw.fusion.algorithms.sweeps.results import Results
from ckw.fusion.algorithms.sweeps.sweep import Pair, Position, Sweep, is_column_major, multiply_add
from ckw.ir.powers import power_of_two_below
from ckw.ir.sizes import example
from ckw.writer import api as ckw

# An item has this many rows, and this many keys at a time.
_QUAD = 4
_SLAB = 16
_PART_KEYS = 256


class _Group:
    def __init__(self, w: ckw.KernelWriter, sweep: Sweep, stack: Sequence[Position], teams: int, team: int) -> None:
        self._w, self._sweep, self._stack, self._items, self.team = w, sweep, stack, teams * team, team
        self._item = w.items(self._items)
        self.row, self.lane = self._item // team * _QUAD, self._item % team * _QUAD
        # The padding keeps a transposing store's elements in different banks.
        self._slabs = {
            dtype: [w.local(dtype, (_SLAB, (side + 1) * _QUAD), name="slab") for side in (teams, team)]
            for dtype in dict.fromkeys(pair.dtype for pair in sweep.pairs)
        }

    def across(self, kind: str, tile: ckw.Tile) -> ckw.Tile:
        return self._w.group_reduce(kind, tile, team=self.team).astype(tile.dtype)

    def _fill(self, slab: ckw.Tensor, tensor: ckw.Tensor, first: Position, depth: Position) -> None:
        lines = slab.dim(1) - _QUAD
        with self._w.loop(self._item, lines * _SLAB, self._items) as at:
            line, k = (at % lines, at // lines) if is_column_major(tensor) else (at // _SLAB, at % _SLAB)
            slab.store(tensor.load((*self._sweep.matrix(tensor, self._stack), first + line, depth + k)), (k, line))

    def product(self, pair: Pair, top: Position, key: Position) -> ckw.Tile:
        """The item's own tile, of keys by rows."""
        w, (left, right) = self._w, self._slabs[pair.dtype]
        acc = w.var(ckw.zeros((_QUAD, _QUAD), pair.dtype))
        with w.loop(0, pair.depth, _SLAB) as depth:
            self._fill(left, pair.left, top, depth)
            self._fill(right, pair.right, key, depth)
            w.barrier()
            with w.loop(ckw.minimum(_SLAB, pair.depth - depth), unroll=8) as k:
                acc.set(pair.step(acc, left.load((k, self.row), _QUAD), right.load((k, self.lane), _QUAD)[:, None]))
            w.barrier()
        return acc.copy()


def _sizes(w: ckw.KernelWriter, sweep: Sweep) -> tuple[int, int]:
    """The number of teams, and of items in each."""
    itemsize = max(each.itemsize for each in (sweep.fold.dtype, sweep.out.dtype, *(x.dtype for x in sweep.pairs)))
    items = power_of_two_below(min(w.target.max_items, 256, w.target.local_bytes // (64 * itemsize)))
    team = min(items, 16)
    return w.choice("TEAMS", items // team, 4, 8, 16), team


def write(w: ckw.KernelWriter, sweep: Sweep) -> None:
    (teams, team), fold, values = _sizes(w, sweep), sweep.fold, sweep.values
    height, keys = teams * _QUAD, team * _QUAD
    # An item has one quad of features, since more would spill. Further ones go to other groups.
    counts = *sweep.stack, ckw.cdiv(sweep.rows, height), 1 if values is None else ckw.cdiv(sweep.features, keys)
    skips = skipping.Skipping(w, sweep, skipping.pays(sweep))
    wanted = min(2 * w.target.compute_units / example(math.prod(counts)), example(sweep.keys) / _PART_KEYS)
    results = Results(w, sweep, 1 if skips.hidden else wanted, keys)
    with w.stage("sweep"):
        *stack, block, strip, part = w.groups(*counts, results.parts)
        group, top, (start, stop) = _Group(w, sweep, stack, teams, team), block * height, results.keys(part)
        row, feature = top + group.row, strip * keys + group.lane
        first, second = (w.var(each) for each in fold.start(_QUAD, start + group.lane))
        sums = w.var(ckw.zeros((_QUAD, _QUAD), results.dtype))
        shared = None if values is None else w.local(results.dtype, (keys, height + _QUAD), name="weights")
        safe_peak = skips.safe_peak(stack, row, _QUAD) if skips.hidden else None
        with w.loop(start, stop, keys) as key:
            products, own = [group.product(pair, top, key) for pair in sweep.pairs], key + group.lane
            scores = sweep.scores(sweep.point(products, stack, row, own))
            scores = ckw.where(own + ckw.arange(_QUAD)[:, None] < stop, scores, fold.neutral)
            state = first.copy(), second.copy()
            for at, line in enumerate(scores):
                state = fold.add(state, line, own + at)
            if isinstance(fold, Softmax):
                peak = group.across("max", state[0])
                fade, scores = fold.weight(first, peak), fold.weight(scores, peak)
                state = peak, second * fade + scores.sum(axis=0)
                sums.set(sums * fade[:, None].astype(sums.dtype))
            first.set(state[0])
            second.set(state[1])
            if values is not None and shared is not None:
                shared.store(scores, (group.lane, group.row))
                w.barrier()
                with w.loop(ckw.minimum(keys, stop - key), unroll=8) as k:
                    line = sweep.read(values, stack, key + k, feature, (1, _QUAD)).astype(sums.dtype)
                    sums.set(multiply_add(sums, shared.load((k, group.row), _QUAD)[:, None], line))
                w.barrier()
            if skips.hidden and safe_peak is not None:
                is_past = key + keys >= top + height + skips.hidden.diagonal
                with w.if_(w.group_reduce("all", skips.is_settled(row, first, safe_peak) & is_past)):
                    w.break_()
        state = fold.merged((first, second), group.across)
        with w.if_((group.lane == 0) & (strip == 0)):
            results.keep_state(stack, part, row, state)
        if values is not None:
            results.keep_sums(stack, part, row, feature, sums, state)
    results.merge()
