"""`ckw.on_host`."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

from ckw.errors import ArgumentError
from ckw.fusion.graph import DType, GraphNode, Shape
from ckw.fusion.mistakes import blame, is_users, unsupported, users_line
from ckw.fusion.numpy.hosted import functions, journal, templates
from ckw.fusion.numpy.hosted.functions import HostCall
from ckw.fusion.numpy.hosted.packing import Packing
from ckw.fusion.numpy.hosted.signatures import Answer, Axis, Signature
from ckw.fusion.numpy.hosted.templates import Hole
from ckw.fusion.tracing.array import Storage, Traced, array
from ckw.fusion.tracing.flow.controller import Controller
from ckw.fusion.tracing.flow.kept import UnsettledError
from ckw.fusion.tracing.numbers import on_device
from ckw.fusion.tracing.trace import active, current, has_gradient
from ckw.ir import sizes
from ckw.ir.sizes import Size, Symbol
from ckw.runtime.guards import observes, rewrite

_NOTHING = Signature(templates.plain(None), (), (), ())


class NotYetKnownError(UnsettledError, ValueError):
    """A function has never run, and the trace cannot run it now, since a call may never come this way.

    A loop then has its first round traced apart. A branch ends there, and the first call that takes it learns more.
    """


@observes
def on_host(function: Callable[..., Any], /, *arrays: Any, **keywords: Any) -> Any:
    """`function(*arrays)`. In a fused function it runs between two kernels, on every call, and gets NumPy arrays.

    It may return arrays and numbers, alone or in tuples, lists and dicts, and their shapes may depend on the data.

    >>> import ckw, numpy as np
    >>> ckw.fuse(lambda x: on_host(np.trim_zeros, x - 1) * 2)(np.array([1, 2, 3, 1]))
    array([2, 4])
    """
    if not callable(function):
        raise ArgumentError(f"ckw.on_host takes a function, but got {type(function).__name__}")
    if active.get() is None:
        return function(*arrays, **keywords)
    return call_on_host(function, arrays, keywords, has_effects=True)


def name_of(function: Any) -> str:
    function = function.func if type(function) is functools.partial else function
    name, module = getattr(function, "__name__", type(function).__name__), str(getattr(function, "__module__", ""))
    public = ".".join(each for each in module.split(".") if not each.startswith("_")).replace("numpy", "np", 1)
    return f"{public}.{name}" if module.startswith(("numpy", "scipy")) else str(name)


def packed(
    name: str, function: Any, args: Sequence[Any], keywords: dict[str, Any]
) -> tuple[templates.Template, Packing]:
    packing = Packing()
    with blame(name):
        call = packing.pack((function, tuple(args), keywords))
    if any(map(has_gradient, packing.nodes)):
        unsupported(f"a gradient through {name}", "make it an operator, and give that a gradient")
    return call, packing


def is_caught() -> bool:
    """Whether a `try` is waiting for errors, which then have to come while the function is traced."""
    return any(has_handlers for _, has_handlers in current().flow.catching)


def call_on_host(function: Any, args: Sequence[Any], keywords: dict[str, Any], has_effects: bool) -> Any:
    trace, name = current(), name_of(function)
    call, packing = packed(name, function, args, keywords)
    nodes, kept, arrays = packing.nodes, journal.active.get() or journal.Journal(), tuple(templates.arrays_in(call))
    place = tuple((each.f_code, each.f_lasti) for each in _users_frames())
    site = templates.outline(call), place, tuple((nodes[at].dtype, nodes[at].ndim) for at in arrays)
    case = site, call, tuple((x.dtype, *(each if isinstance(each, int) else None for each in x.shape)) for x in nodes)
    host = HostCall(name, call, site, case, arrays, has_effects, has_effects and _is_ignored(sys._getframe(2)))
    expected = _expected(host, kept)
    if packing.new or is_caught():
        what = f"gives {name} a new {packing.new.__name__}" if packing.new else f"calls {name} inside a `try`"
        if trace.flow.is_tentative:
            unsupported(f"a loop or a traced branch that {what}", "move that into the function on the host")
        trace.seen.cannot_prove(what)
    kept.doubt = trace.seen.doubt or trace.seen.effect
    is_once = kept.doubt is not None or kept.is_always_traced
    if not trace.flow.is_tentative and (is_once or expected is None):
        kept.rewind()
        needs_no_kernel = is_once and not trace.flow.draft() and all(map(trace.knows, nodes))
        operands: list[Any] = [*map(trace.values, nodes)] if needs_no_kernel else trace.setting.run(trace, nodes, True)
        given = host.run(operands) if is_once else host.answer(kept, operands)
        expected = host.learn(kept, given, operands)
        if is_once:
            trace.seen.cannot_prove(f"calls {name} as it is traced")
            return _as_constants(given, [packing.values[at] for at in arrays])
    if expected is None:
        trace.flow.external(host, nodes, [], has_effects=True)
        raise NotYetKnownError(f"what {name} returns is not known until a call has run it", users_line())
    return _as_external(replace(host, expected=expected), expected, packing)


def _expected(host: HostCall, kept: journal.Journal) -> Signature | None:
    """In a loop, which cannot ask the function, what it has returned for other numbers and lengths has to do."""
    known = functions.known.get(host.case) or (functions.known.get(host.site) if current().flow.is_tentative else None)
    if host.is_ignored or known is None or host.site in kept.heard:
        return known or (_NOTHING if host.is_ignored else None)
    kept.trusted = host.name
    return known if kept.trusts else None


def as_far_as_known(seen: Controller, body: Callable[[], Any]) -> Any:
    """Traces a fused function. What seems a mistake in it may come of a signature that is out of date."""
    try:
        return body()
    except NotYetKnownError as error:  # Every path ends at a function that has never run, and so will the call.
        seen.paths.fail(error)
        return None
    except Exception:
        kept = journal.active.get()
        if kept is None or kept.trusted is None or not kept.trusts or seen.doubt or seen.effect:
            raise
        kept.trusts = False
        raise journal.Surprise(kept.trusted, kept) from None


def _users_frames() -> list[FrameType]:
    frames, frame = [], sys._getframe(1)
    while frame.f_back is not None:
        frames += [frame] if rewrite.is_rewritten(frame.f_code) else []
        frame = frame.f_back
    return frames


def _is_ignored(caller: FrameType) -> bool:
    """Whether the user's call of `on_host`, which has come by way of the observer, is a statement of its own."""
    while caller.f_back is not None and not is_users(caller) and caller.f_code.co_name in ("call", "_python"):
        caller = caller.f_back
    return rewrite.is_rewritten(caller.f_code) and _is_popped(caller.f_code, caller.f_lasti)


