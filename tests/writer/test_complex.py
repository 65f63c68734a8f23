"""Complex tiles mean what NumPy's arrays mean."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest

import ckw
from tests.support import COMPLEXES, DTYPES, PAD_MODES, assert_same, awkward, compute, info, same_as_numpy, writer

WIDTH = 19
complexes = pytest.mark.parametrize("dtype", COMPLEXES)


def whole(rng, shape, dtype=np.complex64):
    """Their sums and products are exact, whether or not NumPy's fuse."""
    return (rng.integers(-9, 10, shape) + 1j * rng.integers(-9, 10, shape)).astype(dtype)


def exact(xp, a, b):
    yield from (a + b, a - b, -a, a.conj(), a.real, a.imag, a + 1j, 2.5 - a, a.real + b, xp.rint(a), xp.round(a, 1))
    yield from (a == b, a != a, a < b, a <= b, a > 1, a >= b, xp.isnan(a), xp.isinf(a), xp.isfinite(a), a.astype(bool))
    yield from (xp.maximum(a, b), xp.minimum(a, b), xp.fmax(a, b), xp.where(a.real < 0, a, 2j), xp.logical_and(a, b))
    yield from (a.T, a[1, ::-2], xp.concatenate([a, b.real]), a.view(a.real.dtype), a[:, 1:].real.copy().view(a.dtype))
    yield from (a * 2, a / b, xp.reciprocal(a), 1 / a, a.astype(np.complex64), a.astype(np.complex128))


@pytest.mark.parametrize("dtype", [np.complex64, pytest.param(np.complex128, marks=pytest.mark.thorough)])
def test_operations_that_give_numpys_bits(dtype, path, rng):
    a, b = awkward(dtype, (2, 2, WIDTH), rng)
    b[0, :6] = a[0, :6].real
    same_as_numpy(exact, a, b)


@pytest.mark.thorough
def test_constants_fold_to_the_same(rng):
    a, b = awkward(np.complex64, (2, 2, WIDTH), rng)
    with np.errstate(all="ignore"):
        for pair in zip(compute(lambda w: exact(ckw, ckw.array(a), ckw.array(b))), exact(np, a, b), strict=True):
            assert_same(*pair)


@pytest.mark.thorough
def test_products_and_reductions(path, rng):
    def products(xp, a, b):
        yield from (a * b, a**2, a**3, a**5, xp.square(a), a.sum(), a.sum(0), a[:, :4].prod(1), a.max(1), a.min())
        yield from (a @ b.T, a @ b[0], a.real @ b.T, xp.dot(a[0], b[1]), a.any(), a.all(0))

    same_as_numpy(products, whole(rng, (3, 5)), whole(rng, (3, 5)))


def landmarks(dtype):
    """Every pair of parts that are special, at the ends of the range, or on or beside a cut or a pole."""
    limits = np.finfo(dtype)
    edge = float(np.log(limits.max))
    sizes = [0, limits.smallest_subnormal, limits.tiny, 1e-12, 0.3, 0.8, 1, 1.0001, 2, 30, edge + 0.2, 1.5 * edge, 1e12]
    sizes += [limits.max / 3, limits.max, np.inf]
    parts = np.array([*sizes, *(-float(each) for each in sizes), np.nan], limits.dtype)
    return np.array(list(itertools.product(parts, parts))).view(dtype)[:, 0]


def applied(function, *arrays):
    @ckw.kernel
    def each(w, out, *tensors):
        i = w.grid(ckw.cdiv(out.dim(-1), 4)) * 4
        out.store(function(*(tensor.load(i, 4) for tensor in tensors)), (0, i)[-out.ndim :])

    with np.errstate(all="ignore"):
        want = function(*arrays)
    each(got := np.empty_like(want), *arrays)
    return got, want


def assert_close(got, want, given, ulps=8):
    """Finite parts are right to the size of the whole. C leaves open the sign of an infinity beside a NaN."""
    limits = np.finfo(want.dtype)
    parts = [(got.real, want.real), (got.imag, want.imag)]
    size = np.maximum(*(np.where(np.isfinite(each), abs(each), 0) for _, each in parts))
    with np.errstate(all="ignore"):
        for ours, theirs in parts:
            right = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
            right |= abs(ours - theirs) <= ulps * (limits.eps * size + limits.smallest_subnormal)
            right |= np.isnan(want) & np.isinf(ours) & np.isinf(theirs)
            assert right.all(), [*zip(given[~right], got[~right], want[~right], strict=True)][:6]


FUNCTIONS = ["absolute", "angle", "sign", "sqrt", "exp", "log", "log10"]
FUNCTIONS += [f"{arc}{name}{h}" for arc in ("", "arc") for name in ("sin", "cos", "tan") for h in ("", "h")]


@pytest.mark.thorough
@complexes
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_everywhere(name, dtype, rng):
    z = np.append(landmarks(dtype), (rng.standard_normal(800) * np.repeat([0.7, 6], 400)).view(complex).astype(dtype))
    with ckw.Context(paths="cpu" if (FUNCTIONS.index(name) + COMPLEXES.index(dtype)) % 3 else "gpu"):
        assert_close(*applied(getattr(np, name), z), z)


