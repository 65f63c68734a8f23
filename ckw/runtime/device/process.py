"""A worker process: a fresh interpreter that imports ckw and nothing of the user's."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from ckw.errors import DeviceError
from ckw.runtime.device import devices, driver
from ckw.runtime.device.context import Context

_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from ckw.runtime.device.process import main; main()"


class OtherDeviceError(DeviceError):
    """This machine does not have the device that the work is for."""


class WorkerLostError(DeviceError):
    """The process ended in the middle of a request."""


class Process:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  It lasts until `close`.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, json.dumps(list(map(str, sys.path)))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for the parent to handle.
        )
        self.busy_since: float | None = None

    def ask(self, method: str | Callable[..., Any], *arguments: Any) -> Any:
        """The first request gives a function that makes an object, and the rest name that object's methods.

        It blocks until the answer comes. Another thread may `kill` the process to end the wait.
        """
        requests, replies = self._child.stdin, self._child.stdout
        assert requests is not None and replies is not None
        self.busy_since = time.monotonic()
        try:
            pickle.dump((method, arguments), requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
            reply = pickle.load(replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise WorkerLostError(self._last_words()) from None
        finally:
            self.busy_since = None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        self.kill()
        code = self._child.wait()
        self._log.seek(max(0, self._log.seek(0, 2) - 2000))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        said = [line for line in lines if "submit a bug report" not in line][-1:]  # Intel's says so of any crash.
        ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return ": ".join([f"the worker process died ({ending})", *said])

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(OSError), self._log, self._child:  # Closes the pipes, and waits.
            pass


def context_on(identity: Mapping[str, Any], index: int = 0) -> Context:
    """For a worker, on the device that `devices.identify` described. `index` tells apart several of one kind."""
    present = devices.all_devices()
    if not (alike := [each for each in present if devices.identify(each) == identity]):
        found = "; ".join(", ".join(map(str, devices.identify(each).values())) for each in present)
        raise OtherDeviceError(found or "no device")
    return Context(alike[index % len(alike)], tuning="off")


def main() -> None:
    """Answers pickled (method, arguments) on standard input until it closes. The first "method" makes the object."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Kernels may print.
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Crashes are expected here.
    requests: queue.SimpleQueue[tuple[Any, tuple[Any, ...]]] = queue.SimpleQueue()

    def listen() -> None:
        """On a thread, so that a worker stuck in a kernel still ends with its parent."""
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    server = None
    while True:
        method, arguments = requests.get()
        try:
            if server is None:
                server, reply = method(*arguments), None
            else:
                reply = getattr(server, method)(*arguments)
        except (DeviceError, driver.cl.Error) as error:
            reply = error if isinstance(error, DeviceError) else DeviceError(str(error))
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
