"""Values that reach a kernel by a detour: copies posing as outputs, and helpers behind modules and objects."""

import collections
import types

import numpy as np
import pytest

import ckw

SCALE = 2


class Copying:
    def __array__(self, dtype=None, copy=None):
        return np.zeros(2)


@pytest.mark.parametrize("output", [collections.deque([0.0, 0.0]), Copying(), range(2)])
def test_an_output_that_numpy_can_only_copy_is_refused(output):
    with pytest.raises(ckw.ArgumentError, match="read-only or could only be copied"):
        ckw.kernel(lambda w, out: out.store(1, 0))(output)


def scaled(tile):
    return tile * SCALE


class Holder:
    scaled = staticmethod(scaled)


@pytest.mark.parametrize("kind", ["module", "class", "object"])
def test_a_helper_is_watched_wherever_it_is_kept(kind, monkeypatch):
    module = types.ModuleType("helpers")
    module.scaled = scaled
    owner = {"module": module, "class": Holder, "object": Holder()}[kind]
    kernel, x = ckw.kernel(lambda w, x: x.store(owner.scaled(x.load(0)), 0)), np.ones(1)
    kernel(x)
    monkeypatch.setitem(globals(), "SCALE", 3)
    kernel(x)
    assert x == 6


@pytest.mark.slow
def test_a_check_function_does_not_see_the_poison_in_what_stays_unwritten():
    @ckw.kernel
    def interior(w, out, *, VEC=ckw.choice(1, 2)):
        i = w.grid(2 // VEC) * VEC + 1
        out.store(ckw.full(VEC, 9.0), i)

    report = interior.tune(np.zeros(4), mode="rapid", check=np.allclose, work_group=1)
    assert [trial.status for trial in report.trials] == ["ok", "ok"]
