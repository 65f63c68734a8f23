"""Masks, and the other functions whose results have a length that depends on the data."""

import numpy as np
import pytest

import ckw
from ckw.fusion import graph
from ckw.fusion.graph.steps import Let, graphs, walk
from ckw.fusion.jit import fused
from tests.fusion.agree import agree, agree_at_each, floats, same
from tests.fusion.interpreted import interpreting
from tests.fusion.test_scatters import picks


def update(x, y):
    m = x > 0
    y[m] = np.sqrt(x[m]) + y[m] - x[m].mean()
    x[~m] += 1


def update_lines(x):
    x[x[:, 0] > 0] *= 2
    x[:, x[0] > 0] -= x[:, x[0] > 0].max(0)
    x[x[:, 1] > 0, 2] = 7


def by_positions(x):
    at = np.where(x < 0)
    x[at] = -x[at]
    return x[at].sum()


def fractal(c):
    z, steps = np.zeros_like(c), np.zeros(c.shape, np.int64)
    for step in range(30):
        alive = abs(z) < 2
        steps[alive] = step
        z[alive] = z[alive] ** 2 + c[alive]
    return steps


def tally(x, i):
    totals = np.zeros(7, x.dtype)
    np.add.at(totals, i[abs(i) < 7], x[abs(i) < 7])
    return totals


def fill(x, v):
    x[x > 0] = v


def gather_into(x, y):
    for _ in range(40):
        x[:] = y[y > 0]
        y = y[::-1] * 1.01


def sieve(x):
    total = 0.0
    while len(x) > 3:
        x = x[x > x.min()][::-1]
        total += x[0]
    return x, total


def centres(x, labels):
    out = np.zeros((20, x.shape[1]), x.dtype)
    for k in range(20):
        out[k] = x[labels == k].sum(0)
    return out


