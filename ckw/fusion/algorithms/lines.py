"""An array as the lines that run along one of its axes."""

from __future__ import annotations

import math
from typing import Any

from ckw.ir.sizes import example


def as_lines(tensor: Any, axis: int) -> Any:
    """With three axes: all those before this one, itself, and all those after it. There must be some on each side."""
    return tensor.merge(*range(axis + 1, tensor.ndim)).merge(*range(axis))


def expected(*sizes: int) -> int:
    """Their product in the call at hand, for heuristics."""
    return max(math.prod(map(example, sizes)), 1)


def are_rows(lines: Any) -> bool:
    """Whether each line is contiguous in every call."""
    return type(inner := lines.dim(2)) is int and inner == 1
