"""Notices when a global or closure cell that a kernel or its helpers name has been rebound."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_UNBOUND = object()


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from with_nested(constant) if isinstance(constant, CodeType) else ()


@functools.lru_cache(maxsize=1024)
def named_by(code: CodeType, *operations: str) -> tuple[str, ...]:
    """What these instructions name in a function, and in its nested functions."""
    instructions = (each for part in with_nested(code) for each in dis.get_instructions(part))
    return tuple(dict.fromkeys(each.argval for each in instructions if each.opname in operations))


def global_names(code: CodeType) -> tuple[str, ...]:
    return named_by(code, "LOAD_GLOBAL", "LOAD_NAME")


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


def all_names(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that a function names, in its nested functions too."""
    return tuple(dict.fromkeys(name for part in with_nested(code) for name in part.co_names))


def _helpers_in(owners: Iterable[Any], names: tuple[str, ...]) -> Iterator[FunctionType]:
    """The functions that may be called as `module.f` or `object.f`."""
    for owner in owners:
        library = isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] in ("ckw", "numpy")
        for name in () if library or isinstance(owner, FunctionType | int | float | str) else names:
            member = inspect.getattr_static(owner, name, None)
            member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
            if isinstance(member, FunctionType):
                yield member


def reachable_functions(roots: Iterable[Any]) -> Iterator[FunctionType]:
    """The Python functions among `roots`, and those that they name in turn. ckw's own are left out."""
    seen: set[int] = set()
    stack = list(roots)[::-1]
    while stack:
        value = stack.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            if str(value.__globals__.get("__name__")).partition(".")[0] != "ckw":
                yield value
                named = [value.__globals__.get(name) for name in global_names(value.__code__)]
                owners = [*named, *map(contents, value.__closure__ or ())]
                stack += [*named, *_helpers_in(owners, all_names(value.__code__))]
            stack += [*map(contents, value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
        elif isinstance(value, functools.partial):
            stack += [value.func, value.args, value.keywords]
        elif isinstance(value, MethodType):
            stack.append(value.__func__)
        elif isinstance(value, tuple | list | dict) and len(value) <= 64:
            stack += value.values() if isinstance(value, dict) else value


class Watch:
    def __init__(self, roots: Iterable[Any]) -> None:
        functions = list(reachable_functions(roots))
        names = {
            (id(each.__globals__), name): each.__globals__ for each in functions for name in global_names(each.__code__)
        }
        self._globals = [(space, name, space.get(name, _UNBOUND)) for (_, name), space in names.items()]
        self._cells = [(cell, contents(cell)) for each in functions for cell in each.__closure__ or ()]

    def changed(self) -> bool:
        for space, name, value in self._globals:
            if space.get(name, _UNBOUND) is not value:
                return True
        for cell, value in self._cells:  # noqa: SIM110  A generator would double the cost of this, on every call.
            if contents(cell) is not value:
                return True
        return False
