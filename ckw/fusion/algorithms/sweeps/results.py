"""Where a sweep's results go. If rows are too few to fill the device, the keys are cut into parts."""

from __future__ import annotations

from collections.abc import Sequence

from ckw.fusion.algorithms.sweeps.folds import Softmax, State
from ckw.fusion.algorithms.sweeps.sweep import Position, Sweep
from ckw.ir.powers import power_of_two_below
from ckw.ir.types import computed_dtype
from ckw.writer import api as ckw

_MOST_PARTS = 64


class Results:
    """There are at most as many parts as `wanted`, and each has a `multiple` of keys."""

    def __init__(self, w: ckw.KernelWriter, sweep: Sweep, wanted: float, multiple: int) -> None:
        self._w, self._sweep, self.dtype = w, sweep, computed_dtype(sweep.out.dtype)
        self.parts = power_of_two_below(min(max(wanted, 1), _MOST_PARTS))
        self._length = ckw.round_up(ckw.cdiv(sweep.keys, self.parts), multiple)
        if self.parts > 1:
            self._states = w.scratch(sweep.fold.dtype, (*sweep.stack, 2, sweep.rows, self.parts), name="states")
        if self.parts > 1 and sweep.values is not None:
            self._sums = w.scratch(self.dtype, (*sweep.stack, self.parts, sweep.rows, sweep.features), name="sums")

    def keys(self, part: Position) -> tuple[Position, Position]:
        """Where a part starts and stops."""
        if self.parts == 1:
            return 0, self._sweep.keys
        return part * self._length, ckw.minimum((part + 1) * self._length, self._sweep.keys)

    def keep_state(self, stack: Sequence[Position], part: Position, row: Position, state: State) -> None:
        """Each of its tiles has a number for each of some rows."""
        if self.parts > 1:
            for number, each in enumerate(state):
                self._states.store(each, (*stack, number, row, part), axes=(-2,))
        elif self._sweep.values is None:
            self._store_state(stack, row, state)

    def _store_state(self, stack: Sequence[Position], row: Position, state: State) -> None:
        for number, each in enumerate(self._sweep.fold.result(state)):
            self._sweep.out.store(each, (*stack, row, number), axes=(len(stack),))

    def keep_sums(
        self, stack: Sequence[Position], part: Position, row: Position, feature: Position, sums: ckw.Tile, state: State
    ) -> None:
        """`sums` is a tile of rows by features."""
        if self.parts > 1:
            self._sums.store(sums, (*stack, part, row, feature))
        else:
            columns = state[0][:, None], state[1][:, None]
            self._sweep.out.store(self._sweep.fold.weighted(sums, columns), (*stack, row, feature))

    def merge(self) -> None:
        if self.parts == 1:
            return
        w, sweep, fold = self._w, self._sweep, self._sweep.fold
        width = w.target.vector_width(self.dtype)
        with w.stage("merge"):
            *stack, row, j = w.grid(*sweep.stack, sweep.rows, ckw.cdiv(sweep.features or 1, width))
            first, second = (self._states.load((*stack, number, row, 0), self.parts) for number in range(2))
            state = fold.merged((first, second), lambda kind, tile: getattr(tile, kind)(keepdims=True))
            if sweep.values is None:
                return self._store_state(stack, row, state)
            total = w.var(ckw.zeros(width, self.dtype))
            with w.loop(self.parts) as part:
                sums = self._sums.load((*stack, part, row, j * width), width)
                if isinstance(fold, Softmax):
                    sums = sums * fold.weight(self._states.load((*stack, 0, row, part)), state[0]).astype(self.dtype)
                total += sums
            sweep.out.store(fold.weighted(total, state), (*stack, row, j * width))
