"""The arrays that a function reaches through its globals, its closure and the objects in them.

NumPy would compute `weights * 2` while tracing, and the kernel would never see the weights change. So the function is
traced as a copy in which those arrays are traced ones too.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from ckw.fusion import trees
from ckw.runtime.arguments import is_tensor
from ckw.runtime.watch import contents, global_names

_MAX_DEPTH = 12
_MAX_VISITS = 20_000
_LIBRARIES = ("ckw", "numpy", "scipy", "builtins", "pyopencl")


class Wrapper:
    """A callable that, while tracing, is just the functions in `wrapped`."""

    wrapped: Any

    def rewrap(self, wrapped: Any) -> Any:
        made = copy.copy(self)
        made.wrapped = wrapped
        return made


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


class Capture:
    """`replace(name, array)` gives what stands for each array."""

    def __init__(self, replace: Callable[[str, Any], Any]) -> None:
        self.arrays: list[Any] = []
        self.functions: list[FunctionType] = []
        self._replace = replace
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._holders: list[tuple[Any, list[Any]]] = []  # Mutable containers that lead to arrays, and their items.

    def release(self) -> None:
        self._seen, self._replace = {}, lambda name, array: array

    def changed(self) -> bool:
        """Whether a container has had an item replaced."""
        for holder, items in self._holders:
            if len(holder) != len(items) or not all(map(operator.is_, holder, items)):
                return True
        return False

    def visit(self, value: Any, name: str = "captured", depth: int = 0) -> Any:
        """The value itself if no array is within its reach."""
        if id(value) not in self._seen:
            if (
                depth > _MAX_DEPTH
                or len(self._seen) > _MAX_VISITS
                or isinstance(value, int | float | str | ModuleType | type)
            ):
                return value
            self._seen[id(value)] = value, value
            self._seen[id(value)] = value, self._substitute(value, name, depth + 1)
        return self._seen[id(value)][1]

    def _items(self, items: dict[Any, Any], name: str, depth: int) -> dict[Any, Any] | None:
        """None if they all stay."""
        new = {key: self.visit(each, f"{name}_{key}" if name else key, depth) for key, each in items.items()}
        return None if all(map(operator.is_, new.values(), items.values())) else new

    def _substitute(self, value: Any, name: str, depth: int) -> Any:
        if is_tensor(value):
            if value.dtype.kind not in "biuf":
                return value
            self.arrays.append(value)
            return self._replace(name, value)
        if isinstance(value, FunctionType):
            return self._function(value, depth)
        if isinstance(value, Wrapper):
            return value if (inner := self.visit(value.wrapped, name, depth)) is value.wrapped else value.rewrap(inner)
        if isinstance(value, MethodType):
            parts = self._items({"method": value.__func__, "self": value.__self__}, "", depth)
            return MethodType(*parts.values()) if parts else value
        if isinstance(value, functools.partial):
            parts = self._items({"func": value.func, "args": value.args, "keywords": value.keywords}, "", depth)
            return functools.partial(parts["func"], *parts["args"], **parts["keywords"]) if parts else value
        items = holder = trees.children(value)
        if not isinstance(value, tuple | list | dict) and not _is_library(type(value).__module__):
            holder = getattr(value, "__dict__", None)
            items = holder if items is None else items
        if not items or len(items) > _MAX_VISITS or (new := self._items(dict(items), name, depth)) is None:
            return value
        if holder is not None and not isinstance(value, tuple):
            self._holders.append((value if isinstance(value, list) else holder.values(), list(holder.values())))
        return trees.refill(value, new)

    def _function(self, function: FunctionType, depth: int) -> FunctionType:
        space, code = function.__globals__, function.__code__
        self.functions.append(function)
        named = {} if _is_library(space.get("__name__")) else {x: space[x] for x in global_names(code) if x in space}
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        new_globals = self._items(named, "", depth)
        new_cells = self._items({name: contents(cell) for name, cell in cells.items()}, "", depth)
        defaults = self._items({"default": function.__defaults__, "keyword": function.__kwdefaults__}, "", depth)
        if not (new_globals or new_cells or defaults):
            return function
        closure = [
            cell if not new_cells or new_cells[name] is contents(cell) else CellType(new_cells[name])
            for name, cell in cells.items()
        ]
        made = FunctionType(
            code, space | new_globals if new_globals else space, function.__name__, None, tuple(closure)
        )
        made.__defaults__, made.__kwdefaults__ = (
            defaults.values() if defaults else (function.__defaults__, function.__kwdefaults__)
        )
        return made
