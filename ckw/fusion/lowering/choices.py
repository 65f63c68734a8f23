"""Lets work that repeats take the choices of its first occurrence, so that it stays equal however it is tuned."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ckw.fusion.lowering.calls import Settled, choice_name
from ckw.fusion.lowering.nests import Nest
from ckw.fusion.lowering.repeats import equal_steps, form
from ckw.fusion.lowering.schedule import Choose, Schedule
from ckw.fusion.lowering.stages import Serial


@dataclass(frozen=True)
class Draft:
    """A graph's merged nests, for one choice of implementations."""

    settled: Settled
    nests: Sequence[Nest | Serial]
    unmerged: int
    stores_residuals: bool


class SharedChoices:
    """A choice that is `given` a value under its own name, by a pin or a stored result, is not shared."""

    def __init__(self, choose: Choose, given: Collection[str]) -> None:
        self._choose, self._given = choose, given
        self._first: dict[Hashable, str] = {}

    def _ask(self, name: str, first: str, values: tuple[Any, ...]) -> Any:
        return self._choose(name if name in self._given else first, *values)

    def of(self, title: str, nest: Nest) -> Choose:
        """For scheduling a nest whose choices start with this title."""

        def choose(name: str, *values: Any) -> Any:
            key = form(nest).key, name.removeprefix(title), values
            return self._ask(name, self._first.setdefault(key, name), values)

        return choose

    def settle(self, draft: Callable[[Choose, bool], Draft]) -> Draft:
        """Chooses the implementations. `draft(choose, layered)` stores the residuals if it is `layered`.

        Which calls repeat shows only once their epilogues are merged in, so the first draft is of the defaults.
        """
        asked: dict[str, tuple[str, ...]] = {}

        def default(name: str, *values: str) -> Any:
            if name == choice_name(""):  # The only call.
                return self._choose(name, *values)
            asked[name] = values
            return values[0]

        made = draft(default, True)
        nests = [each for each in made.nests if isinstance(each, Nest)]
        calls = [Schedule(choice_name(nest.call.name), nest) for nest in nests if nest.call]
        repeats = {step.name: first.name for first, *rest in equal_steps(calls, ()) for step in rest}

        def choose(name: str, *values: str) -> Any:
            first = repeats.get(name, name)
            return self._ask(name, first if asked.get(first) == values else name, values)

        # Choices that are given layer by layer are for the stages that there are when no layer is cut from the next.
        layered = bool(repeats) and repeats.keys().isdisjoint(self._given)
        stands = all(choose(name, *values) == values[0] for name, values in asked.items())
        return made if stands and (layered or not made.stores_residuals) else draft(choose, layered)
