"""What a `for` can go through with a counter: ranges, arrays, and `reversed`, `enumerate` or `zip` of them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.fusion.mistakes import BadValueError
from ckw.fusion.tracing.array import Traced, traced
from ckw.fusion.tracing.flow.lists import growing
from ckw.fusion.tracing.numbers import as_number, as_size, is_number, static
from ckw.fusion.tracing.substitutes import is_numeric_array
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size, equal, holds, is_local, prefer

_LONG_LIST = 64  # A shorter one is unrolled, with its numbers as constants.


@dataclass(frozen=True)
class Counted:
    """`item` gives each from its position. The count may be negative."""

    count: Size
    item: Callable[[Size], Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, range(self.count))


def counted(source: Any) -> Counted | None:
    seen = current().seen
    if type(source) is range:
        return _range(source.start, source.stop, source.step) if abs(source.start) + abs(source.stop) < 2**62 else None
    if (type(source) is Traced or is_numeric_array(source)) and len((array := seen.use(source)).shape):
        return Counted(as_size(array.shape[0]), lambda at: seen.item(array, as_number(at)))
    if (grown := growing(source)) is not None:
        return Counted(as_size(grown.length()), lambda at: grown.item(as_number(at)))
    if type(source) in (tuple, list) and seen.len(source) > _LONG_LIST and (lookup := table(source)):
        return Counted(len(source), lambda at: source[at] if isinstance(at, int) else lookup(as_number(at)))
    return source if type(source) is Counted else None


def table(items: Sequence[Any]) -> Callable[[Any], Any] | None:
    """What gives an item from a traced index, if they are all numbers of one type."""
    seen = current().seen
    if not items or len({*map(type, items)}) > 1 or not is_number(items[0]):
        return None
    if (values := np.array(static(seen.as_list(items)))).dtype.kind not in "biufc":
        return None
    array = traced(values)
    return lambda at: array[at] if isinstance(items[0], np.generic) else array[at].item()


def _range(*bounds: Any) -> Counted:
    given = [as_size(each) for each in bounds]
    start, stop, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
    if is_local(step) and not prefer(step - 1) and not prefer(-1 - step):
        current().flow.require([step * step - 1], BadValueError, "range() arg 3 must not be zero")
        count = as_size(-(as_number(start - stop) // as_number(step)))
    elif equal(step, 0):
        raise ValueError("range() arg 3 must not be zero")
    else:
        count = (stop - start + step - 1) // step if holds(step) else (start - stop - step - 1) // -step
    return Counted(count, lambda at: as_number(start + at * step))


def _reversed(source: Counted) -> Counted:
    return Counted(source.count, lambda at: source.item(source.count - 1 - at))


def _enumerate(source: Counted, start: Any = 0) -> Counted:
    first = as_size(start)
    return Counted(source.count, lambda at: (as_number(at + first), source.item(at)))


def _zip(*sources: Counted, strict: bool = False) -> Counted:
    flow, counts = current().flow, [each.count for each in sources]
    if strict:
        gaps = [flow.larger(a, 0) - flow.larger(b, 0) for a, b in itertools.pairwise(counts)]
        flow.require([*gaps, *map(operator.neg, gaps)], BadValueError, "zip() has arguments of different lengths")
    return Counted(functools.reduce(flow.smaller, counts), lambda at: tuple([each.item(at) for each in sources]))


def _product(*sources: Counted) -> Counted:
    counts = [current().flow.larger(each.count, 0) for each in sources]

    def item(at: Size) -> tuple[Any, ...]:
        found = []
        for source, count in zip(sources[:0:-1], counts[:0:-1], strict=True):
            found.append(source.item(at % count))
            at //= count
        return sources[0].item(at), *found[::-1]

    return Counted(math.prod(counts), item)


def of_call(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Counted | None:
    """None if the call gives something else, or is a mistake."""
    seen = current().seen
    if function is np.ndindex and args and not keywords:
        shape = seen.use(args[0] if len(args) == 1 and type(args[0]) is tuple else tuple(args))
        return _product(*map(_range, shape)) if shape and all(map(_is_integer, shape)) else None
    if function is range:
        return _range(*args) if 1 <= len(args) <= 3 and not keywords and all(map(_is_integer, args)) else None
    if function is enumerate and args and len(args) + len(keywords) <= 2 and keywords.keys() <= {"start"}:
        source = counted(args[0]) if all(map(_is_integer, (*args[1:], *keywords.values()))) else None
        return source and _enumerate(source, *args[1:], **keywords)
    allowed = {id(reversed): (_reversed, ()), id(zip): (_zip, ("strict",)), id(itertools.product): (_product, ())}
    if id(function) not in allowed or not args or (function is reversed and len(args) > 1):
        return None
    make, options = allowed[id(function)]
    sources = [counted(each) for each in args]
    return make(*sources, **keywords) if all(sources) and keywords.keys() <= {*options} else None  # type: ignore[operator]


def _is_integer(value: Any) -> bool:
    if type(value) is Traced:
        return not value.sizes and value.dtype.kind in "iu"
    return is_number(value) and isinstance(value, int | np.integer) and (type(value) is not int or abs(value) < 2**62)


def plain(value: Any) -> Any:
    """For code that knows nothing of counters."""
    return list(value) if type(value) is Counted else value
