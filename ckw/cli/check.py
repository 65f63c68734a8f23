"""`ckw check`: runs a script under Oclgrind, and traces each report back to the Python line."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ckw.cli.output import command, print_json
from ckw.errors import ArgumentError, DeviceError

# Runs the script, and notes where each line of each kernel came from.
_RUNNER = """
import json, os, runpy, sys
log = open(sys.argv.pop(1), "a", encoding="utf-8")
def listen(event, details):
    if event == "ckw.kernel":
        kernel, lines = details[0], details[0].source.split("\\n")
        for number, at in kernel.origins.items():
            record = number, lines[number - 1].strip(), at.code.co_filename, at.line, str(at)
            print(json.dumps(record), file=log, flush=True)
sys.addaudithook(listen)
del sys.argv[0]
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_REPORT = re.compile(r"^(\S.*)\n\tKernel: +(\S+)\n((?:\t.*\n)*)", re.MULTILINE)
_PLACE = re.compile(r"At line (\d+) \(column \d+\) of .*:\n\t\s*(.*)")


def _library() -> Path:
    program = shutil.which("oclgrind")
    found = sorted(Path(program).resolve().parent.parent.glob("lib*/**/liboclgrind-rt-icd.*")) if program else []
    if not found:
        raise DeviceError("ckw check needs Oclgrind; on Debian or Ubuntu, run: apt-get install oclgrind")
    return found[0]


def _findings(stderr: str, origins: dict[tuple[int, str], dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Reports that differ only in their address and work-item are one finding."""
    counts = Counter(
        (
            re.sub(r" at (\w+) memory address \S+", r" in \1 memory", title),
            kernel,
            tuple(dict.fromkeys(_PLACE.findall(body))),
        )
        for title, kernel, body in _REPORT.findall(stderr)
    )
    for (title, kernel, places), count in counts.items():
        lines = [
            {"c_line": int(number), "c_text": text, **origins.get((int(number), text.strip()), {})}
            for number, text in places
        ]
        yield {"problem": title, "kernel": kernel, "count": count, "places": lines}


def check(options: argparse.Namespace) -> int:
    """Run a script under Oclgrind, and report races and bad accesses with their Python lines."""
    if not Path(options.script).is_file():
        raise ArgumentError(f"there is no file {options.script}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "oclgrind.icd").write_text(f"{_library()}\n")
        log = Path(folder, "origins.jsonl")
        settings = {
            "OCL_ICD_VENDORS": folder,
            "PYOPENCL_CTX": "Oclgrind",
            "OCLGRIND_DATA_RACES": "1",
            "OCLGRIND_BUILD_OPTIONS": "-cl-opt-disable",  # It miscomputes the vectors of bits that masks optimise to.
            "PYOPENCL_NO_CACHE": "1",
        }
        child = subprocess.run(
            [sys.executable, "-c", _RUNNER, log, options.script, *options.arguments],
            env={**os.environ, **settings},
            stdout=sys.stderr if options.json else None,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        records = map(json.loads, log.read_text("utf-8").splitlines())
        origins = {
            (number, text): {"file": file, "line": line, "shown": shown} for number, text, file, line, shown in records
        }
    findings = list(_findings(child.stderr, origins))
    print(_REPORT.sub("", child.stderr).strip(), file=sys.stderr)
    if options.json:
        print_json({"script_status": child.returncode, "findings": findings})
    else:
        for each in findings:
            print(f"{each['problem']}, in kernel {each['kernel']} ({each['count']} times)")
            for place in each["places"]:
                print(f"{place.get('shown', '')}\n    C line {place['c_line']}: {place['c_text']}".lstrip("\n"))
        print(f"Oclgrind found {len(findings) or 'no'} problem{'s' * (len(findings) != 1)}.")
    return bool(findings or child.returncode)


def register(commands: Any) -> None:
    parser = command(commands, "check", check, json=True)
    parser.add_argument("script", metavar="SCRIPT", help="a Python file that launches kernels, on small inputs")
    parser.add_argument(
        "arguments", nargs="*", metavar="ARGUMENT", help="passed to the script; put -- before any that start with -"
    )
