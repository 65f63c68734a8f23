"""What Linux says of this machine's processor, and of how much of it the process may use."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC = Path("/proc")


def features() -> set[str]:
    """The processor's, as Linux spells them. Raises OSError if there is no /proc."""
    flags = re.search(r"^flags\s*:(.*)", (PROC / "cpuinfo").read_text("latin-1"), re.MULTILINE)
    return set(flags[1].split()) if flags else set()


def dot_products() -> frozenset[str]:
    """`Target.dots`."""
    try:
        return frozenset(features() & {"avx_vnni", "avx512_vnni", "avx512_bf16"})
    except OSError:
        return frozenset()


def _lines(name: str) -> list[str]:
    try:
        return os.fsdecode((PROC / "self" / name).read_bytes()).splitlines()
    except OSError:
        return []


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def _control_groups() -> Iterator[Path]:
    """The folders of the groups that may limit this process's CPU time: its own, and those above as far as it sees."""
    members = [line.split(":", 2) for line in _lines("cgroup")]
    own = {controller: PurePosixPath(path) for _, names, path in members for controller in names.split(",")}
    for line in _lines("mountinfo"):
        mount, _, system = (part.split(" ") for part in line.partition(" - "))
        is_first_version = system[0] == "cgroup" and "cpu" in system[-1].split(",")
        group = own.get("cpu") if is_first_version else own.get("") if system[0] == "cgroup2" else None
        if group is not None:
            root, folder = _unescaped(mount[3]), _unescaped(mount[4])
            inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            if ".." not in inside.parts:  # Else the process was moved out of all that it sees.
                yield from (Path(folder, each) for each in (inside, *inside.parents))


def _quotas() -> Iterator[int]:
    """In whole CPUs. A thread more would have them all stopped for a part of each period."""
    for folder in _control_groups():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # It is of the other version, or has "max" for no limit.
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if min(quota, period) > 0:
                    yield max(1, quota // period)


def usable_cpus() -> int:
    """How many threads can run at once, given the process's affinity and any quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas()])
