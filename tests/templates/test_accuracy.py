import dataclasses
import math

import numpy as np
import pytest

import ckw
from ckw.runtime.device import devices
from tests.templates.accuracy import BOUNDS, arguments, evaluator, reference, ulps

NAMES = list(BOUNDS)
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def beyond_bounds(x, y, results):
    faults = {}
    for name, found in zip(NAMES, results, strict=True):
        errors = ulps(found, reference(name, x, y))
        if errors.max() > BOUNDS[name]:
            at = errors.argmax()
            faults[name] = f"{errors[at]} ulp: {found[at]} at {x[at]}, {y[at]}"
    return faults


def shuffled(dtype, count, rng):
    """Mixed, as a lane's result must not depend on its neighbours."""
    return rng.permutation(np.array(arguments(dtype, count, rng)), axis=1)


@pytest.fixture(scope="module", params=[np.float32, np.float64])
def natural(request):
    """A dtype, and the evaluator at the device's own width."""
    with ckw.Context(paths="cpu") as context:
        return request.param, evaluator(NAMES, request.param, context.target.vector_width(request.param))


def test_errors_are_within_opencl_bounds(natural, rng):
    dtype, evaluate = natural
    x, y = shuffled(dtype, 5000, rng)
    assert not beyond_bounds(x, y, evaluate(x, y))


@pytest.mark.slow
@each_dtype
def test_so_are_those_of_plain_opencl_with_nothing_fused(dtype, rng):
    x, y = shuffled(dtype, 5000, rng)
    with ckw.Context(paths="cpu"):
        assert not beyond_bounds(x, y, evaluator(NAMES, dtype, 4, plain=True)(x, y))


@pytest.mark.slow
@each_dtype
def test_so_are_those_of_the_builtins(dtype, rng):
    x, y = shuffled(dtype, 2000, rng)
    with ckw.Context(paths="gpu"):
        results = evaluator(NAMES, dtype, 8)(x, y)
    assert not beyond_bounds(x, y, results)


def test_pairs_on_a_cpu_without_x86s_instructions():
    x, y = np.float32([-0.8, -2, 1.5, 0.8]), np.float32([-15, 3, 8388609, -0.03])
    with ckw.Context(paths="cpu") as context:
        context.target = dataclasses.replace(context.target, x86=frozenset())
        (found,) = evaluator(("power",), np.float32, 2)(x, y)
    np.testing.assert_allclose(found, [(-0.8) ** -15, -8, np.inf, 0.8**-0.03], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 2, 4, 8, 16])
def test_results_do_not_depend_on_the_width(natural, lanes, rng):
    if not devices.is_cpu(ckw.context().device):
        pytest.skip("a GPU's compiler fuses other products at each width, and no GPU gets these functions by default")
    dtype, evaluate = natural
    x, y = shuffled(dtype, 2000, rng)
    with ckw.Context(paths="cpu"):
        results = evaluator(NAMES, dtype, lanes)(x, y)
    for name, found, expected in zip(NAMES, results, evaluate(x, y), strict=True):
        np.testing.assert_array_equal(found, expected, name)
        np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]), name)


@pytest.mark.memory
def test_edge_values_on_whatever_device_this_is(rng):
    x, y = shuffled(np.float32, 4, rng)[:, :200]
    with ckw.Context(paths="cpu"):
        assert not beyond_bounds(x, y, evaluator(NAMES, np.float32, 4)(x, y))


def test_results_that_a_float_can_hold_come_out_exactly(natural):
    dtype, evaluate = natural
    whole, tens = np.arange(1.0, 200), np.arange(11.0)
    powers = np.arange(np.finfo(dtype).minexp - np.finfo(dtype).nmant, np.finfo(dtype).maxexp, dtype=float)
    cases = [
        ("exp2", powers, 0, 2**powers), ("log2", 2**powers, 0, powers), ("power", 2, powers, 2**powers),
        ("log10", 10**tens, 0, tens), ("power", 10, tens, 10**tens), ("power", -whole, 3, -(whole**3)),
        ("power", whole, 1, whole), ("power", whole, 2, whole**2), ("power", whole**2, 0.5, whole),
        ("cbrt", whole**3, 0, whole), ("hypot", 3 * whole, 4 * whole, 5 * whole),
        *((name, 0, 0, 1) for name in ("exp", "cos", "cosh", "erfc")),
        *((name, [-math.inf, -20, 20, math.inf], 0, [-1, -1, 1, 1]) for name in ("tanh", "erf")),
        ("erfc", [-math.inf, math.inf], 0, [2, 0]), ("exp", [-math.inf, -1e9], 0, 0), ("expm1", -math.inf, 0, -1),
        ("arctan2", [0, 1, 1], [-1, 0, 1], [math.pi, math.pi / 2, math.pi / 4]),
        ("arccos", [-1, 0, 1], 0, [math.pi, math.pi / 2, 0]), ("arcsin", 1, 0, math.pi / 2),
    ]  # fmt: skip
    for name, *columns in cases:
        x, y, expected = (each.astype(dtype) for each in np.broadcast_arrays(*np.atleast_1d(*columns)))
        np.testing.assert_array_equal(evaluate(x, y)[NAMES.index(name)], expected, name)


def test_bounded_functions_stay_within_their_range(natural, rng):
    dtype, evaluate = natural
    x, y = arguments(dtype, 5000, rng)
    results = dict(zip(NAMES, evaluate(x, y), strict=True))
    for name in ("sin", "cos", "tanh", "erf"):
        assert np.nanmax(abs(results[name])) == 1, name
    assert np.nanmin(results["cosh"]) == 1


def test_the_measure_sees_each_kind_of_error():
    found = np.float32([1 + 2**-22, 2**-148, 0, math.nan, 1, math.inf, math.inf, math.nan])
    exact = np.float64([1, 2**-149, -0.0, 1, math.nan, 1, 1e39, math.nan])
    assert ulps(found, exact).tolist() == [2, 1, *[math.inf] * 4, 0, 0]
