"""Images: a colour matrix applied to RGBA pixels that are stored as `image2d`.

An image holds four elements of the tensor's last axis in each pixel. The kernel reads like any other.
"""

import numpy as np

import ckw

WARMER = np.array([[1.0, 0.0, 0.0, 0], [0.1, 0.9, 0.0, 0], [0.1, 0.1, 0.8, 0], [0, 0, 0, 1]], np.float32)


@ckw.kernel(images=("source", "out"))
def recolour(w, source, out):
    height, channels = w.same_shape(source, out)
    y, x = w.grid(height, channels // 4)
    pixel = source.load((y, x * 4), 4)
    out.store(ckw.clip(pixel @ WARMER, 0, 1), (y, x * 4))


if __name__ == "__main__":
    pixels = np.random.default_rng(0).random((12, 20, 4), np.float32)
    out = np.empty_like(pixels)
    arguments = pixels.reshape(12, 80), out.reshape(12, 80)
    recolour(*arguments)
    np.testing.assert_allclose(out, np.clip(pixels @ WARMER, 0, 1), rtol=1e-6)
    print(recolour.source(*arguments))
