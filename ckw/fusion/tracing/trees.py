"""Arguments and results that are nested in tuples, lists, dicts and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from ckw.fusion.tracing.array import Traced
from ckw.fusion.tracing.numbers import Number
from ckw.runtime.guards import observer
from ckw.runtime.values.arguments import is_tensor
from ckw.writer.api import TensorInfo


def is_array(value: Any) -> bool:
    kind = type(value)
    if kind is Traced or kind is TensorInfo or is_tensor(value):
        return True
    return kind is not Number and not issubclass(kind, np.generic) and any(hasattr(kind, name) for name in _PROTOCOLS)


_PROTOCOLS = ("__array__", "__dlpack__")


def is_container(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, tuple | list | dict | SimpleNamespace) or (
        dataclasses.is_dataclass(kind) and kind is not TensorInfo
    )


def keys(container: Any) -> list[Any]:
    """Of its items. A dataclass may have other attributes besides."""
    if isinstance(container, tuple | list):
        return list(range(len(container)))
    if isinstance(container, dict | SimpleNamespace):
        return list(container if isinstance(container, dict) else vars(container))
    return [field.name for field in dataclasses.fields(container)]


def raw(container: Any, key: Any) -> Any:
    """An item, of which no observer is told."""
    return container[key] if isinstance(container, tuple | list | dict) else getattr(container, key, None)


def children(container: Any) -> dict[Any, Any]:
    """While tracing, they are read as the function would read them."""
    seen = observer()
    if seen is None or seen.path(container) is None:
        return {key: raw(container, key) for key in keys(container)}
    if isinstance(container, tuple | list):
        return dict(enumerate(seen.iterate(container)))
    if isinstance(container, dict | SimpleNamespace):
        return dict(seen.mapping(container if isinstance(container, dict) else seen.attribute(container, "__dict__")))
    return {key: seen.attribute(container, key) for key in keys(container)}


def refill(model: Any, items: dict[Any, Any]) -> Any:
    """A container like the model, with other items."""
    if isinstance(model, tuple | list):
        return getattr(model, "_make", type(model))(items.values())
    made = copy.copy(model)
    if (seen := observer()) is not None and seen.path(model) is not None and hasattr(model, "__dict__"):
        vars(made).update(seen.mapping(seen.attribute(model, "__dict__")))  # Its other attributes are read too.
    for name, item in items.items():
        if isinstance(model, dict):
            made[name] = item
        else:
            object.__setattr__(made, name, item)
    return made


def transform(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nesting, with a function of each leaf."""
    if not is_container(tree):
        return function(tree)
    return refill(tree, {name: transform(function, each) for name, each in children(tree).items()})


def leaves(tree: Any) -> list[Any]:
    return [leaf for each in children(tree).values() for leaf in leaves(each)] if is_container(tree) else [tree]


def holds(tree: Any, test: Callable[[Any], bool], inside: frozenset[int] = frozenset()) -> bool:
    """Whether a leaf passes the test, or an attribute of one does. No observer is told."""
    if test(tree):
        return True
    if id(tree) in inside or type(tree) in (Traced, Number) or isinstance(tree, type):
        return False
    if not is_container(tree):
        return any(map(test, _attributes(tree)))
    items = tree if isinstance(tree, tuple | list) else [*(raw(tree, key) for key in keys(tree)), *_attributes(tree)]
    inside |= {id(tree)}
    return any(holds(each, test, inside) for each in items if type(each) not in (int, float, str))


def _attributes(value: Any) -> list[Any]:
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return []


def is_stand_in(value: Any) -> bool:
    return type(value) in (Traced, Number)
