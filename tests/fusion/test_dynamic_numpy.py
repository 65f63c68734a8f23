"""NumPy's functions on dynamic sizes: their results, and how few traces serve them."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ckw
from tests.fusion.agree import agree_at_each, floats, same
from tests.fusion.interpreted import interpreting


def calls(*sizes):
    return [(floats(n, m, dtype=float), floats(n, 1, dtype=float), t) for n, m, t in sizes]


USUAL = calls((8, 6, 2), (10, 14, 3), (12, 8, 1), (20, 70, 4), (14, 14, 5))
SMALL = calls((1, 1, 0), (1, 6, 3), (6, 1, 1), (2, 2, 2), (3, 4, 0), (4, 3, 9), (5, 5, -2))


def write_column(x, k, t):
    x[:, t] = k[:, 0]
    return x[:, : t + 1].sum(1)


def write_diagonal(x, k, t):
    square = np.zeros_like(x, shape=(len(x), len(x)))
    square.reshape(-1)[:: len(x) + 1] = k[:, 0]
    return square


def write_edges(x, k, t):
    x[0], x[-1], x[::2, ::9] = 0, 1, t


FUNCTIONS = {
    "batch": lambda x, k, t: x[t * 2 : (t + 1) * 2] * 2,
    "slices": lambda x, k, t: (x[:, :t], x[1:] - x[:-1], x[::t], x[::-t, -t:], x[t, -t]),
    "joining": lambda x, k, t: (
        np.concatenate([x, k], 1),
        np.stack([x, x + k], -1),
        np.tile(x, (t, 2)),
        x.repeat(t, 0),
    ),
    "reshapes": lambda x, k, t: (
        x.reshape(len(x), -1, 2),
        x.T.reshape(-1),
        x[:, ::2].ravel(),
        x.reshape(x.shape[::-1]),
    ),
    "splits": lambda x, k, t: (*np.split(x, 2), *np.array_split(x, 3), *np.split(x, [t], 1)),
    "padding": lambda x, k, t: [np.pad(x, (t, 1), mode) for mode in ("constant", "edge", "wrap", "reflect")],
    "shifts": lambda x, k, t: (np.roll(x, t, 1), np.roll(x, -1), np.triu(x, t), sliding_window_view(x, t, 1)),
    "reductions": lambda x, k, t: (x.mean(0), x.std(1), x.argmax(), x.max(1, keepdims=True), x.T @ k),
    "gathers": lambda x, k, t: (x[(k[:, 0] > 0) * -1], x.take((x * 9).astype(int), mode="wrap"), x[[0, -1], t]),
    "reindex": lambda x, k, t: ckw.reindex(x, (x.size,), lambda i: (i // x.shape[1], t * (i % x.shape[1]) - t)),
    "masks": lambda x, k, t: (np.tril(np.ones((len(x), len(x)), bool)), np.eye(*x.shape, t), np.tri(t), np.identity(t)),
    "ranges": lambda x, k, t: (np.arange(t, x.size, 3, "f4"), np.indices(x.shape), np.full(x.shape, t)),
    "column": write_column,
    "diagonal": write_diagonal,
    "edges": write_edges,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_one_dynamic_trace_serves_usual_sizes_and_others_are_still_right(function):
    with interpreting() as traces:
        agree_at_each(function, USUAL)
        assert traces.call_count == 2
        agree_at_each(function, USUAL[:2] + SMALL + USUAL)
        agree_at_each(function, SMALL[::-1] + USUAL)


def test_made_ranges_have_numpys_bits():
    def ranges(x, k, t):
        return np.linspace(0.1, t, x.size), np.linspace(-3, t * 9, len(x), False, dtype=int), np.arange(0.1, t, 0.3)

    with interpreting():
        agree_at_each(ranges, USUAL + SMALL, loosen=0)


def test_a_reshape_is_a_view_at_just_the_sizes_where_numpys_is():
    def write(x, k, t):
        x[:, :3].T.reshape(-1)[...] = 1
        x[:, :4].reshape(-1)[::2] = 2

    with interpreting():
        agree_at_each(write, USUAL + calls((5, 4, 0), (7, 5, 0)) + SMALL)


def test_an_error_that_is_caught_depends_on_the_sizes():
    def careful(x, k, t):
        try:
            return x.reshape(-1, 4) + x[t, 0]
        except (ValueError, IndexError):
            return k

    with interpreting():
        agree_at_each(careful, SMALL + USUAL)


def test_one_array_given_twice_stays_dynamic():
    fused = ckw.fuse(lambda a, b: np.add(a, 1, out=a) * b)
    with interpreting() as traces:
        for size in (3, 5, 8, 13):
            x = np.arange(size)
            same(fused(x, x), np.arange(1, size + 1) ** 2)
        assert traces.call_count == 2
        x = np.zeros(10, int)
        assert fused(x[:5], x[::2]).tolist() == [1, 1, 1, 0, 0]


@pytest.mark.parametrize("name", ["batch", "joining", "reshapes", "padding", "shifts", "reductions", "reindex"])
def test_a_dynamic_gradient_is_the_static_one(name):
    def loss(x, k, t):
        found = FUNCTIONS[name](x, k, t)
        return sum(np.sin(each).sum() for each in (found if isinstance(found, tuple | list) else [found])) + x.prod()

    dynamic = ckw.grad(loss)
    with interpreting() as traces:
        found = [dynamic(*call) for call in USUAL]
        assert traces.call_count == 2
        same(found[2:4], [ckw.grad(loss)(*call) for call in USUAL[2:4]])


def test_a_growing_cache_takes_two_builds(path):
    before = ckw.context().stats.builds
    agree_at_each(write_column, [*USUAL, *calls((1, 1, 0), (3, 1, 0))])
    assert ckw.context().stats.builds - before == 2


def test_described_sizes_may_be_0_or_1(path):
    def rows(x, y):
        joined = np.concatenate([x, y]).reshape(len(x) + len(y), 2, -1)
        return (joined - joined.max(-1, keepdims=True)).sum(0) + np.arange(len(x)).sum()

    kernel = ckw.fuse(rows).emit(ckw.TensorInfo("f8", ("n", 6)), ckw.TensorInfo("f8", ("m", 6)))
    for n, m in [(0, 2), (1, 0), (1, 1), (7, 40)]:
        x, y, out = floats(n, 6, dtype=float), floats(m, 6, dtype=float), np.empty((2, 3))
        ckw.launch(kernel, x, y, out)
        same(out, rows(x, y))
