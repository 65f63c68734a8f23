"""`ckw.random` is Philox4x32-10 on every path, and its floats have the right distributions."""

import numpy as np
import pytest
from scipy import stats

import ckw
from tests.support import compute, instruction_sets

# The known answers published with Random123: counter, key, result.
ANSWERS = """
00000000 00000000 00000000 00000000   00000000 00000000   6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff   ffffffff ffffffff   408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344   a4093822 299f31d0   d16cfe09 94fdcceb 5001e420 24126ea1
"""
KNOWN = np.array([int(word, 16) for word in ANSWERS.split()], np.uint32).reshape(3, 10).T


def philox(w, words):
    return ckw.random.philox(tuple(words[4:6]), tuple(words[:4]))


def test_known_answers(path):
    cases = np.tile(KNOWN, 7)
    np.testing.assert_array_equal(compute(philox, cases), cases[6:], strict=True)
    np.testing.assert_array_equal([np.asarray(each) for each in philox(None, KNOWN)], KNOWN[6:])


@pytest.mark.thorough
def test_known_answers_on_other_instructions():
    cases = np.tile(KNOWN, 11)[:, :31]
    for _ in instruction_sets():
        np.testing.assert_array_equal(compute(philox, cases), cases[6:])


@pytest.mark.thorough
def test_seeds_and_counters_have_64_bits_whatever_their_dtypes():
    seed, counters = 0xFEDCBA9876543210, np.array([-1, 5, 2**40])

    def program(w, seeds, counters):
        yield from ckw.random.bits(seeds[0], counters, draws=5)
        yield from (ckw.random.bits(seed, counters), ckw.random.bits(seed - 2**64, counters[:2].astype(np.int8)))

    *words, first, narrow = compute(program, np.array([seed], np.uint64), counters)
    blocks = [ckw.random.philox((seed, seed >> 32), (counters, counters >> 32, block, 0)) for block in (0, 1)]
    np.testing.assert_array_equal(words, [np.asarray(each) for each in (*blocks[0], blocks[1][0])])
    assert first.tolist() == words[0].tolist() and narrow.tolist() == first[:2].tolist()


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.thorough)])
def test_distributions(dtype):
    @ckw.kernel
    def draw(w, seed, out):
        j = w.grid(out.dim(1) // 8) * 8
        counters = j + ckw.arange(8)
        uniforms = ckw.random.uniform(seed, counters, dtype=dtype, draws=2)
        out.store([*uniforms, *ckw.random.normal(seed + 1, counters, dtype=dtype, draws=3)], (0, j))

    out = np.empty((5, 40_000), dtype)
    draw(7, out)
    assert out[:2].min() >= 0 and out[:2].max() < 1
    assert all(stats.kstest(row, "uniform" if at < 2 else "norm").pvalue > 0.001 for at, row in enumerate(out))
    np.testing.assert_allclose(np.corrcoef([*out, np.roll(out[0], 1)]), np.eye(6), atol=0.02)
    np.testing.assert_array_equal(out[0, :4], np.asarray(ckw.random.uniform(7, range(4), dtype=dtype)))
