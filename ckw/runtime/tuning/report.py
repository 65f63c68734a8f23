"""What `tune` returns, and the ways to show it."""

from __future__ import annotations

import datetime
import json
import os
from collections.abc import KeysView, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckw.runtime.tuning.display import Displayed, duration, new_axes
from ckw.runtime.tuning.identity import spell
from ckw.runtime.tuning.trial import Status

if TYPE_CHECKING:
    from rich.console import RenderableType

_SHOWN = 8
_T4_INVALIDITY = {
    "ok": "correct",
    "invalid": "constraints",
    "build": "compile",
    "wrong": "correctness",
    "crash": "runtime",
    "hang": "timeout",
}


@dataclass(frozen=True)
class Trial:
    """One configuration. `kernel(*args, **trial)` runs it. If it was rejected, it has a `reason` and no time."""

    config: dict[str, Any]
    status: Status
    seconds: float | None
    reason: str

    def keys(self) -> KeysView[str]:
        return self.config.keys()

    def __getitem__(self, name: str) -> Any:
        return self.config[name]

    @property
    def label(self) -> str:
        return label(self.config) or "(nothing to choose)"


def label(config: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_show(value)}" for name, value in config.items())


def _show(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{stage}:{_show(sizes)}" for stage, sizes in value.items())
    return str(getattr(value, "__name__", value))


@dataclass(frozen=True, repr=False)
class Report(Displayed):
    """`best` is what calls use from now on. `tried` counts the trials that were run now, and not recalled.

    `path` is the file that holds the result, or None if none was stored.
    """

    kernel: str
    device: str
    mode: str
    best: Trial
    default: Trial
    trials: tuple[Trial, ...]
    tried: int
    seconds: float
    path: Path | None
    notes: tuple[str, ...]

    @property
    def speedup(self) -> float | None:
        """Of the best over the default, if both work."""
        return self.default.seconds / self.best.seconds if self.default.seconds and self.best.seconds else None

    @property
    def rejected(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status != "ok"]

    def _ranked(self) -> list[Trial]:
        working = [trial for trial in self.trials if trial.seconds]
        return sorted(working, key=lambda trial: (trial is not self.best, trial.seconds))

    def __rich__(self) -> RenderableType:
        from rich import box
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text  # Users' names and reasons must not be read as markup.

        ranked, default = self._ranked(), self.default.seconds
        table = Table("", "configuration", box=box.SIMPLE_HEAD, show_edge=False)
        table.add_column("time", justify="right", no_wrap=True)
        table.add_column("speed-up", justify="right", no_wrap=True)
        shown = [trial for at, trial in enumerate(ranked) if at < _SHOWN or trial is self.default]
        for trial in shown:
            role = ", ".join(name for name in ("best", "default") if getattr(self, name) is trial)
            gain = f"{default / trial.seconds:.2f}x" if default and trial.seconds else ""
            table.add_row(role, Text(trial.label), duration(trial.seconds or 0), gain, style="bold" if role else "")
        if len(ranked) > len(shown):
            table.add_row("", f"and {len(ranked) - len(shown)} more", style="dim")
        reasons: dict[str, list[str]] = {}
        for trial in self.rejected:
            reasons.setdefault(f"{trial.status}: {trial.reason}", []).append(trial.label)
        lines = [
            f"rejected {labels[0]}{f' and {len(labels) - 1} more' if labels[1:] else ''}\n  {reason}"
            for reason, labels in reasons.items()
        ]
        heading = f"{self.kernel} on {self.device}: {len(self.trials)} configurations in {self.seconds:.1f} s"
        return Group(Text(f"{heading} ({self.mode})"), table, *map(Text, [*lines, *self.notes]))

    def plot(self, axes: Any = None) -> Any:
        """Draws each trial's time in the order tried, and the best so far. Returns the Matplotlib axes."""
        axes = axes or new_axes()
        times = {at: trial.seconds * 1e3 for at, trial in enumerate(self.trials, 1) if trial.seconds}
        axes.plot(times.keys(), times.values(), ".", label="trials")
        best = [min(list(times.values())[: at + 1]) for at in range(len(times))]
        axes.step(times.keys(), best, where="post", label="best so far")
        if self.default.seconds:
            axes.axhline(self.default.seconds * 1e3, color="grey", linestyle="--", label="default")
        axes.set(xlabel="trial", ylabel="time (ms)", yscale="log")
        axes.set_title(f"{self.kernel} on {self.device}", parse_math=False)
        axes.legend()
        return axes

    def to_t4(self, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """The trials in the T4 results format that Kernel Tuner uses, in milliseconds. A path also gets them."""
        now = datetime.datetime.now(datetime.UTC).isoformat()
        results = [
            {
                "timestamp": now,
                "configuration": {name: _plain(value) for name, value in trial.config.items()},
                "times": {"runtimes": [trial.seconds * 1e3] if trial.seconds else []},
                "invalidity": _T4_INVALIDITY[trial.status],
                "correctness": int(trial.status == "ok"),
                "measurements": [{"name": "time", "value": trial.seconds * 1e3, "unit": "ms"}] if trial.seconds else [],
                "objectives": ["time"],
            }
            for trial in self.trials
        ]
        data = {"schema_version": "1.0.0", "metadata": {"timeunit": "milliseconds"}, "results": results}
        if path is not None:
            Path(path).write_text(json.dumps(data, indent=1) + "\n", "utf-8")
        return data


def _plain(value: Any) -> Any:
    return {name: spell(each) for name, each in value.items()} if isinstance(value, dict) else spell(value)
