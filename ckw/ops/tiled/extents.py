"""Questions about sizes that may be dynamic, whose answers need no guard."""

from __future__ import annotations

from typing import Any

from ckw.ir.sizes import plain, proven
from ckw.writer import api as ckw


def is_static(size: int) -> bool:
    return type(size) is int


def always(size: int, value: int) -> bool:
    """True only if they are equal in every call."""
    return bool(plain(size) == plain(value))


def capped(size: int, most: int) -> int:
    """How much of an axis a tile should span."""
    return min(size, most) if is_static(size) else most


def at_least_one(count: int) -> Any:
    return count if proven(plain(count) - 1) else ckw.maximum(count, 1)
