"""How a row's scores become one result. Its *state* is two numbers, which each fold uses in its own way."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.fusion.graph import COMBINE, DType, identity
from ckw.writer import api as ckw

State = tuple[ckw.Tile, ckw.Tile]
# Reduces a tile, by "sum", "prod", "max" or "min", over all that have a share of a row's keys.
Across = Callable[[str, ckw.Tile], ckw.Tile]


@dataclass(frozen=True)
class Fold:
    """A plain reduction, whose state is its result and nothing. As weights, the scores are themselves."""

    dtype: DType
    kind: str = "sum"

    @property
    def neutral(self) -> Any:
        """The score of a key that is not there."""
        return identity(self.kind, self.dtype).arg

    def start(self, width: int, key: Any) -> State:
        return ckw.full(width, self.neutral, self.dtype), ckw.zeros(width, self.dtype)

    def add(self, state: State, score: ckw.Tile, key: Any) -> State:
        combine: Any = COMBINE[self.kind]
        return combine(state[0], score), state[1]

    def joined(self, earlier: State, later: State) -> State:
        return self.add(earlier, later[0], later[1])

    def merged(self, state: State, across: Across) -> State:
        return across(self.kind, state[0]), across("sum", state[1])

    def result(self, state: State) -> list[ckw.Tile]:
        return [state[0]]

    def weighted(self, sums: ckw.Tile, state: State) -> ckw.Tile:
        """The result, given the weighted sums of the values."""
        return sums


@dataclass(frozen=True)
class Extreme(Fold):
    """The "max" or "min", and the first key that has it or a NaN."""

    def start(self, width: int, key: Any) -> State:
        return ckw.full(width, self.neutral, self.dtype), ckw.zeros(width, self.dtype) + key

    def add(self, state: State, score: ckw.Tile, key: Any) -> State:
        best, position = state
        wins = ~(score <= best if self.kind == "max" else score >= best) & (best == best)
        return ckw.where(wins, score, best), ckw.where(wins, ckw.array(key, self.dtype), position)

    def merged(self, state: State, across: Across) -> State:
        own, best = state[0], across(self.kind, state[0])
        return best, across("min", ckw.where((own == best) | (own != own), state[1], math.inf))

    def result(self, state: State) -> list[ckw.Tile]:
        return [*state]


@dataclass(frozen=True)
class Softmax(Fold):
    """The peak, and the total of the weights `exp(score - peak)`. `add` sees only to the peak.

    A row with no score above -inf gives NaN, or with `zero_if_empty`, 0. Unless it is `shifted`, the result is also
    lost wherever the plain `exp(score)` would overflow or vanish.
    """

    kind: str = "max"
    shifted: bool = True
    zero_if_empty: bool = False

    @property
    def vanishes(self) -> int:
        """A score this far below the peak has a weight of exactly 0."""
        return 110 if self.dtype == np.float32 else 750

    def weight(self, score: ckw.Tile, peak: ckw.Tile) -> ckw.Tile:
        return ckw.exp(score - ckw.where(peak == -math.inf, 0, peak))

    def merged(self, state: State, across: Across) -> State:
        peak = across("max", state[0])
        return peak, across("sum", state[1] * self.weight(state[0], peak))

    def result(self, state: State) -> list[ckw.Tile]:
        return [*state]

    def weighted(self, sums: ckw.Tile, state: State) -> ckw.Tile:
        peak, total = state
        if self.zero_if_empty:
            total = ckw.where(total == 0, 1, total)
        share = 1 / total if self.shifted else (top := ckw.exp(peak)) / (top * total)
        return sums * share.astype(sums.dtype)
