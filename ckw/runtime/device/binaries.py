"""Built programs on disk, for drivers that keep none themselves.

pyopencl's cache would do this, but it fails in a folder that cannot be written, trusts a truncated file, and has a lock
that outlives a process that is killed, as tuning's workers are.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ckw.errors import ArgumentError
from ckw.runtime.device import driver, environment, host

if TYPE_CHECKING:
    import pyopencl as cl

LIMIT_BYTES = 128 * 2**20
_DIGEST_BYTES = hashlib.sha256().digest_size
# The user chooses the cache folder, and may have a `builds` of their own in it.
_NAME = re.compile("[0-9a-f]{64}")


def folder() -> Path:
    return environment.cache_folder() / "builds"


def place_for(device: cl.Device, source: str, options: Sequence[str]) -> Path | None:
    """The file for this build, or None if the driver has a cache of its own or the user wants none."""
    unwanted = os.environ.get("PYOPENCL_NO_CACHE", "").lower() in ("1", "y", "yes", "t", "true", "on")
    if unwanted or driver.cl.characterize.has_src_build_cache(device):
        return None
    settings = sorted(x for x in os.environ.items() if x[0].startswith(("PYOPENCL_BUILD_OPTIONS", "CL_CONFIG_")))
    facts = [source, list(options), settings, device.platform.version, device.name, device.driver_version]
    with contextlib.suppress(OSError):  # Processors of one name may differ, and share a home folder.
        facts.append(sorted(host.features()))
    return folder() / hashlib.sha256(ascii(facts).encode()).hexdigest()


def read(place: Path) -> bytes | None:
    """None unless it is there, and whole."""
    try:
        stored = place.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(place)  # Marks it as used.
    digest, binary = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def write(place: Path, binary: bytes) -> None:
    """A failure costs only a build in the next process, and so does a write that is cut short or raced."""
    with contextlib.suppress(OSError):
        place.parent.mkdir(parents=True, exist_ok=True)
        place.write_bytes(hashlib.sha256(binary).digest() + binary)
        _trim()


def sizes() -> dict[str, int]:
    """The bytes of each stored build by its path, the last used first."""
    found = {}
    with contextlib.suppress(OSError), os.scandir(folder()) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # Another process has deleted it.
                if _NAME.fullmatch(entry.name) and entry.is_file():
                    found[entry.path] = entry.stat()
    return {path: found[path].st_size for path in sorted(found, key=lambda path: -found[path].st_mtime_ns)}


def _trim() -> None:
    total = 0
    for path, size in sizes().items():
        total += size
        if total > LIMIT_BYTES:
            Path(path).unlink(missing_ok=True)


def clear() -> int:
    """Deletes the stored builds, and returns how many."""
    paths = sizes()
    try:
        for path in paths:
            Path(path).unlink(missing_ok=True)
    except OSError as error:
        raise ArgumentError(f"{error.filename} cannot be deleted ({error.strerror})") from None
    return len(paths)
