"""Every function of `ckw.writer.math` gives NumPy's values and dtypes, whether it runs on the device or is folded."""

import math

import numpy as np
import pytest

import ckw
from ckw.writer import math as functions
from tests.templates.accuracy import BOUNDS, reference, special_values, ulps

UFUNCS = {
    name: getattr(np, name)
    for name, value in vars(functions).items()
    if isinstance(getattr(np, name, None), np.ufunc) and value.__name__ == name
}
COMPOSITE = [name for name in UFUNCS if name not in BOUNDS]
NATIVE = [name for name in BOUNDS if name in UFUNCS or not hasattr(np, name)]
ROUNDED = ("logaddexp", "logaddexp2", "degrees", "rad2deg", "radians", "deg2rad")
FLOATS = ["float16", "float32", "float64"]
INTEGERS = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def operands(dtype, rng):
    """x, y and exponents for ldexp: every pair of edge values, then random ones."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        edges, reach = special_values(dtype), 2.2 * np.finfo(dtype).maxexp
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        edges = np.array([low, low + 1, high - 1, high, *(n for n in range(-4, 7) if low <= n <= high)], dtype)
        reach = 40
    anything = np.frombuffer(rng.bytes(2000 * dtype.itemsize), "u1" if dtype.kind == "b" else dtype).reshape(2, -1)
    modest = rng.normal(0, 20, (2, 1000))
    with np.errstate(all="ignore"):
        parts = np.reshape(np.meshgrid(edges, edges), (2, -1)), anything, abs(modest) if dtype.kind == "u" else modest
        x, y = np.concatenate([part.astype(dtype) for part in parts], axis=1)
    # NumPy's answer to a signalling NaN depends on its build.
    x, y = (np.where(each != each, edges[-1], each) for each in (x, y))
    exponents = rng.uniform(-reach, reach, len(x)).astype(np.int32)
    exponents[::7] = rng.choice([0, 1, -1, 2**31 - 1, -(2**31)], len(exponents[::7]))
    return x, y, exponents


def chosen(name, x, y, exponents):
    return (x, exponents) if name == "ldexp" else (x, y)[: getattr(UFUNCS.get(name), "nin", 1)]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def expectations(names, inputs):
    """NumPy's results for each function that takes these dtypes, in float32 where it brings in float64 unasked."""
    found = {}
    for name in names:
        values = chosen(name, *inputs)
        try:
            with np.errstate(all="ignore"):
                results = as_tuple(UFUNCS.get(name, np.exp)(*values))
                if results[0].dtype == np.float64 and values[0].dtype != np.float64:
                    results = as_tuple(
                        UFUNCS.get(name, np.exp)(*(v if v is inputs[2] else v.astype("f") for v in values))
                    )
        except TypeError:
            continue
        found[name] = results
    return found