@pytest.mark.thorough
@complexes
def test_powers_and_functions_that_numpy_writes_plainly(dtype, rng):
    z, exponent = rng.standard_normal((2, 400)).view(complex).astype(dtype)
    exponent[:100] = np.rint(exponent[:100].real * 4)
    z[::9] = 0

    def functions(z, exponent):
        return np.stack(
            [z**exponent, z**-2, z**0.5, z**-1, z**0, 2**z, np.exp2(z), np.expm1(z), np.log1p(z), np.log2(z)]
        )

    got, want = applied(functions, z, exponent)
    assert_close(got, want, np.broadcast_to(z, want.shape), ulps=40)


def test_sizes_and_quotients_do_not_overflow_early():
    z = np.complex64([2e38 + 2e38j, 3e-30 + 4e-30j, 1e30 + 1e30j])
    size, quotient, root = compute(lambda w, z: (abs(z), z[1:] / z[1:].conj(), ckw.sqrt(z)), z)
    np.testing.assert_allclose(size, [2.828427e38, 5e-30, 1.414214e30], 1e-6)
    np.testing.assert_allclose(quotient, [-0.28 + 0.96j, 1j], 1e-6)
    np.testing.assert_allclose(root, np.sqrt(z), 1e-6)


@pytest.mark.thorough
def test_promotion(rng):
    def mixed(xp, single, double, *others):
        for other in others:
            yield from (double + other, other.astype(np.complex64))
            if np.result_type(single.dtype, other.dtype) == np.complex64 or other.dtype == np.float64:
                yield single - other

    same_as_numpy(mixed, *(awkward(dtype, 3, rng) for dtype in (*COMPLEXES, *DTYPES)))


@pytest.mark.parametrize("dtype", [np.complex64, pytest.param(np.complex128, marks=pytest.mark.thorough)])
def test_pythons_complex_numbers_take_the_width_that_they_meet(dtype):
    @ckw.kernel
    def turns(w, out, step):
        i = w.grid(out.size)
        total = w.var(0j)
        total += ckw.exp(step * i) + ckw.where(i > 2, 0.1j, 0.3)
        out.store(total * step.imag, i)

    out, i = np.zeros(5, dtype), np.arange(5)
    for step in (0.1j, 0.1 + 0.3j, 0.7j):
        turns(out, step)
        want = (np.exp(step * i) + np.where(i > 2, 0.1j, 0.3)) * step.imag
        np.testing.assert_allclose(out, want, 4 * np.finfo(dtype).eps)
    assert ("double" in turns.emit(out, step).source) == (dtype == np.complex128)


