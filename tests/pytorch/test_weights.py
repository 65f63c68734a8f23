import copy
import gc

import numpy as np
import pytest
import torch
from torch import nn

import ckw
from ckw.torch import weights
from tests.pytorch.support import advised, assert_same, compiled


def network():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8 * 9, 24)).eval()


def step(model):
    for each in model.parameters():
        each.grad = torch.ones_like(each)
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step()


CHANGES = {
    "an optimiser's step": step,
    "load_state_dict": lambda model: model.load_state_dict(network().state_dict()),
    "assigned by load_state_dict": lambda model: model.load_state_dict(network().state_dict(), assign=True),
    "a write through .data": lambda model: model[0].weight.data[3, 1].neg_(),
    "new .data": lambda model: setattr(model[3].weight, "data", torch.randn(24, 72)),
    "a write through NumPy": lambda model: model[3].weight.detach().numpy().fill(0.5),
    "a write through DLPack": lambda model: np.from_dlpack(model[0].weight.detach()).fill(0.25),
    "a buffer": lambda model: model[1].running_var.data.mul_(4),
    "a training pass": lambda model: (model.train()(torch.randn(2, 4, 5, 5)), model.eval()),
}


@torch.no_grad()
def test_every_change_is_seen_and_builds_nothing():
    model, x = network(), torch.randn(32, 4, 5, 5)
    call = compiled(model)
    last, builds = call(x), ckw.context().stats.builds
    for name, change in [*CHANGES.items()] * 2:
        model.load_state_dict(network().state_dict())
        last = call(x)
        change(model)
        assert not torch.equal(model(x), last), name
        assert_same(call(x), model(x))
    assert ckw.context().stats.builds == builds


@torch.no_grad()
@pytest.mark.parametrize("alias", [lambda x: x.numpy(), np.from_dlpack, lambda x: x.view(-1)])
def test_a_write_through_an_earlier_alias_is_seen(alias):
    model, x = network(), torch.randn(2, 4, 5, 5)
    aliases = [alias(each.data) for each in model.parameters()]
    call = compiled(model)
    call(x)
    for each in aliases:
        each *= -2
        assert_same(call(x), model(x))


@torch.no_grad()
def test_two_graphs_both_see_a_change():
    model, x = network(), torch.randn(2, 4, 5, 5)
    calls = compiled(model), compiled(lambda x: model[0](x), options={"freeze": True}), compiled(lambda x: -model(x))
    for _ in range(3):
        model[0].weight.data.add_(1)
        calls[1](x)
        assert_same(calls[0](x), model(x), 1e-3)
        assert_same(calls[2](x), -model(x), 1e-3)


@torch.no_grad()
def test_steady_parameters_are_read_once(monkeypatch):
    model, x = network(), torch.randn(2, 4, 5, 5)
    del model[1]
    call, expected = compiled(model), copy.deepcopy(model)(x)
    call(x)
    monkeypatch.delattr(weights, "constant")
    monkeypatch.delattr(weights, "_memory")
    assert_same(call(x), expected)


@torch.no_grad()
def test_freezing_spares_the_comparisons():
    model, x = nn.Conv2d(64, 64, 3), torch.randn(1, 64, 3, 3)
    alias = model.weight.detach().numpy()
    compiled(model)(x)
    assert advised("1 weights are compared with copies")
    call = compiled(model, options={"freeze": True})
    before = call(x)
    assert not advised("compared with copies")
    alias *= 2
    assert_same(call(x), before)
    model.load_state_dict(nn.Conv2d(64, 64, 3).state_dict())
    assert_same(call(x), model(x))


@torch.no_grad()
def test_a_buffer_can_still_be_resized():
    model = network()
    compiled(model)(torch.randn(2, 4, 5, 5))
    assert model[1].running_mean.resize_(20).fill_(1).sum() == 20


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        model, x = network(), torch.randn(2, 4, 5, 5)
        call = compiled(model)
        call(x)
        model[3].weight.mul_(2)
        assert_same(call(x), model(x))


@torch.no_grad()
def test_copies_go_with_the_model():
    gc.collect()
    model, before = network(), len(weights._snapshots)
    compiled(model)(torch.randn(2, 4, 5, 5))
    assert len(weights._snapshots) > before
    del model
    torch._dynamo.reset()
    gc.collect()
    assert len(weights._snapshots) <= before
