import ml_dtypes
import numpy as np
import pytest

import ckw
from ckw import ops
from tests.ops.reference import close, normal


def reference(q, k, v, mask=None, causal=False, scale=None):
    q, k, v = (each.astype(np.float64) for each in (q, k, v))
    if q.ndim > 2:
        k, v = (np.repeat(x, max(q.shape[-3] // x.shape[-3], 1), -3) if x.ndim > 2 else x for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        rows, keys = scores.shape[-2:]
        scores = np.where(np.tri(rows, keys, keys - rows), scores, -np.inf)
    with np.errstate(invalid="ignore"):
        peak = scores.max(-1, keepdims=True)
        powers = np.exp(scores - peak)
        return np.where(peak == -np.inf, 0, powers / powers.sum(-1, keepdims=True)) @ v


def check(q, k, v, mask=None, **options):
    got = ops.attention(q, k, v, mask, **options)
    assert ops.attention.last_implementation != "definition"
    close(got, reference(q, k, v, mask, **options), q.dtype, slack=8 if q.dtype == ml_dtypes.bfloat16 else 1)


def three(rng, heads, rows, keys, depth, features=None, shared=None, dtype=np.float32):
    shapes = (heads, rows, depth), (shared or heads, keys, depth), (shared or heads, keys, features or depth)
    return [normal(rng, shape).astype(dtype) for shape in shapes]


@pytest.mark.memory
def test_causal_grouped_heads_with_ragged_edges(rng, path):
    check(*three(rng, 4, 130, 133, 3, 5, shared=2), causal=True)


@pytest.mark.memory
def test_one_token_against_a_view_of_a_cache(rng, path):
    q, k, v = three(rng, 1, 1, 2100, 40)
    check(q, k[:, :2003], v[:, :2003], rng.random(2003) < 0.7, causal=True)


@pytest.mark.thorough
@pytest.mark.memory
def test_a_row_that_sees_nothing_gives_zeros(rng, path):
    mask = rng.random((2, 1, 21, 70)) < 0.5
    mask[:, :, 3] = mask[0, :, :, :60] = False
    q, k, v = three(rng, 3, 21, 70, 9)
    check(np.stack([q, -q]), k, v, mask, scale=0.7)


@pytest.mark.thorough
@pytest.mark.parametrize(("paths", "dtype"), [("cpu", np.float64), ("cpu", ml_dtypes.bfloat16), ("gpu", np.float16)])
def test_dtypes_and_strides(rng, paths, dtype):
    q, k, v = (each.mT.copy().mT for each in three(rng, 2, 30, 200, 70, 150, dtype=dtype))
    with ckw.Context(paths=paths):
        check(q, k[:, ::-1], v, normal(rng, (30, 1)) + normal(rng, (200,)))


@pytest.mark.thorough
def test_few_rows_share_out_the_keys(rng, path):
    check(*three(rng, 1, 9, 20000, 32))


@pytest.mark.thorough
def test_long_heads(rng, path):
    check(*three(rng, 1, 150, 150, 601, 300), causal=True)


@pytest.mark.thorough
def test_more_queries_than_keys(rng, path):
    check(*three(rng, 2, 300, 170, 16), causal=True)


@pytest.mark.thorough
def test_a_growing_cache_needs_no_more_builds(rng, path):
    q, k, v = three(rng, 4, 1, 200, 32, shared=2)
    for length in range(20, 200, 9):
        if length == 38:
            before = ckw.context().stats.builds
        check(q, k[:, :length], v[:, :length])
    assert ckw.context().stats.builds == before


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(4,), (3, 4), (3, 4)], {}, "length, features"),
        ([(2, 4), (3, 5), (3, 4)], {}, "as many features"),
        ([(2, 4), (3, 4), (2, 4)], {}, "one length"),
        ([(4, 2, 4), (3, 3, 4), (3, 3, 4)], {}, "may divide"),
        ([(2, 4), (3, 4), (3, 4), (3, 2)], {}, r"broadcast to \[2, 3\]"),
        ([(2, 4), (3, 4), (3, 4)], {"causal": "yes"}, "not a flag"),
        ([(2, 4), (3, 4), (3, 4)], {"scale": np.ones(2)}, "a real number"),
    ],
)
def test_mistakes(shapes, options, message):
    with pytest.raises(ckw.ArgumentError, match=message):
        ops.attention(*(np.ones(shape, np.float32) for shape in shapes), **options)


def loss(q, k, v, mask, scale):
    return (ops.attention(q, k, v, mask, causal=True, scale=scale) ** 2).sum()


def test_the_gradient_stores_no_scores():
    q, k = (ckw.TensorInfo(np.float32, (heads, 4096, 32)) for heads in (4, 2))
    plan = ckw.grad(loss, (0, 1, 2)).emit(q, k, k, None, 0.3).plan
    assert sum(max(each.typical_bytes for each in shared) for shared in plan.scratch) < 2 * 4096**2


@pytest.mark.thorough
def test_the_gradient_gives_the_change_along_a_direction(rng, path):
    arrays = [*three(rng, 4, 800, 803, 8, shared=2, dtype=np.float64), rng.standard_normal(803)]
    gradients = ckw.grad(loss, (0, 1, 2, 3))(*arrays, 0.3)
    for at, gradient in enumerate(gradients):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        ends = [[x + sign * step if each == at else x for each, x in enumerate(arrays)] for sign in (1, -1)]
        high, low = ((reference(*each, causal=True, scale=0.3) ** 2).sum() for each in ends)
        assert (gradient * step).sum() == pytest.approx((high - low) / 2, rel=1e-4)
