"""The machine code that a driver made of a kernel, as text."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ckw.cl.kernel import Kernel, compiler_options
from ckw.errors import Error, LimitError
from ckw.runtime.device.context import Context
from ckw.runtime.device.devices import is_pocl
from ckw.runtime.launch.recipe import enqueue
from ckw.runtime.tools.rehearsal import Rehearsal

_ELF, _POCL = b"\x7fELF", b"poclbin\0"
# A file in PoCL's archive: /function/work-group size and variant/function.so, then its length, then its contents.
_POCL_FILE = re.compile(rb"/([^/\0]+)/(\d+)-(\d+)-(\d+)[\w-]*/[^/\0]+\.so(.{4})(?=\x7fELF)", re.DOTALL)
_ANY_SIZE = (0, 0, 0)
# ELF's numbers for machines and file types. Intel wraps the code for CPUs and older GPUs in a type of its own.
_NO_MACHINE, _INTEL_GPU, _AMD_GPU, _INTEL_WRAPPER = 0, 205, 224, 0xFF04

# For each function, the local size that it is launched with, in OpenCL's order.
Sizes = Mapping[str, Sequence[int]]


def of_call(rehearsal: Rehearsal) -> str:
    """PoCL compiles a function again for its work-group size as it launches it, so there the call has to run."""
    context, kernel = rehearsal.context, rehearsal.kernel
    if not is_pocl(context.device):
        return of_kernel(context, kernel)
    loaded, _ = rehearsal.load()
    enqueue(context, loaded.commands, loaded.slots)
    context.finish()
    return of_kernel(context, kernel, {each.step.name: each.nd_range.local_size for each in loaded.commands})


def of_kernel(context: Context, kernel: Kernel, sizes: Sizes | None = None) -> str:
    built = context.build(kernel.name, kernel.source, compiler_options(kernel))
    functions = {entry.name: (sizes or {}).get(entry.name, _ANY_SIZE) for entry in kernel.entries}
    return disassemble(built.binary(), functions, context.device.name.strip())


def disassemble(binary: bytes, functions: Sizes, device: str) -> str:
    """`binary` is what OpenCL calls a program's binary, whose form is up to the driver."""
    if binary.startswith(_POCL) and (text := _from_pocl(binary, functions)):
        return text
    if binary.startswith(_ELF) and (text := _from_elf(binary)):
        return text
    if re.search(rb"^\.target sm_", binary[:4096], re.MULTILINE):
        return binary.rstrip(b"\0").decode(errors="replace")
    raise LimitError(
        f"the driver of {device} does not give its machine code in a form that ckw knows; "
        "assembly works on PoCL's CPU devices, and on NVIDIA's, Intel's and AMD's drivers"
    )


def _from_pocl(archive: bytes, functions: Sizes) -> str:
    libraries = {
        (found[1].decode(errors="replace"), tuple(map(int, found.group(2, 3, 4)))): archive[found.end() :][
            : int.from_bytes(found[5], "little")
        ]
        for found in _POCL_FILE.finditer(archive)
    }
    parts = []
    for name, size in functions.items():
        if known := [each for each in ((*size, 1, 1)[:3], _ANY_SIZE) if (name, each) in libraries]:
            # The library has the function three times over, for three ways of calling it. This is the CPU driver's.
            code = _objdump(libraries[name, known[0]])
            wanted = _with_callees(f"_pocl_kernel_{name}_workgroup", code)
            groups = "any size" if known[0] == _ANY_SIZE else f"local size {known[0]}"
            parts.append("\n\n".join([f"; {name}, for work-groups of {groups}", *wanted]))
    return "\n".join(parts)


def _with_callees(first: str, listing: str) -> list[str]:
    """The code of one function in a listing, and of those that it calls."""
    parts = {found[1]: each for each in listing.split("\n\n") if (found := re.match(r"\S+ <(.*)>:", each))}
    names = [first]
    for name in names:  # It grows.
        named = dict.fromkeys(re.findall(r"<([^<>+]+?)(?:@plt)?>$", parts.get(name, ""), re.MULTILINE))
        names += [each for each in named if each not in names]
    return [parts[name] for name in names if name in parts]


def _from_elf(image: bytes) -> str:
    kind, machine = (int.from_bytes(image[at : at + 2], "little") for at in (16, 18))
    if machine == _INTEL_GPU or (kind, machine) == (_INTEL_WRAPPER, _NO_MACHINE):
        return _ocloc(image)
    if machine == _AMD_GPU:
        return _objdump(image, "llvm-objdump", "LLVM or ROCm")
    if kind == _INTEL_WRAPPER:
        return _objdump(image[start:]) if (start := image.find(_ELF, 1)) > 0 else ""
    return _objdump(image) if machine != _NO_MACHINE else ""


def _run(program: str, package: str, arguments: Sequence[str], image: bytes) -> tuple[str, dict[str, str]]:
    """Runs a tool in a folder where the image is the file `binary`. Returns its output, and its .asm files by name."""
    if (path := shutil.which(program)) is None:
        raise Error(f"reading this device's machine code needs `{program}` on the PATH; it comes with {package}")
    with tempfile.TemporaryDirectory(prefix="ckw-") as folder:
        Path(folder, "binary").write_bytes(image)
        done = subprocess.run([path, *arguments], cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise Error(f"`{program}` could not read the driver's machine code: {(done.stderr or done.stdout).strip()}")
        return done.stdout, {each.stem: each.read_text("latin-1") for each in sorted(Path(folder).glob("*.asm"))}


def _objdump(image: bytes, program: str = "objdump", package: str = "binutils") -> str:
    listing, _ = _run(program, package, ["--disassemble", "--no-show-raw-insn", "binary"], image)
    return re.sub(r"^(binary:\s+file format|Disassembly of section) .*\n+", "", listing, flags=re.MULTILINE).lstrip()


def _ocloc(image: bytes) -> str:
    said, files = _run("ocloc", "Intel's compute runtime", ["disasm", "-file", "binary", "-dump", "."], image)
    if not files:
        raise Error(f"`ocloc` could not read the driver's machine code: {said.strip()}")
    names = (name.removeprefix(".text.").removesuffix("_KernelHeap") for name in files)
    return "\n".join(f"// {name}\n{text}" for name, text in zip(names, files.values(), strict=True))
