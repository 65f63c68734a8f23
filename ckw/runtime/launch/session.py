"""A call of many launches. Its arrays come to the device once, and nothing waits unless the host needs a value."""

from __future__ import annotations

import collections
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ckw.cl.alignment import BOUNDARY
from ckw.runtime.device import driver
from ckw.runtime.device.waiting import Waiter
from ckw.runtime.launch import advisories
from ckw.runtime.launch.plan import admit, copy_on_device
from ckw.runtime.launch.refusals import launch_error
from ckw.runtime.values import overlap
from ckw.runtime.values.arguments import View
from ckw.runtime.values.constants import Constant
from ckw.runtime.values.staging import Binding, Staging, laid_out, span_of

if TYPE_CHECKING:
    from ckw.runtime.device.context import Context

# For each stage: the driver's kernel, its arguments, and the parts of its `NDRange`.
Launches = Sequence[tuple[Any, Sequence[Any], Any, Any, Callable[..., Any]]]
# The host runs at most two batches of launches ahead of the device.
_BATCH = 128


@dataclass(slots=True, eq=False)
class Held:
    """An array in memory that kernels can use. `host` is that memory, flat, if the host can use it where it lies."""

    base_data: Any
    offset: int
    dtype: np.dtype[Any]
    view: View
    host: NDArray[Any] | None = None
    aligned: bool = True
    room: int = 0  # In elements, if the session made it.
    array: Any = None  # What `lend` has made of it.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    def on_device(self, context: Context) -> Any:
        strides = tuple(each * self.dtype.itemsize for each in self.view.strides)
        if not self.view.size:
            return driver.Array(context.queue, self.shape, self.dtype, strides=strides)
        place = {"data": self.base_data, "offset": self.offset, "strides": strides}
        return driver.Array(context.queue, self.shape, self.dtype, allocator=context.pool.allocate, **place)


