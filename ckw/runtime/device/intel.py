"""Intel's CPU runtime: where pip puts it, and what its compiler can do but does not say."""

from __future__ import annotations

import importlib.metadata
import os
from typing import TYPE_CHECKING

from ckw.runtime.device import host

if TYPE_CHECKING:
    import pyopencl as cl

LIBRARY = "libintelocl.so"
# The releases whose LLVM is known to have the intrinsics that ckw declares. One that lacked any would abort.
_KNOWN_YEAR = 2026
# For each of `Target.x86`, Linux's names for what it needs.
_NEEDS = {"avx2": {"avx2"}, "fma": {"fma"}, "f16c": {"f16c"}, "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"}}
_LACKS = {"core-avx2": {"avx512f"}, "corei7-avx": {"avx2"}, "corei7": {"avx2"}}


def installed_library() -> str | None:
    """That of the `intel` extra. The ICD file beside it names a folder on the machine that built it."""
    try:
        files = importlib.metadata.files("intel-opencl-rt") or ()
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((str(file.locate()) for file in files if file.name == LIBRARY), None)


def is_runtime(device: cl.Device) -> bool:
    """Intel's GPUs and its FPGA emulator have platforms of other names."""
    return bool(device.platform.name == "Intel(R) OpenCL")


def is_held_back() -> bool:
    """Whether its compiler has been told of a processor to compile for, in place of the host's."""
    return "CL_CONFIG_CPU_TARGET_ARCH" in os.environ


def x86_features(version: list[int]) -> frozenset[str]:
    """Its compiler defines no macros for them, and compiles for the host unless told of an older processor."""
    if version[:1] != [_KNOWN_YEAR]:
        return frozenset()
    try:
        present = host.features() - _LACKS.get(os.environ.get("CL_CONFIG_CPU_TARGET_ARCH", ""), set())
    except OSError:
        return frozenset()
    found = frozenset(name for name, needs in _NEEDS.items() if needs <= present)
    return found if found >= {"avx2", "fma", "f16c"} else frozenset()  # It turns these on only together.
