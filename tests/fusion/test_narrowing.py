"""Products of which only some rows are read."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import ckw
from ckw.fusion.graph import MicroOp, postorder
from ckw.fusion.jit import fused
from ckw.fusion.lowering.narrowing import narrowed
from tests.fusion.agree import agree_at_each, floats
from tests.fusion.interpreted import Interpreted


def block(x, w):
    y = x @ w
    return x + np.tanh((y - y.mean(-1, keepdims=True)) * np.arange(len(y), dtype=np.float32)[:, None]) @ w


# Each with the rows that its products keep of 20.
CASES = {
    "last": (lambda x, w: block(x, w)[-1], [1, 1]),
    "some": (lambda x, w: block(x, w)[2:5, 1:3], [3, 3]),
    "backwards": (lambda x, w: block(x, w)[6:1:-2], [5, 5]),
    "transposed": (lambda x, w: block(x, w).T[:, -2:], [2, 2]),
    "stacked": (lambda x, w: (np.stack([x, -x]) @ w)[:, -1], [1]),
    "by a stack": (lambda x, w: (x[None] @ np.stack([w, -w]))[1, 3], [1]),
    "two parts": (lambda x, w: (y := x @ w)[0] + y[-1], [20]),
    "also whole": (lambda x, w: ((y := x @ w), (y @ w)[4]), [1, 20]),
    "mixed rows": (lambda x, w: (((y := x @ w) - y.max(0)) @ w)[1], [1, 20]),
    "right operand": (lambda x, w: (w @ (x @ w).T)[2], [1, 20]),
    "padded": (lambda x, w: np.pad(x @ w, 2)[1:4], [20]),
    "gathered": (lambda x, w: (x @ w)[np.array([7, 1, 3])][:1], [20]),
    "joined": (lambda x, w: (np.concatenate([x @ w, x]) @ w)[-3], [1, 20]),
}


def calls(*lengths):
    return [(floats(rows, 8), floats(8, 8) / 4) for rows in lengths]


@pytest.mark.parametrize("name", CASES)
def test_only_rows_that_are_read_are_computed(name):
    (function, rows), found = CASES[name], []

    def interpreted(work, pinned):
        found.append(results := tuple(narrowed(work.results)))
        return Interpreted(replace(work, results=results))

    with mock.patch.object(fused, "compiled", side_effect=interpreted):
        agree_at_each(function, calls(20, 13, 9, 30, 2, 1))
    assert sorted(node.shape[-2] for node in postorder(found[0]) if node.op is MicroOp.CALL) == rows


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["last", "backwards", "stacked"])
def test_kernels_agree(name, path):
    agree_at_each(CASES[name][0], calls(20, 13, 30))


def test_a_quantized_product_is_narrowed_too():
    text = ckw.fuse(lambda x, w: (x @ w)[-1]).explain(floats(40, 64), ckw.quantize(floats(64, 96)))
    assert "result 1 x 96" in text
