"""Every code shape, on awkward sizes, with its choices varied and with a small device's limits."""

import dataclasses

import numpy as np
import pytest

import ckw
from ckw.fusion.lowering import schedule
from tests.fusion.agree import agree, floats, same


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x, gain):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain


def centre_in_place(x, means):
    means += x.mean(1)
    x -= means[:, None]


def smooth(u):
    out = u.copy()
    out[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
    return out


# A function, its shapes, and how many kernels it takes.
SMALL = {
    "elementwise": (lambda a, b: np.exp(a + b), [(5, 37), (37,)], 1),
    "ragged rows": (lambda a, b: np.exp(a + b), [(3, 263), (263,)], 1),
    "ragged rows in place": (lambda a, b: a.__iadd__(b), [(3, 131), (131,)], 1),
    "softmax": (softmax, [(17, 150)], 1),
    "softmax of three": (softmax, [(70, 3)], 1),
    "layer norm": (layer_norm, [(3, 67), (67,)], 1),
    "in place": (centre_in_place, [(5, 70), (5,)], 1),
    "transposed": (lambda a, b: a + b.T, [(35, 41), (41, 35)], 1),
    "stencil": (smooth, [(6, 70)], 1),
    "wide stencil": (smooth, [(4, 140)], 1),
    "distances": (lambda a, b: np.sqrt(((a[:, None] - b) ** 2).sum(-1)), [(9, 45), (7, 45)], 1),
    "product": (lambda a, b: np.einsum("ij,jk", a, b), [(9, 11), (11, 37)], 1),
    "colours": (lambda x, w: (x[..., ::-1] * w).copy(), [(5, 13, 3), (3,)], 1),
}
LARGE = {
    "column sum": (lambda x: x.sum(0), [(331, 1103)], None),
    "squared error": (lambda a, b: ((a - b) ** 2).sum(), [(331, 1103)] * 2, 2),
    "channel statistics": (lambda x: (x.mean((0, 1)), x.max((0, 1))), [(331, 211, 3)], 2),
    "outer axes": (lambda x: x.sum((0, 2)), [(101, 3, 1103)], None),
    "packed distances": (SMALL["distances"][0], [(203, 45), (131, 45)], 2),
    "nearest": (lambda a, b: ((a[:, None] - b) ** 2).sum(-1).min(1), [(2111, 6), (2003, 6)], None),
    "long softmax": (softmax, [(37, 20_011)], 1),
}


def arguments(shapes):
    return [floats(*shape, seed=at) for at, shape in enumerate(shapes)]


@pytest.mark.thorough
@pytest.mark.memory
@pytest.mark.parametrize("name", SMALL)
def test_small(path, name):
    function, shapes, kernels = SMALL[name]
    agree(function, *arguments(shapes), kernels=kernels)


@pytest.mark.thorough
@pytest.mark.parametrize("name", LARGE)
def test_large(path, name):
    function, shapes, kernels = LARGE[name]
    agree(function, *arguments(shapes), kernels=kernels, loosen=5)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "transposed", "distances", "column sum"])
def test_other_choices(path, name):
    function, shapes, _ = (SMALL | LARGE)[name]
    fused, arrays = ckw.fuse(function), arguments(shapes)
    choices = [*fused.emit(*arrays).choices.items()][:2]
    assert any(len(values) > 1 for _, values in choices)
    for at in (1, -1):
        pinned = fused.pin(**{name: values[at % len(values)] for name, values in choices})
        same(pinned(*arrays), function(*arrays), 5)


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{"max_items": 1}, {"max_items": 16, "local_bytes": 512}])
@pytest.mark.parametrize("name", ["softmax", "transposed"])
def test_a_small_gpu(limits, name):
    function, shapes, _ = SMALL[name]
    with ckw.Context(paths="gpu") as context:
        context.target = dataclasses.replace(context.target, **limits)
        agree(function, *arguments(shapes))


@pytest.mark.slow
@pytest.mark.parametrize("function", [smooth, softmax, lambda x: x.T.copy()])
def test_outputs_larger_than_the_caches(function):
    with ckw.Context(paths="cpu"):
        agree(function, floats(2063, 2053))


@pytest.mark.memory
@pytest.mark.parametrize(("mode", "channels"), [("edge", (3,)), ("constant", (2,)), ("wrap", ())])
def test_a_border_runs_apart_from_the_interior(mode, channels, monkeypatch):
    def blur(x):
        padded = np.pad(x, [(1, 1), (2, 1), *[(0, 0)] * len(channels)], mode)
        return padded[:-2, :-3] + 2 * padded[1:-1, 2:-1] + 3 * padded[2:, 3:]

    monkeypatch.setattr(schedule, "_LEAST_BORDERED", 0)
    with ckw.Context(paths="cpu"):
        agree(blur, floats(4, 41, *channels), kernels=3)


def test_many_long_pieces_are_joined_in_one_kernel():
    agree(lambda x: np.concatenate([row * 2 for row in x]), floats(9, 20_011), kernels=1)


@pytest.mark.memory
def test_a_write_with_a_long_step_touches_only_its_elements():
    def sparse(u):
        u[1::16, 3::-2] += 1
        u[33:8:-8, 1] = 7

    assert "writes  u (60 B)" in agree(sparse, floats(40, 4)).explain(floats(40, 4))


@pytest.mark.parametrize(
    ("subscripts", "shapes", "tiled"),
    [
        ("bqd,kbd->qkb", [(2, 17, 19), (21, 2, 19)], True),
        ("iajc,cjk->aki", [(4, 5, 3, 6), (6, 3, 16)], True),
        ("ij,jk->k", [(17, 19), (19, 21)], False),
        ("iij,jk", [(17, 17, 19), (19, 21)], False),
        ("bij,bjk->bik", [(1, 17, 19), (2, 19, 21)], False),
    ],
)
def test_sums_that_are_matrix_products_use_the_operator(subscripts, shapes, tiled):
    fused = agree(lambda a, b: np.einsum(subscripts, a, b), *arguments(shapes))
    assert ("operator result" in fused.explain(*arguments(shapes))) == tiled


def test_windows_are_not_stored_for_a_product():
    def convolve(x, w):
        return np.tensordot(np.lib.stride_tricks.sliding_window_view(x, (4, 4)), w, 2)

    agree(convolve, floats(20, 21), floats(4, 4, 16), kernels=1)
