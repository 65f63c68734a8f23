"""What a finished trace amounts to: a computation, the values that this call gives it, and how to make its result."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, steps
from ckw.fusion.graph.computation import Computation, Update
from ckw.fusion.graph.scatters import unless_failed
from ckw.fusion.mistakes import unsupported
from ckw.fusion.tracing import patches, trees
from ckw.fusion.tracing.array import Storage, node_of
from ckw.fusion.tracing.draft import placement
from ckw.fusion.tracing.draft.recorder import resolved
from ckw.fusion.tracing.flow.lists import growing
from ckw.fusion.tracing.flow.state import Maybe
from ckw.fusion.tracing.numbers import Number, is_on_device
from ckw.fusion.tracing.tape import Given
from ckw.fusion.tracing.trace import Source, Trace
from ckw.fusion.tracing.watching import Watcher
from ckw.ir import sizes
from ckw.runtime.api import Constant
from ckw.runtime.device import driver
from ckw.runtime.guards import purity
from ckw.runtime.launch.entry import to_host
from ckw.runtime.values import foreign

_FLAG = np.dtype(np.int32)


@dataclass(frozen=True)
class FromKernel:
    """A leaf of the result that is one of the computation's."""

    position: int
    is_scalar: bool
    kind: type | None = None  # That of a Python number.


@dataclass(frozen=True)
class FromRows:
    """A list: the `first` items, and then the rows of one of the computation's results."""

    first: Any
    position: int
    kind: type | None


@dataclass(frozen=True)
class FromCall:
    """A leaf of the result that the call brings: one of the user's objects, or a number that Python worked out."""

    position: int


@dataclass(frozen=True)
class Returned:
    """`template` has a `FromKernel` or a `FromCall` for each leaf that is not constant.

    If it `has_flag`, the last output has the number of the error to raise, or 0.
    """

    template: Any
    errors: Sequence[Callable[[], BaseException]]
    has_flag: bool
    as_tensors: bool = False

    def make(self, outputs: Sequence[Any], passed: Sequence[Any]) -> Any:
        if self.has_flag and (failed := int(outputs[-1] if isinstance(outputs[-1], np.ndarray) else outputs[-1].get())):
            raise steps.FailedError(failed)
        return _fill(self.template, [*map(foreign.tensor_of, outputs)] if self.as_tensors else outputs, passed)


def _fill(template: Any, outputs: Sequence[Any], passed: Sequence[Any]) -> Any:
    if type(template) is FromKernel:  # A `match` would take a twentieth of a small call.
        output = outputs[template.position]
        if template.kind is not None:
            return template.kind(to_host(output))
        return output[()] if template.is_scalar and type(output) is np.ndarray else output
    if type(template) is FromCall:
        return passed[template.position]
    if type(template) is FromRows:
        rows = outputs[template.position]
        return [*_fill(template.first, outputs, passed), *(to_host(rows).tolist() if template.kind else rows)]
    if type(template) is Maybe:
        return _fill(template.value, outputs, passed) if _fill(template.present, outputs, passed) else None
    if not trees.is_container(template):
        return template
    return trees.refill(
        template, {key: _fill(trees.raw(template, key), outputs, passed) for key in trees.keys(template)}
    )


@dataclass(frozen=True)
class Work:
    """A computation, with the sources of its inputs and the registers of its scalars."""

    computation: Computation
    sources: Sequence[Source]
    registers: Sequence[int]
    errors: Sequence[Callable[[], BaseException]] = ()  # By the number of their check, from 1.

    def values(self, trace: Trace) -> list[Any]:
        """Those of the call that was traced."""
        scalars = [
            dtype.type(trace.tape.values[at])
            for at, dtype in zip(self.registers, self.computation.scalars, strict=True)
        ]
        return [*(each.value for each in self.sources), *scalars, *sizes.current().examples.values()]


@dataclass(frozen=True)
class Conclusion:
    """`passed` has each object that the result takes from the call, with its variable, or with its register."""

    work: Work
    result: Returned
    passed: Sequence[tuple[Any, str | int]]


def _on_device(value: Any) -> bool:
    return not value.from_host if isinstance(value, Constant) else driver.is_device_array(value)


def _identifiers(names: Sequence[str]) -> tuple[str, ...]:
    taken = {"w": None}
    for name in names:
        if not (name.isascii() and name.isalpha()) or keyword.iskeyword(name):
            name = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
            name = name if name.isidentifier() and not keyword.iskeyword(name) else f"x{name}"
        if name in taken:
            name = next(each for number in itertools.count() if (each := f"{name}_{number}") not in taken)
        taken[name] = None
    return (*taken,)[1:]


def _flag(checks: Sequence[Any]) -> GraphNode:
    failed = graph.const(0, _FLAG)
    for check in reversed(checks):
        failed = graph.select(check.wrong, graph.const(check.number, _FLAG), failed)
    return failed


def _written_in_place(roots: list[GraphNode], written: Sequence[tuple[Source, Storage]]) -> list[GraphNode]:
    """The last of the roots are what those arguments end with."""
    if not any(storage.patches for _, storage in written):
        return roots
    read, scatters = patches.operands(roots), dict[GraphNode, GraphNode]()
    for (source, storage), contents in zip(written, roots[-len(written) :], strict=True):
        if found := patches.as_scatters(source.node, contents, storage.patches, read):
            storage.count_all_as_written()
            scatters |= found
    return resolved(roots, scatters, {}) if scatters else roots


