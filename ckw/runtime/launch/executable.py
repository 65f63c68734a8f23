"""A kernel that is built for a context, and ready for calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckw.cl.kernel import Kernel
from ckw.runtime.caches import Cache
from ckw.runtime.device.context import Context
from ckw.runtime.launch import refusals, warm
from ckw.runtime.launch.plan import Plan
from ckw.runtime.launch.recipe import WorkGroup
from ckw.runtime.values.arguments import signature
from ckw.runtime.values.keys import value_key

_executables: Cache[object, Executable] = Cache(2048)


class Executable:
    """Every call must bring arrays of the kinds, dtypes and layouts of the first. Their dynamic sizes may differ.

    Making one checks those first values and builds the kernel, and writes nothing.
    """

    def __init__(
        self, context: Context, kernel: Kernel, values: Sequence[Any], work_group: WorkGroup, new: Sequence[int]
    ) -> None:
        self.context, self.kernel, self._work_group, self._new = context, kernel, work_group, new
        self._plans: Cache[object, Plan] = Cache(64, clearable=False)
        self.plan(values)
        self._warm: warm.Warm = warm.never
        self._has_run = False
        self.advisories: tuple[str, ...] = ()

    def plan(self, values: Sequence[Any]) -> Plan:
        key = signature(values)
        return self._plans.get(key) or self._plans.put(key, Plan(self.context, self.kernel, values, self._work_group))

    def run(self, values: Sequence[Any]) -> None:
        try:
            if self._warm(values):
                return
            (plan := self.plan(values)).run(values)
        except refusals.RefusalError as refusal:
            refusals.remember(self.context, self.kernel, refusal)
            raise
        self.context.advisories = (*self.context.advisories, *self.advisories)
        # Most that are run once are never run again.
        if self._has_run and self._warm is warm.never and plan.prepared.kernel is self.kernel:
            self._warm = warm.generate(plan, values, self._new, self.advisories) or warm.never
        self._has_run = True


def executable(
    context: Context, kernel: Kernel, values: Sequence[Any], work_group: WorkGroup = None, new: Sequence[int] = ()
) -> Executable:
    """The one for values like these. The arrays at the `new` positions will always be ones that overlap nothing."""
    key = kernel, context, signature(values), value_key(work_group), tuple(new)
    return _executables.get(key) or _executables.put(key, Executable(context, kernel, values, work_group, new))
