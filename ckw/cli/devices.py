"""`ckw devices` and `ckw doctor`."""

from __future__ import annotations

import argparse
import signal
import subprocess
import sys
from typing import Any

from ckw.cli.output import command, print_json, print_table
from ckw.runtime.device.devices import all_devices, compute_units, cure, install_command, is_cpu

_TIMEOUT = 120
_TRIAL = """
import sys, numpy as np, ckw
from ckw.runtime.device.devices import all_devices
try:
    with ckw.Context(all_devices()[int(sys.argv[1])]) as context:
        w = ckw.KernelWriter("doctor", context.target)
        x = w.tensor("x", ckw.TensorInfo(np.float32, None))
        i = w.grid(ckw.cdiv(x.dim(0), 8)) * 8
        x.store(ckw.sqrt(x.load(i, 8)), i)
        data = np.arange(99, dtype=np.float32) ** 2
        ckw.launch(w.emit(), data)
except ckw.Error as error:
    sys.exit(str(error))
sys.exit(None if np.allclose(data, np.arange(99)) else "a kernel gave a wrong result")
"""


def _describe(device: Any) -> dict[str, Any]:
    return {
        "name": device.name,
        "kind": "CPU" if is_cpu(device) else "GPU or other",
        "driver": f"{device.platform.name} {device.driver_version}",
        "compute_units": compute_units(device),
        "memory_mib": device.global_mem_size >> 20,
        "local_kib": device.local_mem_size >> 10,
        "max_items": device.max_work_group_size,
    }


def _no_devices() -> str:
    return f"No OpenCL device was found. Install your GPU's driver, or one for the CPU with: {install_command()}"


def devices(options: argparse.Namespace) -> int:
    """List the OpenCL devices, best first. The first that works is the default."""
    found = [_describe(device) for device in all_devices()]
    if options.json:
        print_json(found)
    elif found:
        print_table([key.replace("_", " ") for key in found[0]], [list(each.values()) for each in found])
    if not found:
        print(_no_devices(), file=sys.stderr)
    return not found


def _failure(number: int) -> str | None:
    try:
        child = subprocess.run(
            [sys.executable, "-c", _TRIAL, str(number)], capture_output=True, errors="replace", timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        return f"the driver gave no answer in {_TIMEOUT} s"
    last_words = child.stderr.strip()[-1000:]
    if child.returncode < 0:
        return f"the driver crashed with {signal.Signals(-child.returncode).name}. {last_words}".strip()
    return (last_words or f"exit status {child.returncode}") if child.returncode else None


def _finding(device: Any, failure: str | None) -> dict[str, Any]:
    if failure is None:
        return {**_describe(device), "works": True, "cause": None, "cure": None}
    advice = "Correct or unset CKW_PATHS." if "is not a path" in failure else cure(device, failure)
    return {**_describe(device), "works": False, "cause": failure.removesuffix(f". {advice}"), "cure": advice}


def doctor(options: argparse.Namespace) -> int:
    """Build and launch a kernel on each device, in a child process. Fails if no device works."""
    findings = [_finding(device, _failure(number)) for number, device in enumerate(all_devices())]
    if options.json:
        print_json(findings)
    for each in () if options.json else findings:
        print(f"{'ok    ' if each['works'] else 'FAILED'} {each['name']} ({each['driver']})")
        print(f"       cause: {each['cause']}\n       cure:  {each['cure']}\n" * (not each["works"]), end="")
    if not findings:
        print(_no_devices(), file=sys.stderr)
    return not any(each["works"] for each in findings)


def register(commands: Any) -> None:
    command(commands, "devices", devices, json=True)
    command(commands, "doctor", doctor, json=True)
