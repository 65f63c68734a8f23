"""The ways to spell attention in NumPy, and other consumers of a product, which must all store no scores."""

import math
import tracemalloc

import numpy as np
import pytest

import ckw
from ckw import ops


def softmax(s):
    e = np.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def scores(q, k):
    return q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])


def by_where(q, k, v):
    return softmax(np.where(np.tri(q.shape[1], dtype=bool), scores(q, k), -np.inf)) @ v


def by_adding(q, k, v):
    return softmax(scores(q, k) + (1 - np.tri(q.shape[1], dtype=q.dtype)) * -1e10) @ v


def in_float64(q, k, v):
    return softmax(q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[-1]) + (1 - np.tri(q.shape[1])) * -1e10) @ v


def by_triu(q, k, v):
    n = q.shape[1]
    return ops.softmax((q * 0.125) @ k.mT + np.triu(np.full((n, n), -np.inf, q.dtype), 1)) @ v


def by_einsum(q, k, v):
    at = np.arange(q.shape[1])
    s = np.where(at[:, None] < at, -1e9, np.einsum("hqd,hkd->hqk", q, k) * 0.125)
    return np.einsum("hqk,hkd->qhd", softmax(s), v)


def by_assignment(q, k, v):
    s = scores(q, k)
    s[:, np.triu(np.ones(s.shape[1:], bool), 1)] = -np.inf
    s -= s.max(-1, keepdims=True)
    np.exp(s, out=s)
    s /= s.sum(-1)[..., None]
    return s @ v


def normalised_after(q, k, v):
    s = np.where(np.tril(np.ones((q.shape[1],) * 2)) == 0, -np.inf, scores(q, k))
    e = np.exp(s - np.max(s, axis=-1, keepdims=True))
    return (e @ v) / e.sum(axis=-1, keepdims=True)


def without_the_maximum(q, k, v):
    e = np.exp(np.where(np.tri(q.shape[1], dtype=bool), scores(q, k), -np.inf))
    return e / e.sum(-1, keepdims=True) @ v


def by_heads(q, k, v):
    mask = (1 - np.tri(q.shape[1], dtype=q.dtype)) * -1e10
    return np.hstack([softmax(a @ b.T / 8 + mask) @ c for a, b, c in zip(q, k, v, strict=True)])


def grouped(q, k, v):
    return by_where(q, np.repeat(k[:1], len(q), axis=0), np.repeat(v[:1], len(q), axis=0))


def grouped_in_pairs(q, k, v):
    return by_where(np.concatenate([q, -q]), np.repeat(k, 2, axis=0), np.repeat(v, 2, axis=0))


def capped_in_a_window(q, k, v):
    n = q.shape[1]
    seen = np.tril(np.triu(np.ones_like(q, bool, shape=(n, n)), -100))
    return softmax(np.where(seen, 30 * np.tanh(scores(q, k) / 30), -np.inf)) @ v


CAUSAL = [
    by_where, by_adding, in_float64, by_triu, by_einsum, by_assignment, normalised_after, without_the_maximum,
    by_heads, grouped, grouped_in_pairs, capped_in_a_window,
]  # fmt: skip


def scratch_bytes(function, *arrays):
    plan = function.emit(*arrays).plan
    return sum(max(each.typical_bytes for each in shared) for shared in plan.scratch)


def agree(function, *arrays, tolerance=2e-5):
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    got = ckw.fuse(function)(*arrays)
    for own, other in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, expected)), strict=True):
        assert (own.shape, own.dtype) == (other.shape, other.dtype)
        np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("function", CAUSAL)
def test_each_spelling_is_attention_that_skips_blocks(function):
    x, fused = ckw.TensorInfo(np.float32, (2, 1024, 16)), ckw.fuse(function)
    kernel = fused.emit(x, x, x)
    assert {call.name for call, _, _ in kernel.plan.chosen} == {"attention"}
    assert "_bounds" in kernel.source
    assert "captured" not in kernel.source
    assert scratch_bytes(fused, x, x, x) < 1024**2


@pytest.mark.parametrize("function", [by_adding, by_triu, by_assignment, normalised_after])
def test_a_long_mask_is_not_even_made(function):
    x = ckw.TensorInfo(np.float32, (1, 8192, 16))
    tracemalloc.start()
    try:
        ckw.fuse(function).bind(x, x, x)
        assert tracemalloc.get_traced_memory()[1] < 8192**2 // 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "function", [by_adding, *(pytest.param(x, marks=pytest.mark.thorough) for x in CAUSAL[2:-1:2])]
)
def test_each_spelling_has_numpys_values(rng, function):
    agree(function, *rng.standard_normal((3, 2, 150, 16), np.float32))


