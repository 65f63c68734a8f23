"""A quick part of PyTorch's operator samples. `opinfo.py` runs them all."""

import pytest
import torch

from tests.fusion.interpreted import interpreting
from tests.pytorch import opinfo

pytestmark = pytest.mark.filterwarnings("ignore")

LAYERS = (
    "adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d avg_pool3d batch_norm conv1d conv2d conv3d conv_transpose2d "
    "cross_entropy embedding gelu group_norm interpolate.bilinear layer_norm max_pool2d pad.constant pad.reflect "
    "scaled_dot_product_attention"
)
OTHERS = (
    "addmm amax arange argmax cat clamp cumsum diagonal_scatter div.floor_rounding div.trunc_rounding gather "
    "index_put index_select max.reduction_with_dim pow remainder roll scatter_reduce.mean slice_scatter softmax sort "
    "topk unfold_copy var_mean"
)
NAMES = [*(f"nn.functional.{name}" for name in LAYERS.split()), *OTHERS.split()]


def assert_on_ckw(name, dtype, most, **options):
    operator = opinfo.OPERATORS[name]
    outcomes = [opinfo.check(operator, each, **options) for each in opinfo.samples(operator, dtype, most)]
    assert [each.message for each in outcomes if each.kind == "wrong"] == []
    assert "ckw" in [each.kind for each in outcomes]


@pytest.mark.parametrize("name", NAMES)
def test_built(name):
    assert_on_ckw(name, torch.float32, 1)


@pytest.mark.parametrize("name", NAMES)
def test_interpreted(name):
    with interpreting():
        assert_on_ckw(name, torch.float32, 4)
        assert_on_ckw(name, torch.float32, 1, dynamic=True)
        for dtype in {torch.bfloat16, torch.int32} & opinfo.OPERATORS[name].supported_dtypes("cpu"):
            if name in OTHERS.split() or dtype.is_floating_point:
                assert_on_ckw(name, dtype, 1)
