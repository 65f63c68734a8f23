"""The tuner against its own exhaustive search and Kernel Tuner's strategies, and a runtime that is left running.

Each search runs in a process of its own with an empty driver cache. Their winners then race in this process.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import ckw
from benchmarks.harness import Row, compare, elsewhere, optional, sample

SIZE = 512
SOURCE = """
#define JOIN(a, b) a##b
#define NAME(a, b) JOIN(a, b)
typedef float NAME(unaligned, WIDTH) __attribute__((ext_vector_type(WIDTH), aligned(4)));
#define VECTOR NAME(unaligned, WIDTH)

__kernel void product(__global const float *a, __global const float *b, __global float *out, int n)
{
    int row = get_global_id(1) * ROWS, column = get_global_id(0) * VECTORS * WIDTH;
    VECTOR sums[ROWS][VECTORS] = {0};
    for (int k = 0; k < n; k++) {
        #pragma unroll
        for (int r = 0; r < ROWS; r++) {
            #pragma unroll
            for (int v = 0; v < VECTORS; v++)
                sums[r][v] += a[(row + r) * n + k] * ((__global const VECTOR *)(b + k * n + column))[v];
        }
    }
    #pragma unroll
    for (int r = 0; r < ROWS; r++) {
        #pragma unroll
        for (int v = 0; v < VECTORS; v++)
            ((__global VECTOR *)(out + (row + r) * n + column))[v] = sums[r][v];
    }
}
"""
# 216 configurations. The last two have the names that Kernel Tuner gives to a work-group's sizes.
SPACE = {
    "ROWS": [1, 2, 4, 8],
    "WIDTH": [4, 8, 16],
    "VECTORS": [1, 2, 4],
    "block_size_x": [1, 4],
    "block_size_y": [1, 4, 16],
}
PEER_STRATEGIES = ("random_sample", "dual_annealing", "genetic_algorithm", "bayes_opt")

MATRIX = ckw.TensorInfo(np.float32, ("n", "n"))
product = ckw.SourceKernel(
    SOURCE,
    "product",
    arguments={"a": MATRIX, "b": MATRIX, "out": MATRIX, "n": np.int32},
    outputs="out",
    choices=SPACE,
    grid=lambda n, ROWS, WIDTH, VECTORS: (n // ROWS, n // (WIDTH * VECTORS)),
    items=lambda block_size_y, block_size_x: (block_size_y, block_size_x),
    options=["-w"],
)


def matrices(size=SIZE):
    a, b = np.random.default_rng(0).random((2, size, size), np.float32)
    return a, b, np.zeros_like(a)


def our_search(mode):
    given, _ = matrices(), ckw.context()
    start = time.perf_counter()
    report = product.tune(*given, SIZE, mode=mode)
    return {"seconds": time.perf_counter() - start, "config": report.best.config}


def peer_search(strategy, seconds):
    import kernel_tuner
    import pyopencl as cl

    optional(f"kernel_tuner.strategies.{strategy}")  # Importing is not searching.
    (a, b, out), device = matrices(), ckw.context().device
    start = time.perf_counter()
    results, _ = kernel_tuner.tune_kernel(
        "product",
        SOURCE,
        (SIZE, SIZE),
        [a, b, out, np.int32(SIZE)],
        SPACE,
        grid_div_x=["block_size_x", "WIDTH", "VECTORS"],
        grid_div_y=["block_size_y", "ROWS"],
        answer=[None, None, a @ b, None],
        atol=1e-2,
        lang="OpenCL",
        platform=cl.get_platforms().index(device.platform),
        device=device.platform.get_devices().index(device),
        compiler_options=["-w"],
        strategy=strategy,
        strategy_options={"time_limit": float(seconds), "max_fevals": 215},
        quiet=True,
    )
    timed = [each for each in results if isinstance(each["time"], float)]
    best = min(timed, key=lambda each: each["time"], default={name: values[0] for name, values in SPACE.items()})
    return {"seconds": time.perf_counter() - start, "config": {name: int(best[name]) for name in SPACE}}


def first_result(tune):
    kernel, (a, b, out) = sample("matmul").matmul, matrices(256)
    if tune == "tune":
        kernel.tune(a, b, out, mode="rapid")
    ckw.context()
    start = time.perf_counter()
    kernel(a, b, out)
    seconds = time.perf_counter() - start
    np.testing.assert_allclose(out, a @ b, rtol=1e-4)
    return {"seconds": seconds, "launches": ckw.context().stats.launches}


def long_run():
    """Resident memory in bytes, after each 10,000 of 100,000 calls over 1,000 shapes. Results come from the pool."""
    kernel, rng, current = sample("add_exp").add_exp, np.random.default_rng(0), ckw.context()
    data, resident = rng.random(2**16, np.float32), []
    shapes = [(rows, columns) for rows in range(10, 110, 4) for columns in range(17, 417, 10)]
    start = time.perf_counter()
    for _ in range(10):
        for at in rng.integers(len(shapes), size=10_000):
            x = data[: shapes[at][0] * shapes[at][1]].reshape(shapes[at])
            kernel(x, x, current.pool.empty_host(x.shape, x.dtype))
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
    return {"seconds": (time.perf_counter() - start) / 100_000, "resident": resident, "builds": current.stats.builds}


def searches():
    found = {mode: elsewhere(our_search, mode) for mode in ("normal", "exhaustive")}
    seconds = found["normal"]["seconds"]
    if optional("kernel_tuner"):
        found |= {strategy: elsewhere(peer_search, strategy, 2 * seconds) for strategy in PEER_STRATEGIES}
    given = [ckw.to_device(each) for each in matrices()]
    labels = {name: json.dumps(each["config"], sort_keys=True) for name, each in found.items()}
    kernels = {label: product.pin(**json.loads(label)) for label in labels.values()}
    raced = compare({label: lambda each=each: each(*given, SIZE) for label, each in kernels.items()}, 0.1, rounds=5)
    times = {name: raced[label] for name, label in labels.items()}
    yield Row("normal search, 216 configurations", seconds, {"exhaustive": found["exhaustive"]["seconds"]}, 5)
    yield Row("  the kernel it finds", times["normal"], {"exhaustive": times["exhaustive"]}, 1 / 1.05)
    peers = {f"Kernel Tuner {strategy}": times.get(strategy) for strategy in PEER_STRATEGIES}
    yield Row("  the same, against searches twice as long", times["normal"], peers, 1 / 1.05)


def second_process():
    with tempfile.TemporaryDirectory() as folder:
        elsewhere(first_result, "tune", folder=folder)
        runs = [elsewhere(first_result, "call", folder=folder) for _ in range(5)]
    seconds, note = statistics.median(each["seconds"] for each in runs), f"{runs[0]['launches']} launches, no trials"
    return Row("first result of a tuned matmul in a new process", seconds, {"100 ms": 0.1}, 1, note=note)


def left_running():
    found = elsewhere(long_run)
    warm, last = (found["resident"][at] / 2**20 for at in (1, -1))
    verdict = "flat" if last - warm < 0.02 * warm else "MISSED"
    note = f"{verdict}: {warm:.1f} MiB after 20,000 calls, {last:.1f} after 100,000; {found['builds']} builds"
    return Row("a call, among 1,000 shapes", found["seconds"], note=note)


def run():
    yield from searches()
    yield second_process()
    if sys.platform == "linux":
        yield left_running()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
