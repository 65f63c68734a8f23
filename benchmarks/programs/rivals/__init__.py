"""The programs in Numba, with their loops written out, fused and ordered by hand. Each field has a file here too."""

import importlib
import types

import numba
from numba.core.cpu_options import ParallelOptions

OPTIONS = {"fastmath": True, "error_model": "numpy"}
helper = numba.njit(**OPTIONS)


def built(function, parallel):
    # Numba's cache tells functions apart by name, and not by their options.
    twin = types.FunctionType(function.__code__, function.__globals__)
    twin.__qualname__ = f"{function.__name__}_{'parallel' if parallel else 'serial'}"
    # Only `prange` is shared out: threads cost more than the small array expressions beside it.
    others = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion")
    threads = ParallelOptions(dict.fromkeys(others, False))
    return numba.njit(twin, parallel=parallel and threads, cache=True, **OPTIONS)


def variants(program):
    """Each function whose name starts with the program's: on one thread, and on all if it has a `prange`."""
    name, field = program.function.__name__, program.function.__module__.rpartition(".")[2]
    found = {}
    for key, function in vars(importlib.import_module(f"{__name__}.{field}")).items():
        if key.startswith(name):
            if getattr(function, "is_python", False):
                found[key] = function
                continue
            found[key] = built(function, parallel=False)
            if "prange" in function.__code__.co_names:
                found[f"{key}, parallel"] = built(function, parallel=True)
    return found


def python(function):
    """Marks a variant that stays in Python, to call what Numba lacks or does slowly, between compiled parts."""
    function.is_python = True
    return function
