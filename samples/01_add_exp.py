"""A first kernel: load two tiles, compute, store.

Each work-item handles VEC neighbouring elements of one row. Rows need not be a multiple of VEC long: loads and stores
cannot leave their tensor.
"""

import numpy as np

import ckw


@ckw.kernel
def add_exp(w, a, b, out, *, VEC=ckw.choice(16, 4, 8, 32, 64)):
    rows, cols = w.same_shape(a, b, out)
    i, j = w.grid(rows, ckw.cdiv(cols, VEC))
    at = (i, j * VEC)
    out.store(ckw.exp(a.load(at, VEC) + b.load(at, VEC)), at)


if __name__ == "__main__":
    a, b = np.random.default_rng(0).random((2, 100, 1000), np.float32)
    out = np.empty_like(a)
    add_exp(a, b, out)
    np.testing.assert_allclose(out, np.exp(a + b), rtol=1e-6)
    print(add_exp.source(a, b, out))
