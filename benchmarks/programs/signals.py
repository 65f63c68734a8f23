"""Filters for sounds and pictures, and fractals."""

import numpy as np

from benchmarks.programs.catalogue import Program


def biquad(x, b, a):
    y = np.empty_like(x)
    z1 = z2 = 0.0
    for n, sample in enumerate(x):
        y[n] = b[0] * sample + z1
        z1 = b[1] * sample - a[1] * y[n] + z2
        z2 = b[2] * sample - a[2] * y[n]
    return y


def recursive_blur(image, decay):
    """An exponential filter, there and back along each axis."""
    out = image.copy()
    height, width = out.shape
    for j in range(1, width):
        out[:, j] = (1 - decay) * out[:, j] + decay * out[:, j - 1]
    for j in range(width - 2, -1, -1):
        out[:, j] = (1 - decay) * out[:, j] + decay * out[:, j + 1]
    for i in range(1, height):
        out[i] = (1 - decay) * out[i] + decay * out[i - 1]
    for i in range(height - 2, -1, -1):
        out[i] = (1 - decay) * out[i] + decay * out[i + 1]
    return out


def filter_by_pixel(image, weights):
    kh, kw = weights.shape
    padded = np.pad(image, ((kh // 2, kh // 2), (kw // 2, kw // 2)), mode="edge")
    out = np.zeros(image.shape, image.dtype)
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            out[i, j] = np.sum(padded[i : i + kh, j : j + kw] * weights)
    return out


def mandelbrot_masked(width, height, limit):
    x, y = np.meshgrid(np.linspace(-2, 0.6, width), np.linspace(-1.2, 1.2, height))
    c = x + 1j * y
    z = np.zeros_like(c)
    counts = np.zeros(c.shape, dtype=int)
    for _ in range(limit):
        alive = np.abs(z) <= 2
        z[alive] = z[alive] ** 2 + c[alive]
        counts[alive] += 1
    return counts


def escape_time(z, c, limit):
    for n in range(limit):
        if z.real * z.real + z.imag * z.imag > 4:
            return n
        z = z * z + c
    return limit


def julia_by_pixel(xs, ys, c, limit):
    picture = np.empty((len(ys), len(xs)), np.int32)
    for i, y in enumerate(ys):
        for j, x in enumerate(xs):
            picture[i, j] = escape_time(complex(x, y), c, limit)
    return picture


def low_pass(rng, n):
    return rng.standard_normal(n), np.array([0.0675, 0.135, 0.0675]), np.array([1, -1.143, 0.413])


PROGRAMS = [
    Program(biquad, low_pass, (40,), (15_000,), (1_500_000,)),
    Program(
        recursive_blur, lambda rng, h, w: (rng.random((h, w), np.float32), 0.8), (19, 23), (600, 800), (5000, 7000)
    ),
    Program(
        filter_by_pixel,
        lambda rng, h, w: (rng.random((h, w), np.float32), rng.random((5, 5), np.float32)),
        (7, 9),
        (48, 64),
        (480, 640),
    ),
    Program(mandelbrot_masked, lambda rng, *sizes: sizes, (12, 9, 20), (200, 150, 100), (1000, 800, 240), strays=1e-3),
    Program(
        julia_by_pixel,
        lambda rng, w, h, limit: (np.linspace(-1.6, 1.6, w), np.linspace(-1, 1, h), -0.8 + 0.156j, limit),
        (7, 6, 20),
        (64, 48, 100),
        (540, 400, 200),
        strays=1e-3,
    ),
]
