"""Each stage's time, bytes and operations, against what the device can do."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ckw.runtime.launch.recipe import enqueue
from ckw.runtime.tools.ceilings import ceiling
from ckw.runtime.tools.counting import count
from ckw.runtime.tools.rehearsal import Rehearsal
from ckw.runtime.tuning.display import Displayed, duration, new_axes
from ckw.runtime.tuning.worker import Loaded

if TYPE_CHECKING:
    from rich.console import RenderableType

_SECONDS, _LEAST_ROUNDS, _MOST_ROUNDS = 0.3, 3, 50


@dataclass(frozen=True)
class StageProfile:
    """`bytes` counts each element of global memory once if it is read, and once if it is written.

    `operations` is None for handwritten source, and `kind` is the dtype that most are in, or "matrix" for tensor cores.
    `limit` is which of "memory", "compute" and "launch" would take longest at the device's best, and `efficiency` is
    that time over `seconds`. It may pass 1 where the data stays in a cache.
    """

    name: str
    seconds: float
    bytes: int
    operations: int | None
    kind: str | None
    limit: str
    efficiency: float


@dataclass(frozen=True, repr=False)
class Profile(Displayed):
    """`bandwidth` is in bytes a second, and `peaks` in operations a second by kind. Both are measured.

    `cached` names the stages that run only on the first call with these constants. They are not among `stages`.
    """

    kernel: str
    device: str
    stages: tuple[StageProfile, ...]
    bandwidth: float
    peaks: Mapping[str, float]
    launch_seconds: float
    cached: tuple[str, ...]

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages)

    def __rich__(self) -> RenderableType:
        from rich import box
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text  # Users' names must not be read as markup.

        table = Table("stage", box=box.SIMPLE_HEAD, show_edge=False)
        for heading in ("time", "share", "bytes", "GB/s", "operations", "Gop/s", "limit", "reached"):
            table.add_column(heading, justify="right", no_wrap=True)
        for stage in self.stages:
            work, rate = stage.operations, 1e-9 / stage.seconds
            table.add_row(
                Text(stage.name),
                duration(stage.seconds),
                f"{stage.seconds / self.seconds:.0%}",
                f"{_scaled(stage.bytes)}B",
                f"{stage.bytes * rate:.1f}",
                *(("?", "?") if work is None else (_scaled(work).strip(), f"{work * rate:.1f}")),
                stage.limit,
                f"{stage.efficiency:.0%}",
            )
        peaks = [f"{peak / 1e9:.0f} Gop/s in {kind}" for kind, peak in self.peaks.items()]
        best = [f"{self.bandwidth / 1e9:.1f} GB/s", *peaks, f"{duration(self.launch_seconds)} a launch"]
        notes = [f"the device's best: {', '.join(best)}"]
        if any(stage.limit == "memory" and stage.efficiency > 1.1 for stage in self.stages):
            notes.append("a stage that passes 100% of the memory's bandwidth has its data in a cache")
        if self.cached:
            notes.append(f"left out, because constants let them run only once: {', '.join(self.cached)}")
        return Group(Text(f"{self.kernel} on {self.device}: {duration(self.seconds)}"), table, *map(Text, notes))

    def plot(self, axes: Any = None) -> Any:
        """Draws the roofline: each stage's operations a second against its operations a byte. Returns the axes."""
        axes = axes or new_axes()
        placed = [
            (x.name, x.operations / x.bytes, x.operations / x.seconds) for x in self.stages if x.operations and x.bytes
        ]
        knees = [peak / self.bandwidth for peak in self.peaks.values()]
        spread = [*knees, *(intensity for _, intensity, _ in placed)]
        for (kind, peak), knee in zip(self.peaks.items(), knees, strict=True):
            intensities = np.array([min(spread) / 8, knee, max(spread) * 8])
            label = f"{self.bandwidth / 1e9:.0f} GB/s, {peak / 1e9:.0f} Gop/s in {kind}"
            axes.plot(intensities, np.minimum(intensities * self.bandwidth, peak) / 1e9, label=label)
        for name, intensity, rate in placed:
            axes.plot(intensity, rate / 1e9, "o", color="black")
            axes.annotate(name, (intensity, rate / 1e9), (5, -10), textcoords="offset points", parse_math=False)
        for stage in self.stages:
            if not (stage.operations and stage.bytes):  # Logarithmic axes have no place for it.
                label = f"not drawn: {stage.name}, at {stage.efficiency:.0%} of its {stage.limit} limit"
                axes.plot([], [], " ", label=label)
        axes.set(xlabel="operations per byte", ylabel="Gop/s", xscale="log", yscale="log")
        axes.set_title(f"{self.kernel} on {self.device}", parse_math=False, wrap=True)
        for text in axes.legend(loc="lower right").get_texts():
            text.set_parse_math(False)
        return axes


