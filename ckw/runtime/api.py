"""The runtime's part of the `ckw` namespace."""

from ckw.runtime.caches import clear_caches
from ckw.runtime.choices import choice
from ckw.runtime.constants import Constant, constant_cache
from ckw.runtime.context import Context, context
from ckw.runtime.jit import KernelFunction, kernel
from ckw.runtime.launch import constant, launch, to_device

__all__ = [
    "Constant", "Context", "KernelFunction", "choice", "clear_caches", "constant", "constant_cache", "context",
    "kernel", "launch", "to_device",
]  # fmt: skip
