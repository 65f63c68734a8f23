"""In-memory caches: each is bounded, and all can be cleared at once."""

from __future__ import annotations

import threading
import weakref
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_all: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_plans: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Cache(dict[K, V]):
    """A plain dict to read, which keeps a hit as cheap as can be. `put` drops the oldest entry when it is full."""

    def __init__(self, capacity: int, *, clearable: bool = True, holds_plans: bool = False) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        if clearable:
            register(self, holds_plans)

    def put(self, key: K, value: V) -> V:
        with self._lock:
            self[key] = value
            while len(self) > self._capacity:
                del self[next(iter(self))]
        return value

    def clear(self) -> None:
        with self._lock:
            super().clear()


def register(cache: Any, holds_plans: bool = False) -> None:
    """Has `clear_caches`, and perhaps `forget_plans`, call this object's `clear`."""
    _all[id(cache)] = cache
    if holds_plans:
        _plans[id(cache)] = cache


def forget_plans() -> None:
    """Has every kernel's next call look for a stored tuning result again. Builds and fused traces are kept."""
    for cache in list(_plans.values()):
        cache.clear()


def clear_caches() -> None:
    """Frees every kernel, program and pooled block that ckw keeps in memory. Stored tuning results stay."""
    for cache in list(_all.values()):
        cache.clear()
