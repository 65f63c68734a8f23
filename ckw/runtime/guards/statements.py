"""What a twin's statements do: variables, assignments, `with`, `except` and `match`."""

from __future__ import annotations

import functools
import importlib
import operator
import sys
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

from ckw.runtime.guards import purity
from ckw.runtime.guards.objects import MISSING, class_member
from ckw.runtime.guards.operators import IN_PLACE, Operators
from ckw.runtime.guards.purity import CONTAINERS
from ckw.runtime.guards.rewrite import Pattern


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


for _name in IN_PLACE:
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


class Actions(Operators):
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
            self.store_item(owner, key, value, operator.setitem)
        else:
            owner, key = self._written_array(owner), self.use(key)
            _put(operator.setitem, operator.delitem, owner, key, value if value is MISSING else self.use(value))

    def store_item(self, owner: Any, key: Any, value: Any, setter: Callable[..., None]) -> None:
        if isinstance(owner, tuple) or not self._is_there(self.stored_item, owner, key, value):
            key = self.key(key) if isinstance(owner, dict) else self.use(key)
            value = list(self.iterate(value)) if type(key) is slice and value is not MISSING else value
            _put(setter, operator.delitem, owner, key, self.changing(owner, key, value))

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
        leaves = [*self._parts(values), *self._parts(value)]
        if all(purity.is_inert(type(each)) or self.is_array(type(each)) for each in leaves):
            return self.use(value)
        self.unseen(f"matches a {type(value).__name__}", value)
        return value

    def _parts(self, value: Any) -> list[Any]:
        return [part for each in self.iterate(value) for part in self._parts(each)] if type(value) is tuple else [value]


def _put(store: Callable[..., None], delete: Callable[..., None], owner: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        delete(owner, key)
    else:
        store(owner, key, value)