@pytest.mark.memory
@pytest.mark.parametrize("on_device", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_views_edges_and_gathers(on_device, path, rng):
    @ckw.kernel(fold=False)
    def mix(w, x, picks, out, scale):
        i, j = w.grid(out.dim(0), ckw.cdiv(out.dim(1), 5))
        at = (i, j * 5)
        total = x.load(at, 5) * scale + x.load((i, j * 5 - 2), 5, fill=1 + 2j) + x.load(at, 5, step=2, edge="wrap")
        out.store(total + x.load((i, picks.load(j * 5, 5))), at, where=total.real != 1000)

    x, picks, memory = whole(rng, (3, 13)), rng.integers(0, 12, 12), np.full((3, 14), 7 + 7j, np.complex64)
    place = ckw.to_device if on_device else np.copy
    mix(place(x)[:, 1:], place(picks), (out := place(memory))[:, 1:-1], np.complex64(2j))
    x, columns = x[:, 1:], np.arange(12)
    wrapped = np.pad(x, ((0, 0), (0, 12)), PAD_MODES["wrap"])[:, columns + columns % 5]
    memory[:, 1:-1] = x * 2j + np.pad(x, ((0, 0), (2, 0)), constant_values=1 + 2j)[:, :12] + wrapped + x[:, picks]
    np.testing.assert_array_equal(out.get() if on_device else out, memory)


@pytest.mark.thorough
@pytest.mark.memory
@complexes
def test_local_private_and_scratch_arrays_groups_and_atomics(dtype, path, rng):
    @ckw.kernel
    def staged(w, x, out, total):
        between = w.scratch(x.dtype, x.shape)
        with w.stage("turn"):
            _, item = w.groups(1), w.items(4)
            shared, own = w.local(x.dtype, (4, 6)), w.private(x.dtype, 6)
            shared.store(x.load((item, 0), 6), (item, 0))
            w.barrier()
            own.store(shared.load((3 - item, 0), 6), 0)
            with w.loop(6) as k:
                between.store(own.load(5 - k), (item, k))
        with w.stage("sum"):
            _, item = w.groups(1), w.items(4)
            row = between.load((item, 0), 6)
            out.store(w.group_reduce("sum", row) + w.shuffle(row, item + 1), (item, 0))
            total.atomic("add", row, 0)

    x, out, total = whole(rng, (4, 6), dtype), np.zeros((4, 6), dtype), np.ones(6, dtype)
    staged(x, out, total)
    turned = x[::-1, ::-1]
    np.testing.assert_array_equal(out, turned.sum(0) + np.roll(turned, -1, 0))
    np.testing.assert_array_equal(total, turned.sum(0) + 1)


@pytest.mark.thorough
def test_each_lane_iterates_its_own_way(path, rng):
    @ckw.kernel
    def escape(w, c, out):
        start, z = c.load(0, 8), w.var(ckw.zeros(8, c.dtype))
        with w.while_(lambda: abs(z.real) + abs(z.imag) < 20):
            z.set(z * z + start)
        out.store(z, 0)

    c = want = np.complex64([2, 3j, 1 + 1j, -3, 2 - 2j, 30, 1, 4j])
    for _ in range(5):
        want = np.where(abs(want.real) + abs(want.imag) < 20, want * want + c, want)
    escape(c, out := np.empty_like(c))
    np.testing.assert_array_equal(out, want)


@pytest.mark.thorough
def test_tuning_tells_a_wrong_imaginary_part(rng):
    @ckw.kernel
    def double(w, x, out):
        way, i = w.choice("way", "add", "multiply", "forget", "skip"), w.grid(x.size)
        z = x.load(i)
        out.store(
            z + z if way == "add" else z * 2 if way == "multiply" else z + z.real, i, where=way != "skip" or i > 0
        )

    x = whole(rng, 64, np.complex128)
    text = str(double.tune(x, np.empty_like(x), mode="exhaustive"))
    assert "should be" in text and "left unwritten" in text


@pytest.mark.thorough
def test_debug_shows_both_parts():
    @ckw.kernel
    def turn(w, z):
        pair = z.load(w.grid(1), 2)
        total = pair.sum() * 1j
        z.store(total, 0)

    found = turn.debug(np.complex64([1 + 2j, 3]), item=0)
    assert found.values("pair")[0].tolist() == [1 + 2j, 3] and found.values("total") == [-2 + 4j]


MISTAKES = {
    "lose the imaginary part": lambda w, x, z: x.store(z.load(0), 0),
    "floor_divide is not defined for complex64": lambda w, x, z: z.load(0) // 2,
    "erf is not defined for complex": lambda w, x, z: ckw.erf(z.load(0)),
    "as in w.var\\(0j\\)": lambda w, x, z: w.var(0.0).__iadd__(z.load(0)),
    "must be real": lambda w, x, z: ckw.complex(z.load(0), 1),
    "no complex type": lambda w, x, z: w.raw("{{ z }};", z=z.load(0)),
    "complex": lambda w, x, z: (z.atomic("max", 1j, 0), w.emit()),
    "must be an integer": lambda w, x, z: x.load(z.load(0)),
    "image": lambda w, x, z: w.tensor("y", ckw.TensorInfo(np.complex64, 4), storage="image2d"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    w = writer()
    x, z = (w.tensor(dtype, info(np.zeros(4, dtype))) for dtype in ("float32", "complex64"))
    with pytest.raises(ckw.TraceError, match=message):
        MISTAKES[message](w, x, z)


def test_a_real_parameter_refuses_a_complex_number():
    w = writer()
    w.tensor("out", info(out := np.zeros(1, np.float32))).store(w.scalar("x", np.float32), 0)
    with pytest.raises(ckw.ArgumentError, match="'x' must be a number \\(float32\\), but got complex"):
        ckw.launch(w.emit(), out, 1j)


@pytest.mark.thorough
@pytest.mark.parametrize(("n", "dtype"), [(2, np.complex64), (32, np.complex128), (2048, np.complex64)])
def test_the_fft_sample_at_other_lengths(n, dtype, path, rng):
    fft = runpy.run_path(str(Path(__file__).parents[2] / "samples" / "23_fft.py"))["fft"]
    fft(x := whole(rng, (2, n), dtype), out := np.empty_like(x))
    want = np.fft.fft(x.astype(complex))
    np.testing.assert_allclose(out, want, rtol=0, atol=10 * np.finfo(dtype).eps * abs(want).max())


@pytest.mark.thorough
@complexes
@pytest.mark.parametrize("size", [5, 900])
def test_the_parts_of_a_variable_can_be_assigned(path, dtype, size):
    @ckw.kernel
    def change(w, z):
        v = w.var(z.load(0, size))
        with w.loop(2):
            v.real += v.imag
        with w.if_(v.real > 0):
            v.imag = 0.1
        z.store(v, 0)

    expected = (z := whole(np.random.default_rng(0), size, dtype)).copy()
    expected.real += 2 * z.imag
    expected.imag[expected.real > 0] = 0.1
    change(z)
    assert_same(z, expected)


def test_mistakes_with_complex_variables_say_what_to_write():
    w = ckw.KernelWriter("mistaken")
    with pytest.raises(ckw.TraceError, match="no imaginary part to set"):
        w.var(0.0).imag = 1
    with pytest.raises(ckw.TraceError, match=r"complex128 into a complex64 variable.*w\.var\(0j, np\.complex128\)"):
        w.var(0j).set(w.scalar("z", np.complex128))
