"""The launches of a kernel within a `Session`: what is left of a warm call if the arrays need no checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ckw.cl.kernel import Entry
from ckw.runtime.launch.numbers import Numbers
from ckw.runtime.launch.plan import Plan
from ckw.runtime.launch.session import Launches
from ckw.runtime.launch.warm import CallWriter
from ckw.runtime.script import listed
from ckw.runtime.values.staging import Binding

# From `Held` arrays, constants and numbers to the launches, or to None if they need another plan.
Bare = Callable[[Sequence[Any]], Launches | None]


def generate(plan: Plan, values: Sequence[Any]) -> Bare:
    """`values` are those that the plan was made for. No array that is written may overlap another."""
    return _BareWriter(plan, values, ()).bare()


class _HeldNumbers(Numbers):
    def view(self, at: int) -> str:
        return f"a{at}.view"


class _BareWriter(CallWriter):
    def bare(self) -> Bare:
        script = self.script
        self.numbers = _HeldNumbers(script, self.kernel.program.arguments, self.values)
        self.check_numbers()
        for binding in self.plan.call.bindings:
            self.memory[binding.argument.buffer] = self._held(binding)
        commands = {each.step.stage: each for each in self.plan.prepared.commands}
        stages = [
            (x, commands.get(stage.name))
            for stage, x in zip(self.kernel.program.stages, self.kernel.entries, strict=True)
        ]
        self.scratch([entry for entry, command in stages if command and command.step.cached])
        launches = script.let("[]")
        for entry, command in stages:
            has_work = self._has_work(entry)
            if command is None:  # It had nothing to do in the plan's own call.
                script.give_up(has_work)
            elif not command.step.cached:
                arguments = self.arguments(entry)
                script.lines.append(f"if {has_work}:")
                start = len(script.lines)
                parts = (
                    script.name(command.function.kernel),
                    f"({arguments},)" if arguments else "()",
                    *self.nd_range(entry, command),
                )
                script.lines.append(f"{launches}.append({listed(parts)})")
                script.indent(start)
        script.lines.append(f"return {launches}")
        script.attempt()
        return script.function("values")

    def _held(self, binding: Binding) -> str:
        at = binding.position
        if at not in self.bindings:
            return self.script.let(f"a{at}.on({self.script.name(self.context)}).base_data")
        if binding.argument.buffer in self.kernel.aligned:
            self.script.give_up(f"not a{at}.aligned")
        return self.script.let(f"a{at}.base_data")

    def _has_work(self, entry: Entry) -> str:
        counts = [each for each in entry.counts if each.flags or each.arg <= 0]
        return " and ".join(f"{self.numbers.value(each)} > 0" for each in counts) or "True"
