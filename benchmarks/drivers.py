"""The suite on each CPU driver, NumPy in and NumPy out. The column for ckw has the slowest driver's time.

Each driver has a process of its own, and they take turns. `make system-pocl`, `make subgroups` and `make intel` say
what PoCL 3.1, PoCL 7 and Intel's runtime need.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import ckw
from benchmarks.harness import Row, settle
from ckw.runtime.device import devices, intel

POCL_7 = Path(sys.prefix, "pocl7/lib/libpocl.so.2")
# The library to list for the loader, and how the driver's version starts. The wheel is always listed.
DRIVERS = {
    "wheel": (None, "3.0-rc2"),
    "PoCL 3.1": ("libpocl.so.2", "3.1"),
    "PoCL 7": (POCL_7, "7."),
    "Intel": (intel.installed_library(), "20"),
}
MOST_RATIO = 1.3
SMALL, SMALL_SECONDS = "a small fused call", 12e-6
ROUNDS, SECONDS, PAUSE = 5, 0.1, 0.02


def calls():
    """Each row's name and function, checked and warm."""
    from benchmarks import suite

    for shapes in suite.SIZES.values():
        for case in suite.cases(*shapes):
            yield case.work, suite.our_call(case, False)
    small = partial(ckw.fuse(lambda a, b: np.exp(a + b)), *suite.normal((4, 64), (4, 64)))
    settle(small)
    yield SMALL, small


def samples(function):
    times = []
    function()
    deadline = time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < deadline:
        function()
        times.append(time.perf_counter() - start)
    return times


def serve(version):
    """Answers "next" with the next row's name, and "time" with samples of it. Without the driver, there are no rows."""
    sys.modules["torch"] = sys.modules["tinygrad"] = None  # The suite would import these peers.
    found = [each for each in devices.all_devices() if each.driver_version.startswith(version)]
    with ckw.Context(found[0]) if found else contextlib.nullcontext():
        rows, function = calls() if found else iter(()), None
        for request in sys.stdin:
            if request.strip() == "next":
                answer, function = next(rows, (None, None))
            else:
                answer = samples(function)
            print(json.dumps(answer), flush=True)


@contextlib.contextmanager
def driver(library, version):
    """A function that puts a request to a process with that driver."""
    with tempfile.TemporaryDirectory() as folder:
        if library:
            Path(folder, "driver.icd").write_text(f"{library}\n")
        command, pipe = [sys.executable, "-m", "benchmarks.drivers", version], subprocess.PIPE
        variables = os.environ | {"OCL_ICD_VENDORS": folder}
        with subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, text=True) as child:

            def ask(request):
                print(request, file=child.stdin, flush=True)
                return json.loads(child.stdout.readline())

            yield ask


def measure():
    """Each row's name, and the samples of each driver that is present."""
    with contextlib.ExitStack() as stack:
        present = {name: stack.enter_context(driver(*each)) for name, each in DRIVERS.items()}
        while works := {name: work for name, ask in present.items() if (work := ask("next"))}:
            times = {name: [] for name in works}
            for name in [*works] * ROUNDS:
                time.sleep(PAUSE)
                times[name] += present[name]("time")
            yield next(iter(works.values())), times


def run():
    for work, times in measure():
        medians = {name: statistics.median(each) for name, each in times.items()}
        shown = dict.fromkeys(DRIVERS) | medians
        if work != SMALL:
            slowest = max(medians, key=medians.get)
            note = f"{slowest} takes {medians[slowest] / min(medians.values()):.2f}x the fastest's time"
            yield Row(work, medians[slowest], shown, round(1 / MOST_RATIO, 2), note=note)
        else:
            shown["the target"] = SMALL_SECONDS
            yield Row(f"{work}, on Intel", shown["Intel"], shown, 1, ("the target",) if shown["Intel"] else ("Intel",))


if __name__ == "__main__":
    serve(sys.argv[1])
