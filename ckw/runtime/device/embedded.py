"""Lets the embedded PoCL run on processors that are newer than its compiler.

Its LLVM 14 calls a processor that it does not know `generic`, and then refuses to compile for that name. Others it
takes for an older kind with narrower vectors: Zen 4 for `znver3`, and Raptor Lake for `goldmont`. PoCL's builtins
always have the processor's real width, so kernels that call them would crash or hang, and such a device is refused.

No variable or build option overrides `generic`, so it is replaced where the device keeps it. That is safe only for the
one build whose layout is known, and anything unexpected leaves the device as it is.
"""

from __future__ import annotations

import ctypes
import re
from typing import TYPE_CHECKING

from ckw.runtime.device import host

if TYPE_CHECKING:
    import pyopencl as cl

# pocl-binary-distribution 3.0. The library's name holds a hash of its contents.
_PLATFORM = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
_LIBRARY = b"/libpocl-21062cec.so"
_NAME_OFFSET = 640  # Of `llvm_cpu`, in a `cl_device_id`.

_V2 = {"cx16", "popcnt", "ssse3", "sse4_1", "sse4_2"}
_V3 = _V2 | {"avx", "avx2", "abm", "bmi1", "bmi2", "f16c", "fma", "movbe"}
# For each number of floats in a vector: names, best first, with the features that their code needs.
_NAMES = {
    16: {"skylake-avx512": _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}},
    8: {"haswell": _V3, "sandybridge": _V2 | {"avx"}},
    4: {"nehalem": _V2, "x86-64": {"sse2"}},
}
# Every name that LLVM 14 gives to a processor with vectors of more than four floats.
_WIDE = {
    16: r"skylake-avx512|(cascade|cooper|cannon|tiger|rocket)lake|icelake-(client|server)|sapphirerapids|kn[lm]",
    8: r"(sandy|ivy)bridge|(has|broad)well|(sky|alder)lake|btver2|bdver\d|znver\d",
}


def suits(name: str, lanes: int) -> bool:
    """Whether LLVM 14's code for this name has vectors of that many floats."""
    return lanes == next((n for n, names in _WIDE.items() if re.fullmatch(names, name)), 4)


def cpu_name(lanes: int, features: set[str]) -> str | None:
    """A name that suits the lanes, and whose code runs on a processor with these features, as Linux spells them."""
    return next((name for name, needs in _NAMES.get(lanes, {}).items() if needs <= features), None)


def _is_in_library(address: int) -> bool:
    lines = (line for line in (host.PROC / "self/maps").read_bytes().split(b"\n") if _LIBRARY in line)
    ranges = (line.split()[0].split(b"-") for line in lines)
    return any(int(start, 16) <= address < int(stop, 16) for start, stop in ranges)


def name_the_processor(device: cl.Device) -> bool:
    """Touches only the embedded device, and only if it calls the processor `generic`. False if the name is unfit."""
    if device.platform.version != _PLATFORM:
        return True
    # Unlike /proc/cpuinfo, the width comes from the processor itself, so it is right under an emulator too.
    given, lanes = device.version.partition("-linux-gnu-")[2], device.native_vector_width_float
    if given != "generic":
        return suits(given, lanes)
    dispatch_table, field = (ctypes.c_void_p.from_address(device.int_ptr + offset) for offset in (0, _NAME_OFFSET))
    try:
        name = cpu_name(lanes, host.features())
        if name is None or not _is_in_library(dispatch_table.value or 0) or not field.value:
            return False
    except OSError:  # There is no /proc.
        return False
    if ctypes.string_at(field) == given.encode():
        duplicate = ctypes.CDLL(None).strdup  # The driver owns the string, and may free it.
        duplicate.restype = ctypes.c_void_p
        field.value = duplicate(name.encode())
    return ctypes.string_at(field) == name.encode()
