"""Assignment through index arrays, `ufunc.at` and histograms."""

import numpy as np
import pytest

import ckw
from tests.fusion.agree import agree, agree_at_each, floats, same, share_a_kernel
from tests.fusion.interpreted import interpreting


def picks(limit, *shape, dtype=np.int64):
    return np.random.default_rng([limit, *shape]).integers(-limit, limit, shape).astype(dtype)


def put(key):
    def function(x, i, v):
        x[key(i)] = v

    return function


def bump(x, i, v):
    x[i] += v


def twice(x, i, v):
    old = x[i[0]] + x.sum()
    x[i] += v
    x[i // 2] -= x[i]
    return old, x.max()


def keeps_the_old(x, i, v):
    old = x.copy()
    x[i] = v
    return old, x - old


def into_views(x, i, v):
    x[::-1, 1:].T[0][i] = v
    x.reshape(-1)[i] *= 2
    x.flat[i] = v[:3]


def one_hot(labels):
    out = np.zeros((len(labels), 7), np.float32)
    out[np.arange(len(labels)), labels] = 1
    return out


def into_parts(z, i, v):
    z.imag[i] = v
    z[i] += 1j


def swap(x, y, i):
    x[i], y[i] = y[i], x[i]


def at(ufunc, key=lambda i: i):
    return lambda x, i, *v: ufunc.at(x, key(i), *v)


V, J, M = floats(90), picks(7, 90), floats(7, 9)
WRITES = {
    "last wins": (put(lambda i: i), floats(7), J, V),
    "one value": (put(lambda i: i), floats(1000), J, 2.5),
    "few into many": (put(lambda i: i), floats(1000), J, V),
    "rows": (put(lambda i: i), M, J, floats(90, 9)),
    "short rows": (put(lambda i: i), floats(7, 3), J, floats(90, 3)),
    "columns": (put(lambda i: (slice(1, None), i)), M, J, floats(6, 90)),
    "points": (put(lambda i: (i[:, None], i[:4])), M, J, floats(90, 4)),
    "apart": (put(lambda i: (i, slice(None), 1)), floats(7, 2, 3), J, floats(1, 90, 2)),
    "a list": (put(lambda i: [1, -1, 1]), floats(7), J, floats(3)),
    "strided": (put(lambda i: i), floats(21)[::-3], J.astype(np.int8), V.astype(np.float64)),
    "fortran": (put(lambda i: (i, i[::-1])), M.T, J, V),
    "bools": (put(lambda i: i), floats(7) > 0, J, V > 0),
    "halves": (bump, floats(7, dtype=np.float16), J, V.astype(np.float16)),
    "once for repeats": (bump, floats(7), J, V),
    "twice": (twice, floats(7), J, V),
    "old values": (keeps_the_old, floats(7), J, V),
    "views": (into_views, M, J, V),
    "one hot": (one_hot, J),
    "complex": (into_parts, floats(7).astype(np.complex64), J, V),
    "swap": (swap, floats(7), floats(7, seed=1), J),
    "add": (at(np.add), floats(7), J, V),
    "add rows": (at(np.add), floats(7, 40), J, floats(90, 40)),
    "add itself": (lambda x, i: np.add.at(x, i, x[i]), floats(7), J),
    "add complex": (at(np.add), floats(7).astype(np.complex128), J, V + 1j),
    "add bytes": (at(np.add), np.zeros(7, np.uint8), J, 77),
    "add fractions to integers": (at(np.add), np.arange(7), J, V * 3),
    "subtract": (at(np.subtract, lambda i: (i, i[::-1])), M, J, V),
    "multiply": (at(np.multiply), floats(7), J, V),
    "maximum": (at(np.maximum), floats(7), J, np.where(V > 2, np.nan, V)),
    "or": (at(np.logical_or), np.zeros(7, bool), J, V > 1.5),
    "xor": (at(np.bitwise_xor), np.arange(7), J, picks(99, 90)),
    "negative": (at(np.negative), floats(7), J),
    "slices": (at(np.add, lambda i: slice(2, 5)), floats(7), J, 1),
    "put": (lambda x, i, v: x.put(i * 11, v[:7], mode="wrap"), M.T, J, V),
    "put along": (lambda x, i, v: np.put_along_axis(x, i, v, 1), M, picks(9, 7, 40), floats(7, 40)),
    "put down": (lambda x, i, v: np.put_along_axis(x, i, v, 0), M, picks(7, 40, 9), 3),
    "putmask": (lambda x, v: np.putmask(x, x > 0, v[:5]), M, V),
    "diagonal": (lambda x, v: np.fill_diagonal(x, v[:2]), M, V),
    "wrapped diagonal": (lambda x: np.fill_diagonal(x, 0, wrap=True), floats(9, 3)),
}
ON_EDGES = np.concatenate([each := np.linspace(-1, 2.1, 32), np.nextafter(each, 9), np.nextafter(each, -9)])
HISTOGRAMS = {
    "plain": (lambda x: np.histogram(x), floats(30, 9)),
    "on the edges": (lambda x: np.histogram(x, 31, (-1, 2.1)), np.append(ON_EDGES, np.nan)),
    "on the edges in float32": (lambda x: np.histogram(x, 31, (-1, 2.1)), ON_EDGES.astype(np.float32)),
    "own edges": (lambda x: np.histogram(x, 31), ON_EDGES[:32].astype(np.float32)),
    "integers": (lambda x: np.histogram(x, 6), picks(100, 300, dtype=np.int8)),
    "one point": (lambda x: np.histogram(x, 3), np.ones(5, np.int32)),
    "empty": (lambda x: np.histogram(x, 3), floats(0)),
    "weights": (lambda x, w: np.histogram(x, 5, (x.min(), 1), True, w * w), V, floats(90, seed=1)),
    "given edges": (lambda x, e: np.histogram(x, e, weights=x), J, np.array([-5, -1, -1, 2.5, 6])),
    "two axes": (lambda x, y: np.histogram2d(x, y, (3, 31), [(-1, 1), (-1, 2.1)]), floats(96), ON_EDGES),
    "density": (lambda x: np.histogramdd(x, 3, density=True), floats(90, 3)),
}
CASES = WRITES | HISTOGRAMS
BUILT = ["few into many", "short rows", "columns", "strided", "halves", "old values", "complex", "swap", "add rows"]
BUILT += ["add bytes", "multiply", "maximum", "put down", "on the edges in float32", "two axes"]


@pytest.mark.parametrize("name", CASES)
def test_meaning(name):
    with interpreting():
        agree(*CASES[name])


@pytest.mark.memory
@pytest.mark.parametrize("name", ["twice", *(pytest.param(x, marks=pytest.mark.thorough) for x in BUILT)])
def test_kernels(name, path):
    agree(*CASES[name])


@pytest.mark.thorough
@pytest.mark.parametrize("size", [11, 700_001])
@pytest.mark.parametrize("function", [put(lambda i: i), at(np.add), at(np.minimum)])
def test_many_values(function, size, path):
    agree(function, floats(size), picks(size, 100_003), floats(100_003), loosen=10)


@pytest.mark.thorough
def test_many_rows(path):
    agree(at(np.add), floats(5000, 67), picks(5000, 3001), floats(3001, 67))
    agree(put(lambda i: i), floats(3, 9001), picks(3, 40), floats(40, 9001))


@pytest.mark.thorough
@pytest.mark.parametrize("function", [bump, at(np.add)])
def test_any_size(function, path):
    def make(size, count):
        return floats(size), picks(size, count), floats(count)

    share_a_kernel(ckw.fuse(function), function, make, (5, 50), (9, 200), (30, 2), (2, 1500))


@pytest.mark.parametrize("function", [bump, twice, at(np.add)])
def test_an_index_out_of_range_changes_nothing(function):
    x = floats(7)
    with interpreting(), pytest.raises(IndexError, match="out of bounds"):
        ckw.fuse(function)(x, np.append(J[1:], 7), V)
    same(x, floats(7))


@pytest.mark.thorough
def test_nor_does_it_in_place(path):
    x = floats(7)
    with pytest.raises(IndexError, match="out of bounds"):
        ckw.fuse(twice)(x, np.append(J[1:], -8), V)
    same(x, floats(7))


@pytest.mark.parametrize("function", [put(lambda i: i), bump, at(np.add), lambda x, i, v: bump(x[1:], i, v) or x[i]])
def test_it_costs_the_elements_written(function):
    with ckw.Context(paths="cpu"):
        assert "MiB" not in ckw.fuse(function).explain(floats(2**20), J, V)


@pytest.mark.thorough
def test_equal_stages_reach_all_of_arrays_that_differ_in_length():
    def function(a, b, i, j):
        a[i] = 1
        b[j] = 1
        return a[i], b[j]

    agree(function, floats(3), floats(200), np.uint8([0, 2]), np.uint8([199, 7]))


def test_a_histogram_takes_its_range_as_numbers():
    def drifting(x, high):
        totals = np.zeros(4, int)
        for step in range(50):
            totals += np.histogram(x, 4, (step * -0.05, high))[0]
        return totals, np.histogram(x, 3, (0, high))

    with interpreting() as traces:
        agree_at_each(drifting, [(V, 1.5), (V, 0.7), (V, 2.0)])
    assert traces.call_count == 1


@pytest.mark.memory
@pytest.mark.thorough
def test_parts_of_a_gpu():
    def function(x, y, i, v):
        x[i] = v
        np.add.at(y, i, v)
        return v[v > 0]

    with ckw.Context(paths="gpu"):
        agree(function, floats(7), floats(7), picks(7, 6500), floats(6500), loosen=10)


def test_mistakes():
    with interpreting():
        agree_at_each(put(lambda i: i), [(floats(7), J, V[:5]), (floats(7), V, V), (floats(0), J, V)])
        agree_at_each(lambda x: np.histogram(x), [(np.append(V, np.inf),), (np.append(V, np.nan),), (V,)])
        agree_at_each(lambda x, e: np.histogram(x, e), [(V, np.float32([0, 2, 1])), (V, np.float32([0, 1, 2]))])


@pytest.mark.parametrize("write", [put(lambda i: i), bump, at(np.add), at(np.maximum)])
def test_gradients(write):
    def loss(x, v):
        write(y := x * 2, J[:9], v)
        return (y**3).sum()

    x, v = floats(7, dtype=float), floats(9, dtype=float)
    with interpreting():
        slopes = ckw.grad(loss, (0, 1))(x, v)
    same(slopes[0], np.array([loss(x + h, v) - loss(x - h, v) for h in np.eye(7) * 1e-6]) / 2e-6, 1e4)
    same(slopes[1], np.array([loss(x, v + h) - loss(x, v - h) for h in np.eye(9) * 1e-6]) / 2e-6, 1e4)


def test_masks_and_scatters_need_no_particular_path():
    def function(x, at):
        return x[x > 0], np.bincount(at, x, 7), np.sort(x).cumsum()

    with ckw.Context(paths="portable"):
        agree(function, floats(300), np.arange(300) % 7, loosen=10)
