"""The kernels that serve one part, for whatever sizes a call gives it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckw.errors import Error, RequirementError
from ckw.fusion.graph.computation import Computation
from ckw.fusion.jit.compile import lower
from ckw.ir import sizes
from ckw.ir.sizes import Symbol
from ckw.runtime.api import Context
from ckw.runtime.launch import advisories, bare
from ckw.runtime.launch.executable import Executable
from ckw.runtime.launch.refusals import RefusalError
from ckw.runtime.launch.session import Held, Launches, Session
from ckw.runtime.script import listed
from ckw.runtime.values.arguments import View
from ckw.runtime.values.forms import Form

_MAX_VARIANTS = 16
_MAX_REMEMBERED = 8


def on_device(current: Context, values: Sequence[Any]) -> list[Any]:
    return [each.on_device(current) if type(each) is Held else each for each in values]


def at_typical_sizes(work: Computation, typical: Mapping[Symbol, int], values: Sequence[Any]) -> list[Any]:
    """Its arrays may reach beyond their memory, so nothing may run on them."""
    first = len(values) - len(work.symbols)
    known = {each: typical.get(each, value) for each, value in zip(work.symbols, values[first:], strict=True)}

    def resized(form: Form, held: Any) -> Any:
        shape, strides = (tuple(sizes.evaluate(x, known) for x in each) for each in (form.shape, form.strides))
        return replace(held, view=View(tuple(max(x, 0) for x in shape), strides)) if type(held) is Held else held

    return [*map(resized, work.forms, values), *values[len(work.forms) : first], *known.values()]


@dataclass
class _Variant:
    """`match` gives the kernel's arguments, or None if it does not serve the values."""

    match: Callable[[Sequence[Any]], Sequence[Any] | None]
    ready: Executable | None
    only_for: Session | None
    bares: dict[object, bare.Bare] = field(default_factory=dict)


class Launcher:
    """Its values are a `Held` array or a constant for each input, and then the scalars and the symbols."""

    def __init__(
        self, current: Context, work: Computation, pinned: Mapping[str, Any], typical: Mapping[Symbol, int]
    ) -> None:
        self._context, self.work, self._pinned, self.typical = current, work, pinned, typical
        self._variants: list[_Variant] = []

    def launch(self, session: Session, values: Sequence[Any]) -> Launches | None:
        """Returns what it has enqueued, if that would serve the same values again."""
        for variant in self._variants:
            if (arguments := variant.match(values)) is None or variant.only_for not in (None, session):
                continue
            for each in tuple(variant.bares.values()):
                if (launches := each(arguments)) is not None:
                    session.launch(launches)
                    return launches
            with contextlib.suppress(RequirementError):  # Nothing has run.
                self._launch_slowly(session, variant, values)
                return None
        self._launch_slowly(session, self._new_variant(session, values), values)
        return None

    def launch_and_remember(
        self, session: Session, values: Sequence[Any], known: dict[Any, Launches], key: Any
    ) -> None:
        if (launches := self.launch(session, values)) is not None:
            if len(known) >= _MAX_REMEMBERED:
                known.clear()
            known[key] = launches

    def _launch_slowly(self, session: Session, variant: _Variant, values: Sequence[Any]) -> None:
        """The general way, which has every check and learns of refusals."""
        arguments = variant.match(values)
        assert arguments is not None
        if (ready := variant.ready) is None:
            return
        arrays = on_device(self._context, arguments)
        try:
            ready.run(arrays)
        except RefusalError as refusal:  # The next lowering passes over this configuration.
            self._variants = []
            if not refusal.may_repeat:
                raise
            self.launch(session, values)
            return
        session.note_other_work()
        session.advisories += ready.advisories
        plan = ready.plan(arrays).where_they_lie(arrays)
        if (key := (plan.prepared.kernel, *(each.step.stage for each in plan.prepared.commands))) not in variant.bares:
            variant.bares[key] = bare.generate(plan, arrays)

    def _new_variant(self, session: Session, values: Sequence[Any]) -> _Variant:
        """A loop's first sizes are often its least usual, so the first kernel is written for typical ones."""
        variant = None
        if not self._variants and not self.typical.keys().isdisjoint(self.work.symbols):
            with contextlib.suppress(Error):
                variant = self._lower(session, at_typical_sizes(self.work, self.typical, values), False)
        if variant is None or variant.match(values) is None:
            variant = self._lower(session, values, self.typical.keys().isdisjoint(self.work.symbols))
        return variant

    def _lower(self, session: Session, values: Sequence[Any], may_tune: bool) -> _Variant:
        lowered = lower(self._context, self.work, on_device(self._context, values), self._pinned, may_tune)
        lowered.script.lines.append(f"return {listed([*lowered.inputs, *lowered.numbers])}")
        if lowered.doubt is not None:
            session.advisories.append(advisories.about_tracing("an implementation", lowered.doubt))
        only_for = None if lowered.doubt is None else session
        variant = _Variant(lowered.script.function("values"), lowered.ready, only_for)
        kept = [each for each in self._variants if each.only_for in (None, session)]
        self._variants = [*kept[1 - _MAX_VARIANTS :], variant]
        return variant
