"""NumPy's functions that call the user's, and arrays that are made and composed inside kept loops."""

import math

import numpy as np
import pytest

import ckw
from tests.fusion.agree import agree, agree_at_each, floats, same
from tests.fusion.interpreted import interpreting

CALLS = [[floats(*shape, dtype=float)] for shape in [(40, 6), (50, 7), (3, 9), (1, 4)]]


@np.vectorize
def softened(value, limit):
    if abs(value) > limit:
        return math.copysign(limit, value)
    return value * value


def by_rows(x):
    out = np.zeros((len(x), 3))
    for i in range(len(x)):
        turn = np.eye(3)
        turn[0, 1] = x[i, 0]
        out[i] = np.cross(turn @ np.array([x[i, 1], i, 1.0]), np.r_[x[i, :2], 2]) + np.convolve(x[i], [1, 2])[:3]
    return out


def growing(x):
    out = np.empty(len(x))
    for i in range(len(x)):
        weights = np.ones(i + 1)
        weights[i] = 2
        out[i] = np.average(x[: i + 1, 0], weights=weights + np.arange(i + 1)) + np.nanmean(x[i:, 1])
        out[i] += np.trapezoid(x[: i + 1, 1]) + np.linspace(0, 1, i + 2).sum() + np.append(x[:i, 2], 1.0).sum()
    return out


def leaving_one_out(x):
    out = np.zeros(len(x))
    for i in range(len(x)):
        out[i] = np.delete(x[:, 0], i).sum() + np.insert(x[:, 1], i, 9.0)[1] + np.diag(x[i]).trace()
    return out


def a_table_before_a_loop(x):
    table = np.exp(np.linspace(0, 1, x.shape[1]))
    total = np.zeros_like(table)
    for row in x:
        before = total + table
        total[1:] = before[:-1] / 2 + row[1:]
    return total


FUNCTIONS = [
    lambda x: np.apply_along_axis(lambda row, n: row[:n] - row.max(), 1, x, 2),
    lambda x: (np.apply_along_axis(np.ptp, 0, x), np.apply_along_axis(np.sum, 0, x[0])),
    lambda x: np.apply_along_axis(lambda v: np.outer(v, v), 1, np.stack([x, x], -1)),
    lambda x: np.apply_over_axes(np.sum, x, [0, -1]),
    lambda x: np.piecewise(x, [x < 0, x > 1], [lambda v: -v, 7, np.sqrt]),
    lambda x: np.piecewise(x[0], x[0] < 0, [lambda v, by: v * by], 3),
    lambda x: softened(x, 0.5),
    lambda x: np.vectorize(lambda a, b: (a + b, a > b), otypes=["f4", bool])(x, x[0]),
    lambda x: x.astype("f4") * x.sum().item() + x.item(2) + x.item(0, 1) + x.argmax().item() + (x[0, 0] > 0).item(),
    lambda x: np.array(x[0].tolist()[::-1]),
    *(by_rows, growing, leaving_one_out, a_table_before_a_loop),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_results_are_numpys(function):
    with interpreting():
        agree_at_each(function, CALLS)


@pytest.mark.parametrize("function", [FUNCTIONS[0], FUNCTIONS[6], by_rows, growing, leaving_one_out])
def test_the_trace_is_kept_and_does_not_grow_with_the_array(function):
    fused = ckw.fuse(function)
    with interpreting() as traces:
        for _ in range(2):
            same(fused(x := floats(300, 4, dtype=float)), function(x))
    assert traces.call_count == 1
    assert len(repr(traces.call_args.args[0].steps)) < 20_000


@pytest.mark.thorough
@pytest.mark.parametrize("function", [FUNCTIONS[0], FUNCTIONS[6], by_rows, growing])
def test_kernels_agree(path, function):
    agree(function, floats(100, 6, dtype=float))
