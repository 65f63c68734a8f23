"""What the methods of Python's own containers do."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

from ckw.runtime.guards.objects import MISSING
from ckw.runtime.guards.purity import CONTAINERS
from ckw.runtime.guards.statements import Actions

# Methods that change a container without telling what it held, and those that also tell.
_ADDING = frozenset({"append", "appendleft", "add", "insert", "extend", "extendleft", "update", "clear", "__init__"})
_CHANGING = frozenset({"pop", "popleft", "popitem", "setdefault", "remove", "discard", "reverse", "rotate", "sort"})


class Containers(Actions):
    def of_container(self, owner: Any, method: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """The method is bound already. It may be one that the owner's class overrides, reached by `super`."""
        name = method.__name__
        if name in _ADDING | _CHANGING:
            return self._change(owner, method, args, keywords)
        match name, args:
            case "__getitem__", [key]:
                return self.stored_item(owner, key)
            case "__setitem__", [key, value]:
                return self.store_item(owner, key, value, lambda _, *pair: method(*pair))
            case "get", [key, *default]:
                found = self.has_key(owner, key := self.key(key))
                return self.stored_item(owner, key) if found else next(iter(default), None)
            case "__len__", []:
                return self.length(owner, next(each for each in CONTAINERS if isinstance(owner, each)))
            case "__contains__", [item]:
                return self.within(item, self.shallow(owner))
            case "index" | "count", [item, *span]:
                equal = [self.equal(each, item) for each in self.shallow(owner)]
                return getattr(equal, name)(True, *self.use(span))
            case "items" | "keys" | "values" | "copy" | "__iter__", []:
                return self._all_items(owner, method)
        if isinstance(owner, set | frozenset) and not name.endswith("_update"):
            self.use(owner)
            return method(*map(self.as_keys, args)) if not name.startswith("__") else method(*self.use(args))
        return self.opaque(method, args, keywords)

    def _all_items(self, owner: Any, method: Any) -> Any:
        """The owner's own view or copy, unless there are stand-ins for some of its items."""
        items, is_dict = self.shallow(owner), isinstance(owner, dict)
        if all(map(operator.is_, *((each.values() if is_dict else each) for each in (items, owner)))):
            if isinstance(owner, collections.defaultdict):
                self.attribute(owner, "default_factory")
            return method()
        if is_dict and method.__name__ == "copy":
            (made := method()).update(items)
            return made
        return getattr(items, method.__name__)()

    def _change(self, owner: Any, method: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        name, keyed = method.__name__, isinstance(owner, dict | set | frozenset)
        if name in ("extend", "extendleft", "update", "__init__") and args:
            convert = self.as_dict if isinstance(owner, dict) else self.as_keys if keyed else self.as_list
            is_factory = name == "__init__" and isinstance(owner, collections.defaultdict)
            args = (
                *args[:is_factory],
                *(convert(x) if name == "update" or not at else x for at, x in enumerate(args[is_factory:])),
            )
        elif keyed and args:
            args = self.key(args[0]), *args[1:]
        elif name == "remove":
            return self.set_item(owner, self.of_container(owner, owner.index, args, {}), MISSING)
        if (path := self.path(owner)) is not None and name in _CHANGING:
            self.cannot_prove(f"changes '{path.label}'")
        if name == "sort":
            return method(key=self.ordering(keywords.get("key")), reverse=self.truth(keywords.get("reverse", False)))
        self.writing(owner)
        stored = [self.changing(owner, "", each) for each in args]
        result = method(*stored, **{option: self.changing(owner, option, each) for option, each in keywords.items()})
        return result if path is None else self.adopt(result, path.label)

    def ordering(self, key: Any, test: str = "lt") -> Callable[[Any], Any]:
        """A key for sorting, with which each comparison is watched. `test` is the one that will be made."""
        sign = 1 if test == "gt" else -1
        compared = functools.cmp_to_key(lambda a, b: sign * self.truth(self.operate(test, a, b)))
        return lambda item: compared(item if key is None else self.call(key, item))

    def as_list(self, items: Any) -> list[Any]:
        return list(self.iterate(items))

    def as_keys(self, items: Any) -> list[Any]:
        return [self.key(each) for each in self.iterate(items)]

    def as_dict(self, items: Any) -> Any:
        if hasattr(type(items), "keys"):
            return self.mapping(items)
        return {self.key(key): value for key, value in self.iterate(items, (None, None))}
