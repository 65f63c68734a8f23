"""What a twin does to the items of objects: it reads them, goes through them, and hands them to pure code."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from ckw.runtime.guards import purity
from ckw.runtime.guards.objects import Objects, class_member
from ckw.runtime.guards.purity import CONTAINERS, VIEWS
from ckw.runtime.guards.rewrite import Pattern

# A longer container of plain values gets one check, and none of its numbers can become a parameter.
_MAX_ITEMISED = 64
_SEQUENCES = (list, tuple, collections.deque)


class Items(Objects):
    def __init__(self) -> None:
        super().__init__()
        self._using: set[int] = set()

    def slice(self, *parts: Any) -> slice:
        return slice(*parts)

    def item(self, owner: Any, key: Any) -> Any:
        if purity.is_inert(type(owner)) or isinstance(owner, enum.EnumType):
            return owner[self.use(key)]
        if (custom := self.special(owner, "__getitem__")) is not None:
            return self.call(custom, owner, key)
        if isinstance(owner, type):
            getter = getattr(class_member(owner, "__class_getitem__"), "__func__", None)
            if getter is None or purity.module_of(getter) == "typing":
                return owner[key]  # type: ignore[index]
            return self.call(self.attribute(owner, "__class_getitem__"), key)
        return self.stored_item(owner, key) if isinstance(owner, CONTAINERS) else self.use(owner)[self.use(key)]

    def stored_item(self, owner: Any, key: Any) -> Any:
        base = next(each for each in CONTAINERS if isinstance(owner, each))
        if base is dict:
            key = self.key(key)
            if not self.has_key(owner, key):
                return self._missing(owner, key)
            form = f"{{}}[{self.spell(key)}]" if self.path(owner) else ""
        elif type(key := self.use(key)) is slice:
            return self.shallow(owner)[key]
        else:
            key = range(self.length(owner, base))[key] if self.path(owner) else key
            form = f"{{}}[{key}]" if self.path(owner) else ""
        if type(owner) is not base and form:
            form = self.script.call(base.__getitem__, "{}", self.spell(key))
        return self.follow(owner, form, base.__getitem__(owner, key), key if type(key) in (int, str) else "")

    def _missing(self, owner: Any, key: Any) -> Any:
        if (custom := self.special(owner, "__missing__")) is not None:
            return self.call(custom, owner, key)
        if isinstance(owner, collections.defaultdict) and owner.default_factory:
            made = self.call(self.attribute(owner, "default_factory"))
            return owner.setdefault(key, self.changing(owner, key, made))
        raise KeyError(key)

    def has_key(self, owner: Any, key: Any) -> bool:
        """Of a dict or a set."""
        test = next(each for each in (dict, set, frozenset) if isinstance(owner, each)).__contains__
        form = self.script.call(test, "{}", self.spell(key)) if self.path(owner) else ""
        return bool(self.follow(owner, form, test(owner, key), replace=False))

    def key(self, value: Any) -> Any:
        """A value that is about to be hashed and compared."""
        value = self.settled(self.original(value))
        kind = type(value)
        if kind is tuple:
            return tuple(map(self.key, self.iterate(value)))
        if class_member(kind, "__hash__") is object.__hash__ or purity.is_constant(value):
            self.identity(value)
        else:
            self.use(value)
        return value

    def identity(self, value: Any) -> int:
        value = self.original(value)
        return int(self.follow(value, "id({})", id(value), replace=False))

    def length(self, owner: Any, base: Any) -> int:
        form = "len({})" if type(owner) is base else self.script.call(base.__len__, "{}")
        return int(self.follow(owner, form, base.__len__(owner), replace=False))

    def shallow(self, owner: Any) -> Any:
        """A container of Python's own type with the same items, all of which have been read."""
        if self.path(owner) is None and type(owner) in CONTAINERS:
            return owner
        if isinstance(owner, dict):
            keys = self._listed(owner, "tuple({})", tuple(owner))
            if len(keys) > _MAX_ITEMISED and self.all_plain(owner, "{}.values()", owner.values()):
                return dict(owner.items())
            return {key: self.stored_item(owner, key) for key in keys}
        if isinstance(owner, set | frozenset):
            self._listed(owner, "tuple({})", tuple(owner))
            return owner
        base: Any = next(each for each in _SEQUENCES if isinstance(owner, each))
        limit = [self.attribute(owner, "maxlen")] if base is collections.deque else []
        return base(self._elements(owner, base), *map(self.settled, limit))

    def _listed(self, owner: Any, form: str, keys: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self.all_plain(owner, form, keys):
            return tuple(map(self.key, self.iterate(self.follow(owner, form, keys))))
        return keys

    def _elements(self, owner: Any, base: Any) -> Iterator[Any]:
        if self.length(owner, base) > _MAX_ITEMISED and self.all_plain(owner, "iter({})", base.__iter__(owner)):
            return base.__iter__(owner)  # type: ignore[no-any-return]
        return (self.stored_item(owner, at) for at, _ in enumerate(base.__iter__(owner)))

    def iterate(self, value: Any, pattern: Pattern = None) -> Iterable[Any]:
        """Something with the same items, each of which is read as it is reached, and unpacked if there is a pattern."""
        items = self._iterable(value)
        return items if pattern is None else (self.unpack(each, pattern) for each in items)

    def _iterable(self, value: Any) -> Any:
        kind, is_new = type(value), self.path(value) is None
        if is_new and (kind in CONTAINERS or kind in VIEWS or purity.is_inert(kind) or purity.is_iterator(kind)):
            return value
        if (custom := self.special(value, "__iter__")) is not None:
            return self.iterator(self.call(custom, value))
        if isinstance(value, _SEQUENCES):
            return self._elements(value, next(each for each in _SEQUENCES if isinstance(value, each)))
        if isinstance(value, dict):
            return self._listed(value, "tuple({})", tuple(value))
        if isinstance(value, CONTAINERS):
            return self.shallow(value)
        if isinstance(value, type):  # An enumeration.
            return value
        if not hasattr(kind, "__iter__") and self.special(value, "__getitem__"):
            return self._by_position(value)
        return self.use(value)

    def iterator(self, value: Any) -> Any:
        if (step := self.special(value, "__next__")) is not None:
            return self._steps(step, value)
        if self.path(value) is not None or not purity.is_iterator(type(value)):
            self.unseen(f"advances a {type(value).__name__} that it did not make", value)
        return value

    def _steps(self, step: Any, iterator: Any) -> Iterator[Any]:
        while True:
            try:
                item = self.call(step, iterator)
            except StopIteration:
                return
            yield item

    def _by_position(self, value: Any) -> Iterator[Any]:
        position = 0
        while True:
            try:
                item = self.item(value, position)
            except IndexError:
                return
            yield item
            position += 1

    def unpack(self, value: Any, pattern: Pattern) -> Any:
        """Something that unpacks as the value does."""
        if pattern is None or pattern is ...:
            return value
        items = self.iterate(value)
        if not any(isinstance(each, tuple) for each in pattern):
            return items
        items = list(items)
        if ... in pattern:
            at = pattern.index(...)
            pattern = (*pattern[:at], *[None] * (len(items) - len(pattern) + 1), *pattern[at + 1 :])
        return list(map(self.unpack, items, pattern)) if len(items) == len(pattern) else items

    def shared(self, value: Any, patterns: Pattern) -> Any:
        """For a value that is assigned to several targets, some of which unpack it."""
        if self.path(value) or any(isinstance(part, tuple) for each in patterns for part in each or ()):
            self.use(value)
            self.cannot_prove("unpacks a value and keeps it in one assignment")
        return value

    def mapping(self, value: Any) -> Any:
        """For `**`."""
        if isinstance(value, dict):
            return self.shallow(value)
        return {self.key(key): self.item(value, key) for key in self.iterate(self.call(self.attribute(value, "keys")))}

    def make_set(self, items: Iterable[Any]) -> set[Any]:
        return set(map(self.key, items))

    def use(self, value: Any) -> Any:
        """The value for code that is not watched, but is pure. Everything that it could find there is read first."""
        kind, path = type(value), self._paths.get(id(value))
        if purity.is_inert(kind):
            if path is not None:
                self.same_object(value)
            return value
        if self.is_array(kind) and path is not None:
            self.reading(path)
            return self.array(path)
        if (kind is np.ndarray and not value.dtype.hasobject) or (self.is_array(kind) and kind is not np.ndarray):
            return value
        if kind in CONTAINERS or (isinstance(value, tuple) and purity.holds_only_data(kind)):
            return self._once(self._use_items, value, value)
        if kind is slice:
            parts = (
                self.follow(value, f"{{}}.{name}", getattr(value, name), name) for name in ("start", "stop", "step")
            )
            return slice(*map(self.use, parts))
        if path is None and (kind in VIEWS or purity.is_iterator(kind)):
            return map(self.use, value) if kind not in VIEWS else self._use_view(value)
        if purity.is_pure(value) or (isinstance(value, type) and purity.is_library(value.__module__)):
            return value
        if kind in (FunctionType, MethodType, functools.partial) and not self._using:
            return functools.update_wrapper(functools.partial(self._call_for_native, value), value, updated=())
        if not (purity.holds_only_data(kind) and self._once(self._use_fields, value, True)):
            self.unseen(f"computes with a {kind.__name__}{f', {path.label!r}' if path and path.label else ''}", value)
        return value

    def _once(self, use: Callable[[Any], Any], value: Any, again: Any) -> Any:
        """For a value that may hold itself, and then gives `again`."""
        if id(value) in self._using:
            return again
        self._using.add(id(value))
        try:
            return use(value)
        finally:
            self._using.remove(id(value))

    def _call_for_native(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        return self.use(self.call(function, *args, **keywords))

    def _use_view(self, view: Any) -> Any:
        used = list(map(self.use, view))
        return view if all(map(operator.is_, used, view)) or type(view) is type({}.keys()) else used

    def _use_items(self, container: Any) -> Any:
        items = self.shallow(container)
        if isinstance(items, set | frozenset):
            return container if all(self.use(each) is each for each in items) else set(map(self.use, items))
        before = list(container.values() if type(items) is dict else container)
        used = [self.use(each) for each in (items.values() if type(items) is dict else items)]
        if all(map(operator.is_, used, before)):
            return container
        if type(items) is dict:
            return dict(zip(items, used, strict=True))
        return getattr(container, "_make", type(container))(used)

    def _use_fields(self, record: Any) -> bool:
        names = [each.name for each in dataclasses.fields(record)]
        return all(self.settled(self.use(self.attribute(record, name))) is getattr(record, name) for name in names)
