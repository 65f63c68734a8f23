"""What a call may bring, and what makes it trace or build again."""

import dataclasses
import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest

import ckw
from tests.fusion.agree import agree, floats, same

X = floats(5, 7)
BIAS = floats(7)


def builds():
    return ckw.context().stats.builds


def test_scalars_change_without_a_rebuild():
    def step(x, rate, t, *, shift=0.0):
        return x * (rate / (1 - 0.9**t)) + np.sqrt(shift) if rate > 0 else -x

    fused = agree(step, X, 0.5, 1)
    fused(X, 0.5, 1, shift=2.0)
    before = builds()
    for rate, t, shift in [(0.25, 1, 3.0), (3.0, 700, 0.5)]:
        same(fused(X, rate, t, shift=shift), step(X, rate, t, shift=shift))
    assert builds() == before
    same(fused(X, -1.0, 1), -X)


def test_a_number_that_python_needs_gets_a_trace_of_its_own():
    def pick(x, axis, scale):
        return x.sum(axis if isinstance(axis, int) else None) * math.sqrt(scale)

    fused = ckw.fuse(pick)
    for arguments in [(0, 4.0), (1, 4.0), (1, 9.0), (None, 9.0), (0, 4.0)]:
        same(fused(X, *arguments), pick(X, *arguments))


def test_an_int_that_does_not_fit_is_refused_on_any_call():
    add, x = ckw.fuse(np.add), np.uint8([1, 2])
    same(add(x, 200), x + 200)
    with pytest.raises(OverflowError, match="-200"):
        add(x, -200)


def test_captured_arrays_are_read_on_every_call(monkeypatch):
    scale, table = floats(7), {"offset": floats(7, seed=1)}

    def shifted(x):
        return x + BIAS * 2

    def function(x, i):
        return shifted(x) * np.exp(scale) + table["offset"][i]

    i = np.array([2])
    fused = agree(function, X, i)
    before = builds()
    scale[:] = 1
    same(fused(X, i), function(X, i))
    table["offset"] = floats(7, seed=2)
    same(fused(X, i), function(X, i))
    monkeypatch.setitem(globals(), "BIAS", floats(7, seed=3))
    same(fused(X, i), function(X, i))
    assert builds() == before


def test_a_captured_array_whose_values_python_needs_is_checked_on_every_call():
    mask = np.array([True, False, True, False, False])

    def function(x):
        return x[mask] * int(mask.sum())

    fused = agree(function, X)
    mask[1] = True
    same(fused(X), function(X))


def test_an_array_that_the_function_changes_keeps_the_values_it_was_used_with():
    def function(x):
        weights = np.ones(7, np.float32)
        first = x * weights
        weights[0] = 5
        return first + x * weights

    agree(function, X)


def test_methods_see_their_objects_arrays():
    class Layer:
        def __init__(self):
            self.weights = floats(7)

        @ckw.fuse
        def __call__(self, x):
            self.weights[0] += 1
            return x * (self.weights + 1)

    layer = Layer()
    for _ in range(2):
        same(layer(X), X * (layer.weights + 1))
        layer.weights = layer.weights * 2
    assert layer.weights[0] == ((floats(7)[0] + 1) * 2 + 1) * 2


def test_arguments_and_results_may_be_nested():
    @dataclasses.dataclass
    class Pair:
        weight: np.ndarray
        gain: float

    @ckw.fuse
    def function(pair, more, axes):
        return {"sum": (pair.weight * pair.gain + more["x"][0]).sum(axes), "rest": (pair.gain + 1, "text", None)}

    found = function(Pair(X, 2.0), {"x": [X]}, (0,))
    same(found["sum"], (X * 3).sum(0))
    assert found["rest"] == (3.0, "text", None)


def test_results_are_the_kind_that_went_in():
    fused = ckw.fuse(lambda x, bias: (x.T + bias[:, None], x.sum()))
    moved, total = fused(ckw.to_device(X), BIAS)
    same(moved.get(), X.T + BIAS[:, None])
    same(total.get()[()], X.sum())
    same(fused(X, ckw.constant(BIAS))[0], X.T + BIAS[:, None])


def test_fused_functions_nest_into_one_kernel():
    inner = ckw.fuse(lambda x: x * BIAS)
    agree(lambda x: inner(x + 1) - inner(x), X, kernels=1)


def test_a_traced_array_cannot_outlive_its_call():
    queue = SimpleQueue()
    ckw.fuse(lambda x: queue.put(x))(X)
    leaked = [queue.get()]
    with pytest.raises(ckw.TraceError, match="after its fused function has returned"):
        leaked[0] + 1
    with pytest.raises(ckw.TraceError, match="another call"):
        ckw.fuse(lambda x: x + queue.get())(queue.put(leaked[0]) or X)


def test_threads_share_a_function():
    fused = ckw.fuse(np.multiply)
    with ThreadPoolExecutor(8) as pool:
        found = [*pool.map(lambda k: fused(X, float(k)), range(32))]
    same(found, [X * k for k in range(32)])


def test_kernels_lists_one_source_for_each_launch():
    fused, x = ckw.fuse(lambda x: x - x.mean()), floats(300, 400)
    kernels, before = fused.kernels(x), ckw.context().stats.launches
    fused(x)
    assert ckw.context().stats.launches - before == len(kernels) == fused.source(x).count("kernel void")
    assert [each.source.count("kernel void") for each in kernels] == [1] * len(kernels)


def test_source_needs_no_driver_and_is_the_same_in_every_process():
    script = """if True:
        import sys, numpy as np, ckw
        f = ckw.fuse(lambda x, i: (np.pad(x, 1, "reflect")[i] - x.var()).sum(0))
        print(f.source(ckw.TensorInfo("f4", (300, 400)), ckw.TensorInfo("i4", (9,))))
        assert "pyopencl" not in sys.modules
    """
    first, second = (subprocess.check_output([sys.executable, "-c", script]) for _ in range(2))
    assert first == second
    assert b"kernel void" in first


def test_an_export_has_the_captured_arrays(tmp_path):
    bias = floats(7)

    def scaled(x, gain):
        return x * gain + bias

    paths = ckw.fuse(scaled).export(tmp_path, X, 2.0)
    np.testing.assert_array_equal(np.fromfile(tmp_path / "bias.bin", np.float32), bias)
    manifest = json.loads(next(each for each in paths if each.suffix == ".json").read_text())
    assert [each["name"] for each in manifest["arguments"]] == ["x", "bias", "out", "gain"]


def test_tuning_leaves_the_arguments_alone_and_is_then_used():
    def bump(x):
        x += 1

    fused, x = ckw.fuse(bump), np.zeros(1000, np.float32)
    report = fused.tune(x, mode="rapid", budget=1)
    assert not x.any()
    assert ckw.fuse(bump).source(x) == fused.pin(map0_width=report.best["map0_width"]).source(x)
    fused(x)
    assert (x == 1).all()


def test_a_slice_is_a_constant():
    fused, x = ckw.fuse(lambda x, part: x[part] * 2), np.arange(5)
    assert [fused(x, part).tolist() for part in (slice(2), slice(3, None))] == [[0, 2], [6, 8]]
