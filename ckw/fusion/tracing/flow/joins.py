"""Where paths meet, a Python value that differs between them becomes a variable, which each path assigns.

A path's value is first a `Sight`. Folding those gives a *plan* that covers them all, which is then given its `slots`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ckw.errors import Error
from ckw.fusion import graph
from ckw.fusion.graph import INT64, DType, GraphNode, shapes
from ckw.fusion.tracing import trees
from ckw.fusion.tracing.array import Storage, Traced, node_of, supported, traced
from ckw.fusion.tracing.flow.state import UNBOUND, Lost, Maybe
from ckw.fusion.tracing.numbers import Number, is_number, on_device
from ckw.fusion.tracing.substitutes import is_numeric_array
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import Size, prefer
from ckw.runtime.guards import purity
from ckw.runtime.values.keys import value_key

_MAX_DEPTH = 8
_PYTHON = (bool, int, float, complex)


@dataclass(frozen=True, eq=False)
class Sight:
    """A value as it is at the end of a path: an array has its `node` then, and a container its `parts`."""

    value: Any
    node: GraphNode | None = None
    parts: dict[Any, Sight] | None = None


def sight(value: Any, depth: int = 0) -> Sight:
    if type(value := current().stand_in(value)) is Traced:
        try:
            return Sight(value, value.node)
        except Error:
            return Sight(value)
    is_growing = type(value) is list and any(hasattr(type(each), "stacked") for each in value[-1:])
    if not is_growing and trees.is_container(value) and depth < _MAX_DEPTH and current().seen.path(value) is None:
        return Sight(value, None, {key: sight(each, depth + 1) for key, each in trees.children(value).items()})
    return Sight(value)


@dataclass(frozen=True)
class Same:
    """Every path that has a value has this one."""

    first: Sight


@dataclass(frozen=True)
class AnyNumber:
    """It has a `kind` if it is one of Python's. `least` and `most` are among the ints whose values are known."""

    dtype: DType
    kind: type | None = None
    least: int = field(default=0, compare=False)
    most: int = field(default=0, compare=False)


@dataclass(frozen=True)
class AnyArray:
    """An axis is None if its length differs."""

    dtype: DType
    shape: tuple[Size | None, ...]


@dataclass(frozen=True)
class Parts:
    model: Any = field(compare=False)
    parts: dict[Any, Plan] = field(default_factory=dict)


@dataclass(frozen=True)
class Conflict:
    reason: str


Plan = Same | AnyNumber | AnyArray | Parts | Conflict
NOTHING = Same(Sight(UNBOUND))


def _is_scalar(value: Any) -> bool:
    return is_number(value) or (type(value) is Traced and value.is_scalar)


def is_same(a: Sight, b: Sight) -> bool:
    x, y = a.value, b.value
    if a.parts is not None and b.parts is not None:
        fits = type(x) is type(y) and [*a.parts] == [*b.parts] and (x is y or isinstance(x, tuple))
        return fits and all(map(is_same, a.parts.values(), b.parts.values()))
    if type(x) is type(y) is Traced:
        return a.node is b.node if x.is_scalar and y.is_scalar else (x.storage, x.views) == (y.storage, y.views)
    return x is y or (type(x) is type(y) and purity.is_plain(type(x)) and value_key(x) == value_key(y))


def _lasts(seen: Sight) -> bool:
    """Whether it still means something, now that the regions on its path are shut."""
    value, flow = seen.value, current().flow
    if type(value) is Traced:
        coordinates = [at for view in value.views for at in view.coordinates or ()]
        placed = flow.in_scope(*value.sizes, *(size for at in coordinates for size in at.sizes()))
        return value.storage.region.actual.is_open and placed and not any(at.data for at in coordinates)
    if type(value) is Number:
        return (entry := value.on_device) is None or entry.region.actual.is_open
    return all(map(_lasts, (seen.parts or {}).values()))


def _described(value: Any) -> str:
    if type(value) is Traced or is_numeric_array(value):
        return f"{value.dtype}{list(shapes.examples(value.sizes if type(value) is Traced else value.shape))}"
    return "None" if value is None else f"a {value.__class__.__name__}"


