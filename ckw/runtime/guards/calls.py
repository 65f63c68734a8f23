"""Follows a function's calls. It watches Python's, knows the pure ones, and has no proof after any other."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import logging
import operator
import typing
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, SimpleNamespace
from typing import Any, Self

import numpy as np

from ckw.runtime.device.context import context
from ckw.runtime.guards import purity, rewrite
from ckw.runtime.guards.objects import MISSING, class_member
from ckw.runtime.guards.purity import CONTAINERS
from ckw.runtime.guards.statements import Actions
from ckw.writer.standins import StandIn

_CACHED = type(functools.cache(len))
# Methods that change a container without telling what it held, and those that also tell.
_ADDING = frozenset({"append", "appendleft", "add", "insert", "extend", "extendleft", "update", "clear"})
_CHANGING = frozenset({"pop", "popleft", "popitem", "setdefault", "remove", "discard", "reverse", "rotate", "sort"})
# They go through their arguments, and hand on the items untouched.
_COLLECTING = (list, tuple, iter, enumerate, zip, collections.deque, itertools.chain, itertools.product)
_COLLECTING_ONE = (
    itertools.pairwise,
    itertools.islice,
    itertools.cycle,
    itertools.combinations,
    itertools.permutations,
)
# They hand on their arguments untouched.
_HOLDING = (functools.partial, SimpleNamespace, itertools.repeat, collections.defaultdict, staticmethod, typing.cast)
# What they say is said only while tracing.
_LEVELS = ("debug", "info", "warning", "error", "critical", "log")
_REPORTING = (print, *(getattr(owner, level) for owner in (logging, logging.Logger) for level in _LEVELS))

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


class Observer(Actions):
    """`with` makes it the current one. Afterwards `script` holds the checks, unless there is a `doubt`."""

    def __init__(self) -> None:
        super().__init__()
        self._twins: dict[int, FunctionType | None] = {}

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)
        self._twins = {}
        self.close()

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        kind = type(function)
        if kind is MethodType:
            receiver = self.follow(function, "{}.__self__", function.__self__)
            function = self.follow(function, "{}.__func__", function.__func__)
            return self.call(function, receiver, *args, **keywords)
        if (model := _MODELS.get(id(function))) is not None:
            return model(self, function, *args, **keywords)
        if kind is FunctionType:
            return self._python(function, args, keywords)
        if purity.is_pure(function):
            return self.pure(function, args, keywords)
        if kind is functools.partial:
            func, bound, named = (self.attribute(function, name) for name in ("func", "args", "keywords"))
            return self.call(func, *self.iterate(bound), *args, **{**self.mapping(named), **keywords})
        if kind in (BuiltinFunctionType, MethodWrapperType) and not purity.is_constant(function):
            return self._method(self.attribute(function, "__self__"), function, args, keywords)
        if kind is _CACHED:
            return self._cached(function, args, keywords)
        if isinstance(function, type):
            return self._construct(function, args, keywords)
        if type(class_member(kind, "__call__")) is FunctionType:
            return self.call(self.member(kind, "__call__"), function, *args, **keywords)
        if (owner := getattr(function, "__objclass__", None)) and args and isinstance(args[0], owner):
            return self._method(args[0], function.__get__(args[0]), args[1:], keywords)
        return self.opaque(function, args, keywords)

    def pure(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return function(*[self.use(each) for each in args], **{name: self.use(x) for name, x in keywords.items()})

    def opaque(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Calls what cannot be seen through."""
        self.unseen(f"calls {describe(function)}", function, *args, *keywords.values())
        return function(*args, **keywords)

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
        code, space = self.script.name(function.__code__), self.script.name(function.__globals__)
        self.check(f"{variable}.__code__ is not {code} or {variable}.__globals__ is not {space}")
        if (twin := rewrite.twin(function, self)) is not None:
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
        if keywords or function.cache_parameters()["maxsize"] == 0:
            return self.opaque(function, args, keywords)
        form = f"{{}}({', '.join(map(self.spell, args))})"
        return self.follow(function, form, function(*args))

    def _method(self, owner: Any, method: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """One that is written in C."""
        name, kind = method.__name__, type(owner)
        if name == "__init__" and not args and not keywords:
            return method()
        if name == "__getattribute__":
            return self.stored(owner, args[0], object.__getattribute__)
        if name == "__setattr__":
            return self.store_attribute(owner, args[0], args[1], object.__setattr__)
        if isinstance(owner, CONTAINERS):
            return self._of_container(owner, method, args, keywords)
        if purity.is_iterator(kind) and self.path(owner) is None:
            return method(*args, **keywords)
        if (
            purity.is_plain(kind)
            or isinstance(owner, np.ufunc)
            or (kind is np.ndarray and purity.is_pure_in_numpy(name))
        ):
            return self.pure(getattr(self.use(owner), name), args, keywords)
        return self.opaque(method, args, keywords)

    def _of_container(self, owner: Any, method: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        name, keyed = method.__name__, isinstance(owner, dict | set | frozenset)
        if name == "__getitem__":
            return self.stored_item(owner, *args)
        if name == "get":
            key, default = self.key(args[0]), args[1] if len(args) > 1 else None
            return self.stored_item(owner, key) if self.has_key(owner, key) else default
        if name in ("items", "keys", "values", "copy", "__iter__") and type(owner) is not collections.deque:
            return getattr(self.shallow(owner), name)()
        if name not in _ADDING | _CHANGING:
            return self.pure(getattr(self.use(owner), name), args, keywords)
        if name in ("extend", "extendleft", "update"):
            args = tuple(
                map(self._as_dict if isinstance(owner, dict) else self._as_keys if keyed else self._as_list, args)
            )
        elif name in ("sort", "remove"):
            self.use((owner, args) if "key" not in keywords else ())
            keywords = {option: self.use(each) for option, each in keywords.items()}
        elif keyed and args:
            args = self.key(args[0]), *args[1:]
        if name in _CHANGING and (path := self.path(owner)) is not None:
            self.cannot_prove(f"changes '{path.label}'")
        self.writing(owner)
        stored = [self.changing(owner, "", each) for each in args]
        return method(*stored, **{option: self.changing(owner, option, each) for option, each in keywords.items()})

    def _as_list(self, items: Any) -> list[Any]:
        return list(self.iterate(items))

    def _as_keys(self, items: Any) -> list[Any]:
        return [self.key(each) for each in self.iterate(items)]

    def _as_dict(self, items: Any) -> Any:
        if hasattr(type(items), "keys"):
            return self.mapping(items)
        return {self.key(key): value for key, value in self.iterate(items, (None, None))}

    def _construct(self, kind: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if issubclass(kind, enum.Enum):
            return self.pure(kind, args, keywords)
        if purity.is_library(kind.__module__) or class_member(type(kind), "__call__") is not vars(type)["__call__"]:
            return self.opaque(kind, args, keywords)
        make, start = (self.member(kind, name) for name in ("__new__", "__init__"))
        if (type(start) is FunctionType and not purity.is_generated(start)) or purity.module_of(start) == "collections":
            if make is object.__new__ or issubclass(kind, BaseException):
                made = object.__new__(kind) if make is object.__new__ else BaseException.__new__(kind, *args)
                self.call(start, made, *args, **keywords)
                return made
        elif issubclass(kind, BaseException) or _only_stores(kind):
            return kind(*args, **keywords)
        return self.opaque(kind, args, keywords)


def _only_stores(kind: type) -> bool:
    """Whether making one runs none of the user's code."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    factories = {each.default_factory for each in fields} - {dataclasses.MISSING, *CONTAINERS}
    methods = [getattr(kind, name) for name in ("__new__", "__setattr__")]
    plain = all(type(each) is not FunctionType or purity.is_generated(each) for each in methods)
    return plain and not factories and not hasattr(kind, "__post_init__") and not issubclass(kind, list | dict | set)


def describe(function: Any) -> str:
    name = getattr(function, "__qualname__", None) or f"a {type(function).__name__}"
    module = purity.module_of(function)
    if type(function) is FunctionType and not purity.is_library(module):
        return f"'{name}', whose source cannot be found or followed"
    return f"{module}.{name}" if module not in ("", "None", "builtins") and " " not in name else name


# What the builtins do that look at objects, or hand them on. Each takes the observer, the builtin, and its arguments.


def _getattr(o: Observer, _: Any, owner: Any, name: str, default: Any = MISSING) -> Any:
    name = o.use(name)
    if default is not MISSING and type(owner) is StandIn and not hasattr(o.class_of(owner), name):
        return default  # As for the folded dimension.
    try:
        return o.attribute(owner, name)
    except AttributeError:
        if default is MISSING:
            raise
        return default


def _isinstance(o: Observer, test: Any, value: Any, classes: Any) -> Any:
    classes = o.classes(classes)
    if test is isinstance and (kind := o.class_of(value)) is not type(value):
        return issubclass(kind, classes)
    if type(classes) is type or o.path(value) is None:
        return test(value, classes)
    return o.follow(value, o.script.call(test, "{}", o.script.name(classes)), test(value, classes), replace=False)


def _type(o: Observer, _: Any, value: Any, *rest: Any) -> Any:
    if rest:
        return o.opaque(type, (value, *rest), {})
    return o.class_of(value)


def _collect(count: int | None, o: Observer, function: Any, *args: Any, **keywords: Any) -> Any:
    iterables = args[: 1 if function in (enumerate, collections.deque) else count]
    if function is iter and len(args) > 1:
        return o.opaque(function, args, keywords)
    return function(*map(o.iterate, iterables), *o.use(args[len(iterables) :]), **o.use(keywords))


def _map(o: Observer, function: Any, step: Any, *iterables: Any) -> Any:
    return function(o.callable(step), *map(o.iterate, iterables))


def _filter(o: Observer, _: Any, test: Any, items: Any) -> Any:
    return (each for each in o.iterate(items) if o.truth(each if test is None else o.call(test, each)))


def _reduce(o: Observer, function: Any, step: Any, items: Any, *start: Any) -> Any:
    return function(o.callable(step), o.iterate(items), *start)


def _reversed(o: Observer, _: Any, items: Any) -> Any:
    if isinstance(items, CONTAINERS):
        return reversed(o.shallow(items))
    if (custom := o.special(items, "__reversed__")) is not None:
        return o.iterator(o.call(custom, items))
    if o.special(items, "__getitem__") is not None:
        return (o.item(items, at) for at in reversed(range(o.len(items))))
    return reversed(o.use(items))


def _summarise(o: Observer, function: Any, *args: Any, **keywords: Any) -> Any:
    """`sum`, `sorted` and their like. With a key, only its results are looked at."""
    if function in (min, max) and len(args) != 1:
        return o.pure(function, args, keywords)
    items = iter(o.iterate(args[0]))
    if keywords.get("key") is not None:
        return function(items, **o.use(keywords))
    return o.pure(function, (items, *args[1:]), keywords)


def _as_operator(o: Observer, function: Any, *operands: Any) -> Any:
    return o.operate(function.__name__.rstrip("_"), *operands)


def _untouched(o: Observer, function: Any, *args: Any, **keywords: Any) -> Any:
    return function(*args, **keywords)


_MODELS: dict[int, Any] = {
    id(function): model
    for functions, model in [
        ([getattr], _getattr),
        ([hasattr], lambda o, _, owner, name: _getattr(o, _, owner, name, _MODELS) is not _MODELS),
        ([setattr], lambda o, _, owner, name, value: o.set_attribute(owner, o.use(name), value)),
        ([delattr], lambda o, _, owner, name: o.set_attribute(owner, o.use(name), MISSING)),
        ([vars], lambda o, _, owner: o.attribute(owner, "__dict__")),
        ([isinstance, issubclass], _isinstance),
        ([type], _type),
        ([id], lambda o, _, value: o.identity(value)),
        ([len], lambda o, _, value: o.len(value)),
        ([bool], lambda o, _, value=False: o.truth(value)),
        ([callable, context, *_HOLDING, *_REPORTING], _untouched),
        (_COLLECTING, functools.partial(_collect, None)),
        (_COLLECTING_ONE, functools.partial(_collect, 1)),
        ([set, frozenset], lambda o, kind, items=(): kind(o._as_keys(items))),
        ([dict, collections.OrderedDict], lambda o, kind, items=(), /, **more: kind(o._as_dict(items), **more)),
        ([next], lambda o, _, items, *default: next(o.iterator(items), *default)),
        ([tuple.__new__], lambda o, new, kind, items=(): new(kind, o.iterate(items))),
        ([map], _map),
        ([filter], _filter),
        ([functools.reduce], _reduce),
        ([reversed], _reversed),
        ([sum, min, max, sorted, any, all], _summarise),
        ([operator.getitem], lambda o, _, owner, key: o.item(owner, key)),
        ([operator.add, operator.sub, operator.mul, operator.truediv, operator.matmul], _as_operator),
    ]
    for function in functions  # type: ignore[attr-defined]
}
