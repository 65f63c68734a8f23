"""The timing method that all benchmarks share."""

import ctypes
import importlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pyopencl

import ckw
from ckw.runtime.jit.ledger import BUILD_SECONDS
from ckw.runtime.tuning.display import duration

# Other libraries' idle threads spin for a while after their last call.
PAUSE = 0.15
GPU_BATCH = 20
# A function that has met other shapes folds this one in once its calls have cost about a build.
SETTLE = 1.2 * BUILD_SECONDS


@dataclass
class Row:
    """`peers` has each peer's seconds, or None if it is missing. The ratio is against the fastest of `against`."""

    work: str
    seconds: float
    peers: dict[str, float | None] = field(default_factory=dict)
    target: float | None = None
    against: tuple[str, ...] | None = None
    note: str = ""

    @property
    def ratio(self):
        times = [each for name, each in self.peers.items() if each and name in (self.against or self.peers)]
        return min(times) / self.seconds if times and self.seconds else None


def cells(row):
    peers = ", ".join(f"{peer} {duration(seconds) if seconds else 'missing'}" for peer, seconds in row.peers.items())
    ratio = f"{row.ratio:.2f}x" if row.ratio else ""
    verdict = f"{row.target:g}x {'met' if row.ratio >= row.target else 'MISSED'}" if row.target and ratio else ""
    return row.work, duration(row.seconds) if row.seconds else "", peers, ratio, verdict, row.note


@dataclass
class Queued:
    """A peer that leaves its work on a queue of its own."""

    function: Callable
    finish: Callable

    def __call__(self):
        return self.function()


def on_its_device(function):
    """A call of PyTorch, on the kind of device that ckw uses."""
    return function if ckw.context().is_cpu else Queued(function, sys.modules["torch"].cuda.synchronize)


def optional(module):
    """A peer's module, or None if it is not installed."""
    return importlib.import_module(module) if importlib.util.find_spec(module) else None


def pytorch():
    """None if it is missing, or cannot use the GPU that ckw does. It keeps to float32, as ckw does."""
    torch = optional("torch")
    if torch is None or ckw.context().is_cpu:
        return torch
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    return torch if torch.cuda.is_available() else None


def tinygrad_on_our_device():
    """None if it is missing. Left to itself, it would take the first platform of the system's loader."""
    os.environ["OPENCL_PATH"] = pyopencl._cl.__file__  # The functions of pyopencl's loader are found through it.
    if tinygrad := optional("tinygrad"):
        backend = importlib.import_module("tinygrad.runtime.ops_cl")
        backend.CLDevice.device_ids = [ctypes.cast(ckw.context().device.int_ptr, backend.cl.cl_device_id)]
    return tinygrad


def sample(name):
    path = next(Path(__file__).parent.parent.glob(f"samples/??_{name}.py"))
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def caches_in(folder):
    return {name: os.path.join(folder, name) for name in ("POCL_CACHE_DIR", "CKW_CACHE_DIR")}


def elsewhere(function, *arguments, folder=None):
    """What a benchmark's function returns in a new process, whose caches are in `folder` or else start empty."""
    with tempfile.TemporaryDirectory() as empty:
        caches = caches_in(folder or empty)
        command = [sys.executable, "-m", function.__module__, function.__name__, *map(str, arguments)]
        done = subprocess.run(command, env=os.environ | caches, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def compare(contenders, seconds=0.25, rounds=3, batch=None, pause=PAUSE):
    """The median wall time of each function, or None for one that is None.

    They take turns for several rounds, so that a slow spell of the machine hits all. Each sample is `batch` calls and
    ends with the queue finished. By default that is one call, or on a GPU enough to hide the wait.
    """
    context = ckw.context()
    batch, pause = (batch or 1, pause) if context.is_cpu else (batch or GPU_BATCH, 0)
    samples = {name: [] for name, function in contenders.items() if function}
    for _ in range(rounds):
        for name, times in samples.items():
            function = contenders[name]
            finish = function.finish if isinstance(function, Queued) else context.finish
            time.sleep(pause)
            function()
            finish()
            deadline = time.perf_counter() + seconds
            while (start := time.perf_counter()) < deadline:
                for _ in range(batch):
                    function()
                finish()
                times.append((time.perf_counter() - start) / batch)
    return {name: statistics.median(samples[name]) if name in samples else None for name in contenders}


def settle(function, seconds=SETTLE):
    function()
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        function()
        ckw.context().finish()


def race(work, ours, peers, target=None, against=None, settled=True, **options):
    settle(ours, SETTLE * settled)
    times = compare({"ckw": ours, **peers}, **options)
    return Row(work, times.pop("ckw"), times, target, against)
