"""Runs a function once on stand-ins, and makes the match by which later calls are known to do the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ckw.fusion.graph.steps import External, walk
from ckw.fusion.jit.registry import REGISTRY
from ckw.fusion.jit.setting import Folding
from ckw.fusion.mistakes import UnsupportedError
from ckw.fusion.numpy.hosted.calls import as_far_as_known
from ckw.fusion.tracing import excuses, replay
from ckw.fusion.tracing.flow.controller import Controller
from ckw.fusion.tracing.outcome import Conclusion, conclude
from ckw.fusion.tracing.sharing import Placement
from ckw.fusion.tracing.trace import active
from ckw.runtime.jit.dispatch import KeptTrace, Keywords, NewTrace, close_call, open_call
from ckw.runtime.script import listed


@dataclass(frozen=True)
class Recording:
    seen: Controller
    setting: Folding
    outcome: Conclusion
    placement: Placement | None

    @property
    def doubt(self) -> str | None:
        """Why the function has to be traced on every call, if it has."""
        return self.seen.doubt or self.seen.effect

    @property
    def loops_to_unroll(self) -> frozenset[object]:
        """Those that are kept, unless a call that fails cannot be made again."""
        steps = walk(self.outcome.work.computation.steps)
        has_effects = any(isinstance(each, External) and each.has_effects for each in steps)
        return frozenset(() if has_effects or self.seen.has_acted or self.seen.effect else self.seen.loops.kept)

    def traced(self, run: Callable[[Sequence[Any]], Any]) -> NewTrace:
        """`run` takes the values of the computation, and then those that the result passes on."""
        work, seen = self.outcome.work, self.seen
        with self.setting.assumptions:
            values = [*work.values(seen.trace), *(value for value, _ in self.outcome.passed)]
        dynamic = [at for at, each in enumerate(work.sources) if not each.form.is_static]
        doubt = self.doubt
        return NewTrace(run, values, dynamic, self._entry(run, dynamic) if seen.proving and not doubt else None, doubt)

    def _entry(self, run: Callable[[Sequence[Any]], Any], dynamic: Sequence[int]) -> KeptTrace:
        seen, work, script = self.seen, self.outcome.work, self.seen.script
        sources = seen.trace.sources
        arrays = [each.variable or script.name(each.value) for each in sources]
        for source, array in zip(sources, arrays, strict=True):
            if source.variable is None and not source.form.is_static:
                source.form.check(script, array)
        script.give_up(f"{script.name(REGISTRY)}.revision != {REGISTRY.revision}")
        registers = replay.in_python(seen.trace.tape, seen, seen.registers)
        script.require(self.setting.assumptions.guards)
        if self.placement is not None:
            script.give_up(f"not {script.call(self.placement.holds, listed(arrays))}")
        values = [arrays[each.node.arg.slot] for each in work.sources]
        values += [
            script.call(x.type, registers[at]) for at, x in zip(work.registers, work.computation.scalars, strict=True)
        ]
        values += [script.symbols[each] for each in work.computation.symbols]
        values += [registers[place] if isinstance(place, int) else place for _, place in self.outcome.passed]
        return close_call(seen, values, run, dynamic, not all(each.form.is_static for each in sources))


def record(
    owner: Any,
    body: Callable[..., Any],
    names: Sequence[str],
    setting: Folding,
    args: Sequence[Any],
    keywords: Keywords,
    contract: bool,
    proving: bool,
    unrolled: frozenset[object] = frozenset(),
) -> Recording:
    """`body` is a method of `owner`, and `names` are those of its first positional parameters.

    If Python turns out to need what a loop has left on the device, it starts again with that loop unrolled.
    """
    first: Exception | None = None
    while True:
        with setting.assumptions, Controller(setting, unrolled) as seen:
            positional, named = open_call(seen.script, setting.context, args, keywords)
            seen.proving = proving
            seen.lasting(owner)
            token = active.set(seen.trace)
            try:
                labels = [*names, *(f"arg{at}" for at in range(len(names), len(args)))]
                given = list(map(seen.argument, positional, args, labels))
                by_name = {name: seen.argument(named[name], x, name) for name, x in keywords.items()}
                with excuses.in_function():
                    returned = as_far_as_known(seen, functools.partial(body, *given, **by_name))
                outcome = conclude(owner.__name__, seen, returned, contract)
                return Recording(seen, setting, outcome, seen.trace.sharing.finish())
            except Exception as raised:
                error = seen.paths.explained(raised)
                if not (blamed := seen.blamed_loops(error)):
                    raise (first if first and isinstance(error, UnsupportedError) else error) from raised.__cause__
            finally:
                active.reset(token)
        unrolled, first = unrolled | blamed, first or error
        setting.start_again()
