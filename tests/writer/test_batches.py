"""Stages that are written for a fixed number of rows run for any number."""

import numpy as np
import pytest

import ckw
from tests.support import writer

pytestmark = pytest.mark.memory


def test_each_batch_has_its_own_scratch_and_shared_stages_run_once(path, rng):
    w = writer()
    x, out = (w.tensor(name, ckw.TensorInfo(np.int32, ("a", "b", 6), dynamic_offset=True)) for name in ("x", "out"))
    weights = w.tensor("weights", ckw.TensorInfo(np.int32, 6))
    x, out = w.batches(4, x, out, axes=2)
    doubled, sums = w.scratch(np.int32, 6), w.scratch(np.int32, 4)
    with w.stage("shared"):
        doubled.store(weights.load(0, 6) * 2, 0)
    with w.stage("groups"):
        row, item = w.groups(4), w.items(2)
        sums.store(w.group_reduce("sum", x.load((0, row, item * 3), 3).sum()), row, where=item == 0)
    with w.stage("three_axes"):
        high, low, j = w.grid(2, 2, 2)
        at = (0, high * 2 + low, j * 4)
        out.store(x.load(at, 4) * doubled.load(j * 4, 4) + sums.load(high * 2 + low), at)
    kernel = w.emit()
    assert [len(entry.counts) for entry in kernel.entries] == [0, 2, 3]

    factors = np.arange(6, dtype=np.int32)
    for lead in [(1, 1), (2, 4), (3, 7), (0, 5)]:
        values = rng.integers(-9, 9, (*lead, 6), np.int32)
        guarded = ckw.to_device(np.full(values.size + 12, -1, np.int32))
        result = guarded[6 : 6 + values.size].reshape(values.shape) if values.size else values.copy()
        ckw.launch(kernel, values, result, factors)
        expected = values * 2 * factors + values.sum(-1, keepdims=True)
        np.testing.assert_array_equal(guarded.get(), np.pad(expected.ravel(), 6, constant_values=-1))


def test_padding_loads_as_fill_and_is_not_written():
    w = writer()
    x, out = w.batches(4, *(w.tensor(name, ckw.TensorInfo(np.float32, (None,))) for name in ("x", "out")))
    out.store(ckw.full(4, x.load(0, 4, fill=100).sum()), 0)
    kernel, result = w.emit(), np.zeros(6, np.float32)
    ckw.launch(kernel, np.arange(6, dtype=np.float32), result)
    assert result.tolist() == [6] * 4 + [209] * 2
    with pytest.raises(ckw.RequirementError, match="as many rows"):
        ckw.launch(kernel, np.zeros(5, np.float32), result)


def test_raw_pointers_are_refused():
    w = writer()
    (x,) = w.batches(4, w.tensor("x", ckw.TensorInfo(np.float32, "n")))
    w.raw("{{ x }}[3] = 1;", x=x)
    with pytest.raises(ckw.LimitError, match="last batch"):
        w.emit()
