"""Index expressions and their inverses, against brute force."""

import itertools
import operator
from collections import Counter
from random import Random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ckw.fusion import graph
from ckw.fusion.graph.indices import Div, LoopVar, Ramp, address, axes, axis_vars, maximum, minimum
from ckw.fusion.graph.inverse import preimage
from ckw.fusion.graph.shapes import c_strides
from ckw.ir import sizes

SHAPE = (6, 4, 5)
GRID = np.indices(SHAPE)
constants = st.integers(-7, 12)
divisors = constants.filter(bool)


def both(function, on_arrays=None):
    return lambda *pairs: (function(*(x for x, _ in pairs)), (on_arrays or function)(*(x for _, x in pairs)))


def grow(inner):
    twice = lambda numbers: numbers.map(lambda x: (x, x))  # noqa: E731
    return st.one_of(
        *(st.builds(both(each), inner, inner | twice(constants)) for each in (operator.add, operator.sub)),
        *(st.builds(both(each), inner, twice(divisors)) for each in (operator.mul, operator.floordiv, operator.mod)),
        st.builds(both(maximum, np.maximum), inner, inner | twice(constants)),
        st.builds(both(minimum, np.minimum), inner, inner | twice(constants)),
    )


# Each is an expression with its values.
expressions = st.recursive(st.sampled_from([*zip(axes(SHAPE), GRID, strict=True)]), grow, max_leaves=6)


def values(index, shape):
    at = dict(zip(axis_vars(shape), np.indices(shape), strict=True))
    return np.broadcast_to(index.evaluate(at.get, np.maximum), shape)


@settings(max_examples=300)
@given(expressions)
def test_simplifying_keeps_the_values_and_bounds_them(pair):
    index, expected = pair
    np.testing.assert_array_equal(values(index, SHAPE), expected)
    np.testing.assert_array_equal(values(index.substitute({}), SHAPE), expected)
    assert index.lo <= expected.min() <= expected.max() <= index.hi
    for axis, var in enumerate(axis_vars(SHAPE)):
        least, most = index.steps(var)
        assert least <= np.diff(expected, axis=axis).min() <= np.diff(expected, axis=axis).max() <= most


@settings(max_examples=100)
@given(expressions, expressions)
def test_a_preimage_finds_each_element_once(first, second):
    found = preimage((5, 7), SHAPE, [first[0], second[0]])
    wanted = np.all([np.ones(found.shape, bool), *(values(each, found.shape) >= 0 for each in found.tests)], axis=0)
    places = [*np.indices(found.shape)[:2], *(values(each, found.shape) for each in found.coordinates)]
    inside = (first[1] >= 0) & (first[1] < 5) & (second[1] >= 0) & (second[1] < 7)
    expected = zip(*(each[inside] for each in (first[1], second[1], *GRID)), strict=True)
    assert Counter(zip(*(each[wanted] for each in places), strict=True)) == Counter(expected)


N, M = sizes.Symbol("n"), sizes.Symbol("m")


def drawn(seed, n, m):
    """An index over the shape (n, 3, m * 2). One seed gives the same one for symbols and for ints."""
    random, shape = Random(seed), (n, 3, m * 2)
    found = [*axes(shape)]
    for _ in range(random.randint(1, 4)):
        a, b = found[-1], random.choice(found)
        size = random.choice([2, 3, -2, n, m, m * 2, n * m, n + 1, -m])
        found.append(
            random.choice([a + b, a - size, b * size + a, a // size, a % size, maximum(a, size), minimum(a, b)])
        )
    return found[-1].substitute({})


def value_at(index, known, grid):
    def of_atom(atom):
        if isinstance(atom, LoopVar):
            return grid[int(atom.name[1:])]
        inner = value_at(atom.inner, known, grid)
        if isinstance(atom, Ramp):
            return np.maximum(inner, 0)
        return (operator.floordiv if isinstance(atom, Div) else operator.mod)(inner, sizes.evaluate(atom.by, known))

    parts = [of_atom(atom) * sizes.evaluate(factor, known) for atom, factor in index.terms.items()]
    return sum(parts, grid[0] * 0 + sizes.evaluate(index.constant, known))


def test_a_symbolic_index_has_the_values_of_each_static_one():
    for seed in range(150):
        with sizes.Assumptions({N: 5, M: 4}) as assumed:
            index = drawn(seed, sizes.symbolic(N), sizes.symbolic(M))
        for n, m in [(5, 4), (1, 1), (1, 3), (4, 1), (2, 7)]:
            known = {N: n, M: m}
            if all(sizes.evaluate(guard, known) >= 0 for guard in assumed.guards):
                got = value_at(index, known, np.indices((n, 3, m * 2)))
                assert (got == values(drawn(seed, n, m), got.shape)).all(), (seed, index, known)
                assert sizes.evaluate(index.lo, known) <= got.min() <= got.max() <= sizes.evaluate(index.hi, known)


def test_a_reshape_of_dense_memory_needs_no_division():
    n, m = sizes.symbolic(N), sizes.symbolic(M)
    static, dynamic = [(6, 4, 5), (120,), (5, 24), (3, 1, 8, 5), (10, 12)], [(n, 4, m), (n * m * 4,), (m * 2, 1, n * 2)]
    for source, shape in [*itertools.permutations(static, 2), *itertools.permutations(dynamic, 2)]:
        assert address(graph.reshape_coordinates(source, shape), c_strides(source)) == address(
            axes(shape), c_strides(shape)
        )
