"""Which shapes get a kernel of their own, once a function has one for any: those that are tuned, or have earned it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ckw.runtime.caches import Cache
from ckw.runtime.device.context import Context
from ckw.runtime.tuning.store import ResultStore

Shape = tuple[int, ...]

# About what a build takes. Shapes whose calls have cost more have earned one.
BUILD_SECONDS = 0.3
# What a call costs at least for each element, since it may not wait for the device.
_ELEMENT_SECONDS = 1e-10


class Ledger:
    def __init__(self, name: str) -> None:
        self._name = name
        self.heft = 1  # How many usual builds one of this function's is worth.
        self._spent: Cache[tuple[Shape, ...], float] = Cache(4096)
        self._earned: Cache[Shape, None] = Cache(1024)
        self._tuned: Cache[Path, set[Shape]] = Cache(4, holds_plans=True)

    def charge(self, arrays: Sequence[Any], seconds: float) -> None:
        """For one call on these arrays, through a kernel that leaves their sizes open."""
        shapes = tuple([each.shape for each in arrays])
        least = _ELEMENT_SECONDS * sum([each.size for each in arrays])
        if self._spent.put(shapes, self._spent.get(shapes, 0) + max(seconds, least)) > BUILD_SECONDS * self.heft:
            for shape in shapes:
                self._earned.put(shape, None)

    def folds(self, current: Context, shape: Shape) -> bool:
        if (tuned := self._tuned.get(current.cache_dir)) is None:
            results = (
                each for _, found in ResultStore(current.cache_dir).files(self._name) for each in found if each.best
            )
            arguments = (each for result in results for each in result.key["arguments"] if isinstance(each, dict))
            tuned = self._tuned.put(current.cache_dir, {tuple(each.get("shape", ())) for each in arguments})
        return shape in self._earned or shape in tuned or current.tuning != "off"
