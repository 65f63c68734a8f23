"""Processes on one machine take turns: on a device, many may build or one may time, and one may store a result.

SQLite's file locks do the work. They exist on every system, and end with their process, so they cannot go stale.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator

from ckw.runtime.tuning.identity import digest

# After this a process goes ahead regardless: the other may have been suspended, and a noisy time beats none.
_PATIENCE = 120.0


@contextlib.contextmanager
def turn(name: str, *, alone: bool, patience: float = _PATIENCE) -> Iterator[None]:
    path = os.path.join(tempfile.gettempdir(), f"ckw-{digest([os.path.expanduser('~'), name])}.lock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(sqlite3.Error):
            lock = sqlite3.connect(path, timeout=min(patience, _PATIENCE), isolation_level=None)
            stack.callback(lock.close)
            lock.execute("BEGIN EXCLUSIVE" if alone else "BEGIN")
            lock.execute("SELECT * FROM sqlite_master").fetchall()
        yield
