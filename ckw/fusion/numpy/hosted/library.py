"""Functions of NumPy and SciPy that run on the host, between kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from ckw.fusion.graph import GraphNode, Shape
from ckw.fusion.mistakes import unsupported
from ckw.fusion.numpy.hosted import templates
from ckw.fusion.numpy.hosted.calls import call_on_host, is_caught, name_of, packed
from ckw.fusion.numpy.hosted.functions import LibraryCall
from ckw.fusion.tracing.array import Storage, Traced, result, supported
from ckw.fusion.tracing.handlers import Table
from ckw.fusion.tracing.making import Making
from ckw.fusion.tracing.numbers import static
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import UndecidedError

# From a function of the operands, and their nodes, to a model of what it returns and the shape of each part of that.
Forms = Callable[[Callable[..., Any], Sequence[GraphNode]], tuple[Any, list[Shape]]]


def _leave_to_numpy(function: Any, given: Sequence[Any]) -> None:
    """What follows from no argument is worked out once, while tracing, and Python can then use its values."""
    if not cast(Making, current().seen).is_unknown(*given):
        unsupported(name_of(function))


def learnt(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """For a function of which only a real call can tell what it returns."""
    _leave_to_numpy(function, (*args, *keywords.values()))
    return call_on_host(function, args, keywords, has_effects=False)


def call(
    function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any], forms: Forms, takes_out: bool = False
) -> Any:
    """It must write and keep nothing. Its options are constants, unless they are floats."""
    _leave_to_numpy(function, (*args, *keywords.values()))
    name, out = name_of(function), keywords.pop("out", None)
    if not is_caught():
        with contextlib.suppress(UndecidedError):
            given = [*map(_option, args)], {key: _option(each) for key, each in keywords.items()}
            return _by_rule(name, function, *given, forms, out, takes_out)
    returned = call_on_host(function, args, keywords, has_effects=False)
    return returned if out is None else result(returned.node, out)


def _option(value: Any) -> Any:
    return value if isinstance(value, float) else static(value)


def _by_rule(
    name: str, function: Any, args: Sequence[Any], keywords: dict[str, Any], forms: Forms, out: Any, takes_out: bool
) -> Any:
    template, packing = packed(name, function, args, keywords)

    def called(*operands: Any) -> Any:
        _, given, named = templates.fill(template, templates.from_arrays(operands))
        return function(*given, **named)

    model, found = forms(called, packing.nodes)
    parts = model if isinstance(model, tuple) else (model,)
    results = [(supported(np.asarray(each).dtype), shape) for each, shape in zip(parts, found, strict=True)]
    nodes = current().flow.external(
        LibraryCall(name, template, takes_out and len(packing.nodes) == 1), packing.nodes, results
    )
    if out is not None:
        return result(nodes[0], out)
    made = [
        Traced(Storage(node), is_scalar=not isinstance(x, np.ndarray)) for node, x in zip(nodes, parts, strict=True)
    ]
    return getattr(model, "_make", tuple)(made) if isinstance(model, tuple) else made[0]


TABLE: Table = {"on the host": learnt}
