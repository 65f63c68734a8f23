"""Drivers take their settings from environment variables, mostly as they load. Those are set for just that long."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import platformdirs

from ckw.errors import ArgumentError

_NVIDIA_LIBRARY = "libnvidia-opencl.so.1"
_VENDORS = Path("/etc/OpenCL/vendors")
# Older and newer PoCLs' names for the number of threads.
_POCL_THREADS = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked child.
        shutil.rmtree(folder, ignore_errors=True)


def writable_caches() -> contextlib.AbstractContextManager[None]:
    """For importing pyopencl. It and PoCL need a cache folder, so they get a temporary one if need be."""
    try:
        folder = platformdirs.user_cache_path()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        if (temporary := os.environ.get("POCL_CACHE_DIR")) is None:  # It stays set, so that child processes share it.
            temporary = os.environ["POCL_CACHE_DIR"] = tempfile.mkdtemp(prefix="ckw-")
            atexit.register(_remove, temporary, os.getpid())
        return _variables({"XDG_CACHE_HOME": temporary})
    return contextlib.nullcontext()


def _threads() -> dict[str, str]:
    if cap := os.environ.get("CKW_THREADS"):
        if not cap.isdecimal() or not int(cap):
            raise ArgumentError(f"CKW_THREADS must be a positive integer, but is {cap!r}")
        return dict.fromkeys(_POCL_THREADS, str(min(int(cap), os.cpu_count() or 1)))
    # Left to itself, Linux wakes PoCL's threads on one core, and a kernel under half a millisecond runs serially.
    # PoCL pins thread i to core i whatever the process is allowed, so it may only if the process has every core.
    has_all = hasattr(os, "sched_getaffinity") and os.sched_getaffinity(0) == set(range(os.cpu_count() or 0))
    return {"POCL_AFFINITY": "1"} if has_all and os.environ.keys().isdisjoint(("POCL_AFFINITY", *_POCL_THREADS)) else {}


def keep_loads_before_barriers() -> None:
    """PoCL 7 may repeat a load after a barrier, when the memory has changed. It reads this whenever it compiles."""
    os.environ.setdefault("POCL_PREGION_VALUE_REMAT", "0")


def _nvidia_is_unlisted() -> bool:
    """Containers mount NVIDIA's library without the ICD file that would tell OpenCL's loader of it."""
    if sys.platform != "linux" or "OCL_ICD_VENDORS" in os.environ:
        return False
    try:
        ctypes.CDLL(_NVIDIA_LIBRARY)
        return not any(b"libnvidia-opencl" in path.read_bytes() for path in _VENDORS.glob("*.icd"))
    except OSError:
        return False


@contextlib.contextmanager
def loading_drivers() -> Iterator[None]:
    """For a process's first OpenCL calls."""
    with contextlib.ExitStack() as stack:
        values = _threads()
        if _nvidia_is_unlisted():
            folder = values["OCL_ICD_VENDORS"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="ckw-"))
            for path in _VENDORS.glob("*.icd"):
                shutil.copy(path, folder)
            Path(folder, "ckw-nvidia.icd").write_text(f"{_NVIDIA_LIBRARY}\n")
        stack.enter_context(_variables(values))
        yield
