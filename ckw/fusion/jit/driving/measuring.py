"""Tunes and profiles a computation that Python drives, part by part, on what a rehearsal of the call gives each."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckw.errors import ArgumentError
from ckw.fusion.jit.driving.launcher import Launcher
from ckw.fusion.jit.driving.parts import Part
from ckw.fusion.jit.driving.program import Program
from ckw.fusion.jit.driving.showing import request_of
from ckw.fusion.jit.driving.tree import Cut
from ckw.runtime.api import Context
from ckw.runtime.jit import configure
from ckw.runtime.jit.configure import Request
from ckw.runtime.launch.entry import duplicate
from ckw.runtime.launch.session import Held, Session
from ckw.runtime.tools import profile as profiles
from ckw.runtime.tools.rehearsal import Rehearsal
from ckw.runtime.tuning.report import Report, Trial


class _Witness(Launcher):
    """Counts its launches. It keeps copies of the values of the first, or better, of the first at typical sizes."""

    count, is_typical = 0, False
    values: Sequence[Any] = ()

    def launch(self, session: Session, values: Sequence[Any]) -> None:
        given = zip(self.work.symbols[::-1], values[::-1], strict=False)
        is_typical = all(self.typical.get(symbol, value) == value for symbol, value in given)
        if not self.count or (is_typical and not self.is_typical):
            self.values = [
                duplicate(session.context, x.on_device(session.context)) if type(x) is Held else x for x in values
            ]
            self.is_typical = is_typical
            session.note_other_work()
        self.count += 1
        super().launch(session, values)


@dataclasses.dataclass(frozen=True)
class _Sample:
    name: str
    request: Request
    count: int


def _samples(
    current: Context, made: Cut, values: Sequence[Any], pinned: Mapping[str, Any], workspace: float = math.inf
) -> list[_Sample]:
    """One for each part that the call reaches."""
    found: dict[Part, _Witness] = {}

    def witness(part: Part) -> Launcher:
        return found.setdefault(part, _Witness(current, part.work, part.pinned(pinned), made.typical))

    Program(made, pinned, witness).run(current, values, rehearsing=True)
    if not any(each.count for each in found.values()):
        raise ArgumentError(f"'{made.work.name}' launches no kernel of its own for these arguments")
    return [
        _Sample(part.name, request_of(current, part, each.values, pinned, workspace), each.count)
        for part, each in found.items()
        if each.count
    ]


def profile(current: Context, made: Cut, values: Sequence[Any], pinned: Mapping[str, Any]) -> profiles.Profile:
    """A stage's figures are those of one launch, times the number of its launches."""
    stages, cached, peaks = [], [], dict[str, float]()
    for sample in _samples(current, made, values, pinned):
        kernel, config = configure.emit(current.target, sample.request, current, builds=True)
        own, count = profiles.profile(Rehearsal(current, kernel, sample.request.present, config)), sample.count
        for each in own.stages:
            name, work = f"{sample.name}.{each.name}{f' x{count}' * (count > 1)}", each.operations
            stages.append(
                replace(
                    each,
                    name=name,
                    seconds=each.seconds * count,
                    bytes=each.bytes * count,
                    operations=work and work * count,
                )
            )
        cached += [f"{sample.name}.{each}" for each in own.cached]
        peaks |= own.peaks
    return replace(own, stages=tuple(stages), peaks=peaks, cached=tuple(cached))


def tune(
    current: Context,
    made: Cut,
    values: Sequence[Any],
    pinned: Mapping[str, Any],
    workspace: float,
    options: dict[str, Any],
) -> Report:
    """The parts share the budget. A trial's time is that of all the launches, with the other parts' defaults."""
    if options.get("reference") is not None:
        raise ArgumentError(f"'{made.work.name}' is tuned part by part, each against its default; leave out reference=")
    samples = _samples(current, made, values, pinned, workspace)
    if isinstance(budget := options.get("budget"), int | float):
        options = {**options, "budget": budget / len(samples)}
    reports = [configure.tune(current, each.request, **options) for each in samples]

    def whole(trials: Sequence[Trial], changed: Trial) -> Trial:
        pairs = [*zip(samples, trials, strict=True)]
        config = {f"{sample.name}.{name}": value for sample, trial in pairs for name, value in trial.config.items()}
        seconds = sum((trial.seconds or 0) * sample.count for sample, trial in pairs)
        return replace(changed, config=config, seconds=changed.seconds and seconds)

    defaults = [each.default for each in reports]
    default, best = whole(defaults, defaults[0]), whole([each.best for each in reports], reports[0].best)
    best = default if best.config == default.config else best
    others = [
        whole([*defaults[:at], trial, *defaults[at + 1 :]], trial)
        for at, report in enumerate(reports)
        for trial in report.trials
    ]
    known = [default] if best is default else [default, best]
    return replace(
        reports[0],
        best=best,
        default=default,
        trials=(*known, *(each for each in others if each.config not in (default.config, best.config))),
        tried=sum(each.tried for each in reports),
        seconds=sum(each.seconds for each in reports),
        notes=tuple(f"{x.name}: {note}" for x, report in zip(samples, reports, strict=True) for note in report.notes),
    )
