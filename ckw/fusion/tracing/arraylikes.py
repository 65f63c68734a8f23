"""A fused function computes as NumPy does on plain arrays, so it refuses those with arithmetic of their own."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.runtime.values.arguments import normalise

_OVERRIDES = ("__array_ufunc__", "__array_function__")
_ARITHMETIC = (*_OVERRIDES, "__add__", "__mul__", "__pow__", "__matmul__", "sum")
# By a method that the type has: what it is, and how to get a plain array.
_KINDS = {
    "to_numpy": ("whose labels and missing values would be ignored", "its .to_numpy()"),
    "filled": ("a masked array, whose mask would be ignored", "its .filled() or .data"),
    "toarray": ("which is sparse", "its .toarray()"),
    "getA": ("whose operators differ from an array's", "its .A"),
}
_OTHER = ("which has arithmetic of its own", "np.asarray() of it")


def has_own_arithmetic(kind: type) -> bool:
    if issubclass(kind, np.ndarray):
        return any(getattr(kind, name) is not getattr(np.ndarray, name) for name in _ARITHMETIC)
    return any(hasattr(kind, name) for name in (*_OVERRIDES, "to_numpy", "toarray"))


def check_plain(value: Any, name: str) -> None:
    kind = type(value)
    if kind is not np.ndarray and has_own_arithmetic(kind):
        what, remedy = next((found for method, found in _KINDS.items() if hasattr(kind, method)), _OTHER)
        raise ArgumentError(
            f"'{name}' is a {kind.__module__.partition('.')[0]} {kind.__name__}, {what}; "
            f"take {remedy} outside the fused function or operator, and use that"
        )


def plain(value: Any, name: str) -> Any:
    """What `normalise` gives, unless the value would mean something else as a plain array."""
    check_plain(value, name)
    return normalise(value, name)
