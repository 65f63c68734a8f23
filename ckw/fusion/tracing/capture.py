"""The state that a function reaches through its globals, its closure and the objects in them.

NumPy would compute `weights * 2` while tracing, and the kernel would never see the weights change. So the function is
traced as a copy in which those arrays are traced ones too. Everything else that it can reach is watched.
"""

from __future__ import annotations

import copy
import functools
import operator
import random
import site
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from ckw.fusion.mistakes import unsupported
from ckw.fusion.tracing import trees
from ckw.fusion.tracing.array import Traced
from ckw.fusion.tracing.arraylikes import check_plain
from ckw.runtime.guards.watch import contents, global_names, named_by, with_nested
from ckw.runtime.values.arguments import is_tensor

_MAX_DEPTH = 16
_MAX_VISITS = 20_000
_OPAQUE = frozenset({"ckw", "numpy", "scipy", "builtins", "pyopencl"})
_LIBRARIES = _OPAQUE | sys.stdlib_module_names
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_ABSENT = object()


class Wrapper:
    """A callable that, while tracing, is just the functions in `wrapped`."""

    wrapped: Any

    def rewrap(self, wrapped: Any) -> Any:
        made = copy.copy(self)
        made.wrapped = wrapped
        return made


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _names(code: CodeType) -> Iterator[str]:
    """The attributes that it may ask for."""
    return (name for part in with_nested(code) for name in (*part.co_names, *part.co_consts) if isinstance(name, str))


def _read(owner: Any, names: Collection[Any] | None) -> dict[Any, Any]:
    """A container's items, or the named attributes of anything else. No property runs."""
    if isinstance(owner, list | tuple | deque):
        return dict(enumerate(owner))
    if isinstance(owner, CellType):
        return {"": contents(owner)}
    if isinstance(owner, dict):
        return owner if names is None else {name: owner.get(name, _ABSENT) for name in names}
    own = getattr(owner, "__dict__", {})
    slot = {name: isinstance(getattr(type(owner), name, None), MemberDescriptorType) for name in names or ()}
    return {name: getattr(owner, name, _ABSENT) if slot[name] else own.get(name, _ABSENT) for name in slot}


def _write(owner: Any, old: dict[Any, Any], new: dict[Any, Any]) -> None:
    if isinstance(owner, list | deque):
        owner.clear()
        return owner.extend(new.values())
    for key in {**old, **new}:
        if (value := new.get(key, _ABSENT)) is old.get(key, _ABSENT):
            continue
        if isinstance(owner, CellType):
            owner.cell_contents = value
        elif value is _ABSENT:
            (operator.delitem if isinstance(owner, dict) else delattr)(owner, key)
        elif isinstance(owner, dict):
            owner[key] = value
        else:
            (setattr if isinstance(owner, type) else object.__setattr__)(owner, key, value)
    return None


