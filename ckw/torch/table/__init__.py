"""The table from PyTorch's operators to traced arrays, and the decompositions that reduce other operators to those."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from ckw.torch.table import (
    attention,
    convolutions,
    decomposing,
    elementwise,
    indexing,
    making,
    pools,
    products,
    reductions,
    views,
)
from ckw.torch.table.entries import Entry, Table, cast
from ckw.torch.tensors import DTYPES, is_dense

aten = torch.ops.aten

_FILES = attention, convolutions, elementwise, indexing, making, pools, products, reductions, views
TABLE: Table = {key: entry for file in _FILES for key, entry in file.TABLE.items()}

_ON_SIZES: dict[Any, Callable[..., Any]] = {
    **{
        each: each for each in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg)
    },
    aten.sym_size.int: lambda x, dim: x.shape[dim],
    aten.sym_numel.default: lambda x: x.size,
}
# The result's fake tensor says all that these do.
_DESCRIBING = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad"}


def _entry(target: Any) -> Entry | None:
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    return TABLE.get(target) or TABLE.get(target.overloadpacket)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return {target: rule for target, rule in decomposing.rules().items() if _entry(target) is None}


def _is_usable(tensor: Any, has_float64: bool) -> bool:
    is_plain = tensor.device.type == "cpu" and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.dtype in DTYPES and (has_float64 or tensor.dtype is not torch.float64)


def _options(node: Node) -> dict[str, Any]:
    return {name: each for name, each in node.kwargs.items() if name not in _DESCRIBING and each is not None}


def _shows_gaps(node: Node) -> bool:
    """Whether anything would notice that our result has none, nor any offset."""
    return any(
        user.op == "output"
        or "as_strided" in str(user.target)
        or ((is_free(user) or user.target is operator.getitem) and _shows_gaps(user))
        for user in node.users
    )


def serves(node: Node, has_float64: bool) -> bool:
    """Whether `compute` does."""
    if any("val" not in each.meta for each in node.all_input_nodes):
        return False
    args, options = map_arg((node.args, _options(node)), lambda each: each.meta["val"])
    results = tree_leaves(node.meta.get("val"))
    values = [*tree_leaves((args, options)), *results]
    if not all(_is_usable(x, has_float64) if isinstance(x, torch.Tensor) else type(x) is not complex for x in values):
        return False
    if node.target in _ON_SIZES:
        return isinstance(results[0], torch.SymInt)
    if (entry := _entry(node.target)) is None or "generator" in options:
        return False
    tensors = (each for each in results if isinstance(each, torch.Tensor) and not node.target.is_view)
    if not all(is_dense(x) and statically_known_true(x.storage_offset() == 0) for x in tensors) and _shows_gaps(node):
        return False
    return entry.serves is None or entry.serves(*args, **options)


def is_free(node: Node) -> bool:
    """Whether it only makes a view or a size."""
    return node.target in _ON_SIZES or bool(getattr(node.target, "is_view", False))


def is_random(node: Node) -> bool:
    return (entry := _entry(node.target)) is not None and entry.is_random


def compute(node: Node, value_of: Callable[[Node], Any], seed: Any) -> Any:
    """A node's traced array, or its size, or a sequence from which later nodes take their arrays."""
    args, options = map_arg((node.args, _options(node)), value_of)
    expected = node.meta.get("val")
    if node.target in _ON_SIZES:
        return _ON_SIZES[node.target](*args)
    if (entry := _entry(node.target)) is None:
        found = part() if callable(part := operator.getitem(*args)) else part
    else:
        first = next((each for each in tree_leaves(expected) if each is not None), None)
        seeded = {"seed": seed} if entry.is_random else {}
        found = entry.compute(None if first is None else DTYPES[first.dtype], *args, **options, **seeded)
    if not isinstance(expected, torch.Tensor):
        return found
    found = cast(found, DTYPES[expected.dtype])
    return found if expected.ndim or not found.ndim else found.reshape(())
