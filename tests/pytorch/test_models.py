import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import ckw
from tests import test_docs
from tests.pytorch.support import advised, assert_same, assert_trains_alike, compiled


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16))
        self.head = nn.Sequential(nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.block(x) + x)


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 48, 0.0, "gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(50, 32), layer, nn.Linear(32, 7))


def test_importing_ckw_leaves_pytorch_alone():
    script = "import ckw, sys; assert 'torch' not in sys.modules; ckw.torch.backend; assert 'torch' in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_convolutional_network_trains():
    assert_trains_alike(Residual(), *torch.randn(2, 4, 3, 19, 17))


def test_a_transformer_trains_at_changing_sizes():
    assert_trains_alike(encoder(), *(torch.randint(50, shape) for shape in ((3, 9), (4, 21), (2, 12))), dynamic=True)


@torch.no_grad()
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_images_stay_channels_last_between_layers(path, layout):
    layers = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 1)
    model, x = nn.Sequential(*layers, nn.SiLU(), nn.Conv2d(32, 16, 1)).eval(), torch.randn(2, 16, 8, 8)
    call, x = compiled(model), x.to(memory_format=layout)
    assert_same(call(x), model(x))
    before = ckw.context().stats.launches
    call(x)
    assert ckw.context().stats.launches - before <= 7  # One for each of four layers, and the turns at both ends.


@torch.no_grad()
def test_new_sizes_need_no_builds():
    model = encoder().eval()
    call = compiled(model, dynamic=True)
    call(torch.randint(50, (3, 20)))
    assert not advised("PyTorch runs")
    before = ckw.context().stats.builds
    for shape in (2, 24), (5, 17), (4, 31):
        x = torch.randint(50, shape)
        assert_same(call(x), model(x))
    assert ckw.context().stats.builds == before


@torch.no_grad()
@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_fused_transformer_layers(norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, norm_first=norm_first).eval()
    x, padding, causal = (
        torch.randn(3, 5, 16),
        torch.arange(5) >= torch.tensor([[5], [2], [4]]),
        torch.ones(5, 5).triu(1) > 0,
    )

    def uses(x):
        masks = {}, {"src_key_padding_mask": padding}, {"src_mask": causal, "src_key_padding_mask": padding}
        return [layer(x, **each) for each in masks], layer.self_attn(x, x, x, padding, average_attn_weights=norm_first)

    assert_same(compiled(uses)(x), uses(x))
    assert not advised("PyTorch runs")


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_models(dtype):
    model, x = Residual().eval().to(dtype), torch.randn(2, 3, 16, 16, dtype=dtype)
    assert_same(compiled(model)(x), model(x), 0.02)


def test_promotion_follows_pytorch():
    def mixed(small, half, wide, flag):
        return small * 2.5, small + 200, half * wide, small / small, flag + flag, flag * 3, small == 300, half > 0.1

    given = torch.tensor([44, 9], dtype=torch.uint8), torch.tensor([0.1, 7]).half(), torch.tensor(1e-6).double()
    assert_same(compiled(mixed)(*given, flag := torch.tensor([True, False])), mixed(*given, flag), 1e-7)


def test_inputs_change_in_place_and_results_alias_as_in_eager():
    def update(x, y):
        x[1:].mul_(y.T[1:])
        made = (x + 1).T
        return x[0], made, made[1], x.clone()

    x, y = torch.randn(4, 3), torch.randn(3, 4)
    twin = x.clone()
    found, expected = compiled(update)(x, y), update(twin, y)
    for row, made, *_ in (found, expected):
        row += 1
        made *= 2
    assert_same((x, found), (twin, expected))


def test_writes_to_slices_shifts_and_weight_norm():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 3, padding=1, padding_mode="circular"))

        def forward(self, x):
            y = self.layer(x).clone()
            y[:, 1:, 1:] += y[:, :-1, :-1] * 3
            return y * ((torch.arange(6) << 3) >> 2)

    assert_trains_alike(Odd(), torch.randn(2, 3, 6))


def test_as_strided_sees_the_memory_that_eager_has():
    def windows(x):
        y = x * 2
        y[1:] = x[:-1].cos()
        return y[1:].as_strided((3, 2), (2, 1), 5) + 1

    x = torch.randn(4, 3)
    assert_same(compiled(windows)(x), windows(x))


def test_an_operator_that_we_lack_runs_in_pytorch():
    def spectrum(x):
        y = x.sin().T
        return torch.cummax(y * 2, 0).values.reshape(-1).exp() + y.cos().reshape(-1)

    x = torch.randn(5, 6, requires_grad=True)
    found = compiled(spectrum)(x)
    assert [each.split(",")[0] for each in advised("PyTorch runs")] == ["PyTorch runs aten.cummax.default"]
    assert_same(found, spectrum(x))
    torch.testing.assert_close(torch.autograd.grad(found.sum(), x), torch.autograd.grad(spectrum(x).sum(), x))
    assert advised("aten.cummax.default")


def test_pytorch_can_view_what_a_convolution_saved_for_it():
    def volume(x, w):
        y = functional.conv2d(x, w)
        return torch.special.i0(y.flatten(1)) + torch.logcumsumexp(y.view(2, -1), 1)

    x, w = torch.randn(2, 3, 5, 5, requires_grad=True), torch.rand(4, 3, 2, 2) / 4
    assert_same(*(torch.autograd.grad(each(x, w).sum(), x) for each in (compiled(volume), volume)))


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_raises(index):
    with pytest.raises(IndexError, match="(?s)aten.embedding.*test_models.py"):
        compiled(lambda at, table: functional.embedding(at, table))(torch.tensor([0, index]), torch.ones(5, 2))


def test_integer_division_by_zero_raises():
    with pytest.raises(ZeroDivisionError):
        compiled(torch.floor_divide)(torch.tensor([4, 2]), torch.tensor([1, 0]))


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="no option 'frozen'"):
        compiled(torch.sin, options={"frozen": True})(torch.ones(2))


def test_the_manual(tmp_path, monkeypatch, capsys):
    test_docs.test_examples_run_and_print_what_is_shown(
        test_docs.ROOT / "docs/pytorch.md", tmp_path, monkeypatch, capsys
    )


def test_the_sample(capsys):
    runpy.run_path(str(Path(test_docs.ROOT, "samples/27_pytorch.py")), run_name="__main__")
    assert "accuracy" in capsys.readouterr().out
