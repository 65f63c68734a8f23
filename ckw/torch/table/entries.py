"""What the table is made of, and PyTorch's rules for operands and axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import DType
from ckw.fusion.numpy.lengths import as_shape
from ckw.fusion.tracing.array import Traced, array, node_of
from ckw.ir.types import computed_dtype, kind_of

Array = Any


@dataclass(frozen=True)
class Entry:
    """`compute(dtype, *arguments)` takes the result's dtype, and the operator's arguments with arrays for tensors.

    What it returns is cast to that dtype. Among several results, one that is often unused may be a function that makes
    it. `serves(*arguments)` takes fake tensors. An entry that `is_random` also gets a `seed`.
    """

    compute: Callable[..., Any]
    serves: Callable[..., bool] | None = None
    is_random: bool = False


# A key is one overload of an operator, or the packet of them all.
Table = dict[Any, Entry]


def of_floats(x: Any, *_: Any, **__: Any) -> bool:
    return bool(x.is_floating_point())


def cast(value: Any, dtype: DType) -> Array:
    """An array or a number as an array of this dtype. An integer that does not fit wraps."""
    if type(value) is Traced:
        return value if value.dtype == dtype else value.astype(dtype)
    with np.errstate(over="ignore"):
        return array(node_of(value, dtype) if kind_of(dtype) == "f" else graph.cast(node_of(value), dtype))


def wide(value: Any, dtype: DType | None = None) -> Array:
    """Cast to `dtype`, and then to the one that is computed in. A number is not rounded to 16 bits on the way."""
    dtype = dtype or value.dtype
    return cast(cast(value, dtype) if type(value) is Traced and value.ndim else value, computed_dtype(dtype))


def filled(shape: Sequence[Any], value: Any, dtype: DType) -> Array:
    return array(graph.broadcast(cast(value, dtype).node, as_shape(tuple(shape))))


def axes_of(x: Array, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """None and an empty list are all of them. A tensor with no axes takes 0 and -1."""
    if not x.ndim or dims is None or dims in ([], ()):
        return tuple(range(x.ndim))
    return tuple(each % x.ndim for each in ([dims] if isinstance(dims, int) else dims))


def along(x: Array, dim: int, key: Any) -> tuple[Any, ...]:
    """An index with this key on one axis. It gives a view, even of one element."""
    return *[slice(None)] * (dim % x.ndim), key, ...


def at_least_1d(compute: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator along an axis, which takes tensors with no axes as vectors."""

    def entry(dtype: DType, *args: Any, **options: Any) -> Any:
        return compute(dtype, *(x[None] if type(x) is Traced and not x.ndim else x for x in args), **options)

    return entry
