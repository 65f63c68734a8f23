"""Python's builtins that loop or branch, and its lists, where they meet values that only the device has."""

from __future__ import annotations

import functools
from types import CellType
from typing import Any

import numpy as np

from ckw.fusion.graph import BOOL
from ckw.fusion.mistakes import BadValueError, users_line
from ckw.fusion.tracing.array import Traced, node_of
from ckw.fusion.tracing.draft.regions import Region
from ckw.fusion.tracing.flow import counted, joins
from ckw.fusion.tracing.flow.kept import Loop
from ckw.fusion.tracing.flow.lists import Growing, growing
from ckw.fusion.tracing.flow.state import Cell
from ckw.fusion.tracing.flow.statements import Statements
from ckw.fusion.tracing.numbers import as_number, as_size, is_on_device, is_size, on_device
from ckw.fusion.tracing.trace import Setting
from ckw.runtime.guards import purity
from ckw.runtime.guards.control import Body, Jump
from ckw.runtime.guards.rewrite import Pattern

_GATHERING = (sum, min, max, any, all)
_FEW = 4  # A traced index may pick among this many items of any kind.
_LONG = 16  # Python's own `sum`, `min` and `max` go through an array of no more than this item by item.


class Builtins(Statements):
    def __init__(self, setting: Setting, unrolled: frozenset[object] = frozenset()) -> None:
        super().__init__(setting, unrolled)
        self._lists: dict[int, tuple[list[Any], Region]] = {}  # By id, each with where it was made.

    def close(self) -> None:
        super().close()
        self._lists = {}

    def gathered(self, function: Any, source: Any, pattern: Pattern, test: Body, term: Body, at_once: bool) -> Any:
        known = counted.counted(source) if any(function is each for each in (None, *_GATHERING)) else None
        is_short = known and isinstance(known.count, int) and known.count <= _LONG
        needs_no_exit = function in (any, all) and not self.flow.is_tentative
        if known is None or (is_short and (function is None or needs_no_exit)):
            return super().gathered(function, counted.plain(source), pattern, test, term, at_once)
        total, is_empty = (
            Cell("total", CellType(function is all if function is not sum else 0)),
            Cell("empty", CellType(True)),
        )

        items = self.listed([])

        def add(parts: list[Any]) -> Jump | None:
            value, before = term(*parts), total.get()
            if function is None:
                self.call(items.append, value)
            elif function is sum:
                total.set(self.operate("add", before, value))
            elif function in (min, max):
                total.set(self.choose(is_empty.get(), lambda: value, lambda: self._extreme(function, before, value)))
                is_empty.set(False)
            else:
                total.set(found := self.either(function is any, before, lambda: self.condition(value)))
                is_over = not at_once and (found if function is any else self.negate(found))
                return self.branch(is_over, lambda: Jump("break", False), lambda: None, ((), (), ()))
            return None

        def body(item: Any) -> Jump | None:
            if isinstance(wanted := self._decided(test(*(parts := self.spread(item, pattern)))), bool):
                return add(parts) if wanted else None
            return self._branch(wanted, lambda: add(parts), lambda: None, state, state)

        state = [total, is_empty] if function in (min, max) else [total]
        self._for(Loop(term.__code__, users_line(), state, state, ()), known, body)
        if function in (min, max):
            self.trace.raise_if(node_of(is_empty.get(), BOOL), BadValueError, f"{function.__name__}() of no items")
        return total.get() if function else items

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        grown = growing(args[0]) if args else None
        if grown and len(args) == 1 and not keywords and any(function is each for each in _GATHERING):
            return self.gathered(function, args[0], None, lambda _: True, lambda item: item, False)  # type: ignore[arg-type,return-value]
        if function is bool and len(args) == 1:
            return self.condition(args[0])
        if (function is min or function is max) and args and not keywords:
            return self._of_all(function, args)
        if (function is any or function is all) and len(args) == 1:
            return self._any(function is any, args[0])
        if function is sum and len(args) == 1 and _is_long(array := args[0]):
            return array.sum(0, None if array.dtype == BOOL else array.dtype)
        if grown and purity.module_of(function) == "numpy" and function.__name__.endswith(("stack", "concatenate")):
            is_plain = len(args) + len(keywords) < 3 and keywords.keys() <= {"axis"}
            found = grown.joined(function, *args[1:], **keywords) if is_plain else None
            return super().call(function, grown.items(), *args[1:], **keywords) if found is None else found
        return super().call(function, *args, **keywords)

    def _any(self, is_any: bool, source: Any) -> Any:
        if type(source) is Traced and source.ndim == 1:
            return self.condition(source.any() if is_any else source.all())
        found: Any = not is_any
        for item in self.iterate(source):
            if (found := self.either(is_any, found, functools.partial(self.condition, item))) is is_any:
                break
        return found

    def _of_all(self, function: Any, args: tuple[Any, ...]) -> Any:
        """`min` or `max`. They pass over a NaN, unless it comes first."""
        if len(args) == 1 and _is_long(array := args[0]) and array.ndim == 1:
            if array.dtype.kind != "f":
                return array.min() if function is min else array.max()
            rest = np.where(array == array, array, np.inf if function is min else -np.inf)
            return np.where(array[0] == array[0], rest.min() if function is min else rest.max(), array[0])[()]
        items = self.as_list(args[0]) if len(args) == 1 else list(args)
        if not any(is_on_device(each) or (type(each) is Traced and not self.trace.knows(each.node)) for each in items):
            return super().call(function, items)
        return functools.reduce(functools.partial(self._extreme, function), items)

    def _extreme(self, function: Any, a: Any, b: Any) -> Any:
        if is_size(a) and is_size(b):
            return as_number((self.flow.smaller if function is min else self.flow.larger)(as_size(a), as_size(b)))
        if isinstance(takes := self._decided(self.operate("lt" if function is min else "gt", b, a)), bool):
            return b if takes else a
        sights = [joins.sight(b), joins.sight(a)]
        if isinstance(plan := joins.covering(sights), joins.AnyNumber):
            return joins.picked(plan, sights, takes)
        return self.choose(on_device(bool, takes), lambda: b, lambda: a)

    def within(self, item: Any, container: Any) -> Any:
        if self.is_array(container.__class__) and self.is_unknown(item, array := self.use(container)):
            return self.condition(np.any(array == self.use(item)))
        if not _is_open(item) or type(container) not in (tuple, list, set, frozenset, range):
            return super().within(item, container)
        if type(container) is range and len(container) > _LONG:
            offset = item - container.start
            steps = offset // container.step
            return self._any(False, [offset % container.step == 0, steps >= 0, steps < len(container)])
        return self._any(True, [self.operate("eq", item, each) for each in self.iterate(container)])

    def stored_item(self, owner: Any, key: Any) -> Any:
        if (grown := growing(owner)) is not None:
            if type(key) is not slice:
                return grown.item(key)
            positions = self.item(self.call(np.arange, grown.length()), key)
            return self.gathered(None, positions, None, lambda _: True, lambda at: grown.item(at), True)  # type: ignore[arg-type,return-value]
        if type(owner) not in (tuple, list) or not _is_open(key):
            return super().stored_item(owner, key)
        if (table := counted.table(owner)) is not None:
            return table(key)
        # A loop that only counts through a few items is better unrolled.
        counts = is_size(key) and isinstance(most := self.flow.local.ceiling(as_size(key)), int) and most < _FEW
        if counts or not 0 < len(items := self.as_list(owner)) <= _FEW:
            return super().stored_item(owner, key)
        at = counted.table(list(range(len(items))))(key)  # type: ignore[misc]
        return functools.reduce(
            lambda found, x: self.choose(at == x[0], lambda: x[1], lambda: found), enumerate(items), items[0]
        )

    # Lists that grow

    def listed(self, items: list[Any]) -> list[Any]:
        self._lists[id(items)] = items, self.flow.region
        return items

    def of_container(self, owner: Any, method: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        grown, is_append = growing(owner), method.__name__ == "append" and len(args) == 1 and not keywords
        if is_append and not grown and id(owner) in self._lists and self.path(owner) is None:
            birth = self._lists[id(owner)][1].actual
            grown = Growing(self.paths, owner, birth) if birth is not self.flow.region and birth.is_open else None
        return grown.append(args[0]) if grown and is_append else super().of_container(owner, method, args, keywords)

    def length(self, owner: Any, base: Any) -> Any:
        return grown.length() if (grown := growing(owner)) else super().length(owner, base)

    def truth(self, value: Any) -> bool:
        return bool(grown.length()) if (grown := growing(value)) else super().truth(value)

    def shallow(self, owner: Any) -> Any:
        return grown.items() if (grown := growing(owner)) else super().shallow(owner)

    def _iterable(self, value: Any) -> Any:
        return grown.items() if (grown := growing(value)) else super()._iterable(value)

    def use(self, value: Any) -> Any:
        return grown.stacked() if (grown := growing(value)) else super().use(value)

    def _all_items(self, owner: Any, method: Any) -> Any:
        return (
            getattr(grown.items(), method.__name__)()
            if (grown := growing(owner))
            else super()._all_items(owner, method)
        )


def _is_open(value: Any) -> bool:
    """Whether it is a number that only the device has."""
    return is_on_device(value) or (type(value) is Traced and value.is_scalar and value.known_values() is None)


def _is_long(value: Any) -> bool:
    return (
        type(value) is Traced and value.ndim > 0 and not (isinstance(value.sizes[0], int) and value.sizes[0] <= _LONG)
    )
