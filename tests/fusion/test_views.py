"""What is a view, a copy or read-only in NumPy is the same in a fused function. Nothing here needs a kernel."""

import copy

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ckw
from ckw.fusion.tracing.array import Traced

CUBE = np.zeros((4, 4, 4), np.float32)
LAYOUTS = {
    "C": CUBE,
    "F": CUBE.T,
    "permuted": CUBE.transpose(1, 0, 2),
    "reversed": CUBE[::-1],
    "with gaps": np.zeros((4, 4, 8), np.float32)[..., ::2],
    "broadcast": np.broadcast_to(CUBE[0], CUBE.shape),
}

FUNCTIONS = [
    lambda x: [np.einsum(each, x) for each in ("iij->ji", "kji", "...", "ijk->ik")],
    lambda x: [np.einsum("ijk,ikl->lij", x, x), x @ x, x.dot(x), np.tensordot(x, x, 1), np.vecdot(x, x)],
    lambda x: [x.real, x.imag, x.conj(), np.conj(x), +x, np.diff(x, 0), np.diff(x), np.nan_to_num(x), x.round(1)],
    lambda x: [x.ravel(order) for order in "CFA"] + [x.reshape(4, -1, order=order) for order in "CFA"],
    lambda x: [x.flatten(), x.reshape(-1, copy=True), x[:, :1].ravel(), copy.copy(x), np.copy(x).ravel("K")],
    lambda x: [x.astype(dtype, order, copy=False) for dtype in ("f4", "f8") for order in "CFAK"],
    lambda x: [each for order in "CFAK" for each in (x.copy(order), np.zeros_like(x, order=order) + 1)],
    lambda x: [x.squeeze(), np.atleast_2d(x), x[...], x.diagonal(), sliding_window_view(x, 2, 0), np.flip(x)],
    lambda x: [np.broadcast_to(x, x.shape), np.broadcast_to(x.sum(), 3), np.broadcast_arrays(x, x[0])[0]],
    lambda x: [x[x.argmax()], x[:, x.argmax(), 1], x[np.array(0)], x[:, [0, 1]], x[[0], :, [1]], x.take([0, 1], 1)],
    lambda x: [np.concatenate([x, x]), np.stack([x, x], -1), np.pad(x, 1, "edge"), np.roll(x, 1, 0), np.triu(x)],
    lambda x: [x.repeat(1, 0), np.tile(x, 1), np.where(True, 1, x), np.select([x > 0], [x]), x.clip(0), x + x.T],
    lambda x: [x.sum(0), x.std(1, keepdims=True), x.argmax(0), x.sum(())],
]


inside = eval("lambda x: getattr(x, '__dict__', None)")  # With no source, it sees what a stand-in really is.


def describe(each, x):
    """The strides count too, as they decide whether a later reshape is a view."""
    if not (own := inside(each)):
        shares, writeable, steps = (
            np.shares_memory(each, x),
            each.flags.writeable,
            np.divide(each.strides, each.itemsize),
        )
    else:
        shares, writeable, steps = own["storage"] is inside(x)["storage"], own["writeable"], Traced.steps(each)
    return each is x, shares, writeable, [step for step, size in zip(steps, each.shape, strict=True) if size > 1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sharing_and_layout_are_numpys(layout):
    def everything(x):
        return [[describe(each, x) for each in function(x)] for function in FUNCTIONS]

    @ckw.fuse
    def traced(x):
        assert everything(x) == expected

    expected = everything(LAYOUTS[layout])
    traced.bind(LAYOUTS[layout])
