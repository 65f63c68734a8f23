"""NumPy's factorisations, which LAPACK does on the host. A call on small made-up matrices shows what they return."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckw.fusion.graph import GraphNode, Shape, shapes
from ckw.fusion.numpy.hosted import library
from ckw.fusion.tracing.handlers import Table
from ckw.ir import sizes
from ckw.ir.sizes import Size

# Each length that these return is one of an operand's.
_TAKING_THE_LESSER = ("qr", "svd", "svdvals")
_KEEPING = ("solve", "inv", "pinv", "cholesky", "eigh", "eigvalsh", "det", "slogdet", "matrix_rank", "cond")
# What these return depends on the data, or on products of lengths.
_OTHERS = ("eig", "eigvals", "lstsq", "tensorsolve", "tensorinv")


def _small(nodes: Sequence[GraphNode], in_order: bool) -> dict[Size, int]:
    """A small length for each. Equal ones stay equal, and those of a matrix `in_order` if that matters."""
    groups: dict[int, list[Size]] = {}
    for size in dict.fromkeys(size for node in nodes for size in node.shape if size not in (0, 1)):
        groups.setdefault(sizes.example(size), []).append(size)
    if in_order and nodes[0].ndim > 1:
        sizes.holds(nodes[0].shape[-1] - nodes[0].shape[-2])  # For its guard.
    for first, *others in groups.values():
        for each in others:
            sizes.equal(first, each)  # For its guard.
    return {0: 0, 1: 1} | {size: at for at, key in enumerate(sorted(groups), 2) for size in groups[key]}


def _made_up(node: GraphNode, shape: Sequence[int]) -> Any:
    return np.broadcast_to(np.eye(*shape[-2:], dtype=node.dtype) if len(shape) > 1 else node.dtype.type(1), shape)


def _forms(in_order: bool, call: Callable[..., Any], nodes: Sequence[GraphNode]) -> tuple[Any, list[Shape]]:
    small = _small(nodes, in_order)
    try:
        with warnings.catch_warnings(action="ignore"):
            returned = call(*(_made_up(each, [small[size] for size in each.shape]) for each in nodes))
    except ValueError:  # Again, for a message with the user's own lengths.
        call(*(_made_up(each, shapes.examples(each.shape)) for each in nodes))
        raise
    meant = {length: size for size, length in small.items()}
    parts = returned if isinstance(returned, tuple) else (returned,)
    return returned, [tuple(meant[length] for length in np.shape(each)) for each in parts]


def _factorise(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """For a function whose results have only lengths that its operands have."""
    return library.call(function, args, keywords, functools.partial(_forms, function.__name__ in _TAKING_THE_LESSER))


TABLE: Table = {
    **{
        (each := getattr(np.linalg, name)): functools.partial(_factorise, each)
        for name in (*_KEEPING, *_TAKING_THE_LESSER)
    },
    **{(each := getattr(np.linalg, name)): functools.partial(library.learnt, each) for name in _OTHERS},
    **{each: functools.partial(library.learnt, each) for each in (np.polyfit, np.roots)},
}
