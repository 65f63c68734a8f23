"""A `Dimension` does what the int would, and records no more than it must."""

import copy
import math
import pickle

import numpy as np
import pytest

import ckw
from ckw.ir.dimension import dimension
from ckw.ir.sizes import Assumptions, Symbol, evaluate, plain, symbolic

N = Symbol("n")


def served(use):
    """Its result for 12, and the values up to 20 that its guards allow."""
    with Assumptions({N: 12}) as assumed:
        result = use(dimension(symbolic(N)))
    return result, [n for n in range(1, 21) if all(evaluate(guard, {N: n}) >= 0 for guard in assumed.guards)]


@pytest.mark.parametrize(
    "use",
    [
        lambda n: (3 * n + 1) // 4 - n % 5,
        lambda n: ckw.round_up(n, 8) + ckw.cdiv(100, n),
        lambda n: math.prod(divmod(-n, 7)) * abs(+n),
        lambda n: sum(copy.deepcopy([n, True])),
    ],
)
def test_integer_arithmetic_stays_dynamic(use):
    result, values = served(use)
    assert isinstance(result, int)
    assert [evaluate(plain(result), {N: n}) for n in values] == [use(n) for n in range(1, 21)]


@pytest.mark.parametrize(
    ("use", "values"),
    [
        (lambda n: n > 3, range(4, 21)),
        (lambda n: n <= 12.5, range(1, 13)),
        (lambda n: 0 < n < math.inf and bool(n) and n not in (None, "same"), range(1, 21)),
        (lambda n: n % 4 == 0, range(4, 21, 4)),
        (lambda n: (n, 2) == (5, 2), range(6, 21)),
        (lambda n: min(n, 8), range(9, 21)),
        (ckw.example, range(1, 21)),
    ],
)
def test_a_comparison_is_a_guard(use, values):
    assert served(use) == (use(12), [*values])


@pytest.mark.parametrize(
    "use",
    [
        *(hash, float, str, repr, range, round, np.sqrt, np.float32, math.sqrt, lambda n: f"{n:03}"),
        *(lambda n: 1 / n, lambda n: n * 0.5, lambda n: 2**n, lambda n: pow(n, 2, 5), lambda n: n >> 1 | ~n),
        *(lambda n: [0] * n, lambda n: n.bit_length(), lambda n: np.prod((n, 2)), lambda n: np.int8(2) * n),
        *(lambda n: n + np.int64(1), lambda n: {12: "a"}[n], lambda n: pickle.loads(pickle.dumps(n))),
    ],
)
def test_any_other_use_fixes_it(use):
    result, values = served(use)
    assert (type(result), result, values) == (type(use(12)), use(12), [12])
