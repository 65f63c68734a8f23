"""Kernels for any size: their speed beside folded ones, the builds that new sizes take, and a new size on each call."""

import copy
import itertools
import math
import statistics
from functools import partial
from unittest import mock

import numpy as np

import ckw
from benchmarks import fusion, suite
from benchmarks.harness import Row, compare, race
from ckw import ops
from ckw.runtime.jit import ledger
from ckw.runtime.values import forms

NEW_SIZES = 100
MOST_BUILDS = 4
rng = np.random.default_rng(0)
softmax = partial(fusion.softmax, np)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def on_device(case):
    *rest, last = case.arrays
    return *map(ckw.to_device, rest), (ckw.constant if case.weights else ckw.to_device)(last)


def beside_folded(case, other):
    """`other` is the same case with another size along each axis, so whatever is called after it is dynamic."""
    folded, dynamic = (ckw.fuse(lambda *arrays, call=case.ours: call(*arrays)) for _ in range(2))
    if case.name.startswith("depthwise"):  # Its number of groups is an option, which fixes the channels.
        other = copy.copy(other)
        other.arrays = [other.arrays[0][..., : len(case.arrays[1])].copy(), case.arrays[1]]
    dynamic(*on_device(other))
    arrays = on_device(case)
    np.testing.assert_allclose(dynamic(*arrays).get(), case.expected, rtol=1e-4, atol=2e-3)
    times = compare(
        {"dynamic": partial(dynamic, *arrays), "folded": partial(folded, *arrays)}, seconds=0.1, rounds=8, pause=0
    )
    return Row(f"{case.work}, every axis dynamic", times.pop("dynamic"), times, 1 / 1.25)


def dynamic_suite():
    others = list(suite.cases((70, 90), (70, 90), (70, 80, 90), (2, 20, 30, 40), (2, 20, 30, 100)))
    sizes = (suite.SIZES if suite.ON_CPU else suite.GPU_SIZES).values()
    rows = []
    for shapes in sizes:
        # A new context has no kernels yet. Without the patches, these shapes would be folded, now or soon.
        with (
            ckw.Context(),
            mock.patch.object(ledger, "BUILD_SECONDS", math.inf),
            mock.patch.object(forms, "MAX_LAYERS", 0),
        ):
            rows += itertools.starmap(beside_folded, zip(suite.cases(*shapes), others, strict=True))
    ours = statistics.geometric_mean(row.seconds for row in rows)
    theirs = ours * statistics.geometric_mean(row.ratio for row in rows)
    return [*rows, Row("geometric mean, every axis dynamic", ours, {"folded": theirs}, 1 / 1.1)]


def standardise(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


def attention(q, k, v):
    return softmax(q @ k.mT / 8) @ v


def correlation(x, w):
    padded, (height, width) = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), x.shape[1:3]
    return sum(padded[:, p : p + height, q : q + width] @ w[:, p, q].T for p, q in np.ndindex(3, 3))


def draw(*limits):
    return [int(rng.integers(1, limit + 1)) for limit in limits]


def factors(m, k, n):
    return normal(m, k), normal(k, n)


def images(batch, height, width, channels, filters):
    return normal(batch, height, width, channels), normal(filters, 3, 3, channels)


def count_builds():
    keys, values = normal(8, NEW_SIZES, 64), normal(8, NEW_SIZES, 64)
    works = {
        "softmax": (softmax, softmax, lambda _: [normal(*draw(1000, 1000))]),
        "standardising a vector": (standardise, standardise, lambda _: [normal(*draw(10**6))]),
        "a column sum": (lambda x: x.sum(0), lambda x: x.sum(0), lambda _: [normal(*draw(2000, 1000))]),
        "matmul": (np.matmul, np.matmul, lambda _: factors(*draw(300, 300, 300))),
        "a convolution": (partial(ops.conv2d, padding=1), correlation, lambda _: images(*draw(4, 40, 40, 64, 64))),
        "attention over a growing cache": (
            attention,
            attention,
            lambda step: (normal(8, 1, 64), keys[:, : step + 1], values[:, : step + 1]),
        ),
    }
    for name, (function, reference, make) in works.items():
        fused, stats = ckw.fuse(lambda *arrays, call=function: call(*arrays)), ckw.context().stats
        before = stats.builds
        for arrays in map(make, range(NEW_SIZES)):
            np.testing.assert_allclose(fused(*arrays), reference(*arrays), rtol=1e-3, atol=2e-3, err_msg=name)
        builds = stats.builds - before
        verdict = f"{builds} builds, of at most {MOST_BUILDS}: {'met' if builds <= MOST_BUILDS else 'MISSED'}"
        yield Row(f"{NEW_SIZES} new sizes of {name}", 0, note=verdict)


def new_rows():
    """Every call has a number of rows that the function has not met. The first few, which build, are left out."""
    x, weights = normal(2200, 1013) / 100, normal(1013, 251) / 100
    for name, function, target in (("softmax", softmax, 3), ("a dense layer", lambda x: np.maximum(x @ weights, 0), 1)):
        fused, counts = ckw.fuse(function), itertools.cycle(rng.permutation(range(1100, len(x))).tolist())
        for count in itertools.islice(counts, 10):
            np.testing.assert_allclose(fused(x[:count]), function(x[:count]), rtol=1e-3, atol=1e-5)
        ours, theirs = (lambda each=each, counts=counts: each(x[: next(counts)]) for each in (fused, function))
        yield race(
            f"{name}, a new row count on each call", ours, {"NumPy": theirs}, target, settled=False, seconds=0.05
        )


def run():
    yield from dynamic_suite()
    yield from count_builds()
    yield from new_rows()
