"""Work that treats all rows alike, restated for a fixed number of them so that one kernel serves any number.

A row is what the first few axes of an array pick. The restatement starts from a real trace, and keeps everything
that Python worked out from the sizes. So two calls get equal restatements only if they do the same to each row.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckw.fusion import graph
from ckw.fusion.graph import Node, Op, Shape
from ckw.fusion.graph.indices import as_index, axes, axis_vars
from ckw.fusion.jit.program import Job
from ckw.fusion.lowering.nests import Allocation, Place
from ckw.ir.powers import power_of_two_below
from ckw.runtime.values.arguments import c_strides

# The axes of a node that pick a row, in the order of the arrays' own. Those of size 1 are left out.
Axes = tuple[int, ...]

# The fewest elements of a batch. Below this, vectors and cache lines are wasted at its ends.
_LEAST_ELEMENTS = 2**12
# How often a batch should use each shared element, to hide the time that fetching it takes.
_ENOUGH_USES = 48


class MixedRowsError(Exception):
    """Says how the work tells rows apart, or combines them."""


def _through_reindex(node: Node, over: Axes) -> Axes:
    picking = [axis_vars(node.shape)[axis] for axis in over]
    source = node.args[0].shape
    users = [axis for axis, at in enumerate(node.indices) if not at.vars.isdisjoint(picking)]
    found = {node.indices[axis]: axis for axis in users}
    own = tuple(found.get(as_index(var), -1) for var in picking) if users else ()
    if sorted(own) != users or any(source[axis] != var.size for axis, var in zip(own, picking, strict=False)):
        raise MixedRowsError("it slices, reorders or reshapes those axes")
    return own


def _operands(node: Node, over: Axes) -> Iterator[tuple[Node, Axes]]:
    if node.op is Op.CALL:  # Its definition says what becomes of its inputs.
        yield node.args[0], over
    elif not over:
        yield from ((each, ()) for each in node.args)
    elif node.op is Op.REDUCE:
        yield node.args[0], tuple(graph.kept(node)[axis] for axis in over)
    elif node.op is Op.REINDEX:
        yield node.args[0], _through_reindex(node, over)
        yield from ((each, over) for each in node.args[1:])
    elif node.op is Op.SCATTER or any(axis_vars(node.shape)[x] in at.vars for at in node.indices for x in over):
        raise MixedRowsError("it uses a row's position, or adds into other rows")
    else:
        yield from ((each, over if each.shape else ()) for each in node.args)


@dataclass(frozen=True)
class RowWise:
    """A job whose results have `lead` as their first axes, and in which no row depends on another."""

    job: Job
    lead: Shape
    picked_by: dict[Node, Axes]

    @property
    def rows(self) -> int:
        return math.prod(self.lead)

    @functools.cached_property
    def slots(self) -> list[int]:
        """The kernel's tensors that have rows."""
        inputs = [place for node, place in self.job.inputs.items() if self.picked_by.get(node)]
        places = [*inputs, *(place for _, place in self.job.results)]
        return sorted(place.buffer.slot for place in places if place.buffer.slot is not None)

    def batch_size(self, rows: int) -> int:
        """One of a few sizes, so that few kernels serve all counts, and the last batch's padding is a small share.

        A batch grows only to pay for reading what all rows share, such as weights.
        """
        arrays = [*self.job.inputs, *(node for node, _ in self.job.results)]
        row = max(each.size for each in arrays if self.picked_by.get(each)) // self.rows
        shared = max((each.size for each in arrays if not self.picked_by.get(each)), default=0)
        size = power_of_two_below(_LEAST_ELEMENTS // row)
        work = max(node.size for node, over in self.picked_by.items() if over) // self.rows
        while 16 * size <= rows and size * row < shared and size * work < _ENOUGH_USES * shared:
            size *= 4
        return size

    def batch(self, size: int) -> Job:
        """The job for this many rows."""
        lead = (*[1] * (len(self.lead) - 1), size)
        sizes = [new for new, old in zip(lead, self.lead, strict=True) if old > 1]
        new: dict[Node, Node] = {}
        for node in graph.postorder([*self.job.inputs, *self.job.roots]):
            changes = dict(zip(self.picked_by.get(node, ()), sizes, strict=False))
            shape = tuple(changes.get(axis, each) for axis, each in enumerate(node.shape))
            if node.op is Op.INPUT and changes:
                new[node] = graph.make(Op.INPUT, node.dtype, shape, arg=replace(node.arg, strides=c_strides(shape)))
            else:
                values = dict(zip(axis_vars(node.shape), axes(shape), strict=True))
                new[node] = graph.rebuild(node, new, values if changes else None, shape)

        buffers: dict[Allocation, Allocation] = {}

        def placed(node: Node, place: Place) -> tuple[Node, Place]:
            if not self.picked_by.get(node):
                return new[node], place
            row = place.buffer.span // self.rows
            strides = (*[size * row] * (len(lead) - 1), row, *place.strides[len(lead) :])
            buffer = buffers.setdefault(place.buffer, replace(place.buffer, span=size * row))
            return new[node], Place(buffer, new[node].shape, strides, place.offset)

        return replace(
            self.job,
            inputs=dict(placed(*each) for each in self.job.inputs.items()),
            results=[placed(*each) for each in self.job.results],
            updates=[placed(*each) for each in self.job.updates],
        )


def analyse(job: Job, lead: Shape) -> RowWise:
    first = tuple(axis for axis, size in enumerate(lead) if size > 1)
    picked_by: dict[Node, Axes] = {}

    def settle(node: Node, over: Axes) -> None:
        if picked_by.setdefault(node, over) != over:
            raise MixedRowsError("a row of its result depends on other rows")

    if not job.roots:
        raise MixedRowsError("it computes nothing")
    updated = {place.buffer for _, place in job.updates}
    for node, place in (*job.results, *job.updates, *(x for x in job.inputs.items() if x[1].buffer in updated)):
        if node.shape[: len(lead)] != lead or (place.buffer not in updated and place.strides != c_strides(node.shape)):
            raise MixedRowsError("what it writes does not start with those axes, in C order")
        settle(node, first)
    for node in reversed(graph.postorder(job.roots)):
        for operand, over in _operands(node, picked_by.setdefault(node, ())):
            settle(operand, over)
    for node, place in job.inputs.items():
        whole = picked_by[node] == first and node.shape[: len(lead)] == lead and place.strides == c_strides(node.shape)
        if picked_by[node] and not whole:
            raise MixedRowsError(f"'{place.buffer.name}' does not start with those axes, in C order")
    return RowWise(job, lead, picked_by)


def row_wise(job: Job) -> RowWise | None:
    """The job with as many axes picking a row as it allows, or None if it allows none."""
    shape = job.roots[0].shape if job.roots else ()
    for count in range(len(shape), 0, -1):
        if shape[count - 1] > 1:
            with contextlib.suppress(MixedRowsError):
                return analyse(job, shape[:count])
    return None
