"""Scans, sorts and searches in fused functions, against NumPy."""

from functools import partial

import numpy as np

import ckw
from benchmarks.harness import race

SHAPES = [(100_000,), (4_000_000,), (1000, 1000), (100_000, 10)]
ALONG_AN_AXIS = {
    "cumsum": lambda x, axis: x.cumsum(axis),
    "sort": lambda x, axis: np.sort(x, axis),
    "argsort": lambda x, axis: np.argsort(x, axis),
    "median": lambda x, axis: np.median(x, axis),
    "fifth least": lambda x, axis: np.partition(x, 4, axis).take(4, axis),
}
SEARCHES = {
    "searchsorted": lambda x, table: np.searchsorted(table, x),
    "interp": lambda x, table: np.interp(x, table, table * table),
}


def row(work, function, *arguments):
    fused = ckw.fuse(function)
    np.testing.assert_allclose(fused(*arguments), function(*arguments), rtol=1e-9)
    return race(work, partial(fused, *arguments), {"NumPy": partial(function, *arguments)}, 1)


def run():
    rng = np.random.default_rng(0)
    for name, function in ALONG_AN_AXIS.items():
        for shape in SHAPES:
            for axis in range(len(shape)):
                yield row(f"{name} of {shape}, axis {axis}", function, rng.random(shape), axis)
    x, table = rng.random(1_000_000), np.sort(rng.random(1000))
    for name, function in SEARCHES.items():
        yield row(f"{name}, 1M in 1000", function, x, table)
        yield row(f"{name}, 1M sorted in 1000", function, np.sort(x), table)
