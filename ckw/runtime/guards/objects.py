"""What a twin does to objects: it reads their attributes and items, goes through them, and hands them to others."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ckw.runtime.guards import purity
from ckw.runtime.guards.purity import CONTAINERS, VIEWS
from ckw.runtime.guards.reads import Path, Reads
from ckw.runtime.guards.rewrite import Pattern
from ckw.runtime.values.arguments import is_array_type

MISSING: Any = object()
# A longer container of plain values gets one check, and none of its numbers can become a parameter.
_MAX_ITEMISED = 64
_OF_CONTAINERS = ("maxlen",)  # Their attributes that are not methods.
_SEQUENCES = (list, tuple, collections.deque)


def class_member(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def _getter(kind: type) -> Any:
    return class_member(kind, "__getattribute__")


def _lacks(getter: Callable[[Any, str], Any], owner: Any, name: str) -> bool:
    try:
        getter(owner, name)
    except AttributeError:
        return True
    return False


def contents(array: Any) -> object:
    return array.dtype, array.shape, array.tobytes()


class Objects(Reads):
    """The methods here that return an object return the user's own, or a stand-in for a number or an argument."""

    def __init__(self) -> None:
        super().__init__()
        self._using: set[int] = set()

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def pure(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return function(*[self.use(each) for each in args], **{name: self.use(x) for name, x in keywords.items()})

    def opaque(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Calls what cannot be seen through."""
        self.unseen(f"calls {describe(function)}", function, *args, *keywords.values())
        return function(*args, **keywords)

    def changing(self, owner: Any, name: Any, value: Any) -> Any:
        """Notes a change to an object. Returns what to store in it."""
        raise NotImplementedError

    def original(self, value: Any) -> Any:
        """The object that a stand-in stands for. Any other value is itself."""
        return value

    def class_of(self, value: Any) -> type:
        """For a stand-in, that of what it stands for."""
        return value.__class__ if purity.is_inert(type(value)) else type(value)

    def is_array(self, kind: type) -> bool:
        return is_array_type(kind)

    def settled(self, value: Any) -> Any:
        """The number that a stand-in stands for, on which the trace then depends. Any other value is itself."""
        return value

    def unseen(self, reason: str, *values: Any) -> None:
        """Notes that code which cannot be watched is about to get these values."""
        self.cannot_prove(reason)

    def array(self, path: Path) -> Any:
        """What computes in place of a captured array. Here it is the array, and its values must stay as they are."""
        self.check_contents(path)
        return path.value

    def check_contents(self, path: Path) -> None:
        if type(path.value) is not np.ndarray or path.value.dtype.hasobject:
            self.cannot_prove(f"needs the values of '{path.label}'")
        elif self.proving and (expression := self.script.call(contents, path.variable)) not in self._checked:
            self._checked.add(expression)
            self.kept_bytes += path.value.nbytes
            self.script.give_up(f"{expression} != {self.script.name(contents(path.value))}")

    def member(self, kind: type, name: str) -> Any:
        """What a class or its bases have under a name, as it is stored there, or MISSING."""
        found = class_member(kind, name)
        if purity.is_library(kind.__module__):
            return found
        expression = self.script.call(class_member, self.lasting(kind, kind.__name__).variable, self.script.name(name))
        if found is MISSING or (
            not callable(found) and not purity.is_plain(type(found)) and hasattr(type(found), "__get__")
        ):
            self.check(f"{expression} is not {self.script.name(found)}")
            return found
        self.read(expression, found, f"{kind.__name__}_{name}", replace=False)
        if type(found) is staticmethod:
            self.follow(found, "{}.__func__", found.__func__)
        return found

    def special(self, value: Any, name: str) -> Any:
        """A special method that is written in Python, or None."""
        kind = type(value)
        if kind is ModuleType or purity.is_inert(kind) or type(found := class_member(kind, name)) is not FunctionType:
            return None
        return None if purity.is_generated(found) and purity.holds_only_data(kind) else self.member(kind, name)

    def attribute(self, owner: Any, name: str) -> Any:
        kind, path = type(owner), self.path(owner)
        if isinstance(owner, enum.Enum):
            self.lasting(owner, owner._name_)
        elif path is None and (purity.is_inert(kind) or kind in CONTAINERS or kind is np.ndarray):
            return getattr(owner, name)
        if kind in CONTAINERS and name not in _OF_CONTAINERS:
            return getattr(owner, name)
        if kind is ModuleType and not self.proving and purity.is_constant(found := vars(owner).get(name)):
            return found
        if self.is_array(kind):
            used = self.use(owner)
            return getattr(used, name) if used is owner else self.attribute(used, name)
        if kind is super:
            return self._inherited(owner, name)
        if isinstance(owner, ModuleType | type):
            self.lasting(owner, owner.__name__)
        custom = self.special(owner, "__getattribute__")
        try:
            return self.call(custom, owner, name) if custom else self.stored(owner, name, _getter(kind))
        except AttributeError:
            if purity.is_inert(kind) or class_member(kind, "__getattr__") is MISSING:
                raise
        return self.call(self.member(kind, "__getattr__"), owner, name)

    def stored(self, owner: Any, name: str, getter: Callable[[Any, str], Any]) -> Any:
        """An attribute as Python finds it when the class does not interfere."""
        kind, path = type(owner), self.path(owner)
        member = class_member(kind, name)
        if path is None or _is_computed(member):
            member = self.member(kind, name)
            if _is_computed(member) and (_takes_priority(member) or not self._has_own(owner, name)):
                return self._bind(member, owner, kind)
        if isinstance(owner, type) and _is_computed(own := class_member(owner, name)) and type(own) is not property:
            return self._bind(self.member(owner, name), None, owner)
        try:
            value = getter(owner, name)
        except AttributeError:
            if path is not None:
                self.check(
                    f"not {self.script.call(_lacks, self.script.name(getter), path.variable, self.script.name(name))}"
                )
            raise
        direct = name.isascii() and name.isidentifier() and getter is _getter(kind) and not hasattr(kind, "__getattr__")
        form = f"{{}}.{name}" if direct else self.script.call(getter, "{}", self.script.name(name))
        return self.follow(owner, form, value, name)

    def _has_own(self, owner: Any, name: str) -> bool:
        if class_member(type(owner), "__dict__") is MISSING or isinstance(owner, type):
            return False
        return self.has_key(self.stored(owner, "__dict__", object.__getattribute__), name)

    def _bind(self, member: Any, owner: Any, kind: type) -> Any:
        if isinstance(member, property) and type(member).__get__ is property.__get__:
            return self.call(self.adopt(member.fget, ""), owner) if member.fget else member.__get__(owner)
        self.lasting(member)
        return self.call(type(member).__get__, member, owner, kind)

    def _inherited(self, proxy: Any, name: str) -> Any:
        bases = proxy.__self_class__.__mro__
        for base in bases[bases.index(proxy.__thisclass__) + 1 :]:
            member = self.member(base, name)
            if name in vars(base):
                return self._bind(member, proxy.__self__, bases[0]) if _is_computed(member) else getattr(proxy, name)
        return getattr(proxy, name)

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


def describe(function: Any) -> str:
    name = getattr(function, "__qualname__", None) or f"a {type(function).__name__}"
    module = purity.module_of(function)
    if type(function) is FunctionType and not purity.is_library(module):
        return f"'{name}', whose source cannot be found or followed"
    return f"{module}.{name}" if module not in ("", "None", "builtins") and " " not in name else name


def _is_computed(member: Any) -> bool:
    """Whether reading it from an instance runs the user's Python."""
    if isinstance(member, property):
        return type(member.fget) is not FunctionType or not purity.is_library(purity.module_of(member.fget))
    getter = class_member(type(member), "__get__")
    return type(getter) is FunctionType and not purity.is_library(purity.module_of(getter))


def _takes_priority(member: Any) -> bool:
    return hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")
