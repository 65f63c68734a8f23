"""Ways round slow code, which must leave results as they are."""

import numpy as np
import pytest

import ckw

rng = np.random.default_rng(0)


def sieve(is_prime):
    for i in range(2, 100):
        if is_prime[i]:
            is_prime[i * i :: i] = False


def pushed(points, wanted, by):
    for _ in range(40):
        points[wanted] += by
    points[:] = np.where(wanted[:, None], points * by, points)


@pytest.mark.parametrize(
    "product",
    [lambda a, x: 2 * a @ x, lambda a, x: x @ np.exp(a), lambda a, x: np.dot(-a.T, x[:, None])],
)
def test_a_computed_matrix_is_not_stored_to_meet_a_vector(product):
    text = ckw.fuse(product).explain(ckw.TensorInfo(np.float32, (500, 500)), ckw.TensorInfo(np.float32, (500,)))
    assert "operator" not in text
    assert "976.6 KiB of temporaries" not in text


@pytest.mark.thorough
def test_products_with_computed_matrices_are_numpys(path):
    def products(a, x):
        return 2 * a @ x, x @ np.exp(a), np.einsum("ij,ik->jk", -a, x[:, None])

    a, x = rng.random((70, 70), np.float32), rng.random(70, np.float32)
    for got, wanted in zip(ckw.fuse(products)(a, x), products(a, x), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, strict=True)


def test_a_slice_whose_step_is_a_counter_stays_inside_the_kernel():
    text = ckw.fuse(sieve).explain(ckw.TensorInfo(bool, (10_000,)))
    assert "inside the kernel" in text
    assert text.startswith("sieve: 1 kernel with 0 B of temporaries")


@pytest.mark.thorough
def test_a_sieve_finds_the_primes(path):
    is_prime = np.arange(10_000) > 1
    ckw.fuse(sieve)(is_prime)
    assert is_prime.sum() == 1229


@pytest.mark.memory
@pytest.mark.thorough
@pytest.mark.parametrize("count", [5, 67])
def test_short_rows_are_updated_in_place(path, count):
    whole, wanted, by = rng.integers(0, 9, (count + 2, 3)), rng.random(count) < 0.5, np.array([1, 2, 3])
    expected = whole.copy()
    pushed(expected[1:-1], wanted, by)
    ckw.fuse(pushed)(whole[1:-1], wanted, by)
    np.testing.assert_array_equal(whole, expected)


@pytest.mark.thorough
def test_the_host_tells_the_zeros_apart_from_call_to_call():
    signed = ckw.fuse(lambda x, number: x * np.copysign(np.float32(1), np.float32(number)))
    x = np.ones(3, np.float32)
    assert [signed(x, each)[0] for each in (1.0, 2.0, 0.0, 0.0, -0.0, -0.0, 0.0)] == [1, 1, 1, 1, -1, -1, 1]


def test_one_dear_function_is_computed_before_the_loop():
    def function(costs, u):
        weights = np.exp(costs)
        for _ in range(200):
            u = 1 / (weights @ u)
        return u

    text = ckw.fuse(function).explain(ckw.TensorInfo(np.float32, (3000, 3000)), ckw.TensorInfo(np.float32, (3000,)))
    before, _, inside = text.partition("loop at")
    assert "exp" in before
    assert "exp" not in inside


def test_what_a_stored_maximum_shares_with_later_steps_is_computed_once():
    def function(q, total):
        for _ in range(200):
            speed = np.exp(q)
            step = 1 / speed.max()
            q[1:] -= step * (speed[1:] - speed[:-1])
            total += step * speed[::-1]

    assert ckw.fuse(function).explain(*[ckw.TensorInfo(np.float32, (3_000_000,))] * 2).count("exp") == 1


def masked_work(x, z):
    few = x > 0.97
    z[few] = np.exp(z[few]) ** 1.5
    for _ in range(30):
        x[x < 0.02] = np.arctan(x[x < 0.02] + 0.001)
    rows = np.where(few, np.sin(x), 0)
    return np.where(few.T, np.cos(x.T), np.where(x.T < 0.1, np.tan(x.T), 2)).copy(), rows - rows.sum(1, keepdims=True)


def test_dear_work_is_skipped_where_a_mask_has_no_element():
    source = ckw.fuse(lambda x: np.where(x > 3, np.sin(x), 0)).source(np.ones(4096, np.float32))
    assert ("any_lane" in source) == (ckw.context().target.path == "cpu")


@pytest.mark.thorough
def test_skipped_work_leaves_numpys_results(path):
    fused = ckw.fuse(masked_work)
    for shape in (67, 45), (33, 70):
        x = rng.random(shape)
        ours, theirs = ((x.copy(), x * (1 + 1j)) for _ in range(2))
        for got, wanted in zip([*fused(*ours), *ours], [*masked_work(*theirs), *theirs], strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-12, atol=1e-12)
