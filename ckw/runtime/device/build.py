"""Builds source on a device."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckw.cl import includes, ptx
from ckw.cl.options import PROTOTYPES, Fact, build_options
from ckw.errors import ArgumentError, BuildError
from ckw.runtime.device import binaries, driver

if TYPE_CHECKING:
    import pyopencl as cl

_LOG_POSITION = re.compile(r":(\d+):(\d+)[^:]*:|\bline (\d+)")
# The name, type and address space of each parameter of a function. It is empty if they are not known.
Prototype = Sequence[tuple[str, str, int]]
_filtering = threading.Lock()  # Python's warning filters belong to the whole process.


def file_name(name: str) -> str:
    """A kernel's name, made safe as part of a path on any system."""
    return re.sub(r"\W", "_", name, flags=re.ASCII)[:64] or "_"


class BuiltFunction:
    """One kernel function. OpenCL keeps its arguments as state, so it is called under `Context.launching`."""

    def __init__(
        self, program: cl.Program, name: str, types: Sequence[Any], device: cl.Device, prototype: Prototype
    ) -> None:
        try:
            self.kernel = driver.cl.Kernel(program, name)
        except driver.cl.Error:
            raise BuildError(f"the source has no kernel '{name}'; it has: {program.kernel_names}") from None
        if self.kernel.num_args != len(types):
            raise BuildError(f"'{name}' has {self.kernel.num_args} parameters, but {len(types)} are declared for it")
        self.kernel.set_arg_types(types)
        self.prototype = prototype
        self.max_items: int = self.kernel.get_work_group_info(driver.cl.kernel_work_group_info.WORK_GROUP_SIZE, device)


def _build(program: cl.Program, device: cl.Device, options: Sequence[str]) -> cl.Program:
    """pyopencl warns of any build log, and Intel's and NVIDIA's drivers write one for every build."""
    with _filtering, warnings.catch_warnings(action="ignore", category=driver.cl.CompilerWarning):
        return program.build(list(options), [device], False)  # And not through its cache.


def _pass_on_warnings(log: str, source: str, options: Sequence[str]) -> bool:
    """Only those about a line of the source are the author's business. Returns whether there were any."""
    lines = (line for line in log.splitlines() if "<unknown>:0:0" not in line)
    if found := [line for line in lines if "warning" in line and _LOG_POSITION.search(line)]:
        warnings.warn(_annotate("\n".join(found), source, options), driver.cl.CompilerWarning, stacklevel=2)
    return bool(found)


def _binary(program: cl.Program, device: cl.Device) -> bytes:
    return bytes(program.binaries[program.devices.index(device)])


def opencl_version(device: cl.Device) -> int:
    """The major one."""
    return int(device.version.split()[1].partition(".")[0])


def _holds(fact: Fact, device: cl.Device) -> bool:
    if fact == "rounds_correctly":
        return bool(device.single_fp_config & driver.cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)
    return min(opencl_version(device), 3) == int(fact.removeprefix("opencl_"))


def compile_source(context: cl.Context, device: cl.Device, source: str, options: Sequence[str] = ()) -> cl.Program:
    cl = driver.cl
    options = [*(each.text for each in build_options(source, options) if _holds(each.needs, device)), *options]
    place = binaries.place_for(device, source, options)
    if place and (binary := binaries.read(place)):
        with contextlib.suppress(cl.Error):  # The driver has changed, and kept its version.
            return _build(cl.Program(context, [device], [binary]), device, options)
    program = _build(cl.Program(context, source), device, options)
    warned = _pass_on_warnings(program.get_build_info(device, cl.program_build_info.LOG), source, options)
    if ptx.needs_retargeting(source):
        program = _build(cl.Program(context, [device], [ptx.retarget(_binary(program, device))]), device, options)
    if place and not warned:  # A binary has no log, so the next process would not be told.
        binaries.write(place, _binary(program, device))
    return program


def _prototypes(program: cl.Program, device: cl.Device, source: str, options: Sequence[str]) -> dict[str, Prototype]:
    """By function. A driver need not know those of a stored binary, so they are stored too."""
    place, info = binaries.place_for(device, source, [*options, "prototypes"]), driver.cl.kernel_arg_info
    facts = info.NAME, info.TYPE_NAME, info.ADDRESS_QUALIFIER
    found: dict[str, Any]
    try:
        found = {
            kernel.function_name: [[kernel.get_arg_info(at, each) for each in facts] for at in range(kernel.num_args)]
            for kernel in program.all_kernels()
        }
    except driver.cl.Error:
        found = json.loads((place and binaries.read(place)) or "{}")
    else:
        if place:
            binaries.write(place, json.dumps(found).encode())
    return found


class Built:
    def __init__(self, queue: cl.CommandQueue, name: str, source: str, options: Sequence[str] = ()) -> None:
        self._device = queue.device
        if folder := os.environ.get("CKW_DUMP"):
            _dump(Path(folder), name, source)
        try:
            self._program = compile_source(queue.context, self._device, source, options)
        except driver.cl.Error as error:
            raise BuildError(
                f"{self._device.name} could not build '{name}':\n{_annotate(str(error), source, options)}"
            ) from None
        self._prototypes = _prototypes(self._program, self._device, source, options) if PROTOTYPES in options else {}
        self._functions: dict[tuple[Any, ...], BuiltFunction] = {}

    def function(self, name: str, types: Sequence[Any]) -> BuiltFunction:
        """`types` has the dtype of each scalar parameter, and None for each memory object."""
        key = (name, *types)
        if key not in self._functions:
            prototype = self._prototypes.get(name, ())
            self._functions.setdefault(key, BuiltFunction(self._program, name, types, self._device, prototype))
        return self._functions[key]

    def binary(self) -> bytes:
        return _binary(self._program, self._device)


def _dump(folder: Path, name: str, source: str) -> None:
    digest = hashlib.sha256(source.encode()).hexdigest()[:12]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{file_name(name)}-{digest}.cl").write_text(source, "utf-8")
    except OSError as error:
        raise ArgumentError(f"CKW_DUMP names {folder}, which cannot be written ({error.strerror})") from None


def _annotate(log: str, source: str, options: Sequence[str]) -> str:
    """The driver's log, with the line of the source, or of an included file, under each message that names one."""
    files = {f"{path.name}:": text for path, text in includes.included(source, options).items()}
    out = []
    for message in log.splitlines():
        if message.strip() and not message.startswith(("clBuildProgram", "Build on", "(options:", "(source saved")):
            out.append(f"  {message}")
            lines = next((text for name, text in files.items() if name in message), source).split("\n")
            found = _LOG_POSITION.search(message)
            if found and 0 < (number := int(found[1] or found[3])) <= len(lines):
                out.append(f"  {number:6} | {lines[number - 1]}")
                out += [f"         | {'^':>{found[2]}}"] if found[2] else []
    return "\n".join(out) or log
