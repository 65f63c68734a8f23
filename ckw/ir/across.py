"""Operations across the lanes of one vector, for which processors have single instructions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ckw.ir import build
from ckw.ir.node import Node
from ckw.ir.ops import Across, Op
from ckw.ir.types import BOOL, U8


def _count(mask: Sequence[int]) -> int:
    return sum(map(bool, mask))


def _compress(mask: Sequence[int], values: Sequence[Any]) -> tuple[Any, ...]:
    chosen = [value for wanted, value in zip(mask, values, strict=True) if wanted]
    return (*chosen, *[0] * (len(values) - len(chosen)))


def _any(mask: Sequence[int]) -> int:
    return int(any(mask))


def any_lane(masks: Sequence[Node]) -> Node:
    """Whether any lane of these holds. Each is a scalar, or a vector of 2, 4, 8 or 16 lanes."""
    either = functools.partial(build.binary, Op.OR)
    tests = []
    for lanes in dict.fromkeys(mask.lanes for mask in masks):
        total = functools.reduce(either, (mask for mask in masks if mask.lanes == lanes))
        tests.append(build.make(Op.ACROSS, BOOL, (total,), Across("any_lane", lanes, _any), 1) if lanes > 1 else total)
    return functools.reduce(either, tests)


def count_lanes(mask: Node, lanes: int) -> Node:
    """How many lanes hold, as a uint8."""
    if lanes == 1:
        return build.cast(mask, U8)
    return build.make(Op.ACROSS, U8, (mask,), Across("count_lanes", lanes, _count), 1)


def compress(mask: Node, values: Node, lanes: int) -> Node:
    """The lanes of `values` for which `mask` holds, side by side. The lanes after them may hold anything."""
    if values.lanes == 1:
        return values
    return build.make(Op.ACROSS, values.type, (mask, values), Across("compress", lanes, _compress), lanes)
