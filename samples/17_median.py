"""A 3x3 median filter: sorts down the rows of tiles, each row a whole register of bytes. What is unused is free."""

import numpy as np

import ckw


def sorted_neighbours(image, i, j, width):
    """Each pixel and those to its left and right, in order. They serve three rows of the result."""
    return ckw.sort(ckw.stack([image.load((i, j + shift), width, edge="clamp") for shift in (-1, 0, 1)]), 0)


@ckw.kernel
def median(w, image, out):
    rows, cols = w.same_shape(image, out)
    on_cpu = w.target.path == "cpu"
    width = w.choice("width", w.target.vector_width(image.dtype, full=True) if on_cpu else 4, 4, 16, 32, 64)
    span = width * w.choice("tiles", 64 if on_cpu else 1, 1, 8, 64)
    height = w.choice("height", 8, 1, 4, 8, 16)
    band, part = w.grid(ckw.cdiv(rows, height), ckw.cdiv(cols, span))
    top = band * height
    with w.loop(part * span, ckw.minimum((part + 1) * span, cols), width) as j:
        above, here = (w.var(sorted_neighbours(image, top + i, j, width)) for i in (-1, 0))
        with w.loop(top, ckw.minimum(top + height, rows)) as i:
            below = sorted_neighbours(image, i + 1, j, width)
            lows, middles, highs = map(ckw.stack, zip(above, here, below, strict=True))
            candidates = ckw.stack([lows.max(0), ckw.sort(middles, 0)[1], highs.min(0)])
            out.store(ckw.sort(candidates, 0)[1], (i, j))
            above.set(here)
            here.set(below)


if __name__ == "__main__":
    image = np.random.default_rng(0).integers(0, 256, (11, 203), np.uint8)
    out = np.empty_like(image)
    median(image, out)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 1, "edge"), (3, 3))
    np.testing.assert_array_equal(out, np.median(windows, axis=(2, 3)))
    print(median.source(image, out))