@pytest.mark.thorough
@pytest.mark.parametrize(("paths", "function"), [("cpu", by_where), ("cpu", by_adding), ("gpu", without_the_maximum)])
def test_hidden_keys_count_where_they_do_in_numpy(rng, paths, function):
    q, k, v = rng.standard_normal((3, 6, 200, 16), np.float32)
    v[0, -1, 3], k[1, -1, 0] = np.inf, np.nan
    q[2], k[2, -1] = abs(q[2]), 1e12  # This outweighs -1e10.
    q[3], k[3, 0] = abs(q[3]), -np.inf  # The first row sees nothing else.
    q[4, 7], k[4, :8] = 100, -100  # Without the maximum, a row vanishes.
    with ckw.Context(paths=paths):
        agree(function, q, k, v, tolerance=2e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("fill", [-np.inf, -1e10])
def test_a_wholly_masked_row(rng, fill):
    mask = rng.random((40, 40)) < 0.5
    mask[5] = False
    arrays = rng.standard_normal((3, 2, 40, 16), np.float32)
    agree(lambda q, k, v, mask: softmax(np.where(mask, scores(q, k), fill)) @ v, *arrays, mask)


@pytest.mark.thorough
def test_lengths_come_to_share_a_kernel(rng):
    fused = ckw.fuse(by_adding)
    for length in (150, 170, 131, 5, 300):
        before, arrays = ckw.context().stats.builds, rng.standard_normal((3, 2, length, 16), np.float32)
        np.testing.assert_allclose(fused(*arrays), by_adding(*arrays), atol=1e-5)
        assert length in (150, 170) or ckw.context().stats.builds == before


@pytest.mark.thorough
def test_the_gradient_gives_the_change_along_a_direction(rng):
    def loss(q, k, v):
        return (by_adding(q, k, v) ** 2).sum()

    q, k, v, step = rng.standard_normal((4, 2, 1024, 16))
    change = (loss(q, k + 1e-6 * step, v) - loss(q, k - 1e-6 * step, v)) / 2e-6
    gradient = ckw.grad(loss, 1)
    assert (gradient(q, k, v) * step).sum() == pytest.approx(change, rel=1e-5)
    assert "matmul" not in gradient.explain(q, k, v)


def row_maxima(a, b):
    return (a @ b.T).max(1)


def nearest(a, b):
    distances = ((a[:, None] - b) ** 2).sum(-1)
    return distances.argmin(1), np.sqrt(distances.min(1))


def nearest_by_a_product(a, b):
    return np.argmin((a * a).sum(1)[:, None] - 2 * a @ b.T + (b * b).sum(1), axis=1)


def column_counts(a, b):
    return (a @ b.T > 9).sum(0)


def energy(a, b):
    return np.tanh(a @ b.T / 9).mean()


def kernel_regression(a, b):
    return np.exp(-abs(a[:, None] - b).sum(-1) / 50) @ b[:, 0] / 100


def cross_entropy(a, b):
    logits = a @ b.T + b[:, 0]
    shifted = logits - logits.max(1, keepdims=True)
    return (np.log(np.exp(shifted).sum(1, keepdims=True)) - shifted)[np.arange(len(a)), np.argmax(a, 1)]


FOLDS = [row_maxima, nearest, nearest_by_a_product, column_counts, energy, kernel_regression, cross_entropy]


@pytest.mark.parametrize("function", FOLDS)
def test_a_folded_product_is_not_stored(function):
    a, b = (ckw.TensorInfo(np.float32, (rows, 100)) for rows in (1000, 3000))
    fused = ckw.fuse(function)
    assert [call.name for call, _, _ in fused.emit(a, b).plan.chosen] == ["fold"]
    assert scratch_bytes(fused, a, b) < 1000 * 3000


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("paths", "function"), [*(("cpu", x) for x in FOLDS), ("gpu", nearest), ("gpu", cross_entropy)]
)
def test_a_folded_product_has_numpys_values(rng, paths, function):
    depth = 300 if function is nearest else 70
    with ckw.Context(paths=paths):
        agree(function, *(rng.integers(-3, 4, (rows, depth)).astype(np.float32) for rows in (277, 1001)))


@pytest.mark.memory
def test_the_first_nan_or_tie_wins_among_parts(rng, path):
    a, b = (rng.integers(-2, 3, (rows, 5)).astype(np.float32) for rows in (25, 2700))
    a[3, 0], b[[1500, 2600], 0] = 0, np.inf
    agree(lambda a, b: (a @ b.T).argmax(1), a, b)


@pytest.mark.thorough
def test_a_picked_score_equals_itself(rng):
    def rank(a, b, labels):
        similar = a @ b.T
        return (similar == similar[np.arange(len(a)), labels][:, None]).sum(1)

    a, b = rng.standard_normal((2, 1500, 40), np.float32)
    assert (ckw.fuse(rank)(a, b, rng.permutation(1500)) >= 1).all()
