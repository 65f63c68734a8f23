"""The gallery's peers in Numba, written as its manual advises: parallel, with fastmath, in the dtypes that ckw uses."""

import numba
import numpy as np
from numba import prange

jit = numba.njit(parallel=True, fastmath=True)


@jit
def mandelbrot(counts, left, top, pitch, limit):
    for i in prange(counts.shape[0]):
        for j in range(counts.shape[1]):
            cx, cy = left + np.float32(j) * pitch, top + np.float32(i) * pitch
            x = y = np.float32(0)
            steps = 0
            while steps < limit and x * x + y * y <= np.float32(4):
                x, y = x * x - y * y + cx, (x + x) * y + cy
                steps += 1
            counts[i, j] = steps


@numba.njit(inline="always")
def _middle(a, b, c):
    return max(min(a, b), min(max(a, b), c))


@numba.njit(inline="always")
def _median(above, row, below, left, j, right):
    """Of the three columns, the highest low, the middle middle and the lowest high."""
    a, b, c = above[left], row[left], below[left]
    d, e, f = above[j], row[j], below[j]
    g, h, i = above[right], row[right], below[right]
    low = max(min(a, b, c), min(d, e, f), min(g, h, i))
    high = min(max(a, b, c), max(d, e, f), max(g, h, i))
    return _middle(low, _middle(_middle(a, b, c), _middle(d, e, f), _middle(g, h, i)), high)


@numba.njit
def _median_row(above, row, below, out):
    last = len(row) - 1
    out[0], out[last] = _median(above, row, below, 0, 0, 1), _median(above, row, below, last - 1, last, last)
    for j in range(last - 1):
        out[j + 1] = _median(above, row, below, j, j + 1, j + 2)


@jit
def median(image, out):
    for i in prange(len(image)):
        at = np.int64(i)
        _median_row(image[max(at - 1, 0)], image[at], image[min(at + 1, len(image) - 1)], out[at])


@jit
def compact(x, threshold, out):
    """With no branch on the data: each value is written, and then kept or written over."""
    block = 8192
    ends = np.zeros((len(x) + block - 1) // block + 1, np.int64)
    for b in prange(len(ends) - 1):
        part, count = x[b * block : (b + 1) * block], 0
        for k in range(len(part)):
            count += part[k] > threshold
        ends[b + 1] = count
    ends = np.cumsum(ends)
    for b in prange(len(ends) - 1):
        part, share = x[b * block : (b + 1) * block], out[ends[b] : ends[b + 1]]
        k = end = np.uint64(0)
        while end < len(share):
            share[end] = part[k]
            end += np.uint64(part[k] > threshold)
            k += np.uint64(1)
    return ends[-1]


@jit
def csr_product(starts, columns, values, x, out):
    for row in prange(len(out)):
        total = np.float32(0)
        for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            total += values[k] * x[np.uint32(columns[k])]
        out[row] = total


@jit
def asian_call(payoffs, spot, strike, drift, spread, steps):
    for path in prange(len(payoffs)):
        growth = total = np.float32(0)
        for _ in range(steps):
            growth += drift + spread * np.float32(np.random.standard_normal())
            total += np.exp(growth)
        payoffs[path] = max(total * spot / steps - strike, 0)


@jit
def int4_matvec(words, scales, x, out):
    for panel in prange(words.shape[0]):
        rows, each = words.shape[2], words.shape[1] // scales.shape[1]
        total, partial = np.zeros(rows, np.float32), np.zeros(rows, np.float32)
        for k in range(words.shape[1]):
            line, part = words[panel, k], x[8 * k : 8 * k + 8]
            for j in range(rows):
                for nibble in range(8):
                    partial[j] += np.float32(np.int32(np.int32(line[j] >> 4 * nibble & 15) - 8)) * part[nibble]
            if (k + 1) % each == 0:
                for j in range(rows):
                    total[j] += partial[j] * scales[panel, k // each, j]
                    partial[j] = 0
        out[panel * rows : (panel + 1) * rows] = total


@jit
def gravity(places, masses, out, softening):
    xs, ys, zs = places[0], places[1], places[2]
    for i in prange(len(masses)):
        ax = ay = az = np.float32(0)
        for j in range(len(masses)):
            dx, dy, dz = xs[j] - xs[i], ys[j] - ys[i], zs[j] - zs[i]
            nearness = np.float32(1) / np.sqrt(dx * dx + dy * dy + dz * dz + softening * softening)
            pull = masses[j] * nearness * nearness * nearness
            ax, ay, az = ax + dx * pull, ay + dy * pull, az + dz * pull
        out[0, i], out[1, i], out[2, i] = ax, ay, az
