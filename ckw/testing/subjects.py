"""One call of a kernel or a fused function, as the kernel calls that may serve it: folded, and dynamic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckw.cl.kernel import Kernel
from ckw.cl.target import Target
from ckw.errors import ArgumentError
from ckw.fusion.api import Fused
from ckw.fusion.graph.steps import Check, walk
from ckw.fusion.jit.compile import request_for
from ckw.fusion.jit.driving.parts import names_a_part
from ckw.fusion.jit.layout import lay_out
from ckw.fusion.jit.recording import Recording
from ckw.fusion.jit.setting import Loosening, Pinned
from ckw.fusion.jit.surveys import Survey, as_one_kernel
from ckw.fusion.tracing import trees
from ckw.fusion.tracing.outcome import FromCall, FromKernel
from ckw.ir.sizes import Assumptions
from ckw.runtime.api import Context, KernelFunction
from ckw.runtime.guards import Observer
from ckw.runtime.jit.configure import Request
from ckw.runtime.jit.dispatch import Keywords
from ckw.runtime.jit.folding import Family
from ckw.runtime.launch.entry import to_host
from ckw.runtime.tuning.choices import Space, Wishes
from ckw.runtime.tuning.verification import converted
from ckw.runtime.values import forms
from ckw.runtime.values.arguments import is_tensor, normalise


@dataclass(frozen=True)
class Shaping:
    """`trace` writes the request's kernel with its `shapes` "folded" or "dynamic"."""

    shapes: str
    request: Request
    trace: Callable[[Target, Wishes, Space], Kernel]


@dataclass(frozen=True)
class Subject:
    """The first shaping is what a first call gets. `reference` is in its terms, and `judge` says what that is."""

    name: str
    shapings: Sequence[Shaping]
    reference: Any
    judge: str


def subject(current: Context, kernel: Any, args: Sequence[Any], keywords: Keywords, reference: Any) -> Subject:
    judge = "the default configuration" if reference is None else "the reference"
    if isinstance(kernel, KernelFunction):
        return Subject(kernel.__name__, _of_kernel(current, kernel, args, keywords), reference, judge)
    if not isinstance(kernel, Fused):
        raise ArgumentError(
            f"check takes a @ckw.kernel, a SourceKernel, a fused function or an operator, not {type(kernel).__name__}"
        )
    args, keywords = kernel._converted(args, keywords) or (args, keywords)
    settings = {"folded": Pinned} | ({"dynamic": Loosening} if kernel._pinned is None else {})

    def record(setting: type[Pinned], keeps_loops: bool) -> Recording:
        return kernel._record(setting(current).keeping(keeps_loops), args, keywords)

    surveys = {shapes: as_one_kernel(functools.partial(record, each)) for shapes, each in settings.items()}
    if reference is None and (reference := kernel._reference(tuple(args), dict(keywords))) is not None:
        judge = "its definition"
    if reference is not None:
        reference = functools.partial(_through_results, surveys["folded"].recording, reference, args, keywords)
    pinned = {name: value for name, value in (kernel._pinned or {}).items() if not names_a_part(name)}
    shapings = [_of_survey(current, *each, pinned) for each in surveys.items()]
    return Subject(kernel.__name__, shapings, reference, judge)


def _of_kernel(current: Context, kernel: KernelFunction, args: Sequence[Any], keywords: Keywords) -> list[Shaping]:
    request = kernel._concrete(current, args, keywords)
    pairs = (pair for pair in zip(request.values, request.names, strict=True) if pair[0] is not None)
    folded = [forms.folded(*pair, current.shares_host_memory) if is_tensor(pair[0]) else None for pair in pairs]

    def trace(fold: bool, target: Target, wishes: Wishes, space: Space) -> Kernel:
        """As in a call, an axis that the kernel needs as a Python int stays folded."""
        family = Family()
        loose = family.loose(folded, fold, lambda shape: fold)
        return family.prepare(request, folded, loose, lambda each: each.trace(target, each.pinned, space, wishes))[0]

    ways = (True, False) if kernel._fold is None else (kernel._fold,)
    return [Shaping("folded" if fold else "dynamic", request, functools.partial(trace, fold)) for fold in ways]


def _of_survey(current: Context, shapes: str, found: Survey, pinned: Keywords) -> Shaping:
    work, values = found.work.computation, found.values

    def request() -> Request:
        """Tracing it adds to what it assumes of the sizes, so each trace gets a new one."""
        with Assumptions(dict(zip(work.symbols, values[len(values) - len(work.symbols) :], strict=True))), Observer():
            return request_for(current, work, lay_out(work), values, pinned)

    return Shaping(shapes, request(), lambda target, wishes, space: request().trace(target, pinned, space, wishes))


class MismatchError(Exception):
    """A fused function's results do not have the form of its reference's."""


def _through_results(
    recording: Recording, reference: Any, args: Sequence[Any], keywords: Keywords, *given: Any
) -> None:
    """A fused function's reference, as one for its kernel. `given` are copies of the kernel's arguments."""
    outcome, seen = recording.outcome, recording.seen
    sources = outcome.work.sources
    by_source = {id(source): copy for source, copy in zip(sources, given, strict=False)}
    copies = {id(x.given): by_source[id(x.source)] for x in seen.held.values() if id(x.source) in by_source}

    def copied(value: Any) -> Any:
        if trees.is_array(value) and id(value) not in copies:
            copies[id(value)] = to_host(normalise(value, "an argument"))
        return copies.get(id(value), value)

    if callable(reference):
        args, named = trees.transform(
            copied, (tuple(args), {x: keywords[x] for x in keywords if x != "implementation"})
        )
        reference = reference(*args, **named)
    work = outcome.work.computation
    has_status = any(isinstance(each, Check) for each in walk(work.steps))
    outputs = given[len(sources) :][: len(work.results) + has_status]
    if outcome.result.has_flag or has_status:
        outputs[-1][...] = 0
    for place, right in _paired(outcome.result.template, reference):
        if isinstance(place, FromCall):
            target = copies.get(id(outcome.passed[place.position][0]))
        else:
            target = outputs[place.position] if isinstance(place, FromKernel) else None
        if target is not None and right is not None:
            right = to_host(normalise(right, "the reference's result"))
            if right.shape != target.shape:
                raise MismatchError(f"a result has shape {target.shape}, and should have {right.shape}")
            if (cast := converted(right, target.dtype)) is None:
                raise MismatchError(f"a result is {target.dtype}, and should be complex")
            if target.dtype.kind in "biu" and (lost := right[cast != right]).size:
                raise MismatchError(f"a result is {target.dtype}, which cannot hold the {right.dtype} {lost[0]}")
            np.copyto(target, cast)
        elif isinstance(place, FromKernel):
            raise MismatchError("it returns an array where the reference returns None")


def _paired(template: Any, right: Any) -> list[tuple[Any, Any]]:
    """The leaves of the result, each with the reference's."""
    if isinstance(template, FromKernel | FromCall) or not trees.is_container(template):
        return [(template, right)]
    keys = trees.keys(template)
    if not trees.is_container(right) or {*trees.keys(right)} != {*keys}:
        raise MismatchError(f"it returns a {type(template).__name__} of {len(keys)} items, and the reference does not")
    return [pair for key in keys for pair in _paired(trees.raw(template, key), trees.raw(right, key))]
