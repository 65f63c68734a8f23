import pytest
import torch
from torch.nn import functional

from tests.pytorch.support import advised, compiled

COUNT = 200_000


def draws(x):
    made = torch.rand_like(x), torch.rand(x.shape), torch.randn(x.shape), torch.bernoulli(x * 0.3)
    return torch.stack([*made, functional.dropout(x, 0.2)])


def test_distributions_and_independence():
    found = compiled(draws)(torch.ones(COUNT))
    assert not advised("PyTorch runs")
    torch.testing.assert_close(found.mean(1), torch.tensor([0.5, 0.5, 0, 0.3, 1]), rtol=0, atol=0.01)
    torch.testing.assert_close(found.var(1), torch.tensor([1 / 12, 1 / 12, 1, 0.21, 0.25]), rtol=0.02, atol=0)
    assert found[4].unique().tolist() == [0, 1.25]
    assert (torch.corrcoef(torch.cat([found, found.roll(1, 1)])) - torch.eye(10)).abs().max() < 0.01


def test_filling_in_place():
    between, around = compiled(lambda x: (x.clone().uniform_(-3, 5), x.clone().normal_(2, 3)))(torch.ones(COUNT))
    assert not advised("PyTorch runs")
    found = torch.stack([between.min(), between.max(), between.mean(), around.mean(), around.std()])
    torch.testing.assert_close(found, torch.tensor([-3.0, 5, 1, 2, 3]), rtol=0, atol=0.03)


def test_the_seed_decides_and_each_call_differs():
    call, x = compiled(lambda x: draws(x) + torch.randint(9, x.shape)), torch.ones(100)
    torch.manual_seed(1)
    first, second = call(x), call(x)
    torch.manual_seed(1)
    assert torch.equal(call(x), first)
    assert torch.equal(call(x), second)
    assert (first[:3] != second[:3]).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_draws_stay_below_one(dtype):
    assert 0.99 < compiled(torch.rand_like)(torch.ones(COUNT, dtype=dtype)).max() < 1


def test_the_gradient_has_dropouts_mask():
    x = torch.ones(1000, requires_grad=True)
    found = compiled(lambda x: functional.dropout(x * 3, 0.5))(x)
    assert torch.equal(torch.autograd.grad(found.sum(), x)[0], found)
