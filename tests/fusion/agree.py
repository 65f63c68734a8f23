"""Compares a fused function with the undecorated one."""

import numpy as np
import pytest

import ckw

TOLERANCE = {
    "bfloat16": 2e-2,
    "float16": 4e-3,
    "float32": 2e-5,
    "float64": 1e-11,
    "complex64": 2e-5,
    "complex128": 1e-11,
}


def floats(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def twin(value):
    """An equal array with the same strides, in memory of its own."""
    if not isinstance(value, np.ndarray) or not value.flags.writeable:
        return value
    owner = value if value.base is None else value.base
    memory = owner.copy("K")
    return np.ndarray(value.shape, value.dtype, memory.ravel("K"), value.ctypes.data - owner.ctypes.data, value.strides)


def same(got, want, loosen=1):
    assert type(got) is type(want)
    if isinstance(want, tuple | list):
        for pair in zip(got, want, strict=True):
            same(*pair, loosen)
        return
    if not isinstance(want, np.ndarray | np.generic):
        assert got == want
        return
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{got!r} is not {want!r}"
    if want.dtype.name not in TOLERANCE:
        np.testing.assert_array_equal(got, want)
        return
    tolerance = TOLERANCE[want.dtype.name] * loosen
    if want.dtype.name == "bfloat16":  # NumPy's tests do not know its NaNs.
        got, want = got.astype(np.float32), want.astype(np.float32)
    scale = float(np.max(abs(want), initial=0, where=np.isfinite(want)))
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale)


def agree(function, *args, kernels=None, loosen=1):
    """Results and arguments afterwards are NumPy's. Returns the fused function."""
    fused, ours, theirs = ckw.fuse(function), [*map(twin, args)], [*map(twin, args)]
    got = fused(*ours)
    with np.errstate(all="ignore"):
        same(got, function(*theirs), loosen)
    same(ours, theirs, loosen)
    if kernels is not None:
        assert len(fused.kernels(*args)) == kernels, fused.explain(*args)
    return fused


def agree_at_each(function, calls, loosen=1):
    """One fused function is given each call, and must also raise where NumPy does."""
    fused = ckw.fuse(function)
    for args in calls:
        ours, theirs = [*map(twin, args)], [*map(twin, args)]
        try:
            with np.errstate(all="ignore"):
                want = function(*theirs)
        except (ValueError, IndexError) as error:
            with pytest.raises(ValueError if isinstance(error, ValueError) else IndexError):
                fused(*ours)
        else:
            same(fused(*ours), want, loosen)
            same(ours, theirs, loosen)


def share_a_kernel(fused, reference, make, folded, example, *others, check=same):
    """The kernel that is built for `example` gives `reference`'s results at the other sizes too.

    `make` turns sizes into arguments. Those that are `folded` come first, and should differ along every axis.
    """
    fused(*make(*folded))
    stats, builds = ckw.context().stats, None
    for sizes in (example, *others):
        arguments = make(*sizes)
        ours, theirs = [*map(twin, arguments)], [*map(twin, arguments)]
        check(fused(*ours), reference(*theirs))
        same(ours, theirs)
        assert builds in (None, stats.builds), f"{sizes} took another build"
        builds = stats.builds
