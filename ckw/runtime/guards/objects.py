"""What a twin does to any object: it reads its attributes as Python would, and gives up where it cannot see."""

from __future__ import annotations

import enum
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from ckw.runtime.guards import purity
from ckw.runtime.guards.purity import CONTAINERS
from ckw.runtime.guards.reads import Path, Reads
from ckw.runtime.values.arguments import is_array_type

MISSING: Any = object()
_OF_CONTAINERS = ("maxlen",)  # Their attributes that are not methods.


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

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def use(self, value: Any) -> Any:
        raise NotImplementedError

    def has_key(self, owner: Any, key: Any) -> bool:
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
