"""Edges: a 3x3 blur whose loads reach past the image.

`edge=` says what lies outside. Only the tiles at the border pay for it: read the source to see the two versions.
"""

import numpy as np

import ckw

WEIGHTS = np.outer([1, 2, 1], [1, 2, 1]).astype(np.float32) / 16


@ckw.kernel
def blur(w, image, out, *, edge="reflect"):
    height, width = w.same_shape(image, out)
    lanes = w.target.vector_width(image.dtype)
    y, column = w.grid(height, ckw.cdiv(width, lanes))
    x = column * lanes
    # Python's own loops run while tracing, so the nine taps are written out.
    taps = [
        weight * image.load((y + dy - 1, x + dx - 1), lanes, edge=edge) for (dy, dx), weight in np.ndenumerate(WEIGHTS)
    ]
    out.store(ckw.stack(taps).sum(axis=0), (y, x))


if __name__ == "__main__":
    image = np.random.default_rng(0).random((20, 53), np.float32)
    out = np.empty_like(image)
    blur(image, out)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 1, "reflect"), (3, 3))
    np.testing.assert_allclose(out, (windows * WEIGHTS).sum(axis=(2, 3)), rtol=1e-6)
    print(blur.source(image, out))
