"""Products of 8-bit integers and of bfloat16 lose nothing to the instructions that make them fast."""

import ml_dtypes
import numpy as np
import pytest

import ckw
from ckw import ops

thorough = pytest.mark.thorough


def operators(function, *arguments):
    return [call.name for call, _, _ in function.emit(*arguments).plan.chosen]


def random_bytes(rng, shape, dtype):
    return rng.integers(0, 256, shape).astype(dtype)


@pytest.mark.memory
@thorough
@pytest.mark.parametrize("right", [np.int8, np.uint8])
@pytest.mark.parametrize("left", [np.int8, np.uint8])
def test_quads_of_any_signs_with_zero_points(path, rng, left, right):
    a, b = random_bytes(rng, (19, 37), left), random_bytes(rng, (37, 21), right)
    a, b = (a, b) if left is right else (np.asfortranarray(a), np.asfortranarray(b))
    found = ops.qmatmul(a, b, a_zero=a[:, 0], b_zero=b[0], implementation="quads")
    np.testing.assert_array_equal(found, (a.astype(np.int32) - a[:, :1]) @ (b.astype(np.int32) - b[0]), strict=True)


SPELLINGS = {
    "widened": lambda a, b: a.astype(np.int32) @ b.astype(np.int32).T,
    "wrapping": lambda a, b: a @ b.T,
    "dtype": lambda a, b: np.matmul(a, b.T, dtype=np.int64),
    "einsum": lambda a, b: np.einsum("ik,jk->ij", a.astype(np.float32), b),
}


@pytest.mark.parametrize("name", [x if x == "widened" else pytest.param(x, marks=thorough) for x in SPELLINGS])
def test_plain_products_of_bytes(rng, name):
    a, b, fused = random_bytes(rng, (17, 35), np.int8), random_bytes(rng, (18, 35), np.uint8), ckw.fuse(SPELLINGS[name])
    assert operators(fused, a, b) == ["qmatmul"]
    np.testing.assert_array_equal(fused(a, b), SPELLINGS[name](a, b), strict=True)


def test_what_int32_cannot_hold_stays_wide():
    deep, wide = ckw.TensorInfo(np.uint8, (16, 40000)), ckw.TensorInfo(np.int16, (16, 16))
    assert operators(ckw.fuse(SPELLINGS["dtype"]), deep, deep) == ["matmul"]
    assert operators(ckw.fuse(SPELLINGS["widened"]), wide, wide) == ["matmul"]
    reinterpreted = ckw.fuse(lambda a: a.astype(np.uint32).astype(np.int64) @ a.astype(np.int64))
    assert operators(reinterpreted, ckw.TensorInfo(np.int8, (16, 16))) == ["matmul"]


@pytest.mark.memory
@pytest.mark.parametrize("wrap", [np.asarray, pytest.param(ckw.constant, marks=thorough)])
def test_bfloat16_keeps_subnormal_operands_and_sums(rng, wrap):
    fused = ckw.fuse(lambda a, b: a @ b)
    for rows, columns in [(1, 1), (1e-39, 1e30), (1e30, 1e-39), (1e-20, 1e-20)]:
        a, b = rng.standard_normal((29, 37)), rng.standard_normal((37, 131))
        a[[3, 28]] *= rows
        b[:, [5, 130]] *= columns
        a, b = (each.astype(ml_dtypes.bfloat16) for each in (a, b))
        x, y, found = a.astype(np.float64), b.astype(np.float64), fused(a, wrap(b))
        assert found.dtype == np.float32
        assert (np.abs(found - x @ y) <= 1e-6 * (np.abs(x) @ np.abs(y)) + 37 * 2.0**-149).all()
    assert ("dpbf16ps" in fused.source(a, wrap(b))) == ckw.context().target.bfloat16_dots
