"""A kernel's dimensions act as Python ints, whether or not the runtime has left them dynamic."""

import math
import numbers

import numpy as np
import pytest

import ckw


def caught(function):
    def use(n):
        try:
            return function(n)
        except Exception:
            return -1

    return use


NEED_THE_VALUE = {
    "format": lambda n: len(f"{n}") + 10 * len(f"{n / 3:.1f}"),
    "repr": lambda n: len(repr((n, n + 1))),
    "str": lambda n: int(str(n * np.int64(2))),
    "hash": lambda n: {0: 5, 12: 6}.get(n, 7),
    "in": lambda n: n in (3, 12),
    "list": lambda n: len([0] * n),
    "method": lambda n: n.bit_length(),
    "round": lambda n: round(n / 5) + round(n, -1),
    "math": lambda n: math.isqrt(n) + math.ceil(n / 5),
    "modulus": lambda n: pow(n, 5, 7),
    "prod": lambda n: np.prod((n, 2)),
    "ndim": lambda n: np.ndim(n) + np.clip(n, 1, 5),
    "caught": caught(int),
    "caught hash": caught(hash),
    "caught tile": caught(lambda n: float(ckw.sqrt(n))),
}
NEED_PYTHON = {
    "big": lambda n: n * 0x9E3779B97F4A7C15 % 1000,
    "shift": lambda n: (n << 70) % 1001 + (1 << 8 * n) % 7,
    "power": lambda n: n**30 % 1000 + 2 ** (n - 5),
    "bools": lambda n: (n > 4) // True + ((n > 4) << 9),
    "strong": lambda n: ckw.full((), np.float32(0.1)) * np.sqrt(n),
}


def storing(use, fold):
    @ckw.kernel(fold=fold)
    def store(w, x, out):
        out.store(use(x.dim(0)), ())

    return store


@pytest.mark.parametrize("use", [*NEED_THE_VALUE.values(), *NEED_PYTHON.values()], ids=[*NEED_THE_VALUE, *NEED_PYTHON])
def test_what_a_parameter_cannot_do_is_folded(use):
    dynamic, static = storing(use, False), storing(use, True)
    for size in (3, 12):
        arguments = ckw.TensorInfo(np.int8, size), ckw.TensorInfo(np.float64, ())
        assert dynamic.source(*arguments) == static.source(*arguments)


def test_a_dynamic_dimension_has_the_type_of_a_folded_one():
    def use(n):
        values = n, n / 2, n > 4, n * np.int32(2)
        kinds = int, float, bool, np.integer, numbers.Integral
        answers = [isinstance(value, kind) for value in values for kind in kinds] + [np.isscalar(n), type(n) is int]
        answers += [hasattr(value, name) for value in values for name in ("shape", "astype")]
        return n + 100 * sum(answer << at for at, answer in enumerate(answers))

    kernel, out = storing(use, False), np.zeros(())
    with ckw.Context() as context:
        for size in (5, 11):
            kernel(np.zeros(size), out)
            assert out == use(size)
        assert context.stats.builds == 1


def test_the_ninth_shape_gives_what_the_first_eight_did():
    @ckw.kernel
    def hashed(w, x, out):
        out.store(x.dim(0) * 2**59 % 1000, 0)

    out = np.zeros(1, np.int64)
    for size in range(1, 9):
        hashed(np.zeros(size), out)
    for size in (9, 16, 15, 100):
        hashed(np.zeros(size), out)
        assert out[0] == size * 2**59 % 1000


def test_ordinary_arithmetic_stays_dynamic_until_a_shape_makes_it_raise():
    def use(n):
        quotient, rest = divmod(100, n - 3)
        n += ckw.round_up(n, 8) // np.int64(2)
        return ckw.clip(ckw.full((), np.uint8(200)), 0, abs(-rest) * 20) + (
            quotient + n**2 + (n >> 1) + n * np.int32(2)
        )

    kernel, out = storing(use, False), np.zeros(())
    with ckw.Context() as context:
        for size in (5, 11, 53, 54):
            kernel(np.zeros(size), out)
            assert out == np.asarray(use(size))
        assert context.stats.builds == 1
        with pytest.raises(ZeroDivisionError):
            kernel(np.zeros(3), out)


def test_raw_code_gets_a_literal():
    @ckw.kernel(fold=False)
    def declare(w, x):
        w.raw("float kept[{{ n }}];", n=x.dim(0))

    assert "kept[7]" in declare.source(ckw.TensorInfo(np.float32, 7))


def test_a_dimension_that_the_author_declared_dynamic_can_be_printed():
    @ckw.kernel(fold=False)
    def describe(w, x):
        w.comment(f"{x.dim(0) // 2} {x.dim(1)}")

    assert "<Tile int64[]> 7" in describe.source(ckw.TensorInfo(np.float32, ("n", 7)))
