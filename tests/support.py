"""Runs tile code on the device, so that it can be compared with the same code run by NumPy."""

import contextlib
import dataclasses

import ml_dtypes
import numpy as np
import pytest

import ckw
from ckw.ir.types import kind_of

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [np.float16, np.float32, np.float64]
DTYPES = [np.bool_, *INTEGERS, *FLOATS]
COMPLEXES = [np.complex64, np.complex128]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
PAD_MODES = {"fill": "constant", "clamp": "edge", "reflect": "reflect", "wrap": "wrap"}


def info(array, **options):
    return ckw.TensorInfo(array.dtype, array.shape, **options)


def writer(name="test"):
    return ckw.KernelWriter(name, ckw.context().target)


def instruction_sets():
    """Enters a context for the device's own instructions and, on x86, for each smaller set of them."""
    own = ckw.context().target
    smaller = [{"x86": own.x86 - {"avx512"}, "vector_bytes": 32}] if "avx512" in own.x86 else []
    smaller += [{"x86": frozenset(), "vector_bytes": 16}] if own.x86 else []
    for changes in [{}, *smaller]:
        with ckw.Context(paths=own.paths) as context:
            context.target = dataclasses.replace(own, **changes)
            yield context.target


def compute(function, *arrays):
    """The tiles that `function(w, *tiles)` returns, as arrays. One work-item loads each array whole."""
    w = writer()
    tensors = [w.tensor(f"in{number}", info(array)) for number, array in enumerate(arrays)]
    tiles = list(function(w, *(tensor.load((0,) * tensor.ndim, tensor.shape) for tensor in tensors)))
    # Results share one buffer for each dtype, to stay under the limit on parameters.
    pools = {
        dtype: np.zeros(sum(t.size for t in tiles if t.dtype == dtype), dtype) for dtype in {t.dtype: 0 for t in tiles}
    }
    outputs = {dtype: w.tensor(f"out_{dtype}", info(pool)) for dtype, pool in pools.items()}
    used, results = dict.fromkeys(pools, 0), []
    for tile in tiles:
        start = used[tile.dtype]
        used[tile.dtype] += tile.size
        outputs[tile.dtype].store(tile.reshape(-1), start)
        results.append(pools[tile.dtype][start : start + tile.size].reshape(tile.shape))
    ckw.launch(w.emit(), *arrays, *pools.values())
    return results


def same_as_numpy(function, *arrays, rtol=0):
    """`function(xp, *values)` yields results, `xp` being ckw or NumPy. Their dtypes, shapes and values must agree."""
    got = compute(lambda w, *tiles: function(ckw, *tiles), *arrays)
    with np.errstate(all="ignore"):
        expected = [np.asarray(each) for each in function(np, *arrays)]
    assert len(got) == len(expected) > 0
    for number, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        assert_same(ours, theirs, rtol, f"result {number}")


def assert_same(ours, theirs, rtol=0, label=""):
    assert ours.dtype == theirs.dtype, label
    if theirs.dtype == BFLOAT16:  # NumPy's tests do not know its NaNs.
        ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    if theirs.dtype.kind == "c" and not rtol:  # NumPy's tests take all complex NaNs for one.
        ours, theirs = (np.stack([each.real, each.imag]) for each in (ours, theirs))
    if rtol and theirs.dtype.kind in "fc":
        np.testing.assert_allclose(ours, theirs, rtol, strict=True, err_msg=label)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=label)


def awkward(dtype, shape, rng):
    """Random values, a third of them from the corners of the dtype."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "c":
        return np.stack([awkward(np.finfo(dtype).dtype, shape, rng) for _ in range(2)], -1).view(dtype)[..., 0]
    if kind_of(dtype) == "f":
        limits = ml_dtypes.finfo(dtype)
        corners = [0.0, -0.0, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan, limits.max, limits.tiny]
        plain = (rng.standard_normal(shape) * 10).astype(dtype)
    else:
        limits = np.iinfo(dtype)
        corners = [
            0,
            1,
            2,
            7,
            limits.max,
            limits.max - 1,
            limits.min,
            limits.min + 1,
            *([-1, -7] if limits.min else []),
        ]
        plain = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True) >> rng.integers(
            0, limits.bits, shape, dtype
        )
    return np.where(rng.random(shape) < 1 / 3, rng.choice(np.array(corners, dtype), shape), plain)


def counted(items, waits):
    """Counts its work-items, before a loop that PoCL 7 takes for one with a conditional barrier."""
    w = ckw.KernelWriter("counted", ckw.Target(("cpu", "portable"), clang_vectors=True))
    count, x = w.tensor("count", ckw.TensorInfo(np.int32, 1)), w.tensor("x", ckw.TensorInfo(np.float32, (4, 2, 20)))
    group, (item, last) = w.groups(4), w.items(items, 1)
    count.atomic("add", 1, last)
    with w.loop(ckw.minimum(11 - group * 3, 3)) as turn, w.if_(group + turn < 5):
        total = w.var(np.float32(0))
        with w.loop(200) as j:
            total.set(total * total + x.load((group, item, j % 20)))
            if waits:
                w.barrier()
        x.store(total, (group, item, turn))
    return w.emit()


@contextlib.contextmanager
def all_tiles_large(wanted=True):
    """Makes arrays and loops of all but the very smallest tiles, and has them share memory."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in _LOWERED.items() if wanted else ():
            patch.setattr(name, value)
        yield


_LOWERED = {
    "ckw.ir.formulas.MOST_VECTORS": 0,
    "ckw.ir.formulas.MOST_ELEMENTS": 1,
    "ckw.ir.formulas.FEW_VECTORS": 0,
    "ckw.writer.large.tile.MOST_STEPS": 0,
    "ckw.writer.large.sharing.MOST_UNSHARED_BYTES": 0,
    "ckw.writer.large.sharing.LEAST_SHARED_BYTES": 0,
}
