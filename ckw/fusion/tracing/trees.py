"""Arguments and results that are nested in tuples, lists, dicts and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ckw.fusion.tracing.array import Traced
from ckw.fusion.tracing.numbers import Number, is_number
from ckw.runtime.values.arguments import is_tensor
from ckw.runtime.values.keys import value_key
from ckw.writer.api import TensorInfo

_CONSTANTS = frozenset({type(None), bool, str})


def is_array(value: Any) -> bool:
    if is_tensor(value) or isinstance(value, TensorInfo | Traced):
        return True
    return (
        not isinstance(value, np.generic | type)
        and not is_number(value)
        and (hasattr(value, "__array__") or hasattr(value, "__dlpack__"))
    )


def children(value: Any) -> dict[Any, Any] | None:
    """None for a leaf."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | TensorInfo):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, dict) else vars(value) if isinstance(value, SimpleNamespace) else None


def refill(model: Any, items: dict[Any, Any]) -> Any:
    """A container like the model, with other items."""
    if isinstance(model, tuple | list):
        return getattr(model, "_make", type(model))(items.values())
    made = copy.copy(model)
    for name, item in items.items():
        if isinstance(model, dict):
            made[name] = item
        else:
            object.__setattr__(made, name, item)
    return made


def transform(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nesting, with a function of each leaf."""
    items = children(tree)
    return (
        function(tree)
        if items is None
        else refill(tree, {name: transform(function, each) for name, each in items.items()})
    )


def leaves(tree: Any) -> list[Any]:
    items = children(tree)
    return [tree] if items is None else [leaf for each in items.values() for leaf in leaves(each)]


def holds_traced(tree: Any) -> bool:
    """In its leaves, or in their own attributes."""
    found = leaves(tree)
    found += [
        each for leaf in found if type(leaf) not in (Traced, Number) for each in getattr(leaf, "__dict__", {}).values()
    ]
    return any(type(each) in (Traced, Number) for each in found)


def travels(value: Any, nested: bool) -> bool:
    """Whether it may change without a new trace. Flags, and the ints in a shape or among axes, may not."""
    return is_array(value) or (
        is_number(value) and not isinstance(value, bool) and not (nested and isinstance(value, int))
    )


def split_flat(items: Sequence[Any]) -> tuple[list[Any], tuple[Any, ...]]:
    """Quicker than `flatten`, and as good if the items that are not plainly constant all turn out to travel."""
    others, fixed = [], []
    for item in items:
        kind = type(item)
        if kind in _CONSTANTS or (kind is tuple and {*map(type, item)} <= {int}):
            fixed.append(item)
        else:
            others.append(item)
            fixed.append(...)
    return others, tuple(fixed)


def flatten(tree: Any, values: list[Any], nested: bool = False) -> object:
    """Appends the leaves that travel, and returns a key for everything else."""
    if type(tree) is not np.ndarray and (items := children(tree)) is not None:
        inner = isinstance(tree, tuple | list)
        return type(tree), *[(name, flatten(each, values, inner)) for name, each in items.items()]
    if type(tree) is np.ndarray or travels(tree, nested):
        values.append(tree)
        return ...
    return (value_key(tree),)


def unflatten(tree: Any, values: Iterator[Any], nested: bool = False) -> Any:
    """The tree, with these values for the leaves that travel."""
    if (items := children(tree)) is not None:
        return refill(
            tree, {name: unflatten(each, values, isinstance(tree, tuple | list)) for name, each in items.items()}
        )
    return next(values) if travels(tree, nested) else tree


def paths(tree: Any, name: str, nested: bool = False) -> list[str]:
    """A name for each leaf that travels."""
    if (items := children(tree)) is not None:
        return [x for key, each in items.items() for x in paths(each, f"{name}_{key}", isinstance(tree, tuple | list))]
    return [name] if travels(tree, nested) else []
