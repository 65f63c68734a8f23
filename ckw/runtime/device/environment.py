"""Drivers take their settings from environment variables, mostly as they load. Those are set for just that long."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import platformdirs

from ckw.errors import ArgumentError
from ckw.runtime.device import host, intel

_NVIDIA_LIBRARY = "libnvidia-opencl.so.1"
_VENDORS = Path("/etc/OpenCL/vendors")
# Older and newer PoCLs' names for the number of threads.
_POCL_THREADS = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")
_INTEL_THREADS = ("CL_CONFIG_CPU_TBB_NUM_WORKERS", "SYCL_CPU_NUM_CUS", "DPCPP_CPU_NUM_CUS")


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


def cache_folder(given: str | os.PathLike[str] | None = None) -> Path:
    folder = given or os.environ.get("CKW_CACHE_DIR") or platformdirs.user_cache_dir("ckw")
    return Path(folder).expanduser().absolute()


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


def _thread_limit(names: Sequence[str]) -> int | None:
    """For a driver with these variables. None if it may have every CPU, or if the user has told it otherwise."""
    usable = host.usable_cpus()
    if cap := os.environ.get("CKW_THREADS"):
        if not cap.isdecimal() or not int(cap):
            raise ArgumentError(f"CKW_THREADS must be a positive integer, but is {cap!r}")
        return min(int(cap), usable)
    return usable if usable < (os.cpu_count() or 1) and os.environ.keys().isdisjoint(names) else None


def _pocl_threads() -> dict[str, str]:
    if limit := _thread_limit(_POCL_THREADS):
        return dict.fromkeys(_POCL_THREADS, str(limit))
    # Left to itself, Linux wakes PoCL's threads on one core, and a kernel under half a millisecond runs serially.
    # PoCL pins thread i to core i whatever the process is allowed, so it may only if the process has every core.
    has_all = hasattr(os, "sched_getaffinity") and os.sched_getaffinity(0) == set(range(os.cpu_count() or 0))
    return {"POCL_AFFINITY": "1"} if has_all and os.environ.keys().isdisjoint(("POCL_AFFINITY", *_POCL_THREADS)) else {}


@functools.cache
def intel_threads() -> int | None:
    """The limit for Intel's runtime, which takes it once. Its count of compute units does not always follow."""
    return _thread_limit(_INTEL_THREADS)


def starting_intel() -> contextlib.AbstractContextManager[None]:
    """Intel's runtime starts its threads with the first context."""
    return _variables(dict.fromkeys(_INTEL_THREADS, str(limit)) if (limit := intel_threads()) else {})


def mend_pocl_7() -> None:
    """Turns off two of its optimisations. It reads these whenever it compiles."""
    # It may repeat a load after a barrier, when the memory has changed.
    os.environ.setdefault("POCL_PREGION_VALUE_REMAT", "0")
    # It adds barriers to loops, and in a group of one item may then run what comes before them twice.
    os.environ.setdefault("POCL_FORCE_PARALLEL_OUTER_LOOP", "0")


def _nvidia_library() -> str | None:
    """Containers mount it without the ICD file that would tell OpenCL's loader of it."""
    try:
        ctypes.CDLL(_NVIDIA_LIBRARY)
    except OSError:
        return None
    return _NVIDIA_LIBRARY


def _listed_libraries() -> Iterator[str]:
    """Those that the loader finds by itself. conda's looks in the environment's folder."""
    given = os.environ.get("OPENCL_VENDOR_PATH")
    for folder in [Path(given)] if given else [_VENDORS, Path(sys.prefix, "etc/OpenCL/vendors")]:
        for path in sorted(folder.glob("*.icd")):
            with contextlib.suppress(OSError):
                library = os.fsdecode(path.read_bytes()).strip()
                if not os.path.isabs(library) or os.path.exists(library):
                    yield library


def _libraries_to_load() -> list[str]:
    """Every driver, if there is one that the loader would miss. A user who has named the drivers gets only those."""
    if sys.platform != "linux" or os.environ.get("OCL_ICD_VENDORS"):
        return []
    found = {"libnvidia-opencl": _nvidia_library(), intel.LIBRARY: intel.installed_library()}
    listed = list(dict.fromkeys(_listed_libraries()))
    missed = [library for name, library in found.items() if library and not any(name in each for each in listed)]
    return missed and listed + missed


@contextlib.contextmanager
def loading_drivers() -> Iterator[None]:
    """For a process's first OpenCL calls."""
    with contextlib.ExitStack() as stack:
        values = _pocl_threads()
        if libraries := _libraries_to_load():
            folder = values["OCL_ICD_VENDORS"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="ckw-"))
            for number, library in enumerate(libraries):
                Path(folder, f"{number:03}.icd").write_bytes(os.fsencode(f"{library}\n"))
        stack.enter_context(_variables(values))
        yield
