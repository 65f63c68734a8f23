"""Random tile programs match NumPy, over dtypes, widths, static and dynamic shapes, and strides."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckw
from ckw.ir.types import kind_of
from tests.support import BFLOAT16, COMPLEXES, DTYPES, PAD_MODES, all_tiles_large, assert_same, awkward, compute
from tests.writer import lane_programs

ALL_DTYPES = [*DTYPES, BFLOAT16, *COMPLEXES]


def times(xp, a, b):
    """NumPy fuses the steps of a complex product on some processors."""
    product = a * b
    if xp is np and product.dtype.kind == "c":
        a, b = a.astype(product.dtype), b.astype(product.dtype)
        product.real, product.imag = a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
    return product


def converted(a, to):
    """Unless that loses an imaginary part, or the result may not fit an integer."""
    allowed = {"f": "bfc", "c": "bc"}.get(kind_of(a.dtype), "biufc")
    return a.astype(to) if kind_of(np.dtype(to)) in allowed else a


# Each gives NumPy's very bits.
STEPS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a - b,
    lambda xp, a, b: -a,
    lambda xp, a, b: abs(a.real),
    lambda xp, a, b: a + 3,
    times,
    lambda xp, a, b: times(xp, a, b) + a,
    lambda xp, a, b: times(xp, a, a) - times(xp, b, b),
    lambda xp, a, b: a.real - b.imag,
    lambda xp, a, b: xp.conjugate(a) + 0.5j if kind_of(a.dtype) in "fc" else a,
    lambda xp, a, b: a * 0.3 - b if kind_of(a.dtype) == "f" else a,
    lambda xp, a, b: a / b if kind_of(a.dtype) in "fc" else a,
    lambda xp, a, b: a / 3 + a**2 if kind_of(a.dtype) == "f" else a,
    lambda xp, a, b: xp.sqrt(a) if kind_of(a.dtype) == "f" else a,
    lambda xp, a, b: a // b,
    lambda xp, a, b: a % b,
    lambda xp, a, b: a // 8,
    lambda xp, a, b: a % 5,
    lambda xp, a, b: a & b,
    lambda xp, a, b: a | b,
    lambda xp, a, b: a ^ b,
    lambda xp, a, b: ~a,
    lambda xp, a, b: a << b,
    lambda xp, a, b: a >> (b & 7),
    lambda xp, a, b: a < b,
    lambda xp, a, b: a >= b,
    lambda xp, a, b: a == b,
    lambda xp, a, b: a > 1,
    lambda xp, a, b: xp.maximum(a, b),
    lambda xp, a, b: xp.minimum(a, 9),
    lambda xp, a, b: xp.where(a, b, a),
    lambda xp, a, b: xp.where(a > b, 1, b),
    lambda xp, a, b: xp.logical_or(a, b),
    *(lambda xp, a, b, to=to: converted(a, to) for to in ALL_DTYPES),
]
LAYOUTS = {
    "C": lambda x: x,
    "F": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "sliced": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
}
MARGIN = 4000


@pytest.mark.thorough
@pytest.mark.slow
@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_elementwise_programs(seed):
    rng = np.random.default_rng(seed)
    shape, tile = (
        (rng.integers(1, 7), rng.integers(1, 90)),
        (rng.integers(1, 3), rng.choice([1, 2, 3, 4, 7, 16, 20, 64])),
    )
    inputs = [
        LAYOUTS[rng.choice(list(LAYOUTS))](awkward(ALL_DTYPES[rng.integers(len(ALL_DTYPES))], shape, rng))
        for _ in range(3)
    ]
    values, program = list(inputs), []
    while len(program) < 30:
        step, (a, b) = STEPS[rng.integers(len(STEPS))], rng.integers(len(values), size=2)
        promoted = np.result_type(values[a], values[b])
        if promoted in (np.float64, np.complex128) and np.float64 not in (values[a].real.dtype, values[b].real.dtype):
            continue  # The writer gives float32 here.
        try:
            with np.errstate(all="ignore"):
                values.append(step(np, values[a], values[b]))
        except TypeError:
            continue
        program.append((step, a, b))
    outputs = [
        LAYOUTS[rng.choice(["C", "C", "C", "reversed"])](np.zeros_like(value, order="C")) for value in values[3:]
    ]

    @ckw.kernel(fold=bool(rng.integers(2)))
    def random_program(w, *tensors):
        i, j = w.grid(*map(ckw.cdiv, w.same_shape(*tensors), tile))
        at = (i * int(tile[0]), j * int(tile[1]))
        tiles = [tensor.load(at, tile) for tensor in tensors[:3]]
        for (step, a, b), out in zip(program, tensors[3:], strict=True):
            tiles.append(step(ckw, tiles[a], tiles[b]))
            assert tiles[-1].dtype == out.dtype
            out.store(tiles[-1], at)

    with ckw.Context(paths=str(rng.choice(["cpu", "gpu"]))), all_tiles_large(seed % 4 == 1):
        random_program(*inputs, *outputs)
    for number, (ours, theirs) in enumerate(zip(outputs, values[3:], strict=True)):
        assert_same(ours, theirs, label=f"step {number}")


@pytest.mark.thorough
@pytest.mark.slow
@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_loop_nests_over_edges(seed):
    """Sums tiles at random affine places, which takes every way of hoisting tests and cutting loops."""
    rng = np.random.default_rng(seed)
    pick = lambda *options: options[rng.integers(len(options))]  # noqa: E731
    x = LAYOUTS[pick(*LAYOUTS)](rng.integers(1, 1000, (rng.integers(1, 12), rng.integers(1, 70)), np.int32))
    tile, counts = (pick(1, 2), pick(1, 4, 5, 16)), (pick(1, 3), pick(2, 5))
    loops = [(pick(0, -3, 2), pick(0, 1, 3, 20, None), pick(1, 1, 2, 4, -2)) for _ in range(2)]
    loads = [
        (
            [[pick(0, 0, 1, 1, 2, -1, tile[axis]) for _ in range(4)] for axis in (0, 1)],
            (pick(0, -1, 2), pick(0, -2, 5)),
            pick(1, 1, 2, -1),
            pick("fill", "fill", "clamp", "reflect", "wrap"),
        )
        for _ in range(3)
    ]

    def bounds(loop, cols):
        start, stop, step = loop
        stop = cols if stop is None else stop
        return (start, stop, step) if step > 0 else (stop, start, step)

    def place(load, ids):
        return tuple(sum(map(operator.mul, factors, ids)) + offset for factors, offset in zip(*load[:2], strict=True))

    @ckw.kernel(fold=pick(True, False))
    def nest(w, x, out):
        i, j = w.grid(*out.shape[:2])
        total = w.var(x.load(place(loads[0], (i, j, 0, 0)), tile, step=loads[0][2], edge=loads[0][3]))
        with w.loop(*bounds(loops[0], x.dim(1)), peel=seed % 5 == 0) as k:
            total += x.load(place(loads[1], (i, j, k, 0)), tile, step=loads[1][2], edge=loads[1][3])
            with w.loop(*bounds(loops[1], x.dim(1))) as m:
                total.set(total * 3 + x.load(place(loads[2], (i, j, k, m)), tile, step=loads[2][2], edge=loads[2][3]))
        out.store(total, (i, j, 0, 0))

    # For each edge mode and axis: the 1-based element at each coordinate, or 0 for the fill.
    elements = {
        edge: [np.pad(np.arange(1, size + 1), MARGIN, mode) for size in x.shape] for edge, mode in PAD_MODES.items()
    }
    filled = np.pad(x, (1, 0))

    def reference(load, ids):
        axes = zip(elements[load[3]], place(load, ids), tile, strict=True)
        return filled[np.ix_(*(table[MARGIN + start + load[2] * np.arange(size)] for table, start, size in axes))]

    expected = np.zeros((*counts, *tile), np.int32)
    for i, j in np.ndindex(counts):
        total = reference(loads[0], (i, j, 0, 0))
        for k in range(*bounds(loops[0], x.shape[1])):
            total = total + reference(loads[1], (i, j, k, 0))
            for m in range(*bounds(loops[1], x.shape[1])):
                total = total * 3 + reference(loads[2], (i, j, k, m))
        expected[i, j] = total
    out = np.zeros_like(expected)
    with ckw.Context(paths=pick("cpu", "gpu")), all_tiles_large(seed % 4 == 1):
        nest(x, out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.thorough
@pytest.mark.memory
@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_each_lane_does_what_it_would_do_alone(seed):
    with all_tiles_large(seed % 4 == 1):
        lane_programs.check(seed)


def _exact(t):
    """Scans of floats may be reordered, so those are of what does not round."""
    return t if t.dtype.kind != "f" else t > 0


ALONG = [
    lambda xp, a, b, axis: xp.sort(a, axis),
    lambda xp, a, b, axis: np.argsort(a, axis, kind="stable").astype(np.int16),
    lambda xp, a, b, axis: xp.roll(a, 5, axis),
    lambda xp, a, b, axis: xp.roll(a, (b[0, 0] > 0) * 2 - 3, axis),
    lambda xp, a, b, axis: _exact(a).cumsum(axis),
    lambda xp, a, b, axis: _exact(a).cumprod(axis, np.uint8),
    lambda xp, a, b, axis: xp.where(b > 1, a.argmax(axis, keepdims=True), a.argmin(keepdims=True)),
    lambda xp, a, b, axis: xp.where(b > 1, a, a[::-1, ::-1]),
]


@pytest.mark.thorough
@pytest.mark.memory
@settings(max_examples=12)
@given(st.integers(0, 2**32))
def test_programs_along_axes(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 4), rng.choice([1, 2, 3, 7, 16, 19, 33])
    inputs = [awkward(rng.choice(DTYPES), shape, rng) for _ in range(2)]
    program = [(rng.choice(ALONG), *rng.integers(2 + number, size=2), int(rng.integers(-2, 2))) for number in range(6)]

    def run(xp, *values):
        values = list(values)
        for step, a, b, axis in program:
            values.append(step(xp, values[a], values[b], axis))
        return values

    def packed(w, *tiles):
        *values, before, last = run(ckw, *tiles)
        own = w.private(last.dtype, last.size)
        own.store(ckw.zeros(last.size, last.dtype), 0)
        return *values, before, last, own.store_packed(last, 0, where=before > 0), own.load(0, last.size)

    expected = run(np, *inputs)
    chosen = expected[-1][expected[-2] > 0]
    expected += [np.int64(chosen.size), np.pad(chosen, (0, expected[-1].size - chosen.size))]
    with ckw.Context(paths=str(rng.choice(["cpu", "gpu"]))), all_tiles_large(seed % 4 == 1):
        for number, pair in enumerate(zip(compute(packed, *inputs), expected, strict=True)):
            np.testing.assert_array_equal(*pair, strict=True, err_msg=f"value {number}")
