"""Names for values and for an author's code that are the same in every process, unlike `id` and `hash`."""

from __future__ import annotations

import ast
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import json
import linecache
import math
import sys
import textwrap
from collections.abc import Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ckw.ir.ops import Op
from ckw.runtime.guards.syntax import with_nested

# Their code is not the author's, and their upgrades must not discard tuning results.
_LIBRARIES = frozenset({"ckw", "numpy", "pyopencl", *sys.stdlib_module_names}) - {"__main__"}
_MAX_DEPTH = 24
# Anything nested deeper is a digest, so that parts which are shared many times over are spelled once.
_READABLE_DEPTH = 4


def digest(data: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:20]


def spell(value: Any) -> Any:
    """The value as JSON data. Numbers, strings and tuples stay readable; 1 and 1.0 differ, as do 0.0 and -0.0."""
    return _Speller().spell(value, 0)


def text(value: Any) -> str:
    return str(value) if type(value) is int else json.dumps(spell(value), sort_keys=True)


def _from_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


class _Speller:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, Any]] = {}

    def spell(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, {"type": kind.__qualname__}  # What a cycle finds.
            if depth < _MAX_DEPTH:
                spelled = self._compound(value, functools.partial(self.spell, depth=depth + 1))
                self._seen[id(value)] = value, spelled if depth < _READABLE_DEPTH else digest(spelled)
        return self._seen[id(value)][1]

    def _compound(self, value: Any, spell: Any) -> Any:
        kind = type(value)
        if isinstance(value, float | complex | np.generic | np.dtype | range | slice | bytes | enum.Enum):
            return {kind.__name__: str(value)}
        if isinstance(value, np.ndarray):
            data = (
                digest(spell(value.tolist())) if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()
            )
            return {"array": [str(value.dtype), list(value.shape), data[:20]]}
        if isinstance(value, tuple | list):
            return [spell(each) for each in value]
        if isinstance(value, set | frozenset):
            return {"set": sorted(map(spell, value), key=digest)}
        if isinstance(value, Mapping):
            return {"dict": [[spell(name), spell(each)] for name, each in value.items()]}
        if isinstance(value, ModuleType):
            return {"module": value.__name__}
        if isinstance(value, FunctionType):
            return {"function": value.__name__, "code": digest(self._function(value, spell))}
        if isinstance(value, functools.partial):
            return {"partial": [spell(value.func), spell(value.args), spell(value.keywords)]}
        if isinstance(value, MethodType):
            return {"method": [spell(value.__func__), spell(value.__self__)]}
        if isinstance(value, type):
            own = [base for base in value.__mro__ if not _from_library(base.__module__)]
            members = [(name, each) for base in own for name, each in vars(base).items() if _is_authored(name, each)]
            return {"class": value.__name__, **({"code": digest(spell(members))} if members else {})}
        if isinstance(value, property):
            return spell(value.fget)
        if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            return spell(value.__wrapped__ if inspect.ismemberdescriptor(wrapped) else wrapped)
        if dataclasses.is_dataclass(value):
            fields = {field.name: spell(getattr(value, field.name, None)) for field in dataclasses.fields(value)}
        elif _from_library(kind.__module__):
            return {kind.__name__: str(getattr(value, "__name__", ""))}
        else:
            fields = {name: spell(each) for name, each in getattr(value, "__dict__", {}).items()}
        return {"object": spell(kind), "fields": fields}

    def _function(self, function: FunctionType, spell: Any) -> Any:
        code = function.__code__
        bound = [*map(_contents, function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        if _from_library(function.__globals__.get("__name__")):
            name, bound = _as_released(function, bound)
            return [name, spell(bound)]
        named = [function.__globals__.get(name) for name in _global_names(code)]
        modules = [each for each in (*named, *bound) if type(each) is ModuleType and not _from_library(each.__name__)]
        members = [vars(module)[name] for module in modules for name in _all_names(code) if name in vars(module)]
        return [_code_text(code, code.co_filename), spell(bound), spell(named), spell(members)]


def _as_released(function: FunctionType, bound: list[Any]) -> tuple[str, list[Any]]:
    """Stored keys hold the closures and defaults that ckw's own functions had at first, whatever they have now."""
    match function.__globals__["__name__"], function.__qualname__:
        case "ckw.writer.arrays", "zeros" | "ones":
            return function.__qualname__, [(np.float32,), None]
        case "ckw.writer.math", "round":
            return function.__qualname__, [None, None]
        case "ckw.writer.arithmetic", "_sum.<locals>.implementation":
            op = inspect.getclosurevars(bound[0]).nonlocals["op"]
            return bound[0].__qualname__, [Op.OR if op is Op.ADD else None, op, None, None]
    return function.__qualname__, bound


def _global_names(code: CodeType) -> list[str]:
    instructions = (each for part in with_nested(code) for each in dis.get_instructions(part))
    return list(dict.fromkeys(each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")))


def _all_names(code: CodeType) -> list[str]:
    return list(dict.fromkeys(name for part in with_nested(code) for name in part.co_names))


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return object()


def _is_authored(name: str, member: Any) -> bool:
    return not name.startswith(("__", "_abc_")) or (
        isinstance(member, FunctionType) and name in ("__init__", "__call__")
    )


@functools.lru_cache(maxsize=1024)
def _code_text(code: CodeType, file: str) -> str:
    """Source text, which outlives Python versions, without comments or layout. Failing that, the bytecode."""
    linecache.checkcache(file)
    lines = linecache.getlines(file)[code.co_firstlineno - 1 :]
    try:
        tree = ast.parse(textwrap.dedent("".join(inspect.getblock(lines)))).body[0]
    except Exception:  # A lambda in the middle of an expression, or no file at all.
        tree = None
    if isinstance(tree, ast.FunctionDef) and tree.name == code.co_name:
        tree.decorator_list, tree.body = [], tree.body[ast.get_docstring(tree) is not None :]
        return ast.unparse(tree)
    constants = [_code_text(each, file) if type(each) is CodeType else text(each) for each in code.co_consts]
    return repr((code.co_code, code.co_names, constants))