@functools.lru_cache(maxsize=1024)
def _is_popped(code: CodeType, offset: int) -> bool:
    return next(each for each in dis.get_instructions(code) if each.offset > offset).opname == "POP_TOP"


def _as_constants(given: Answer, operands: Sequence[Any]) -> Any:
    """The function has run, and this trace serves no other call."""
    for at, values in zip(given.written, given.arrays[len(given.arrays) - len(given.written) :], strict=True):
        write_back(operands[at], current().capture(values))

    def leaf(hole: Hole) -> Any:
        values = given.arrays[hole.position]
        return array(current().capture(values)) if hole.kind is None else hole.kind(values[()])

    return templates.fill(given.template, leaf)


def _as_external(host: HostCall, expected: Signature, packing: Packing) -> Any:
    flow, nodes, names = current().flow, [packing.nodes[at] for at in host.arrays], list[Symbol]()

    def size(axis: Axis) -> Size:
        if axis.like:
            return nodes[axis.like[0][0]].shape[axis.like[0][1]]
        if axis.size is not None:
            return axis.size
        names.append(flow.symbol("n", 0, None, 1024))
        return sizes.symbolic(names[-1])

    results: list[tuple[DType, Shape]] = [
        (dtype, tuple(map(size, axes))) for dtype, axes in zip(expected.dtypes, expected.axes, strict=True)
    ]
    results += [(nodes[at].dtype, nodes[at].shape) for at in expected.written]
    made = flow.external(host, packing.nodes, results, names, host.has_effects)
    for at, node in zip(expected.written, made[len(expected.dtypes) :], strict=True):
        write_back(packing.values[host.arrays[at]], node)
    return templates.fill(expected.template, lambda hole: _stand_in(hole, made[hole.position]))


def _stand_in(hole: Hole, node: GraphNode) -> Any:
    if hole.kind in (bool, int, float, complex):
        return on_device(hole.kind, node)
    return array(node) if hole.kind is None else Traced(Storage(node), is_scalar=True)


def write_back(operand: Any, node: GraphNode) -> None:
    with blame("writing to an argument"):
        current().seen.set_item(operand, ..., array(node))
