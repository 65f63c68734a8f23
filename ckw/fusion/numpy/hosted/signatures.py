"""What a function on the host returns, as far as a trace has to know it. It is learnt from real calls alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckw.errors import ArgumentError
from ckw.fusion.graph import DType
from ckw.fusion.numpy.hosted import templates
from ckw.fusion.numpy.hosted.templates import Hole, Template
from ckw.fusion.tracing.numbers import is_number
from ckw.ir.types import SUPPORTED, find_type
from ckw.runtime.guards import purity
from ckw.runtime.launch.entry import to_host
from ckw.runtime.values.arguments import is_tensor

# An operand's position, and one of its axes. Here only arrays count as operands.
Place = tuple[int, int]


@dataclass(frozen=True)
class Answer:
    """One call's. `arrays` fill the template's holes, and are followed by the new values of the operands `written`."""

    template: Template
    arrays: Sequence[NDArray[Any]]
    written: tuple[int, ...]


def answer(name: str, returned: Any, written: dict[int, NDArray[Any]]) -> Answer:
    """Its arrays are copies, as the function may use its own again."""
    arrays: list[NDArray[Any]] = []

    def part(value: Any) -> Template:
        if templates.is_container(value):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return templates.container(value, {key: part(each) for key, each in items})
        is_array = type(value) is np.ndarray or (is_tensor(value) and not isinstance(value, np.ndarray))
        if not is_array and not is_number(value):
            if purity.is_plain(type(value)):
                return templates.plain(value)
            raise ArgumentError(f"{name} must return arrays, numbers or None, but returned a {type(value).__name__}")
        arrays.append(to_host(value))
        if find_type(arrays[-1].dtype) is None:
            raise ArgumentError(f"{name} returned values of dtype {arrays[-1].dtype}; expected {SUPPORTED}")
        return Hole(len(arrays) - 1, None if is_array else type(value))

    return Answer(part(returned), [*arrays, *map(np.copy, written.values())], tuple(written))


@dataclass(frozen=True)
class Axis:
    """So far it has always had this `size`, unless that is None, and always that of the operands' axes `like`."""

    size: int | None
    like: tuple[Place, ...]

    def joined(self, other: Axis) -> Axis:
        like = tuple(each for each in self.like if each in other.like)
        return Axis(self.size if self.size == other.size else None, like)

    def allows(self, size: int, operands: Sequence[NDArray[Any]]) -> bool:
        if self.like:
            return bool(operands[self.like[0][0]].shape[self.like[0][1]] == size)
        return self.size in (None, size)


@dataclass(frozen=True)
class Signature:
    """It has dtypes and axes for the template's holes. If it `widens`, narrower dtypes are converted."""

    template: Template
    dtypes: tuple[DType, ...]
    axes: tuple[tuple[Axis, ...], ...]
    written: tuple[int, ...]
    widens: bool = False

    def allows(self, given: Answer, operands: Sequence[NDArray[Any]]) -> bool:
        template = _without_kinds(given.template) if self.widens else given.template
        if template != (_without_kinds(self.template) if self.widens else self.template):
            return False
        for array, dtype, axes in zip(given.arrays, self.dtypes, self.axes, strict=False):
            if array.ndim != len(axes) or not (
                array.dtype == dtype or (self.widens and np.can_cast(array.dtype, dtype))
            ):
                return False
            if not all(axis.allows(size, operands) for axis, size in zip(axes, array.shape, strict=True)):
                return False
        return {*given.written} <= {*self.written}

    def joined(self, later: Signature, widening: bool) -> Signature | None:
        """One that allows the later answer, and as many of the earlier as it can. None if they are of other forms."""
        forms = [(_without_kinds(each.template), [*map(len, each.axes)]) for each in (self, later)]
        if forms[0] != forms[1]:
            return None
        axes = tuple(tuple(map(Axis.joined, *pair)) for pair in zip(self.axes, later.axes, strict=True))
        joined = replace(later, axes=axes, written=tuple(sorted({*self.written, *later.written})))
        if not widening or (self.template, self.dtypes) == (later.template, later.dtypes):
            return joined
        dtypes = tuple(map(np.promote_types, self.dtypes, later.dtypes))
        return replace(joined, template=(self if dtypes == self.dtypes else later).template, dtypes=dtypes, widens=True)


def _without_kinds(template: Template) -> Template:
    if isinstance(template, templates.Built):
        return replace(template, parts=tuple(map(_without_kinds, template.parts)))
    return replace(template, kind=template.kind and object) if isinstance(template, Hole) else template


def signature(given: Answer, operands: Sequence[NDArray[Any]]) -> Signature:
    """An axis is taken to follow those of the operands' that it equals."""
    results = given.arrays[: len(given.arrays) - len(given.written)]

    def axis(size: int) -> Axis:
        places = ((at, own) for at, each in enumerate(operands) for own in range(each.ndim) if each.shape[own] == size)
        return Axis(size, tuple(places))

    axes = tuple(tuple(map(axis, each.shape)) for each in results)
    return Signature(given.template, tuple(each.dtype for each in results), axes, given.written)
