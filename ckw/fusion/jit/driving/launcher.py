"""One run as a computation of its own, and the kernels that serve it for whatever sizes a call gives it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckw.errors import Error, RequirementError
from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, steps
from ckw.fusion.graph.computation import Computation
from ckw.fusion.jit.compile import lower
from ckw.fusion.jit.driving import uses
from ckw.fusion.jit.driving.tree import Cut, Run
from ckw.fusion.jit.driving.variables import form_of
from ckw.fusion.jit.program import Pipeline
from ckw.ir import sizes
from ckw.ir.sizes import Symbol
from ckw.runtime.api import Context
from ckw.runtime.launch import advisories, bare
from ckw.runtime.launch.executable import Executable
from ckw.runtime.launch.refusals import RefusalError
from ckw.runtime.launch.session import Held, Launches, Session
from ckw.runtime.script import listed
from ckw.runtime.values.arguments import View

_MAX_VARIANTS = 16
_MAX_REMEMBERED = 8


def piece(made: Cut, run: Run) -> tuple[Computation, list[GraphNode]]:
    """The run's computation, which is equal for runs that differ only in their variables, and those that it takes."""
    whole, status = made.work, made.status if run.has_status else None
    used = [*uses.variables(run.body), *filter(None, [status])]
    taken, private = ([each for each in used if (each in run.private) == side] for side in (False, True))
    new = {
        node: graph.make(MicroOp.INPUT, node.dtype, node.shape, arg=replace(node.arg, slot=slot))
        for slot, node in enumerate([*taken, *private])
    }
    numbers = whole.names[len(whole.inputs) + len(whole.results) :]
    names = [whole.names[whole.inputs.index(x)] if x in whole.inputs else None for x in taken]
    spare = (name for number in range(len(taken) + len(whole.names)) if (name := f"v{number}") not in whole.names)
    own = {*uses.named(run.body)}
    work = replace(
        whole,
        names=(*(each or next(spare) for each in names), *numbers),
        inputs=tuple(new[each] for each in taken),
        forms=tuple(form_of(whole, each) for each in taken),
        results=(),
        updates=(),
        symbols=tuple(each for each in uses.symbols(run.body) if each not in own),
        on_device=True,
        steps=steps.renamed(run.body, new),
        variables=tuple(new[each] for each in private),
        status=status and new[status],
    )
    return work, taken


@dataclass
class _Variant:
    """`match` gives the kernel's arguments, or None if it does not serve the values."""

    match: Callable[[Sequence[Any]], Sequence[Any] | None]
    ready: Executable | None
    plan: Pipeline | None
    only_for: Session | None
    bares: dict[object, bare.Bare] = field(default_factory=dict)


class Launcher:
    """Its values are a `Held` array or a constant for each input, and then the scalars and the symbols."""

    def __init__(
        self, current: Context, work: Computation, pinned: Mapping[str, Any], typical: Mapping[Symbol, int]
    ) -> None:
        self._context, self.work, self._pinned, self._typical = current, work, pinned, typical
        self._variants: list[_Variant] = []
        self.plan: Pipeline | None = None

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
        arrays = self._on_device(arguments)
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
        plan, self.plan = ready.plan(arrays).where_they_lie(arrays), variant.plan
        if (key := (plan.prepared.kernel, *(each.step.stage for each in plan.prepared.commands))) not in variant.bares:
            variant.bares[key] = bare.generate(plan, arrays)

    def _on_device(self, values: Sequence[Any]) -> list[Any]:
        return [each.on_device(self._context) if type(each) is Held else each for each in values]

    def _new_variant(self, session: Session, values: Sequence[Any]) -> _Variant:
        """A loop's first sizes are often its least usual, so the first kernel is written for typical ones."""
        variant = None
        if not self._variants and not self._typical.keys().isdisjoint(self.work.symbols):
            with contextlib.suppress(Error):
                variant = self._lower(session, self.typical_values(values), False)
        if variant is None or variant.match(values) is None:
            variant = self._lower(session, values, self._typical.keys().isdisjoint(self.work.symbols))
        return variant

    def typical_values(self, values: Sequence[Any]) -> list[Any]:
        """Its arrays may reach beyond their memory, so nothing may run on them."""
        work, first = self.work, len(values) - len(self.work.symbols)
        known = {each: self._typical.get(each, value) for each, value in zip(work.symbols, values[first:], strict=True)}
        arrays = []
        for form, held in zip(work.forms, values, strict=False):
            shape, strides = (tuple(sizes.evaluate(x, known) for x in each) for each in (form.shape, form.strides))
            arrays.append(
                replace(held, view=View(shape, strides)) if type(held) is Held and min(shape, default=0) >= 0 else held
            )
        return [*arrays, *values[len(arrays) : first], *known.values()]

    def _lower(self, session: Session, values: Sequence[Any], may_tune: bool) -> _Variant:
        lowered = lower(self._context, self.work, self._on_device(values), self._pinned, may_tune)
        lowered.script.lines.append(f"return {listed([*lowered.inputs, *lowered.numbers])}")
        if lowered.doubt is not None:
            session.advisories.append(advisories.about_tracing("an implementation", lowered.doubt))
        only_for = None if lowered.doubt is None else session
        variant = _Variant(lowered.script.function("values"), lowered.ready, lowered.plan, only_for)
        kept = [each for each in self._variants if each.only_for in (None, session)]
        self._variants = [*kept[1 - _MAX_VARIANTS :], variant]
        return variant
