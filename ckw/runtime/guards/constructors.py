"""What calling a class does."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from types import FunctionType
from typing import Any

from ckw.runtime.guards import purity
from ckw.runtime.guards.objects import MISSING, class_member
from ckw.runtime.guards.statements import Actions


def construct(o: Actions, kind: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if issubclass(kind, enum.Enum):
        return o.pure(kind, args, keywords)
    if purity.is_library(kind.__module__) or class_member(type(kind), "__call__") is not vars(type)["__call__"]:
        return o.opaque(kind, args, keywords)
    make, start = (o.member(kind, name) for name in ("__new__", "__init__"))
    is_written = type(start) is FunctionType and (
        purity.module_of(start) == "collections" or not purity.is_generated(start)
    )
    if issubclass(kind, BaseException) and type(make) is not staticmethod:
        made = kind.__new__(kind, *map(o.settled, args))
        (o.callable(start) if is_written else start)(made, *made.args, **keywords)
        return made
    if make is object.__new__ and (is_written or (start is object.__init__ and not args and not keywords)):
        o.call(start, made := object.__new__(kind), *args, **keywords)
        return made
    if make is object.__new__ and _has_only_fields(kind, start):
        return _dataclass(o, kind, args, keywords)
    if start is object.__init__ and type(make) is staticmethod and purity.is_generated(make.__func__):  # A named tuple.
        for default in make.__func__.__defaults__ or ():
            o.adopt(default, kind.__name__)
        return kind(*args, **keywords)
    return o.opaque(kind, args, keywords)


def _has_only_fields(kind: type, start: Any) -> bool:
    """Whether its `__init__` is one that `dataclasses` wrote, and takes nothing but its fields."""
    if not dataclasses.is_dataclass(kind) or type(start) is not FunctionType or not purity.is_generated(start):
        return False
    return {*inspect.signature(kind).parameters} == {each.name for each in dataclasses.fields(kind) if each.init}


def _dataclass(o: Actions, kind: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    made, given = object.__new__(kind), inspect.signature(kind).bind(*args, **keywords).arguments
    for field in dataclasses.fields(kind):
        if (value := given.get(field.name, MISSING)) is MISSING:
            if field.default_factory is not dataclasses.MISSING:
                value = o.call(o.adopt(field.default_factory, field.name))
            elif (value := field.default) is dataclasses.MISSING:
                continue
            else:
                o.adopt(value, field.name)
        if kind.__dataclass_params__.frozen:
            object.__setattr__(made, field.name, value)
        else:
            o.set_attribute(made, field.name, value)
    if hasattr(kind, "__post_init__"):
        o.call(o.attribute(made, "__post_init__"))
    return made
