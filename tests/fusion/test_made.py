"""Arrays that a fused function makes with NumPy, and then writes traced values to."""

import types
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import scipy.signal

import ckw
from ckw.fusion.jit import setting
from tests.fusion.agree import agree, agree_at_each, floats, same
from tests.fusion.interpreted import Interpreted, interpreting

X = floats(6, 8, dtype=np.float64)

MAKERS = {
    "zeros": lambda n, m: np.zeros((n, m)),
    "ones": lambda n, m: np.ones((n, m), np.float32, order="F"),
    "full": lambda n, m: np.full((n, m), 2.5),
    "eye": lambda n, m: np.eye(n, m),
    "arange": lambda n, m: np.arange(n * m, dtype=float).reshape(n, m),
    "linspace": lambda n, m: np.linspace(0, 1, n * m).reshape(m, n).T,
    "mgrid": lambda n, m: np.mgrid[0:n, 0:m][1],
    "mgrid of floats": lambda n, m: np.mgrid[-1 : 1 : n * 1j, 0 : m / 2 : 0.5][0],
    "ogrid": lambda n, m: sum(np.ogrid[:n, 1 : m + 1]) * 1.0,
    "fromfunction": lambda n, m: np.fromfunction(lambda i, j: i * j / n, (n, m)),
    "outer": lambda n, m: np.outer(np.hanning(n), np.hamming(m)),
    "random": lambda n, m: np.random.default_rng(0).normal(size=(n, m)),
    "part": lambda n, m: np.zeros((2 * n, m + 3))[::-2, 2:-1],
    "imag": lambda n, m: np.full((n, m), 1 + 2j).imag,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_an_array_takes_traced_values_and_its_views_see_them(make):
    def function(x):
        out = make(*x.shape)
        row, backwards, flat = out[1], out.T[::-1], out.reshape(-1)
        before = x + out
        out[1:-1, 1:] = x[2:, :-1] * 4
        row += x[0].astype(out.dtype)
        backwards[0, 0] = x.sum()
        return out, row, backwards, flat, before, row.sum()

    with interpreting():
        agree_at_each(function, [[floats(*shape, dtype=np.float64)] for shape in [(6, 8), (5, 9), (7, 4), (70, 80)]])


def _fill(x, out):
    out.fill(x.max())


def _in_place(x, out):
    alias = out
    out += x
    assert alias is out


def _through_flat(x, out):
    out.flat[::5] = x[0, :3]
    out.T.flat[1] = x.flat[9]


def _through_attributes(x, out):
    out.real = x
    out.flat = out[0, :5]


def _by_rows(x, out):
    for row, given in zip(out, x, strict=True):
        row[1:] = given[:-1]


def _ahead_of_an_iterator(x, out):
    for at, value in enumerate(out[0, :-1]):
        out[0, at + 1] = value + x[0, at]


def _at_a_traced_place(x, out):
    out[x[:, 0].argmax(), 2] = 7
    out[x[:, 1].argmin()][3:] = 5


def _in_other_dtypes(x, out):
    halves, pairs = out[1:].view(np.float32), out[:, 2:6].view(complex)
    pairs[1:3] *= x[1:3, :2]
    halves[3, 1::2] = x[0]
    out.view(np.uint8)[0, 7] ^= 128


def _in_steps(x, out):
    out[::5, 1::3] += x[:2, :3]


def _shaped(x, out):
    view = out[:]
    out[0] = x[0]
    view.shape = -1
    view[9] = 3
    assert (view.shape, view.strides, out.T.strides) == ((48,), (8,), (8, 64))


WRITES = [
    *(_fill, _in_place, _through_flat, _through_attributes, _by_rows, _ahead_of_an_iterator, _at_a_traced_place),
    *(_shaped, _in_steps, _in_other_dtypes),
    lambda x, out: np.add(x, 1, out),
    lambda x, out: np.multiply(x, out, out=out, where=x > 0),
    lambda x, out: np.sum(x, axis=0, out=out[2]),
    lambda x, out: np.copyto(out, x[0]),
    lambda x, out: np.copyto(out, 3, where=x > 0),
    lambda x, out: out.__setitem__(x > 0, 2),
    lambda x, out: out.__setitem__((0, slice(2)), [x[0, 0], 2]),
    lambda x, out: x.clip(0, 1, out),
]


@pytest.mark.parametrize("write", WRITES)
def test_each_way_to_write(write):
    def function(x):
        state = types.SimpleNamespace(out=np.arange(48.0).reshape(6, 8))
        write(x, state.out)
        return state.out

    with interpreting():
        agree(function, X)


MADE_FROM_TRACED = [
    lambda x: np.array([x[0, 0], 1, x.sum()]),
    lambda x: np.array([[x[0, 0], 0], (1, x[1, 1])], np.float32),
    lambda x: np.asarray([x[0].astype(np.float32), np.ones(8, np.int8)]),
    lambda x: np.ascontiguousarray([x, x]),
    lambda x: np.array([x[0, 0] > 0, False], ndmin=2),
    lambda x: (np.float32(x.sum()), np.int64(x.max()), x.dtype.type(x[0, 0]), np.bool(x[0, 1]), np.complex64(x)),
    lambda x: np.full((2, 3), x.mean()),
    lambda x: (np.sqrt([x.max(), 2]), np.sum([x[0], x[1]], axis=0), np.max([x.min(), 0.5])),
    lambda x: np.concatenate([[x[0, 0]], [1.0, x[1, 1]]]),
    lambda x: np.pad(np.ones(3), 1, constant_values=x[0, 0]),
    lambda x: (np.hanning(8)[(x > 0) * 3], np.take(np.arange(5), x.argmax(0) % 5), np.eye(6)[x.argmax(0)]),
    lambda x: (np.hanning(8)[x[0].argmax()], np.hanning(8).dot(x[0]), np.arange(8).take(x.argmax(1))),
    lambda x: (np.r_[0, x[0], 1:4, x.sum()], np.r_[x, x], np.r_["-1", x, x], np.r_["0,2", x[0], x[1]]),
    lambda x: (np.c_[x, np.ones(len(x))], np.c_[x[0], x[1].astype(np.float32)], np.c_[x[0, 0], 2]),
    lambda x: (np.fromiter((v * 2 for v in x[0]), "f4", 5), np.array(x.T.flat), np.require(x, "f4", ["C"])),
    lambda x: np.array([at[0] * value for at, value in np.ndenumerate(x[:2, :2])]),
    lambda x: (x.flags.c_contiguous, x.T.flags["C_CONTIGUOUS"], np.isfortran(x.T), np.asarray_chkfinite(x)),
    lambda x: (np.arange(x.argmax()).sum(), np.mgrid[0 : x[0].argmax(), 0:2].sum(), x[0, 1] in x, 3 in x),
    lambda x: (np.resize(x, (5, 11)), x.T.flat[3:20:2], x + x.flat[0]),
]


@pytest.mark.parametrize("function", MADE_FROM_TRACED)
def test_arrays_are_made_from_traced_values(function):
    with interpreting():
        agree(function, X)


def test_memory_that_was_never_written_needs_no_second_trace():
    @ckw.fuse
    def function(x):
        a, b = np.ndarray(x.shape, dtype=x.dtype), np.empty(x.shape)
        a[:], b[:] = x, 2 * x
        return a + b

    with interpreting() as traces:
        same([function(X), function(X)], [3 * X, 3 * X])
    assert traces.call_count == 1


def test_a_table_that_takes_no_traced_value_is_numpys_own():
    def function(x):
        table = np.zeros(8)
        for at in range(8):
            table[at] = at / 7
        return x * np.exp(np.sin(table))

    with interpreting():
        assert ckw.fuse(function)(X).tobytes() == function(X).tobytes()


@pytest.mark.parametrize("finish", [scipy.signal.detrend, lambda table: pd.Series(table).cumsum().to_numpy()])
def test_a_table_from_a_long_loop_can_go_to_another_library(finish):
    def function(x):
        window, table = scipy.signal.windows.hann(2500), np.zeros(2500)
        for at in range(2500):
            table[at] = np.sin(at * window[at])
        return x * finish(table)[-8:]

    with interpreting():
        assert ckw.fuse(function)(X).tobytes() == function(X).tobytes()


def _walk(x, seed):
    rng = np.random.default_rng(seed)
    path, steps = np.empty((40, 8)), rng.normal(size=(40, 8))
    path[0] = x[0] + rng.integers(9) + np.random.RandomState(seed=3).rand(8)
    for t in range(1, 40):
        path[t] = path[t - 1] + steps[t]
    for _ in range(20):
        path[0] += rng.random() * x[1]
    return path


def test_draws_from_a_seed_are_made_once():
    fused = ckw.fuse(_walk)
    with interpreting() as traces:
        same([fused(X, 1), fused(2 * X, 1)], [_walk(X, 1), _walk(2 * X, 1)])
        assert traces.call_count == 1
        same([fused(X, seed) for seed in (2, 3, 1)], [_walk(X, seed) for seed in (2, 3, 1)])


def test_draws_without_a_seed_are_made_on_every_call():
    fused = ckw.fuse(lambda x, seed: x + np.random.default_rng(seed).random(8))
    with interpreting():
        assert (fused(X, None) != fused(X, None)).all()


def test_an_array_that_outlasts_the_call_is_really_written():
    buffer, state = np.zeros(8), types.SimpleNamespace()
    find = eval("lambda: buffer[2:]", {"buffer": buffer})

    @ckw.fuse
    def function(x):
        find()[:] = x[0, 2:]
        made = np.zeros(8)
        state.part = made[4:]
        made[:] = x[1]

    with interpreting():
        function(X)
    same([buffer[2:], state.part], [X[0, 2:], X[1, 4:]])


def test_another_librarys_object_sees_what_is_written_later():
    def function(x):
        made = np.zeros(8)
        series, memory = pd.Series(made, copy=False), memoryview(made)
        made[:] = x[0]
        return x * series.sum() + memory[1]

    with interpreting(), mock.patch.object(setting, "compiled", lambda work, pinned: Interpreted(work)):
        agree(function, X)


def test_a_large_array_of_a_few_boxes_is_not_read(path):
    def function(x):
        out = np.zeros(x.shape, x.dtype)
        out[0], out[:, -1] = 100, np.linspace(0, 1, len(x))
        out[1:-1, 1:-1] += x[2:, 2:]
        return out + np.ones(x.shape, x.dtype)

    x = floats(200, 300)
    bound = agree(function, x, kernels=1).bind(x)
    assert sum(np.size(each) for each in bound.arguments) < 2.1 * x.size


def test_gradients_go_through_a_made_array():
    def loss(x):
        out = np.ones(9)
        out[1:] *= x
        out[0] = x.sum()
        return (out**2).sum()

    with interpreting():
        same(ckw.grad(loss)(X[0]), 2 * X[0] + 2 * X[0].sum())
