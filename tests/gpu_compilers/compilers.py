"""NVIDIA's, AMD's and Intel's compilers, none of which needs a GPU.

Each takes a kernel, a folder to work in and a chip, and returns a `Compiled` for each function, by name.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from ckw.cl.options import build_options
from ckw.cl.ptx import retarget


def _first(folder, pattern):
    return next(Path(folder).glob(pattern), None)


CLANG = shutil.which("clang-15")
LIBCLC = _first("/usr/lib/clc", "nvptx64--nvidiacl.bc")
PTXAS = _first(sysconfig.get_path("purelib"), "nvidia/cuda_nvcc/bin/ptxas") or shutil.which("ptxas")
ROCM = _first("/usr/lib", "*/amdgcn/bitcode")
OCLOC_LIBRARY = _first(sys.prefix, "ocloc/usr/lib/*/libocloc.so")
_NEEDS = {
    "nvidia": {"clang-15": CLANG, "libclc-15": LIBCLC, "ptxas": PTXAS},
    "amd": {"clang-15": CLANG, "rocm-device-libs": ROCM},
    "intel": {"ocloc, which `make gpu-compilers` unpacks": OCLOC_LIBRARY},
}


def missing(vendor):
    return [name for name, found in _NEEDS[vendor].items() if not found]


class RefusedError(Exception):
    pass


@dataclass(frozen=True)
class Access:
    """One instruction. It is `wide` if it moves 128 bits for each work-item, or 96 as the rest is unused."""

    space: str
    stores: bool
    wide: bool


@dataclass(frozen=True)
class Compiled:
    """`spilled` is the bytes of a work-item's own values that are kept in memory; on Intel, those of a thread."""

    registers: str
    spilled: int
    accesses: list[Access]
    assembly: str


def _run(folder, *command, **variables):
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise RefusedError(done.stdout + done.stderr)
    return done.stdout + done.stderr


