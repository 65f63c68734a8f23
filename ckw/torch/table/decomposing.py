"""Reduces other operators to those in the table, by PyTorch's rules and by ours for some that have none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import _decomp
from torch.nn import functional

aten = torch.ops.aten

Tensor = Any

# Beyond those to PyTorch's core operators.
_FURTHER = (
    "_batch_norm_no_update _batch_norm_with_update_functional _log_softmax _native_batch_norm_legit "
    "_native_batch_norm_legit_functional _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d addmv batch_norm_backward dist grid_sampler_2d linalg_vector_norm narrow_copy "
    "native_batch_norm native_group_norm native_layer_norm permute_copy upsample_bicubic2d upsample_nearest1d "
    "upsample_nearest2d upsample_nearest3d view_copy"
)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    features: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """What `nn.MultiheadAttention` calls in inference. A mask of type 1 has a row for each sequence."""
    projected = map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    q, k, v = (each.unflatten(-1, (heads, features // heads)).transpose(1, 2) for each in projected)
    seen = None if mask is None else (mask[:, None, None] if mask_type == 1 else mask) == 0
    if need_weights:
        scores = q @ k.mT * q.shape[-1] ** -0.5
        weights = (scores if seen is None else scores.where(seen, -torch.inf)).softmax(-1)
        found, weights = weights @ v, weights.mean(1) if average else weights
    else:
        found, weights = functional.scaled_dot_product_attention(q, k, v, seen), query.new_empty(0)
    return functional.linear(found.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, *options: Any) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls in inference."""
    (use_gelu, norm_first, eps), (mask, mask_type) = options[6:9], (*options[17:], None, None)[:2]
    first_norm, second_norm, widening, narrowing = (options[at : at + 2] for at in range(9, 17, 2))

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, *options[:6], mask=mask, need_weights=False, mask_type=mask_type)[0]  # type: ignore[misc]

    def feed(x: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *widening)), *narrowing)

    for layer, norm in (attend, first_norm), (feed, second_norm):
        if norm_first:
            x = x + layer(functional.layer_norm(x, x.shape[-1:], *norm, eps))
        else:
            x = functional.layer_norm(x + layer(x), x.shape[-1:], *norm, eps)
    return x


def _weight_norm_backward(
    g: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    along = (g * direction).to(norms.dtype).sum_to_size(norms.shape) / norms
    return (length / norms * (g - direction * (along / norms))).to(g.dtype), along.to(length.dtype)


def rules() -> dict[Any, Callable[..., Any]]:
    return {
        **_decomp.core_aten_decompositions(),
        **_decomp.get_decompositions([getattr(aten, name) for name in _FURTHER.split()]),
        aten._weight_norm_interface_backward.default: _weight_norm_backward,
        aten._native_multi_head_attention.default: _attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }
