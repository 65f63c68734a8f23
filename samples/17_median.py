"""A 3x3 median filter: sorts down the rows of tiles, each row a whole register of bytes. What is unused is free."""

import numpy as np

import ckw


@ckw.kernel
def median(w, image, out):
    rows, cols = w.same_shape(image, out)
    on_cpu = w.target.path == "cpu"
    width = w.choice("width", w.target.vector_width(image.dtype, full=True) if on_cpu else 4, 4, 16, 32, 64)
    span = width * w.choice("tiles", 64 if on_cpu else 1, 1, 8, 64)
    i, part = w.grid(rows, ckw.cdiv(cols, span))
    with w.loop(part * span, ckw.minimum((part + 1) * span, cols), width) as j:
        columns = [ckw.sort(image.load((i - 1, j + shift), (3, width), edge="clamp"), 0) for shift in (-1, 0, 1)]
        lows, middles, highs = map(ckw.stack, zip(*columns, strict=True))
        candidates = ckw.stack([lows.max(0), ckw.sort(middles, 0)[1], highs.min(0)])
        out.store(ckw.sort(candidates, 0)[1], (i, j))


if __name__ == "__main__":
    image = np.random.default_rng(0).integers(0, 256, (11, 203), np.uint8)
    out = np.empty_like(image)
    median(image, out)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 1, "edge"), (3, 3))
    np.testing.assert_array_equal(out, np.median(windows, axis=(2, 3)))
    print(median.source(image, out))
