"""A sparse matrix in CSR form times a vector: each row's entries a tile at a time, with a gather of the vector's."""

import numpy as np

import ckw


@ckw.kernel
def csr_product(w, starts, columns, values, x, out):
    width = w.choice("width", w.target.vector_width(values.dtype), 1, 4, 8, 16)
    rows = w.choice("rows", 32 if w.target.path == "cpu" else 1, 1, 8, 32)
    first = w.grid(ckw.cdiv(out.dim(0), rows)) * rows
    with w.loop(first, ckw.minimum(first + rows, out.dim(0))) as row:
        end, total = starts.load(row + 1), w.var(ckw.zeros(width, out.dtype))
        with w.loop(starts.load(row), end, width) as k:
            for stream in (columns, values):
                stream.prefetch(k + 512)
            in_row = k + ckw.arange(width) < end
            with w.if_(in_row):
                total += values.load(k, width) * x.load(columns.load(k, width), where=in_row)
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
