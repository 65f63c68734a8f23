"""The most that a device can do, measured once in a process by kernels that do nothing else."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from ckw.runtime.caches import Cache
from ckw.runtime.device.context import Context
from ckw.runtime.launch.entry import launch
from ckw.runtime.tools.counting import MATRIX
from ckw.writer.api import Kernel, KernelWriter, TensorInfo, zeros

# Larger than the caches of the devices that we know of.
_ARRAY_BYTES = 2**28
_CPU_RUN = 256  # The vectors that one of a CPU's work-items moves.
_CHAINS = 12  # Independent sums, to hide the latency of each.
_MOST_TRIPS = 2**20
_BATCH_SECONDS, _TOTAL_SECONDS = 2e-3, 0.15

_measured: Cache[object, float] = Cache(64)


def ceiling(current: Context, kind: str) -> float:
    """Bytes a second for "memory", launches a second for "launch", and else operations a second of that kind."""
    paths = current.target.paths if kind == MATRIX else ("cpu",) if current.is_cpu else ("gpu",)
    if (key := (current.device, kind, paths)) not in _measured:
        with Context(queue=current.queue, paths=paths, tuning="off") as own:
            measure = {"memory": _bandwidth, "launch": _launches, MATRIX: _matrix_peak}.get(kind)
            return _measured.put(key, measure(own) if measure else _peak(own, np.dtype(kind)))
    return _measured[key]


def _seconds(context: Context, kernel: Kernel, *arguments: Any) -> float:
    """The best time of a launch that is one of a steady stream."""

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            launch(kernel, *arguments)
        context.finish()
        return (time.perf_counter() - start) / count

    batch(2)  # It builds.
    times, end = [batch(1)], time.perf_counter() + _TOTAL_SECONDS
    while len(times) < 4 or time.perf_counter() < end:
        times.append(batch(math.ceil(_BATCH_SECONDS / min(times))))
    return min(times)


def _trips_a_second(context: Context, kernel: Kernel, *arguments: Any) -> float:
    """The kernel's last argument counts its loop's trips, which get as many as hide the rest of a launch."""
    trips = 1
    while (seconds := _seconds(context, kernel, *arguments, trips)) < _BATCH_SECONDS / 2 and trips < _MOST_TRIPS:
        trips = math.ceil(trips * _BATCH_SECONDS / seconds)
    return trips / seconds


def _array(context: Context, w: KernelWriter, name: str, dtype: Any, *shape: int) -> tuple[Any, Any]:
    return w.tensor(name, TensorInfo(dtype, shape)), context.pool.empty_device(shape, dtype)


def _launches(context: Context) -> float:
    w = KernelWriter("nothing", context.target)
    out, array = _array(context, w, "out", np.int32, 1)
    out.store(0, 0)
    return 1 / _seconds(context, w.emit(), array)


def _bandwidth(context: Context) -> float:
    """The best of writing, copying and reading, since devices differ in which they do fastest."""
    size = min(_ARRAY_BYTES, context.device.max_mem_alloc_size // 2, context.device.global_mem_size // 8)
    lanes, run = context.target.vector_width(np.int32), _CPU_RUN if context.is_cpu else 1
    shape = (size // (4 * run * lanes), run, lanes)
    arrays, rates = [context.pool.empty_device(shape, np.int32) for _ in range(2)], []
    for reads, writes in ((False, True), (True, True), (True, False)):
        w = KernelWriter("bandwidth", context.target)
        source, target = (w.tensor(name, TensorInfo(np.int32, shape)) for name in ("source", "target"))
        i, total = w.grid(shape[0]), w.var(zeros(lanes, np.int32))
        with w.loop(run) as k:
            total += source.load((i, k, 0), lanes) if reads else 1
            if writes:
                target.store(total, (i, k, 0), stream=True)
        if not writes:
            target.store(total, (i, 0, 0), where=total.sum() == -1)
        rates.append((reads + writes) * arrays[0].nbytes / _seconds(context, w.emit(), *arrays))
        arrays.reverse()  # What is read has been written, and so has pages of its own.
    return float(max(rates))


def _peak(context: Context, dtype: np.dtype[Any]) -> float:
    """Multiply-adds for floats, and an addition and an exclusive or for integers."""
    target, w = context.target, KernelWriter("peak", context.target, contract=True)
    lanes = target.vector_bytes // dtype.itemsize if context.is_cpu else 1
    items, steps = target.compute_units * (64 if context.is_cpu else 2048), 1 if context.is_cpu else 16
    out, array = _array(context, w, "out", dtype, items, lanes)
    a, i = w.scalar("a", dtype), w.grid(items)
    start = out.load((i, 0), lanes).astype(bool).astype(dtype)
    sums = [w.var(start + (i + chain).astype(dtype)) for chain in range(_CHAINS)]
    with w.loop(w.scalar("trips", int)):
        for each in sums * steps:
            each.set(each * a + each if dtype.kind == "f" else (each + a) ^ start)
    out.store(sum(sums), (i, 0))
    return float(2 * _CHAINS * lanes * steps * items * _trips_a_second(context, w.emit(), array, dtype.type(1e-9)))


def _matrix_peak(context: Context) -> float:
    """Products of float16 operands that stay in local memory."""
    rows, columns, depth, items = 128, 128, 64, 256
    groups, w = 4 * context.target.compute_units, KernelWriter("matrix_peak", context.target)
    out, array = _array(context, w, "out", np.float32, groups, rows, columns)
    group, item = w.groups(groups), w.items(items)
    a, b = w.operand(np.float16, (1, rows, depth)), w.operand(np.float16, (1, columns, depth))
    with w.loop(item, rows * depth, items) as at:
        for operand in (a, b):
            operand.store(at % 3 - 1, (0, at // depth, at % depth))
    w.wait_copies()
    total = w.accumulator(a, b)
    with w.loop(w.scalar("trips", int)):
        total.add_product()
    for tile, row, column in total.tiles():
        out.store(tile, (group, row, column))
    return 2 * rows * columns * depth * groups * _trips_a_second(context, w.emit(), array)
