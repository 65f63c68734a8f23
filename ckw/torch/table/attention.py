"""Fused attention, whose backward pass takes the logarithm of each row's total from the forward one."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch

from ckw import ops
from ckw.fusion.api import vjp
from ckw.fusion.graph import DType
from ckw.fusion.numpy.makers import counting
from ckw.torch.table.entries import Array, Entry, Table, wide

aten = torch.ops.aten


def _masked(q: Array, k: Array, scores: Any) -> Array:
    """PyTorch's causal mask starts from the first key."""
    shape = q.sizes[-2], k.sizes[-2]
    return np.where(counting(shape, 1) > counting(shape, 0), -np.inf, scores)


def _for_each_head(q: Array, x: Array) -> Array:
    return x if x.shape[1] == q.shape[1] else np.repeat(x, int(q.shape[1] // x.shape[1]), axis=1)


def _factor(q: Array, scale: Any) -> Any:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def _scores(q: Array, k: Array, causal: bool, attn_mask: Array, scale: Any) -> Array:
    scores = q @ k.mT * _factor(q, scale)
    scores = scores if attn_mask is None else scores + wide(attn_mask, q.dtype)
    return _masked(q, k, scores) if causal else scores


def _forward(
    dtype: DType,
    q: Array,
    k: Array,
    v: Array,
    _: float = 0,
    causal: bool = False,
    attn_mask: Array = None,
    scale: Any = None,
) -> Any:
    def log_total() -> Array:
        """It is 0 for a query that sees no key."""
        scores = _scores(wide(q), _for_each_head(q, wide(k)), causal, attn_mask, scale)
        peak = scores.max(axis=-1, keepdims=True)
        found = peak[..., 0] + np.log(np.exp(scores - peak).sum(axis=-1))
        return np.where(peak[..., 0] == -np.inf, 0, found)

    if causal and q.shape[-2] != k.shape[-2]:
        mask = _masked(q, k, wide(0, dtype) if attn_mask is None else attn_mask)
        return ops.attention(q, k, v, mask, scale=scale), log_total
    return ops.attention(q, k, v, attn_mask, causal=causal, scale=scale), log_total


def _backward(_: DType, *args: Any, attn_mask: Array = None, scale: Any = None) -> tuple[Array, ...]:
    (g, q, k, v, out, log_total), causal = map(wide, args[:6]), args[7]
    (k, to_k), (v, to_v) = (vjp(functools.partial(_for_each_head, q), each) for each in (k, v))
    weights = np.exp(_scores(q, k, causal, attn_mask, scale) - log_total[..., None])
    of_scores = weights * (g @ v.mT - (g * out).sum(axis=-1, keepdims=True)) * _factor(q, scale)
    return of_scores @ k, *to_k(of_scores.mT @ q), *to_v(weights.mT @ g)


TABLE: Table = {
    aten._scaled_dot_product_flash_attention_for_cpu: Entry(_forward),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: Entry(_backward),
}
