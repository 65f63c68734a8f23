import numpy as np
import pytest

from ckw.runtime.tuning.verification import bits, difference, poison, tolerance


def differs(got, want, dtype=np.float32):
    return difference("y", np.array(got, dtype), np.array(want, dtype), tolerance([np.dtype(dtype)]))


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_the_tolerance_follows_the_magnitude(size):
    want = np.array([1, -1, 2, 1e-9]) * size
    assert not differs(want + 1e-6 * size, want)
    assert differs(want * [1, 1, 1.001, 1], want).startswith("y[2] is")
    assert differs(0 * want, want).endswith("(3 of 4 elements differ)")


def test_the_tolerance_follows_the_dtype():
    assert [bool(differs(1.001, 1, dtype)) for dtype in (np.float16, np.float32)] == [False, True]
    assert [bool(differs(1 + 1e-6, 1, dtype)) for dtype in (np.float32, np.float64)] == [False, True]
    assert differs(2**62 + 1, 2**62, np.int64)


def test_one_huge_element_does_not_excuse_the_others():
    assert differs([1e20, 1, 1, 2], [1e20, 1, 1, 1])


def test_a_reordered_product_passes(rng):
    a, b = rng.standard_normal((2, 32, 4096), np.float32)
    assert not differs(np.cumsum(a[:, None] * b, axis=-1)[..., -1], a @ b.T)


def test_special_values_must_match():
    assert not differs([np.nan, np.inf, -0.0], [-np.nan, np.inf, 0.0])
    for got, want in [(np.nan, 1), (1, np.nan), (-np.inf, np.inf), (3e38, np.inf), (np.inf, 3e38)]:
        assert differs(got, want)


@pytest.mark.parametrize(("dtype", "value"), [("f2", np.nan), ("f4", np.nan), ("f8", 0), ("?", True), ("i2", 0)])
def test_an_unwritten_element_shows_whatever_it_should_be(dtype, value):
    want = np.full((2, 3), value, dtype)
    got = want.copy()
    bits(got)[1, 2] = poison(got.dtype)
    assert difference("y", got, want, 1.0).startswith("y[1, 2] was left unwritten")
    assert "left alone" in difference("y", want, got, 1.0)
    assert not difference("y", got, got.copy(), 0.0)
