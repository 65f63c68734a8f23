"""What a twin's operators do: arithmetic, comparisons, membership and truth."""

from __future__ import annotations

import collections
import operator
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from ckw.runtime.guards import purity
from ckw.runtime.guards.items import Items
from ckw.runtime.guards.objects import class_member
from ckw.runtime.guards.purity import CONTAINERS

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
IN_PLACE = {f"i{name}": name for name in _ARITHMETIC}
NATIVE = {
    name: getattr(operator, f"__{name}__") for name in (*_ARITHMETIC, *_MIRRORED, *IN_PLACE, "neg", "pos", "invert")
}


class Operators(Items):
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
            if name in ("eq", "ne") and (same := self._same(first, last)) is not None:
                return same == (name == "eq")
            if name in _MIRRORED and any(isinstance(first, x) and isinstance(last, x) for x in (list, tuple)):
                return self._in_order(name, [*self.iterate(first)], [*self.iterate(last)])
        if name in IN_PLACE:
            return NATIVE[name](self._written_array(first), self.use(last))
        return NATIVE[name](*map(self.use, operands))

    def _by_methods(self, name: str, first: Any, *rest: Any) -> Any:
        """Python's rules for operators, where the methods that decide are written in Python. Else NotImplemented."""
        plain = IN_PLACE.get(name, name)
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

    def _same(self, a: Any, b: Any) -> bool | None:
        """Whether they are equal, if that follows from what they are or hold."""
        if (
            type(a) is not type(b)
            and MethodType in (type(a), type(b))
            and all(x is None or callable(x) for x in (a, b))
        ):
            return False
        if _compares_by_identity(a) and _compares_by_identity(b):
            return self.identical(a, b)
        if type(a) is type(b) is MethodType:
            return all(self.identical(self.attribute(a, x), self.attribute(b, x)) for x in ("__func__", "__self__"))
        if type(a) is type(b) is dict:
            a, b = self.shallow(a), self.shallow(b)
            return a.keys() == b.keys() and all(self.equal(a[key], b[key]) for key in a)
        return None

    def _in_order(self, name: str, these: list[Any], those: list[Any]) -> Any:
        """Compares sequences as Python does, which looks no further than their first difference."""
        for a, b in zip(these, those, strict=False) if name not in ("eq", "ne") or len(these) == len(those) else ():
            if not self.equal(a, b):
                return name == "ne" if name in ("eq", "ne") else self.operate(name, a, b)
        return NATIVE[name](len(these), len(those))

    def _combine(self, name: str, first: Any, last: Any) -> Any:
        """Joins or repeats containers, which does nothing to their items."""
        last = self.shallow(last) if isinstance(last, CONTAINERS) else self.use(last)
        if name in IN_PLACE and hasattr(first, f"__{name}__"):
            return NATIVE[name](first, self.changing(first, "", last))
        if type(first) not in CONTAINERS and not isinstance(first, tuple):
            return NATIVE[name](self.use(first), last)
        return NATIVE[name](self.shallow(first), last)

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
            return any(self.equal(item, each) for each in self.iterate(container))
        return self.use(item) in self.use(container)

    def equal(self, a: Any, b: Any) -> bool:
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


def _compares_by_identity(value: Any) -> bool:
    return (
        value is None or class_member(type(value), "__eq__") is object.__eq__ or isinstance(value, type | FunctionType)
    )
