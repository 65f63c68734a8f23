"""Reaches scattered elements of an array by a few whole vectors and shuffles, where they always lie in one pattern."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ckw.cl.split import lane_stride
from ckw.ir import build
from ckw.ir.evaluate import constant_lanes
from ckw.ir.formulas import LANES, TileArray, open_nodes, rebuilt
from ckw.ir.node import ALONG, Node, index, iota, postorder, symbol
from ckw.ir.ops import Op
from ckw.ir.types import INDEX

_LEAST_LANES_FOR_A_RUN = 4
_MOST_LANES = 5 * LANES


class Run(NamedTuple):
    """Neighbours in an array. `lanes` maps each lane of the access that lies among them to its place there."""

    offset: Node
    lanes: dict[int, int]


def lanes_for_pattern(formula: Node, width: int) -> int | None:
    """A division of the column by three, say, gives the same pattern only every three vectors."""
    divisions = (node for node in open_nodes(formula) if node.op in (Op.FLOORDIV, Op.MOD) and node.type is INDEX)
    divisors = (node.args[1].arg for node in divisions if node.flags & ALONG and node.args[1].op is Op.CONST)
    lanes = LANES * math.lcm(*(each // (each & -each) for each in divisors if each > 0))
    return lanes if LANES < lanes <= _MOST_LANES and width % lanes == 0 else None


def _in_turns(offset: Node, steps: Mapping[Node, int]) -> Node:
    """With each counter spelled as a multiple of its step, which divisions can then be worked out for."""
    new: dict[Node, Node] = {}
    for node in postorder([offset]):
        if node in steps:
            new[node] = build.mul(symbol(node.type, "turn", within=(0, node.hi // steps[node])), index(steps[node]))
        else:
            new[node] = rebuilt(node, tuple(new[each] for each in node.args))
    return new[offset]


def covering_runs(array: TileArray, offset: Node, steps: Mapping[Node, int]) -> list[Run]:
    """None at all if they would be too many. They are aligned, and so lie inside the array if the offsets do."""
    if lane_stride(offset) in (-1, 0, 1) or not array.holds(offset):
        return []
    terms = _in_turns(offset, steps).poly
    moving = {term: value for term, value in terms.items() if any(atom.flags for atom in term)}
    if any(atom.lanes > 1 for term in moving for atom in term):
        return []
    places = constant_lanes(build.from_poly({term: terms[term] for term in terms if term not in moving}), offset.lanes)
    length = math.gcd(LANES, array.length, *moving.values())
    starts: dict[int, dict[int, int]] = {}
    for lane, place in enumerate(places):
        starts.setdefault(place - place % length - places[0], {})[lane] = place % length
    if len(starts) * _LEAST_LANES_FOR_A_RUN > offset.lanes:
        return []
    first = build.take(offset, [0])
    return [Run(build.add(build.add(first, index(start)), iota(length)), lanes) for start, lanes in starts.items()]
