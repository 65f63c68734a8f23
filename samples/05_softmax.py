"""Cooperation: the work-items of a group share one row of a softmax, and combine their parts with `group_reduce`."""

import numpy as np

import ckw


@ckw.kernel
def softmax(w, x, out):
    rows, cols = w.same_shape(x, out)
    lanes = w.target.vector_width(x.dtype)
    # A barrier is dear on a CPU, so there one work-item takes the whole row.
    items = w.choice("ITEMS", 1 if w.target.path == "cpu" else min(64, w.target.max_items), 1, 32, 64, 128)
    row, item = w.groups(rows), w.items(items)
    my_columns = (item * lanes, cols, items * lanes)

    largest = w.var(ckw.full(lanes, -np.inf, x.dtype))
    with w.loop(*my_columns) as k:
        largest.set(ckw.maximum(largest, x.load((row, k), lanes, fill=-np.inf)))
    peak = w.group_reduce("max", largest.max())

    total = w.var(ckw.zeros(lanes, x.dtype))
    with w.loop(*my_columns) as k:
        e = ckw.exp(x.load((row, k), lanes, fill=-np.inf) - peak)
        total += e
        out.store(e, (row, k))
    scale = 1 / w.group_reduce("sum", total.sum())

    with w.loop(*my_columns) as k:
        out.store(out.load((row, k), lanes) * scale, (row, k))


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((5, 301), np.float32) * 30
    out = np.empty_like(x)
    softmax(x, out)
    e = np.exp(x - x.max(axis=1, keepdims=True))
    np.testing.assert_allclose(out, e / e.sum(axis=1, keepdims=True), rtol=1e-5, atol=1e-30)
    print(softmax.source(x, out))
