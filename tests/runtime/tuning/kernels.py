"""Kernels with planted faults, and with speeds far enough apart that no machine's noise can reorder them."""

import numpy as np

import ckw

FAULTY = """
kernel void twice(global int *x, global int *out, int one)
{
    int i = get_global_id(0);
    uint spin = i;
    {{ {
        "slow": "for (int k = 0; k < 20000; k++) spin = spin * spin + one; if (spin == 12345) return;",
        "fast": "",
        "skips": "if (i == 5) return;",
        "differs": "if (i == 5) { out[i] = -1; return; }",
        "broken": "no such thing;",
        "crashes": "*(volatile global int *)(size_t)(8 * one) = 1;",
        "hangs": "while (*(volatile global int *)x >= 0);",
        "scribbles": "x[i] += one; out[i] = 2 * x[i] - 2; return;",
        "overruns": "if (i == 15) out[16] = 0;",
    }[WAY] }}
    out[i] = 2 * x[i];
}
"""


def faulty(*ways):
    vector = ckw.TensorInfo(np.int32, 16)
    arguments = {"x": vector, "out": vector, "one": np.int32}
    return ckw.SourceKernel(
        FAULTY, "twice", arguments=arguments, outputs="out", grid=16, items=1, choices={"WAY": ways}, template=True
    )


def arguments():
    """The output is already right, as after an earlier call, so only poison can show a skipped element."""
    return np.arange(16, dtype=np.int32), 2 * np.arange(16, dtype=np.int32), 1


def statuses(report, name="WAY"):
    return {trial[name]: trial.status for trial in report.trials}


def waste(w, steps, seed):
    """A value that takes long to compute, and is never negative."""
    value = w.var(seed.astype(np.float32))
    with w.loop(steps):
        value.set(ckw.sqrt(value * value + 1))
    return value


def marking(w, x, marker, *, STEPS=ckw.choice(20000, 1)):
    """Adds one to x. A negative marker also learns which configuration ran."""
    i = w.grid(x.dim(0))
    x.store(x.load(i) + 1, i, where=waste(w, STEPS, x.load(i)) >= 0)
    marker.store(STEPS, 0, where=(i == 0) & (marker.load(0) < 0))


def steps_used(kernel, x, **keywords):
    marker = np.full(1, -1, np.int32)
    kernel(x, marker, **keywords)
    return marker[0]
