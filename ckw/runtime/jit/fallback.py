"""Finds a configuration that the driver takes, when it refuses the default.

A refusal suggests a limit: so many work-items, or less local memory. The kernel is first written again for a target
that has it, which moves all its defaults at once. Failing that, its choices are tried in turn.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from ckw.cl.kernel import Kernel
from ckw.cl.target import Target
from ckw.errors import Error, LimitError, RequirementError
from ckw.ir.powers import power_of_two_below
from ckw.runtime.device.context import Context
from ckw.runtime.launch import refusals
from ckw.runtime.launch.refusals import GroupRefusedError, LaunchRefusedError, RefusalError
from ckw.runtime.tuning.choices import Config, Space, first_valid

T = TypeVar("T")

# Each costs a build, and with a mistake in the source all are in vain.
_MOST_REFUSALS = 16
# NVIDIA's limit, the least that OpenCL promises, and then less, since a compiler may want some for itself.
_LOCAL_BYTES = tuple(1024 * each for each in (48, 32, 16, 4))
_LEAST_ITEMS = 32


@dataclass(frozen=True)
class Found(Generic[T]):
    """`config` has the values that were given to `write`. `refusal` is what the default met, if it was not taken."""

    kernel: Kernel
    config: Config
    result: T
    refusal: str | None


class _OutOfTriesError(Exception):
    pass


def _local_bytes(kernel: Kernel) -> int:
    return max((each.local_bytes for each in kernel.entries), default=0)


def _narrowed(kernel: Kernel, refusal: RefusalError) -> Target | None:
    """The target with the limit that the kernel seems to have broken."""
    target, local_bytes = kernel.target, _local_bytes(kernel)
    if isinstance(refusal, GroupRefusedError):
        return replace(target, max_items=refusal.max_items)
    if isinstance(refusal, LaunchRefusedError) and local_bytes <= _LOCAL_BYTES[1] and refusal.items > _LEAST_ITEMS:
        return replace(target, max_items=power_of_two_below(refusal.items - 1))
    return next((replace(target, local_bytes=each) for each in _LOCAL_BYTES if each < local_bytes), None)


class Search(Generic[T]):
    """`write` traces the kernel, and `use` checks or builds it. Known refusals count as if they were met again.

    Unless it is `patient`, it gives up at a refusal that suggests no limit.
    """

    def __init__(
        self,
        current: Context,
        write: Callable[[Target, Config, Space], Kernel],
        use: Callable[[Kernel, Config], T],
        patient: bool = True,
    ) -> None:
        self._context, self._write, self._use, self._patient = current, write, use, patient
        self._refused: dict[object, tuple[Kernel, RefusalError]] = {}
        self._targets = {current.target}
        self._space = Space()  # All the choices that have been met.

    def run(self, pinned: Config, plainest: Callable[[Space], Config] = lambda space: {}) -> Found[T]:
        """`plainest` gives the values to try last, when there are too many combinations to try them all."""
        try:
            with contextlib.suppress(_OutOfTriesError):
                return self._on(self._context.target, pinned, _MOST_REFUSALS)
            while (plainer := {**plainest(self._space), **pinned}) != pinned:
                with contextlib.suppress(_OutOfTriesError):
                    return self._on(self._context.target, pinned := plainer, len(self._refused) + 2)
        except (RequirementError, LimitError):
            if not self._refused:
                raise
        for kernel, _ in self._refused.values():  # The cause may pass, so the next call tries afresh.
            refusals.forget(self._context, kernel)
        first = next(iter(self._refused.values()))[1]
        raise first.final(*first.args) from None

    def _on(self, target: Target, pinned: Config, most: int) -> Found[T]:
        def attempt(config: Config, space: Space) -> Found[T]:
            kernel = self._write(target, config, space)
            self._space |= space
            try:
                return self._try(kernel, config)
            except RefusalError as refusal:
                refusals.remember(self._context, kernel, refusal)
                self._refused[refusals.identity(self._context, kernel)] = kernel, refusal
                smaller = _narrowed(kernel, refusal)
            if len(self._refused) >= most or not (smaller or self._patient):
                raise _OutOfTriesError
            if smaller is not None and smaller not in self._targets:
                self._targets.add(smaller)
                with contextlib.suppress(Error):  # Whatever fails there is the smaller target's fault.
                    return self._on(smaller, pinned, most)
            raise LimitError("the driver refuses this configuration")

        return first_valid(attempt, pinned)

    def _try(self, kernel: Kernel, config: Config) -> Found[T]:
        target, groups = kernel.target, [math.prod(each.items) for each in kernel.entries if each.items]
        if target != self._context.target and (
            max(groups, default=1) > target.max_items or _local_bytes(kernel) > target.local_bytes
        ):
            raise LimitError("it breaks the limit that is being tried")
        refusals.recall(self._context, kernel)
        first = next((str(refusal) for _, refusal in self._refused.values()), None)
        return Found(kernel, config, self._use(kernel, config), first)
