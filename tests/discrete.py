"""`pytest -p tests.discrete` has the CPU play a large GPU with memory of its own, in the tests' own process."""

from dataclasses import replace

import ckw

_LIMITS = {"compute_units": 132, "max_items": 1024, "local_bytes": 48 * 1024, "vector_bytes": 16, "short_ids": True}
_real = ckw.Context.__init__


def _init(context, *args, **keywords):
    _real(context, *args, **keywords)
    context.is_cpu = context.shares_host_memory = context.uses_host_memory = False
    context.takes_addresses = context.waits_idle = False
    context.target = replace(context.target, x86=frozenset(), clang_vectors=False, **_LIMITS)


def pytest_configure():
    ckw.Context.__init__ = _init
