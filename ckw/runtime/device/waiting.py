"""Waits for a CPU driver's threads, by sleeping or by giving way to them, whichever has been quicker.

Putting a core to sleep and waking it again can take as long as a kernel over a million elements. Giving way keeps it
awake, but on a busy machine hands it to another process for milliseconds. Only measuring tells which is worse.
"""

from __future__ import annotations

import os
from time import perf_counter
from typing import Any

# Beside a longer kernel, a sleep costs nothing.
_MOST_SECONDS = 1e-3
# How far a new time moves an estimate, and how fast the unused way's estimate falls until it is tried again.
# Their ratio is about the share of time that goes into trying the slower way.
_WEIGHT = 1 / 8
_DECAY = 1 / 512


class Waiter:
    """For calls that all take about the same time."""

    def __init__(self) -> None:
        self._sleeping = 0.0
        self._yielding = 0.0 if hasattr(os, "sched_yield") else float("inf")

    def wait(self, event: Any, start: float) -> None:
        """`start` is the `perf_counter` from before the launch."""
        if self._yielding <= self._sleeping:
            while event.command_execution_status > 0 and perf_counter() - start < _MOST_SECONDS:
                os.sched_yield()
            event.wait()
            self._yielding += _WEIGHT * (perf_counter() - start - self._yielding)
            self._sleeping *= 1 - _DECAY
        else:
            event.wait()
            self._sleeping += _WEIGHT * (perf_counter() - start - self._sleeping)
            self._yielding *= 1 - _DECAY
