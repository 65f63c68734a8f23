"""bfloat16 tiles mean what ml_dtypes' arrays mean."""

import numpy as np
import pytest

import ckw
from tests.runtime.helpers import run_python
from tests.support import BFLOAT16, DTYPES, assert_same, awkward, compute, same_as_numpy

WIDTH = 19


@ckw.kernel
def convert(w, x, out):
    i = w.grid(ckw.cdiv(x.size, WIDTH)) * WIDTH
    out.store(x.load(i, WIDTH), i)


def converted(x, dtype):
    convert(x, out := np.empty(x.shape, dtype))
    return out


@pytest.mark.memory
def test_rounding_is_to_nearest_even_and_keeps_nan(path):
    high = np.arange(0, 2**16, 127, dtype=np.uint32)[:, None] << 16
    edges = np.uint32([0x7F7F8000, 0x7F7F7FFF, 0x7F800001, 0xFFFFFFFF, 0x7FFF8000, 0x80000000, 0x8001])
    x = np.append(high + np.uint32([0, 0x7FFF, 0x8000, 0x8001]), edges).view(np.float32)
    with np.errstate(all="ignore"):
        want = x.astype(BFLOAT16)
    got = converted(x, BFLOAT16)
    assert_same(got, want)
    np.testing.assert_array_equal(np.signbit(got), np.signbit(want))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64, np.float64])
def test_wide_values_are_rounded_once(dtype, path):
    powers = range(9, 8 * np.dtype(dtype).itemsize - 1 if dtype != np.float64 else 52)
    cases = [(power, tie, off) for power in powers for tie in (1, 3) for off in (-1, 0, 1)]
    x = np.array([2**power + tie * 2 ** (power - 8) + off for power, tie, off in cases], dtype)
    want = np.array(
        [2.0**power * (1 + (tie // 2 + (off > 0 or (tie, off) == (3, 0))) / 128) for power, tie, off in cases]
    )
    if x.dtype.kind != "u":
        x, want = np.append(x, -x), np.append(want, -want)
    np.testing.assert_array_equal(converted(x, BFLOAT16).astype(np.float64), want)


def arithmetic(xp, a, b):
    yield from (a + b, a - b, a * b, a / b, -a, abs(a), a * 0.3 + 1, a * b + a, a < b, a == b, a >= 0.1, xp.sqrt(a))
    yield from (xp.maximum(a, b), xp.where(a < b, a, 2.5), xp.floor(a), xp.isnan(a), xp.isinf(a), xp.signbit(a))
    yield from (xp.copysign(a, b), a.view(np.uint16) * (a == a), a.T, a.max(0), a.astype(np.float16))


def test_arithmetic(path, rng):
    same_as_numpy(arithmetic, *awkward(BFLOAT16, (2, 2, WIDTH), rng))


@pytest.mark.thorough
def test_constants_fold_to_the_same(rng):
    a, b = awkward(BFLOAT16, (2, 2, WIDTH), rng)
    with np.errstate(all="ignore"):
        pairs = zip(compute(lambda w: arithmetic(ckw, ckw.array(a), ckw.array(b))), arithmetic(np, a, b), strict=True)
        for ours, theirs in pairs:
            assert_same(ours, theirs)


@pytest.mark.thorough
def test_functions(rng):
    def functions(xp, a, b):
        yield from (xp.exp(a), xp.log(a), xp.tanh(a), xp.hypot(a, b), a**2, a % b, xp.nextafter(a, b), xp.spacing(a))
        yield from (*xp.frexp(a), xp.sign(a), xp.fmin(a, b))

    same_as_numpy(functions, *awkward(BFLOAT16, (2, 2, WIDTH), rng), rtol=2**-7)


@pytest.mark.thorough
def test_promotion_and_casts(rng):
    def mixed(xp, x, fitting, *others):
        for other in others:
            yield from (other.astype(BFLOAT16), (fitting if other.dtype.kind in "iu" else x).astype(other.dtype))
            if other.dtype.kind == "f" or other.dtype.itemsize < 4:
                yield x + other

    fitting = (rng.random(5) * 100).astype(BFLOAT16)
    same_as_numpy(mixed, awkward(BFLOAT16, 5, rng), fitting, *(awkward(dtype, 5, rng) for dtype in DTYPES))


@pytest.mark.thorough
@pytest.mark.memory
def test_scalars_variables_local_arrays_and_sums(path):
    @ckw.kernel
    def scaled_sum(w, x, out, scale, shift):
        _, item = w.groups(1), w.items(4)
        shared, total = w.local("bfloat16", (4, 128)), w.var(0, BFLOAT16)
        shared.store(x.load((item, 0), 128), (item, 0))
        w.barrier()
        total += shared.load((3 - item, 0), 128).sum() * scale + shift
        out.store(w.group_reduce("sum", total), 0, where=item == 0)

    x, out = np.full((4, 128), 3, BFLOAT16), np.zeros(1, BFLOAT16)
    for scale in (0.5, 2, 4):
        scaled_sum(x, out, BFLOAT16.type(scale), 128.1)
        assert out[0] == 4 * (384 * scale + 128)


@pytest.mark.thorough
def test_a_product_of_tiles_is_float32(rng):
    same_as_numpy(lambda xp, a: [a @ a.T], rng.integers(-200, 200, (3, 5)).astype(BFLOAT16))


def test_importing_ckw_does_not_import_ml_dtypes(tmp_path):
    run_python(tmp_path, "import sys, ckw.cli, ckw.ops; assert 'ml_dtypes' not in sys.modules")
