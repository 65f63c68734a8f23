"""Programs that the first release has tuned and exported. Their code is part of the stored keys, so leave it as it is.

To add one, run this file under that release, with the folder `release` as its argument and no stored results.
It has no lambdas: those are known by their bytecode, which differs between versions of Python.
"""

import inspect
import json
import sys
from pathlib import Path

import numpy as np

import ckw
from ckw import zeros

OFFSET = 3
WEIGHTS = np.linspace(0, 1, 256, dtype=np.float32)


def shifted(tile):
    return tile + OFFSET


@ckw.kernel
def plain(w, x, by, out, *, VEC=ckw.choice(1, 4, 16)):
    i = w.grid(ckw.cdiv(x.dim(0), VEC)) * VEC
    out.store(shifted(ckw.exp(x.load(i, VEC)) * by + zeros(VEC)), i)


@ckw.kernel(identity="named, version 1")
def named(w, x, out, *, VEC=ckw.choice(1, 4, 16)):
    i = w.grid(ckw.cdiv(x.dim(0), VEC)) * VEC
    out.store(ckw.exp(x.load(i, VEC)), i)


def steps(x, STEP):
    return x.dim(0) // STEP


def group(ITEMS):
    return ITEMS


vector = ckw.TensorInfo(np.float32, "n")
twice = ckw.SourceKernel(
    """
    kernel void twice(global const float *x, global float *out)
    {
        for (int k = 0; k < STEP; k++)
            out[get_global_id(0) * STEP + k] = 2 * x[get_global_id(0) * STEP + k];
    }
    """,
    "twice",
    arguments={"x": vector, "out": vector},
    outputs=["out"],
    choices={"STEP": (1, 16), "ITEMS": (1, 64)},
    grid=steps,
    items=group,
)


@ckw.fuse
def weighted(x, rate):
    return np.exp(x * WEIGHTS) * rate


@ckw.fuse
def layers(x, weights):
    for _ in range(4):
        x = np.tanh(x @ weights)
    return x


rng = np.random.default_rng(0)
line, square = rng.random(1 << 14, np.float32), rng.random((256, 256), np.float32)
CALLS = {
    "plain": (plain, (line, 2.0, np.empty_like(line))),
    "named": (named, (line, np.empty_like(line))),
    "twice": (twice, (line, np.empty_like(line))),
    "weighted": (weighted, (square, 0.5)),
    "layers": (layers, (square[:8].copy(), (square - 0.5) / 4)),
    "matmul": (ckw.ops.matmul, (square[:24].copy(), square)),
}

if __name__ == "__main__":
    from ckw.runtime.identity import digest, spell

    folder = Path(sys.argv[1])
    functions = {name: each for name, each in vars(ckw.writer.api).items() if name in dir(ckw) and name != "export"}
    spellings = {name: digest(spell(each)) for name, each in functions.items() if inspect.isfunction(each)}
    (folder / "functions.json").write_text(json.dumps(spellings, indent=1) + "\n")
    with ckw.Context(paths="cpu"):
        for name, (function, arguments) in CALLS.items():
            # A default that wins would not show whether its result is used.
            while (report := function.tune(*arguments, mode="rapid")).best.config == report.default.config:
                ckw.clear_tuning(name)
        ckw.export_tuning(folder / "tuned.json")
        weighted.export(folder, ckw.TensorInfo(np.float32, (4, 256)), 0.5)
