"""The allow-lists: values that cannot change, and code whose result depends on nothing but its arguments."""

from __future__ import annotations

import builtins
import cmath
import collections
import dataclasses
import decimal
import enum
import fractions
import functools
import itertools
import math
import operator
import sys
import warnings
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any, TypeVar

import numpy as np

from ckw.cl.target import Target
from ckw.ir.arguments import TensorInfo

F = TypeVar("F", bound=Callable[..., Any])

CONTAINERS: tuple[Any, ...] = (list, tuple, dict, set, frozenset, collections.deque)
VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))

_PLAIN = (type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range)
_PLAIN_BASES = (np.number, np.bool, np.dtype, enum.Enum, TensorInfo, Target, fractions.Fraction, decimal.Decimal)
# Their code is not rewritten. It is large, and would soon reach something that cannot be seen through.
_LIBRARIES = frozenset(
    {"numpy", "ml_dtypes", "scipy", "pandas", "torch", "jax", "pyopencl", "ckw", *sys.stdlib_module_names}
)
# These are little, and run the user's code or read the user's objects.
_FOLLOWED = frozenset({"__main__", "collections", "contextlib", "dataclasses", "functools", "typing"})
_OWN_WITH_EFFECTS = ("ckw.runtime", "ckw.cli", "ckw.fusion.jit")

_NUMPY_MODULES = frozenset(
    {
        "numpy",
        "numpy.linalg",
        "numpy.fft",
        "numpy.lib.stride_tricks",
        "numpy.lib.array_utils",
        "numpy.exceptions",
        "ml_dtypes",
    }
)
# Files, clocks, settings and other people's memory.
_NUMPY_WITH_EFFECTS = (
    "load", "save", "from", "genfrom", "get", "set", "memmap", "datetime64", "busday", "is_busday", "printoptions",
    "vectorize", "ndarray", "nditer", "info", "show", "test", "tofile", "dump",
)  # fmt: skip
_NUMPY_EXCEPTIONS = frozenset({"fromfunction", "fromiter", "setdiff1d", "setxor1d"})

_PURE_BUILTINS = (
    "abs all any ascii bin bool bytes chr complex divmod float format hash hex int max min oct ord pow range repr "
    "round slice sorted str sum object"
)
_PURE = frozenset(
    id(each)
    for each in (
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *(each for module in (math, cmath) for each in vars(module).values() if callable(each)),
        *(each for each in vars(operator).values() if isinstance(each, BuiltinFunctionType)),
        *(functools.cache, functools.lru_cache, fractions.Fraction, decimal.Decimal),
        itertools.count,
        warnings.warn,  # Like `print`, it happens only while tracing.
    )
) - {id(operator.call), id(operator.setitem), id(operator.delitem), id(operator.is_), id(operator.is_not)}


def _remembered(test: Callable[[type], bool]) -> Callable[[type], bool]:
    return functools.lru_cache(maxsize=1024)(test)


def observes(function: F) -> F:
    """Marks a function of ckw that takes objects as they are, and tells the observer whatever it does with them."""
    function.__observes__ = True  # type: ignore[attr-defined]
    return function


def module_of(value: Any) -> str:
    return str(value.__globals__.get("__name__") if type(value) is FunctionType else getattr(value, "__module__", ""))


def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES and module not in _FOLLOWED


def _is_own(module: str) -> bool:
    return module.startswith("ckw.") and not module.startswith(_OWN_WITH_EFFECTS)


@_remembered
def is_plain(kind: type) -> bool:
    """Whether a value of this type is the same for ever, and holds no other objects."""
    return (
        kind in _PLAIN
        or (issubclass(kind, enum.Enum) and not _own_operators(kind))
        or (issubclass(kind, _PLAIN_BASES) and is_library(kind.__module__))
        or (issubclass(kind, np.generic) and kind.__module__ == "ml_dtypes")
    )


@_remembered
def is_inert(kind: type) -> bool:
    """Whether what Python does with a value of this type needs no watching."""
    if is_plain(kind):
        return True
    numpy_value = kind.__module__.startswith(("numpy", "ml_dtypes")) and kind.__name__ in (
        "finfo", "iinfo", "errstate", "flagsobj", "IndexExpression", "RClass", "CClass", "MGridClass", "OGridClass",
    )  # fmt: skip
    own = any(_is_own(each.__module__) for each in kind.__mro__) and is_library(kind.__module__)
    return numpy_value or own or (issubclass(kind, BaseException) and is_library(kind.__module__))


def is_constant(value: Any) -> bool:
    """Whether it lasts as long as the program, so that a guard may keep it and test its identity."""
    if isinstance(value, type | ModuleType | CodeType | np.ufunc) or type(value) is type(np.sum):
        return True
    if type(value) is BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, ModuleType | type)
    return type(value) is FunctionType and is_library(module_of(value)) and (not value.__closure__ or is_pure(value))


def is_pure(function: Any) -> bool:
    if id(function) in _PURE:
        return True
    if isinstance(function, np.ufunc):
        return function.ntypes > 1 or "O" not in function.types[0]  # Otherwise it calls Python.
    if not isinstance(function, FunctionType | BuiltinFunctionType | type | type(np.sum)):
        return False
    if isinstance(function, type) and issubclass(function, BaseException):
        return is_library(function.__module__)
    module = module_of(function)
    public = function.__module__ if module.startswith("numpy.") else module
    return _is_own(module) or (public in _NUMPY_MODULES and is_pure_in_numpy(function.__name__))


def is_pure_in_numpy(name: str) -> bool:
    return name in _NUMPY_EXCEPTIONS or not name.startswith(_NUMPY_WITH_EFFECTS)


def is_iterator(kind: type) -> bool:
    """Whether it is one of Python's own, which only hands on what it was made from."""
    library = kind.__module__ in ("builtins", "itertools", "_collections", "collections")
    return kind is GeneratorType or (library and hasattr(kind, "__next__"))


def _own_operators(kind: type) -> bool:
    """Whether the user has written any of its special methods, beyond those that make or call it."""
    written = (each for base in kind.__mro__ for name, each in vars(base).items() if name.endswith("__"))
    own = (x for x in written if type(x) is FunctionType and not is_generated(x) and not is_library(module_of(x)))
    return any(each.__name__ not in ("__init__", "__post_init__", "__call__") for each in own)


def holds_only_data(kind: type) -> bool:
    """Whether it is a dataclass or a named tuple, with no operators but those that Python wrote for it."""
    record = dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    return record and not _own_operators(kind)


def is_generated(method: Any) -> bool:
    """Whether `dataclasses` or `namedtuple` wrote it."""
    module = module_of(method)
    made = method.__code__.co_filename == "<string>" and "__create_fn__" in method.__code__.co_qualname
    return made or module.startswith("namedtuple_") or module in ("collections", "dataclasses", "reprlib")
