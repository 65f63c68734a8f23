"""The runtime's part of the `ckw` namespace."""

from ckw.runtime.caches import clear_caches
from ckw.runtime.choices import choice
from ckw.runtime.context import Context, context
from ckw.runtime.jit import KernelFunction, kernel
from ckw.runtime.launch import launch, to_device

__all__ = [
    "Context", "KernelFunction", "choice", "clear_caches", "context", "kernel", "launch", "to_device",
]  # fmt: skip
