"""Every way in, on sizes, shapes, dtypes and layouts that nothing was tuned for, ranked by the ratio to NumPy.

Only the worst cases and the summary are shown. Cases of a million elements or more should reach 0.8x.
"""

import statistics
from functools import partial

import numpy as np

import ckw
from benchmarks import fusion
from benchmarks.harness import Row, compare
from ckw import ops

SHOWN = 12
rng = np.random.default_rng(0)


def random(shape, dtype=np.float32):
    """A short random run, repeated: drawing a hundred million numbers would take longer than the timing."""
    scale = 1 if np.dtype(dtype).kind == "f" else 10
    return np.resize((rng.random(10007) * scale).astype(dtype), shape)


ARRAYS = {
    "1K": lambda: random((31, 33)),
    "primes": lambda: random((1009, 1013)),
    "last axis 1": lambda: random((1000003, 1)),
    "last axis 3": lambda: random((333337, 3)),
    "first axis 3": lambda: random((3, 333337)),
    "transposed": lambda: random((1013, 1009)).T,
    "sliced": lambda: random((1013, 2027))[3:, 1::2],
    "reversed": lambda: random((1009, 1013))[::-1, ::-1],
    "float64": lambda: random((1009, 1013), np.float64),
    "float16": lambda: random((1009, 1013), np.float16),
    "uint8": lambda: random((1009, 1013), np.uint8),
    "100M": lambda: random((10007, 10009)),
}
FUSED = {
    "multiply-add": lambda x: x * x + x,
    "where": lambda x: np.where(x > 0.5, x, 0),
    "softmax": partial(fusion.softmax, np),
    "row sums": lambda x: x.sum(-1),
    "column maxima": lambda x: x.max(0),
    "variance": lambda x: x.var(dtype=np.result_type(x, np.float32)),
    "argmax": lambda x: x.argmax(-1),
    "transposed copy": lambda x: x.T.copy(),
    "differences": lambda x: x[1:] - x[:-1],
}
OPERATORS = {
    "relu": (ops.relu, lambda x: np.maximum(x, 0)),
    "sigmoid": (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "softmax, first axis": (partial(ops.softmax, axis=0), lambda x: fusion.softmax(np, x.T).T),
    "cast": (partial(ops.cast, dtype=np.int32), lambda x: x.astype(np.int32)),
}


def multiply_add(w, x, out):
    """Tiles run along the output's merged axes, which also suits a short last axis, unless the input is strided."""
    lanes = w.target.vector_width(x.dtype)
    if x.contiguous:
        x, out = x.merge(0, 1), out.merge(0, 1)
    *outer, last = out.shape
    ids = w.grid(*outer, ckw.cdiv(last, lanes))
    *rest, column = ids if outer else (ids,)
    tile = x.load((*rest, column * lanes), lanes)
    out.store(tile * tile + tile, (*rest, column * lanes))


def written(x):
    """The same kernel through the builder and the decorator, against NumPy writing into the same array."""
    out = np.empty(x.shape, x.dtype)
    strides = None if x.flags.c_contiguous else tuple(stride // x.itemsize for stride in x.strides)
    w = ckw.KernelWriter("multiply_add", ckw.context().target)
    source = w.tensor("x", ckw.TensorInfo(x.dtype, x.shape, strides=strides, dynamic_offset=True))
    multiply_add(w, source, w.tensor("out", ckw.TensorInfo(x.dtype, x.shape)))
    ways = {"builder": partial(ckw.launch, w.emit()), "@kernel": ckw.kernel(multiply_add)}
    ways["@kernel, dynamic"] = ckw.kernel(fold=False)(multiply_add)
    for name, way in ways.items():
        yield name, lambda x, way=way: way(x, out) or out, lambda x: np.add(np.multiply(x, x, out=out), x, out=out)


def contests(x):
    yield from written(x)
    for name, function in FUSED.items():
        if name == "softmax" and x.dtype.kind != "f":
            continue
        yield f"@fuse {name}", ckw.fuse(function), function
    for name, (operator, function) in OPERATORS.items() if x.dtype.kind == "f" else ():
        yield f"ops {name}", operator, function
    if x.dtype.kind == "f":
        for name, other in (("vector", random(x.shape[1], x.dtype)), ("skinny", random((x.shape[1], 7), x.dtype))):
            yield f"ops matmul, {name}", partial(ops.matmul, b=other), lambda x, other=other: x @ other


def measure(kind):
    x = ARRAYS[kind]()
    resident = ckw.to_device(x) if x.flags.c_contiguous else None
    for name, ours, theirs in contests(x):
        got = np.array(ours(x))
        # Loosely, since NumPy's own float16 sums are poor and its float32 ones drift.
        np.testing.assert_allclose(
            got, theirs(x), rtol=5e-2 if got.dtype == np.float16 else 2e-3, atol=1e-4, err_msg=name
        )
        del got
        calls = {"NumPy": partial(theirs, x), "host": partial(ours, x)}
        calls["device"] = (
            partial(ours, resident) if resident is not None and name.startswith(("@fuse", "ops")) else None
        )
        times = compare(calls, seconds=0.02, rounds=1 if x.size > 10**7 else 3, pause=0.15 * ("matmul" in name))
        for where in ("host", "device"):
            if times[where]:
                yield x.size, Row(f"{name}, {kind}, {where} arrays", times[where], {"NumPy": times["NumPy"]})


def run(kinds=ARRAYS):
    results = [result for kind in kinds for result in measure(kind)]
    large = sorted((row for size, row in results if size >= 10**6), key=lambda row: row.ratio)
    small = [row for size, row in results if size < 10**6]
    for row in large[:SHOWN]:
        row.target = 0.8
        yield row
    for title, rows in (("1M elements or more", large), ("1K elements", small)):
        if rows:
            ours, theirs = (
                statistics.geometric_mean(row.seconds * row.ratio**power for row in rows) for power in (0, 1)
            )
            yield Row(f"geometric mean of {len(rows)} cases of {title}", ours, {"NumPy": theirs})
