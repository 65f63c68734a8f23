"""A traced call as the tools see it: the parts that Python would drive, or else one kernel that does it all."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckw.errors import ArgumentError
from ckw.fusion.graph.steps import Repeat, walk
from ckw.fusion.jit.driving.cutting import cut, in_best_order, obstacle
from ckw.fusion.jit.driving.showing import Showing
from ckw.fusion.jit.driving.tree import Cut, driven
from ckw.fusion.jit.recording import Recording
from ckw.fusion.mistakes import UnsupportedError
from ckw.fusion.tracing.outcome import Work
from ckw.ir.sizes import Assumptions
from ckw.writer.api import Target, TensorInfo


@dataclass(frozen=True)
class Survey:
    """The `work` is reordered. It has a `cut` unless a call runs it as one kernel, and an `obstacle` if none can."""

    recording: Recording
    work: Work
    cut: Cut | None = None
    obstacle: str | None = None

    @property
    def values(self) -> list[Any]:
        with self.recording.setting.assumptions:
            return self.work.values(self.recording.seen.trace)

    @property
    def is_described(self) -> bool:
        sources = self.recording.seen.trace.sources
        return self.recording.setting.context is None or any(type(each.value) is TensorInfo for each in sources)

    def showing(self, pinned: Mapping[str, Any]) -> Showing:
        assert self.cut is not None
        device = None if self.is_described else self.recording.setting.context
        return Showing(self.cut, self.values, pinned, _target(self.recording), device)


def _target(recording: Recording) -> Target:
    return Target() if recording.setting.context is None else recording.setting.context.target


def survey(recording: Recording) -> Survey:
    work, assumptions = recording.outcome.work, recording.setting.assumptions
    if not work.computation.steps:
        return Survey(recording, work)
    assumptions.local = None
    with assumptions:
        work = replace(work, computation=in_best_order(work.computation))
    with Assumptions(assumptions.examples):  # No guard of the cut's is one of the kernel's.
        made = cut(work.computation, _target(recording))
        return Survey(recording, work, made, obstacle(work.computation) if made else None)


def as_one_kernel(record: Callable[[bool], Recording], has_to_unroll: bool = False) -> Survey:
    """`record(keeps_loops)` traces the call. A loop that would be launches is unrolled if it can be, to keep its grids.

    Any loop is, if it `has_to_unroll`.
    """
    kept = survey(record(True))
    tree = walk(kept.work.computation.steps) if has_to_unroll else driven(kept.cut.tree if kept.cut else ())
    if (kept.obstacle or any(isinstance(each, Repeat) for each in tree)) and kept.recording.doubt is None:
        with contextlib.suppress(UnsupportedError):
            if (unrolled := survey(record(False))).obstacle is None:
                return unrolled
    if kept.obstacle is not None:
        raise ArgumentError(
            f"'{kept.work.computation.name}' cannot be one kernel, because it {kept.obstacle}; "
            "explain, source, kernels, profile and tune go through it part by part"
        )
    return kept
