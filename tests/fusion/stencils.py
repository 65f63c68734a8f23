"""Stencil chains in plain NumPy, each with the shape and dtype of an image that is large enough for tiles."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks._pipelines import blur, enhance, harris, unsharp


def smooth(x, mode):
    p = np.pad(x, [(1, 1), (1, 1)] + [(0, 0)] * (x.ndim - 2), mode)
    return (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] + 4 * x) // 8


def thrice(x, mode):
    return smooth(smooth(smooth(x, mode), mode), mode)


def long_chain(x):
    for _ in range(14):
        x = smooth(x, "edge")
    return x


def rolled(x):
    def spread(a):
        return np.roll(a, 1, 0) + np.roll(a, -2, 0) + np.roll(a, 1, 1) + np.roll(a, -1, 1) - 3 * a

    return spread(spread(x))


def windows(x):
    rows = sliding_window_view(x * x + 1, 5, axis=1).sum(-1)
    return sliding_window_view(rows, 5, axis=0).max(-1)


def signal(x):
    for _ in range(3):
        x = 0.25 * x[:-2] + 0.5 * x[1:-1] + 0.25 * x[2:]
    return x


def ring(x):
    for _ in range(3):
        x = 0.25 * np.roll(x, 1) + 0.5 * x + 0.25 * np.roll(x, -1)
    return x


def volume(x):
    for _ in range(2):
        x = x[2:, 1:-1, 1:-1] + x[:-2, 1:-1, 1:-1] + x[1:-1, 2:, 1:-1] + x[1:-1, 1:-1, :-2] - 4 * x[1:-1, 1:-1, 1:-1]
    return x


def batch(x):
    across = x[..., :-2] + 2 * x[..., 1:-1] + x[..., 2:]
    return across[:, :-2] + 2 * across[:, 1:-1] + across[:, 2:]


def shrunk(x):
    across = x[:, :-2:2] + 2 * x[:, 1:-1:2] + x[:, 2::2] + x[:, :-2:2] // 3
    return across[:-2:2] + 2 * across[1:-1:2] + across[2::2]


def enlarged(x):
    return smooth(smooth(x, "reflect").repeat(2, 0).repeat(2, 1), "edge")


def both(x):
    first = smooth(x, "symmetric")
    second = smooth(first, "constant")
    return first, second, second[1:] - first[:-1]


CHAINS = {
    "blur": (blur, (131, 203), np.uint16),
    "unsharp": (unsharp, (3, 130, 141), np.float32),
    "harris": (harris, (3, 140, 139), np.float32),
    "enhance": (enhance, (130, 150, 3), np.uint8),
    **{
        mode: (functools.partial(thrice, mode=mode), (129, 137), np.int16)
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    },
    "interleaved": (functools.partial(thrice, mode="reflect"), (90, 77, 3), np.int32),
    "long": (long_chain, (200, 150), np.int32),
    "rolled": (rolled, (133, 131), np.float32),
    "windows": (windows, (140, 150), np.float32),
    "signal": (signal, (20_011,), np.float32),
    "ring": (ring, (20_011,), np.float32),
    "volume": (volume, (41, 30, 35), np.float32),
    "batch": (batch, (5, 70, 61), np.int32),
    "shrunk": (shrunk, (261, 259), np.int32),
    "enlarged": (enlarged, (130, 131), np.int32),
    "both": (both, (129, 137), np.int32),
}


def image(shape, dtype):
    return np.random.default_rng(shape).uniform(1, 255, shape).astype(dtype)
