"""`Context`: a device, its queue, and what has been built for it."""

from __future__ import annotations

import collections
import os
import threading
import time
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckw.cl import includes
from ckw.errors import ArgumentError, DeviceError
from ckw.runtime.caches import Cache
from ckw.runtime.device import devices, driver, interrupts
from ckw.runtime.device.build import Built
from ckw.runtime.device.environment import cache_folder
from ckw.runtime.device.memory import Pool
from ckw.runtime.device.waiting import Waiter

if TYPE_CHECKING:
    import pyopencl as cl

MODES = ("rapid", "normal", "exhaustive")
_MAX_PROGRAMS = 512


@dataclass
class Stats:
    builds: int = 0
    launches: int = 0


def _tuning_mode(given: str | None) -> str:
    mode = given or os.environ.get("CKW_TUNE") or "off"
    mode = {"0": "off", "1": "normal"}.get(mode, mode)
    if mode != "off" and mode not in MODES:
        raise ArgumentError(f"{mode!r} is not a tuning mode; the modes are off, {', '.join(MODES)}")
    return mode


class Context:
    """Where kernels run. `with context:` makes it the current one in this thread.

    `device` is a `pyopencl.Device`; or give an in-order `queue` to work with arrays that you already have. `paths`
    names the families of code shapes to use, and overrides `CKW_PATHS`. `tuning` is a mode to tune in on each
    first call, and overrides `CKW_TUNE`; with neither it is "off". `cache_dir` overrides `CKW_CACHE_DIR`.

    >>> with Context(paths="gpu") as made:
    ...     context() is made, made.target.path
    (True, 'gpu')
    """

    def __init__(
        self,
        device: cl.Device | None = None,
        queue: cl.CommandQueue | None = None,
        paths: str | Iterable[str] | None = None,
        tuning: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        _process.check()
        _process.used = True
        cl = driver.cl
        if not isinstance(device, cl.Device | None) or not isinstance(queue, cl.CommandQueue | None):
            raise ArgumentError("device must be a pyopencl.Device and queue a pyopencl.CommandQueue, or None")
        if queue is None:
            device = device or devices.default_device()
            queue = cl.CommandQueue(devices.open_device(device).context, device)
        elif device not in (None, queue.device):
            raise ArgumentError(f"the queue is on {queue.device.name}, not on the device given; pass just one of them")
        elif queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise ArgumentError("the queue runs commands out of order; pass an in-order one")
        self.queue = queue
        self.device = queue.device
        self.cl_context = queue.context
        self.target = devices.describe(self.device, paths)
        self.tuning = _tuning_mode(tuning)
        self.cache_dir = cache_folder(cache_dir)
        self.pool = Pool(queue)
        self.stats = Stats()
        self.last_path: str | None = None
        self.advisories: Sequence[str] = ()
        self.is_cpu = devices.is_cpu(self.device)
        self.shares_host_memory = self.is_cpu or bool(self.device.host_unified_memory)
        # A kernel takes the address of any host memory, with no buffer round it.
        self.takes_addresses = devices.takes_addresses(self.device)
        # The device works on the host's memory itself: arrays may overlap, and results need no mapping.
        self.uses_host_memory = self.takes_addresses or devices.is_pocl_on_cpu(self.device)
        # The caller has nothing to do while PoCL's threads work. Intel's runtime gives it a share.
        self.waits_idle = devices.is_pocl_on_cpu(self.device)
        self.latest: list[Any] = []  # The events of an array that only the latest launch has touched.
        self.waiter: Waiter | None = None  # For that launch, until something has waited.
        self.launching = threading.Lock()
        self._held: collections.deque[tuple[Any, object]] = collections.deque()
        self._programs: Cache[tuple[str, ...], Built] = Cache(_MAX_PROGRAMS)
        self._building = threading.Lock()

    def build(self, name: str, source: str, options: Sequence[str] = ()) -> Built:
        interrupts.watch(self)
        if included := includes.stamp(source, options):  # So that no cache, here or below, gives an earlier build.
            source += f"\n// Included files: {included}\n"
        key = (source, os.environ.get("PYOPENCL_BUILD_OPTIONS", ""), *options)
        with self._building:
            if (built := self._programs.get(key)) is None:
                built = self._programs.put(key, Built(self.queue, name, source, options))
                self.stats.builds += 1
        return built

    def finish(self) -> None:
        """Waits for everything that has been launched."""
        waiter, self.waiter = self.waiter, None
        if waiter is not None and self.latest:
            waiter.wait(self.latest[0], time.perf_counter())
        self.queue.finish()
        self._let_go()

    def hold(self, arrays: object) -> None:
        """Keeps another queue's arrays until what has been launched is done, or their pool could lend them again."""
        self._let_go()
        self._held.append((driver.cl.enqueue_marker(self.queue), arrays))
        self.queue.flush()

    def _let_go(self) -> None:
        with self.launching:
            while self._held and self._held[0][0].command_execution_status <= 0:  # Complete, or failed.
                self._held.popleft()

    def __enter__(self) -> Context:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: Any) -> None:
        _entered.set(_entered.get()[:-1])

    def __repr__(self) -> str:
        return f"<Context on {self.device.name}, path {self.target.path}>"


class _Process:
    def __init__(self) -> None:
        self.default: Context | None = None
        self.lock = threading.Lock()
        self.used = self.forked = False

    def check(self) -> None:
        if self.forked:
            raise DeviceError(
                "this process was forked from one that had used OpenCL, and drivers do not survive that; "
                "start it with multiprocessing.get_context('spawn')"
            )

    def after_fork(self) -> None:
        self.forked, self.lock = self.used or devices.drivers_are_loaded(), threading.Lock()


_process = _Process()
_entered: ContextVar[tuple[Context, ...]] = ContextVar("contexts", default=())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.after_fork)


def existing_context() -> Context | None:
    entered = _entered.get()
    return entered[-1] if entered else _process.default


def context() -> Context:
    """The current context. The default one is made on first use, on the best device that works."""
    entered = _entered.get()
    if (found := entered[-1] if entered else _process.default) is not None and not _process.forked:
        return found
    _process.check()
    with _process.lock:
        if _process.default is None:
            _process.default = Context()
        return _process.default
