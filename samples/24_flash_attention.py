"""Large tiles: attention that never stores its scores, with a softmax that is brought up to date block by block.

Tiles of this size do not fit in registers. They become private arrays, and each line here a loop or two in the source.
"""

import numpy as np

import ckw


@ckw.kernel
def attention(w, q, k, v, out):
    heads, length, features = w.same_shape(q, out)
    keys = w.same_shape(k, v)[1]
    BM, BN = w.choice("BM", 96, 48, 192), w.choice("BN", 64, 128)
    head, i = w.grid(heads, ckw.cdiv(length, BM))
    queries = q.load((head, i * BM, 0), (BM, features)) * features**-0.5
    peak, total = w.var(ckw.full((BM, 1), -np.inf, q.dtype)), w.var(ckw.zeros((BM, 1), q.dtype))
    acc = w.var(ckw.zeros((BM, features), q.dtype))
    with w.loop(0, keys, BN) as j:
        scores = ckw.where(j + ckw.arange(BN) < keys, queries @ k.load((head, j, 0), (BN, features)).T, -np.inf)
        new_peak = ckw.maximum(peak, scores.max(1, keepdims=True))
        weights, fade = ckw.exp(scores - new_peak), ckw.exp(peak - new_peak)
        acc.set(ckw.matmul(weights, v.load((head, j, 0), (BN, features)), acc * fade))
        total.set(total * fade + weights.sum(1, keepdims=True))
        peak.set(new_peak)
    out.store(acc / total, (head, i * BM, 0))


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 200, 64), np.float32)
    out = np.empty_like(q)
    attention(q, k, v, out)
    weights = np.exp(q @ k.swapaxes(1, 2) / 8)
    np.testing.assert_allclose(out, weights / weights.sum(2, keepdims=True) @ v, atol=1e-5)
    print(attention.source(q, k, v, out))
