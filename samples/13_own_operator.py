"""An operator of your own: a NumPy definition, and a tiled implementation for the calls that it suits.

The definition gives the shapes, the gradient and a fallback. Inside a fused function, the elementwise work that follows
the operator runs before the implementation's store.
"""

import numpy as np

import ckw


@ckw.operator
def gram(x):
    return np.einsum("ki,kj->ij", x, x)


@gram.implementation("blocked", dtypes=[np.float32], serves=lambda x, out: x.strides[1] == 1)
def blocked(w, x, out):
    height, width = w.choice("height", 4, 8), w.choice("width", 16, 32)
    with w.stage("multiply"):
        i, j = w.grid(ckw.cdiv(out.dim(0), height), ckw.cdiv(out.dim(1), width))
        total = w.var(ckw.zeros((height, width)))
        with w.loop(x.dim(0)) as k:
            total += x.load((k, i * height), height).reshape(-1, 1) * x.load((k, j * width), width)
        out.store(total, (i * height, j * width))


@ckw.fuse
def squashed(x, bias):
    return np.tanh(gram(x) / len(x) + bias)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, bias = rng.random((100, 70), np.float32), rng.random(70, np.float32)
    for array in x, x.astype(np.float64):
        np.testing.assert_allclose(gram(array), array.T @ array, rtol=1e-5)
        print(array.dtype, "ran", gram.last_implementation)

    np.testing.assert_allclose(squashed(x, bias), np.tanh(x.T @ x / len(x) + bias), rtol=1e-5)
    print(squashed.explain(x, bias))

    slope = ckw.grad(lambda x: gram(x).sum())(x)
    np.testing.assert_allclose(slope, np.broadcast_to(2 * x.sum(1, keepdims=True), x.shape), rtol=1e-5)
