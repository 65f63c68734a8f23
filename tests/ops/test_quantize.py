"""`ckw.quantize`: its values, and products that are those of its values."""

import pickle
import re

import numpy as np
import pytest

import ckw
from ckw import ops

thorough = pytest.mark.thorough


def assert_product(found, a, b):
    a, b = np.asarray(a), np.asarray(b)
    assert found.dtype == (a @ b).dtype
    assert found.shape == (a @ b).shape
    bound = 16 * np.finfo(found.dtype).eps * (np.abs(a) @ np.abs(b))
    assert (np.abs(found - a.astype(np.float64) @ b) <= bound).all()


def reads_codes(function, *arguments):
    return [call.name for call, _, _ in function.emit(*arguments).plan.chosen] == ["quantized_matmul"]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("axis", [0, 1])
def test_each_value_is_within_half_a_step_of_its_own_group(rng, bits, axis):
    sizes = 10.0 ** rng.integers(-30, 30, (7, 1, 70))
    w = (rng.standard_normal((7, 10, 70)) * sizes).astype(np.float32)
    w[2] = 0
    bound = np.broadcast_to(np.abs(w).max(1, keepdims=True) / (2**bits - 2) * 1.01, w.shape).reshape(70, 70)
    w = w.reshape(70, 70)
    q = ckw.quantize(w.T, bits, 10, axis=1).T if axis else ckw.quantize(w, bits, 10)
    assert (np.abs(np.asarray(q) - w) <= bound).all()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(q)), q)


def test_operators_and_methods_see_the_values(rng):
    q = ckw.quantize(rng.standard_normal((6, 4)))
    for use in (
        lambda x: 1 - x * 2,
        lambda x: -x,
        lambda x: x == x,
        lambda x: x.sum(0),
        lambda x: x.mT.astype(np.float64).reshape(-1),
        lambda x: [1.0] * 6 @ x,
    ):
        np.testing.assert_allclose(use(q), use(np.asarray(q)), strict=True)
    with pytest.raises(ValueError, match="read-only"):
        q.fill(0)


def test_the_bytes_that_it_takes():
    w = np.ones((256, 128))
    assert [ckw.quantize(w, bits).nbytes / w.size for bits in (8, 4)] == [1 + 2 / 32, 0.5 + 2 / 32]
    assert np.asarray(ckw.quantize(np.ones((0, 3)))).shape == (0, 3)


@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        (np.ones(4), {}, "a matrix"),
        (np.ones((2, 2), complex), {}, "real numbers"),
        ([[1, np.nan]], {}, "NaN"),
        ([[1, 1e300]], {}, "beyond"),
        ([[1]], {"bits": 3}, "8 or 4"),
        ([[1]], {"group": 0}, "positive"),
        ([[1]], {"bits": 4, "group": 3}, "even"),
        ([[1]], {"axis": 2}, "axis"),
    ],
)
def test_bad_arguments(w, options, message):
    with pytest.raises(ckw.ArgumentError, match=message):
        ckw.quantize(w, **options)


@pytest.mark.memory
@pytest.mark.parametrize(
    ("rows", "bits", "axis", "flipped"),
    [
        ((), 8, 0, False),
        ((3,), 4, 0, True),
        pytest.param((1,), 4, 1, True, marks=thorough),
        pytest.param((1,), 8, 1, False, marks=thorough),
        pytest.param((7,), 4, 0, False, marks=thorough),
        pytest.param((2, 17), 8, 0, False, marks=thorough),
        pytest.param((33,), 4, 0, True, marks=thorough),
    ],
)
def test_products(path, rng, rows, bits, axis, flipped):
    q = ckw.quantize(rng.standard_normal((71, 83)), bits, 16, axis=axis)
    q = q.T if flipped else q
    x = rng.standard_normal((*rows, len(q)), np.float32)
    assert reads_codes(ops.matmul, x, q)
    assert_product(ops.matmul(x, q), x, q)


@thorough
@pytest.mark.parametrize(("dtype", "group"), [(np.float64, 1000), (np.float16, 7)])
def test_other_dtypes_and_groups_on_either_side(rng, dtype, group):
    q, x = ckw.quantize(rng.standard_normal((40, 40)), group=group), rng.standard_normal((2, 40, 40)).astype(dtype)
    assert_product(ops.matmul(x[:, ::20], q), x[:, ::20], q)
    assert_product(ops.matmul(q, x[..., :2]), q, x[..., :2])


def test_tied_embeddings_that_are_captured_and_replaced(rng):
    model = {}

    def logits(tokens):
        return np.tanh(model["table"][tokens]) @ model["table"].T + len(model["table"])

    fused, tokens = ckw.fuse(logits), np.array([99, 3])
    for bits in (8, 8, 4):
        model["table"] = ckw.quantize(rng.standard_normal((100, 64)), bits, axis=1)
        np.testing.assert_allclose(fused(tokens), logits(tokens), rtol=1e-5)
    assert reads_codes(fused, tokens)


@thorough
def test_in_a_loop_and_under_a_gradient(rng):
    q, x = ckw.quantize(rng.standard_normal((64, 64)) / 8), rng.standard_normal((2, 64), np.float32)

    def repeated(x, layers, count):
        for i in range(count):
            x = np.tanh(x @ layers[0]) + layers[0][i]
        return x

    np.testing.assert_allclose(ckw.fuse(repeated)(x, [q], 30), repeated(x, [np.asarray(q)], 30), atol=1e-4)
    np.testing.assert_allclose(ckw.grad(lambda x: (x @ q).sum())(x)[0], np.asarray(q).sum(1), atol=1e-5)


@pytest.mark.parametrize("count", [3, 50])
def test_a_loop_never_stores_the_values(count):
    q = ckw.quantize(np.ones((3000, 768)))

    @ckw.fuse
    def nearest(x, count):
        for _ in range(count):
            x = np.tanh(q[(x @ q.T).argmax()] + x)
        return x

    plan = nearest.explain(np.ones(768, np.float32), count)
    assert max(float(each) for each in re.findall(r"\(([\d.]+) MiB\)", plan)) < 3  # The codes, of all that it touches.


def test_it_cannot_be_written():
    def write(q):
        q[0] = 1

    with pytest.raises(ValueError, match="read-only"):
        ckw.fuse(write)(ckw.quantize(np.ones((2, 2))))