def loosened(seen: Sight) -> Plan:
    """The plan for any value like this one."""
    value = seen.value
    if type(value) is Lost:
        return Conflict(value.reason)
    if type(value) is int and not -(2**63) <= value < 2**63:
        return Conflict("an int of more than 64 bits")
    if type(value) is Traced and seen.node is None:
        return Conflict("an array that can no longer be followed")
    if _is_scalar(value):
        if value.__class__ not in _PYTHON:
            return AnyNumber(supported(value.dtype))
        known = value if type(value) is int else 0
        return AnyNumber(supported(value.__class__), value.__class__, min(known, 0), max(known, 0))
    if type(value) is Traced or is_numeric_array(value):
        shape = (value if type(value) is Traced else _stand_in(value)).sizes
        return AnyArray(supported(value.dtype), tuple(x if current().flow.in_scope(x) else None for x in shape))
    if seen.parts is not None:
        return Parts(value, {key: covering([each]) for key, each in seen.parts.items()})
    return Conflict(_described(value))


def _stand_in(array: Any) -> Traced:
    return traced(current().seen.use(array))


def _common_number(a: AnyNumber, b: AnyNumber) -> AnyNumber:
    least, most = min(a.least, b.least), max(a.most, b.most)
    if a.kind and b.kind:
        kind = max(a.kind, b.kind, key=_PYTHON.index)
        return AnyNumber(supported(kind), kind, least, most)
    dtype = np.result_type(*(each.kind() if each.kind else each.dtype for each in (a, b)))
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= least <= most <= np.iinfo(dtype).max:
        dtype = INT64
    return AnyNumber(supported(dtype), None, least, most)


def _common(a: Plan, b: Plan) -> Plan | None:
    match a, b:
        case AnyNumber(), AnyNumber():
            return _common_number(a, b)
        case AnyArray(), AnyArray() if (a.dtype, len(a.shape)) == (b.dtype, len(b.shape)):
            pairs = zip(a.shape, b.shape, strict=True)
            equal = [
                x if x is not None and y is not None and prefer(x - y) and prefer(y - x) else None for x, y in pairs
            ]
            return AnyArray(a.dtype, tuple(equal))
    return None


def widened(plan: Plan, seen: Sight) -> Plan:
    """A plan that covers one more path."""
    if seen.value is UNBOUND or isinstance(plan, Conflict):
        return plan
    if type(seen.value) is Lost:
        return loosened(seen)
    if plan == NOTHING:
        return Same(seen) if _lasts(seen) else loosened(seen)
    if isinstance(plan, Same) and is_same(plan.first, seen):
        return plan
    first = plan.first.value if isinstance(plan, Same) else getattr(plan, "model", plan)
    if type(first) is not Lost and (first is None or seen.value is None or Maybe in (type(first), type(seen.value))):
        return _optional(plan, seen)
    if isinstance(plan, Same):
        if type(plan.first.value) is Lost:
            return loosened(plan.first)
        if isinstance(loose := loosened(plan.first), Conflict):
            return Conflict(f"{loose.reason} on one path and {_described(seen.value)} on another")
        plan = loose
    if isinstance(plan, Parts):
        if seen.parts is None or type(seen.value) is not type(plan.model) or {*seen.parts} != {*plan.parts}:
            return Conflict(f"a {type(plan.model).__name__} with other items on each path")
        return replace(plan, parts={key: widened(each, seen.parts[key]) for key, each in plan.parts.items()})
    other = loosened(seen)
    if isinstance(other, AnyArray) and seen.node is not None:  # A length of its own may be known to be the plan's.
        other = replace(other, shape=seen.node.shape)
    held = f"{plan.dtype}, with {len(plan.shape)} axes," if isinstance(plan, AnyArray) else "a number"
    return _common(plan, other) or Conflict(f"{held} on one path and {_described(seen.value)} on another")


def _as_maybe(seen: Sight) -> Sight:
    if seen.value is UNBOUND or type(seen.value) is Maybe:
        return seen
    parts = {"present": Sight(seen.value is not None), "value": Sight(UNBOUND) if seen.value is None else seen}
    return Sight(Maybe(None, None), None, parts)


