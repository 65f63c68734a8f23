"""Finds a device that really runs kernels, and describes it as a `Target`."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ckw import templates
from ckw.cl.target import PATHS, Target
from ckw.errors import ArgumentError, DeviceError
from ckw.runtime.device import driver, embedded, environment, host, intel, nvidia
from ckw.runtime.device.build import compile_source, opencl_version

if TYPE_CHECKING:
    import pyopencl as cl

_X86_MACROS = {"avx2": ("__AVX2__",), "fma": ("__FMA__",), "f16c": ("__F16C__",)}
_X86_MACROS_512 = ("__AVX512F__", "__AVX512BW__", "__AVX512DQ__", "__AVX512VL__")
_FEATURES = {"clang": ("__clang__",), **_X86_MACROS, "avx512": _X86_MACROS_512}

_INSTALLERS = {
    "apt-get": "apt-get install -y pocl-opencl-icd",
    "dnf": "dnf install -y pocl",
    "pacman": "pacman -S --noconfirm pocl",
    "zypper": "zypper install -y pocl",
    "brew": "brew install pocl",
}


def install_command() -> str:
    """The command that installs this system's CPU driver."""
    found = next((command for manager, command in _INSTALLERS.items() if shutil.which(manager)), None)
    return found or "conda install -c conda-forge pocl"


def is_cpu(device: cl.Device) -> bool:
    return bool(device.type & driver.cl.device_type.CPU) and not is_simulator(device)


def is_simulator(device: cl.Device) -> bool:
    """Oclgrind claims to be every type at once."""
    return bool(device.type & driver.cl.device_type.CPU and device.type & driver.cl.device_type.GPU)


def is_pocl(device: cl.Device) -> bool:
    return bool(device.platform.name == "Portable Computing Language")


def is_pocl_on_cpu(device: cl.Device) -> bool:
    return is_pocl(device) and is_cpu(device)


def takes_addresses(device: cl.Device) -> bool:
    """Intel's runtime copies a buffer's host memory unless it is aligned to 128 bytes. PoCL never does."""
    if not is_cpu(device) or is_pocl(device) or opencl_version(device) < 2:
        return False
    return bool(device.svm_capabilities & driver.cl.device_svm_capabilities.FINE_GRAIN_SYSTEM)


def has_subgroups(device: cl.Device) -> bool:
    """They are an extension before OpenCL 2.1, and since then a device need not name it."""
    if "cl_khr_subgroups" in device.extensions.split():
        return True
    return opencl_version(device) >= 3 and device.max_num_sub_groups > 0


def compute_units(device: cl.Device) -> int:
    units: int = device.max_compute_units
    return min(units, environment.intel_threads() or units) if intel.is_runtime(device) else units


def cure(device: cl.Device, cause: str) -> str:
    """What to install, for a device that has failed with this message."""
    if not is_cpu(device):
        return "Update or reinstall this device's driver."
    if "link" in cause.lower():
        return "PoCL runs the system's linker. Install binutils."
    if intel.is_runtime(device):
        return "Reinstall Intel's runtime, or uninstall it to use PoCL."
    return f"Install the system's PoCL: {install_command()}"


def _unusable(device: cl.Device, cause: str) -> DeviceError:
    return DeviceError(f"{device.name} {cause}. {cure(device, cause)}")


def _version(device: cl.Device) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", device.driver_version)[:2]]


def identify(device: cl.Device) -> dict[str, Any]:
    """Equal for devices, in any process or machine, on which a kernel is equally fast."""
    return {
        "name": device.name.strip(),
        "platform": device.platform.name,
        "driver": device.driver_version,
        "compute_units": compute_units(device),
    }


@dataclass(frozen=True)
class Opened:
    """A device that has run a kernel."""

    context: cl.Context
    features: frozenset[str]


@functools.cache
def open_device(device: cl.Device) -> Opened:
    """All of a device's `ckw.Context`s share the OpenCL context, so that arrays pass between them."""
    cl = driver.cl
    if is_pocl_on_cpu(device):
        if sys.platform == "linux" and not os.path.exists("/usr/bin/ld") and not shutil.which("ld"):
            raise _unusable(device, "cannot find the linker, `ld`")  # PoCL would abort.
        if not embedded.name_the_processor(device):
            raise _unusable(device, "has a compiler that does not know this processor")
        if _version(device) >= [7]:
            environment.mend_pocl_7()
    macros = [macro for group in _FEATURES.values() for macro in group]
    found = np.zeros(len(macros) + 1, np.int32)
    try:
        with environment.starting_intel() if intel.is_runtime(device) else contextlib.nullcontext():
            context = cl.Context([device])
        queue = cl.CommandQueue(context)
        buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=found)
        program = compile_source(context, device, templates.render("probe.cl.j2", macros=macros))
        cl.Kernel(program, "ckw_probe")(queue, (1,), (1,), buffer)
        cl.enqueue_copy(queue, found, buffer)
    except cl.Error as error:
        cause = next(iter(re.findall(r"error: .*", str(error))), str(error))
        raise _unusable(device, f"cannot run a kernel: {cause}") from None
    if not found[0]:
        raise _unusable(device, "ran a kernel without effect")
    defined = {macro for macro, flag in zip(macros, found[1:], strict=True) if flag}
    features = frozenset(name for name, group in _FEATURES.items() if defined.issuperset(group))
    return Opened(context, features | intel.x86_features(_version(device)) if intel.is_runtime(device) else features)


