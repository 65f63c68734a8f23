import numpy as np
from numba import prange

from benchmarks.programs.rivals import helper

f32 = np.float32


def biquad(x, b, a):
    y, z1, z2 = np.empty_like(x), 0.0, 0.0
    b0, b1, b2, a1, a2 = b[0], b[1], b[2], a[1], a[2]
    for n in range(len(x)):
        sample = x[n]
        y[n] = out = b0 * sample + z1
        z1, z2 = b1 * sample + z2 - a1 * out, b2 * sample - a2 * out
    return y


def recursive_blur(image, decay):
    height, width = image.shape
    out, old, new = np.empty_like(image), f32(decay), f32(1 - decay)
    for band in prange((height + 3) // 4):  # Four rows at a time hide the latency of each.
        i, last = 4 * np.int64(band), height - 1
        x0, x1, x2, x3 = image[i], image[min(i + 1, last)], image[min(i + 2, last)], image[min(i + 3, last)]
        y0, y1, y2, y3 = out[i], out[min(i + 1, last)], out[min(i + 2, last)], out[min(i + 3, last)]
        a, b, c, d = x0[0], x1[0], x2[0], x3[0]
        for j in range(width):
            a, b, c, d = new * x0[j] + old * a, new * x1[j] + old * b, new * x2[j] + old * c, new * x3[j] + old * d
            y0[j], y1[j], y2[j], y3[j] = a, b, c, d
        for back in range(width):
            k = np.uint64(width - 1 - back)
            a, b, c, d = new * y0[k] + old * a, new * y1[k] + old * b, new * y2[k] + old * c, new * y3[k] + old * d
            y0[k], y1[k], y2[k], y3[k] = a, b, c, d
    for strip in prange((width + 511) // 512):
        first = 512 * np.int64(strip)
        for i in range(1, height):
            blend(out[i, first : first + 512], out[i - 1, first : first + 512], old, new)
        for i in range(height - 2, -1, -1):
            blend(out[i, first : first + 512], out[i + 1, first : first + 512], old, new)
    return out


@helper
def blend(row, neighbour, old, new):
    for j in range(len(row)):
        row[j] = new * row[j] + old * neighbour[j]


def filter_by_pixel(image, weights):
    (height, width), (kh, kw) = image.shape, weights.shape
    out = np.zeros_like(image)
    for i in prange(height):
        padded, to = np.empty(width + kw - 1, f32), out[i]
        for di in range(kh):
            row, inside = image[min(max(np.int64(i) + di - kh // 2, 0), height - 1)], padded[kw // 2 :]
            padded[: kw // 2], padded[width + kw // 2 :] = row[0], row[-1]
            for j in range(width):
                inside[j] = row[j]
            for dj in range(kw):
                weight, shifted = weights[di, dj], padded[dj:]
                for j in range(width):
                    to[j] += weight * shifted[j]
    return out


@helper
def escape(x, y, cx, cy, limit):
    for n in range(limit):
        if x * x + y * y > 4:
            return n
        x, y = x * x - y * y + cx, 2 * x * y + cy
    return limit


def mandelbrot_masked(width, height, limit):
    xs, ys, counts = np.linspace(-2, 0.6, width), np.linspace(-1.2, 1.2, height), np.empty((height, width), np.int64)
    for i in prange(height):
        for j in range(width):
            counts[i, j] = escape(0.0, 0.0, xs[j], ys[i], limit)
    return counts


def mandelbrot_masked_in_vectors(width, height, limit):
    xs, ys, counts = np.linspace(-2, 0.6, width), np.linspace(-1.2, 1.2, height), np.zeros((height, width), np.int64)
    for i in prange(height):
        re, im, cy = np.zeros(width), np.zeros(width), ys[i]
        for first in range(0, width, 64):
            x, y, cx, count = re[first:], im[first:], xs[first : first + 64], counts[i, first:]
            for _ in range(limit):
                alive = 0
                for j in range(len(cx)):
                    a, b = x[j], y[j]
                    inside = a * a + b * b <= 4
                    x[j], y[j] = (a * a - b * b + cx[j] if inside else a), (2 * a * b + cy if inside else b)
                    count[j] += inside
                    alive += inside
                if not alive:
                    break
    return counts


def julia_by_pixel(xs, ys, c, limit):
    picture = np.empty((len(ys), len(xs)), np.int32)
    for i in prange(len(ys)):
        for j in range(len(xs)):
            picture[i, j] = escape(xs[j], ys[i], c.real, c.imag, limit)
    return picture
