"""Inputs on which other kernel tools go wrong."""

import math

import numpy as np
import pytest

import ckw
from tests.fusion.agree import agree, floats, same


def test_any_layout_is_read_and_written(path):
    def function(a, b, c, d, out):
        out[...] = a + b * c - d

    x = floats(37, 74)
    views = np.asfortranarray(x[:, :37]), x[::-1, ::2], x[:, 3:40].T, np.broadcast_to(x[0, :37], (37, 37))
    agree(function, *views, floats(39, 80)[-2:0:-1, 2:76:2].T)


def test_doubling_a_view_leaves_its_neighbours(path):
    def double(x):
        x *= 2

    host, device = np.ones(20, np.float32), ckw.to_device(np.ones(20, np.float32))
    for whole in host, device:
        ckw.fuse(double)(whole[1:18])
    assert host.tolist() == device.get().tolist() == [1, *[2] * 17, 1, 1]


def test_an_output_that_overlaps_an_input_sees_a_copy():
    def add(a, b):
        a += b

    x = np.arange(1000.0)
    ckw.fuse(add)(x[1:], x[:-1])
    same(x[1:], np.arange(1.0, 1999, 2))


def test_swapped_unaligned_and_read_only_arrays():
    x = floats(33)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
    same(ckw.fuse(np.add)(x.astype(">f4"), unaligned), x + x)
    with pytest.raises(ckw.Error, match="read-only"):
        ckw.fuse(lambda x: x.fill(0))(unaligned)


@pytest.mark.slow
def test_a_sum_of_more_than_two_billion_elements():
    assert ckw.fuse(np.sum)(np.broadcast_to(np.uint8(1), (65537, 32768))) == 2147516416


def test_a_result_too_large_for_the_device_is_refused_at_once():
    outer = ckw.fuse(np.outer)
    with pytest.raises(ckw.LimitError, match="bytes"):
        outer(*[np.ones(10**6, np.float32)] * 2)


def test_numbers_behave_as_numpys(path):
    def function(x, i, u):
        return x * 0.1, (x > 0).sum(), np.exp(x * 0).sum(), i[:2] // i[2:], i[:2] % i[2:], i // 0, (u + 100) // 2

    agree(function, np.float32([9, -1, 2, 3, 0]), np.int32([-7, 7, 2, -2]), np.uint8([200]), loosen=0)
    assert "double" not in ckw.fuse(lambda x: x * 0.1).source(np.float32([9]))


@pytest.mark.parametrize("length", [257, 70_001])
def test_a_nan_anywhere_wins_and_ties_give_the_first(path, length):
    fused = ckw.fuse(lambda x: (x.max(), x.argmax(), x.argmin()))
    for at in (0, 15, 16, 255, length - 1):
        x = np.zeros(length, np.float32)
        x[at:] = 1
        same(fused(x), (x.max(), x.argmax(), x.argmin()))
        x[at] = np.nan
        same(fused(x), (x.max(), x.argmax(), x.argmin()))


def test_long_sums_are_accurate_and_repeat(path):
    assert ckw.fuse(np.sum)(np.ones(2**25, np.float32)) == 2**25
    assert ckw.fuse(lambda x: np.einsum("i,i", x, x))(np.ones(4096, np.float16)) == 4096
    x, columns = abs(floats(200_003, 20)), ckw.fuse(lambda x: x.sum(0))
    np.testing.assert_allclose(columns(x), x.sum(0, np.float64), rtol=1e-6)
    assert columns(x).tobytes() == columns(x).tobytes()


def test_extreme_values_pass_through_gelu_and_softmax():
    def function(x, z):
        e = np.exp(z - z.max())
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))), e / e.sum()

    gelu, softmax = ckw.fuse(function)(np.float32([-100, 50]), np.float32([1000, 1000, -np.inf]))
    assert (gelu.tolist(), softmax.tolist()) == ([0, 50], [0.5, 0.5, 0])


def test_any_argument_names_build():
    def main(kernel, half, größe, w, out, x_ptr):
        return kernel + half + größe + w + out + x_ptr

    agree(main, *floats(6, 5))


def test_chains_of_reshapes_and_transposes():
    def shuffle(x):
        for _ in range(13):
            x = x.reshape(2, 58, -1).swapaxes(0, 1).reshape(116, -1) + 1
        return x

    def scramble(x):
        for rows in (6, 42, 110, 11, 55, 30, 35):
            x = np.roll(x.reshape(rows, -1), 1, 1).T.reshape(-1)
        return x

    agree(shuffle, floats(116, 49))
    assert len(agree(scramble, np.arange(2310)).source(np.arange(2310))) < 100_000


@pytest.mark.slow
def test_large_graphs():
    def doubling(y):
        for _ in iter(range(30)):
            y = y + y
        return y

    def chain(x):
        for step in iter(range(1000)):  # It is unrolled.
            x = x * 3 + step
        return x

    agree(lambda *arrays: sum(arrays), *floats(300, 9))
    assert len(agree(doubling, floats(9)).source(floats(9))) < 4000
    agree(chain, np.arange(9))


def test_the_square_of_a_bool_has_numpys_dtype():
    def powers(x):
        return x**2, x**3, np.power(x, 2)

    x = np.array([True, False])
    for ours, theirs in zip(ckw.fuse(powers)(x), powers(x), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("size", [48, *(pytest.param(each, marks=pytest.mark.thorough) for each in (1, 2, 3, 7))])
def test_a_sign_that_is_copied_in_some_lanes(dtype, size):
    """LLVM miscompiled these for AVX-512."""
    x = np.resize(np.array([-2, 0.5, 1.3], dtype), size)
    agree(lambda x: x**9, x)
    agree(lambda x, y: np.where(x < 1, np.copysign(y, x), y), x, x[::-1] + 4)
