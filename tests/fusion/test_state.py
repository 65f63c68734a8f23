"""Python state that a fused function reads or changes is never stale, and never lost."""

import collections
import types

import numpy as np
import pytest

import ckw
from tests.fusion.agree import agree, floats, same

X = floats(4)


class Slotted:
    __slots__ = ("w",)


class Layer:
    shared = floats(4, seed=1)

    def __init__(self):
        self.scale, self.bias, self.m, self.t = 2.0, None, np.zeros(4, np.float32), 0

    def offset(self):
        return self.shared * 2 + (0 if self.bias is None else self.bias)

    def forward(self, x):
        return x * self.scale + self.offset()

    def step(self, g):
        self.t += 1
        self.m *= 0.9
        self.m += g
        return self.m / (1 - 0.9**self.t)

    def rebind(self, g):
        self.m = self.m + g


def test_every_change_to_what_a_function_reaches_is_seen(monkeypatch):
    layer, slotted, queue, config = Layer(), Slotted(), collections.deque([X + 1]), types.ModuleType("config")
    slotted.w, config.w, extra = X + 2, X + 3, []

    def function(x):
        return layer.forward(x) + slotted.w * 2 + queue[0] * 2 + config.w * 2 + sum(extra)

    fused = agree(function, X)
    for change in (
        lambda: setattr(layer, "scale", 5.0),
        lambda: setattr(layer, "bias", X),
        lambda: monkeypatch.setattr(Layer, "shared", X + 4),
        lambda: Layer.shared.fill(1),
        lambda: setattr(slotted, "w", X + 5),
        lambda: queue[0].fill(2),
        lambda: config.w.fill(3),
        lambda: setattr(config, "w", X),
        lambda: extra.append(X),
    ):
        change()
        same(fused(X), function(X))


def test_a_function_that_changes_its_state_does_so_on_every_call():
    ours, theirs = Layer(), Layer()
    fused = ckw.fuse(ours.step)
    for _ in range(3):
        same(fused(X), theirs.step(X))
    assert ours.t == 3


def test_random_numbers_are_drawn_on_every_call():
    ours, theirs = np.random.default_rng(1), np.random.default_rng(1)
    fused = ckw.fuse(lambda x: x + ours.random(4))
    for _ in range(2):
        same(fused(X), X + theirs.random(4))


def test_a_traced_value_cannot_be_kept():
    def replace(weights):
        weights["w"] = weights["w"] * 2

    def wrap(x):
        layer = Layer()
        layer.m = x * 2
        return layer

    layer, kept = Layer(), []
    for function, argument, words in [
        (layer.rebind, X, "keeping a traced value"),
        (lambda x: kept.append(x.sum()), X, "keeping a traced value in 'kept"),
        (replace, {"w": X}, "keeping a traced value in .weights.w"),
        (wrap, X, "returning arrays in a Layer"),
        (lambda x: setattr(x, "shape", (2, 2)), X, r"setting the \.shape of"),
    ]:
        with pytest.raises(ckw.TraceError, match=words):
            ckw.fuse(function)(argument)
    assert (kept, layer.m.tolist()) == ([], [0] * 4)


def test_stand_ins_pass_for_what_they_stand_for():
    agree(lambda x, n: x * divmod(n, 2)[1] + 1 if isinstance(x, np.ndarray) and isinstance(n, int) else x, X, 3)
    agree(lambda x: x + isinstance(x.sum(), np.floating) + 2 * hasattr(x, "sizes") + 4 * hasattr(x[0], "__len__"), X)
    fused = ckw.fuse(lambda x, rate: x * getattr(rate, "value", rate))
    for rate in (2.0, 3.0):
        same(fused(X, rate), X * rate)
