"""Dot products of packed words have one meaning, whichever instructions there are."""

import dataclasses
import itertools

import ml_dtypes
import numpy as np
import pytest

import ckw
from tests.support import compute, instruction_sets

SIGNS = list(itertools.product((np.int8, np.uint8), repeat=2))


def targets():
    """Each instruction set, with and without its dot products."""
    for target in instruction_sets():
        yield
        if target.byte_dots:
            ckw.context().target = dataclasses.replace(target, dots=frozenset())
            yield


def random_bytes(rng, shape, dtype):
    """With both extremes at both ends."""
    limits, values = np.iinfo(dtype), rng.integers(0, 256, shape).astype(dtype)
    values.flat[:4], values.flat[-4:] = limits.min, limits.max
    return values


def words(values):
    return values.view(f"{values.dtype.kind}4")


def check_quads(rng):
    pairs = [[random_bytes(rng, 4 * 31, each) for each in signs] for signs in SIGNS]
    acc = rng.integers(-(2**31), 2**31, 31, np.int32)
    acc[[0, -1]] = 2**31 - 1

    def dots(w, acc, *tiles):
        folded = [ckw.dot_quads(words(a)[0], words(b)[0], acc=5) for a, b in pairs]
        return [*(ckw.dot_quads(a, b, acc) for a, b in zip(tiles[::2], tiles[1::2], strict=True)), *folded]

    found = compute(dots, acc, *(words(each) for pair in pairs for each in pair))
    for (a, b), traced, folded in zip(pairs, found[:4], found[4:], strict=True):
        sums = (a.astype(np.int32) * b).reshape(31, 4).sum(1, np.int32)
        np.testing.assert_array_equal(traced, acc + sums, strict=True)
        assert folded == sums[0] + 5


def check_bfloat16(rng):
    def flushed(x):
        return np.where(np.abs(x) < 2.0**-126, np.copysign(0, x), x).astype(np.float64)

    scale = 2.0 ** rng.choice([0, -63, -62], (8, 31, 1))
    a, b = (rng.standard_normal((2, 8, 31, 2)) * scale).astype(ml_dtypes.bfloat16)
    expected = acc = (rng.standard_normal((8, 31)) * scale[..., 0] ** 2).astype(np.float32)
    a[0, :4], b[0, :4] = [[1e-39, 1], [np.inf, 1], [np.nan, 1], [1, 2**-24]], [[1e38, 1], [1, 1], [1, 1], [2**-24, 1]]
    acc[0, 3] = 1  # Each half alone is a tie, and is rounded away.
    for half in (1, 0):
        x, y = (flushed(each[..., half].astype(np.float32)) for each in (a, b))
        expected = flushed((x * y + flushed(expected)).astype(np.float32)).astype(np.float32)
    left, right = (each.view(np.int32)[..., 0] for each in (a, b))

    def dots(w, *tiles):
        return ckw.dot_bfloat16(*tiles), ckw.dot_bfloat16(left[1], right[1], acc[1])

    traced, folded = compute(dots, left, right, acc)
    np.testing.assert_array_equal(traced, expected, strict=True)
    np.testing.assert_array_equal(folded, expected[1], strict=True)


@pytest.mark.memory
@pytest.mark.parametrize("check", [check_quads, check_bfloat16])
def test_meaning(rng, check):
    check(rng)


@pytest.mark.thorough
@pytest.mark.parametrize("check", [check_quads, check_bfloat16])
def test_meaning_without_the_instructions(path, rng, check):
    for _ in targets():
        check(rng)


@pytest.mark.parametrize(
    ("shape", "signs"),
    [
        ((3, 8, 17), SIGNS[1]),
        pytest.param((40, 64, 50), SIGNS[0], marks=pytest.mark.thorough),
        pytest.param((33, 68, 64), SIGNS[2], marks=pytest.mark.thorough),
    ],
)
def test_a_product_of_tiles_of_bytes(rng, shape, signs):
    @ckw.kernel
    def product(w, a, b, out):
        w.grid(1)
        left, right, acc = (each.load((0, 0), size) for each, size in zip((a, b, out), sizes, strict=True))
        out.store(ckw.matmul(left, right, acc), (0, 0))

    sizes = shape[:2], shape[1:], shape[::2]
    a, b, out = *map(random_bytes, [rng] * 2, sizes, signs), np.full(sizes[2], 7, np.int32)
    product(a, b, out)
    np.testing.assert_array_equal(out, a.astype(np.int32) @ b + 7)
    assert "dot_quads" in product.source(a, b, out)


def test_a_python_int_is_a_word_like_the_other_operand():
    assert int(ckw.dot_quads(np.uint32(0xFF000102), 0x80010101)) == 255 * 128 + 3
    assert int(ckw.dot_quads(0x01FF0101, np.int32(0x01020304))) == 6
    assert int(ckw.dot_pairs(np.int32(0x00020003), 0x00010001)) == 5
    with pytest.raises(ckw.TraceError, match="int32"):
        ckw.dot_quads(np.int32(1), 0x80010101)


def test_other_dtypes_are_refused():
    word = np.int32(1)
    for call in (
        lambda: ckw.dot_quads(np.int8(1), word),
        lambda: ckw.dot_quads(word, word, 0.5),
        lambda: ckw.dot_bfloat16(word, np.float32(1)),
        lambda: ckw.dot_bfloat16(word, word, np.float64(1)),
    ):
        with pytest.raises(ckw.TraceError, match=r"words|adds to"):
            call()
