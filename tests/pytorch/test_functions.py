import os

import numpy as np
import pytest
import torch

import ckw
from tests.pytorch.support import assert_same


@ckw.fuse
def summary(x, weights, power=2):
    y = (x * weights["scale"]) ** power
    return {"rows": y.sum(axis=1), "total": y.sum(), "largest": y.argmax()}


@ckw.kernel
def multiply(w, a, b, out):
    i = w.grid(w.same_shape(a, b, out)[0])
    out.store(a.load(i) * b.load(i), i)


def product(a, b):
    multiply(a, b, out := torch.empty_like(a))
    return out


def test_tensors_in_give_tensors_out():
    x = torch.arange(6.0).view(2, 3)
    expected = {"rows": torch.tensor([20.0, 200]), "total": torch.tensor(220.0), "largest": torch.tensor(5)}
    for _ in range(2):
        assert_same(summary(x, {"scale": 2}), expected)
        assert_same(summary(x.numpy(), {"scale": torch.tensor(2.0)}), expected)
        assert type(summary(x.numpy(), {"scale": 2})["rows"]) is np.ndarray
    assert_same(ckw.ops.relu(-x.T.bfloat16()), torch.zeros(2, 3, dtype=torch.bfloat16).T)
    assert_same(ckw.grad(lambda x: (x * x).sum())(x), 2 * x)
    assert_same(ckw.vjp(lambda x: x * x, x)[1](x), (2 * x * x,))
    assert ckw.ops.matmul(x, x.T, out=(out := torch.empty(2, 2))) is out
    assert ckw.ops.matmul(x, ckw.to_device(x.T)).get().tolist() == out.tolist()


def test_a_tensor_that_needs_a_gradient_is_pointed_to_the_remedy():
    with pytest.raises(ckw.ArgumentError, match="ckw.torch.function"):
        ckw.ops.relu(torch.ones(2, requires_grad=True))


def test_autograd_goes_through_a_fused_function():
    function = ckw.torch.function(summary)

    def floats(x, scale):
        found = function(x, {"scale": scale}, power=3)
        return found["rows"], found["total"]

    given = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3), (3,))]
    assert torch.autograd.gradcheck(floats, given)
    assert torch.autograd.gradcheck(floats, (given[0].detach(), given[1]))


def test_an_operator_keeps_its_options():
    x = torch.randn(1, 4, 4, 2, requires_grad=True)
    ours = ckw.torch.function(ckw.ops.pool2d)(x, "max", size=2)
    theirs = torch.max_pool2d(x.movedim(3, 1), 2).movedim(1, 3)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (ours, theirs)))


def test_a_kernel_with_a_backward_of_its_own():
    function = ckw.torch.function(product, lambda g, a, b: (product(g, b), product(g, a)))
    assert torch.autograd.gradcheck(function, [torch.randn(5, dtype=torch.float64, requires_grad=True) for _ in "ab"])


@pytest.mark.parametrize("wrap", [ckw.torch.function, lambda each: each], ids=["differentiable", "plain"])
def test_inside_a_compiled_model(wrap):
    double = wrap(ckw.fuse(lambda x: np.tanh(x) * 2))
    x = torch.randn(4, requires_grad=wrap is ckw.torch.function)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    found = torch.compile(lambda x: double(x.sin()).cos(), backend="ckw")(x)
    assert_same(found, expected := (x.sin().tanh() * 2).cos())
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 2
    if x.requires_grad:
        assert_same(*(torch.autograd.grad(each.sum(), x) for each in (found, expected)))


def test_mistakes():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(ckw.ArgumentError, match="not fused"):
        ckw.torch.function(product)
    with pytest.raises(ckw.ArgumentError, match="each of 2 arguments"):
        ckw.torch.function(product, lambda g, a, b: g)(x, x).sum().backward()
    with pytest.raises(ckw.ArgumentError, match="wrote to an argument"):
        ckw.torch.function(ckw.fuse(lambda x: np.negative(x, out=x) * x))(x * 2)
    found = ckw.torch.function(ckw.ops.tanh)(y := x * 2)
    y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        found.sum().backward()


def test_a_parameter_that_is_no_argument_is_refused():
    x, weight = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    fused = ckw.torch.function(ckw.fuse(lambda x: x * weight))
    with torch.no_grad():
        assert fused(x).tolist() == [1, 1, 1]
    for function in fused, ckw.torch.function(lambda x: x * weight, lambda g, x: g):
        with pytest.raises(ckw.ArgumentError, match="requires a gradient"):
            function(x)


@pytest.mark.parametrize("is_pure", [True, False])
def test_the_gradient_is_that_of_the_call(is_pure):
    state = {"scale": 2.0, "table": np.float32([1, 2])}

    @ckw.torch.function
    @ckw.fuse
    def scaled(x, given):
        if not is_pure:
            os.getpid()
        return x * state["scale"] * state["table"] * given

    x, given = torch.ones(2, requires_grad=True), np.float32([3, 3])
    found = scaled(x, given)
    given[:] = 9
    assert torch.autograd.grad(found.sum(), x)[0].tolist() == [6, 12]
    for change in lambda: state.update(scale=5.0), lambda: state["table"].fill(7):
        found = scaled(x, given)
        change()
        with pytest.raises(ckw.ArgumentError, match="has changed"):
            found.sum().backward()
