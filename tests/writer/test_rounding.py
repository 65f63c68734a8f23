"""Elementwise arithmetic rounds as NumPy's does. Products fuse only where that is asked for."""

import numpy as np
import pytest

import ckw
from tests.support import FLOATS, compute, same_as_numpy

STRICT = "#pragma OPENCL FP_CONTRACT OFF"
# Its square is 1 + 2 ** -11 + 2 ** -24, of which float32 drops the last term.
NEAR_ONE = np.full(8, 1 + 2.0**-12, np.float32)


@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic_has_numpys_bits(path, rng, dtype):
    def arithmetic(xp, a, b, c):
        yield from (a * b + c, c - a * b, a * b - c * a, a[0] * b[0] + c[0], xp.sqrt(a * a - b * b))
        yield from (a / b + c, a / 3, a / 4 + c, a**2 + b, 1 / a, (a * 0.1 + 0.7) * 0.3 - b)

    same_as_numpy(arithmetic, *rng.standard_normal((3, 24)).astype(dtype))


def test_a_product_is_rounded_on_its_way_into_and_out_of_a_function(path, rng):
    x = rng.uniform(1, 2, 16).astype(np.float32)
    inner, outer = compute(lambda w, t: [ckw.sin(t * 1234.567), ckw.tanh(t * 0.1) - ckw.tanh(t * 0.1)], x)
    np.testing.assert_allclose(inner, np.sin(x * 1234.567), atol=3e-7)
    assert not outer.any()


def test_a_fused_function_sees_one_value_for_a_product(path, rng):
    @ckw.fuse
    def scaled(x, twin):
        y = x * 3.3e11
        gap = y - y.max(-1, keepdims=True)
        return np.exp(gap) / np.exp(gap).sum(-1, keepdims=True), gap == 0, np.sqrt(x * x - twin * twin)

    x = rng.standard_normal((5, 100), np.float32)
    for got, expected in zip(scaled(x, x.copy()), scaled.__wrapped__(x, x), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_products_fuse_in_sums_of_them():
    def sums(w, t):
        rest = ckw.full(8, -1 - 2.0**-11)
        total = w.var(rest)
        total += t * t
        stacked = ckw.stack([rest, t * t]).sum(0)
        return t * t + rest, total, stacked, ckw.matmul(t[:1], t.reshape(1, 8), rest), ckw.fma(t, t, rest)

    with ckw.Context(paths="cpu") as context:
        plain, *fused = compute(sums, NEAR_ONE)
        assert not plain.any()
        np.testing.assert_array_equal(fused, 2.0**-24 if "fma" in context.target.x86 else np.clip(fused, 0, 2.0**-24))


def test_contract_lifts_the_rule_and_has_tuning_results_of_its_own():
    def square(w, x):
        x.store(x.load(0, 8) ** 2 - (1 + 2.0**-11), 0)

    strict, loose = ckw.kernel(square), ckw.kernel(contract=True)(square)
    assert STRICT in strict.source(NEAR_ONE) and STRICT not in loose.source(NEAR_ONE)
    assert strict.definition.fingerprint() != loose.definition.fingerprint()

    w = ckw.KernelWriter("square", contract=True)
    square(w, w.tensor("x", ckw.TensorInfo("float32", (8,))))
    assert STRICT not in w.emit().source

    strict, loose = (each(lambda x: x * x - (1 + 2.0**-11)) for each in (ckw.fuse, ckw.fuse(contract=True)))
    assert STRICT in strict.source(NEAR_ONE) and STRICT not in loose.source(NEAR_ONE)
    assert STRICT not in loose.source(ckw.TensorInfo("float32", ("n", 8)))
    assert set(loose(NEAR_ONE).tolist()) <= {0, 2.0**-24}


def test_round_to_decimals(path, rng):
    @ckw.kernel
    def rounded(w, x, out):
        tile = x.load(0, 8)
        out.store(ckw.stack([ckw.round(tile, 3), round(tile, -1), np.round(tile, decimals=1)]), (0, 0))
        with pytest.raises(ckw.TraceError, match=r"cannot round to 0\.5 decimals"):
            ckw.round(tile, 0.5)
        with pytest.raises(ckw.TraceError, match="cannot round int32 to -1 decimals"):
            ckw.round(tile.astype(np.int32), -1)

    x, out = rng.random(8, np.float32) * 100, np.empty((3, 8), np.float32)
    rounded(x, out)
    np.testing.assert_allclose(out, [np.round(x, places) for places in (3, -1, 1)], rtol=4e-7)
