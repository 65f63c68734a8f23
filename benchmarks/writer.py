"""Kernels written on the public writer, and the cost of generating and calling them."""

import warnings
from functools import partial

import numpy as np
import pyopencl as cl

import ckw
from benchmarks.harness import Row, compare, optional, race, sample
from ckw.runtime.device.build import compile_source

rng = np.random.default_rng(0)
add_exp, matmul = sample("add_exp").add_exp, sample("matmul").matmul


def product(m, k, n):
    a, b = rng.random((m, k), np.float32), rng.random((k, n), np.float32)
    out = np.empty((m, n), np.float32)
    matmul(a, b, out)
    np.testing.assert_allclose(out, a @ b, rtol=1e-4)
    peers = {"NumPy": lambda: np.matmul(a, b, out=out)}
    return race(f"sample matmul {m}x{k}x{n}", lambda: matmul(a, b, out), peers, 0.9, rounds=5)


def advised_add_exp(w, a, b, out):
    """The first sample, with the writer's two pieces of advice for arrays that are larger than the caches."""
    rows, cols = w.same_shape(a, b, out)
    i, j = w.grid(rows, ckw.cdiv(cols, 16))
    at = (i, j * 16)
    for x in (a, b):
        x.prefetch((i, j * 16 + 512))
    out.store(ckw.exp(a.load(at, 16) + b.load(at, 16)), at, stream=True)


def elementwise():
    round_sized, odd_sized = (
        [rng.random(shape, np.float32) for _ in range(3)] for shape in ((4096, 4096), (4093, 4099))
    )
    a, b, out = round_sized
    calls = {"NumPy": lambda: np.exp(a + b), "NumPy with out=": lambda: np.exp(np.add(a, b, out=out), out=out)}
    kernels = {"the sample": add_exp.__wrapped__, "with prefetch and stream": advised_add_exp}
    for name, function in kernels.items():
        for fold, arrays in ((True, round_sized), (False, odd_sized)):
            calls[name, fold] = partial(ckw.kernel(fold=fold)(function), *arrays)
            arrays[2].fill(0)
            calls[name, fold]()
            np.testing.assert_allclose(arrays[2], np.exp(arrays[0] + arrays[1]), rtol=1e-6)
    times = compare(calls, seconds=0.15, rounds=7)
    for name in kernels:
        peers = {peer: times[peer] for peer in ("NumPy", "NumPy with out=")}
        yield Row(f"exp(a + b), 4096x4096, {name}", times[name, True], peers, 3, against=("NumPy",))
        yield Row("the same, all dynamic, 4093x4099", times[name, False], {"static": times[name, True]}, 0.9)


def warm_call():
    a, b, out = (ckw.to_device(rng.random((4, 64), np.float32)) for _ in range(3))
    current = ckw.context()
    empty = compile_source(current.cl_context, current.device, "kernel void empty(global float *x) {}").empty
    empty.set_args(out.data)
    calls = {
        "ckw": lambda: add_exp(a, b, out),
        "peer": lambda: a + b,
        "bare": lambda: cl.enqueue_nd_range_kernel(current.queue, empty, (1,), (1,)),
    }
    times = compare(calls, batch=200, rounds=5)
    yield Row("warm call, device arrays, pipelined", times["ckw"], {"pyopencl.array a + b": times["peer"]}, 2)
    extra = times["ckw"] - times["bare"]
    note = f"{extra * 1e6:.1f} us more; 5 us {'met' if extra <= 5e-6 else 'MISSED'}"
    yield Row("the same", times["ckw"], {"a bare enqueue": times["bare"]}, note=note)


def generation():
    infos = [ckw.TensorInfo(np.float32, shape) for shape in [(1000, 1030), (1030, 990), (1000, 990)]]
    loopy = optional("loopy")

    def with_loopy():
        kernel = loopy.make_kernel(
            "{[i, j, k]: 0 <= i < 1000 and 0 <= j < 990 and 0 <= k < 1030}",
            "c[i, j] = sum(k, a[i, k] * b[k, j])",
            lang_version=(2018, 2),
        )
        kernel = loopy.add_and_infer_dtypes(kernel, {"a": np.float32, "b": np.float32})
        kernel = loopy.split_iname(kernel, "i", 6, outer_tag="g.1", inner_tag="ilp")
        kernel = loopy.split_iname(kernel, "j", 16, outer_tag="g.0", inner_tag="l.0")
        with loopy.CacheMode(False), warnings.catch_warnings(action="ignore"):
            return loopy.generate_code_v2(kernel).device_code()

    row = race("trace and render the matmul", lambda: matmul.pin().source(*infos), {"loopy": loopy and with_loopy})
    row.note = f"25 ms {'met' if row.seconds <= 0.025 else 'MISSED'}"
    return row


def run():
    yield product(1024, 1024, 1024)
    yield product(1000, 1030, 990)
    yield from elementwise()
    yield from warm_call()
    yield generation()
