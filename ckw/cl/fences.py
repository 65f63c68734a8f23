"""Memory fences, and which barriers need more than a local one, as that is dear on a GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ckw.errors import Location
from ckw.ir.statements import (
    Barrier,
    Block,
    Buffer,
    Forever,
    Intrinsic,
    Loop,
    Raw,
    Statement,
    blocks,
    reads,
    walk,
    writes,
)  # fmt: skip


def global_fences(body: Block) -> set[Barrier]:
    """Those with a write to a global tensor or image on one side, and any access to it on the other.

    Tensors need not be compared with each other: a launch copies arguments that overlap a written one, unless the
    kernel is a plain grid, which has no barriers.
    """
    steps = list(_steps(body))
    barriers = [(at, each) for at, step in enumerate(steps) for each in step if isinstance(each, Barrier)]
    if any(isinstance(each, Raw) and not isinstance(each, Intrinsic) for each in walk(body)):
        return {each for _, each in barriers}  # The author's C may reach any memory.
    used: dict[Buffer, list[int]] = defaultdict(list)
    written: dict[Buffer, list[int]] = defaultdict(list)
    for at, step in enumerate(steps):
        for statement in step:
            for place in (*reads(statement), *writes(statement)):
                if isinstance(place, Buffer) and place.space in ("global", "image"):
                    used[place].append(at)
                    if place in writes(statement):
                        written[place].append(at)
    spans = [span for x, at in written.items() for span in ((at[0], used[x][-1]), (used[x][0], at[-1]))]
    return {each for at, each in barriers if any(first <= at <= last for first, last in spans)}


def memory_fence() -> Raw:
    """Keeps one work-item's accesses in order, and waits for no other."""
    return Raw(("mem_fence(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",), Location.here())


def needs_proxy_fences(body: Block) -> bool:
    """`wgmma` reads local memory by a way of its own, which a barrier alone does not bring up to date."""
    return any(isinstance(each, Intrinsic) and each.helper == "wgmma" for each in walk(body))


def _steps(block: Block) -> Iterator[list[Statement]]:
    """The statements in the order in which they run. A loop is one step, since each part of it follows every other."""
    for statement in block:
        if isinstance(statement, Loop | Forever):
            yield list(walk(statement.body))
        else:
            yield [statement]
            for inner in blocks(statement):
                yield from _steps(inner)
