"""Python values with holes where their arrays and numbers go. Equal templates make values that do the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CellType, FunctionType
from typing import Any

import numpy as np

from ckw.runtime.values.keys import value_key


@dataclass(frozen=True)
class Hole:
    """For an array, or for a number of this `kind`, which is Python's or NumPy's."""

    position: int
    kind: type | None = None


@dataclass(frozen=True)
class Fixed:
    key: object
    value: Any = field(compare=False)


@dataclass(frozen=True)
class Built:
    """`build(*parts)`, which is new each time."""

    build: Callable[..., Any]
    parts: tuple[Template, ...]


Template = Hole | Fixed | Built


def plain(value: Any) -> Fixed:
    return Fixed(value_key(value), value)


def itself(value: Any) -> Fixed:
    return Fixed(id(value), value)


def fill(template: Template, leaf: Callable[[Hole], Any], made: list[Any] | None = None) -> Any:
    """What is built on the way is added to `made`."""
    if type(template) is Hole:
        return leaf(template)
    if type(template) is Fixed:
        return template.value
    assert type(template) is Built
    value = template.build(*[fill(each, leaf, made) for each in template.parts])
    if made is not None:
        made.append(value)
    return value


def outline(template: Template) -> object:
    """Equal for templates that differ only in their numbers, whether those are constants or holes."""
    if isinstance(template, Built):
        return template.build, *map(outline, template.parts)
    if isinstance(template, Hole):
        return "number" if template.kind else "array"
    return "number" if isinstance(template.value, int | float | complex | np.number) else template


def arrays_in(template: Template) -> list[int]:
    """The positions of the holes that are not for numbers, each once."""
    if isinstance(template, Built):
        return [*dict.fromkeys(at for each in template.parts for at in arrays_in(each))]
    return [template.position] if isinstance(template, Hole) and template.kind is None else []


def from_arrays(arrays: Sequence[Any]) -> Callable[[Hole], Any]:
    return lambda hole: arrays[hole.position] if hole.kind is None else hole.kind(arrays[hole.position][()])


def container(value: Any, items: dict[Any, Template]) -> Built:
    """For a tuple, a list or a dict with these items."""
    if isinstance(value, dict):
        return Built(_dict, (itself(type(value)), plain(tuple(items)), *items.values()))
    return Built(_sequence, (itself(type(value)), *items.values()))


def is_container(value: Any) -> bool:
    return type(value) in (tuple, list, dict) or (isinstance(value, tuple) and hasattr(value, "_make"))


def _dict(kind: type, keys: Sequence[Any], *items: Any) -> Any:
    return kind(zip(keys, items, strict=True))


def _sequence(kind: Any, *items: Any) -> Any:
    return getattr(kind, "_make", kind)(items)


def closure(model: FunctionType, defaults: Template, keyword_defaults: Template, cells: Sequence[Template]) -> Built:
    return Built(_function, (itself(model.__code__), itself(model.__globals__), defaults, keyword_defaults, *cells))


def _function(code: Any, space: Any, defaults: Any, keyword_defaults: Any, *cells: CellType) -> FunctionType:
    made = FunctionType(code, space, None, defaults, cells)
    made.__kwdefaults__ = keyword_defaults
    return made


def partial(function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


def is_filled(cell: CellType) -> bool:
    return cell != CellType()  # An empty one compares with another without looking inside.


def contents(made: Sequence[Any]) -> list[list[int]]:
    """It differs once any of these lists, dicts or cells has been changed."""
    found = []
    for each in made:
        if type(each) is CellType:
            found.append([id(each.cell_contents)] if is_filled(each) else [])
        elif type(each) in (list, dict):
            found.append([*map(id, each), *(map(id, each.values()) if type(each) is dict else ())])
    return found
