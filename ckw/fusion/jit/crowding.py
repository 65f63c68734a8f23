"""A computation whose constants find no room in `ckw.constant_cache` runs as it would on ordinary arrays.

Its own kernel counts on packing them only once, and would be the slower one if it had to on every call.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp
from ckw.fusion.graph.computation import Computation
from ckw.fusion.jit.compile import Compiled, Runnable
from ckw.fusion.jit.driving.driven import Driven
from ckw.fusion.jit.program import Pipeline
from ckw.runtime.api import Constant, Context, constant_cache
from ckw.runtime.caches import Cache
from ckw.runtime.device import driver
from ckw.runtime.launch import advisories
from ckw.runtime.values.constants import Claim
from ckw.runtime.values.keys import keywords_key

_compiled: Cache[object, Runnable] = Cache(512)


def compiled(work: Computation, pinned: Mapping[str, Any]) -> Runnable:
    """Equal computations share their code, whichever functions they come from."""
    key = work, keywords_key(pinned) if pinned else None
    if (found := _compiled.get(key)) is None:
        # Pinned choices belong to the computation as it is.
        may_change = not pinned and any(each.kind is Constant for each in work.forms)
        if work.steps:
            return _compiled.put(key, Driven(work, pinned))
        found = _compiled.put(key, _EitherWay(work) if may_change else Compiled(work, pinned))
    return found


def _without_constants(work: Computation) -> Computation:
    def ordinary(node: GraphNode) -> GraphNode:
        if node.op is not MicroOp.INPUT:
            return node
        return graph.make(MicroOp.INPUT, node.dtype, node.shape, arg=replace(node.arg, constant=False))

    updated = graph.rewrite([each.values for each in work.updates], ordinary)
    return replace(
        work,
        inputs=tuple(map(ordinary, work.inputs)),
        forms=tuple(
            replace(x, kind=driver.Array, dynamic_offset=True) if x.kind is Constant else x for x in work.forms
        ),
        results=tuple(graph.rewrite(work.results, ordinary)),
        updates=tuple(replace(each, values=node) for each, node in zip(work.updates, updated, strict=True)),
    )


class _EitherWay:
    """The computation as it is, and if the cache ever turns its results away, another."""

    def __init__(self, work: Computation) -> None:
        self._work, self._slots = work, [at for at, each in enumerate(work.forms) if each.kind is Constant]
        self._own = self._latest = Compiled(work, {})
        self._claims: Cache[tuple[int, ...], Claim] = Cache(4096)  # By the constants' serials.

    @property
    def plan(self) -> Pipeline | None:
        return self._latest.plan

    @functools.cached_property
    def _ordinary(self) -> Compiled:
        return Compiled(_without_constants(self._work), {})

    def _serials(self, values: Sequence[Any]) -> tuple[int, ...]:
        return tuple([values[slot].serial for slot in self._slots])

    def run(self, current: Context, values: Sequence[Any]) -> list[Any]:
        claim = self._claims.get(self._serials(values)) if self._claims else None
        if claim is not None and not constant_cache.grants(claim):
            self._latest = self._ordinary
            results = self._ordinary.run(current, [x.on(current) if type(x) is Constant else x for x in values])
            current.advisories = (*current.advisories, advisories.about_constants(claim.size))
            return results
        if claim is not None:
            self._claims.pop(self._serials(values), None)
        self._latest, before = self._own, constant_cache.refused
        results = self._own.run(current, values)
        if (claim := constant_cache.refused) is not before and claim is not None:
            self._claims.put(self._serials(values), claim)
        return results
