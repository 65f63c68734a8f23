"""A sparse matrix in CSR form times a vector: masked loads of each row's entries, and a gather of the vector's."""

import numpy as np

import ckw


@ckw.kernel
def csr_product(w, starts, columns, values, x, out):
    width = w.choice("width", w.target.vector_width(values.dtype), 1, 4, 8, 16)
    row = w.grid(out.dim(0))
    end = starts.load(row + 1)
    total = w.var(ckw.zeros(width, out.dtype))
    with w.loop(starts.load(row), end, width) as k:
        in_row = k + ckw.arange(width) < end
        for stream in (columns, values):
            stream.prefetch(k + 512)
        picked = x.load(columns.load(k, width), where=in_row)
        total += values.load(k, width, where=in_row) * picked
    out.store(total.sum(), row)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    dense = rng.standard_normal((50, 70), np.float32) * (rng.random((50, 70)) < np.linspace(0, 0.6, 50)[:, None])
    starts = np.cumsum([0, *np.count_nonzero(dense, axis=1)], dtype=np.int32)
    matrix = starts, np.nonzero(dense)[1].astype(np.int32), dense[dense != 0]
    x, out = rng.standard_normal(70, np.float32), np.empty(50, np.float32)
    csr_product(*matrix, x, out)
    np.testing.assert_allclose(out, dense @ x, atol=1e-5)
    print(csr_product.source(*matrix, x, out))
