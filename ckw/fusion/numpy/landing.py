"""Writes values to places in a traced array, in the cheapest form that gives NumPy's result."""

from __future__ import annotations

from collections.abc import Sequence

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MapFunction, Shape, packs
from ckw.fusion.graph.indices import Index, axis_vars
from ckw.fusion.graph.inverse import preimage
from ckw.fusion.graph.scatters import ALWAYS, REPLACE, Landing, both, scatter
from ckw.fusion.tracing.array import Traced, array
from ckw.fusion.tracing.storage import Lens


def _is_view(source: Shape, shape: Shape, at: Sequence[Index]) -> bool:
    """Whether no array gives the places, and they all differ."""
    if any(each.shape for index in at for each in index.data):
        return False
    return preimage(source, shape, at).shape == source


def _through_view(view: Traced, values: GraphNode, landing: Landing, wanted: GraphNode) -> None:
    if (combine := landing.combine) is not None:
        operands = (graph.cast(view.node, values.dtype), values)[: combine.nin]
        values = graph.cast(graph.apply(MapFunction(combine), values.dtype, *operands), view.dtype)
    view.assign(graph.select(wanted, values, view.node))


def land(
    x: Traced, values: GraphNode, at: Sequence[Index], landing: Landing = REPLACE, wanted: GraphNode = ALWAYS
) -> None:
    """`at` has a coordinate for each axis of `x`, over those of the values."""
    if 0 in values.shape or 0 in x.sizes:
        return x.assign(x.node)
    data = [each for index in at for each in index.data]
    for axis in range(values.ndim):
        if found := packs.unpacked([values, wanted, *data], axis):
            whole, chosen, *places = found.nodes
            at = packs.widened(at, values.shape, whole.shape, dict(zip(data, places, strict=True)))
            return land(x, whole, at, landing, both(chosen, found.mask))
    if _is_view(x.sizes, values.shape, at):
        return _through_view(x.viewed(Lens(values.shape, tuple(at))), values, landing, wanted)
    if x.part is not None:
        return x.assign(scatter(x.node, values, at, landing, wanted))
    whole_array = Traced(x.storage, (), x.writeable)
    parents = [whole_array.sizes, *(view.shape for view in x.views)]
    for parent, view in reversed([*zip(parents, x.views, strict=False)]):
        inner = dict(zip(axis_vars(view.shape), at, strict=True))
        at = [each.substitute(inner) for each in view.within(parent)]
    return whole_array.assign(scatter(whole_array.node, values, at, landing, wanted))


def landed(
    base: GraphNode, values: GraphNode, at: Sequence[Index], landing: Landing = REPLACE, wanted: GraphNode = ALWAYS
) -> Traced:
    """The same on a new array."""
    land(made := array(base), values, at, landing, wanted)
    return array(made.node)
