"""Image pipelines in plain NumPy, with inputs for each."""

import numpy as np

GAUSS = [0.0366, 0.1113, 0.2167, 0.2707, 0.2167, 0.1113, 0.0366]


def blur(image):
    across = (image[:, :-2] + image[:, 1:-1] + image[:, 2:]) // 3
    return (across[:-2] + across[1:-1] + across[2:]) // 3


def luma(image):
    return 0.299 * image[0] + 0.587 * image[1] + 0.114 * image[2]


def unsharp(image):
    _, rows, columns = image.shape
    gray = luma(image)
    padded = np.pad(gray, 3, mode="edge")
    down = sum(weight * padded[at : at + rows] for at, weight in enumerate(GAUSS))
    blurred = sum(weight * down[:, at : at + columns] for at, weight in enumerate(GAUSS))
    return image * ((2 * gray - blurred) / gray)


def box(a):
    rows, columns = a.shape
    return sum(a[y : y + rows - 2, x : x + columns - 2] for y in range(3) for x in range(3))


def harris(image):
    g = luma(image)
    dx = (g[:-2, 2:] - g[:-2, :-2] + 2 * (g[1:-1, 2:] - g[1:-1, :-2]) + g[2:, 2:] - g[2:, :-2]) * (1 / 12)
    dy = (g[2:, :-2] - g[:-2, :-2] + 2 * (g[2:, 1:-1] - g[:-2, 1:-1]) + g[2:, 2:] - g[:-2, 2:]) * (1 / 12)
    xx, yy, xy = box(dx * dx), box(dy * dy), box(dx * dy)
    return xx * yy - xy * xy - 0.04 * (xx + yy) * (xx + yy)


def enhance(photo):
    """Sharpens the brightness of interleaved 8-bit colours, and makes them stronger."""
    wide = photo.astype(np.uint16)
    y = (77 * wide[..., 0] + 150 * wide[..., 1] + 29 * wide[..., 2]) >> 8
    padded = np.pad(y, 1, mode="edge")
    across = padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]
    smooth = (across[:-2] + 2 * across[1:-1] + across[2:] + 8) >> 4
    y, smooth = y.astype(np.int16)[..., None], smooth.astype(np.int16)[..., None]
    return np.clip(2 * y - smooth + (photo.astype(np.int16) - y) * 5 // 4, 0, 255).astype(np.uint8)


def inputs(rows, columns):
    rng = np.random.default_rng(0)
    planes = rng.uniform(0.1, 1, (3, rows, columns)).astype(np.float32)
    return {
        blur: rng.integers(0, 2**12, (rows, columns), np.uint16),
        unsharp: planes,
        harris: planes,
        enhance: rng.integers(0, 256, (rows, columns, 3), np.uint8),
    }
