"""A worker process, seen from its parent. It is a fresh interpreter that imports ckw and nothing of the user's."""

from __future__ import annotations

import contextlib
import json
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any

from ckw.errors import DeviceError

_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from ckw.runtime.tuning.worker import main; main()"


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

    def ask(self, method: str, *arguments: Any) -> Any:
        """Blocks until the answer comes. Another thread may `kill` the process to end the wait."""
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
