"""Leaves a loop once its iterations change nothing more, as for a pixel that has escaped or a root that is found."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, GraphNode, MapFunction, MicroOp, steps
from ckw.fusion.graph.liveness import Live, is_whole, variables_in
from ckw.fusion.graph.steps import Assign, Block, Branch, Leave, Repeat, Scope, Step
from ckw.fusion.reordering.accesses import is_old, written
from ckw.fusion.reordering.site import Site
from ckw.fusion.reordering.spelling import mentions, replacing

_AND, _OR = (np.logical_and, np.bitwise_and), (np.logical_or, np.bitwise_or)
_MOST_CONDITIONS, _MOST_STEPS = 8, 16


def _folded(node: GraphNode) -> GraphNode:
    """What is plain from a constant operand, and exact."""
    if node.op is not MicroOp.MAP or not any(each.op is MicroOp.CONST for each in node.args):
        return node
    function, (fixed, *others) = node.arg.on_tiles, sorted(node.args, key=lambda each: each.op is not MicroOp.CONST)
    if function is graph.astype:
        return graph.cast(fixed, node.dtype) if fixed.dtype == BOOL else node
    if any(each.dtype != node.dtype for each in node.args):
        return node
    if node.dtype == BOOL and function in (np.logical_not, np.invert):
        return graph.const(not fixed.arg, BOOL)
    if node.dtype == BOOL and function in (*_AND, *_OR):
        return others[0] if bool(fixed.arg) == (function in _AND) else fixed
    return others[0] if function is np.add and node.dtype.kind in "iu" and not fixed.arg else node


def _does_nothing(body: list[Assign], known: dict[GraphNode, GraphNode], private: Live) -> bool:
    """Whether the steps leave all but the private variables as they are, if some values are these constants."""
    for step in body:
        new = dict(known)
        for node in graph.postorder([step.values], known):
            new[node] = _folded(graph.rebuild(node, new))
        value = new[step.values]
        if step.target not in private:
            if not is_old(value, step) and known.get(step.target) is not value:
                return False
            continue
        is_steady = value.op is MicroOp.CONST or (value.op is MicroOp.INPUT and value not in private)
        known = {node: each for node, each in known.items() if step.target not in variables_in([node])}
        known |= {step.target: value} if is_steady and is_whole(step) else {}
    return True


def _tests(body: list[Assign], at: int, loop: Repeat, private: Live) -> Iterator[GraphNode]:
    """Conditions that can be tested before this step, and whose answers do not depend on the counter."""
    nodes = graph.postorder([each.values for each in body[at:]])
    flags = [x for x in nodes if x.op is MicroOp.INPUT and x.dtype == BOOL and not x.shape]
    conditions = [*flags, *(x.args[0] for x in nodes if x.op is MicroOp.SELECT and not x.args[0].shape)]
    before, unset = [node for each in body[:at] for node in steps.graphs(each)], private - written(tuple(body[:at]))
    for condition in [*dict.fromkeys(conditions)][:_MOST_CONDITIONS]:
        behind = [size for node in graph.postorder([*before, condition]) for size in (*node.indices, *node.shape)]
        if not mentions(behind, [loop.counter]) and unset.isdisjoint(variables_in([condition])):
            yield condition


def _knowing(body: list[Assign], condition: GraphNode, value: GraphNode) -> Iterator[Step]:
    """With the value in place of the condition, until what that reads is written."""
    known = {condition: value}
    for step in body:
        yield replace(step, values=replacing(step.values, known))
        known = {} if step.target in variables_in([condition]) else known


def settled(loop: Step, site: Site) -> Block:
    """For a body that only assigns numbers. Once the test stops it, it would have in every later iteration too."""
    if not isinstance(loop, Repeat) or loop.private is not None or loop.count is None:
        return (loop,)
    body = [each for each in loop.body if isinstance(each, Assign) and not each.values.shape]
    if len(body) < len(loop.body) or len(body) > _MOST_STEPS:
        return (loop,)
    private = site.private(loop)
    first = next((at for at, each in enumerate(body) if each.target not in private), -1)
    for at, stops in itertools.product(range(first + 1), (False, True)):
        for condition in _tests(body, at, loop, private):
            if _does_nothing(body[at:], {condition: graph.const(stops, BOOL)}, private):
                done = condition if stops else graph.apply(MapFunction(np.logical_not), BOOL, condition)
                rest, label = _knowing(body[at:], condition, graph.const(not stops, BOOL)), site.supply.label()
                tested: Block = (*body[:at], Branch(done, (Leave(label),)), *rest)
                return (Scope(label, (replace(loop, body=tested),)),)
    return (loop,)
