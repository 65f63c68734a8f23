"""Stencil chains keep their intermediates in cache, and give what recomputing them gives."""

import numpy as np
import pytest

import ckw
from ckw.fusion.lowering.chains import producers, tilings
from tests.fusion.agree import agree, same, share_a_kernel
from tests.fusion.stencils import CHAINS, blur, harris, image, smooth

QUICK = ("enhance", "rolled")
EVERY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.thorough) for name in CHAINS]


@pytest.fixture
def eager(monkeypatch):
    """A GPU then tiles whatever a CPU does."""
    monkeypatch.setattr(producers, "_LEAST_SAVED", {})


def fused(function):
    return ckw.fuse(lambda x: function(x))


def is_tiled(function, *args):
    return "in cache" in function.explain(*args)


@pytest.mark.parametrize("name", EVERY)
def test_a_chain_is_tiled_and_right(name, path, eager):
    function, shape, dtype = CHAINS[name]
    ours, x = fused(function), image(shape, dtype)
    same(ours(x), function(x))
    assert is_tiled(ours, x)
    assert name == "long" or len(ours.kernels(x)) == 1, ours.explain(x)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["harris", "windows"])
def test_every_way_gives_the_same_bits(name):
    function, shape, dtype = CHAINS[name]
    ours, x = fused(function), image(shape, dtype) / 7
    for way in ("recompute", "store"):
        other = ours.pin(stencils=way)
        assert not is_tiled(other, x)
        np.testing.assert_array_equal(other(x), ours(x))


@pytest.mark.parametrize(("pinned", "message"), [({"stencils": "stor"}, "one of"), ({"tiles0_strips": 0}, "least 1")])
def test_a_pin_that_means_nothing_is_refused(pinned, message):
    function, shape, dtype = CHAINS["harris"]
    with ckw.Context(paths="cpu"), pytest.raises(ckw.ArgumentError, match=message):
        fused(function).pin(**pinned)(image(shape, dtype))


@pytest.mark.memory
@pytest.mark.thorough
@pytest.mark.parametrize("name", ["constant", "wrap", "interleaved", "ring", "both", "enlarged"])
def test_small_tiles_stay_inside_their_arrays(name, path, eager, monkeypatch):
    monkeypatch.setattr(producers, "LEAST_ELEMENTS", 256)
    for limit, value in (("_RING_BYTES", 2**9), ("_BLOCK_BYTES", 2**9), ("_LEAST_RUN", 16), ("_GROUP_ELEMENTS", 256)):
        monkeypatch.setattr(tilings, limit, value)
    function, shape, dtype = CHAINS[name]
    ours, x = fused(function), image((701,) if len(shape) == 1 else (37, 71, *shape[2:]), dtype)
    same(ours(x), function(x))
    assert is_tiled(ours, x)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["blur", "reflect", "constant", "rolled"])
def test_one_chain_serves_other_sizes(name, path, eager):
    function, _, dtype = CHAINS[name]
    ours, sizes = fused(function), [(140, 150), (131, 203), (300, 97), (99, 411)]
    share_a_kernel(ours, function, lambda *shape: [image(shape, dtype)], *sizes)
    for shape in ((3, 3), (4, 500), (500, 5)):
        same(ours(x := image(shape, dtype)), function(x))


@pytest.mark.thorough
def test_an_image_is_filtered_in_place(path):
    def filtered(x):
        x[...] = smooth(smooth(x, "edge"), "edge")

    agree(filtered, image((150, 140), np.int32))


@pytest.mark.thorough
def test_other_layouts_are_tiled(path):
    x = image((300, 280), np.uint16)
    for view in (x.T, x[::-1, ::-1], x[::2, ::2]):
        assert is_tiled(agree(lambda x: blur(x), view), view)


def test_a_chain_has_no_temporaries_and_offers_choices():
    x = image((3, 300, 400), np.float32)
    assert "with 0 B of temporaries" in ckw.fuse(harris).explain(x)
    assert ckw.fuse(harris).emit(x).choices["stencils"] == ("tile", "recompute", "store")


def test_what_is_cheap_small_or_no_stencil_is_not_tiled():
    def turned(x):
        y = x * x + x * 3 - 1
        return y + y.T

    assert not is_tiled(ckw.fuse(blur), image((20, 30), np.uint16))
    assert not is_tiled(ckw.fuse(lambda x: smooth(x, "constant")), image((200, 200), np.int32))
    assert "stencils" not in ckw.fuse(turned).emit(image((200, 200), np.float32)).choices


@pytest.mark.thorough
def test_heavy_work_on_interleaved_bytes_is_right(path):
    def saturated(photo):
        wide = photo.astype(np.int16)
        gray = (38 * wide[..., 0] + 75 * wide[..., 1] + 15 * wide[..., 2]) >> 7
        return np.stack([np.clip(gray + (wide[..., at] - gray) * 5 // 4, 0, 255) for at in range(3)], -1).astype("u1")

    agree(saturated, image((37, 41, 3), np.uint8))
