"""From a computation to code that runs it. Nothing here knows of the Python function that it may have come from."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ckw.errors import RequirementError
from ckw.fusion import graph
from ckw.fusion.graph import MicroOp
from ckw.fusion.graph.computation import Computation
from ckw.fusion.graph.steps import FailedError, graphs, walk
from ckw.fusion.jit.layout import Arrangement, FusedKernel, JobDefinition, NewArray, lay_out
from ckw.fusion.jit.program import Pipeline
from ckw.ir import sizes
from ckw.ir.sizes import Assumptions
from ckw.runtime.api import Context
from ckw.runtime.caches import Cache
from ckw.runtime.guards import Observer
from ckw.runtime.jit import configure
from ckw.runtime.jit.configure import Request
from ckw.runtime.launch import advisories
from ckw.runtime.launch.executable import Executable
from ckw.runtime.launch.refusals import RefusalError
from ckw.runtime.script import Script, listed
from ckw.runtime.values import overlap

# Code is tuned to its example by heuristics. It serves work this small at any sizes, and other work as long as no size
# has grown too much.
_SMALL_WORK = 2**21
_MOST_GROWTH, _LEAST_EXAMPLE = 16, 16
_USUAL_STAGES, _MOST_PATIENCE = 6, 4
_MAX_VARIANTS = 16


class Runnable(Protocol):
    @property
    def plan(self) -> Pipeline | None:
        """That of the kernel which ran last, if any did."""

    def run(self, current: Context, values: Sequence[Any]) -> list[Any]:
        """Returns the results, given the values that the computation takes."""


@dataclass(frozen=True)
class _Variant:
    """`call` takes the values, and gives the results, or None if it does not serve them."""

    call: Callable[[Sequence[Any]], list[Any] | None]
    plan: Pipeline | None
    doubt: str | None = None


def allocate(current: Context, output: NewArray, on_device: bool, shape: Sequence[int]) -> Any:
    array = (current.pool.empty_device if on_device else current.pool.empty_host)(tuple(shape), output.dtype)
    return array if output.axes is None else array.transpose(output.axes)


def _raise_if_failed(status: Any) -> None:
    if number := int((status if isinstance(status, np.ndarray) else status.get())[0]):
        raise FailedError(number - 1)


def request_for(
    current: Context,
    work: Computation,
    layout: Arrangement,
    values: Sequence[Any],
    pinned: Mapping[str, Any],
    workspace: float = math.inf,
) -> Request:
    """The kernel call, with new outputs, that does the work on these values. Its symbols are the current ones."""
    first, last, count = len(work.inputs), len(work.inputs) + len(work.scalars), len(layout.forms)
    examples, unbound = sizes.current().examples, layout.unbound(work.symbols)
    outputs = [allocate(current, x, work.on_device, [*map(sizes.example, x.shape)]) for x in layout.outputs]
    arguments = [*values[:first], *outputs, *values[first:last], *map(examples.get, unbound)]
    definition = JobDefinition(
        layout, work.names[first + len(work.results) :], unbound, Assumptions(examples), None, workspace
    )
    declarations: list[Any] = [*(each.info for each in layout.forms), *map(type, arguments[count:])]
    return Request(definition, definition.names, arguments, declarations, pinned)


@dataclass(frozen=True)
class Lowered:
    """The script gives up unless its `values` suit the kernel, which takes `inputs`, new outputs and `numbers`."""

    layout: Arrangement
    ready: Executable | None
    script: Script
    inputs: Sequence[str]
    numbers: Sequence[str]
    doubt: str | None

    @property
    def plan(self) -> Pipeline | None:
        return self.ready.kernel.plan if self.ready and isinstance(self.ready.kernel, FusedKernel) else None


def lower(
    current: Context, work: Computation, values: Sequence[Any], pinned: Mapping[str, Any], may_tune: bool = True
) -> Lowered:
    """Builds one kernel for values like these, and runs nothing unless it tunes."""
    first, last = len(work.inputs), len(work.inputs) + len(work.scalars)
    with Assumptions(dict(zip(work.symbols, values[last:], strict=True))) as assumptions, Observer() as seen:
        layout, script = lay_out(work), seen.script
        variables = [f"a{at}" for at in range(len(values))]
        script.lines.append(f"[{', '.join(variables)}] = values")
        script.symbols = dict(zip(work.symbols, variables[last:], strict=True))
        ready, aliasing = None, None
        if not layout.is_idle:
            request = request_for(current, work, layout, values, pinned)
            stored = configure.stored(current, request, may_tune)
            ready = configure.prepare(current, request, stored.best, tuple(range(first, len(layout.forms))))
            assumptions.guards |= request.definition.assumptions.guards  # type: ignore[attr-defined]
            aliasing = overlap.aliasing(values[:first]) if stored.by_aliasing else None
        if seen.doubt is not None:
            del script.lines[1:]
        script.require(assumptions.guards)
        _check_growth(script, work)
        if aliasing is not None:
            script.give_up(f"{script.call(overlap.aliasing, listed(variables[:first]))} != {script.name(aliasing)}")
        script.attempt()
    numbers = [*variables[first:last], *map(script.symbols.__getitem__, layout.unbound(work.symbols))]
    return Lowered(layout, ready, script, variables[:first], numbers, seen.doubt)


def _nodes(work: Computation) -> list[graph.GraphNode]:
    computed = [node for step in walk(work.steps) for node in graphs(step)]
    return graph.postorder([*work.results, *(each.values for each in work.updates), *computed])


def heft(work: Computation) -> int:
    """Roughly how many usual builds its own is worth. A whole network takes seconds to build."""
    return max(sum(node.op in (MicroOp.REDUCE, MicroOp.CALL) for node in _nodes(work)) // _USUAL_STAGES, 1)


def _check_growth(script: Script, work: Computation) -> None:
    nodes, growth = _nodes(work), _MOST_GROWTH * min(heft(work), _MOST_PATIENCE)
    known = [node.size for node in nodes if {*sizes.symbols([node.size])} <= script.symbols.keys()]
    largest = max(known, key=sizes.magnitude, default=0)
    limits = {x: growth * max(sizes.current().examples[x], _LEAST_EXAMPLE) for x in sizes.symbols([largest])}
    if grown := [f"{script.symbols[symbol]} > {limit}" for symbol, limit in limits.items()]:
        script.give_up(f"({' or '.join(grown)}) and {script.size(largest)} > {_SMALL_WORK}")


class Compiled:
    """A computation's kernels: one for each context, and more if the guards on its sizes call for them."""

    def __init__(self, work: Computation, pinned: Mapping[str, Any]) -> None:
        self._work, self._pinned = work, pinned
        self._variants: Cache[Context, list[_Variant]] = Cache(16, holds_plans=True)
        self.plan: Pipeline | None = None

    def run(self, current: Context, values: Sequence[Any]) -> list[Any]:
        try:
            for variant in self._variants.get(current, ()):
                try:
                    if (results := variant.call(values)) is not None:
                        self.plan = variant.plan
                        return results
                except RequirementError:  # Nothing has run.
                    continue
            return self._first_run(current, values)
        except RefusalError as refusal:  # The next lowering passes over this configuration.
            self._variants.pop(current, None)
            if not refusal.may_repeat:
                raise
        return self.run(current, values)

    def _first_run(self, current: Context, values: Sequence[Any]) -> list[Any]:
        variant = self._lower(current, values)
        if variant.doubt is None:
            self._variants.put(current, [*self._variants.get(current, [])[1 - _MAX_VARIANTS :], variant])
        results, self.plan = variant.call(values), variant.plan
        assert results is not None
        if variant.doubt is not None:
            current.advisories = (*current.advisories, advisories.about_tracing("an implementation", variant.doubt))
        return results

    def _lower(self, current: Context, values: Sequence[Any]) -> _Variant:
        lowered = lower(current, self._work, values, self._pinned)
        script, ready = lowered.script, lowered.ready
        made = [script.let(self._allocation(script, current, each)) for each in lowered.layout.outputs]
        if ready is not None:
            script.lines.append(script.call(ready.run, listed([*lowered.inputs, *made, *lowered.numbers])))
        if lowered.layout.job.status is not None:
            script.lines.append(script.call(_raise_if_failed, made.pop()))
        script.lines.append(f"return [{', '.join(made)}]")
        return _Variant(script.function("values"), lowered.plan, lowered.doubt)

    def _allocation(self, script: Script, current: Context, output: NewArray) -> str:
        empty = current.pool.empty_device if self._work.on_device else current.pool.empty_host
        array = script.call(empty, listed(map(script.size, output.shape)), script.name(output.dtype))
        return array if output.axes is None else f"{array}.transpose({script.name(output.axes)})"
