"""Tensors as NumPy arrays, and the order of a tensor's axes in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx.experimental.symbolic_shapes import optimization_hint

from ckw.ir.types import BF16

_NAMES = (
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
)
DTYPES: dict[Any, np.dtype[Any]] = {getattr(torch, name): np.dtype(name) for name in _NAMES}
DTYPES[torch.bfloat16] = BF16.dtype


def array_of(tensor: Any) -> NDArray[Any]:
    """A view of its memory. `.numpy()` would leave that memory marked as never to be resized."""
    plain = tensor.detach().resolve_neg()
    if plain.dtype is torch.bfloat16:
        return np.from_dlpack(plain.view(torch.int16)).view(BF16.dtype)
    return np.from_dlpack(plain)


def _layout(tensor: Any) -> tuple[list[int], list[int]]:
    """Its sizes and strides. Symbolic ones give their values in the call that is being compiled."""
    return [*map(optimization_hint, tensor.shape)], [*map(optimization_hint, tensor.stride())]


def memory_order(tensor: Any) -> tuple[int, ...]:
    """Its axes, from the outermost. It may be a fake tensor with symbolic sizes, and no guard is added."""
    sizes, strides = _layout(tensor)
    return tuple(sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def is_dense(tensor: Any) -> bool:
    """Whether its elements fill a stretch of memory, each once."""
    sizes, strides = _layout(tensor)
    step = 1
    for axis in reversed(memory_order(tensor)):
        if sizes[axis] != 1 and strides[axis] != step:
            return 0 in sizes
        step *= sizes[axis]
    return True


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def in_order(tensor: Any, order: Sequence[int]) -> Any:
    """The same values with this `memory_order`. It copies only if it has to."""
    return tensor.permute(order).contiguous().permute(inverse(order))
