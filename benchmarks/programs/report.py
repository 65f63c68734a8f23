"""Measures each program in a new process with empty caches, and makes the rows of the table."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.harness import Row, caches_in
from benchmarks.programs import PROGRAMS

SIZES = ("small", "large")
TARGETS = {"NumPy": 8, "Numba": 2}
FIRST_CALL_LIMIT = 5
ONE_THREAD = dict.fromkeys(("CKW_THREADS", "NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def measured(name, sizes, with_numba, one_thread, patience):
    """For each size, what `measure.py` has found."""
    request = json.dumps([name, sizes, with_numba, "process_time" if one_thread else "perf_counter"])
    command = [sys.executable, "-m", "benchmarks.programs.measure", request]
    with tempfile.TemporaryDirectory() as empty:
        settings = os.environ | caches_in(empty) | (ONE_THREAD if one_thread else {})
        try:
            done = subprocess.run(command, env=settings, capture_output=True, timeout=patience)
            last_words = done.stderr.decode().strip().rpartition("\n")[2]
            output, failure = done.stdout, done.returncode and f"FAILED ({done.returncode}): {last_words}"
        except subprocess.TimeoutExpired as late:
            output, failure = late.stdout or b"", f"no result in {patience} s"
    found = {size: {} for size in sizes}
    for line in map(json.loads, output.splitlines()):
        found[line.pop("size")] |= line
    for each in found.values():
        if failure and (with_numba or "ckw" not in each):
            each.setdefault("failure", failure)
    return found


def row(name, size, found, peers):
    notes = [f"{found[peer] / found['ckw']:.2f}x {peer}" for peer in peers[1:] if {peer, "ckw"} <= set(found)]
    notes += [f"first call {found['first']:.1f} s"] if "first" in found else []
    notes += [found["failure"]] if "failure" in found else []
    times = {peer: found.get(peer) for peer in peers}
    return Row(f"{name}, {size}", found.get("ckw"), times, 1, ("NumPy",), "; ".join(notes))


def summary(results, peers):
    """`results` has what was found for each program and size. Means are over those that ran, and say how many did."""
    ran = {key: found for key, found in results.items() if "ckw" in found}
    for peer in peers:
        if met := [found for found in ran.values() if peer in found]:
            ours, theirs = (statistics.geometric_mean(found[side] for found in met) for side in ("ckw", peer))
            note = f"{len(met)} of {len(results)} ran"
            yield Row(f"geometric mean against {peer}", ours, {peer: theirs}, TARGETS[peer], note=note)
    if ran:
        key, worst = min(ran.items(), key=lambda item: item[1]["NumPy"] / item[1]["ckw"])
        yield Row("worst against NumPy", worst["ckw"], {"NumPy": worst["NumPy"]}, 1, note=", ".join(key))
        key, slowest = max(ran.items(), key=lambda item: item[1]["first"])
        yield Row("slowest first call", slowest["first"], {"the limit": FIRST_CALL_LIMIT}, 1, note=", ".join(key))


def rows(names=PROGRAMS, sizes=SIZES, quick=False, one_thread=False, patience=90):
    with_numba = not quick and importlib.util.find_spec("numba") is not None
    peers, results = ["NumPy"] if quick else [*TARGETS], {}
    for name in names:
        for size, found in measured(name, sizes, with_numba, one_thread, patience).items():
            results[name, size] = found
            yield row(name, size, found, peers)
    yield from summary(results, peers)
