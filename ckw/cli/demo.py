"""`ckw demo`."""

from __future__ import annotations

import argparse
import functools
import inspect
import re
import statistics
import tempfile
import timeit
from typing import Any

import numpy as np

import ckw
from ckw.cli.output import command, console, print_code, print_table, progress_bar
from ckw.runtime.tuning.display import duration

_SHAPE = (2048, 2048)
_TUNING_SECONDS = 5


@ckw.kernel
def add_exp(w: Any, a: Any, b: Any, out: Any, *, VEC: int = ckw.choice(8, 1, 4, 16)) -> None:
    rows, cols = w.same_shape(a, b, out)
    i, j = w.grid(rows, ckw.cdiv(cols, VEC))
    at = (i, j * VEC)
    out.store(ckw.exp(a.load(at, VEC) + b.load(at, VEC)), at)


def _seconds(function: Any) -> float:
    function()
    return statistics.median(timeit.repeat(function, number=1, repeat=15))


def demo(_: argparse.Namespace) -> int:
    """Write one kernel, show its source, run it, check it and tune it."""
    heading = functools.partial(console().rule, align="left")
    heading("1. A kernel")
    print_code(re.sub(r": (Any|int)| -> None", "", inspect.getsource(inspect.unwrap(add_exp))), "python")

    heading(
        f"2. Its portable OpenCL C. The rows are dynamic, so they are a parameter; {_SHAPE[1]} columns are folded in"
    )
    info = ckw.TensorInfo(np.float32, ("rows", _SHAPE[1]))
    print_code(add_exp.source(info, info, info))

    with tempfile.TemporaryDirectory() as folder, ckw.Context(cache_dir=folder) as context:
        heading(f"3. On {context.device.name}")
        rng = np.random.default_rng(0)
        a, b, out = (rng.random(_SHAPE, np.float32) for _ in range(3))
        add_exp(a, b, out)
        error = np.abs(out / np.exp(a + b) - 1).max()
        print(
            f"The result {'matches' if error < 1e-6 else 'DIFFERS FROM'} NumPy's: largest relative error {error:.1e}\n"
        )
        if not error < 1e-6:
            return 1
        times = {"NumPy": _seconds(lambda: np.exp(a + b)), "ckw": _seconds(lambda: add_exp(a, b, out))}

        heading("4. Tuning")
        with progress_bar("add_exp") as progress:
            report = add_exp.tune(a, b, out, budget=_TUNING_SECONDS, progress=progress)
        console().print(report, "")
        times["ckw, tuned"] = _seconds(lambda: add_exp(a, b, out))

    heading(f"5. exp(a + b) on {_SHAPE[0]} x {_SHAPE[1]} floats, NumPy arrays in and out")
    print_table(
        ("", "time", "speed-up"),
        [(name, duration(each), f"{times['NumPy'] / each:.1f}x") for name, each in times.items()],
    )
    return 0


def register(commands: Any) -> None:
    command(commands, "demo", demo)