_loading = threading.Lock()


@functools.cache
def _load_devices() -> tuple[cl.Device, ...]:
    cl = driver.cl
    devices: list[Any] = []
    with _loading, environment.loading_drivers(), contextlib.suppress(cl.Error):  # With no driver, there is an error.
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):  # A driver whose hardware is absent.
                devices += platform.get_devices()
    return tuple(devices)


def drivers_are_loaded() -> bool:
    return _load_devices.cache_info().currsize > 0


def all_devices() -> list[cl.Device]:
    """Best first: GPUs, discrete before integrated, then Intel's CPU runtime, the newest PoCL, and simulators."""
    cl = driver.cl

    def rank(device: Any) -> tuple[object, ...]:
        gpu, cpu = (bool(device.type & kind) for kind in (cl.device_type.GPU, cl.device_type.CPU))
        size = not device.host_unified_memory, device.max_compute_units
        return gpu != cpu, gpu, intel.is_runtime(device), *size, _version(device)

    return sorted(_load_devices(), key=rank, reverse=True)


def problem(device: cl.Device) -> str:
    """Why it cannot run kernels, or ""."""
    try:
        open_device(device)
    except DeviceError as error:
        return str(error)
    return ""


def default_device() -> cl.Device:
    devices = all_devices()
    if wish := os.environ.get("PYOPENCL_CTX"):
        try:
            return driver.cl.choose_devices(interactive=False)[0]
        except (driver.cl.Error, RuntimeError, IndexError) as error:
            names = ", ".join(device.name for device in devices) or "none"
            raise DeviceError(f"PYOPENCL_CTX={wish} names no device ({error}); the devices are: {names}") from None
    failures = []
    for device in devices:
        if not (cause := problem(device)):
            return device
        failures.append(f"\n  {cause}")
    if not any(map(is_cpu, devices)):
        failures.append(f"\nInstall your GPU's OpenCL driver, or one for the CPU with: {install_command()}")
    raise DeviceError(f"no OpenCL device can run a kernel.{''.join(failures)}")


def _paths(device: cl.Device, wanted: str | Iterable[str] | None) -> tuple[str, ...]:
    default = "cpu" if is_cpu(device) else "nvidia" if nvidia.is_tested(device) else "gpu"
    wanted = wanted or os.environ.get("CKW_PATHS") or default
    names = [name.strip() for name in (wanted.split(",") if isinstance(wanted, str) else wanted) if name.strip()]
    if unknown := [name for name in names if name not in PATHS]:
        raise ArgumentError(f"{unknown[0]!r} is not a path; the paths are {', '.join(PATHS)}")
    implied = ["gpu"] if {"subgroups", "nvidia"} & set(names) else []
    return tuple(dict.fromkeys([*names, *implied, "portable"]))


def _dot_products(device: cl.Device, x86: frozenset[str]) -> frozenset[str]:
    if x86:
        return frozenset() if intel.is_runtime(device) and intel.is_held_back() else host.dot_products()
    has_khr = "cl_khr_integer_dot_product" in device.extensions.split() and opencl_version(device) >= 3
    return frozenset(["khr"] if has_khr else [])


def describe(device: cl.Device, paths: str | Iterable[str] | None) -> Target:
    chosen = _paths(device, paths)
    on_cpu_path = Target(chosen).path == "cpu"
    opened = open_device(device)  # On every path, and for the user's own queue too: it also mends the driver.
    features = opened.features if on_cpu_path and is_cpu(device) else frozenset()
    x86 = features - {"clang"} if "clang" in features else frozenset()
    native_bytes = 64 if "avx512" in x86 else 32 if "avx2" in x86 else max(16, 4 * device.native_vector_width_float)
    extensions = device.extensions.split()
    subgroups = "subgroups" in chosen and has_subgroups(device)
    target = Target(
        paths=chosen,
        compute_units=compute_units(device),
        max_items=device.max_work_group_size,
        local_bytes=device.local_mem_size,
        vector_bytes=native_bytes if on_cpu_path else 16,
        float64="cl_khr_fp64" in extensions,
        int64_atomics="cl_khr_int64_base_atomics" in extensions,
        images=bool(device.image_support),
        short_ids=not is_cpu(device),
        faulty_builtins=is_pocl(device),
        faulty_barriers=is_pocl(device),
        clang_vectors="clang" in features,
        x86=x86,
        dots=_dot_products(device, x86),
        teams=bool(x86) and is_pocl(device) and sys.platform == "linux",
        lacks_x86_builtins=bool(x86) and intel.is_runtime(device),
        vectorises_items=intel.is_runtime(device),
        bunches_prefetches=intel.is_runtime(device),
        subgroups=subgroups,
        subgroup_shuffle=subgroups and "cl_khr_subgroup_shuffle" in extensions,
    )
    return nvidia.extend(target, device, opened.context) if "nvidia" in chosen else target
