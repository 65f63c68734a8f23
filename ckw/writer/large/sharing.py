"""Lets large tiles that are never alive together share an array, where they would otherwise take much memory."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from ckw.ir.formulas import TileArray
from ckw.ir.statements import Block, is_over_tile, mapped, reads, writes
from ckw.writer.large.sites import Site, Sites

# Up to here each keeps its own array, and so its name.
MOST_UNSHARED_BYTES = 2**17
# A smaller one may end up in registers, if it is left alone.
LEAST_SHARED_BYTES = 2**13


def _lifetimes(body: Block) -> dict[TileArray, tuple[int, int]]:
    """An array is written whole before it is read, each time that the block around all its uses is entered."""
    sites = Sites(body, frozenset()).of
    tile_loops = {site for each, site in sites.items() if is_over_tile(each)}
    ends: dict[TileArray, tuple[Site, Site]] = {}
    for statement, site in sites.items():
        while site.nest.parent in tile_loops:
            site = site.outer
        for array in (each for each in (*reads(statement), *writes(statement)) if isinstance(each, TileArray)):
            ends[array] = ends.get(array, (site,))[0], site
    lifetimes = {}
    for array, (first, last) in ends.items():
        lifetimes[array] = first.time, last.before_loops(first.nest.depth).next.time
    return lifetimes


def share_arrays(body: Block, copies: int) -> Block:
    """`copies` is how many work-items keep their arrays side by side."""
    lifetimes = _lifetimes(body)
    if copies * sum(array.bytes for array in lifetimes) <= MOST_UNSHARED_BYTES:
        return body
    free_from: dict[object, dict[TileArray, int]] = defaultdict(dict)
    hosts: dict[object, TileArray] = {}
    for array, (start, end) in lifetimes.items():
        if copies * array.bytes >= LEAST_SHARED_BYTES:
            alike = free_from[array.type, array.bytes]
            hosts[array] = host = next((each for each, time in alike.items() if time <= start), array)
            alike[host] = end

    def place(part: Any) -> Any:
        return replace(part, buffer=hosts.get(part.buffer, part.buffer))

    shared: Block = mapped(body, lambda node: node, place)
    return shared
