"""Lowers one `Assign` to nests: in place if no element is read after it is written, and else by way of copies."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, layouts
from ckw.fusion.graph.indices import Index, LoopVar, as_index, axes
from ckw.fusion.graph.liveness import is_whole
from ckw.fusion.graph.scatters import chain
from ckw.fusion.graph.shapes import c_strides
from ckw.fusion.graph.steps import Assign
from ckw.fusion.lowering import loops
from ckw.fusion.lowering.chains.gathering import with_chains
from ckw.fusion.lowering.chains.producers import Producers
from ckw.fusion.lowering.lower import loops_over, plain_nest
from ckw.fusion.lowering.nests import Nest, Place, Write
from ckw.fusion.lowering.partition import Coordinates
from ckw.fusion.lowering.schedule import Choose
from ckw.fusion.lowering.stored import store
from ckw.ir.sizes import prefer
from ckw.writer.api import Target

Places = Mapping[GraphNode, Place]


def _never_equal(a: Index, b: Index) -> bool:
    """Each has values of its own for the loop variables."""
    if not (gap := a - b).vars and not (a.vars or b.vars):
        return not gap.data and (prefer(gap.lo - 1) or prefer(-1 - gap.hi))
    if a.data or b.data:
        return False
    steps = [step for step in (*a.terms.values(), *b.terms.values()) if isinstance(step, int)]
    if len(steps) == len(a.terms) + len(b.terms) and isinstance(rest := gap.constant % math.gcd(*steps), int) and rest:
        return True
    return prefer(a.lo - b.hi - 1) or prefer(b.lo - a.hi - 1)


def _is_harmless(read: Coordinates, written: Coordinates) -> bool:
    """Whether the only write that can change what an element reads is its own."""
    pairs = list(zip(read, written, strict=True))
    pinned = {var for a, b in pairs if a == b and len(a.vars) == 1 for var in a.vars if a.slope(var)}
    if read == written or all(each.vars <= pinned for each in written):
        return True
    return any(_never_equal(a, b) for a, b in pairs if a != b)


def set_aside(value: GraphNode, rows: Sequence[LoopVar], name: str) -> tuple[Nest, GraphNode]:
    """A nest that stores the value wherever it differs, and its load from there."""
    own = [var for var in rows if var in value.vars]
    place, at = Place.new(name, value.dtype, tuple(var.size for var in own)), [*map(as_index, own)]
    return plain_nest(own, [], Write(place.buffer, place.address(at), value)), place.load(at)


def scatters_in_place(step: Assign) -> bool:
    """Whether it only scatters into its target."""
    return is_whole(step) and step.values.op is MicroOp.SCATTER and chain(step.values)[0] is step.target


def lower_new(values: GraphNode, place: Place, places: Places, stem: str) -> list[Nest]:
    """For memory that the values do not read."""
    stored = store(places, [values], [place], stem=stem)
    return stored.nests + ([] if stored.places[values] is place else [stored.maker().copy(values, place)])


def lower_together(
    wanted: Sequence[tuple[GraphNode, Place]], places: Places, stem: str, target: Target, choose: Choose
) -> list[Nest]:
    """`lower_new` for several values at once, which may then be one stencil chain."""
    roots, homes = zip(*wanted, strict=True)

    def lower(producers: Producers | None) -> list[Nest]:
        stored = store(places, roots, homes, stem=stem, producers=producers)
        return stored.nests + [stored.maker().copy(x, place) for x, place in wanted if stored.places[x] is not place]

    return with_chains(lower, target, choose, [place.buffer for place in homes])[0]


def lower_scalar(node: GraphNode, places: Places, stem: str) -> tuple[list[Nest], GraphNode]:
    """The nests that it needs first, and its expression."""
    stored = store(places, [node], loose=True, stem=stem)
    return stored.nests, stored.maker().element(node, ())


def _in_safe_order(nest: Nest, clashes: Sequence[GraphNode]) -> Nest | None:
    """If it shifts elements along one loop, the nest in the direction that reads each before it is written."""
    moved = Nest(nest.rows, (), (*nest.stores, *(replace(nest.stores[0], value=each) for each in clashes)))
    if len((moved := loops.collapse(moved)).rows) > 1:
        return None
    (var,), (store, *reads) = moved.rows, moved.stores
    gaps = [each.value.indices[0] - store.address for each in reads]
    if not isinstance(step := store.address.slope(var), int) or any(gap.terms for gap in gaps):
        return None
    for sign, position in ((1, as_index(var)), (-1, var.size - 1 - as_index(var))):
        if all(prefer(gap.constant * step * sign) for gap in gaps):
            return replace(moved, stores=(store,)).substitute({var: position}, [var], ()).renamed([var], ())
    return None


def needs_turns(nest: Nest) -> bool:
    """Whether it may be such a shift, whose steps have to keep their order."""
    if len(nest.rows) != 1 or nest.sweep or nest.scatters:
        return False
    pairs = [(x.indices[0], store.address) for store in nest.stores for x in nest.loads if x.arg is store.buffer]
    return any(read != written and not _never_equal(read, written) for read, written in pairs)


def lower_assign(step: Assign, places: Places, stem: str, in_turn: bool = False) -> list[Nest]:
    """If it runs `in_turn`, a nest with one loop does its steps from the first to the last."""
    values, target, place = step.values, step.target, places[step.target]
    if 0 in values.shape:
        return []
    is_fresh = is_whole(step) and values.shape == target.shape and values.op is MicroOp.SCATTER
    if is_fresh and target not in graph.postorder([values]):  # No copy can be merged into a scatter.
        return lower_new(values, place, places, stem)
    coordinates = axes(values.shape) if step.at is None else step.at
    part = graph.make(MicroOp.REINDEX, target.dtype, values.shape, (target,), None, coordinates)
    updated = [place] * scatters_in_place(step)
    stored = store(places, [values, *part.args[1:]], loose=True, stem=stem, updated=updated)
    if updated and stored.places[values] is place:
        return stored.nests
    maker = stored.maker()
    strides = layouts.viewed(place.strides, part.shape, coordinates) or c_strides(part.shape)
    rows, at = loops_over(part.shape, strides, "r")
    written, value = tuple(maker.indices(part, part, at)), maker.element(values, at)
    nests, address = [*stored.nests], place.address(written)
    if not rows:
        return [*nests, plain_nest([], [], Write(place.buffer, address, value))]
    clashes = [place.load(read) for read in maker.reads(target) if not _is_harmless(read, written)]
    whole = Nest(tuple(rows), (), (Write(place.buffer, address, value),))
    if clashes and in_turn and (ordered := _in_safe_order(whole, clashes)):
        return [*nests, ordered]
    # A row or a column that is broadcast is far less to copy than the result is.
    early = clashes if all(len(each.vars) < len(rows) for each in clashes) else [value, *clashes]
    aside = {}
    for node in dict.fromkeys(early):
        if node is value or value not in aside or node in graph.postorder(address.data):
            nest, aside[node] = set_aside(node, rows, f"{stem}_old")
            nests.append(nest)
    (final,) = whole.replacing(aside).stores
    return [*nests, plain_nest(rows, [], final)]
