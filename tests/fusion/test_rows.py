"""Calls that differ only in their number of rows share a kernel, and only if that gives the same results."""

import numpy as np
import pytest

import ckw
from ckw import ops
from ckw.fusion.jit import kernels
from tests.fusion.agree import floats, same

WEIGHTS, FILTERS = floats(40, 24), floats(5, 3, 3, 4)
FACTOR = 2


@pytest.fixture
def sharing_at_once(monkeypatch):
    monkeypatch.setattr(kernels, "FOLDED_SHAPES", 0)


def builds(fused, function, shapes):
    """How many kernels these calls took. Each must be right."""
    stats = ckw.context().stats
    count = 0
    for shape in shapes:
        ours, theirs, before = floats(*shape), floats(*shape), stats.builds
        got = fused(ours)
        count += stats.builds - before
        same((got, ours), (function(theirs), theirs))
    return count


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def update(x):
    x[:, 3:] += x[:, :-3]


def turned(x):
    return np.concatenate([x.T[::-1], x.T[:2] * 2]).argmax(0), np.pad(x, ((0, 0), (2, 1)), "reflect")


@pytest.mark.memory
@pytest.mark.parametrize("function", [softmax, update, turned, lambda x: np.maximum(x @ WEIGHTS, 0)])
def test_one_kernel_serves_any_number_of_rows(function, path, sharing_at_once):
    assert builds(ckw.fuse(function), function, [(2, 40), (64, 40), (67, 40)]) == 1


def test_several_axes_can_pick_a_row(sharing_at_once):
    assert builds(ckw.fuse(softmax), softmax, [(3, 50, 33), (1, 7, 33), (90, 2, 33)]) == 1


def test_layers_take_any_batch(path, sharing_at_once):
    def layers(x):
        return ops.pool2d(ops.conv2d(x, FILTERS, padding=1), "max", 2)

    fused, x = ckw.fuse(layers), floats(40, 8, 8, 4)
    reference = ops.conv2d(x.astype(np.float64), FILTERS, padding=1, implementation="definition")
    reference = reference.reshape(40, 4, 2, 4, 2, 5).max((2, 4)).astype(np.float32)
    before = ckw.context().stats.builds
    for count in (2, 17, 33):
        same(fused(x[:count]), reference[:count])
    assert ckw.context().stats.builds == before + 1


MIXING = {
    "a count in Python": lambda x: x / len(x),
    "a branch on the count": lambda x: x + 1 if len(x) > 5 else x - 1,
    "a sum over rows": lambda x: x - x.mean(0),
    "reversed rows": lambda x: x[::-1] * 1,
    "the first row": lambda x: x - x[0],
    "the row's number": lambda x: np.triu(x),
    "all pairs": lambda x: x @ x.T,
    "a slice of the rows": lambda x: x[:4] * 2,
}


@pytest.mark.parametrize("function", MIXING.values(), ids=MIXING)
def test_work_that_tells_rows_apart_is_not_shared(function, sharing_at_once):
    assert builds(ckw.fuse(function), function, [(3, 6), (6, 6)]) == 2
    with pytest.raises(ckw.ArgumentError, match="cannot have the dynamic leading axes"):
        ckw.fuse(function).source(ckw.TensorInfo(np.float32, ("rows", 6)))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, s: x + np.full(6, len(x)), "depends on their sizes"),
        (lambda x, s: x * (s / len(x)), "depends on their sizes"),
        (lambda x, s: x[-(10**8) :] + 1, "does not start with those axes"),
        (lambda x, s: x + np.arange(len(x))[:, None], "an array of its own"),
    ],
)
def test_what_python_took_from_a_dynamic_size_is_noticed(function, reason):
    with pytest.raises(ckw.ArgumentError, match=reason):
        ckw.fuse(function).source(ckw.TensorInfo(np.float32, ("rows", 6)), 2.0)


def test_the_first_shapes_and_busy_ones_get_kernels_of_their_own(monkeypatch):
    def function(x):
        return x * 3 - 1

    monkeypatch.setattr(kernels, "FOLDED_SHAPES", 2)
    fused = ckw.fuse(function)
    assert [builds(fused, function, [(count,)]) for count in (11, 12, 13, 14, 15, 11)] == [1, 1, 1, 0, 0, 0]
    assert builds(fused.pin(), function, [(17,), (18,)]) == 2
    monkeypatch.setattr(kernels, "BUILD_SECONDS", 1e-7)
    assert builds(fused, function, [(16,)] * 3) == 1


def test_a_tuned_shape_keeps_its_own_kernel(sharing_at_once):
    fused, x = ckw.fuse(lambda x: x * 5 + 2), floats(300)
    fused.tune(x, mode="rapid", budget=0.01)
    fused(floats(301))
    fused(x)
    shared, own = (variants[0].launcher.current.function for variants in fused._variants.values())
    assert (shared.is_tuned(x, x.copy()), own.is_tuned(x, x.copy())) == (False, True)


def test_a_rebound_helper_is_noticed(sharing_at_once, monkeypatch):
    def scaled(tile):
        return tile * FACTOR

    fused = ckw.fuse(lambda x: ckw.apply(scaled, x))
    assert fused(np.ones(5)).tolist() == [2] * 5
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert fused(np.ones(6)).tolist() == [3] * 6


def test_described_axes_become_parameters():
    fused = ckw.fuse(lambda x, y, scale: (x + y).sum(-1) * scale)
    kernel = fused.emit(ckw.TensorInfo("f4", (2, "n", 8)), ckw.TensorInfo("f4", (2, None, 1)), 2.0)
    x, y, out = floats(2, 9, 8), floats(2, 9, 1), np.empty((2, 9), np.float32)
    ckw.launch(kernel, x, y, out, 0.5)
    same(out, (x + y).sum(-1) * np.float32(0.5))
    with pytest.raises(ckw.ArgumentError, match="differ in axis 0"):
        fused.source(ckw.TensorInfo("f4", ("n", 8)), ckw.TensorInfo("f4", ("m", 8)), 2.0)
    with pytest.raises(ckw.ArgumentError, match="dynamic stride"):
        fused.source(ckw.TensorInfo("f4", (3, 8), strided=True), ckw.TensorInfo("f4", (3, 8)), 2.0)
    product = ckw.fuse(lambda x: np.einsum("nk,kj->nj", x[..., ::-1], WEIGHTS) * np.float32([1]))
    assert "x_dim0" in product.source(ckw.TensorInfo("f4", ("n", 40)))
