"""Index expressions and their inverses, against brute force."""

import itertools
import operator
from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ckw.fusion import graph
from ckw.fusion.graph.indices import address, axes, axis_vars, maximum, minimum
from ckw.fusion.graph.inverse import preimage
from ckw.runtime.values.arguments import c_strides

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


def test_a_reshape_of_dense_memory_needs_no_division():
    for source, shape in itertools.permutations([(6, 4, 5), (120,), (5, 24), (3, 1, 8, 5), (10, 12)], 2):
        assert address(graph.reshape_coordinates(source, shape), c_strides(source)) == address(
            axes(shape), c_strides(shape)
        )
