"""Writes a program's steps in order, and those that differ only in their buffers and numbers just once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ckw.fusion.emit.memory import Memory
from ckw.fusion.lowering.nests import Allocation
from ckw.fusion.lowering.repeats import equal_steps, form, moved, windows
from ckw.fusion.lowering.schedule import Schedule
from ckw.writer.api import KernelWriter
from ckw.writer.routines import Routine

Write = Callable[[Memory, Schedule], None]


def write_steps(w: KernelWriter, memory: Memory, steps: Sequence[Schedule], write: Write) -> None:
    groups = equal_steps(steps, w.given - w.choices.keys())
    calls = {step: (group, number) for group in groups for number, step in enumerate(group)}
    routines: dict[Schedule, Routine] = {}
    for step in steps:
        if step not in calls:
            write(memory, step)
            continue
        group, number = calls[step]
        if number == 0:
            routines[step] = _routine(w, memory, group, write)
        routines[group[0]].call(number, _renaming(group[0], step))


def _renaming(first: Schedule, step: Schedule) -> Callable[[str], str]:
    """A stage keeps the name that it would have had on its own."""
    old, new = (each.nest.call.name if each.nest.call else each.name for each in (first, step))
    return lambda name: new + name.removeprefix(old)


def _routine(w: KernelWriter, memory: Memory, group: Sequence[Schedule], write: Write) -> Routine:
    """The first step of the group, over placeholders that are named after its own buffers."""
    routine, forms = w.routine(), [form(step.nest) for step in group]
    moves, tensors = {}, []
    for slot, places in enumerate(windows(forms)):
        own = places[0].buffer
        moves[own] = Allocation(own.name, own.dtype, places[0].shape[0], slot), places[0].offset
        tensors.append(routine.tensor(own.name, [memory.tensor(each) for each in places]))
    scalars = [
        routine.number([memory.scalars[each] for each in positions])
        for positions in zip(*(each.scalars for each in forms), strict=True)
    ]
    with routine.body():
        write(Memory(w, tensors, scalars, []), replace(group[0], nest=moved(group[0].nest, moves, forms[0].scalars)))
    return routine
