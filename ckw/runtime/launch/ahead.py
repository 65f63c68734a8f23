"""Has worker processes compile the later stages of a large program, while the driver compiles the earlier ones.

PoCL compiles each function at its first launch, one at a time in a process, and keeps the result on disk for all
processes. So a worker launches one work-group of each function on zeros, from the last backwards. No result depends
on a worker, and one that fails is ignored.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.errors import Error
from ckw.runtime.device import devices, driver
from ckw.runtime.device.context import Context
from ckw.runtime.device.process import Process, context_on
from ckw.runtime.launch.recipe import Command, Recipe

# A worker takes about as long to start as this many functions do to compile.
FUNCTIONS_EACH = 8
_MOST_WORKERS = 7
# A program that ends within this time was on disk already.
_SECONDS = 0.4


@dataclass(frozen=True)
class _Launch:
    """`values` has each number, and the size of each buffer."""

    name: str
    types: tuple[Any, ...]
    values: Sequence[Any]
    local_size: tuple[int, ...]


def _compile(device: Mapping[str, Any], program: tuple[Any, ...], launches: Sequence[_Launch]) -> None:
    """What a worker runs."""
    context = context_on(device)
    built, flags = context.build(*program), driver.cl.mem_flags.USE_HOST_PTR

    def zeros(size: int) -> Any:  # The system supplies only the pages that are touched.
        return driver.cl.Buffer(context.cl_context, flags, hostbuf=np.zeros(max(size, 1), np.uint8))

    for each in launches:
        kernel = built.function(each.name, each.types).kernel
        values = [zeros(x) if kind is None else x for kind, x in zip(each.types, each.values, strict=True)]
        kernel.set_args(*values)
        driver.cl.enqueue_nd_range_kernel(context.queue, kernel, each.local_size, each.local_size).wait()


def _launch(command: Command, slots: Sequence[Any]) -> _Launch:
    step = command.step
    values = [
        getattr(slots[at], "size", 0) if kind is None else slots[at]
        for kind, at in zip(step.types, step.slots, strict=True)
    ]
    return _Launch(step.name, step.types, values, command.nd_range.local_size)


def count_workers(context: Context, recipe: Recipe) -> int:
    """How many would be of use."""
    if not devices.is_pocl_on_cpu(context.device) or recipe.declared:  # Only generated code is safe on any data.
        return 0
    functions = len({each.name for each in recipe.steps})
    return max(min(context.target.compute_units - 1, functions // FUNCTIONS_EACH - 1, _MOST_WORKERS), 0)


def help_with(
    context: Context, recipe: Recipe, commands: Sequence[Command], slots: Sequence[Any], count: int, done: Any
) -> None:
    """For commands that have just been enqueued for the first time, of which `done` is the last one's event."""
    first_uses = {(each.step.name, each.nd_range.local_size): each for each in commands}
    launches = [_launch(each, slots) for each in reversed(first_uses.values())]
    program = devices.identify(context.device), (recipe.name, recipe.source, recipe.options)

    def ask(worker: Process, share: Sequence[_Launch]) -> None:
        with contextlib.suppress(Error, ValueError):  # It has died, or been closed.
            worker.ask(_compile, *program, share)

    def oversee() -> None:
        time.sleep(_SECONDS)
        with contextlib.suppress(OSError), contextlib.ExitStack() as workers:
            for number in range(count if done.command_execution_status > 0 else 0):
                worker = workers.enter_context(contextlib.closing(Process()))
                threading.Thread(target=ask, args=(worker, launches[number::count]), daemon=True).start()
            while done.command_execution_status > 0:  # A thread must not be inside the driver when Python ends.
                time.sleep(_SECONDS / 8)

    threading.Thread(target=oversee, daemon=True).start()
