"""Turns on wgmma in the PTX text that NVIDIA's driver returns as a program's binary."""

from __future__ import annotations

_DORMANT = "//sm_90a "


def needs_retargeting(source: str) -> bool:
    return f'"{_DORMANT}wgmma.' in source


def retarget(ptx: bytes) -> bytes:
    """The counterpart of `templates/gpu/wgmma.cl.j2`. Without this, such a kernel traps."""
    ptx = ptx.replace(b"trap; //sm_90\n", b"\n").replace(_DORMANT.encode(), b"")
    return ptx.replace(b".target sm_90", b".target sm_90a")
