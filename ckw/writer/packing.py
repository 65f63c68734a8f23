"""Moves the chosen elements of a tile side by side, for `store_packed`."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from ckw.cl.split import chunks
from ckw.cl.target import Target
from ckw.ir import across, build
from ckw.ir.types import INDEX, UNSIGNED
from ckw.writer.tile import Tile


def packed_runs(tile: Tile, mask: Tile, target: Target) -> Iterator[tuple[Tile, Tile, Tile]]:
    """Pieces of one row: each has its chosen elements first, a mask of those, and their count.

    Without an instruction for it, the pieces are single elements.
    """
    size = tile.type.size
    most = min(target.vector_width(np.uint32), target.vector_bytes // size) if "avx2" in target.x86 and size <= 8 else 1
    for run in chunks(tile.width, most):
        piece, chosen = tile[run.start : run.stop], build.take(mask.row(0), run)
        count = across.count_lanes(chosen, len(run))
        if len(run) == 1 or chosen.lanes == 1:
            wanted = Tile([chosen], piece.shape)
        else:
            bits = across.compress(chosen, piece.view(UNSIGNED[size].dtype).row(0), len(run))
            piece = Tile([bits], piece.shape).view(tile.dtype)
            wanted = Tile([count], ()) > np.arange(len(run), dtype=np.int32)
        yield piece, wanted, Tile([build.cast(count, INDEX)], ())


def count_true(mask: Tile, lanes: int) -> Tile:
    """`mask.sum()` of one row, by counting the bits of so many lanes at a time."""
    counts = [across.count_lanes(build.take(mask.row(0), run), len(run)) for run in chunks(mask.width, lanes)]
    return Tile([functools.reduce(build.add, [build.cast(each, INDEX) for each in counts])], ())
