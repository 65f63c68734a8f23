"""Lets the embedded PoCL run on processors that are newer than its compiler.

Its LLVM 14 calls a processor that it does not know `generic`, and then refuses to compile for that name. No variable or
build option overrides it, so the name is replaced where the device keeps it. That is safe only for the one build whose
layout is known, and anything unexpected leaves the device as it is.
"""

from __future__ import annotations

import contextlib
import ctypes
import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyopencl as cl

# pocl-binary-distribution 3.0. The library's name holds a hash of its contents.
_PLATFORM = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
_LIBRARY = "/libpocl-21062cec.so"
_NAME_OFFSET = 640  # Of `llvm_cpu`, in a `cl_device_id`.
_UNKNOWN = b"generic\0"

_V2 = {"cx16", "popcnt", "ssse3", "sse4_1", "sse4_2"}
_V3 = _V2 | {"avx", "avx2", "abm", "bmi1", "bmi2", "f16c", "fma", "movbe"}
# PoCL picks its library of builtins by the first feature that the processor has. Vectors reach those builtins in the
# right registers only under a name with the same width, and that name's code needs all the features beside it.
_NAMES = (
    ("avx512f", "skylake-avx512", _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512vl"}),
    ("avx2", "haswell", _V3),
    ("avx", "sandybridge", _V2),
    ("sse4_2", "nehalem", _V2),
    ("sse2", "x86-64", set()),
)


def cpu_name(features: set[str]) -> str | None:
    """LLVM's name for a processor whose code runs on one with these features, as Linux spells them."""
    name, needs = next(((name, needs) for widest, name, needs in _NAMES if widest in features), (None, set()))
    return name if needs <= features else None


def _host_features() -> set[str]:
    flags = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return set(flags[1].split()) if flags else set()


def _is_in_library(address: int) -> bool:
    ranges = re.findall(rf"^(\w+)-(\w+) .*{re.escape(_LIBRARY)}$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return any(int(start, 16) <= address < int(stop, 16) for start, stop in ranges)


def name_the_processor(device: cl.Device) -> None:
    """Does nothing unless this is the embedded device and it does not know the processor."""
    if device.platform.version != _PLATFORM or not device.version.endswith("-generic"):
        return
    dispatch_table, field = (ctypes.c_void_p.from_address(device.int_ptr + offset) for offset in (0, _NAME_OFFSET))
    with contextlib.suppress(OSError):  # There is no /proc.
        if not _is_in_library(dispatch_table.value or 0) or ctypes.string_at(field, len(_UNKNOWN)) != _UNKNOWN:
            return
        if name := cpu_name(_host_features()):
            duplicate = ctypes.CDLL(None).strdup  # The driver owns the string, and may free it.
            duplicate.restype = ctypes.c_void_p
            field.value = duplicate(name.encode())
