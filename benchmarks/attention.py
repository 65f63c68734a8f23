"""Attention in plain NumPy against PyTorch's fused kernel, and other products whose tiles feed a reduction."""

import math
from functools import partial

import numpy as np

import ckw
from benchmarks.harness import on_its_device, pytorch, race

HEADS, FEATURES = 8, 64


def attention(q, k, v):
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    scores = scores + (1 - np.tri(q.shape[-2], dtype=q.dtype)) * -1e10
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True) @ v


def row_maxima(a, b):
    return (a @ b.T).max(1)


def nearest(a, b):
    return ((a * a).sum(1)[:, None] - 2 * a @ b.T + (b * b).sum(1)).argmin(1)


def nearest_by_broadcast(a, b):
    return ((a[:, None] - b) ** 2).sum(-1).argmin(1)


def cross_entropy(x, w, labels):
    logits = x @ w.T
    shifted = logits - logits.max(1, keepdims=True)
    return (np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(x)), labels]).mean()


def _resident(arrays):
    return arrays if ckw.context().is_cpu else [ckw.to_device(each) for each in arrays]


def _temporaries(function, arrays):
    return function.explain(*arrays).splitlines()[0].rpartition(" with ")[2]


def _against_pytorch(work, function, arrays, target, causal):
    torch, given, peer = pytorch(), _resident(arrays), None
    if torch:
        tensors = [torch.from_numpy(each).to("cpu" if ckw.context().is_cpu else "cuda") for each in arrays]
        fused = partial(torch.nn.functional.scaled_dot_product_attention, *tensors, is_causal=causal)
        got, peer = function(*given), on_its_device(fused)
        np.testing.assert_allclose(got if ckw.context().is_cpu else got.get(), fused().cpu(), atol=1e-4)
    row = race(work, partial(function, *given), {"PyTorch": peer}, target, settled=False, rounds=2)
    row.note = _temporaries(function, given)
    return row


def run():
    rng = np.random.default_rng(0)
    normal = partial(rng.standard_normal, dtype=np.float32)
    for length in (512, 1024, 2048, 4096, 8192):
        arrays = [*normal((3, 1, HEADS, length, FEATURES))]
        yield _against_pytorch(f"causal, {HEADS} heads of {length}", ckw.fuse(attention), arrays, 1.5, causal=True)
    arrays = [normal((1, HEADS, 1, FEATURES)), *normal((2, 1, HEADS, 8192, FEATURES))]
    yield _against_pytorch("one token, 8192 keys", ckw.ops.attention, arrays, None, causal=False)
    points, labels = [normal((4096, 128)), normal((8192, 128))], rng.integers(0, 32000, 1024)
    for work, function, peer, arrays in (
        ("row maxima, 4096 x 8192 x 128", row_maxima, row_maxima, points),
        ("nearest of 8192, by a product", nearest, nearest, points),
        ("nearest of 8192, by a broadcast", nearest_by_broadcast, nearest, points),
        (
            "cross-entropy, 32000 words",
            cross_entropy,
            cross_entropy,
            [normal((1024, 256)), normal((32000, 256)), labels],
        ),
    ):
        fused, given = ckw.fuse(function), _resident(arrays)
        row = race(work, partial(fused, *given), {"NumPy": partial(peer, *arrays)}, settled=False, rounds=2)
        row.note = _temporaries(fused, given)
        yield row
