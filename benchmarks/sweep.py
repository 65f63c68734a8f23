"""Every way in, on sizes, shapes, dtypes and layouts that nothing was tuned for, ranked by the ratio to NumPy.

Of the cases with a million elements or more, only those that miss the target are shown.
"""

import statistics
from dataclasses import replace
from functools import partial

import numpy as np

import ckw
from benchmarks import _programs, fusion
from benchmarks.harness import Row, compare, race, settle
from ckw import ops

TARGET = 0.8
rng = np.random.default_rng(0)


def random(shape, dtype=np.float32):
    """Floats are at most 1, so that float16 can hold their sums."""
    values = _programs.data(*np.ravel(shape), dtype=dtype)
    return np.divide(values, 100, out=values) if values.dtype.kind == "f" else values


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
    resident = ckw.to_device(out)

    def call(way, x):
        result = out if isinstance(x, np.ndarray) else resident
        way(x, result)
        return result

    for name, way in ways.items():
        yield name, partial(call, way), lambda x: np.add(np.multiply(x, x, out=out), x, out=out)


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


def check(name, got, expected):
    """Loosely, since NumPy's own float16 sums are poor and its float32 ones drift."""
    rtol, atol = 5e-2 if got.dtype == np.float16 else 2e-3, 1 if got.dtype == np.uint8 else 1e-4
    np.testing.assert_allclose(got, expected, rtol, atol, err_msg=name)


def ways_in(kind):
    x = ARRAYS[kind]()
    resident = ckw.to_device(x) if x.flags.c_contiguous else None
    for name, ours, theirs in contests(x):
        got, expected = np.array(ours(x)), theirs(x)  # Copied, since both may write into one array.
        check(name, got, expected)
        calls = {"NumPy": partial(theirs, x), "host": partial(ours, x)}
        if resident is not None:
            calls["device"] = partial(ours, resident)
            check(name, calls["device"]().get(), expected)
        del got, expected
        if name.startswith("ops") and x.size < 10**7:  # An operator has met other shapes.
            settle(calls["host"])
        times = compare(calls, seconds=0.02, rounds=1 if x.size > 10**7 else 3, pause=0.15 * ("matmul" in name))
        peers = {"NumPy": times.pop("NumPy")}
        yield from (Row(f"{name}, {kind}, {where} arrays", seconds, peers) for where, seconds in times.items())


def programs():
    for name, function, make in _programs.cases():
        arguments, fused = make(), ckw.fuse(function)
        if function is not _programs.update:
            check(name, fused(*arguments), function(*arguments))
        ours, theirs = (partial(each, *arguments) for each in (fused, function))
        yield race(f"@fuse {name}", ours, {"NumPy": theirs}, settled=False, seconds=0.03, rounds=2)


def mean(title, rows):
    ours = statistics.geometric_mean(row.seconds for row in rows)
    theirs = ours * statistics.geometric_mean(row.ratio for row in rows)
    return Row(f"geometric mean of {len(rows)} cases of {title}", ours, {"NumPy": theirs})


def run():
    small = list(ways_in("1K"))
    large = [*(row for kind in ARRAYS if kind != "1K" for row in ways_in(kind)), *programs()]
    for row in sorted(large, key=lambda row: row.ratio):
        if row.ratio < TARGET:
            yield replace(row, target=TARGET)
    yield mean("1M elements or more", large)
    yield mean("1K elements", small)
