"""Compiles kernels for GPUs, prints each function's registers, and fails if any has a fault."""

import argparse
import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.table import Table

from tests.gpu_compilers import compilers
from tests.gpu_compilers.devices import DEVICES
from tests.gpu_compilers.faults import faults
from tests.gpu_compilers.kernels import KERNELS, KNOWN_SPILLS


def check(kernel, device, folder, known_spill=0):
    """For each function, its registers and its faults."""
    shutil.rmtree(folder, ignore_errors=True)  # What an earlier run has dumped must not be read as this one's.
    folder.mkdir(parents=True)
    try:
        functions = device.compile(kernel, folder)
    except compilers.RefusedError as error:
        return {kernel.name: ("refused", [str(error).strip()])}
    return {name: (each.registers, list(faults(kernel, name, each, known_spill))) for name, each in functions.items()}


def report(names, devices, folder):
    """Prints the table, and returns the faults."""
    table, found = Table("kernel", *(each.name.replace(" ", "\n") for each in devices), title="registers"), []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {
            (name, x): pool.submit(
                check,
                KERNELS[name](x.target),
                x,
                folder / re.sub(r"\W+", "_", f"{name} {x.name}"),
                KNOWN_SPILLS.get((name, x.name), 0),
            )
            for name in names
            for x in devices
        }
    for name in names:
        cells = []
        for device in devices:
            functions = jobs[name, device].result()
            cells.append(" ".join(registers + "!" * bool(wrong) for registers, wrong in functions.values()))
            found += [f"{name}, {device.name}, {each}: {x}" for each, (_, wrong) in functions.items() for x in wrong]
        table.add_row(name, *cells)
    Console(width=None if sys.stdout.isatty() else 170).print(table)
    return found


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu_compilers", description=__doc__)
    parser.add_argument("kernels", nargs="*", default=[""], help="parts of names, such as matmul or odd")
    parser.add_argument("--on", nargs="+", default=[""], help="parts of: " + ", ".join(x.name for x in DEVICES))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave the sources and the assembly")
    options = parser.parse_args()
    names = [name for name in KERNELS if any(part in name for part in options.kernels)]
    devices = [each for each in DEVICES if any(part in each.name for part in options.on)]
    if not names or not devices:
        parser.error(f"nothing matches; the kernels are: {'; '.join(KERNELS)}")
    if missing := {need for each in devices for need in compilers.missing(each.vendor)}:
        sys.exit(f"missing: {'; '.join(sorted(missing))}")
    with tempfile.TemporaryDirectory() as folder:
        found = report(names, devices, options.keep or Path(folder))
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
