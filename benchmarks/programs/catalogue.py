"""What a program of the benchmark is, and when two runs of it agree."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

TOLERANCE = {"float32": 1e-3, "float64": 1e-7, "complex128": 1e-7}


@dataclass(frozen=True)
class Program:
    """`inputs` takes a generator and the numbers of a size. NumPy needs about 10 ms for `small` and 1 s for `large`.

    A chaotic program may have `strays`: the share of its elements that a change in rounding sends elsewhere.
    """

    function: Callable
    inputs: Callable
    tiny: tuple[int, ...]
    small: tuple[int, ...]
    large: tuple[int, ...]
    strays: float = 0

    def arguments(self, size):
        return self.inputs(np.random.default_rng(0), *getattr(self, size))

    def check(self, got, want):
        """Each is a result, or a tuple or list of them."""
        if isinstance(want, tuple | list):
            for pair in zip(got, want, strict=True):
                self.check(*pair)
        elif want is None:
            assert got is None
        else:
            got, want = np.asarray(got), np.asarray(want)
            assert (got.dtype, got.shape) == (want.dtype, want.shape), (
                f"{got.dtype}{got.shape} for {want.dtype}{want.shape}"
            )
            assert np.isfinite(want).all(), "the program itself diverges"
            if tolerance := TOLERANCE.get(want.dtype.name):
                right = abs(got - want) <= tolerance * abs(want).max(initial=0)
            else:
                right = got == want
            wrong = right.size - np.count_nonzero(right)
            assert wrong <= self.strays * right.size, f"{wrong} of {right.size} elements differ"


def copies(arguments):
    return [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]
