"""Follows a function's calls. It watches Python's, knows the pure ones, and has no proof after any other."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, MethodWrapperType
from typing import Any, Self

import numpy as np

from ckw.runtime.guards import purity, rewrite
from ckw.runtime.guards.constructors import construct
from ckw.runtime.guards.control import Control
from ckw.runtime.guards.models import BY_NAME, MODELS, pick
from ckw.runtime.guards.objects import class_member
from ckw.runtime.guards.purity import CONTAINERS

_CACHED = type(functools.cache(len))
_current: ContextVar[Observer | None] = ContextVar("observer", default=None)


def observed(function: Callable[..., Any]) -> Callable[..., Any]:
    """For ckw's own code, as it calls a function that the user has registered. It is watched if anything is."""
    observer = _current.get()
    return function if observer is None else observer.callable(observer.adopt(function, ""))


def observer() -> Observer | None:
    return _current.get()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


class _Afterwards:
    """The observer of a function that was made in a trace, and has outlived it."""

    def __getattr__(self, hook: str) -> Any:
        return getattr(_current.get() or Observer(), hook)


AFTERWARDS = _Afterwards()


class Observer(Control):
    """`with` makes it the current one. Afterwards `script` holds the checks, unless there is a `doubt`."""

    rewriter = rewrite.Rewriter

    def __init__(self) -> None:
        super().__init__()
        self._twins: dict[int, FunctionType | None] = {}
        self._cell = CellType(self)

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)
        self._twins, self._cell.cell_contents = {}, AFTERWARDS
        self.close()

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        kind = type(function)
        if kind is MethodType:
            receiver = self.follow(function, "{}.__self__", function.__self__)
            function = self.follow(function, "{}.__func__", function.__func__)
            return self.call(function, receiver, *args, **keywords)
        if (model := MODELS.get(id(function))) is not None:
            return model(self, function, *args, **keywords)
        if kind is FunctionType:
            return self._python(function, args, keywords)
        if purity.is_pure(function):
            return self.pure(function, args, keywords)
        if kind is BuiltinFunctionType and function.__qualname__ in BY_NAME:
            return BY_NAME[function.__qualname__](self, function, *args, **keywords)
        if kind in (operator.itemgetter, operator.attrgetter):
            return pick(self, function, *args)
        if kind is functools.partial:
            func, bound, named = (self.attribute(function, name) for name in ("func", "args", "keywords"))
            return self.call(func, *self.iterate(bound), *args, **{**self.mapping(named), **keywords})
        if kind in (BuiltinFunctionType, MethodWrapperType) and not purity.is_constant(function):
            return self._method(self.attribute(function, "__self__"), function, args, keywords)
        if kind is _CACHED:
            return self._cached(function, args, keywords)
        if isinstance(function, type):
            return construct(self, function, args, keywords)
        if type(class_member(kind, "__call__")) is FunctionType:
            return self.call(self.member(kind, "__call__"), function, *args, **keywords)
        if (owner := getattr(function, "__objclass__", None)) and args and isinstance(args[0], owner):
            return self._method(args[0], function.__get__(args[0]), args[1:], keywords)
        return self.opaque(function, args, keywords)

    def trusts(self, function: FunctionType) -> bool:
        """Whether it is ckw's, and tells the observer what it does with its arguments."""
        return "__observes__" in function.__dict__ and purity.is_library(purity.module_of(function))

    def _python(self, function: FunctionType, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        is_new = self.path(function) is None
        if (is_new and rewrite.is_rewritten(function.__code__)) or self.trusts(function):
            self.same_object(function)
            return function(*args, **keywords)
        if purity.is_library(purity.module_of(function)):
            return (self.pure if purity.is_pure(function) else self.opaque)(function, args, keywords)
        if id(function) not in self._twins:
            self._twins[id(function)] = self._twin(function)
        twin = self._twins[id(function)]
        return self.opaque(function, args, keywords) if twin is None else twin(*args, **keywords)

    def _twin(self, function: FunctionType) -> FunctionType | None:
        variable = self.lasting(function).variable
        if self.proving:
            code, space = self.script.name(function.__code__), self.script.name(function.__globals__)
            self.check(f"{variable}.__code__ is not {code} or {variable}.__globals__ is not {space}")
        if (twin := rewrite.twin(function, self._cell, self.rewriter)) is not None:
            if function.__defaults__:
                twin.__defaults__ = tuple(self.iterate(self.attribute(function, "__defaults__")))
            if function.__kwdefaults__:
                twin.__kwdefaults__ = self.mapping(self.attribute(function, "__kwdefaults__"))
        return twin

    def _cached(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Asking a cache again changes nothing, so that is a read like any other."""
        args, keywords = tuple(map(self.key, args)), {name: self.key(each) for name, each in keywords.items()}
        if self.path(function) is None:
            return function(*args, **keywords)
        if (info := function.cache_info()).maxsize is not None and info.currsize + 1 >= info.maxsize:  # It forgets.
            return self.opaque(function, args, keywords)
        named = f"**dict(zip({self.spell(tuple(keywords))}, {self.spell(tuple(keywords.values()))}))"
        form = f"{{}}({', '.join([*map(self.spell, args), *[named] * bool(keywords)])})"
        return self.follow(function, form, function(*args, **keywords))

    def _method(self, owner: Any, method: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """One that is written in C."""
        name, kind = method.__name__, type(owner)
        if name == "__init__" and (isinstance(owner, BaseException) or not (args or keywords)):
            return method(*map(self.settled, args), **keywords)
        if name == "__getattribute__":
            return self.stored(owner, args[0], object.__getattribute__)
        if name == "__setattr__":
            return self.store_attribute(owner, args[0], args[1], object.__setattr__)
        if isinstance(owner, CONTAINERS):
            return self.of_container(owner, method, args, keywords)
        if purity.is_iterator(kind) and self.path(owner) is None:
            return method(*args, **keywords)
        if (
            purity.is_plain(kind)
            or isinstance(owner, np.ufunc)
            or (kind is np.ndarray and purity.is_pure_in_numpy(name))
        ):
            return self.pure(getattr(self.use(owner), name), args, keywords)
        return self.opaque(method, args, keywords)
