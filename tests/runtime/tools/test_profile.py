"""`profile`. What it counts is exact, and of what it times only the arithmetic is tested."""

import numpy as np
import pytest

import ckw
from ckw.runtime.tools import ceilings, profile
from ckw.runtime.tools.counting import MATRIX

RATES = {"memory": 1e9, "launch": 1e12}


@pytest.fixture
def known_device(monkeypatch):
    monkeypatch.setattr(profile, "ceiling", lambda context, kind: RATES.get(kind, 1e10))


@ckw.kernel
def halvings(w, x, out):
    kept = w.scratch(x.dtype, x.shape)
    with w.stage("[bold]halve"):
        i = w.grid(x.dim(0))
        value = w.var(x.load(i))
        with w.if_(value < 0):
            w.return_()
        with w.while_(lambda: value > 1):
            value *= 0.5
        kept.store(value, i)
    with w.stage("first"):
        out.store(kept.load(1, 4) * 3 + 1, 0)


def test_loops_are_counted_as_they_ran(known_device, path):
    x, out = np.float32([-1, 1, 2, 8, 2.0**100]), np.zeros(4, np.float32)
    found = halvings.profile(x, out)
    assert [(each.name, each.operations, each.bytes, each.limit) for each in found.stages] == [
        ("[bold]halve", 1 + 3 + 100, 20 + 16, "memory"),
        ("first", 8, 16 + 16, "memory"),
    ]
    assert found.stages[0].efficiency == pytest.approx(36 / 1e9 / found.stages[0].seconds)
    assert not out.any()
    assert "[bold]halve" in str(found)
    assert "<pre>" in found._repr_html_()


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_product_has_two_operations_for_each_term(known_device, path, dtype):
    a = np.ones((192, 192), dtype)
    found = ckw.ops.matmul.profile(a, ckw.to_device(a))
    assert 2 * 192**3 <= sum(each.operations for each in found.stages) < 4 * 192**3
    main = max(found.stages, key=lambda each: each.operations)
    assert (main.kind, main.limit) == (np.dtype(dtype).name, "compute")
    axes = found.plot()
    assert main.name in [each.get_text() for each in axes.texts]
    assert axes.get_xscale() == "log"


@pytest.mark.thorough
def test_an_update_in_place_is_left_undone(known_device):
    @ckw.fuse
    def step(x, y):
        x += y

    x = np.ones(4096, np.int32)
    (stage,) = step.profile(x, x.copy()).stages
    assert (stage.bytes, stage.operations, stage.kind) == (3 * x.nbytes, x.size, "int32")
    assert (x == 1).all()


@pytest.mark.thorough
def test_a_complex_number_is_two(known_device):
    z = np.ones(64, np.complex64)
    (stage,) = ckw.fuse(lambda a, b: a + b).profile(z, z.copy()).stages
    assert (stage.bytes, stage.operations, stage.kind) == (3 * z.nbytes, 2 * z.size, "float32")


@pytest.mark.thorough
def test_stages_that_share_a_function_or_are_cached(known_device):
    weights = [ckw.constant(np.ones((64, 64), np.float32)) for _ in range(3)]

    @ckw.fuse
    def layers(x):
        for each in weights:
            x = np.tanh(x @ each)
        return x

    with ckw.Context(paths="cpu"):
        found = layers.profile(np.ones((48, 64), np.float32))
    assert len(found.cached) == len(found.stages) == 3
    assert all(each.operations >= 2 * 48 * 64 * 64 for each in found.stages)


@pytest.mark.thorough
def test_handwritten_source_and_empty_calls(known_device):
    scale = ckw.SourceKernel(
        "kernel void scale(global float *x) { x[get_global_id(0)] *= 2; }",
        "scale",
        arguments={"x": ckw.TensorInfo("float32", "n")},
        updates=["x"],
        grid=lambda x: x.shape,
    )
    found = scale.profile(np.ones(64, np.float32))
    assert (found.stages[0].operations, found.stages[0].bytes) == (None, 512)
    assert "?" in str(found)
    assert any("not drawn" in each.get_text() for each in found.plot().get_legend().texts)
    assert ckw.ops.relu.profile(np.ones(0, np.float32)).seconds < 1e-2
    assert ckw.fuse(lambda x: x).profile(np.ones(3)).seconds < 1e-2


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["memory", "launch", "float32", "uint8"])
def test_the_device_is_measured_once(kind):
    rate = ceilings.ceiling(ckw.context(), kind)
    assert 0 < rate < 1e16  # A loop that the compiler has dropped would be beyond any device.
    assert ceilings.ceiling(ckw.Context(), kind) == rate


@pytest.mark.thorough
def test_the_peak_of_matrix_products():
    assert 0 < ceilings.ceiling(ckw.Context(paths="gpu,nvidia"), MATRIX) < 1e16
