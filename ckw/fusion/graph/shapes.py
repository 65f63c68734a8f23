"""Shapes whose sizes may be symbols. Comparing them as NumPy does records the guards that the answer needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ckw.ir.sizes import Size, current, equal, example, holds, is_local, larger, magnitude, matches
from ckw.runtime.values import arguments

Shape = tuple[Size, ...]


def is_static(shape: Sequence[Size]) -> bool:
    return all(isinstance(size, int) for size in shape)


def examples(shape: Sequence[Size]) -> tuple[int, ...]:
    """The shape in this call, for a message or for NumPy to judge. It records nothing."""
    return tuple(map(example, shape))


def count(shape: Sequence[Size]) -> Size:
    return math.prod(shape)


c_strides = functools.lru_cache(maxsize=1024)(arguments.c_strides)


def extent(size: Size) -> Size:
    """As the length of a new axis, which is 0 if it is negative. Only a described or local symbol may be empty."""
    if isinstance(size, int):
        return max(size, 0)
    if is_local(size):
        return larger(size, 0)
    return size if holds(size if current().described else size - 1) else 0


def is_one(size: Size) -> bool:
    """Where NumPy would raise if it were not."""
    return matches(size, 1)


def same(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Where NumPy would raise if they were not."""
    return a == b or (len(a) == len(b) and all(map(matches, a, b)))


def _looks_like_one(size: Size) -> bool:
    return example(size) == 1 and not is_local(size)


def stretches(size: Size, target: Size) -> bool | None:
    """Whether broadcasting repeats an axis to make it as long as `target`, or None if it cannot."""
    if size == target or size == 1:
        return size != target
    if _looks_like_one(size) and not _looks_like_one(target):
        return equal(size, 1)
    return False if matches(size, target) else True if is_one(size) else None


def fits(source: Shape, shape: Shape) -> bool:
    """Whether it broadcasts to `shape`."""
    lead = len(shape) - len(source)
    return source == shape or (lead >= 0 and None not in map(stretches, source, shape[lead:]))


def _common(a: Size, b: Size) -> Size | None:
    if a == 1 or (b != 1 and _looks_like_one(a) and not _looks_like_one(b)):
        a, b = b, a
    repeats = stretches(b, a)
    if repeats is None:
        return b if is_one(a) else None
    return (
        a
        if repeats
        else min(a, b, key=lambda size: (not isinstance(size, int), is_local(size), len(repr(size)), repr(size)))
    )


@functools.lru_cache(maxsize=1024)
def _plainly_common(shapes: tuple[Shape, ...]) -> Shape | None:
    """If their forms show it."""
    rank = max(map(len, shapes), default=0)
    found = [{shape[axis] for shape in shapes if len(shape) >= -axis} - {1} or {1} for axis in range(-rank, 0)]
    return tuple(each.pop() for each in found) if all(len(each) == 1 for each in found) else None


def common(*shapes: Shape) -> Shape:
    """`np.broadcast_shapes`"""
    if (plain := _plainly_common(shapes)) is not None:
        return plain
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if (size := _common(result[axis], shape[axis])) is None:
                np.broadcast_shapes(*map(examples, shapes))
                raise ValueError(f"shapes {shapes} do not broadcast")
            result[axis] = size
    return tuple(result)


def share(part: Size, whole: Size) -> float:
    """How much of one count another is. Of dynamic ones it is a rough figure, and the same in every call."""
    if isinstance(part, int) and isinstance(whole, int):
        return part / whole
    part, whole = magnitude(part), magnitude(whole)
    return round(part / whole * 8) / 8 if 0 < part <= whole else 0.5