def _optional(plan: Plan, seen: Sight) -> Plan:
    """For paths of which some may have None."""
    if isinstance(plan, Same):
        plan = loosened(_as_maybe(plan.first))
    elif not (isinstance(plan, Parts) and type(plan.model) is Maybe):
        plan = Parts(Maybe(None, None), {"present": Same(Sight(True)), "value": plan})
    assert isinstance(plan, Parts)
    parts = _as_maybe(seen).parts or {}
    return replace(plan, parts={key: widened(each, parts[key]) for key, each in plan.parts.items()})


def covering(sights: Sequence[Sight]) -> Plan:
    plan: Plan = NOTHING
    for each in sights:
        plan = widened(plan, each)
    return plan


def conflict_in(plan: Plan) -> str | None:
    if isinstance(plan, Parts):
        return next(filter(None, map(conflict_in, plan.parts.values())), None)
    return plan.reason if isinstance(plan, Conflict) else None


def leaves(plan: Plan, *sights: Sight) -> Iterator[tuple[Any, tuple[Sight, ...]]]:
    """Each number or array of a plan, in one order, with what these paths have there."""
    if isinstance(plan, AnyNumber | AnyArray):
        yield plan, sights
    elif isinstance(plan, Parts) and not conflict_in(plan):
        sights = tuple(map(_as_maybe, sights)) if type(plan.model) is Maybe else sights
        for key, part in plan.parts.items():
            yield from leaves(part, *(each.parts[key] if each.parts else each for each in sights))


def assembled(plan: Plan, values: Iterator[Any]) -> Any:
    """The Python value, given one for each of its `leaves`."""
    if reason := conflict_in(plan):
        return Lost(reason)
    if isinstance(plan, Parts):
        return trees.refill(plan.model, {key: assembled(each, values) for key, each in plan.parts.items()})
    return plan.first.value if isinstance(plan, Same) else next(values)


def node_at(plan: AnyNumber | AnyArray, seen: Sight) -> GraphNode:
    """A path's value in the plan's dtype."""
    if seen.node is None:
        return node_of(seen.value if is_number(seen.value) else _stand_in(seen.value), plan.dtype)
    return graph.cast(seen.node, plan.dtype)


def value_of(plan: AnyNumber | AnyArray, node: GraphNode) -> Any:
    if isinstance(plan, AnyNumber) and plan.kind:
        return on_device(plan.kind, node)
    return Traced(Storage(node), is_scalar=isinstance(plan, AnyNumber))


def picked(plan: AnyNumber | AnyArray, sights: Sequence[Sight], condition: GraphNode) -> Any:
    """The first of two values where the condition holds, and else the second."""
    shape: Any = plan.shape if isinstance(plan, AnyArray) else ()
    sides = [graph.conform(node_at(plan, each), shape) for each in sights if each.value is not UNBOUND]
    return value_of(plan, sides[0] if sides[0] is sides[-1] else graph.either(condition, sides[0], sides[-1]))


def as_memory(array: Any) -> Any:
    """The stand-in that shares its memory."""
    trace = current()
    return trace.seen.use(trace.as_target(array) if trace.as_target else array)


def kinship(arrays: Sequence[Sequence[Sight]]) -> list[set[Any]]:
    """Given what each is on each path: the memories that NumPy's might be, and the positions of such others.

    Ours is a copy, which is as good until one of them is written. `Storage.write` then makes the others unreadable.
    """
    owns = [[None if x.value is UNBOUND else as_memory(x.value).storage for x in each] for each in arrays]
    sources = [[{x, *x.twins} if x else set() for x in each] for each in owns]
    return [
        {each for path in paths for each in path if each.region.actual.is_open}
        | {other for other in range(at) if any(map(set.__contains__, paths, owns[other]))}
        for at, paths in enumerate(sources)
    ]


def entangle(arrays: Sequence[tuple[Storage, Sequence[Sight]]]) -> None:
    for (storage, _), kin in zip(arrays, kinship([sights for _, sights in arrays]), strict=True):
        storage.entangle(arrays[each][0] if isinstance(each, int) else each for each in kin)
