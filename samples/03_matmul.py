"""A packed, register-tiled matrix product, in two stages.

The first copies B into panels NR columns wide, so that the second reads it in order. There each work-item keeps an
MR x NR block of the result in registers while it runs down the whole depth.
"""

import numpy as np

import ckw


@ckw.kernel
def matmul(w, a, b, out):
    (m, depth), n = a.shape, b.dim(1)
    w.require((b.dim(0) == depth) & (out.dim(0) == m) & (out.dim(1) == n), "the shapes must be (m, k), (k, n), (m, n)")
    lanes = w.target.vector_width(out.dtype)
    vectors = 4 if lanes * out.dtype.itemsize == 64 else 2  # CPUs with 64-byte vectors have twice as many registers.
    MR = w.choice("MR", 6, 4, 8, 12)
    NR = w.choice("NR", vectors * lanes, lanes, 2 * lanes, 3 * lanes, 4 * lanes)
    panels = w.scratch(b.dtype, (ckw.cdiv(n, NR), depth, NR), name="panels")

    with w.stage("pack"):
        k, p = w.grid(depth, panels.dim(0))
        panels.store(b.load((k, p * NR), NR), (p, k, 0))

    with w.stage("multiply"):
        p, i = w.grid(panels.dim(0), ckw.cdiv(m, MR))
        acc = w.var(ckw.zeros((MR, NR), out.dtype))
        with w.loop(depth) as k:
            acc += a.load((i * MR, k), (MR, 1)) * panels.load((p, k, 0), NR)
        out.store(acc, (i * MR, p * NR))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = rng.random((101, 70), np.float32), rng.random((70, 93), np.float32)
    out = np.empty((101, 93), np.float32)
    matmul(a, b, out)
    np.testing.assert_allclose(out, a @ b, rtol=1e-5)
    print(matmul.source(a, b, out))