class Session:
    """Results are to be NumPy arrays unless they stay `on_device`. It ends with `finish`, or else with `abandon`."""

    def __init__(self, context: Context, name: str, on_device: bool, waiter: Waiter) -> None:
        self._waiter = waiter if context.waits_idle else None
        self.context, self._name, self._on_device = context, name, on_device
        self._in_host_memory = context.uses_host_memory and not on_device
        self._staging = Staging(context, functools.partial(copy_on_device, context))
        self._arrays: list[Any] = []  # The caller's device arrays.
        self._copies: list[tuple[Held, Any]] = []  # What stands in for one of those until the call has succeeded.
        self._lent: list[Any] = []  # Host memory, which launches may use until the end.
        self._batches: collections.deque[Any] = collections.deque()
        self._left = _BATCH
        self.event: Any = None  # That of the latest launch, until something has waited for it.
        self.advisories: list[str] = []

    def admit(self, bindings: Sequence[Binding], values: Sequence[Any], may_fail: bool) -> list[Any]:
        """Values with no binding stay as they are. If the call `may_fail`, it writes to copies of its arguments."""
        context, held = self.context, list(values)
        changed, kept = ([values[x.position] for x in bindings if x.written == side] for side in (True, False))
        is_plain = context.uses_host_memory or not context.shares_host_memory
        apart = is_plain and (not changed or overlap.surely_apart(changed, kept))
        snapshots = set() if apart else overlap.separate(context, bindings, values, frozenset())[0]
        for binding in bindings:
            at = binding.position
            held[at] = self._admit(binding, values[at], at in snapshots or (may_fail and binding.written))
        if not context.shares_host_memory:
            self.advisories += advisories.about_arguments(context, [each for each in bindings if each.on_host])
        return held

    def _admit(self, binding: Binding, value: Any, copied: bool) -> Held:
        context = self.context
        if not binding.on_host:
            self._arrays.append(value if value.queue is context.queue else admit(context, binding.name, value))
            if value.events and value.events != context.latest:
                driver.cl.enqueue_barrier(context.queue, value.events)
        placed = self._staging.stage(binding, value, copied)
        held = Held(placed.base_data, placed.offset, binding.argument.info.dtype, binding.view)
        if binding.on_host and context.uses_host_memory and value.size and not (copied or binding.repacked):
            held.host = span_of(value, binding.view).reshape(-1)
        held.aligned = overlap.is_aligned(context, held if held.host is None or held.offset else value)
        if copied and binding.written and not binding.on_host:
            self._copies.append((held, value))
        return held

    def new(self, dtype: np.dtype[Any], view: View, room: int = 1) -> Held:
        """The view has no gaps. The memory has `room` for at least so many elements."""
        context, cl, room = self.context, driver.cl, max(view.size, room)
        if not self._in_host_memory:
            return Held(context.pool.allocate(room * dtype.itemsize), 0, dtype, view, room=room)
        flat = context.pool.empty_host((room,), dtype)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        memory = cl.SVM(flat) if context.takes_addresses else cl.Buffer(context.cl_context, flags, 0, flat)
        self._lent.append(memory)
        return Held(memory, 0, dtype, view, flat, not flat.ctypes.data % BOUNDARY, room)

    def fit(self, old: Held | None, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Held:
        """An array of this shape in C order. It is `old`, with its contents, if that has the shape already."""
        if old is not None and old.view.shape == shape:
            return old
        view = View.packed([max(each, 0) for each in shape])
        if old is None:
            return self.new(dtype, view)
        if view.size <= old.room:
            return Held(old.base_data, 0, dtype, view, old.host, old.aligned, old.room)
        return self.new(dtype, view, old.room * 3 // 2)

    def launch(self, launches: Launches) -> None:
        context = self.context
        queue = context.queue
        with context.launching:
            try:
                for kernel, arguments, whole, group, enqueue in launches:
                    kernel.set_args(*arguments)
                    self.event = enqueue(queue, kernel, whole, group, None, None)
            except driver.cl.Error as error:
                raise launch_error(context, self._name, error, [group], 1, False) from None
            context.stats.launches += len(launches)
        self._left -= len(launches)
        if self._left < 0:
            self._end_batch()

    def _end_batch(self) -> None:
        self._left = _BATCH
        self._batches.append(self.event)
        self.context.queue.flush()
        if len(self._batches) > 1:
            self._batches.popleft().wait()

    def note_other_work(self) -> None:
        """Something else has been enqueued on the session's arrays."""
        self.event = driver.cl.enqueue_marker(self.context.queue)

    def wait(self) -> None:
        if self.event is not None:
            self._waiter.wait(self.event, time.perf_counter()) if self._waiter else self.event.wait()
            self.event, self._left = None, _BATCH
            self._batches.clear()

    def read(self, held: Held | Constant) -> NDArray[Any]:
        """The values, which may change with the next launch and must not be written."""
        if isinstance(held, Constant):
            return np.asarray(held)
        if held.host is not None:
            self.wait()
            return _viewed(held.host, held.view)
        view = held.view
        flat = self.context.pool.empty_host((view.span,), held.dtype)
        if view.size:
            start = held.offset - view.lead * held.dtype.itemsize
            driver.cl.enqueue_copy(self.context.queue, flat, held.base_data, src_offset=start)
            self.event = None
        return _viewed(flat, view)

    def lend(self, held: Held | Constant) -> Any:
        """As an array for a kernel that is launched in the usual way, which `note_other_work` must follow."""
        if isinstance(held, Constant):
            return held
        if held.host is None:
            held.array = held.on_device(self.context) if held.array is None else held.array
            return held.array
        return self.read(held)

    def fill(self, held: Held, write: Callable[[NDArray[Any]], object]) -> None:
        """Has a function write to an array with no gaps, that the session has made."""
        if held.host is not None:
            self.wait()
            write(_viewed(held.host, held.view))
            return
        write(_viewed(flat := self.context.pool.empty_host((held.view.size,), held.dtype), held.view))
        if held.view.size:
            driver.cl.enqueue_copy(self.context.queue, held.base_data, flat)

    def write(self, held: Held, values: Any) -> None:
        self.fill(held, lambda array: array.__setitem__(..., values))

    def copy(self, source: Held, target: Held) -> None:
        if source.host is not None and target.host is not None:
            self.write(target, self.read(source))
        elif source.view.size:
            copy_on_device(self.context, source.on_device(self.context), target.on_device(self.context))
            self.note_other_work()

    def finish(self, results: Sequence[Held]) -> list[Any]:
        """Hands over the results, which are arrays that the session has made."""
        context = self.context
        for held, array in self._copies:
            copy_on_device(context, held.on_device(context), array)
        if self._on_device:
            made = [each.on_device(context) for each in results]
            context.latest = [driver.cl.enqueue_marker(context.queue)]
        else:
            self.wait()
            made = [*map(self.read, results)]
        for array in (*self._arrays, *made) if self._on_device else ():
            array.events[:] = context.latest
        self._staging.finish()
        if foreign := [each for each in self._arrays if each.queue is not context.queue]:
            context.hold(foreign)
        context.advisories = tuple(dict.fromkeys(self.advisories))
        return made

    def abandon(self) -> None:
        """Even on an interrupt, no memory may be given back while a kernel is using it."""
        self.context.queue.finish()


def _viewed(flat: NDArray[Any], view: View) -> NDArray[Any]:
    return flat[: view.size].reshape(view.shape) if view.contiguous else laid_out(flat, view)
