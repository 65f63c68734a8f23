"""A barrier orders global memory where work-items could meet in it, and nowhere else."""

import re

import numpy as np
import pytest

import ckw


def fences(steps):
    """For each barrier of a stage, whether it fences global memory. Capitals write a tensor, and | is a barrier."""
    w = ckw.KernelWriter("k", ckw.Target(("gpu", "portable")))
    info = ckw.TensorInfo(np.int32, 64)
    tensors = {name: w.tensor(name, info) for name in "xy"} | {"t": w.scratch(np.int32, 64)}
    out, item = w.tensor("out", info), w.items(64)
    tensors["s"], total = w.local(np.int32, 64), w.var(item.astype(np.int32))

    def write(steps):
        for step in steps:
            match step:
                case ")":
                    return
                case "(" | "?":
                    with w.loop(100) if step == "(" else w.if_(tensors["y"].load(0) > 0):
                        write(steps)
                case "|":
                    w.barrier()
                case "+":
                    tensors["x"].atomic("add", total, 0)
                case "c":
                    w.raw("x_ptr[0] = 1;")
                case _ if step.isupper():
                    tensors[step.lower()].store(total, item)
                case _:
                    total.set(total + tensors[step].load(63 - item))

    write(iter(steps))
    out.store(total, item)
    return "".join("G" if "GLOBAL" in each else "-" for each in re.findall(r"barrier\((.*)\)", w.emit().source))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("xS|s", "-"),
        ("x|xY", "-"),
        ("X|y", "-"),
        ("xS|sY|", "--"),
        ("(xS|s|)Y", "--"),
        ("X|x", "G"),
        ("x|X", "G"),
        ("X|X", "G"),
        ("T|t", "G"),
        ("X|+", "G"),
        ("+|x", "G"),
        ("|X|x|", "-G-"),
        ("S|sxX", "-"),
        ("|(|X)|", "-G-"),
        ("(X)|(x)", "G"),
        ("X?|)x?|)", "G-"),
        ("|x|c", "GG"),
    ],
)
def test_which_barriers_fence_global_memory(steps, expected):
    assert fences(steps) == expected


@pytest.mark.memory
@pytest.mark.parametrize("same", [False, True])
def test_items_meet_in_global_memory(same):
    @ckw.kernel
    def mirror(w, x, out):
        item = w.items(16)
        out.store(0, item)
        w.barrier()
        out.store(x.load(item) + 1, 15 - item)

    x = np.arange(16, dtype=np.int32)
    out = x if same else np.empty_like(x)
    mirror(x, out)
    np.testing.assert_array_equal(out, np.arange(16, 0, -1))
