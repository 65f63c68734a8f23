"""Gives a loop that keeps going down the columns of a matrix, as coordinate descent does, a transposed copy to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, steps
from ckw.fusion.graph.indices import axes
from ckw.fusion.graph.steps import Assign, Block, Branch, Repeat, Step
from ckw.fusion.lowering import ranges
from ckw.fusion.reordering.accesses import viewed, written
from ckw.fusion.reordering.independence import escapes
from ckw.fusion.reordering.site import Site, with_inner
from ckw.fusion.reordering.spelling import everywhere, mapped, replacing
from ckw.fusion.reordering.work import trips
from ckw.ir.sizes import example, is_local

# The copy pays if each element is read so many times, in columns of this length.
_LEAST_REUSE, _LEAST_LENGTH = 2, 32


def _is_independent(step: Step) -> bool:
    """Its iterations may be the lanes of a vector, which then reads along a row."""
    return isinstance(step, Repeat) and step.private is not None


def _columns(step: Step) -> Iterator[tuple[GraphNode, GraphNode]]:
    """The runs down a column that it reads itself, each with its matrix."""
    for node in graph.postorder(steps.graphs(step)):
        matrix, at = viewed(node) if node.ndim == 1 else (node, ())
        if matrix.op is MicroOp.INPUT and len(at) == 2 and at[0].linear and at[0].vars and not at[1].vars:
            yield node, matrix


def _count_reads(block: Block, times: int, reads: Counter[GraphNode]) -> None:
    """Adds the elements that it is all but sure to read down each matrix."""
    for step in block:
        for column, matrix in _columns(step):
            (down, across), length = (abs(example(each)) for each in matrix.arg.strides), example(column.size)
            if down > across and length >= _LEAST_LENGTH and not any(map(is_local, matrix.shape)):
                reads[matrix] += times * length
        if steps.blocks(step) and not isinstance(step, Branch) and not _is_independent(step):
            rounds = 1 if not isinstance(step, Repeat) else min(trips(step), 2) if escapes(step.body) else trips(step)
            with ranges.inside(step):
                _count_reads(steps.blocks(step)[0], times * rounds, reads)
        ranges.passed(step)


def _with_copies(loop: Repeat, site: Site) -> Block:
    reads, changed = Counter[GraphNode](), written(loop.body)
    _count_reads((loop,), 1, reads)
    wanted = (x for x, count in reads.items() if x not in changed and count >= _LEAST_REUSE * example(x.size))
    copies = {x: site.supply.variable(x.dtype, x.shape[::-1]) for x in wanted}

    def reading_copies(step: Step) -> Step:
        rows = {
            column: graph.reindex(copies[matrix], column.shape, viewed(column)[1][::-1])
            for column, matrix in _columns(step)
            if matrix in copies
        }
        return mapped(step, lambda root: replacing(root, rows))

    fills = (Assign(copy, graph.reindex(x, copy.shape, axes(copy.shape)[::-1])) for x, copy in copies.items())
    return (*fills, *everywhere((loop,), reading_copies)) if copies else (loop,)


def turned(block: Block, site: Site) -> Block:
    made: list[Step] = []
    for step, here in site.along(block):
        if _is_independent(step):
            made.append(step)
        else:
            *fills, step = _with_copies(step, here) if isinstance(step, Repeat) else (step,)
            made += *fills, with_inner(step, here, turned)
    return tuple(made)
