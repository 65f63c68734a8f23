"""Strategies and verdicts, on made-up times."""

import itertools
import math

import numpy as np
import pytest

from ckw.runtime.tuning.runner import Heat, _contenders
from ckw.runtime.tuning.search import winner
from ckw.runtime.tuning.strategy import STRATEGIES, Survey, ranking
from ckw.runtime.tuning.trial import Point, Result
from ckw.runtime.tuning.worker import Outcome

GROUPS = ((1, 16), (1, 1), (1, 4), (4, 4), (1, 64))


class Replay:
    """A tiled kernel with a sweet spot, a cliff where registers run out, and a choice that only one way has."""

    width = 2

    def __init__(self, seed):
        self.rng, self.results = np.random.default_rng(seed), {}
        self.rows, self.columns, self.group = self.rng.integers(0, 4, 3)
        self.default = Point(self.survey(()).choices)

    def survey(self, wishes):
        space = {"way": ('"tiled"', '"plain"')}
        if dict(wishes).get("way") != '"plain"':
            space |= {"MR": ("4", "1", "2", "8", "16"), "NR": ("16", "4", "8", "32", "64"), "UNROLL": ("1", "2", "4")}
        chosen = {name: dict(wishes).get(name, values[0]) for name, values in space.items()}
        too_big = int(chosen.get("MR", 1)) * int(chosen.get("NR", 1)) > 512
        return Survey(tuple(chosen.items()), space, {} if too_big else {"": GROUPS}, "too big" * too_big)

    def seconds(self, point):
        chosen = dict(point.choices)
        if "MR" not in chosen:
            return 9.0
        rows, columns, unroll = (math.log2(int(chosen[name])) for name in ("MR", "NR", "UNROLL"))
        tile = 0.15 * abs(rows - self.rows) + 0.2 * abs(columns - 2 - self.columns) + 0.1 * abs(unroll - 1)
        size = math.log2(math.prod(dict(point.groups).get("", GROUPS[0])))
        return 1 + tile + 2 * (rows + columns > 8) + 0.02 * abs(size - 2 * self.group)

    def measure(self, points):
        for point in points:
            assert self.survey(point.choices).choices == point.choices
            rejection = self.survey(point.choices).rejection
            self.results[point] = Result("invalid") if rejection else Result("ok", self.seconds(point))

    def expect(self, total):
        pass


def search(mode, seed):
    lab = Replay(seed)
    STRATEGIES[mode](lab)
    return lab.results[ranking(lab.results)[0]].seconds, lab.results


def test_exhaustive_tries_every_valid_configuration():
    valid = sum(rows * columns <= 512 for rows, columns in itertools.product((1, 2, 4, 8, 16), (4, 8, 16, 32, 64)))
    assert len(ranking(search("exhaustive", 0)[1])) == (3 * valid + 1) * len(GROUPS)


@pytest.mark.parametrize("seed", range(8))
def test_normal_comes_within_five_percent_in_a_sixth_of_the_trials(seed):
    (best, everything), (found, tried) = search("exhaustive", seed), search("normal", seed)
    assert found <= 1.05 * best
    assert len(tried) <= len(everything) / 6
    assert Point((("way", '"plain"'),)) in tried


def test_rapid_is_short_and_no_worse_than_the_default():
    found, tried = search("rapid", 1)
    assert len(tried) <= 12
    assert found <= next(iter(tried.values())).seconds


@pytest.mark.parametrize(
    ("samples", "replaces"),
    [([0.8] * 9, True), ([0.99] * 9, False), ([0.7, 1.2] * 4 + [0.7], False), ([1.5] * 9, False)],
)
def test_the_default_stays_unless_clearly_beaten(samples, replaces):
    default, other = Point(), Point((("A", "1"),))
    final = {
        default: Outcome(Result("ok", 1.0), samples=(1.0,) * 9),
        other: Outcome(Result("ok", float(np.median(samples))), samples=tuple(samples)),
    }
    assert winner(default, final) == (other if replaces else default)


def test_losers_are_dropped_early_but_not_for_one_stall():
    heat = Heat(None, bar=1e-3)
    assert _contenders([0, 1, 2], {0: [1e-3], 1: [6e-3], 2: [0.1]}, heat, 0) == [0, 1]
    assert _contenders([0, 1], {0: [6e-3, 1e-3], 1: [6e-3, 6e-3]}, heat, 0) == [0]
