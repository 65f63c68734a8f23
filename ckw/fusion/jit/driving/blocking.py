"""Decides how many rounds of a time loop to do in each pass over memory."""

from __future__ import annotations

import functools
import math
from typing import Any

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, liveness, steps
from ckw.fusion.graph.computation import Computation
from ckw.fusion.graph.shapes import c_strides
from ckw.fusion.graph.steps import Assign, Block, Repeat, Step
from ckw.fusion.jit.driving.costs import Costs
from ckw.fusion.jit.driving.numbers import Host
from ckw.fusion.jit.driving.typical import typical_sizes
from ckw.fusion.lowering.assigns import lower_together
from ckw.fusion.lowering.chains.gathering import Chain
from ckw.fusion.lowering.chains.producers import LEAST_ELEMENTS
from ckw.fusion.lowering.nests import Allocation, Place, typical
from ckw.fusion.reordering.rounds import in_blocks
from ckw.fusion.reordering.site import Site, attempt, inside_out, rewritten
from ckw.ir import sizes
from ckw.ir.sizes import Symbol
from ckw.writer.api import Target

# Each is even, so that arrays which trade places end where they began.
_ROUNDS = (8, 4, 2)
_LEAST_BLOCKS = 3
# In the rounds of a block. The time of a build grows with them.
_MOST_NODES, _MOST_SWEEPS = 640, 12
# Arrays that take less come from the last cache about as fast as they are computed. A block must then add no work.
_LEAST_BYTES, _MOST_CACHED_SWEEPS = 2**24, 4


def _usual(name: str, default: Any, *others: Any) -> Any:
    return default


def _place(node: GraphNode) -> Place:
    span = 1 + sum((size - 1) * abs(stride) for size, stride in zip(node.shape, node.arg.strides, strict=True))
    return Place(Allocation("variable", node.dtype, span), node.shape, node.arg.strides)


def _is_one_pass(loop: Repeat, target: Target, most: float) -> bool:
    """Whether one chain of at most so many nests does all its large work."""
    computed = [each for each in loop.body[: len(loop.body) // 2] if isinstance(each, Assign)]
    places = {each: _place(each) for each in liveness.variables_in(step.values for step in computed)}
    nests = lower_together([(x.values, _place(x.target)) for x in computed], places, "t", target, _usual)
    large = [x for x in nests if isinstance(x, Chain) or 4 * x.height * x.length >= LEAST_ELEMENTS]
    return len(large) == 1 and isinstance(large[0], Chain) and len(large[0].tiling.nests) <= most


def _blocked(loop: Step, site: Site, target: Target, costs: Costs, known: dict[Symbol, int]) -> Block:
    if not isinstance(loop, Repeat) or loop.count is None or not all(isinstance(x, Assign) for x in loop.body):
        return (loop,)
    written = [node for step in loop.body for node in steps.targets(step)]
    nodes = graph.postorder([node for step in loop.body for node in steps.graphs(step)])
    if not {*sizes.symbols(size for x in (*written, *nodes) for size in x.shape)} <= {*site.supply.symbols}:
        return (loop,)
    largest = max(written, key=lambda each: typical(each.size), default=None)
    if largest is None or typical(largest.size) < LEAST_ELEMENTS or largest.arg.strides != c_strides(largest.shape):
        return (loop,)
    arrays = {node for node in nodes if node.op is MicroOp.INPUT} & liveness.before(loop, site.live, site.exits)
    is_cached = sum(typical(each.size) * each.dtype.itemsize for each in arrays) < _LEAST_BYTES
    values = [node for step in loop.body for node in steps.graphs(step) if node.op is not MicroOp.INPUT]
    sweeps = sum(2 * typical(each.size) > typical(largest.size) for each in values)
    for count in _ROUNDS:
        if count * len(nodes) > _MOST_NODES or count * sweeps > (_MOST_CACHED_SWEEPS if is_cached else _MOST_SWEEPS):
            continue
        if not (made := attempt(in_blocks, loop, site, count)):
            continue
        # The trial's guards are not kept, since the steps are right for any sizes.
        with sizes.Assumptions(sizes.current().examples | known | typical_sizes(made)):
            pays = sizes.example(loop.count) >= _LEAST_BLOCKS * count and costs.is_worth_driving(made[0])
            if pays and _is_one_pass(made[0], target, count * sweeps if is_cached else math.inf):
                return made
    return (loop,)


def in_time_blocks(work: Computation, target: Target) -> Computation:
    """For sizes like the current examples."""
    costs, known = Costs(target, Host(work)), typical_sizes(work.steps)
    return rewritten(work, inside_out(functools.partial(_blocked, target=target, costs=costs, known=known)))
