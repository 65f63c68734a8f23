"""Fused functions and operators of bfloat16. Unlike ml_dtypes, they sum in float32."""

import ml_dtypes
import numpy as np
import pytest

import ckw
from tests.fusion.agree import agree, floats, same
from tests.support import BFLOAT16
from tests.traces import count_traces


def test_elementwise_work_with_numbers_is_traced_once(path):
    def function(x, y, scale):
        return np.where(x > y, x * scale + 0.1, np.exp(y)).astype(ml_dtypes.bfloat16) + ml_dtypes.bfloat16(2)

    x, y = floats(5, 37, dtype=BFLOAT16), floats(37, dtype=BFLOAT16)
    traces = count_traces(fused := ckw.fuse(function))
    for scale in map(BFLOAT16.type, (3, 5, 7)):
        same(fused(x, y, scale), function(x, y, scale))
    assert len(traces) == 1


@pytest.mark.thorough
def test_numpy_functions(path):
    def functions(x, y):
        yield from (x.max(0), x.argmax(1), x.mean(0), x.var(0), np.linalg.norm(x), np.clip(x, -0.5, 0.5), x @ y.T)
        yield from (np.dot(x[:, :3], y.T[:3]), np.nan_to_num(x), np.pad(x, 1), np.concatenate([x, y]), x.astype(int))
        yield from (np.zeros(3, BFLOAT16) + x[0, :3], np.round(x), x + np.float16(1), np.full_like(x, 0.1))

    x = floats(4, 40, dtype=BFLOAT16)
    agree(lambda x, y: [*functions(x, y)], x, floats(4, 40, dtype=BFLOAT16, seed=1))
    x[1, 7] = np.nan
    agree(lambda x: (x.max(1), x.argmin(1), np.nan_to_num(x)), x)


@pytest.mark.thorough
def test_sums_are_kept_in_float32():
    assert ckw.fuse(lambda x: x.sum())(np.ones(4096, BFLOAT16)) == 4096


@pytest.mark.thorough
def test_operators_and_gradients(path):
    x, weights = floats(1, 6, 6, 8, dtype=BFLOAT16), floats(8, 3, 3, 8, dtype=BFLOAT16)
    slope = ckw.grad(lambda x: (np.tanh(x) * x).sum())
    calls = [ckw.ops.softmax, ckw.ops.gelu, slope, lambda x: ckw.ops.pool2d(x, "max", 2)]
    for call in [*calls, lambda x: ckw.ops.conv2d(x, weights.astype(x.dtype))]:
        same(call(x), call(x.astype(np.float32)).astype(BFLOAT16))


def test_torch_tensors_are_read_and_written_in_place():
    torch = pytest.importorskip("torch")

    @ckw.fuse
    def accumulate(total, x):
        total += x.T

    total, x = torch.ones(3, 4, dtype=torch.bfloat16), torch.arange(12, dtype=torch.bfloat16).reshape(4, 3)
    for _ in range(3):
        version = total._version
        accumulate(total, x)
        assert total._version > version
    assert torch.equal(total, 1 + 3 * x.T)
    with pytest.raises(ckw.ArgumentError, match="detach"):
        accumulate(total, x.requires_grad_())
