"""Scatters and masks in fused functions, against the undecorated ones, on one and on ten million float64 values."""

import functools

import numpy as np

import ckw
from benchmarks.harness import race

rng = np.random.default_rng(0)


def assign(x, i, v):
    x[i] = v


def update(x, y):
    m = x > 0.5
    y[m] = np.sqrt(x[m]) + y[m] * 0.5


def add_at(x, i, v):
    np.add.at(x, i, v)


def cases(count):
    v, u = rng.random((2, count))
    few, many = rng.integers(0, 1000, count), rng.integers(0, count, count)
    yield "assignment, 1000 places", assign, np.zeros(1000), few, v
    yield "assignment, as many places", assign, np.zeros(count), many, v
    yield "add.at, 1000 places", add_at, np.zeros(1000), few, v
    yield "add.at, as many places", add_at, np.zeros(count), many, v
    yield "add.at, rows of 64", add_at, np.zeros((1000, 64)), few[: count // 64], v.reshape(-1, 64)
    yield "bincount", lambda i, v: np.bincount(i, v), few, v
    yield "histogram", lambda v: np.histogram(v, 100)[0], v
    yield "histogram2d", lambda v, u: np.histogram2d(v, u, 50)[0], v, u
    yield "mean of a selection", lambda v: v[v > 0.5].mean(), v
    yield "update through a mask", update, v, u
    yield "selection, half", lambda v: v[v > 0.5], v
    yield "selection, 1%", lambda v: v[v > 0.99], v
    yield "flatnonzero, half", lambda m: np.flatnonzero(m), v > 0.5
    yield "unique", lambda i: np.unique(i), few
    yield "unique, with counts", lambda i: np.unique(i, return_counts=True)[1], few
    yield "repeat", lambda v, i: np.repeat(v, i), v[: count // 4], few[: count // 4] % 9
    yield "reduceat, by tens", lambda v, i: np.add.reduceat(v * v, i), v, np.sort(many[: count // 10])


def run():
    for count in (10**6, 10**7):
        for work, function, *arrays in cases(count):
            ours = functools.partial(ckw.fuse(function), *(copies := [each.copy() for each in arrays]))
            theirs = functools.partial(function, *arrays)
            got, want = ours(), theirs()
            np.testing.assert_allclose(*((copies[0], arrays[0]) if want is None else (got, want)))
            np.testing.assert_allclose(copies[-1], arrays[-1])
            yield race(f"{work}, {count // 10**6}M", ours, {"NumPy": theirs}, 1, seconds=0.05, pause=0, settled=False)
