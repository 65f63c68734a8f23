"""Lets a second Ctrl-C end a process that is stuck in a kernel.

OpenCL cannot stop a kernel, and Python runs no signal handler while it waits for a driver. But it does write each
signal's number to its wake-up descriptor at once, so a thread reads that. No handler is set, and calls pay nothing.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
import weakref
from typing import Any

from ckw.runtime.device import driver

# What has not finished this long after a Ctrl-C is taken to be stuck.
_PATIENCE = 1.0
_INTERRUPTED = 128 + signal.SIGINT


class _Watch:
    def __init__(self) -> None:
        self.contexts: weakref.WeakSet[Any] = weakref.WeakSet()
        self._sender: int | None = None

    def arm(self) -> None:
        """An event loop may have the descriptor, and keeps it. Trio warns if it finds it taken."""
        if threading.current_thread() is not threading.main_thread() or "trio" in sys.modules:
            return
        if self._sender is None:
            receiver, self._sender = os.pipe()
            os.set_blocking(self._sender, False)
            threading.Thread(target=self._listen, args=[receiver], name="ckw-interrupts", daemon=True).start()
        with contextlib.suppress(ValueError, OSError):  # It is not the main interpreter, or the pipe has been closed.
            self._replace(-1, self._sender)

    def _replace(self, old: int, new: int) -> None:
        if (found := signal.set_wakeup_fd(new, warn_on_full_buffer=False)) not in (old, new):
            signal.set_wakeup_fd(found, warn_on_full_buffer=False)

    def after_fork(self) -> None:
        """The child's signals are not this process's."""
        if self._sender is not None:
            self._replace(self._sender, -1)

    def _listen(self, receiver: int) -> None:
        running: threading.Thread | None = None  # It waits for what had been launched at the first Ctrl-C.
        deadline = 0.0
        while number := os.read(receiver, 1):
            if number[0] != signal.SIGINT or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
                continue
            if running is not None and running.is_alive():
                running.join(max(deadline - time.monotonic(), 0))
                if running.is_alive():
                    _say("ckw: ending the process, as a kernel cannot be stopped")
                    os._exit(_INTERRUPTED)
            running = threading.Thread(target=self._wait, name="ckw-interrupted", daemon=True)
            deadline = time.monotonic() + _PATIENCE
            running.start()

    def _wait(self) -> None:
        notice = threading.Timer(_PATIENCE, _say, ["ckw: a kernel is still running; Ctrl-C again ends the process"])
        notice.start()
        with contextlib.suppress(driver.cl.Error):
            for marker in [driver.cl.enqueue_marker(each.queue) for each in list(self.contexts)]:
                marker.wait()
        notice.cancel()


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # A stream may be closed, or None.
        sys.stdout.flush()
        print(f"\n{text}", file=sys.stderr, flush=True)


_watch = _Watch()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watch.after_fork)


def watch(context: Any) -> None:
    """Called before each build, since an event loop or a prompt that has come and gone leaves the descriptor unset."""
    if hasattr(os, "set_blocking"):  # Windows has it from Python 3.12.
        _watch.contexts.add(context)
        _watch.arm()
