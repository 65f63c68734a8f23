"""Tests for your own kernels, fused functions and operators."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckw.runtime.tuning.verification import Check
    from ckw.testing.sweep import Checked

__all__ = ["check"]


def check(
    kernel: Any,
    /,
    *args: Any,
    reference: Any = None,
    budget: float = 20,
    paths: Iterable[str] | str | None = None,
    check: Check | None = None,
    timeout: float = 60,
    **keywords: Any,
) -> Checked:
    """Runs a call on copies in every way that ckw may run it, and raises AssertionError if any gives a wrong result.

    It varies the choices, the work-group sizes, the `paths`, and whether shapes are folded. Those are by default the
    current context's, "cpu" and "gpu". Each path is run folded and dynamic, and other configurations follow, nearest to
    the default first, until `budget` seconds have passed. Keywords go to the kernel, and pin what they name.

    Results must match `reference`, or without one, the default configuration's. It is the right outputs, or a function
    that takes NumPy copies of the arguments and writes or returns them. `check(got, expected)` replaces the comparison
    of each output, and `timeout` is the seconds after which a configuration is taken to hang.

    >>> import numpy as np, ckw
    >>> @ckw.kernel
    ... def double(w, x, out, *, VEC=ckw.choice(4, 16)):
    ...     i = w.grid(x.dim(0) // VEC) * VEC
    ...     out.store(x.load(i, VEC) * 2, i)
    >>> check(double, np.ones(20), np.empty(20), reference=lambda x, out: x * 2, paths="cpu", work_group=1)
    Traceback (most recent call last):
    AssertionError: 'double' differs from the reference: out[16] was left unwritten (4 of 20 elements differ)
      with VEC=16, work_group=1, on the cpu path, with folded shapes
    """
    __tracebackhide__ = True  # For pytest, whose report then ends in the caller's test.
    from ckw.testing import sweep  # Most processes test nothing, and need not import the tuner.

    checked = sweep.run(kernel, args, keywords, reference, sweep.Limits(budget, timeout, paths, check))
    if isinstance(checked, str):
        raise AssertionError(checked)
    return checked
