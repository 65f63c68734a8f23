"""The methods of a fused function whose steps Python drives."""

import json

import numpy as np
import pytest

import ckw
from ckw.fusion.jit.driving import costs
from tests.fusion.agree import floats, same

thorough = pytest.mark.thorough


@pytest.fixture(autouse=True)
def _without_teams(monkeypatch):
    """A team would keep these loops inside a kernel."""
    monkeypatch.setattr(costs, "most_members", lambda target: 1)


def diffuse(u, steps):
    for _ in range(steps):
        u = np.tanh(u + np.roll(u, 1, 0) / 4) + np.exp(-(np.roll(u, 1, 1) ** 2)) / 8
    return u


def until_flat(u):
    while np.ptp(u) > 0.5:
        u = (u + np.roll(u, 1, 0) + np.roll(u, 3, 1) + u.mean()) / 4
    return u


def solve(a, b):
    x = np.linalg.solve(a + np.eye(len(a)) * 50, b)
    return x[x > 0] * 2


LARGE = floats(1000, 1000)


def test_explain_says_what_drives_each_loop():
    fused = ckw.fuse(diffuse)
    assert "40 times: inside the kernel" in fused.explain(floats(8, 8), 40).replace("steps times", "40 times")
    assert "times: repeated launches\n" in (text := fused.explain(LARGE, 40))
    assert "swap the memory of 2 arrays" in text
    assert "if a condition holds, read back from the device:" in ckw.fuse(until_flat).explain(LARGE)
    assert "call np.linalg.solve on the host" in ckw.fuse(solve).explain(floats(9, 9), floats(9))


def test_source_and_kernels_are_those_of_the_parts():
    fused, described = ckw.fuse(solve), (ckw.TensorInfo("float32", (9, 9)), ckw.TensorInfo("float32", 9))
    assert fused.source(*described).count("kernel void") == len(fused.kernels(*described)) > 1
    assert len(ckw.fuse(diffuse).kernels(LARGE, 4000)) == 3  # A copy, four rounds at once, and the odd rounds.


@pytest.mark.parametrize("method", ["emit", "bind", "debug"])
def test_what_needs_one_kernel_says_why_there_is_none(method):
    with pytest.raises(ckw.ArgumentError, match=r"cannot be one kernel, because it calls np\.linalg\.solve"):
        getattr(ckw.fuse(solve), method)(floats(9, 9), floats(9))


@thorough
def test_one_kernel_is_unrolled_where_its_loop_would_be_launches(tmp_path):
    fused, expected = ckw.fuse(diffuse), diffuse(LARGE, 20)
    assert len(fused.pin(stencils="recompute").emit(LARGE, 20).entries) == 20
    bound = fused.bind(LARGE, 20)
    bound.function(*bound.arguments)
    same(bound.outputs[0], expected)
    (manifest,) = [each for each in ckw.fuse(until_flat).export(tmp_path, LARGE) if each.suffix == ".json"]
    assert json.loads(manifest.read_text())
    choices = {name: values[-1] for name, values in [*fused.emit(LARGE, 20).choices.items()][:1]}
    same(fused.pin(**choices)(LARGE, 20), expected)


@thorough
def test_tuning_goes_part_by_part_and_calls_use_it(tmp_path):
    fused, u = ckw.fuse(diffuse), LARGE.copy()
    with ckw.Context(cache_dir=tmp_path):
        report = fused.tune(u, 20, mode="rapid", budget=2)
        same(u, LARGE)
        assert all(name.startswith("part") for name in report.best.keys())  # noqa: SIM118
        assert report.best.seconds <= report.default.seconds
        assert fused.tune(u, 20, mode="rapid", budget=0.1).best.seconds
        same(fused(u, 20), expected := diffuse(LARGE, 20))
    same(fused.pin(**report.trials[-1])(u, 20), expected)
    with pytest.raises(ckw.ArgumentError, match="no choice named 'part7"):
        fused.pin(**{"part7.map0.VEC": 1})(u, 20)


@thorough
def test_a_profile_counts_each_launch():
    def function(u):
        v = u
        for _ in range(20):
            v = np.tanh(v.T) + np.exp(-(v**2)) / 8
        u[...] = v

    stages = ckw.fuse(function).profile(u := LARGE.copy()).stages
    same(u, LARGE)
    (repeated,) = [each for each in stages if each.name.endswith(" x20")]
    assert repeated.bytes == 20 * 2 * LARGE.nbytes


@thorough
def test_debug_and_check():
    def function(x, at):
        for i in range(1, len(x)):
            total = x[i - 1] + x[at[i]]
            x[i] = total / 2

    x, at = floats(20), np.arange(20) // 2
    assert len(ckw.fuse(function).debug(x, at).values("total")) >= 19
    assert ckw.testing.check(ckw.fuse(function), x, at, reference=function, budget=0.1, paths="cpu").configurations
    same(x, floats(20))