def on_device(expected, inputs, lanes):
    w = ckw.KernelWriter("functions", ckw.context().target)
    tensors = [w.tensor(name, ckw.TensorInfo(each.dtype, each.shape)) for name, each in zip("xyn", inputs, strict=True)]
    at = (w.grid(len(inputs[0]) // lanes) * lanes,)
    tiles = [tensor.load(at, lanes if lanes > 1 else ()) for tensor in tensors]
    for name, results in expected.items():
        for number, tile in enumerate(as_tuple(getattr(ckw, name)(*chosen(name, *tiles)))):
            assert tile.dtype == results[number].dtype, name
            w.tensor(f"{name}_{number}", ckw.TensorInfo(tile.dtype, inputs[0].shape)).store(tile, at)
    found = {name: [np.empty_like(each) for each in results] for name, results in expected.items()}
    ckw.launch(w.emit(), *inputs, *(each for results in found.values() for each in results))
    return found


def folded(expected, inputs):
    """The functions of constants, which never reach the device as such."""
    found = {}
    for name in expected:
        rows = [as_tuple(getattr(ckw, name)(*values)) for values in zip(*chosen(name, *inputs), strict=True)]
        found[name] = [
            np.array([tile.row(0).arg for tile in column], column[0].dtype) for column in zip(*rows, strict=True)
        ]
    return found


def check(name, found, expected, x, y):
    assert found.dtype == expected.dtype, name
    if found.dtype.kind != "f":
        wrong = found != expected
        if name == "reciprocal":  # NumPy casts an infinity to an integer there, which C leaves undefined.
            wrong = np.where(x == 0, found != 0, wrong)
    elif name in BOUNDS:
        with np.errstate(all="ignore"):
            exact = reference(name, x.astype(found.dtype), y.astype(found.dtype))
        wrong = ulps(found, exact) > (min(BOUNDS[name], 0.51) if found.dtype == np.float16 else BOUNDS[name])
    elif name in ROUNDED:
        info = np.finfo(found.dtype)
        # The terms of logaddexp can cancel, which leaves an error that is small only beside theirs.
        slack = info.eps * np.minimum(1, abs(np.fmax(x, y).astype(float))) if "log" in name else 0
        wrong = ~np.isclose(found, expected, 4 * info.eps, 4 * (np.nan_to_num(slack) + info.smallest_subnormal), True)
    else:
        wrong = ulps(found, expected.astype(np.longdouble)) > 0
        if name in ("fmax", "fmin", "maximum", "nextafter"):  # NumPy's choice between two zeros varies.
            wrong &= (x != 0) | (y != 0)
    at = wrong.argmax()
    return [f"{name}({x[at]}, {y[at]}) is {found[at]}, not {expected[at]}"] if wrong.any() else []


def faults(found, expected, inputs):
    return [
        fault
        for name, results in expected.items()
        for ours, theirs in zip(found[name], results, strict=True)
        for fault in check(name, ours, theirs, *inputs[:2])
    ]


def run(names, dtype, lanes, rng):
    inputs = [each[: len(each) // lanes * lanes] for each in operands(dtype, rng)]
    expected = expectations(names, inputs)
    return faults(on_device(expected, inputs, lanes), expected, inputs)


@pytest.mark.thorough
@pytest.mark.parametrize("lanes", [pytest.param(1, marks=pytest.mark.slow), 8])
@pytest.mark.parametrize("dtype", FLOATS)
def test_composite_functions_on_floats(path, dtype, lanes, rng):
    assert not run(COMPOSITE, dtype, lanes, rng)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_functions_on_integers(path, dtype, lanes, rng):
    assert not run([*COMPOSITE, "floor", "ceil", "trunc", "rint", "fabs", "sqrt", "copysign"], dtype, lanes, rng)


@pytest.mark.slow
def test_native_functions_on_float16(path, rng):
    assert not run(NATIVE, "float16", 4, rng)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_folding(dtype, rng):
    inputs = [rng.permutation(each)[:150] for each in operands(dtype, rng)]
    if dtype in FLOATS:
        inputs[0][: len(special_values(dtype))] = special_values(dtype)
    expected = expectations(COMPOSITE + NATIVE, inputs)
    ckw.kernel(lambda w, x: x.store(1, 0)).emit(ckw.TensorInfo(np.float64, 1))  # A finished kernel has no say.
    assert not faults(folded(expected, inputs), expected, inputs)


@pytest.mark.parametrize("name", ["gcd", "lcm", "bitwise_count"])
def test_integer_functions_refuse_floats(name):
    with pytest.raises(ckw.Error, match=name):
        getattr(ckw, name)(*chosen(name, np.float32(1), np.float32(2), None))


def test_python_numbers_and_indices():
    @ckw.kernel
    def fill(w, out):
        i = w.grid(out.dim(0))
        values = [
            ckw.gcd(i, 12), ckw.lcm(i, 4), ckw.sign(i - 3), ckw.bitwise_count(i), ckw.square(i), ckw.round(i),
            ckw.round(i / 2), ckw.ldexp(1.5, i), ckw.sqrt(i), ckw.heaviside(i - 3, 0.5), ckw.fmax(i, 2.5),
            ckw.nextafter(i * 1.0, 100), ckw.exp(1), ckw.erf(0.5), ckw.hypot(3, 4), ckw.spacing(1.0), ckw.frexp(8.0)[1],
        ]  # fmt: skip
        for column, value in enumerate(values):
            out.store(value, (i, column))

    i = np.arange(9)
    expected = [
        np.gcd(i, 12), np.lcm(i, 4), np.sign(i - 3), np.bitwise_count(i), i * i, i,
        np.round(i / 2), np.ldexp(1.5, i), np.sqrt(i), np.heaviside(i - 3, 0.5), np.fmax(i, 2.5),
        np.nextafter(i.astype("f"), 100), math.e, math.erf(0.5), 5, np.spacing(1.0), 4,
    ]  # fmt: skip
    out = np.empty((len(i), len(expected)), np.float32)
    fill(out)
    np.testing.assert_allclose(out, np.transpose(np.broadcast_arrays(*expected)), rtol=4e-7)
