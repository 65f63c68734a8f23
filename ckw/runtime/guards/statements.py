"""What a twin's operators and statements do: variables, arithmetic, tests, assignments and `with`."""

from __future__ import annotations

import collections
import functools
import importlib
import operator
import sys
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ckw.runtime.guards import purity
from ckw.runtime.guards.objects import MISSING, Objects, class_member
from ckw.runtime.guards.purity import CONTAINERS
from ckw.runtime.guards.rewrite import Pattern

_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
# A check of one of these goes by its value, which several objects may have.
_WITH_EQUALS = (int, float, complex, str, bytes, range, np.float64, np.float32, np.int64)
_IN_PLACE = {f"i{name}": name for name in _ARITHMETIC}
_NATIVE = {
    name: getattr(operator, f"__{name}__") for name in (*_ARITHMETIC, *_MIRRORED, *_IN_PLACE, "neg", "pos", "invert")
}


class Assignable:
    """Stands for an object's attributes, items or variables on the left of an assignment, and in `del`."""

    def __init__(self, statements: Actions, owner: Any, get: Callable[..., Any], put: Callable[..., None]) -> None:
        self._statements, self._owner, self._get, self._put = statements, owner, get, put

    def __getitem__(self, key: Any) -> _Updated:
        return _Updated(self._statements, self._get(self._owner, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._put(self._owner, key, value)

    def __delitem__(self, key: Any) -> None:
        self._put(self._owner, key, MISSING)


class _Updated:
    """The left side of `+=` and its like. Its methods are added below."""

    def __init__(self, statements: Actions, value: Any) -> None:
        self.statements, self.value = statements, value


def _updating(name: str) -> Callable[[_Updated, Any], Any]:
    return lambda self, other: self.statements.operate(name, self.value, other)


for _name in _IN_PLACE:
    setattr(_Updated, f"__{_name}__", _updating(_name))


class _Manager:
    def __init__(self, statements: Actions, manager: Any, pattern: Pattern) -> None:
        self._statements, self._manager, self._pattern = statements, manager, pattern

    def _run(self, name: str, *args: Any) -> Any:
        return self._statements.call(self._statements.attribute(self._manager, name), *args)

    def __enter__(self) -> Any:
        return self._statements.unpack(self._run("__enter__"), self._pattern)

    def __exit__(self, *exception: Any) -> Any:
        if exception[0] is not None:
            self._statements.caught()
        return self._run("__exit__", *exception)


def _cell(function: FunctionType, name: str) -> tuple[int, CellType] | None:
    names = function.__code__.co_freevars
    return (names.index(name), (function.__closure__ or ())[names.index(name)]) if name in names else None


class Actions(Objects):
    def kept(self, value: Any, place: str) -> Any:
        """What goes into an object that outlives the trace, when the function puts this value there."""
        return value

    def variable(self, function: FunctionType, name: str, value: Any, replace: bool = True) -> Any:
        """A read of a global, a builtin or a cell. Without `replace`, the value may be a local's of that name."""
        if (cell := _cell(function, name)) is not None:
            owner, form = function, f"{{}}.__closure__[{cell[0]}].cell_contents"
            found = value if replace else cell[1].cell_contents
        elif name in (owner := function.__globals__):  # type: ignore[assignment]
            form, found = f"{{}}[{self.script.name(name)}]", function.__globals__[name]
        else:
            self.check(f"{self.script.name(name)} in {self.lasting(owner).variable}")
            return value
        path = self.path(owner) or self.lasting(owner)
        self.reading(path)
        given = self.read(form.format(path.variable), found, name, replace)
        return given if replace else value

    def variables(self, function: FunctionType) -> Assignable:
        return Assignable(self, function, self._get_variable, self._set_variable)

    def _get_variable(self, function: FunctionType, name: str) -> Any:
        cell = _cell(function, name)
        if cell is None and name not in function.__globals__:
            raise NameError(f"name {name!r} is not defined")
        return self.variable(function, name, cell[1].cell_contents if cell else function.__globals__[name])

    def _set_variable(self, function: FunctionType, name: str, value: Any) -> None:
        if self._is_there(self._get_variable, function, name, value):
            return
        self.cannot_prove(f"changes '{name}'")
        value = value if value is MISSING else self._keep(value, name)
        if (cell := _cell(function, name)) is not None:
            _put(setattr, delattr, cell[1], "cell_contents", value)
        else:
            _put(operator.setitem, operator.delitem, function.__globals__, name, value)

    def imported(self, function: FunctionType, module: str, name: str) -> Any:
        return self.attribute(importlib.import_module(module, function.__globals__.get("__package__")), name)

    def _keep(self, value: Any, place: str) -> Any:
        return self.adopt(self.kept(value, place), place)

    def _is_there(self, get: Callable[[Any, Any], Any], owner: Any, key: Any, value: Any) -> bool:
        """Whether this only puts an array back in its place, as `+=` does."""
        if (array := self.original(value)) is value:
            return False
        try:
            return self.original(get(owner, key)) is array
        except (LookupError, AttributeError, NameError):
            return False

    def changing(self, owner: Any, name: Any, value: Any) -> Any:
        """Notes a change to an object. Returns what to store in it."""
        if isinstance(owner, type | ModuleType):
            self.lasting(owner, owner.__name__)
        if (path := self.path(owner)) is None:
            return value
        name = name if isinstance(name, str) else ""
        value = value if value is MISSING else self._keep(value, ".".join(filter(None, (path.label, name))))
        self.writing(owner, name)
        return value

    def attributes(self, owner: Any) -> Assignable:
        return Assignable(self, owner, self.attribute, self.set_attribute)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        custom = self.special(owner, "__delattr__" if value is MISSING else "__setattr__")
        if custom is not None:
            self.call(custom, owner, name, *(() if value is MISSING else (value,)))
        elif self.is_array(type(owner)):
            _put(setattr, delattr, self._written_array(owner), name, value)
        else:
            self.store_attribute(owner, name, value, setattr)

    def store_attribute(self, owner: Any, name: str, value: Any, setter: Callable[..., None]) -> None:
        member = class_member(type(owner), name)
        if isinstance(member, property) and member.fset and value is not MISSING:
            self.call(self.member(type(owner), name).fset, owner, value)
            return
        if type(class_member(type(member), "__set__")) is FunctionType or isinstance(member, property):
            self.unseen(f"sets '{name}' through a {type(member).__name__}", owner)
        elif self._is_there(self.attribute, owner, name, value):
            return
        _put(setter, delattr, owner, name, self.changing(owner, name, value))

    def items(self, owner: Any) -> Assignable:
        return Assignable(self, owner, self.item, self.set_item)

    def set_item(self, owner: Any, key: Any, value: Any) -> None:
        if (custom := self.special(owner, "__delitem__" if value is MISSING else "__setitem__")) is not None:
            self.call(custom, owner, key, *(() if value is MISSING else (value,)))
            return
        if isinstance(owner, CONTAINERS):
            if not isinstance(owner, tuple) and self._is_there(self.stored_item, owner, key, value):
                return
            key = self.key(key) if isinstance(owner, dict) else self.use(key)
            value = list(self.iterate(value)) if type(key) is slice and value is not MISSING else value
            value = self.changing(owner, key, value)
        else:
            owner, key = self._written_array(owner), self.use(key)
            value = value if value is MISSING else self.use(value)
        _put(operator.setitem, operator.delitem, owner, key, value)

    def _written_array(self, owner: Any) -> Any:
        used = self.use(owner)
        if used is owner and self.path(owner) is not None:
            self.cannot_prove(f"changes '{self.lasting(owner).label}'")
        return used

    def operate(self, name: str, *operands: Any) -> Any:
        first, last = operands[0], operands[-1]
        if not (purity.is_inert(type(first)) and purity.is_inert(type(last))):
            if (result := self._by_methods(name, *operands)) is not NotImplemented:
                return result
            if isinstance(first, CONTAINERS) and name not in _MIRRORED and not self.is_array(type(last)):
                return self._combine(name, first, last)
            if name in ("eq", "ne") and all(map(_compares_by_identity, operands)):
                return self.identical(first, last) == (name == "eq")
        if name in _IN_PLACE:
            return _NATIVE[name](self._written_array(first), self.use(last))
        return _NATIVE[name](*map(self.use, operands))

    def _by_methods(self, name: str, first: Any, *rest: Any) -> Any:
        """Python's rules for operators, where the methods that decide are written in Python. Else NotImplemented."""
        plain = _IN_PLACE.get(name, name)
        tries = [(first, each, rest) for each in dict.fromkeys((name, plain))]
        if rest and (purity.is_plain(type(first)) or self.special(first, f"__{plain}__")):
            reflected = (rest[0], _MIRRORED.get(plain, f"r{plain}"), (first,))
            derived = type(rest[0]) is not type(first) and isinstance(rest[0], type(first))
            tries.insert(len(tries) - 1 if derived else len(tries), reflected)
        for owner, method, others in tries:
            custom = self.special(owner, f"__{method}__")
            if custom is not None and (result := self.call(custom, owner, *others)) is not NotImplemented:
                return result
        return NotImplemented

    def _combine(self, name: str, first: Any, last: Any) -> Any:
        """Joins or repeats containers, which does nothing to their items."""
        last = self.shallow(last) if isinstance(last, CONTAINERS) else self.use(last)
        if name in _IN_PLACE and hasattr(first, f"__{name}__"):
            return _NATIVE[name](first, self.changing(first, "", last))
        if type(first) not in CONTAINERS and not isinstance(first, tuple):
            return _NATIVE[name](self.use(first), last)
        return _NATIVE[name](self.shallow(first), last)

    def identical(self, a: Any, b: Any) -> bool:
        if a.__class__ is b.__class__ and a.__class__ in _WITH_EQUALS:
            a, b = self.settled(a), self.settled(b)
            if repr(a) == repr(b):
                self.cannot_prove(f"tests whether two equal values of {type(a).__name__} are one object")
        if a is b:  # Two paths to one object are checked already.
            return True
        if a is None or b is None:  # So is the other's type.
            return False
        same = self.original(a) is self.original(b)
        if (first := self.place_of(a)) is not None and (second := self.place_of(b)) is not None:
            self.check(f"({first} is {second}) != {same}")
        return same

    def within(self, item: Any, container: Any) -> bool:
        if (custom := self.special(container, "__contains__")) is not None:
            return self.truth(self.call(custom, container, item))
        if isinstance(container, dict | set | frozenset):
            return self.has_key(container, self.key(item))
        if isinstance(container, (list, tuple, collections.deque, *purity.VIEWS)) or self.special(
            container, "__iter__"
        ):
            return any(self._equal(item, each) for each in self.iterate(container))
        return self.use(item) in self.use(container)

    def _equal(self, a: Any, b: Any) -> bool:
        plain = purity.is_plain(a.__class__) and purity.is_plain(b.__class__)
        return a is b or (not plain and self.identical(a, b)) or self.truth(self.operate("eq", a, b))

    def truth(self, value: Any) -> bool:
        kind = type(value)
        if purity.is_inert(kind):
            return bool(value)
        if (custom := self.special(value, "__bool__")) is not None:
            return bool(self.call(custom, value))
        if not hasattr(kind, "__bool__"):
            return not hasattr(kind, "__len__") or bool(self.len(value))
        return bool(self.use(value))

    def tested(self, value: Any) -> Any:
        """For `and` and `or`, which test the value again themselves."""
        if not purity.is_inert(type(value)):
            self.truth(value)
        return value

    def len(self, value: Any) -> Any:
        if (custom := self.special(value, "__len__")) is not None:
            return self.call(custom, value)
        if isinstance(value, CONTAINERS):
            return self.length(value, next(each for each in CONTAINERS if isinstance(value, each)))
        return len(value if type(value) in purity.VIEWS and self.path(value) is None else self.use(value))

    def manager(self, value: Any, pattern: Pattern) -> Any:
        """For `with`."""
        if self.special(value, "__enter__") is not None:
            return _Manager(self, value, pattern)
        return self.use(value)

    def callable(self, function: Any) -> Callable[..., Any]:
        """The function, for code that only calls it and hands on the result."""
        return functools.partial(self.call, function)

    def classes(self, value: Any) -> Any:
        """For `except` and `isinstance`."""
        if isinstance(value, tuple):
            return tuple(map(self.classes, self.iterate(value)))
        if not isinstance(value, type):  # A union.
            self.follow(value, "{}.__args__", getattr(value, "__args__", None), replace=False)
            self.classes(getattr(value, "__args__", ()))
        return value

    def caught(self) -> None:
        if isinstance(sys.exception(), NameError | ImportError):
            self.cannot_prove("goes on without a name or a module that may appear later")

    def subject(self, value: Any, values: tuple[Any, ...], classes: tuple[Any, ...]) -> Any:
        """For `match`, given what its patterns name."""
        self.use(values)
        return self.use(value)


def _compares_by_identity(value: Any) -> bool:
    return (
        value is None or class_member(type(value), "__eq__") is object.__eq__ or isinstance(value, type | FunctionType)
    )


def _put(store: Callable[..., None], delete: Callable[..., None], owner: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        delete(owner, key)
    else:
        store(owner, key, value)
