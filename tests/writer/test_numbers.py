"""Arithmetic on tiles means what it means in NumPy."""

import itertools
import math

import numpy as np
import pytest

import ckw
from tests.support import DTYPES, FLOATS, INTEGERS, awkward, compute, info, same_as_numpy, writer

# One vector of 16, one of 2, and a scalar.
WIDTH = 19


def operators(xp, a, b):
    yield from (a + b, a * b, a < b, a <= b, a > b, a >= b, a == b, a != b, abs(a))
    yield from (xp.maximum(a, b), xp.minimum(a, b), xp.where(a < b, a, b), xp.logical_xor(a, b), xp.logical_not(a))
    if a.dtype != bool:
        yield from (a - b, -a, a // b, a % b, xp.fmod(a, b), a * 2 + 1, a // 4, a % 4, a // 7, a % 7, xp.clip(a, 2, 50))
    if a.dtype.kind in "biu":
        yield from (a & b, a | b, a ^ b, ~a, a << b, a >> b)
    if a.dtype.kind in "iu":
        yield from (
            a << 3,
            a >> 3,
            a >> 100,
            a << (b & 7),
            a**3,
            a ** (b & 15),
            a < -1000,
            a == 2**70,
            xp.clip(a, -1000, 2**70),
        )


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", DTYPES)
def test_operators(dtype, path, rng):
    a, b = awkward(dtype, (2, 2, WIDTH), rng)
    same_as_numpy(operators, a, b)


@pytest.mark.parametrize("dtype", DTYPES)
def test_constants_fold_to_what_the_device_computes(dtype, rng):
    a, b = awkward(dtype, (2, 40), rng)
    got = compute(lambda w: operators(ckw, ckw.array(a), ckw.array(b)))
    with np.errstate(all="ignore"):
        for ours, theirs in zip(got, operators(np, a, b), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


def test_mixed_dtypes_promote_and_compare_as_in_numpy(rng):
    def mixed(xp, *values):
        for a, b in itertools.combinations(values, 2):
            if np.result_type(a.dtype, b.dtype) != np.float64 or np.float64 in (a.dtype, b.dtype):
                yield a + b
                yield a < b
            elif a.dtype.kind != "f" != b.dtype.kind:
                yield from (a < b, b <= a, a == b, a != b)

    same_as_numpy(mixed, *(awkward(dtype, 5, rng) for dtype in DTYPES))


def test_float64_only_comes_from_a_float64_operand():
    w = ckw.KernelWriter("types")
    whole, half, double = (w.scalar(str(dtype), dtype) for dtype in (np.int32, np.float16, np.float64))
    i = w.grid(10)
    results = [
        whole / whole,
        whole * 0.5,
        i * 0.5,
        i / 3,
        ckw.exp(i),
        whole + half,
        ckw.where(i > 1, 0.1, 2),
        ckw.full(2, 0.1),
    ]
    assert {each.dtype for each in results} == {np.dtype(np.float32)}
    assert [each.dtype for each in (i * half, half * 0.1, whole * double, i + whole, whole + 1)] == [
        np.float16, np.float16, np.float64, np.int64, np.int32,
    ]  # fmt: skip


@pytest.mark.parametrize("source", DTYPES)
def test_casts(source, path, rng):
    x = awkward(source, WIDTH, rng)
    fitting = np.abs(rng.standard_normal(WIDTH) * 30).astype(source)  # Other floats have no defined integer.

    def casts(xp, x, fitting):
        for target in DTYPES:
            yield (fitting if x.dtype.kind == "f" and np.dtype(target).kind in "iu" else x).astype(target)

    same_as_numpy(casts, x, fitting)


@pytest.mark.parametrize("source", [np.int8, np.int32, np.uint32, np.int64, np.uint64, *FLOATS])
def test_saturating_casts(source, rng):
    x = awkward(source, WIDTH, rng)
    if x.dtype.kind == "f":
        with np.errstate(over="ignore"):
            x[:9] = np.array([127.5, 128.5, -0.5, 255.5, 2.0**31, -(2.0**31), 2.0**63, 2.0**64, np.nan]).astype(source)
    modes = {None: math.trunc, "rte": round, "rtp": math.ceil, "floor": math.floor}
    cases = list(itertools.product(INTEGERS, modes))
    got = compute(lambda w, tile: [tile.astype(target, saturate=True, rounding=mode) for target, mode in cases], x)
    for (target, mode), ours in zip(cases, got, strict=True):
        lo, hi = np.iinfo(target).min, np.iinfo(target).max
        expected = [
            0 if each != each else min(max(modes[mode](max(min(each, 2**70), -(2**70))), lo), hi) for each in x.tolist()
        ]
        assert ours.tolist() == expected, (target, mode)


@pytest.mark.parametrize(
    ("source", "target"), [("f8", "f4"), ("f4", "f2"), ("f8", "f2"), ("i4", "f4"), ("u8", "f4"), ("i4", "f2")]
)
def test_directed_rounding_to_a_float(source, target, rng):
    x = awkward(source, 35, rng)
    down, up, inward, finite = compute(
        lambda w, t: [
            *(t.astype(target, rounding=mode) for mode in ("rtn", "rtp", "rtz")),
            t.astype(target, saturate=True),
        ],
        x,
    )
    with np.errstate(over="ignore"):
        for exact, low, high, small in zip(x.tolist(), down, up, inward, strict=True):
            if exact == exact:
                assert float(low) <= exact <= float(high)
                assert low == high or (
                    np.nextafter(low, np.inf, dtype=target) == high and float(low) < exact < float(high)
                )
                assert small == (low if exact > 0 else high)
        np.testing.assert_array_equal(finite, np.clip(x.astype(target), np.finfo(target).min, np.finfo(target).max))


def test_views(path, rng):
    def views(xp, words, floats, octets):
        yield from (words.view(dtype) for dtype in (np.int8, np.uint16, np.uint32, np.int64))
        yield from (floats.view(np.int32), floats[0, 0].view(np.uint32), (floats > 0).view(np.uint8))
        yield from (octets.view(np.uint64), octets[:4].view(np.int32), (words & 0x3F7F3F7F).view(np.float16))

    same_as_numpy(views, awkward(np.int32, 22, rng), rng.random((2, 5), np.float32), awkward(np.uint8, 152, rng))


@pytest.mark.parametrize("width", [1, 3, 16])
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_float16_rounds_to_nearest_even(source, width, path):
    values = np.resize(np.array([2049, 2051, 65520, 65519, 6e-8, 2.9e-8, -0.0, 2049 + 1e-9, np.nan], source), 48)
    out = np.zeros(48, np.float16)

    @ckw.kernel
    def narrow(w, x, out):
        i = w.grid(48 // width) * width
        out.store(x.load(i, width), i)

    narrow(values, out)
    assert out[:3].tolist() == [2048, 2052, np.inf]
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(out, values.astype(np.float16))


@pytest.mark.parametrize("target", [ckw.Target(), ckw.Target(("cpu",)), None], ids=["portable", "plain cpu", "device"])
def test_every_float16_converts_both_ways(target):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        # Each half, then the tie between it and the next, and the floats either side of the tie.
        floats = (halves.astype(np.float32).view(np.uint32)[:, None] + np.uint32([0, 0xFFF, 0x1000, 0x1001])).view(
            np.float32
        )
        floats[:1024] = (np.arange(1024)[:, None] + [0, 0.4999, 0.5, 0.5001]) * 2.0**-24
        expected = floats.astype(np.float16)
    widened, narrowed = np.zeros(2**16, np.float32), np.zeros_like(expected)
    w = ckw.KernelWriter("convert", target or ckw.context().target)
    x, wide, y, narrow = (w.tensor(f"x{at}", info(each)) for at, each in enumerate((halves, widened, floats, narrowed)))
    i = w.grid(ckw.cdiv(2**16, 5)) * 5
    wide.store(x.load(i, 5), i)
    narrow.store(y.load((i, 0), (5, 4)), (i, 0))
    ckw.launch(w.emit(), halves, widened, floats, narrowed)
    np.testing.assert_array_equal(widened, halves)
    np.testing.assert_array_equal(narrowed, expected)


def test_literals_are_exact_and_bring_no_double():
    floats = np.array([np.inf, -np.inf, np.nan, -0.0, 1e-30, 1e-45, 0.1, 3.4028235e38], np.float32)
    least = [np.int8(-128), np.int32(-(2**31)), np.int64(-(2**63)), np.uint64(2**64 - 1), np.float64(1e-300)]
    got = compute(lambda w: [ckw.array(floats), *map(ckw.array, least)])
    assert list(map(repr, got[0])) == list(map(repr, floats))
    assert got[1:] == least

    w = ckw.KernelWriter("tenth")
    x = w.tensor("x", ckw.TensorInfo(np.float32, ("n",)))
    x.store(x.load(0) * 0.1, 0)
    x.store(x.load(1) * (w.scalar("scale", float) / x.dim(0)), 1)
    kernel, data = w.emit(), np.array([9, 9, 9], np.float32)
    ckw.launch(kernel, data, 0.3)
    assert "double" not in kernel.source
    assert data[:2].tolist() == [np.float32(0.90000004), np.float32(9) * (0.3 / 3)]


def test_floor_division_corners(path):
    a, b = np.array([-7, 7, 5, -(2**31)], np.int32), np.array([2, -2, 0, -1], np.int32)
    for operands in (lambda x, y: (x, y), lambda x, y: (ckw.array(a), ckw.array(b)), lambda x, y: (x, ckw.array(b))):
        quotient, rest = compute(lambda w, x, y, operands=operands: divmod(*operands(x, y)), a, b)
        assert (quotient.tolist(), rest.tolist()) == ([-4, -4, 0, -(2**31)], [1, -1, 0, 0])


def test_small_integers_wrap_before_the_next_operation():
    got = compute(lambda w, x: [(x + 100) // 2, (x[0] + 100) // 2], np.full(4, 200, np.uint8))
    assert (got[0].tolist(), got[1]) == ([22] * 4, 22)


def test_bools_count_as_one_at_every_width(path):
    x = np.resize(np.array([1, -1, 2, 3], np.float32), 33)
    flags = np.array([0, 1, 2, 255] * 2, np.uint8).view(bool)

    def count(xp, x, flags):
        yield from ((x[:width] > 0).sum() for width in range(1, 34))
        yield xp.where(flags, x[:8], -x[:8])

    same_as_numpy(count, x, flags)


@pytest.mark.parametrize("width", [1, 4, 16, 37])
def test_one_nan_anywhere_reaches_the_maximum(width, path):
    @ckw.kernel
    def row_max(w, x, out):
        i = w.grid(x.dim(0))
        best = w.var(ckw.full(width, -np.inf))
        with w.loop(0, x.dim(1), width) as k:
            best.set(ckw.maximum(best, x.load((i, k), width, fill=-np.inf)))
        out.store(best.max(), i)

    x = np.tile(np.arange(257, dtype=np.float32), (258, 1))
    np.fill_diagonal(x, np.nan)
    out = np.zeros(258, np.float32)
    row_max(x, out)
    np.testing.assert_array_equal(out, x.max(axis=1))


@pytest.mark.parametrize("fold", [True, False])
def test_dimensions_and_python_scalars_are_weak_whether_folded_or_not(fold):
    @ckw.kernel(fold=fold)
    def weak(w, x, halves, n, scale):
        assert (x.load(0) + x.dim(0) + n).dtype == np.uint8
        x.store((x.load(0, 3) + x.dim(0) + n) // 2, 0)
        halves.store(halves.load(0, 3) * scale / x.dim(0), 0)

    x, halves = np.array([250, 251, 252], np.uint8), np.array([1, 2, 3], np.float16)
    expected = (x + 3 + 4) // 2, halves * 0.1 / 3
    weak(x, halves, 4, 0.1)
    np.testing.assert_array_equal(x, expected[0])
    np.testing.assert_array_equal(halves, expected[1])
    with pytest.raises(ckw.Error, match="300.*uint8"):
        weak(np.zeros(300, np.uint8), halves, 4, 0.1)
    with pytest.raises(ckw.ArgumentError, match="n = 256"):
        weak(x, halves, 256, 0.1)


def test_typed_scalars_of_every_dtype():
    w = writer()
    out = np.zeros(len(DTYPES))
    target = w.tensor("out", info(out))
    for number, dtype in enumerate(DTYPES):
        target.store(w.scalar(f"s{number}", dtype), number)
    values = [True, -128, 255, -3, 65535, -(2**31), 2**32 - 1, -(2**40), 2**63, 0.1, 0.1, 0.1]
    ckw.launch(w.emit(), out, *values)
    assert out.tolist() == [float(dtype(value)) for dtype, value in zip(DTYPES, values, strict=True)]


def test_fma_rounds_once(path):
    x = np.full(5, 1 + 2.0**-12, np.float32)
    loaded, folded = compute(lambda w, t: [ckw.fma(t, t, -1 - 2.0**-11), ckw.fma(x, x, -1 - 2.0**-11)], x)
    assert loaded.tolist() == folded.tolist() == [2.0**-24] * 5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_half_powers_are_close_over_the_whole_range(dtype, rng):
    info, exponents = np.finfo(dtype), (1.5, 2.5, -0.5, -1.5, -2.5)
    sizes = np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp, 4000))
    x = np.concatenate([sizes, [0, -0.0, np.inf, -np.inf, np.nan, -1]]).astype(dtype)
    for exponent, got in zip(exponents, ckw.fuse(lambda x: [x**each for each in exponents])(x), strict=True):
        with np.errstate(all="ignore"):
            want = (x.astype(np.longdouble) ** exponent).astype(dtype)
        np.testing.assert_allclose(got, want, rtol=4 * info.eps, atol=4 * info.smallest_subnormal)
        assert not np.signbit(got[got == 0]).any()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_remainders_of_indices_that_wrap_round(dtype, rng):
    most = np.iinfo(dtype).max
    b = np.repeat(np.array([1, 7, 1000, most, 0, -1, -7, -most - 1], dtype), 256)
    near = rng.integers(-1, 2, len(b)).astype(dtype) * b + (rng.random(len(b)) * 0.99 * b).astype(dtype)
    a = np.stack([near, b, -b, b + b, -b - 1])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(ckw.fuse(lambda a, b: a % b)(a, b), a % b)


def test_float_powers_and_numpy_ufuncs(rng):
    def powers(xp, a, b):
        yield from (
            a**2,
            a**5,
            a**0.5,
            a**-1,
            a**0,
            a**1.5,
            a**b,
            2**a,
            a / b,
            np.exp(a),
            np.float32(2) * a,
            np.arange(5, dtype="f4") + a,
        )

    same_as_numpy(powers, *(rng.random((2, 5), np.float32) + 0.5), rtol=1e-6)


def test_cdiv_and_round_up():
    x = np.array([-7, 0, 1, 8, 9, 2**31 - 1], np.int32)
    up, multiple = compute(lambda w, t: [ckw.cdiv(t, 4), ckw.round_up(ckw.arange(-5, 6), 4)], x)
    assert up.tolist() == [-1, 0, 1, 2, 3, 2**29]
    assert multiple.tolist() == [-4, -4, 0, 0, 0, 0, 4, 4, 4, 4, 8]


@pytest.mark.parametrize("fold", [True, False])
def test_arithmetic_on_python_ints_is_pythons(fold):
    def values(n, m):
        return [2**-n, n**12 * 1.0, 2**m * 1.0, (1 << m) / 3, m**n // 2**200 * 1.0, (2**80 >> m) * 1.0]

    @ckw.kernel(fold=fold)
    def host(w, out, m):
        out.store(ckw.array(values(out.dim(0), m), np.float32), 0)

    out = np.zeros(40, np.float32)
    host(out, 70)
    np.testing.assert_array_equal(out[:6], np.float32(values(40, 70)))
    with pytest.raises(ckw.ArgumentError, match="m = -1.*use a float base"):
        host(out, -1)


def test_python_floats_keep_their_precision_beside_float64(rng):
    def mixed(xp, x):
        yield from (x * [0.1, 0.2], x * xp.where(x > 0, 0.1, 0.2))

    same_as_numpy(mixed, np.array([1.0, -1.0]))
    assert compute(lambda w, x: [ckw.matmul(x, x, 0), ckw.matmul(x, x, 0.0)], np.array([0.9])) == [0.9 * 0.9] * 2


def test_remainders_of_two_lanes_beside_other_widths(path):
    def remainders(xp, a, b):
        yield from (xp.fmod(a, b), xp.fmod(a[:2], b[:2]), xp.fmod(a[0], b[0]), a[:2] % b[:2])

    same_as_numpy(remainders, np.float32([2, 4, 6, 29494, 1, 5, -3, 7]), np.float32([2, 2, 3, 29494, 1, 5, 3, 2]))


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_division_is_exact_beside_whole_quotients(dtype, rng):
    """Where a float's rounding would show, up to the largest operands that may be divided as floats."""
    top = min(np.iinfo(dtype).max, 2**51 - 1)
    b = rng.integers(2, top >> rng.integers(1, top.bit_length() - 2, 30), dtype=np.int64)
    a = np.stack([top // b * b - 1, top // b * b, 1 - top // b * b * (np.iinfo(dtype).min < 0)]).astype(dtype)
    same_as_numpy(lambda xp, a, b: (a // b, a % b), a, b.astype(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_tanh_saturates(dtype, path):
    same_as_numpy(lambda xp, x: [xp.tanh(x)], np.array([-np.inf, -100, 21, 1e4, np.inf, np.nan, 0], dtype))
