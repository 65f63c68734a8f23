"""Each run as a computation of its own. Runs that differ only in their variables are one part."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckw.errors import ArgumentError
from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, steps
from ckw.fusion.graph.computation import Computation
from ckw.fusion.jit.driving import uses
from ckw.fusion.jit.driving.tree import Cut, Run, driven
from ckw.fusion.jit.driving.variables import form_of

_OF_A_PART = re.compile(r"part\d+\.")


@dataclass(frozen=True, eq=False)
class Part:
    """Among the choices of the whole, its own have its `name` and a dot before them."""

    name: str
    work: Computation

    def pinned(self, choices: Mapping[str, Any]) -> dict[str, Any]:
        """Its own, and those that name no part."""
        own = {name.removeprefix(f"{self.name}."): value for name, value in choices.items()}
        return {name: value for name, value in own.items() if not names_a_part(name)}


def names_a_part(choice: str) -> bool:
    return _OF_A_PART.match(choice) is not None


def is_whole(choices: Mapping[str, Any]) -> bool:
    """Whether any is of the one kernel that `emit` gives. A `work_group` suits parts as well."""
    return any(not names_a_part(each) for each in choices if each != "work_group")


Parts = Mapping[Run, tuple[Part, list[GraphNode]]]


def parts(made: Cut, pinned: Mapping[str, Any]) -> Parts:
    """Each run's, with the variables that it takes."""
    distinct: dict[Computation, Part] = {}
    found = {}
    for run in (each for each in driven(made.tree) if isinstance(each, Run)):
        work, taken = _piece(made, run)
        found[run] = distinct.setdefault(replace(work, names=()), Part(f"part{len(distinct)}", work)), taken
    names = tuple(f"{each.name}." for each in distinct.values())
    if unknown := [each for each in pinned if names_a_part(each) and not each.startswith(names)]:
        raise ArgumentError(f"'{made.work.name}' has no choice named '{unknown[0]}' for these arguments")
    return found


def _piece(made: Cut, run: Run) -> tuple[Computation, list[GraphNode]]:
    """The run's computation, and the variables that it takes."""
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
