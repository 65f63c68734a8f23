import copy

import torch
from torch.utils._pytree import tree_leaves

import ckw


def compiled(function, **options):
    return torch.compile(function, backend="ckw", fullgraph=True, **options)


def advised(word):
    return [each for each in ckw.context().advisories if word in each]


def assert_same(found, expected, tolerance=1e-4):
    """In values, dtypes and the strides of every axis that is stepped along."""
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert all(size <= 1 or a == b for size, a, b in zip(ours.shape, ours.stride(), theirs.stride(), strict=True))


def assert_trains_alike(model, *batches, **options):
    """Takes a step of SGD on each batch, compiled and not."""
    twin = copy.deepcopy(model)
    pairs = (compiled(model, **options), model), (twin, twin)
    for batch in batches:
        results = [call(batch) for call, _ in pairs]
        assert not advised("PyTorch runs")
        assert_same(*results)
        weights = torch.randn(results[0].shape)
        for result in results:
            (result * weights).mean().backward()
        assert not advised("PyTorch runs")
        assert_same(*([each.grad for each in own.parameters()] for _, own in pairs))
        for _, own in pairs:
            torch.optim.SGD(own.parameters(), 0.1).step()
            own.zero_grad()
    assert_same(model.state_dict(), twin.state_dict())
