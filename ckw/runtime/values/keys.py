"""Cache keys for compile-time constants."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.ir.sizes import Symbolic, plain


def keywords_key(keywords: Mapping[str, Any]) -> object:
    return tuple([(name, value_key(value)) for name, value in keywords.items()])


def value_key(value: Any) -> object:
    """Equal only for values that no kernel could tell apart: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if issubclass(kind, Symbolic):  # By its form, since hashing a dimension would fix its value.
        return plain(value)
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, float | complex):
        return kind, repr(value)
    if isinstance(value, tuple | list):
        return kind, *map(value_key, value)
    if isinstance(value, slice):
        return kind, value_key((value.start, value.stop, value.step))
    if isinstance(value, Mapping):
        return kind, *((value_key(name), value_key(item)) for name, item in value.items())
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(value_key, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return kind, *(value_key(getattr(value, field.name)) for field in dataclasses.fields(value))
    if not isinstance(value, Hashable):
        raise ArgumentError(f"a {kind.__name__} cannot be a compile-time constant, since it is not hashable")
    return kind, value
