"""A job whose constants find no room in `ckw.constant_cache` runs as it would on ordinary arrays.

Its own kernel counts on packing them only once, and would be the slower one if it had to on every call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ckw.fusion import graph
from ckw.fusion.graph import Node, Op
from ckw.fusion.jit.kernels import Launcher, Writing
from ckw.fusion.jit.program import Job
from ckw.runtime.api import Context, constant_cache
from ckw.runtime.caches import Cache
from ckw.runtime.launch import advisories
from ckw.runtime.values.constants import Claim


def constant_slots(job: Job) -> list[Any]:
    return [place.buffer.slot for place in job.inputs.values() if place.buffer.constant]


def _without_constants(job: Job) -> Job:
    def ordinary(node: Node) -> Node:
        if node.op is not Op.INPUT:
            return node
        return graph.make(Op.INPUT, node.dtype, node.shape, arg=replace(node.arg, constant=False))

    def rewritten(pairs: Sequence[tuple[Node, Any]]) -> list[tuple[Node, Any]]:
        nodes = graph.rewrite([node for node, _ in pairs], ordinary)
        return [(node, place) for node, (_, place) in zip(nodes, pairs, strict=True)]

    inputs = {
        ordinary(node): replace(place, buffer=replace(place.buffer, constant=False)) if node.arg.constant else place
        for node, place in job.inputs.items()
    }
    return replace(job, inputs=inputs, results=rewritten(job.results), updates=rewritten(job.updates))


class TwoLaunchers:
    """One for the job as it is, and one that is made if the cache ever turns its results away."""

    def __init__(self, job: Job, launcher: Callable[[Job], Launcher]) -> None:
        self._job, self._launcher, self._slots = job, launcher, constant_slots(job)
        self._own = self._latest = launcher(job)
        self._claims: Cache[tuple[int, ...], Claim] = Cache(4096)  # By the constants' serials.

    @property
    def current(self) -> Writing:
        return self._latest.current

    @functools.cached_property
    def _ordinary(self) -> Launcher:
        return self._launcher(_without_constants(self._job))

    def _serials(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        return tuple([arguments[slot].serial for slot in self._slots])

    def run(self, current: Context, arguments: Sequence[Any]) -> None:
        claim = self._claims.get(self._serials(arguments)) if self._claims else None
        if claim is not None and not constant_cache.grants(claim):
            arrays = list(arguments)
            for slot in self._slots:
                arrays[slot] = arguments[slot].on(current)
            self._latest = self._ordinary
            self._ordinary.run(current, arrays)
            current.advisories = (*current.advisories, advisories.about_constants(claim.size))
            return
        if claim is not None:
            self._claims.pop(self._serials(arguments), None)
        self._latest, before = self._own, constant_cache.refused
        self._own.run(current, arguments)
        if (claim := constant_cache.refused) is not before and claim is not None:
            self._claims.put(self._serials(arguments), claim)
