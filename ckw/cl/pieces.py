"""Cuts a launch that is too large for a GPU into pieces, and has each work-item find its place in the whole.

NVIDIA computes `get_global_id` and offsets in 32 signed bits, and has 65,535 groups at most on the second and third
axes. A piece is told where it starts by its global offset, in one of two ways:

- "items": in work-items, as usual. This serves a grid whose ids all fit in 32 bits.
- "runs": in runs of 65,535 groups. The source then computes its ids from `get_group_id`, in as many bits as they need.

Axes are in OpenCL's order here, the fastest first.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Literal

from ckw.ir.program import Stage
from ckw.ir.statements import Raw, walk

MAX_ITEMS = 2**31 - 1
RUN = 65535
# None if the launch cannot be cut.
Offsets = Literal["items", "runs"] | None
_ASKS_OF_THE_GRID = re.compile(r"get_(global_\w+|group_id|num_groups)")


def most_groups(axis: int, items: int) -> int:
    """The length of a piece, if a group has so many work-items along this axis."""
    return RUN if axis else max(MAX_ITEMS // items // RUN, 1) * RUN


def offsets_of(stage: Stage, has_long_ids: bool) -> Offsets:
    """The author's own C would see the piece, and take it for the whole."""
    texts = (part for each in walk(stage.body) if isinstance(each, Raw) for part in each.parts if isinstance(part, str))
    if any(map(_ASKS_OF_THE_GRID.search, texts)):
        return None
    return "items" if stage.grid and not has_long_ids else "runs"


def is_too_large(whole: Sequence[int], group: Sequence[int]) -> bool:
    pairs = enumerate(zip(whole, group, strict=True))
    return any(size > items * most_groups(axis, items) for axis, (size, items) in pairs)


def pieces(
    whole: Sequence[int], group: Sequence[int], offsets: Offsets
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The global size and the global offset of each."""
    lengths = [items * most_groups(axis, items) for axis, items in enumerate(group)]
    units = [items * RUN if offsets == "runs" else 1 for items in group]
    for start in itertools.product(*map(range, [0] * len(whole), whole, lengths)):
        sizes = (min(length, size - first) for length, size, first in zip(lengths, whole, start, strict=True))
        yield tuple(sizes), tuple(first // unit for first, unit in zip(start, units, strict=True))