def work(
    name: str,
    trace: Trace,
    results: Sequence[GraphNode],
    written: Sequence[tuple[Source, Storage]] | None = None,
    contract: bool = False,
) -> Work:
    """Without `written`, it is a part of the call that only computes some values.

    If its only steps would be checks, it has one more result instead. Unless that is 0, the call raises the error with
    that number, and leaves its arguments as they were.
    """
    roots = [*results, *(storage.node for _, storage in written or ())]
    finished = placement.finish(trace.flow, roots, trace.flow.draft(), written is not None)
    block, roots = finished.steps, finished.roots
    if written and all(isinstance(each, steps.Check) for each in block):
        roots = _written_in_place(roots, written)
    results, contents = roots[: len(results)], roots[len(results) :]
    targets = [each for step in steps.walk(block) for each in steps.targets(step) if each.arg.slot >= 0]
    if written is None and targets:
        unsupported("needing an array's values in Python, after a loop has written an argument")
    outputs = [f"out{number}" if len(results) > 1 else "out" for number in range(len(results))]
    if block and all(isinstance(each, steps.Check) for each in block):
        failed, block = _flag(block), ()
        updates = {source.node: node for (source, _), node in zip(written or (), contents, strict=True)}
        results, contents = unless_failed(graph.cast(failed, graph.BOOL), results, updates)
        results, outputs = [*results, failed], [*outputs, "failed"]
    changes = [
        (source.node, part, box)
        for (source, storage), node in zip(written or (), contents, strict=True)
        for part, box, _ in storage.changes(node)
    ]
    graphs = [
        *results,
        *(node for _, node, _ in changes),
        *(x for step in steps.walk(block) for x in steps.graphs(step)),
    ]
    used = {*graph.postorder(graphs), *(source.node for source, _ in written or ()), *targets}
    sources = [each for each in trace.sources if each.node in used]
    inputs = tuple([each.node for each in sources])
    entries = [trace.tape.entries[register] for register, _ in trace.scalars]
    numbers = [each.name if isinstance(each, Given) else "number" for each in entries]
    computation = Computation(
        name,
        _identifiers([*(each.name for each in sources), *outputs, *numbers]),
        inputs,
        tuple([each.form for each in sources]),
        tuple(results),
        tuple(
            Update(inputs.index(target), node, tuple(x.start for x in box), tuple(x.step for x in box))
            for target, node, box in changes
        ),
        tuple([dtype for _, dtype in trace.scalars]),
        tuple(sizes.current().examples),
        any(_on_device(each.value) for each in trace.sources if each.is_argument or each.node in used),
        contract,
        block,
        finished.variables,
    )
    return Work(computation, sources, [register for register, _ in trace.scalars], finished.errors)


def _has_only_pythons_doubles(computation: Computation) -> bool:
    def has_doubles(nodes: Iterable[GraphNode]) -> bool:
        return any(each.dtype in (np.float64, np.complex128) for each in nodes)

    nodes = graph.postorder(node for step in steps.walk(computation.steps) for node in steps.graphs(step))
    return has_doubles(nodes) and not has_doubles(computation.inputs)


def conclude(name: str, seen: Watcher, returned: Any, contract: bool) -> Conclusion:
    trace = seen.trace
    results: dict[int, tuple[Any, GraphNode]] = {}
    passed: list[tuple[Any, str | int]] = []

    def part(value: Any) -> Any:
        if is_on_device(value):
            results.setdefault(id(value), (value, value.on_device.node))
            return FromKernel([*results].index(id(value)), True, value.__class__)
        if (place := value.register if type(value) is Number else seen.place_of(value)) is not None:
            passed.append((value.value if type(value) is Number else seen.original(value), place))
            return FromCall(len(passed) - 1)
        if (grown := growing(value)) is not None:
            results.setdefault(id(grown), (grown, grown.rows().node))
            return FromRows(position=[*results].index(id(grown)), first=part(grown.first), kind=grown.kind)
        if trees.is_container(value):
            made = trees.refill(value, {key: part(each) for key, each in trees.children(value).items()})
            if trees.holds(made, trees.is_stand_in):
                unsupported(f"returning arrays in a {type(value).__name__}'s other attributes", "make them fields")
            return made
        if trees.is_array(value):
            results.setdefault(id(value), (value, node_of(value)))
            return FromKernel([*results].index(id(value)), getattr(value, "is_scalar", False))
        if trees.holds(value, trees.is_stand_in):
            unsupported(f"returning arrays in a {type(value).__name__}", "use a tuple, dict or dataclass")
        if type(value) is str and "<traced " in value:
            unsupported("returning text made from a traced value", "return the value, and format the result")
        if not purity.is_plain(type(value)) and not purity.is_constant(value):
            seen.cannot_prove(f"returns a new {type(value).__name__}")
        return value

    template = part(returned)
    held = [(each.source, each.stand_in.storage) for each in seen.held.values()]
    written = [(source, storage) for source, storage in held if storage.node and storage.written]
    found = work(name, trace, [node for _, node in results.values()], written, contract)
    if (device := trace.setting.context) and not device.target.float64 and _has_only_pythons_doubles(found.computation):
        unsupported("computing with Python's floats in a loop, on a device without float64,", "make them np.float32")
    has_flag = bool(found.errors) and not found.computation.steps
    has_tensors = any(each.source.is_argument and foreign.is_pytorchs(each.given) for each in seen.held.values())
    result = Returned(template, found.errors, has_flag, has_tensors and not found.computation.on_device)
    return Conclusion(found, result, passed)
