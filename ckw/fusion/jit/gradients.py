"""The functions that take reverse-mode gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckw.errors import ArgumentError
from ckw.fusion import graph
from ckw.fusion.graph import Node, Op
from ckw.fusion.jit.fused import Fused
from ckw.fusion.numpy.backward import backward
from ckw.fusion.tracing import trees
from ckw.fusion.tracing.array import Storage, Traced, following, node_of
from ckw.fusion.tracing.numbers import is_number
from ckw.fusion.tracing.trace import active, current
from ckw.runtime.api import Constant
from ckw.runtime.caches import Cache
from ckw.runtime.launch.entry import to_host


def _like(node: Node, model: Any) -> Traced:
    return Traced(
        Storage(node, following(node.shape, model)), is_scalar=is_number(model) or getattr(model, "is_scalar", False)
    )


def _traced_vjp(function: Callable[..., Any], primals: Sequence[Any]) -> tuple[Any, Callable[[Any], Any]]:
    """Each primal gets a mark of its own, so that its other uses do not count."""
    given = trees.leaves(primals)
    if others := [each for each in given if not trees.is_array(each) and not is_number(each)]:
        raise ArgumentError(f"a gradient is taken with respect to floats, but an argument holds {others[0]!r}")
    nodes = [node_of(each) for each in given]
    if wrong := [each.dtype for each in nodes if each.dtype.kind != "f"]:
        raise ArgumentError(f"a gradient is taken with respect to floats, but an argument is {wrong[0]}")
    marks = [graph.copy(node, next(current().marks)) for node in nodes]

    def like_primals(found: Sequence[Node]) -> Any:
        values = map(_like, found, given)
        return trees.transform(lambda _: next(values), tuple(primals))

    def unmarked(roots: Sequence[Node]) -> list[Node]:
        tags = {each.arg for each in marks}
        return graph.rewrite(roots, lambda node: node.args[0] if node.op is Op.COPY and node.arg in tags else node)

    returned = function(*like_primals(marks))
    outputs = [node_of(each) for each in trees.leaves(returned)]

    def pullback(cotangent: Any) -> Any:
        seeds = trees.leaves(cotangent)
        if (found := [node_of(each).shape for each in seeds]) != (shapes := [each.shape for each in outputs]):
            raise ArgumentError(f"the cotangent must have the result's shapes, {shapes}, but has {found}")
        pairs = [(node, node_of(g, node.dtype)) for node, g in zip(outputs, seeds, strict=True)]
        return like_primals(unmarked(backward(pairs, marks)))

    plain = iter(unmarked(outputs))
    return trees.transform(lambda each: _like(next(plain), each), returned), pullback


def value_and_grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Fused:
    """Like `grad`, but the new function returns the value as well, which shares work with the gradient.

    >>> value_and_grad(lambda x: (x * x).sum())(np.float32([1, 2]))
    (np.float32(5.0), array([2., 4.], dtype=float32))
    """
    return _differentiated(function, argnums, with_value=True)


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Fused:
    """A fused function that gives the gradient of one that returns a scalar, for one argument or a tuple of them.

    An argument may be a tuple, list, dict or dataclass of arrays, and its gradient is then one too.

    >>> grad(lambda w, x: ((w * x) ** 2).sum())(np.float32([1, 2]), np.float32([3, 4]))
    array([18., 64.], dtype=float32)
    """
    return _differentiated(function, argnums, with_value=False)


def _differentiated(function: Callable[..., Any], argnums: int | Sequence[int], with_value: bool) -> Fused:
    numbers: list[int] = np.ravel(argnums).tolist()

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **keywords: Any) -> Any:
        positions = {each % len(args) for each in numbers if -len(args) <= each < len(args)}
        if len(positions) < len(numbers):
            raise ArgumentError(f"argnums={argnums} must name distinct ones among the {len(args)} positional arguments")

        def of_chosen(*chosen: Any) -> Any:
            swapped = dict(zip((each % len(args) for each in numbers), chosen, strict=True))
            loss = function(*(swapped.get(at, each) for at, each in enumerate(args)), **keywords)
            if not (trees.is_array(loss) or is_number(loss)) or node_of(loss).shape or node_of(loss).dtype.kind != "f":
                raise ArgumentError(f"ckw.grad needs a function that returns one float, but got {loss!r}; use ckw.vjp")
            return loss

        value, pullback = _traced_vjp(of_chosen, [args[each] for each in numbers])
        found = pullback(1.0)
        found = found if np.ndim(argnums) else found[0]
        return (value, found) if with_value else found

    return Fused(gradient, f"grad_{Fused(function).__name__}")


_halves: Cache[object, tuple[Fused, Fused]] = Cache(64)


def vjp(function: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`function(*primals)`, and a function from a cotangent shaped like that to a tuple with one for each primal.

    >>> y, pullback = vjp(lambda x: x[::-1] * 3, np.float32([1, 2]))
    >>> y, pullback(np.float32([1, 0]))
    (array([6., 3.], dtype=float32), (array([0., 3.], dtype=float32),))
    """
    if active.get() is not None:
        return _traced_vjp(function, primals)

    def forward(*primals: Any) -> Any:  # The copies keep the pullback right if the caller changes the primals.
        return _traced_vjp(function, primals)[0], trees.transform(lambda each: _like(node_of(each), each), primals)

    def pullback(primals: Any, cotangent: Any) -> Any:
        return _traced_vjp(function, primals)[1](cotangent)

    there, back = _halves.get(function) or _halves.put(function, (Fused(forward), Fused(pullback)))
    value, saved = there(*primals)
    variant = there.bind(*primals).variant

    def contents() -> list[bytes]:
        arrays = [each for each in variant.captured().values() if not isinstance(each, Constant)]
        return [to_host(each).tobytes() for each in arrays]

    before = contents()

    def pull(cotangent: Any) -> Any:
        if variant.stale() or contents() != before:
            raise ArgumentError(
                "something that the function captures has changed since ckw.vjp; pass it as a primal, "
                "or call ckw.vjp inside a fused function"
            )
        return back(saved, cotangent)

    return value, pull
