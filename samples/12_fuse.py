"""Fusion: one decorator turns NumPy code into a few kernels, with the same shapes, dtypes and values.

NumPy makes a pass over memory for every step of a layer norm. Here each row is read once.
"""

import numpy as np

import ckw


def layer_norm(x, gain, eps):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * gain


def blur(image):
    """A convolution is reindex, multiply, sum. The windows never exist in memory."""
    windows = ckw.reindex(image, (*image.shape, 3, 3), lambda y, x, p, q: (y + p - 1, x + q - 1))
    return (windows * np.outer([1, 2, 1], [1, 2, 1]).astype(image.dtype)).sum((2, 3)) / 16


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, gain = rng.random((500, 1000), np.float32), rng.random(1000, np.float32)
    for function, arguments in (layer_norm, (x, gain, 1e-5)), (blur, (x,)):
        fused = ckw.fuse(function)
        np.testing.assert_allclose(fused(*arguments), function(*arguments), atol=1e-5)
        print(fused.explain(*arguments))
