"""What builtins do that look at objects or hand them on. A model takes the observer, the builtin and its arguments."""

from __future__ import annotations

import abc
import collections
import copy
import functools
import itertools
import logging
import operator
import typing
import warnings
from types import SimpleNamespace
from typing import Any

from ckw.runtime.device.context import context
from ckw.runtime.guards import purity
from ckw.runtime.guards.containers import Containers
from ckw.runtime.guards.objects import MISSING
from ckw.runtime.guards.purity import CONTAINERS
from ckw.writer.standins import StandIn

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
_HOLDING = (functools.partial, SimpleNamespace, itertools.repeat, staticmethod, typing.cast)
# What they say is said only while tracing.
LEVELS = ("debug", "info", "warning", "error", "critical", "log")
_REPORTING = (print, *(getattr(owner, level) for owner in (logging, logging.Logger) for level in LEVELS))
REPORTING = (*_REPORTING, warnings.warn)


def _getattr(o: Containers, _: Any, owner: Any, name: str, default: Any = MISSING) -> Any:
    name = o.use(name)
    if default is not MISSING and type(owner) is StandIn and not hasattr(o.class_of(owner), name):
        return default  # As for the folded dimension.
    try:
        return o.attribute(owner, name)
    except AttributeError:
        if default is MISSING:
            raise
        return default


def _isinstance(o: Containers, test: Any, value: Any, classes: Any) -> Any:
    classes = o.classes(classes)
    if test is isinstance and (kind := o.class_of(value)) is not type(value):
        return issubclass(kind, classes) or test(value, classes)
    if type(classes) is abc.ABCMeta and o.path(value) is None and test is isinstance:  # It may register more.
        asked = o.script.call(issubclass, o.script.name(type(value)), o.script.name(classes))
        o.check(f"{asked} != {test(value, classes)}")
    if type(classes) is type or o.path(value) is None:
        return test(value, classes)
    return o.follow(value, o.script.call(test, "{}", o.script.name(classes)), test(value, classes), replace=False)


def _type(o: Containers, _: Any, value: Any, *rest: Any) -> Any:
    if rest:
        return o.opaque(type, (value, *rest), {})
    return o.class_of(value)


def _collect(count: int | None, o: Containers, function: Any, /, *args: Any, **keywords: Any) -> Any:
    iterables = args[: 1 if function in (enumerate, collections.deque) else count]
    if function is iter and len(args) > 1:
        return o.opaque(function, args, keywords)
    return function(*map(o.iterate, iterables), *o.use(args[len(iterables) :]), **o.use(keywords))


def _map(o: Containers, function: Any, step: Any, *iterables: Any) -> Any:
    return function(o.callable(step), *map(o.iterate, iterables))


def _filter(o: Containers, _: Any, test: Any, items: Any) -> Any:
    return (each for each in o.iterate(items) if o.truth(each if test is None else o.call(test, each)))


def _reduce(o: Containers, function: Any, step: Any, items: Any, *start: Any) -> Any:
    return function(o.callable(step), o.iterate(items), *start)


def _reversed(o: Containers, _: Any, items: Any) -> Any:
    if isinstance(items, CONTAINERS):
        return reversed(o.shallow(items))
    if (custom := o.special(items, "__reversed__")) is not None:
        return o.iterator(o.call(custom, items))
    if o.special(items, "__getitem__") is not None:
        return (o.item(items, at) for at in reversed(range(o.len(items))))
    return reversed(o.use(items))


def _are_plain(items: list[Any]) -> bool:
    return all(map(purity.is_plain, {each.__class__ for each in items}))


def _order(o: Containers, function: Any, /, *args: Any, key: Any = None, **options: Any) -> Any:
    """`sorted`, `min` and `max`, which look only at what they compare."""
    items = o.as_list(args[0] if len(args) == 1 else args)
    if key is None and _are_plain(items):
        return o.pure(function, (items,), options)
    return function(items, key=o.ordering(key, "gt" if function is max else "lt"), **options)


def _sum(o: Containers, function: Any, items: Any, start: Any = 0) -> Any:
    if _are_plain([start, *(items := o.as_list(items))]):
        return o.pure(function, (items, start), {})
    return functools.reduce(functools.partial(o.operate, "add"), items, start)


def _accumulate(o: Containers, function: Any, items: Any, func: Any = operator.add, **options: Any) -> Any:
    return function(o.iterate(items), o.callable(func), **options)


def _copy(o: Containers, function: Any, value: Any, *rest: Any) -> Any:
    if purity.is_inert(type(value)) or o.is_array(type(value)):
        return o.pure(function, (value,), {})
    if function is copy.copy and type(value) in CONTAINERS:
        return copy.copy(o.shallow(value))
    return o.opaque(function, (value, *rest), {})


def _defaultdict(o: Containers, kind: Any, factory: Any = None, items: Any = (), /, **more: Any) -> Any:
    return kind(factory, o.as_dict(items), **more)


def pick(o: Containers, getter: Any, owner: Any) -> Any:
    """Calls an `itemgetter` or an `attrgetter`."""
    o.same_object(getter)
    keys = getter.__reduce__()[1]
    if type(getter) is operator.itemgetter:
        found = [o.item(owner, key) for key in keys]
    else:
        found = [functools.reduce(o.attribute, key.split("."), owner) for key in keys]
    return found[0] if len(found) == 1 else tuple(found)


def _as_operator(o: Containers, function: Any, *operands: Any) -> Any:
    return o.operate(function.__name__.rstrip("_"), *operands)


def _untouched(o: Containers, function: Any, /, *args: Any, **keywords: Any) -> Any:
    return function(*args, **keywords)


# Each look at a class method that is written in C makes a new object, so these go by their names.
BY_NAME: dict[str, Any] = {
    "chain.from_iterable": lambda o, function, items: function(map(o.iterate, o.iterate(items))),
    "dict.fromkeys": lambda o, function, keys, value=None: function(o.as_keys(keys), value),
}
MODELS: dict[int, Any] = {
    id(function): model
    for functions, model in [
        ([getattr], _getattr),
        ([hasattr], lambda o, _, owner, name: _getattr(o, _, owner, name, MODELS) is not MODELS),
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
        ([set, frozenset], lambda o, kind, items=(): kind(o.as_keys(items))),
        ([dict, collections.OrderedDict], lambda o, kind, items=(), /, **more: kind(o.as_dict(items), **more)),
        ([next], lambda o, _, items, *default: next(o.iterator(items), *default)),
        ([tuple.__new__], lambda o, new, kind, items=(): new(kind, o.iterate(items))),
        ([map], _map),
        ([filter], _filter),
        ([functools.reduce], _reduce),
        ([reversed], _reversed),
        ([min, max, sorted], _order),
        ([sum], _sum),
        ([any, all], lambda o, function, items: function(map(o.truth, o.iterate(items)))),
        ([itertools.accumulate], _accumulate),
        ([copy.copy, copy.deepcopy], _copy),
        ([collections.defaultdict], _defaultdict),
        ([operator.itemgetter, operator.attrgetter], lambda o, kind, *keys: kind(*map(o.key, keys))),
        ([operator.getitem], lambda o, _, owner, key: o.item(owner, key)),
        ([operator.add, operator.sub, operator.mul, operator.truediv, operator.matmul], _as_operator),
    ]
    for function in functions  # type: ignore[attr-defined]
}
