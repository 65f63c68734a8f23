"""Symbolic sizes against Python's integers."""

import itertools
import operator
from random import Random

import pytest

from ckw.ir import sizes
from ckw.ir.sizes import Assumptions, NeedsSizeError, Symbol, evaluate, symbolic

N, M, K = Symbol("n"), Symbol("m"), Symbol("k", 0)
EXAMPLES = {N: 7, M: 4, K: 3}
CALLS = [dict(zip(EXAMPLES, each, strict=True)) for each in itertools.product((1, 2, 7, 64), (1, 4, 9), (0, 3))]
n, m, k = map(symbolic, EXAMPLES)


def drawn(seed, n, m, k):
    """One seed gives the same expression for symbols and for ints."""
    random, found = Random(seed), [2, -3, 8, n, m, k]
    for _ in range(random.randint(1, 5)):
        function = random.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
        divides = function in (operator.floordiv, operator.mod)
        others = [2, 3, -4, m, n * m, k + 1, -n, m * 2] if divides else found
        found.append(function(random.choice(found[-3:]), random.choice(others)))
    return found[-1]


def served(assumed):
    return [call for call in CALLS if all(evaluate(guard, call) >= 0 for guard in assumed.guards)]


def test_arithmetic_and_proofs_hold_in_every_call():
    for seed in range(400):
        with Assumptions(EXAMPLES) as assumed:
            size = drawn(seed, n, m, k)
        assert not assumed.guards
        for call in CALLS:
            value = drawn(seed, *call.values())
            assert evaluate(size, call) == value, (size, call)
            assert evaluate(sizes.upper_bound(size), call) >= max(value, 0)
            assert not any(sizes.proven(size * sign) and value * sign < 0 for sign in (1, -1)), (size, call)


@pytest.mark.parametrize("ask", [operator.lt, operator.ge, sizes.equal, lambda a, b: int(a - b), lambda a, b: bool(a)])
def test_an_answer_is_right_wherever_its_guards_hold(ask):
    for seed in range(100):
        with Assumptions(EXAMPLES) as assumed:
            answer = ask(drawn(seed, n, m, k), drawn(seed + 1, n, m, k))
        assert EXAMPLES in served(assumed)
        assert {ask(drawn(seed, *x.values()), drawn(seed + 1, *x.values())) for x in served(assumed)} == {answer}


def test_symbols_cancel():
    assert [n * m // n, (n * 4 + 3) // 4, (n * m - 1) % m, n + k - n - k] == [m, n, m - 1, 0]


def test_tentative_guards_count_only_once_relied_on():
    with Assumptions(EXAMPLES) as assumed:
        answer, guards = sizes.tentatively(lambda: n > m)
        assert (answer, [*assumed.guards]) == (True, [])
        sizes.rely_on(guards)
    assert [*assumed.guards] == [n - m - 1]


def test_described_sizes_are_required_to_match_and_have_no_value():
    with Assumptions(EXAMPLES, described=True) as assumed:
        assert sizes.matches(n + 2, m)
        assert not sizes.matches(n, m)
        assert not sizes.prefer(n - 2)
        with pytest.raises(NeedsSizeError):
            int(n)
    assert {(call[N], call[M]) for call in served(assumed)} == {(2, 4), (7, 9)}
