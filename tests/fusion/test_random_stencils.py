"""Random DAGs of stencils on small arrays that pretend to be large, against NumPy."""

import random

import numpy as np
import pytest

import ckw
from ckw.fusion.lowering.chains import producers, tilings


def padded(x, axis, before, after, mode):
    p = np.moveaxis(np.pad(x, [(before, after) if at == axis else (0, 0) for at in range(x.ndim)], mode), axis, 0)
    return np.moveaxis(p[: x.shape[axis]] * 3 - p[before + after :] + 1, 0, axis)


def rolled(x, axis, before, after, mode):
    return np.roll(x, before, axis) * 5 + np.roll(x, -after, axis) - x


def resampled(x, axis, before, after, mode):
    y = np.moveaxis(x, axis, 0)
    return np.moveaxis((y[::2] * 3 + 1).repeat(2, 0)[: len(y)] - y, 0, axis)


def patched(x, axis, before, after, mode):
    y, z = np.moveaxis(x * 3, axis, 0), np.moveaxis(x, axis, 0)
    y[before:-after] += z[before + after :] * 2
    y[-1] = z[before]
    return np.moveaxis(y, 0, axis)


def program(seed):
    rng = random.Random(seed)
    shape = rng.choice(
        [(n := rng.randrange(34, 70), 40 + seed % 9), (3, n, 37), (n, 38, 3), (20 * n,), (n // 2, 18, 21)]
    )
    long = [axis for axis, size in enumerate(shape) if size > 3]
    plan = []
    for number in range(rng.randrange(2, 6)):
        stencil = rng.choice([padded, padded, padded, rolled, resampled, patched])
        mode = rng.choice(["constant", "edge", "reflect", "symmetric", "wrap"])
        plan.append((stencil, rng.choice(long), rng.randrange(4), rng.randrange(1, 4), mode, rng.randrange(number + 1)))
    also = rng.randrange(1, len(plan) + 1)

    def stencils(x):
        made = [x * x + 7 * x]
        for stencil, *options, other in plan:
            made.append(stencil(made[-1], *options) ^ made[other])
        return made[-1], made[also] + 1

    return stencils, np.random.default_rng(seed).integers(0, 100, shape, rng.choice([np.uint8, np.int16, np.int64]))


def check(seed, monkeypatch):
    monkeypatch.setattr(producers, "LEAST_ELEMENTS", 256)
    monkeypatch.setattr(producers, "_LEAST_SAVED", {})
    for limit, value in (("_RING_BYTES", 2**12), ("_BLOCK_BYTES", 2**10), ("_LEAST_RUN", 16), ("_GROUP_ELEMENTS", 512)):
        monkeypatch.setattr(tilings, limit, value)
    stencils, x = program(seed)
    for got, want in zip(ckw.fuse(stencils)(x), stencils(x), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(4))
def test_random_stencils_are_right(seed, path, monkeypatch):
    check(seed, monkeypatch)
