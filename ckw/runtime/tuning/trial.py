"""A configuration, and what came of trying it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ckw.cl.kernel import Kernel
from ckw.runtime.launch.call import gridded_stages
from ckw.runtime.tuning.choices import Wishes

# Every choice that a kernel makes, in the order that it declares them.
Choices = Wishes
# Work-group sizes by stage name. A stage that is left out has its default.
Groups = tuple[tuple[str, tuple[int, ...]], ...]
Status = Literal["ok", "invalid", "build", "wrong", "crash", "hang"]


@dataclass(frozen=True)
class Point:
    choices: Choices = ()
    groups: Groups = ()

    def with_group(self, stage: str, group: tuple[int, ...]) -> Point:
        return Point(self.choices, tuple(sorted({**dict(self.groups), stage: group}.items())))


@dataclass(frozen=True)
class Result:
    """`seconds` is None unless the status is "ok". `shares` has the fraction of the time that each stage takes."""

    status: Status
    seconds: float | None = None
    reason: str = ""
    shares: tuple[tuple[str, float], ...] = ()


def fitted(point: Point, kernel: Kernel) -> Point:
    """Without the work-group sizes of stages that the kernel does not have, or has with another grid."""
    ranks = {stage.name: len(entry.counts) for stage, entry in zip(kernel.program.stages, kernel.entries, strict=True)}
    free = gridded_stages(kernel)
    return Point(point.choices, tuple((x, sizes) for x, sizes in point.groups if x in free and len(sizes) == ranks[x]))


def work_group(kernel: Kernel, pinned: Any, point: Point) -> Any:
    """What to launch with: the sizes that the user has pinned, and the point's for the other stages."""
    if not isinstance(pinned, Mapping | None):
        return pinned
    stages = gridded_stages(kernel)
    return dict(point.groups) | {stage: size for stage, size in (pinned or {}).items() if size and stage in stages}


class TuningWarning(UserWarning):
    """Configurations disagree, or tuning results could not be read or stored."""