def _sections(heading, text):
    """By the name in each heading, the text up to the next."""
    parts = re.split(heading, text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def _number(pattern, text):
    return int(re.search(pattern, text)[1])


def _standard(kernel):
    return next((each.text for each in build_options(kernel.source) if each.needs == "opencl_2"), "-cl-std=CL1.2")


def _clang(folder, kernel, source, *flags):
    (folder / "kernel.cl").write_text(source)
    _run(folder, CLANG, _standard(kernel), "-O3", "-S", "-Werror", *flags, "kernel.cl", "-o", "kernel.s")
    return (folder / "kernel.s").read_text()


# As NVIDIA's driver has them. libclc lacks the offsets, and converts halves without the instruction.
_NVIDIA_PRELUDE = """
static inline size_t global_offset(uint axis)
{
    int x, y, z;
    __asm__("mov.b32 %0, %%envreg3; mov.b32 %1, %%envreg4; mov.b32 %2, %%envreg5;" : "=r"(x), "=r"(y), "=r"(z));
    return axis == 0 ? x : axis == 1 ? y : z;
}
#define get_global_offset global_offset
static inline __attribute__((unused)) float from_half(ushort bits)
{
    float x;
    __asm__("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
static inline __attribute__((unused)) ushort to_half(float x)
{
    ushort bits;
    __asm__("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
#define vload_half(at, place) from_half(((const ushort *)(place))[at])
#define vstore_half_rte(x, at, place) (((ushort *)(place))[at] = to_half(x))
"""


def _ptx(kernel, folder, chip):
    """Clang 15 knows neither sm_90 nor that the size of a group limits its registers, so the text is mended."""
    flags = "-target nvptx64-nvidia-nvcl -march=sm_80 -Wno-linker-warnings -Xclang -mlink-builtin-bitcode -Xclang"
    ptx = _clang(folder, kernel, _NVIDIA_PRELUDE + kernel.source, *flags.split(), LIBCLC)
    ptx = re.sub(r"\.version \S+", ".version 8.0", ptx).replace("sm_80", chip)
    for name, items in {each.name: each.items for each in kernel.entries if each.items}.items():
        ptx = re.sub(rf"\.entry {name}\([^)]*\)", rf"\g<0>\n.reqntid {', '.join(map(str, items[::-1]))}", ptx)
    return ptx


def nvidia(kernel, folder, chip):
    ptx = _ptx(kernel, folder, chip)
    if "wgmma" in kernel.features:
        ptx, chip = retarget(ptx.encode()).decode(), "sm_90a"
    (folder / "kernel.s").write_text(ptx)
    # When it links, ptxas refuses local arrays that the driver takes. The target's own limit is checked apart.
    unlinked = ["--compile-only"] * any(each.local_bytes > 48 * 1024 for each in kernel.entries)
    log = _run(folder, PTXAS, "-v", *unlinked, f"-arch={chip}", "kernel.s", "-o", "kernel.cubin")
    notes = _sections(r"Compiling entry function '(\w+)'", log)

    def accesses(text):
        for verb, space, rest in re.findall(r"\b(ld|st)(?:\.volatile)?\.(global|shared)(\S*)", text):
            wide = re.search(r"v4\.\w32|v2\.\w64", rest)
            yield Access("local" if space == "shared" else space, verb == "st", bool(wide))

    return {
        name: Compiled(
            str(_number(r"Used (\d+) registers", notes[name])),
            _number(r"(\d+) bytes stack frame", notes[name]),
            list(accesses(text)),
            text,
        )
        for name, text in _sections(r"\.entry (\w+)", ptx).items()
    }


def amd(kernel, folder, chip):
    flags = "-target", "amdgcn-amd-amdhsa", f"-mcpu={chip}", f"--rocm-device-lib-path={ROCM}"
    functions = _sections(r"^(\w+): +; @\w+$", _clang(folder, kernel, kernel.source, *flags))

    def accesses(text):
        for unit, verb, rest in re.findall(r"^\s(global|ds)_(load|store|read|write)(\S*)", text, re.MULTILINE):
            wide = re.search(r"dwordx[34]|b128|b96|^2(st64)?_b64", rest)
            yield Access("local" if unit == "ds" else unit, verb in ("store", "write"), bool(wide))

    def compiled(text):
        registers, spilled = (_number(rf"; {each}: (\d+)", text) for each in ("NumVgprs", "ScratchSize"))
        return Compiled(str(registers), spilled, list(accesses(text)), text)

    return {each.name: compiled(functions[each.name]) for each in kernel.entries}


def intel(kernel, folder, chip):
    """After a spill it tries again with fewer optimisations, and dumps both tries. The first is what counts."""
    (folder / "kernel.cl").write_text(kernel.source)
    _run(
        folder,
        OCLOC_LIBRARY.parents[2] / "bin/ocloc",
        *f"compile -device {chip} -file kernel.cl -options {_standard(kernel)}".split(),
        LD_LIBRARY_PATH=str(OCLOC_LIBRARY.parent),
        IGC_ShaderDumpEnable="1",
        IGC_DumpToCurrentDir="1",
    )
    dumps = {each: each.read_text() for each in sorted(folder.glob("*.asm"), key=lambda each: len(each.name))}

    def accesses(text):
        """Those that start with (W) are made once for a whole thread."""
        pattern = r"^(?!\(W).*send\.dc\d.* 0x\w+(\w\w) .*; (?:a64 )?((?:untyped|byte|[dq]word)[^/]*)"
        for surface, message in re.findall(pattern, text, re.MULTILINE):
            yield Access("local" if surface == "FE" else "global", "write" in message, "xyz" in message)

    def compiled(name):
        path, text = next(pair for pair in dumps.items() if pair[1].startswith(f"//.kernel {name}\n"))
        summary = next(folder.glob(f"*_entry_{path.stem.rpartition('_')[2]}.cos"))  # Only the last try has one.
        spilled = re.findall(r"//\.spill size (\d+)", text) or re.findall(
            r"PerThreadPrivateMemorySize= (\d+)", summary.read_text()
        )
        lanes = _number(r"_simd(\d+)_", path.name)
        return Compiled(f"SIMD{lanes}", sum(map(int, spilled)), list(accesses(text)), text)

    return {each.name: compiled(each.name) for each in kernel.entries}