def _same(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    return a.keys() == b.keys() and all(map(operator.is_, a.values(), b.values()))


@dataclass
class _Holder:
    """What `owner` held before tracing. The function saw `given` in `seen`, which may be a copy."""

    name: str
    owner: Any
    names: Collection[Any] | None
    held: dict[Any, Any]
    seen: Any
    given: dict[Any, Any]
    watched: bool


class Capture:
    """`replace(name, array)` gives what stands for each array. With None, all stay and count as `frozen`."""

    def __init__(self, replace: Callable[[str, Any], Any] | None) -> None:
        self.functions: list[FunctionType] = []
        self.replaced: list[tuple[Any, tuple[int, ...]]] = []
        self.frozen: dict[int, Any] = {}  # NumPy may compute with these while tracing.
        self.random = False
        self._replace, self._substituting = replace, False
        self._names = {"__call__"}
        self._assigned: set[str] = set()
        self._seen: dict[tuple[int, bool], tuple[Any, Any]] = {}
        self._holders: list[_Holder] = []

    def walk(self, roots: Any) -> Any:
        """The roots, with copies of whatever leads to an array. Only attributes that some function names count."""
        known = 0
        while known < (known := len(self._names)):
            self._seen = {}
            self._visit(roots, "", 0)
        self.functions, self.frozen, self._holders, self._seen = [], {}, [], {}
        self._substituting = self._replace is not None
        return self._visit(roots, "", 0)

    def unfollowed(self) -> list[Any]:
        """The arrays that nothing stands for."""
        replaced = {id(array) for array, _ in self.replaced}
        return [array for key, array in self.frozen.items() if key not in replaced]

    def undo(self) -> None:
        """Takes back what the function did to the state that it reached."""
        for each in self._holders:
            if each.seen is each.owner and not _same(now := dict(_read(each.owner, each.names)), each.held):
                _write(each.owner, now, each.held)

    def commit(self) -> None:
        """Passes on what the function did to the copies. The state has then changed, so each call traces again."""
        changes = []
        for each in self._holders:
            originals = {id(value): each.held[key] for key, value in each.given.items()}
            if not _same(now := _read(each.seen, each.names), each.given):
                now = {key: originals.get(id(value), value) for key, value in now.items()}
                if leaked := [key for key, value in now.items() if trees.holds_traced(value)]:
                    self.undo()
                    place = ".".join(filter(None, (each.name, str(leaked[0]))))
                    unsupported(f"keeping a traced value in '{place}'", "return it, or assign to an array's [...]")
                changes.append((each, now))
        for each, now in changes:
            if each.seen is not each.owner:
                _write(each.owner, each.held, now)
        self._holders = [_Holder("", x.owner, x.names, x.held, None, {}, True) for x in self._holders if x.watched]
        self._seen, self._replace = {}, None

    def changed(self) -> bool:
        for each in self._holders:
            if not _same(_read(each.owner, each.names), each.held):
                return True
        for array, shape in self.replaced:
            if array.shape != shape:
                return True
        return self.random

    def _visit(self, value: Any, name: str, depth: int) -> Any:
        """The value itself if no array is within its reach."""
        key = id(value), self._substituting
        if key not in self._seen:
            if depth > _MAX_DEPTH or len(self._seen) > _MAX_VISITS or isinstance(value, int | float | str | None):
                return value
            self._seen[key] = value, value
            self._seen[key] = value, self._substitute(value, name, depth + 1)
        return self._seen[key][1]

    def _items(self, items: dict[Any, Any], name: str, depth: int) -> dict[Any, Any]:
        return {key: self._visit(x, "_".join(filter(None, (name, str(key)))), depth) for key, x in items.items()}

    def _hold(self, owner: Any, names: Collection[Any] | None, name: str, depth: int, watched: bool = True) -> Any:
        """The owner, or a copy of it if any of its items is replaced."""
        held = dict(_read(owner, names))
        given, seen = self._items(held, name, depth), owner
        if isinstance(owner, tuple):
            return owner if _same(given, held) else trees.refill(owner, given)
        if not _same(given, held):
            seen = CellType() if isinstance(owner, CellType) else copy.copy(owner)
            _write(seen, held, given)
        self._holders.append(_Holder(name, owner, names, held, seen, given, watched))
        return seen

    def _namespace(self, owner: type | ModuleType, depth: int) -> None:
        """A class or module cannot be copied, so the arrays behind it stay as they are."""
        if isinstance(owner, ModuleType) and str(vars(owner).get("__file__")).startswith(_INSTALLED):
            return
        substituting, self._substituting = self._substituting, False
        for each in owner.__mro__ if isinstance(owner, type) else [owner]:
            module = each.__module__ if isinstance(each, type) else each.__name__
            if _package(module) not in _LIBRARIES and (names := sorted(self._names & vars(each).keys())):
                self._hold(each, names, each.__name__, depth)
        self._substituting = substituting

    def _substitute(self, value: Any, name: str, depth: int) -> Any:
        if is_tensor(value):
            if self._replace is None or not self._substituting or value.dtype.kind not in "biuf":
                return self.frozen.setdefault(id(value), value)
            self.replaced.append((value, value.shape))
            return self._replace(name, value)
        if trees.is_array(value) and not isinstance(value, Traced):
            check_plain(value, name)
        self.random |= isinstance(value, np.random.Generator | np.random.RandomState | random.Random)
        if isinstance(value, FunctionType):
            return self._function(value, depth)
        if isinstance(value, Wrapper):
            inner = self._visit(value.wrapped, name, depth)
            return value if inner is value.wrapped else value.rewrap(inner)
        if isinstance(value, MethodType):
            parts = value.__func__, value.__self__
            return value if (new := self._hold(parts, None, "", depth)) is parts else MethodType(*new)
        if isinstance(value, functools.partial):
            bound = value.func, value.args, value.keywords
            new = self._hold(bound, None, name, depth)
            return value if new is bound else functools.partial(new[0], *new[1], **new[2])
        if isinstance(value, property | staticmethod | classmethod):
            self._visit(value.fget if isinstance(value, property) else value.__func__, name, depth)
        elif isinstance(value, type | ModuleType):
            self._namespace(value, depth)
        elif isinstance(value, tuple | list | deque | dict):
            return self._hold(value, None, name, depth) if len(value) <= _MAX_VISITS else value
        elif _package(type(value).__module__) not in _OPAQUE:
            self._visit(type(value), name, depth)
            own = {key for key, each in getattr(value, "__dict__", {}).items() if is_tensor(each)}
            present = {
                key for key, each in _read(value, self._names.intersection(dir(value))).items() if each is not _ABSENT
            }
            names = sorted(own | present | self._assigned)
            return self._hold(value, names, name, depth) if names else value
        return value

    def _function(self, function: FunctionType, depth: int) -> FunctionType:
        space, code = function.__globals__, function.__code__
        self.functions.append(function)
        if _package(space.get("__name__")) not in _LIBRARIES:
            self._names.update(_names(code))
            self.random |= "random" in code.co_names
            self._assigned.update(named_by(code, "STORE_ATTR"))
            named = [*global_names(code), *named_by(code, "STORE_GLOBAL")]
            space = self._hold(space, named, "", depth, watched=False)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = tuple(self._hold(cell, None, name, depth, watched=False) for name, cell in cells)
        defaults = function.__defaults__, function.__kwdefaults__
        new_defaults = self._hold(defaults, None, "default", depth)
        if (
            space is function.__globals__
            and new_defaults is defaults
            and all(map(operator.is_, closure, function.__closure__ or ()))
        ):
            return function
        made = FunctionType(code, space, function.__name__, None, closure)
        made.__defaults__, made.__kwdefaults__ = new_defaults
        return made
