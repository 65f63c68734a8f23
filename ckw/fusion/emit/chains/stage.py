"""Picks a chain's tiles, and its path's writer."""

from __future__ import annotations

from ckw.fusion.emit.chains import cpu, gpu
from ckw.fusion.emit.memory import Memory
from ckw.fusion.lowering.chains.gathering import Chain
from ckw.fusion.lowering.chains.tilings import tiling_of
from ckw.writer.api import KernelWriter


def write_chain(w: KernelWriter, name: str, memory: Memory, chain: Chain) -> None:
    usual, room = chain.tiling, w.choice(f"{name}_room", 1.0, 0.25, 0.5, 2.0)
    other = None if room == 1 else tiling_of(usual.nests, usual.windows, chain.cuts, w.target, room)
    (gpu if w.target.path == "gpu" else cpu).write_chain(w, name, memory, other or usual)