def _scaled(number: float) -> str:
    power = min((len(str(int(float(f"{number:.3g}")))) - 1) // 3, 5)
    return f"{number / 1000**power:.3g} {' kMGTP'[power].strip()}"


def _shares(rehearsal: Rehearsal, loaded: Loaded) -> list[float]:
    """How one run's time divides among its stages. A driver's timers may be off by a factor, or read zero."""
    context, events, waits = rehearsal.context, [], []
    rehearsal.bench.restore(loaded)
    for command in loaded.commands:
        start = time.perf_counter()
        events.append(enqueue(context, [command], loaded.slots))
        context.finish()
        waits.append(time.perf_counter() - start)
    ticks = [1e-9 * (each.profile.end - each.profile.start) for each in events]
    whole = not any(each.nd_range.is_cut for each in loaded.commands)  # An event covers only the last piece.
    return ticks if whole and min(ticks) > 0 else waits


def _time(rehearsal: Rehearsal) -> tuple[dict[str, float], list[str]]:
    """The seconds of each stage, which add up to what a call takes by the wall clock; and the cached stages."""
    loaded, _ = rehearsal.load()
    enqueue(rehearsal.context, loaded.commands, loaded.slots)
    cached = [each.step.stage for each in loaded.commands if each.step.cached]
    loaded = replace(loaded, commands=[each for each in loaded.commands if not each.step.cached])
    if not loaded.commands:
        return {}, cached
    rounds, end = list[list[float]](), time.perf_counter() + _SECONDS
    while len(rounds) < _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.perf_counter() < end):
        rounds.append([rehearsal.bench.seconds(loaded), *_shares(rehearsal, loaded)])
    total, *shares = np.quantile(rounds, 0.25, axis=0, method="lower").tolist()  # Noise only ever adds time.
    return {x.step.stage: total * share / sum(shares) for x, share in zip(loaded.commands, shares, strict=True)}, cached


def profile(rehearsal: Rehearsal) -> Profile:
    context, name = rehearsal.context, rehearsal.kernel.name
    (times, cached), counted = _time(rehearsal), count(rehearsal)
    bandwidth, launch_seconds = ceiling(context, "memory"), 1 / ceiling(context, "launch")
    stages, peaks = [], {}
    for stage, seconds in times.items():
        operations, moved = counted[stage]
        floors, kind = {"launch": launch_seconds, "memory": moved / bandwidth}, None
        if operations:
            kind = operations.most_common(1)[0][0]
            peaks[kind] = ceiling(context, kind)
            floors["compute"] = operations.total() / peaks[kind]
        limit, total = max(floors, key=floors.__getitem__), None if operations is None else operations.total()
        reached = min(floors[limit] / seconds, 1 if limit == "launch" else math.inf)
        stages.append(StageProfile(stage or name, seconds, moved, total, kind, limit, reached))
    peaks = peaks or {"float32": ceiling(context, "float32")}
    return Profile(name, context.device.name.strip(), tuple(stages), bandwidth, peaks, launch_seconds, tuple(cached))
