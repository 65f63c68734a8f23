"""Runs the tests on each path that the GPU has, and then the benchmarks, and writes it all into one report.

Each step is a process of its own, so a failure, a crash or a hang costs only that step. The report is rewritten after
each, and names no folder of this machine.
"""

import argparse
import contextlib
import getpass
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BENCHMARKS = ("suite", "ops", "writer")
STEP_SECONDS, TEST_SECONDS = 3600, 600
# Of a long output, the report keeps this much of each end.
KEPT_CHARACTERS = 100_000

DESCRIBE = """
import importlib.metadata, json, platform, ckw
device = ckw.context().device
subgroups, nvidia = ckw.Context(device, paths="subgroups").target, ckw.Context(device, paths="nvidia").target
print(json.dumps({
    "device": device.name.strip(), "vendor": device.vendor, "is a GPU": not ckw.context().is_cpu,
    "driver": device.driver_version, "platform": f"{device.platform.name}, {device.platform.version}",
    "OpenCL": f"{device.version}, {device.opencl_c_version}", "compute units": device.max_compute_units,
    "memory": f"{device.global_mem_size >> 20} MiB", "local memory": f"{device.local_mem_size >> 10} KiB",
    "work-items in a group": device.max_work_group_size, "extensions": " ".join(device.extensions.split()),
    "paths": ["gpu"] + ["subgroups"] * subgroups.subgroups + ["nvidia"] * bool(nvidia.nvidia),
    "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}", "ckw": ckw.__version__,
    **{name: importlib.metadata.version(name) for name in ("numpy", "pyopencl")},
}))
"""


@dataclass(frozen=True)
class Step:
    title: str
    failure: str  # Empty if it passed.
    output: str
    seconds: float


def run(title, arguments, paths="gpu", seconds=STEP_SECONDS):
    """Runs Python with these arguments."""
    print(f"{title} ...", flush=True)
    start, environment = time.monotonic(), os.environ | {"CKW_PATHS": paths, "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile() as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        child = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True, **streams
        )
        try:
            status = child.wait(seconds)
            failure = f"crashed with {signal.Signals(-status).name}" if status < 0 else "failed" * bool(status)
        except subprocess.TimeoutExpired:
            failure = f"stopped after {seconds} s"
        finally:
            with contextlib.suppress(ProcessLookupError):  # Its workers too, which would keep the device.
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        log.seek(0)
        return Step(title, failure, log.read().decode(errors="replace").strip(), time.monotonic() - start)


def anonymous(text):
    folders = {ROOT: ".", sys.prefix: "<venv>", sys.base_prefix: "<python>", Path.home(): "~"}
    folders |= {tempfile.gettempdir(): "<tmp>"}
    for folder in sorted((each for each in folders if len(str(each)) > 1), key=lambda each: -len(str(each))):
        text = re.sub(rf"(?<![\w.>~]){re.escape(str(folder))}(?![\w-])", folders[folder], text)
    return text.replace(f"pytest-of-{getpass.getuser()}", "pytest")


def shortened(text):
    if len(text) <= 2 * KEPT_CHARACTERS:
        return text
    return f"{text[:KEPT_CHARACTERS]}\n[...]\n{text[-KEPT_CHARACTERS:]}"


def verdict(step):
    """With pytest's own count, if it got as far as that."""
    counts = re.findall(r"^(\d+ \w+(?:, \d+ \w+)*) in [\d.]+s", step.output, re.MULTILINE)
    return f"{step.title}: {(step.failure or 'ok').upper()} in {step.seconds:.0f} s" + (
        f" ({counts[-1]})" if counts else ""
    )


def render(facts, steps):
    lines = ["ckw on a GPU", "", *(f"{name}: {value}" for name, value in facts.items()), "", *map(verdict, steps)]
    for step in steps:
        lines += ["", f"===== {step.title} =====", shortened(anonymous(step.output))]
    return "\n".join(lines) + "\n"


def plan(paths, tests, benchmarks):
    """The title, arguments and paths of each step. A worker that crashes or hangs is replaced."""
    hangs = f"-o faulthandler_timeout={TEST_SECONDS} -o faulthandler_exit_on_timeout=true"
    pytest = f"-m pytest -q -n 4 --max-worker-restart=100 --continue-on-collection-errors --tb=short {hangs}"
    for path in paths:
        yield f"tests on the {path} path", [*pytest.split(), *tests], path
    for name in benchmarks:
        yield f"benchmark {name}", ["-m", "benchmarks", name], ",".join(paths[::-1])


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--tests", type=shlex.split, default=[], help="more arguments for pytest, as one string")
    parser.add_argument("--benchmarks", nargs="*", default=BENCHMARKS)
    parser.add_argument("--any-device", action="store_true", help="go on even if the device is a CPU")
    options = parser.parse_args(arguments)
    opening = run("opening the device", ["-c", DESCRIBE], seconds=TEST_SECONDS)
    found = [] if opening.failure else [line for line in opening.output.splitlines() if line.startswith('{"device"')]
    facts, steps = (json.loads(found[0]), []) if found else ({}, [opening])
    usable = bool(facts) and (facts["is a GPU"] or options.any_device)
    if not usable:
        doctor = run("ckw doctor", ["-m", "ckw", "doctor"], seconds=TEST_SECONDS)
        steps.append(Step("finding a GPU", "none was found", doctor.output, doctor.seconds))
    options.report.write_text(render(facts, steps), "utf-8")
    for each in plan(facts["paths"], options.tests, options.benchmarks) if usable else ():
        steps.append(run(*each))
        options.report.write_text(render(facts, steps), "utf-8")
    print("", *map(verdict, steps), f"The report is {options.report}", sep="\n")
    return int(any(each.failure for each in steps))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