V, M, J = floats(301), floats(17, 9), picks(20, 301)
GAPS = np.where(J > 15, np.nan, J)
UNPACKED = {
    "update": (update, M, floats(17, 9, seed=1)),
    "update views": (update, M.T, floats(18, 17)[::-2]),
    "update lines": (update_lines, M),
    "positions": (by_positions, M),
    "fractal": (fractal, M + 1j * M[::-1].astype(float)),
    "reductions": (lambda x: [getattr(x[x > 0], f)() for f in ("sum", "mean", "max", "std", "any")], V),
    "size": (lambda x: x[x > 0].size * x, V),
    "nested": (lambda x: (y := x[x > 0])[y < 1].mean(), V),
    "rows": (lambda x: ((x[x[:, 0] > 0, :] - x[0]) ** 2).sum(1).min(), M),
    "product": (lambda x, y: np.dot(x[x > 0], y[x > 0]), V, V[::-1]),
    "guarded gather": (lambda x, i: x[:7][i[abs(i) < 7]].sum(), V, J),
    "guarded power": (lambda i: (2 ** i[i >= 0]).sum(), J),
    "tally": (tally, V, J),
    "histogram": (lambda x: np.histogram(x[x > 0], 5), V),
    "centres": (centres, floats(301, 3), J),
    "place": (lambda x, v: np.place(x, x > 0, v[:5]), M.T, V),
    "reduceat": (lambda x, i: [f.reduceat(x, abs(i)[:9] * 11) for f in (np.add, np.maximum)], V, J),
    "reduceat down": (lambda x, i: np.add.reduceat(x > 0, np.sort(abs(i[:5]) // 2)), M, J),
    "reduceat along": (lambda x, i: np.multiply.reduceat(x + 1j, abs(i[:5]) // 3, 1), M, J),
    "known counts": (lambda x: np.repeat(x[:3], [2, 0, 1], 0), M),
}
PACKED = {
    "elements": (lambda x: x[x > 0] * 2, M.T),
    "none": (lambda x: x[x > 9], V),
    "dtypes": (lambda x: [each[x > 0] for each in (x > 1, x.astype(np.float16), x + 1j)], V),
    "rows": (lambda x: (x[x[:, 0] > 0], x[1:, x[0] > 0]), M),
    "planes": (lambda x: x[x[..., 0] > 0, 1:], floats(5, 6, 4)),
    "long rows": (lambda x: x[x[:, 0] > 0].mean(0), floats(9, 70)),
    "nested": (lambda x: (y := x[x > 0])[y < 1], V),
    "order": (lambda x: (x[x > 0].argmax(), np.diff(x[x > 0]).max(), x[x > 0][-1], np.median(x[x > 0])), V),
    "nonzero": (lambda x: (np.nonzero(x > 0), np.flatnonzero(x > 1), np.argwhere(x < 0)), M),
    "compress": (lambda x: (np.compress(x[0, :5] > 0, x, 1), np.extract(x > 0, x)), M),
    "delete": (lambda x, i: (np.delete(x, i[:5]), np.delete(x, x > 0), np.delete(x, x.argmax())), V, J),
    "fill": (fill, V, floats((V > 0).sum())),
    "bincount": (lambda i, w: (np.bincount(abs(i)), np.bincount(i[i > 0], w[i > 0], 30)), J, V),
    "unique": (lambda i: np.unique(i, True, True, True), J.reshape(7, 43)),
    "unique with nans": (lambda x: (np.unique(x, return_counts=True), np.unique_counts(x)), GAPS),
    "unique rows": (lambda i: np.unique(i % 3, True, True, True, axis=0), J[:300].reshape(100, 3)),
    "repeat": (lambda x, i: np.repeat(x, i[:9] % 3, 1), M, J),
    "into gaps": (gather_into, floats(2 * (V > 0).sum())[::2], V),
    "shrinking": (sieve, V[:20]),
}
CASES = {**UNPACKED, **{f"packed {name}": case for name, case in PACKED.items()}}
BUILT = ["update lines", "fractal", "guarded gather", "reduceat", "reduceat down"]
BUILT += [f"packed {name}" for name in ("none", "dtypes", "rows", "nested", "bincount", "into gaps", "shrinking")]


@pytest.mark.parametrize("name", CASES)
def test_meaning(name):
    with interpreting():
        agree(*CASES[name])


@pytest.mark.parametrize("name", UNPACKED)
def test_nothing_is_packed_or_counted(name):
    with interpreting():
        agree(*UNPACKED[name])
        work = fused.compiled.call_args.args[0]
    steps = [*walk(work.steps)]
    roots = [*work.results, *(each.values for each in work.updates), *(x for step in steps for x in graphs(step))]
    assert not [node for node in graph.postorder(roots) if node.op is graph.MicroOp.PACK]
    assert not [step for step in steps if isinstance(step, Let)]


@pytest.mark.memory
@pytest.mark.parametrize("name", ["packed elements", *(pytest.param(x, marks=pytest.mark.thorough) for x in BUILT)])
def test_kernels(name, path):
    agree(*CASES[name])


@pytest.mark.thorough
def test_many_elements_and_any_size(path):
    calls = [(floats(size),) for size in (100_003, 70_001, 5, 1, 0, 200_000)]
    agree_at_each(lambda x: (x[x > 0.5], x[x < 0].sum()), calls, loosen=10)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0].max(),
        lambda x: x[x > 0].argmin(),
        lambda x: x[x > 0][0],
        lambda x: x[x[1:] > 0],
        lambda x: fill(x, x[:3] * 2),
        lambda x: np.bincount(x.astype(int)),
        lambda x: np.repeat(x, x.astype(int)),
        lambda x: np.add.reduceat(x, x.astype(int)),
        lambda x: np.compress(x > 0, x[:4]),
        lambda x: np.place(x, x > 0, []),
    ],
)
def test_errors_that_only_data_shows(function):
    with interpreting():
        agree_at_each(function, [(np.float32(x),) for x in ([-1, -2, -3, -1, -1], [1, 2, 0, 0, 3], [1, 2, 3, 4, 1])])


def test_unselected_elements_bring_no_nan_into_a_gradient():
    x = np.array([-1.0, 0, 4, 9])
    with interpreting():
        slopes = ckw.grad(lambda x, w: (w * np.sqrt(x[x > 0])).mean(), (0, 1))(x, np.array(2.0))
    same(slopes[0], np.array([0, 0, 1 / 4, 1 / 6]))
    assert slopes[1] == 2.5
