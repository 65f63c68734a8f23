"""Wherever a function keeps its state, a change is seen by the next call, and no change costs no trace."""

import copy
import dataclasses
import gc
import pickle
import time
import weakref

import numpy as np
import pytest

import ckw
from tests.runtime.guards.places import PLACES
from tests.traces import count_traces

X = np.ones(4)


def as_fused(read):
    function = ckw.fuse(lambda x: x * read())
    return function, lambda: function(X)[0]


def as_kernel(read):
    function, out = ckw.kernel(lambda w, out: out.store(read(), 0)), np.zeros(1)
    return function, lambda: function(out) or out[0]


@pytest.mark.parametrize("wrap", [as_fused, as_kernel])
@pytest.mark.parametrize("name", PLACES)
def test_a_change_is_seen(name, wrap):
    make, provable = PLACES[name]
    read, change = make()
    function, call = wrap(read)
    traces = count_traces(function)
    assert [call(), call(), len(traces)] == [2, 2, 1 if provable else 2]
    assert any("traced again" in each for each in ckw.context().advisories) != provable
    for value in (3.0, 2.0, 3.0):
        change(value)
        assert call() == value


def draws():
    generator = np.random.default_rng()
    yield lambda: generator.normal()
    yield lambda: np.random.default_rng().normal()
    yield lambda: np.random.rand()
    yield lambda: time.time()
    yield lambda: pytest.importorskip("scipy.stats").norm.rvs()
    yield lambda: pytest.importorskip("torch").randn(1).item()


@pytest.mark.parametrize("draw", list(draws()))
def test_what_is_new_each_time_is_new_in_each_call_and_needs_no_more_builds(draw):
    call, stats = as_fused(draw)[1], ckw.context().stats
    values, builds = [call(), call()], stats.builds
    values += [call() for _ in range(5)]
    assert (len(set(values)), stats.builds) == (7, builds)


def test_a_kernel_draws_anew():
    call = as_kernel(lambda: time.time_ns() % 2**50)[1]
    assert call() != call()


def test_the_advisory_names_the_cause():
    as_fused(lambda: time.time())[1]()
    assert any("because it calls time.time" in each for each in ckw.context().advisories)


class Model:
    def __init__(self):
        self.w = np.full(4, 2.0)
        self.fast, self.grad = ckw.fuse(self.forward), ckw.grad(self.loss)

    def forward(self, x):
        return x * self.w

    def loss(self, x):
        return self.fast(x).sum()

    @ckw.fuse
    def decorated(self, x):
        return x * self.w


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_uses_its_own_weights(duplicate):
    def results(model):
        return [each(X)[0] for each in (model.fast, model.grad, model.decorated)]

    model = Model()
    assert results(model) == [2] * 3
    other = duplicate(model)
    other.w[:] = 5
    model.w[:] = 3
    assert (results(model), results(other)) == ([3] * 3, [5] * 3)


def test_discarded_instances_are_freed():
    model = Model()
    for call in (model.fast, model.grad, model.decorated):
        call(X), call(X)
    references = weakref.ref(model), weakref.ref(model.w)
    del model, call
    gc.collect()
    assert [each() for each in references] == [None, None]


@ckw.kernel
def fill(w, out, *, value=1):
    out.store(value, 0)


@ckw.fuse
def square(x):
    return (x * x).sum()


def test_kernels_and_gradients_pickle():
    out = np.zeros(1)
    for kernel, value in ((fill, 1), (fill.pin(value=2), 2), (ckw.kernel(fill.__wrapped__), 1)):
        pickle.loads(pickle.dumps(kernel))(out)
        assert out[0] == value
    assert pickle.loads(pickle.dumps(ckw.grad(square)))(X).tolist() == [2] * 4
    assert pickle.loads(pickle.dumps(square.pin()))(X) == 4
    assert pickle.loads(pickle.dumps(ckw.ops.relu)) is ckw.ops.relu


def test_an_argument_has_the_attributes_that_it_gave_itself():
    @dataclasses.dataclass
    class Settings:
        half: float

        def __post_init__(self):
            self.value = self.half * 2

    fused, settings = ckw.fuse(lambda x, settings: x * settings.value), Settings(1.0)
    assert [fused(X, each)[0] for each in (settings, Settings(1.5))] == [2, 3]
    settings.value = 7.0
    assert fused(X, settings)[0] == 7


def test_a_body_that_uses_a_captured_mask_runs_once(capsys):
    mask = np.array([True, False, True, False])

    @ckw.fuse
    def masked(x):
        print("ran")
        return x[mask]

    assert [len(masked(X)), len(masked(X)), capsys.readouterr().out] == [2, 2, "ran\n"]


@pytest.mark.parametrize("order", [(0, 2, 0, 4), (2, 0, 2)])
def test_an_error_that_is_caught_is_caught_only_for_the_numbers_that_raise_it(order):
    def safely(x, n):
        try:
            factor = 1 / n
        except ZeroDivisionError:
            factor = 3.0
        return x * factor

    fused = ckw.fuse(safely)
    assert [fused(X, n)[0] for n in order] == [safely(X, n)[0] for n in order]


def test_ints_of_any_length_and_an_omitted_default_share_a_trace():
    @ckw.kernel
    def store(w, out, value, more=1):
        out.store(value + more, 0)

    fused, out = ckw.fuse(lambda x, n, more=1: x * n + more), np.zeros(1, np.int64)
    traces = count_traces(store), count_traces(fused)
    for bits in range(50):
        store(out, 2**bits)
        assert out[0] == fused(X, 2**bits)[0] == 2**bits + 1
    assert [*map(len, traces)] == [1, 1]


def test_an_array_that_is_never_read_is_never_touched():
    model = Model()
    model.vast = np.broadcast_to(0.0, 2**50)
    assert [model.decorated(X)[0], model.fast(X)[0]] == [2, 2]
